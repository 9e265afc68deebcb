//! Splits a Dockerfile into instructions: directives, comments and continuations.

use anyhow::{Result, bail};

use crate::lines_of;

#[derive(Clone, Debug, PartialEq)]
pub struct Line {
    /// Where it begins.
    pub number: usize,
    /// In capitals.
    pub name: String,
    pub rest: String,
}

/// Also returns the escape character.
pub fn split(text: &str) -> Result<(Vec<Line>, char)> {
    let lines = lines_of(text);
    let escape = escape(&lines)?;
    let is_content =
        |(line, _): &(&String, usize)| !matches!(line.trim().chars().next(), None | Some('#'));
    let (mut content, mut instructions) = (lines.iter().zip(1..).filter(is_content), Vec::new());
    while let Some((first, number)) = content.next() {
        let mut whole = first.trim().to_owned();
        while whole.ends_with(escape) {
            whole.pop();
            let Some((next, _)) = content.next() else { break };
            whole += next.trim_end();
            if !next.trim_end().ends_with(escape) {
                break;
            }
        }
        let (name, rest) =
            whole.trim().split_once(char::is_whitespace).unwrap_or((whole.trim(), ""));
        instructions.push(Line { number, name: name.to_uppercase(), rest: rest.trim().into() });
    }
    Ok((instructions, escape))
}

/// Directives stand at the very top.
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
