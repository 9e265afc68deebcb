//! The supported instructions and flags. Every line is checked, even in unused stages.

use anyhow::{Context, Result, bail, ensure};

use super::lines::{self, Flag, Line};

/// These say how a container is to be run or labelled, and change no file.
const METADATA: [&str; 8] =
    ["CMD", "ENTRYPOINT", "EXPOSE", "HEALTHCHECK", "LABEL", "MAINTAINER", "STOPSIGNAL", "VOLUME"];

/// The flags that take no value, or `true` or `false`.
const SWITCHES: [&str; 4] = ["--keep-git-dir", "--link", "--parents", "--unpack"];

pub fn check(line: &Line) -> Result<()> {
    let known: &[&str] = match &*line.name {
        "ADD" => &[
            "--checksum",
            "--chmod",
            "--chown",
            "--exclude",
            "--keep-git-dir",
            "--link",
            "--unpack",
        ],
        "COPY" => &["--chmod", "--chown", "--exclude", "--from", "--link", "--parents"],
        "FROM" => &["--platform"],
        "RUN" => &["--mount", "--network", "--security"],
        "ARG" | "ENV" | "SHELL" | "USER" | "WORKDIR" => &[],
        "ONBUILD" => return trigger(&line.with_heredocs(&line.rest), line.number).map(drop),
        name if METADATA.contains(&name) => return Ok(()),
        _ => bail!("there is no such instruction"),
    };
    let (flags, rest) = line.flags();
    for (name, value) in flags {
        ensure!(known.contains(&name), "{} is not supported", name.escape_debug());
        ensure!(value.is_some() || SWITCHES.contains(&name), "{name} needs a value, after an =");
    }
    ensure!(!rest.is_empty(), "nothing follows it");
    Ok(())
}

/// Parses the instruction stored by an `ONBUILD`, for the `FROM` on line `number`.
pub fn trigger(text: &str, number: usize) -> Result<Line> {
    let lines: [Line; 1] =
        lines::split(text)?.try_into().ok().context("it takes one instruction")?;
    let [line] = lines;
    let is_allowed = !matches!(&*line.name, "FROM" | "MAINTAINER" | "ONBUILD");
    ensure!(is_allowed, "{} cannot follow ONBUILD", line.name);
    check(&line).with_context(|| line.name.escape_debug().to_string())?;
    Ok(Line { number, is_onbuild: true, ..line })
}

/// Parses a boolean flag or option, which is true if it has no value.
pub fn switch((name, value): Flag) -> Result<bool> {
    match value.map(str::to_lowercase).as_deref() {
        None | Some("true" | "t" | "1") => Ok(true),
        Some("false" | "f" | "0") => Ok(false),
        _ => bail!("{name} takes true or false"),
    }
}
