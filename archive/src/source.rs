//! Which files one source of a Dockerfile's `COPY` takes. The daemon applies it to a build's
//! context, and the agent to another stage's disk.

use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::{Choice, Exclusions, Pattern, absolute, has_wildcards};

#[derive(Clone)]
pub struct CopySource {
    /// The file or folder to copy, with no leading slash. It may have wildcards.
    pub path: String,
    /// A path that must exist, for `--parents` with no wildcard.
    pub required: Option<String>,
    /// For `--parents`: the pattern to match below `path`, and its prefix before any wildcard.
    only: Option<(Pattern, PathBuf)>,
    excluded: Exclusions,
}

impl CopySource {
    /// With `keeps_parents`, paths are kept from the root, or from a `/./` in `text`.
    pub fn new(text: &str, keeps_parents: bool, excludes: &[String]) -> Result<Self> {
        let relative = |path: &str| absolute("/", path)[1..].to_owned();
        let mut excluded = Exclusions::default();
        excludes.iter().try_for_each(|pattern| excluded.add(pattern))?;
        let (path, kept) = match keeps_parents {
            true => text.split_once("/./").unwrap_or(("", text)),
            false => (text, ""),
        };
        let (path, kept) = (relative(path), relative(kept));
        let (mut only, mut required) = (None, None);
        if !kept.is_empty() {
            let fixed = kept.split('/').take_while(|name| !has_wildcards(name)).collect();
            only = Some((Pattern::parse(&kept)?, fixed));
            required = (!has_wildcards(text)).then(|| relative(text));
        }
        Ok(Self { path, required, only, excluded })
    }

    /// `path` is relative to the copied folder, or is the copied file's name.
    pub fn choose(&self, path: &Path) -> Choice {
        match (&self.only, self.excluded.choose(path)) {
            (Some((pattern, fixed)), Choice::Take) if !pattern.matches_path_or_parent(path) => {
                let may_hold_matches = fixed.starts_with(path) || path.starts_with(fixed);
                if may_hold_matches { Choice::Search } else { Choice::Skip }
            }
            (_, choice) => choice,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn taken(source: &CopySource) -> Vec<&'static str> {
        let all = ["a.txt", "x/a.txt", "x/y/b.txt", "x/y/c.md", "z/a.txt"];
        all.into_iter().filter(|path| source.choose(path.as_ref()) == Choice::Take).collect()
    }

    #[test]
    fn parents_and_excludes_choose_as_in_the_reference() {
        let source = CopySource::new("./x/**/*.txt", true, &[]).unwrap();
        assert_eq!((&*source.path, taken(&source)), ("", vec!["x/a.txt", "x/y/b.txt"]));
        assert_eq!(source.choose("x/y".as_ref()), Choice::Search);
        assert_eq!(source.choose("z".as_ref()), Choice::Skip);

        let source = CopySource::new("/src/./x", true, &["**/*.md".into()]).unwrap();
        assert_eq!((&*source.path, source.required.as_deref()), ("src", Some("src/x")));
        assert_eq!(taken(&source), ["x/a.txt", "x/y/b.txt"]);

        let source = CopySource::new(".", false, &["*.txt".into(), "x".into()]).unwrap();
        assert_eq!(taken(&source), ["z/a.txt"]);
    }
}
