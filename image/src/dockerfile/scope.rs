//! The state that a stage's instructions read and change: variables, folder, user and shell.

use std::cell::Cell;

use anyhow::{Context, Result, bail, ensure};
use kindling_archive::absolute;
use kindling_model::Pairs;

use super::budget::Budget;
use super::lines::Line;
use super::words::{self, Expander};
use crate::manifest::account;
use crate::{Defaults, ImageConfig};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// The size limit for all variables together. Each step has a copy of them.
const MAX_ENV_BYTES: usize = 128 * 1024;

/// `RUN` gets these build arguments, in upper or lower case, even without an `ARG` for them.
const PROXY_ARGUMENTS: [&str; 5] =
    ["ALL_PROXY", "FTP_PROXY", "HTTPS_PROXY", "HTTP_PROXY", "NO_PROXY"];

#[derive(Clone)]
pub struct Scope<'a> {
    /// The image configuration that the stage would have if it ended here.
    pub config: ImageConfig,
    /// The variables from `ENV` and `ARG`. If two have the same name, the later one wins.
    variables: Pairs,
    /// The build arguments given by the caller.
    given: &'a Pairs,
    /// If false, the base has not been read yet, and may set any variable.
    is_base_known: bool,
    /// Set when an expansion uses a variable that such a base may set.
    pub has_guessed: Cell<bool>,
    pub budget: &'a Budget,
}

impl<'a> Scope<'a> {
    pub fn new(base: Option<ImageConfig>, given: &'a Pairs, budget: &'a Budget) -> Self {
        let (is_base_known, config) = (base.is_some(), base.unwrap_or_default());
        let variables = config.defaults.env.iter().cloned().collect();
        Self { config, variables, given, is_base_known, has_guessed: false.into(), budget }
    }

    pub fn expand(&self, line: &Line, text: &str) -> Result<String> {
        Expander { escape: line.escape, variable: &|name| self.get(name), budget: self.budget }
            .word(text)
    }

    pub fn expand_heredoc(&self, text: &str) -> Result<String> {
        Expander { escape: '\\', variable: &|name| self.get(name), budget: self.budget }
            .heredoc(text)
    }

    fn get(&self, name: &str) -> Option<String> {
        let value = self.variables.get(name).cloned();
        self.has_guessed.set(self.has_guessed.get() || value.is_none() && !self.is_base_known);
        value.or_else(|| (name == "PATH").then(|| DEFAULT_PATH.into()))
    }

    pub fn set_argument(&mut self, name: &str, default: Option<String>) {
        let value = self.given.get(name).cloned().or(default);
        self.variables.extend(value.map(|value| (name.into(), value)));
    }

    /// Handles `ARG`. An argument with no value inherits it from `global`, the scope before the
    /// first `FROM`.
    pub fn declare(&mut self, line: &Line, global: Option<&Self>) -> Result<()> {
        for word in words::split(&line.rest, line.escape) {
            let (name, default) = word.split_once('=').map_or((word, None), |(a, b)| (a, Some(b)));
            let default = default.filter(|_| !self.given.contains_key(name));
            let default = default.map(|text| self.expand(line, text)).transpose()?;
            self.set_argument(name, default.or_else(|| global?.variables.get(name).cloned()));
            self.forget_if_guessed(name);
            self.check_size()?;
        }
        Ok(())
    }

    /// Handles `ENV`. All of a line's values are expanded before any is set.
    pub fn set_variables(&mut self, line: &Line) -> Result<()> {
        let words: Vec<_> = words::split(&line.rest, line.escape).collect();
        let pairs = match line.rest.split_once(char::is_whitespace) {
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
            let (name, value) = (self.expand(line, name)?, self.expand(line, value)?);
            bytes += name.len() + value.len() + 64;
            ensure!(!name.is_empty(), "a variable has no name");
            ensure!(bytes <= MAX_ENV_BYTES, "its values are over {MAX_ENV_BYTES} bytes");
            expanded.push((name, value));
        }
        for (name, value) in expanded {
            self.config.defaults.env.retain(|(old, _)| *old != name);
            self.config.defaults.env.push((name.clone(), value.clone()));
            self.variables.insert(name.clone(), value);
            self.forget_if_guessed(&name);
        }
        self.check_size()
    }

    /// Removes a variable whose value was a guess, so that any use of it counts as a guess too.
    fn forget_if_guessed(&mut self, name: &str) {
        if self.has_guessed.get() {
            self.variables.remove(name);
        }
    }

    pub fn set_user(&mut self, line: &Line) -> Result<()> {
        self.config.defaults.user = account(self.expand(line, &line.rest)?);
        Ok(())
    }

    pub fn set_shell(&mut self, line: &Line) -> Result<()> {
        match serde_json::from_str::<Vec<String>>(&line.rest) {
            Ok(words) if !words.is_empty() => self.config.for_builds.shell = Some(words),
            _ => bail!(r#"it takes a JSON list, such as ["/bin/bash", "-c"]"#),
        }
        Ok(())
    }

    /// Resolves a relative path against the working directory.
    pub fn absolute(&self, path: &str) -> String {
        absolute(self.config.defaults.workdir.as_deref().unwrap_or("/"), path)
    }

    /// The environment, working directory and user for a `RUN`.
    pub fn for_command(&self) -> Defaults {
        let is_proxy = |(name, _): &(&String, _)| PROXY_ARGUMENTS.contains(&&*name.to_uppercase());
        let all = self.given.iter().filter(is_proxy).chain(&self.variables);
        Defaults {
            env: all.map(|(name, value)| (name.clone(), value.clone())).collect(),
            workdir: Some(self.absolute(".")),
            user: self.config.defaults.user.clone(),
        }
    }

    fn check_size(&self) -> Result<()> {
        let sizes = self.variables.iter().map(|(name, value)| name.len() + value.len() + 64);
        let bytes: usize = sizes.sum();
        ensure!(bytes <= MAX_ENV_BYTES, "the variables are over {MAX_ENV_BYTES} bytes together");
        Ok(())
    }
}
