//! Splits a Dockerfile into instructions: directives, comments, continuations and here-documents.

use anyhow::{Context, Result, bail};

use super::heredoc::{self, Heredoc};
use super::words;
use crate::lines_of;

#[derive(Clone, Debug, PartialEq)]
pub struct Line {
    /// The number of the instruction's first line.
    pub number: usize,
    /// The instruction's name, in upper case.
    pub name: String,
    pub rest: String,
    pub heredocs: Vec<Heredoc>,
    pub escape: char,
    /// Set for an `ONBUILD` instruction inherited from the base. `number` is then the `FROM`
    /// line's.
    pub is_onbuild: bool,
}

/// A `--name` or a `--name=value`, whose value still has its quotes and variables.
pub type Flag<'a> = (&'a str, Option<&'a str>);

impl Line {
    /// The line's number and instruction, for errors.
    pub fn location(&self) -> String {
        format!("line {}: {}", self.number, self.full_name().escape_debug())
    }

    pub fn title(&self) -> String {
        format!("line {}: {} {}", self.number, self.full_name(), self.rest)
    }

    fn full_name(&self) -> String {
        format!("{}{}", if self.is_onbuild { "ONBUILD " } else { "" }, self.name)
    }

    /// Splits the flags off the front.
    pub fn flags(&self) -> (Vec<Flag<'_>>, &str) {
        let (mut flags, mut rest) = (Vec::new(), &*self.rest);
        while rest.starts_with("--")
            && let Some(word) = words::split(rest, self.escape).next()
        {
            rest = rest[word.len()..].trim_start();
            if word == "--" {
                break;
            }
            flags.push(
                word.split_once('=').map_or((word, None), |(name, value)| (name, Some(value))),
            );
        }
        (flags, rest)
    }

    /// `text`, and then the here-documents as they were written.
    pub fn with_heredocs(&self, text: &str) -> String {
        let written = self.heredocs.iter().map(|it| format!("\n{}{}", it.text, it.name));
        std::iter::once(text.into()).chain(written).collect()
    }
}

pub fn split(text: &str) -> Result<Vec<Line>> {
    let all = lines_of(text);
    let (escape, mut lines, mut instructions) = (escape(&all)?, all.iter().zip(1..), Vec::new());
    let is_content =
        |(line, _): &(&String, usize)| !matches!(line.trim().chars().next(), None | Some('#'));
    while let Some((first, number)) = lines.find(is_content) {
        let (mut whole, mut part) = (String::new(), Some(first.trim()));
        while let Some(text) = part {
            // A doubled escape character at the end of a line is not a continuation.
            let continued = text.strip_suffix(escape).filter(|text| !text.ends_with(escape));
            whole += continued.unwrap_or(text);
            part = continued.and_then(|_| lines.find(is_content)).map(|(next, _)| next.trim_end());
        }
        let (name, rest) = first_word(&whole);
        let (heredocs, rest) = (Vec::new(), rest.into());
        let mut line = Line { number, name, rest, heredocs, escape, is_onbuild: false };
        let own = if line.name == "ONBUILD" { first_word(&line.rest).0 } else { line.name.clone() };
        if matches!(&*own, "ADD" | "COPY" | "RUN") {
            let mut following = lines.by_ref().map(|(text, _)| text.as_str());
            line.heredocs =
                heredoc::read(&line.rest, &mut following).with_context(|| line.location())?;
        }
        instructions.push(line);
    }
    Ok(instructions)
}

/// Returns the first word in upper case, and the rest of the text.
fn first_word(text: &str) -> (String, &str) {
    let (word, rest) = text.trim().split_once(char::is_whitespace).unwrap_or((text.trim(), ""));
    (word.to_uppercase(), rest.trim())
}

/// Reads the escape character from the parser directives, which must be at the top of the file.
fn escape(lines: &[String]) -> Result<char> {
    let directives = lines.iter().map_while(|line| line.trim().strip_prefix('#')?.split_once('='));
    for ((name, value), number) in directives.zip(1..) {
        match (&*name.trim().to_lowercase(), value.trim()) {
            ("escape", "`") => return Ok('`'),
            ("escape", "\\") | ("syntax" | "check", _) => {}
            ("escape", _) => bail!("line {number}: the escape must be \\ or `"),
            _ => break,
        }
    }
    Ok('\\')
}
