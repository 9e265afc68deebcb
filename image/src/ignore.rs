//! Parses `.dockerignore`, which lists the files to leave out of a build's context.

use anyhow::{Context, Result};
use kindling_archive::Exclusions;

use crate::lines_of;

/// The ignore file's name in the context. For a Dockerfile called `NAME`, a `NAME.dockerignore`
/// beside it takes precedence.
pub const FILE: &str = ".dockerignore";

pub fn parse(text: &str) -> Result<Exclusions> {
    let mut exclusions = Exclusions::default();
    for (line, number) in lines_of(text).iter().zip(1..) {
        if !line.starts_with('#') {
            exclusions.add(line.trim()).with_context(|| format!("line {number}"))?;
        }
    }
    Ok(exclusions)
}

#[cfg(test)]
mod tests {
    use kindling_archive::Choice;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn patterns_mean_the_same_however_the_file_is_saved(bom in "\u{feff}?", end in " ?(\r\n|\n|\r){1,2}") {
            let lines = ["/build/", "# notes", "*.md", "! README.md", "**/*.pyc", "**.log", "./a{b}", "!build/keep"];
            let ignore = parse(&(bom + &lines.join(&end))).unwrap();
            let is_taken = |path: &&str| matches!(ignore.choose(path.as_ref()), Choice::Take);
            let taken = ["README.md", "docs/a.md", "src/build", "# notes", "ab", "build/keep/x"];
            prop_assert!(taken.iter().all(is_taken));
            let left_out = ["build", "build/x/y", "a.md", "a.pyc", "x/y/a.pyc", "x/a.log", "a{b}"];
            prop_assert!(!left_out.iter().any(is_taken));
        }
    }
}
