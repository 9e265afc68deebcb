//! `.dockerignore`, and the patterns that it shares with `COPY`.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use globset::{GlobBuilder, GlobMatcher};
use kindling_archive::Choice;

use crate::manifest::absolute;
use crate::{lines_of, text_of};

const MAX_PATTERNS: usize = 1024;

/// Each pattern, and whether it takes back what those above it left out.
#[derive(Default)]
pub struct Ignore(Vec<(GlobMatcher, bool)>);

impl Ignore {
    pub const FILE: &str = ".dockerignore";

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let mut patterns = Vec::new();
        for (line, number) in lines_of(&text_of(bytes).context(Self::FILE)?).iter().zip(1..) {
            let is_exception = line.trim().starts_with('!');
            let text = line.trim()[usize::from(is_exception)..].trim();
            if !line.starts_with('#') && !text.is_empty() {
                let pattern =
                    glob(text).with_context(|| format!("{}, line {number}", Self::FILE))?;
                patterns.push((pattern, is_exception));
            }
            ensure!(
                patterns.len() <= MAX_PATTERNS,
                "{} has over {MAX_PATTERNS} patterns",
                Self::FILE
            );
        }
        Ok(Self(patterns))
    }

    /// The last pattern that matches the path, or a folder above it, decides.
    pub fn choose(&self, path: &Path) -> Choice {
        let matches = |pattern: &GlobMatcher| {
            path.ancestors().any(|path| path.file_name().is_some() && pattern.is_match(path))
        };
        match self.0.iter().rposition(|(pattern, _)| matches(pattern)).map(|at| &self.0[at..]) {
            None | Some([(_, true), ..]) => Choice::Take,
            Some(later) if later.iter().any(|(_, is_exception)| *is_exception) => Choice::Search,
            Some(_) => Choice::Skip,
        }
    }
}

/// For paths with no leading slash. To Docker braces are plain, and `**` can begin a name.
pub(crate) fn glob(text: &str) -> Result<GlobMatcher> {
    let name = |name: &str| match name.strip_prefix("**") {
        Some(rest) if !rest.is_empty() => format!("**/*{rest}"),
        _ => name.into(),
    };
    let names: Vec<_> = absolute("/", text)[1..].split('/').map(name).collect();
    let text = names.join("/").replace('{', "\\{").replace('}', "\\}");
    ensure!(text.len() <= 1024, "the pattern is over 1024 bytes");
    Ok(GlobBuilder::new(&text).literal_separator(true).build()?.compile_matcher())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn patterns_mean_the_same_however_the_file_is_saved(bom in "\u{feff}?", end in " ?(\r\n|\n|\r){1,2}") {
            let lines = ["/build/", "# notes", "*.md", "! README.md", "**/*.pyc", "**.log", "./a{b}", "!build/keep"];
            let ignore = Ignore::parse((bom + &lines.join(&end)).as_bytes()).unwrap();
            let is_taken = |path: &&str| matches!(ignore.choose(path.as_ref()), Choice::Take);
            let taken = ["README.md", "docs/a.md", "src/build", "# notes", "ab", "build/keep/x"];
            prop_assert!(taken.iter().all(is_taken));
            let left_out = ["build", "build/x/y", "a.md", "a.pyc", "x/y/a.pyc", "x/a.log", "a{b}"];
            prop_assert!(!left_out.iter().any(is_taken));
        }
    }
}
