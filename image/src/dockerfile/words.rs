//! A Dockerfile's quotes, escapes and variables.

use std::iter::Peekable;
use std::str::Chars;

use anyhow::{Result, bail, ensure};

/// Each line can double a variable.
const MAX_WORD_BYTES: usize = 128 * 1024;
const MAX_DEPTH: usize = 16;

pub struct Expander<'a> {
    pub escape: char,
    pub variable: &'a dyn Fn(&str) -> Option<String>,
}

/// Splits at white space that is not quoted or escaped, and changes nothing.
pub fn split(text: &str, escape: char) -> Vec<&str> {
    let (mut quote, mut is_escaped) = (None, false);
    let is_gap = |c: char| {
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
    text.split(is_gap).filter(|word| !word.is_empty()).collect()
}

impl Expander<'_> {
    pub fn expand(&self, text: &str) -> Result<String> {
        self.until(&mut text.chars().peekable(), None, 0)
    }

    /// Reads up to and including `end`.
    fn until(
        &self,
        chars: &mut Peekable<Chars>,
        end: Option<char>,
        depth: usize,
    ) -> Result<String> {
        ensure!(depth < MAX_DEPTH, "its variables nest too deeply");
        let mut word = String::new();
        loop {
            match (chars.next(), end) {
                (found, _) if found == end => return Ok(word),
                (None, _) => bail!("a {} is missing", end.unwrap_or_default()),
                (Some(c), Some('\'')) => word.push(c),
                (Some('$'), _) => word += &self.variable(chars, depth)?,
                (Some(c), Some('"')) if c == self.escape => {
                    word.push(chars.next_if(|next| ['"', '$', c].contains(next)).unwrap_or(c));
                }
                (Some(c), Some('"')) => word.push(c),
                (Some(c), _) if c == self.escape => word.extend(chars.next()),
                (quote @ Some('"' | '\''), _) => word += &self.until(chars, quote, depth + 1)?,
                (Some(c), _) => word.push(c),
            }
            ensure!(word.len() < MAX_WORD_BYTES, "a value is over {MAX_WORD_BYTES} bytes");
        }
    }

    /// Reads what follows a `$`.
    fn variable(&self, chars: &mut Peekable<Chars>, depth: usize) -> Result<String> {
        let has_braces = chars.next_if_eq(&'{').is_some();
        let name: String =
            std::iter::from_fn(|| chars.next_if(|c| c.is_alphanumeric() || *c == '_')).collect();
        let value = (self.variable)(&name);
        if !has_braces {
            return Ok(if name.is_empty() { "$".into() } else { value.unwrap_or_default() });
        }
        let counts_empty = chars.next_if_eq(&':').is_none();
        let (value, operator) = (value.filter(|it| counts_empty || !it.is_empty()), chars.next());
        let mut word = || self.until(chars, Some('}'), depth + 1);
        match operator {
            Some('}') => Ok(value.unwrap_or_default()),
            Some('-') => Ok(value.unwrap_or(word()?)),
            Some('+') => Ok(value.and(Some(word()?)).unwrap_or_default()),
            Some('?') => {
                value.ok_or(word()?).map_err(|why| anyhow::anyhow!("{name} is not set: {why}"))
            }
            Some(other) => bail!("${{{name}{other}...}} is not supported; -, + and ? are"),
            None => bail!("a }} is missing"),
        }
    }
}
