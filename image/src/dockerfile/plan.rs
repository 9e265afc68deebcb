//! Follows a Dockerfile's variables, folder and user, and says what each instruction does.

use anyhow::{Context, Result, bail, ensure};
use kindling_client::model::Pairs;
use serde::Serialize;

use super::flags;
use super::lines::Line;
use super::words::{self, Expander};
use crate::Defaults;
use crate::manifest::{PLATFORM, absolute, account};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Of all variables together. Each step has a copy.
const MAX_ENV_BYTES: usize = 128 * 1024;

pub struct Step {
    /// The line's number and instruction, for errors.
    pub place: String,
    pub title: String,
    pub action: Action,
}

/// All that a step's result depends on, besides the disk before it and the files that it copies.
#[derive(Debug, PartialEq, Serialize)]
pub enum Action {
    Run {
        argv: Vec<String>,
        within: Defaults,
    },
    Copy {
        sources: Vec<String>,
        /// It ends in a slash if it is known to be a folder.
        to: String,
        owner: Option<String>,
        mode: Option<u32>,
        unpacks: bool,
    },
    MakeFolder {
        path: String,
        owner: Option<String>,
    },
}

pub struct Planner {
    pub defaults: Defaults,
    escape: char,
    given: Pairs,
    /// The arguments from before `FROM`, and those in effect.
    outer: Pairs,
    arguments: Pairs,
}

impl Planner {
    pub fn new(given: &Pairs, escape: char) -> Self {
        let facts = [("PLATFORM", PLATFORM), ("OS", "linux"), ("ARCH", "amd64")];
        let built_in = |side| facts.map(|(name, value)| (format!("{side}{name}"), value.into()));
        let arguments = ["BUILD", "TARGET"].into_iter().flat_map(built_in).collect();
        Self {
            defaults: Defaults::default(),
            escape,
            given: given.clone(),
            outer: Pairs::new(),
            arguments,
        }
    }

    /// Returns what `FROM` names.
    pub fn begin(&mut self, rest: &str) -> Result<String> {
        let (flags, rest) = flags(rest);
        for (_, platform) in flags {
            ensure!(self.expand(platform)? == PLATFORM, "the only platform is {PLATFORM}");
        }
        let name = match words::split(rest, self.escape)[..] {
            [name] => self.expand(name)?,
            [name, word, _] if word.eq_ignore_ascii_case("as") => self.expand(name)?,
            _ => bail!("it takes one image or template"),
        };
        ensure!(!name.is_empty(), "it names nothing");
        self.outer = std::mem::take(&mut self.arguments);
        Ok(name)
    }

    pub fn declare(&mut self, rest: &str) -> Result<()> {
        for word in words::split(rest, self.escape) {
            let (name, default) = word.split_once('=').map_or((word, None), |(a, b)| (a, Some(b)));
            let default = default.map(|text| self.expand(text)).transpose()?;
            let value = self.given.get(name).cloned().or(default).or(self.outer.get(name).cloned());
            self.arguments.extend(value.map(|value| (name.into(), value)));
            self.check_size()?;
        }
        Ok(())
    }

    pub fn follow(&mut self, Line { name, rest, .. }: &Line) -> Result<Option<Action>> {
        match &**name {
            "ARG" => self.declare(rest)?,
            "ENV" => self.set_variables(rest)?,
            "USER" => self.defaults.user = account(self.expand(rest)?),
            "WORKDIR" => {
                let path = absolute(self.workdir(), &self.expand(rest)?);
                self.defaults.workdir = Some(path.clone());
                return Ok(Some(Action::MakeFolder { path, owner: self.defaults.user.clone() }));
            }
            "RUN" => {
                let shell = || ["/bin/sh", "-c", rest].map(Into::into).into();
                let argv = serde_json::from_str(rest).unwrap_or_else(|_| shell());
                let env = self.arguments.clone().into_iter().chain(self.defaults.env.clone());
                let (env, workdir) = (env.collect(), Some(self.workdir().into()));
                let within = Defaults { env, workdir, user: self.defaults.user.clone() };
                return Ok(Some(Action::Run { argv, within }));
            }
            "COPY" | "ADD" => return self.copy(rest, name == "ADD").map(Some),
            _ => {}
        }
        Ok(None)
    }

    /// All of a line's values are expanded before any is set.
    fn set_variables(&mut self, rest: &str) -> Result<()> {
        let words = words::split(rest, self.escape);
        let pairs = match rest.split_once(char::is_whitespace) {
            Some((name, value)) if !words[0].contains('=') => vec![(name, value.trim())],
            _ => {
                let pairs = words.iter().map(|word| {
                    word.split_once('=').with_context(|| format!("{word:?} is not NAME=VALUE"))
                });
                pairs.collect::<Result<_>>()?
            }
        };
        let (mut expanded, mut bytes) = (Vec::new(), 0);
        for (name, value) in pairs {
            let (name, value) = (self.expand(name)?, self.expand(value)?);
            bytes += name.len() + value.len();
            ensure!(!name.is_empty(), "a variable has no name");
            ensure!(bytes <= MAX_ENV_BYTES, "its values are over {MAX_ENV_BYTES} bytes");
            expanded.push((name, value));
        }
        for (name, value) in expanded {
            self.defaults.env.retain(|(old, _)| *old != name);
            self.defaults.env.push((name, value));
        }
        self.check_size()
    }

    fn copy(&self, rest: &str, unpacks: bool) -> Result<Action> {
        let ((flags, rest), mut owner, mut mode) = (flags(rest), None, None);
        for (flag, value) in flags {
            let value = self.expand(value)?;
            match flag {
                "--chown" => owner = Some(value),
                "--chmod" => {
                    let bits = u32::from_str_radix(&value, 8).ok().filter(|bits| *bits <= 0o7777);
                    mode = Some(bits.context("--chmod takes a mode in octal")?);
                }
                _ => {}
            }
        }
        let split = |_| words::split(rest, self.escape).into_iter().map(Into::into).collect();
        let words: Vec<String> = serde_json::from_str(rest).unwrap_or_else(split);
        let path = |word: &String| {
            let path = self.expand(word)?;
            ensure!(path.len() < 4096, "a path is too long");
            Ok(path)
        };
        ensure!((2..=1024).contains(&words.len()), "it takes sources and a destination");
        let mut sources = words.iter().map(path).collect::<Result<Vec<_>>>()?;
        let to = sources.pop().unwrap_or_default();
        if let Some(url) = sources.iter().find(|it| it.contains("://") || it.starts_with("git@")) {
            bail!("{url:?} is not a local file; fetch it in a RUN step");
        }
        let is_folder = matches!(to.rsplit('/').next(), Some("" | "." | ".."));
        let to = absolute(self.workdir(), &to) + if is_folder { "/" } else { "" };
        Ok(Action::Copy { sources, to, owner, mode, unpacks })
    }

    fn workdir(&self) -> &str {
        self.defaults.workdir.as_deref().unwrap_or("/")
    }

    fn expand(&self, text: &str) -> Result<String> {
        let variable = |name: &str| {
            let set =
                self.defaults.env.iter().rfind(|(own, _)| own == name).map(|(_, value)| value);
            let default = || (name == "PATH").then(|| DEFAULT_PATH.into());
            set.or(self.arguments.get(name)).cloned().or_else(default)
        };
        Expander { escape: self.escape, variable: &variable }.expand(text)
    }

    fn check_size(&self) -> Result<()> {
        let all =
            self.defaults.env.iter().map(|(name, value)| (name, value)).chain(&self.arguments);
        let bytes: usize = all.map(|(name, value)| name.len() + value.len() + 64).sum();
        ensure!(bytes <= MAX_ENV_BYTES, "the variables are over {MAX_ENV_BYTES} bytes together");
        Ok(())
    }
}
