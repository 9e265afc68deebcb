//! A Dockerfile of one stage. What is not supported is refused before anything is built.

mod lines;
mod plan;
#[cfg(test)]
mod tests;
mod words;

use anyhow::{Context, Result, bail, ensure};
use kindling_client::model::Pairs;

use self::lines::Line;
use self::plan::Planner;
pub use self::plan::{Action, Step};
use crate::Defaults;

/// These say how a container is to be run or labelled, and change no file.
const METADATA: [&str; 8] =
    ["CMD", "ENTRYPOINT", "EXPOSE", "HEALTHCHECK", "LABEL", "MAINTAINER", "STOPSIGNAL", "VOLUME"];

const MAX_INSTRUCTIONS: usize = 1024;

pub struct Dockerfile {
    /// What `FROM` names.
    pub base: String,
    planner: Planner,
    /// Those behind it.
    lines: Vec<Line>,
}

impl Dockerfile {
    pub fn parse(text: &str, arguments: &Pairs) -> Result<Self> {
        let (mut lines, escape) = lines::split(text)?;
        ensure!(lines.len() <= MAX_INSTRUCTIONS, "it has over {MAX_INSTRUCTIONS} instructions");
        lines.iter().try_for_each(|line| check(line, escape).with_context(|| line.place()))?;
        let from = lines.iter().position(|line| line.name != "ARG").context("it has no FROM")?;
        let (later, mut planner) = (lines.split_off(from + 1), Planner::new(arguments, escape));
        let mut base = String::new();
        for line in &lines {
            let result = match &*line.name {
                "ARG" => planner.declare(&line.rest),
                "FROM" => planner.begin(&line.rest).map(|name| base = name),
                _ => Err(anyhow::anyhow!("FROM must come first")),
            };
            result.with_context(|| line.place())?;
        }
        if let Some(second) = later.iter().find(|line| line.name == "FROM") {
            bail!(
                "{}: a second stage is not supported; build it as a template of its own",
                second.place()
            );
        }
        Ok(Self { base, planner, lines: later })
    }

    /// Whether it needs a context.
    pub fn copies(&self) -> bool {
        self.lines.iter().any(|line| matches!(&*line.name, "COPY" | "ADD"))
    }

    /// Returns the steps that change files, and the defaults at the end.
    pub fn plan(mut self, base: Defaults) -> Result<(Vec<Step>, Defaults)> {
        self.planner.defaults = base;
        let mut steps = Vec::new();
        for line in &self.lines {
            let action = self.planner.follow(line).with_context(|| line.place())?;
            let title = format!("line {}: {} {}", line.number, line.name, line.rest);
            steps.extend(action.map(|action| Step { place: line.place(), title, action }));
        }
        Ok((steps, self.planner.defaults))
    }
}

impl Line {
    fn place(&self) -> String {
        format!("line {}: {}", self.number, self.name.escape_debug())
    }
}

/// Splits the `--name=value` words off the front.
fn flags(mut rest: &str) -> (Vec<(&str, &str)>, &str) {
    let mut flags = Vec::new();
    while rest.starts_with("--") {
        let (flag, more) = rest.split_once(char::is_whitespace).unwrap_or((rest, ""));
        flags.push(flag.split_once('=').unwrap_or((flag, "")));
        rest = more.trim_start();
    }
    (flags, rest)
}

fn check(line: &Line, escape: char) -> Result<()> {
    let known: &[&str] = match &*line.name {
        "FROM" => &["--platform"],
        "COPY" | "ADD" => &["--chown", "--chmod", "--link"],
        "RUN" | "ENV" | "ARG" | "WORKDIR" | "USER" => &[],
        name if METADATA.contains(&name) => return Ok(()),
        _ => bail!("this instruction is not supported"),
    };
    let (flags, rest) = flags(&line.rest);
    if let Some((flag, _)) = flags.iter().find(|(flag, _)| !known.contains(flag)) {
        bail!("{} is not supported", flag.escape_debug());
    }
    ensure!(!rest.is_empty(), "nothing follows it");
    let opens_document = |word: &&str| {
        let mark = word.strip_prefix("<<").map(|mark| mark.trim_start_matches(['-', '"', '\'']));
        mark.is_some_and(|mark| mark.starts_with(char::is_alphabetic))
    };
    ensure!(
        !words::split(rest, escape).iter().any(opens_document),
        "a here-document is not supported; COPY a script"
    );
    Ok(())
}
