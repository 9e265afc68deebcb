//! A Dockerfile's quotes, escapes and variables.

use std::iter::Peekable;
use std::str::Chars;

use anyhow::{Context, Result, bail, ensure};

use super::budget::{Budget, MAX_WORD_BYTES};
use super::wildcard;

const MAX_DEPTH: usize = 16;

/// An error in the text itself, which no variable's value could fix.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct SyntaxError(pub String);

pub struct Expander<'a> {
    pub escape: char,
    pub variable: &'a dyn Fn(&str) -> Option<String>,
    pub budget: &'a Budget,
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Word,
    /// Escapes are kept, for the pattern matcher to interpret.
    Pattern,
    /// Quotes are plain characters.
    Heredoc,
}

/// Splits at white space that is not quoted or escaped, and changes nothing.
pub fn split(text: &str, escape: char) -> impl Iterator<Item = &str> {
    let (mut quote, mut is_escaped) = (None, false);
    let is_gap = move |c: char| {
        match (std::mem::take(&mut is_escaped), quote) {
            (true, _) => {}
            (_, Some(open)) if c == open => quote = None,
            (_, None | Some('"')) if c == escape => is_escaped = true,
            (_, None) if c == '"' || c == '\'' => quote = Some(c),
            (_, None) => return c.is_whitespace(),
            _ => {}
        }
        false
    };
    text.split(is_gap).filter(|word| !word.is_empty())
}

impl Expander<'_> {
    pub fn word(&self, text: &str) -> Result<String> {
        self.until(&mut text.chars().peekable(), None, Mode::Word, 0)
    }

    pub fn heredoc(&self, text: &str) -> Result<String> {
        self.until(&mut text.chars().peekable(), None, Mode::Heredoc, 0)
    }

    /// Reads up to and including `end`.
    fn until(
        &self,
        chars: &mut Peekable<Chars>,
        end: Option<char>,
        mode: Mode,
        depth: usize,
    ) -> Result<String> {
        ensure!(depth < MAX_DEPTH, SyntaxError("its variables nest too deeply".into()));
        let mut word = String::new();
        loop {
            match (chars.next(), end) {
                (found, _) if found == end => return Ok(word),
                (None, _) => {
                    bail!(SyntaxError(format!("a {} is missing", end.unwrap_or_default())))
                }
                (Some(c), Some('\'')) => word.push(c),
                (Some('$'), _) => word += &self.variable(chars, mode, depth)?,
                (Some(c), _) if c == self.escape && mode == Mode::Pattern => {
                    word.extend(['\\'].into_iter().chain(chars.next()));
                }
                (Some(c), Some('"')) if c == self.escape => {
                    word.push(chars.next_if(|next| ['"', '$', c].contains(next)).unwrap_or(c));
                }
                (Some(c), Some('"')) => word.push(c),
                (Some(c), _) if c == self.escape => word.extend(chars.next()),
                (quote @ Some('"' | '\''), _) if mode != Mode::Heredoc => {
                    word += &self.until(chars, quote, mode, depth + 1)?
                }
                (Some(c), _) => word.push(c),
            }
            ensure!(word.len() < MAX_WORD_BYTES, "a value is over {MAX_WORD_BYTES} bytes");
        }
    }

    /// Reads what follows a `$`.
    fn variable(&self, chars: &mut Peekable<Chars>, mode: Mode, depth: usize) -> Result<String> {
        let has_braces = chars.next_if_eq(&'{').is_some();
        let name: String =
            std::iter::from_fn(|| chars.next_if(|c| c.is_alphanumeric() || *c == '_')).collect();
        if !has_braces && name.is_empty() {
            return Ok("$".into());
        }
        let value = (self.variable)(&name);
        self.budget.spend(value.as_ref().map_or(0, String::len))?;
        if !has_braces {
            return Ok(value.unwrap_or_default());
        }
        let has_colon = chars.next_if_eq(&':').is_some();
        let (value, operator) = (value.filter(|it| !has_colon || !it.is_empty()), chars.next());
        let is_doubled = matches!(operator, Some('#' | '%' | '/'))
            && chars.next_if(|next| Some(*next) == operator).is_some();
        let mut read = |end, mode| self.until(chars, Some(end), mode, depth + 1);
        match (operator, has_colon) {
            (Some('}'), false) => Ok(value.unwrap_or_default()),
            (Some('-'), _) => Ok(value.unwrap_or(read('}', mode)?)),
            (Some('+'), _) => Ok(value.and(Some(read('}', mode)?)).unwrap_or_default()),
            (Some('?'), _) => {
                let why = read('}', mode)?;
                value.with_context(|| format!("{name} is not set: {why}"))
            }
            (Some(side @ ('#' | '%')), false) => {
                let (pattern, value) = (read('}', Mode::Pattern)?, value.unwrap_or_default());
                self.charge(&pattern, &value)?;
                wildcard::trim(&value, &pattern, side == '%', is_doubled)
            }
            (Some('/'), false) => {
                let (pattern, new) = (read('/', Mode::Pattern)?, read('}', mode)?);
                let value = value.unwrap_or_default();
                self.charge(&pattern, &value)?;
                wildcard::replace(&value, &pattern, &new, is_doubled)
            }
            (Some(other), _) => {
                let colon = if has_colon { ":" } else { "" };
                bail!(SyntaxError(format!(
                    "${{{name}{colon}{other}...}} is not a modifier that Docker supports"
                )))
            }
            (None, _) => bail!(SyntaxError("a } is missing".into())),
        }
    }

    /// Charges the budget for a match, whose time is proportional to the product of the two
    /// lengths.
    fn charge(&self, pattern: &str, value: &str) -> Result<()> {
        self.budget.spend((pattern.len() + 16) * (value.len() + 16))
    }
}
