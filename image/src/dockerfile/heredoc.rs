//! Here-documents: `<<NAME` in an instruction, and the lines after it up to `NAME`.

use std::ops::Range;

use anyhow::{Context, Result};

/// The characters that end a word in a shell.
const OPERATORS: &str = "<>|&;()";

#[derive(Clone, Debug, PartialEq)]
pub struct Heredoc {
    pub name: String,
    /// The body as written, including line endings.
    pub text: String,
    /// Whether variables are expanded, which they are if the name is unquoted.
    pub expands: bool,
    /// Whether it was opened with `<<-`.
    strips_tabs: bool,
}

impl Heredoc {
    pub fn contents(&self) -> String {
        let tabs: &[char] = if self.strips_tabs { &['\t'] } else { &[] };
        self.text.split_inclusive('\n').map(|line| line.trim_start_matches(tabs)).collect()
    }
}

/// Takes the text of each here-document that `instruction` opens from the `following` lines.
pub fn read<'a>(
    instruction: &str,
    following: &mut impl Iterator<Item = &'a str>,
) -> Result<Vec<Heredoc>> {
    let fill = |(_, mut heredoc): (_, Heredoc)| loop {
        let unended = || format!("no line ends the here-document {:?}", heredoc.name);
        let line = following.next().with_context(unended)?;
        let unindented = if heredoc.strips_tabs { line.trim_start_matches('\t') } else { line };
        if unindented == heredoc.name {
            return Ok(heredoc);
        }
        heredoc.text.extend([line, "\n"]);
    };
    openings(instruction).into_iter().map(fill).collect()
}

/// Finds each `<<NAME` that begins a word, with its position. Inside quotes or shell arithmetic,
/// `<<` does not open a here-document.
pub fn openings(text: &str) -> Vec<(Range<usize>, Heredoc)> {
    let (mut found, mut chars) = (Vec::<(Range<usize>, _)>::new(), text.char_indices());
    let (mut quote, mut arithmetic_depth, mut word_start) = (None, 0, 0);
    // Only a file descriptor number may come before `<<` in a word.
    let mut is_descriptor = true;
    while let Some((at, c)) = chars.next() {
        match (c, quote) {
            (_, Some(open)) if c == open => quote = None,
            ('\\', None | Some('"')) => drop(chars.next()),
            (_, Some(_)) => {}
            ('"' | '\'', None) => quote = Some(c),
            ('(', None) if arithmetic_depth > 0 || text[at..].starts_with("((") => {
                arithmetic_depth += 1
            }
            (')', None) if arithmetic_depth > 0 => arithmetic_depth -= 1,
            ('<', None)
                if arithmetic_depth == 0
                    && is_descriptor
                    && found.last().is_none_or(|(last, _)| last.end <= word_start) =>
            {
                found.extend(opening(&text[at..]).map(|(len, it)| (word_start..at + len, it)));
            }
            (_, None) if c.is_whitespace() => {
                (word_start, is_descriptor) = (at + c.len_utf8(), true);
                continue;
            }
            _ => {}
        }
        is_descriptor &= c.is_ascii_digit();
    }
    found
}

/// Parses a `<<NAME` at the start of `text`. Also returns its length.
fn opening(text: &str) -> Option<(usize, Heredoc)> {
    let rest = text.strip_prefix("<<")?;
    let (strips_tabs, rest) = rest.strip_prefix('-').map_or((false, rest), |rest| (true, rest));
    let (rest, mut quote) = (rest.trim_start(), None);
    let ends_word = |c: char| {
        match quote {
            None if c == '"' || c == '\'' => quote = Some(c),
            None => return c.is_whitespace() || OPERATORS.contains(c),
            Some(open) => quote = (c != open).then_some(open),
        }
        false
    };
    let word = &rest[..rest.find(ends_word).unwrap_or(rest.len())];
    let name = word.replace(['"', '\'', '\\'], "");
    let (len, expands) = (text.len() - rest.len() + word.len(), name == word);
    (!name.is_empty()).then(|| (len, Heredoc { name, text: String::new(), expands, strips_tabs }))
}
