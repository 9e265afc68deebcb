//! Path patterns as Docker reads them, in `.dockerignore` and in `COPY`.

use std::path::Path;

use anyhow::{Result, ensure};
use globset::{GlobBuilder, GlobMatcher};

use crate::Choice;

const MAX_PATTERN_BYTES: usize = 1024;
const MAX_PATTERNS: usize = 1024;

/// Matches paths that have no leading slash.
#[derive(Clone)]
pub struct Pattern(GlobMatcher);

impl Pattern {
    /// As in Docker, braces are literal characters, and a name can start with `**`.
    pub fn parse(text: &str) -> Result<Self> {
        let name = |name: &str| match name.strip_prefix("**") {
            Some(rest) if !rest.is_empty() => format!("**/*{rest}"),
            _ => name.into(),
        };
        let names: Vec<_> = absolute("/", text)[1..].split('/').map(name).collect();
        let text = names.join("/").replace('{', "\\{").replace('}', "\\}");
        ensure!(text.len() <= MAX_PATTERN_BYTES, "the pattern is over {MAX_PATTERN_BYTES} bytes");
        Ok(Self(GlobBuilder::new(&text).literal_separator(true).build()?.compile_matcher()))
    }

    pub fn matches(&self, path: &Path) -> bool {
        path.file_name().is_some() && self.0.is_match(path)
    }

    pub(crate) fn matches_path_or_parent(&self, path: &Path) -> bool {
        path.ancestors().any(|path| self.matches(path))
    }
}

/// Patterns of paths to leave out. One that starts with `!` is an exception to those before it.
#[derive(Clone, Default)]
pub struct Exclusions(Vec<(Pattern, bool)>);

impl Exclusions {
    pub fn add(&mut self, text: &str) -> Result<()> {
        ensure!(self.0.len() < MAX_PATTERNS, "there are over {MAX_PATTERNS} patterns");
        let is_exception = text.starts_with('!');
        let text = text[usize::from(is_exception)..].trim();
        if !text.is_empty() {
            self.0.push((Pattern::parse(text)?, is_exception));
        }
        Ok(())
    }

    /// The last pattern that matches the path, or a folder above it, decides.
    pub fn choose(&self, path: &Path) -> Choice {
        let last = self.0.iter().rposition(|(pattern, _)| pattern.matches_path_or_parent(path));
        match last.map(|at| &self.0[at..]) {
            None | Some([(_, true), ..]) => Choice::Take,
            Some(later) if later.iter().any(|(_, is_exception)| *is_exception) => Choice::Search,
            Some(_) => Choice::Skip,
        }
    }
}

pub fn has_wildcards(text: &str) -> bool {
    text.contains(['*', '?', '['])
}

/// Resolves `path` against the directory `base`, removing any `.` and `..`.
pub fn absolute(base: &str, path: &str) -> String {
    let base = if path.starts_with('/') { "" } else { base };
    let mut names = Vec::new();
    for name in base.split('/').chain(path.split('/')) {
        match name {
            "" | "." => {}
            ".." => drop(names.pop()),
            name => names.push(name),
        }
    }
    format!("/{}", names.join("/"))
}
