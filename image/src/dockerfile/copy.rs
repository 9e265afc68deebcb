//! `COPY` and `ADD`.

use anyhow::{Context, Result, bail, ensure};
use kindling_archive::{CopySource, ModeChange, Pattern, has_wildcards};
use reqwest::Url;

use super::lines::Line;
use super::scope::Scope;
use super::steps::{CopyFiles, FindStage, Source};
use super::{MAX_PATH_BYTES, heredoc, syntax, words};
use crate::Digest;

const MAX_SOURCES: usize = 1024;
const MAX_EXCLUDES: usize = 64;

pub fn plan(line: &Line, scope: &Scope, find_stage: FindStage) -> Result<CopyFiles> {
    let ((flags, rest), is_add) = (line.flags(), line.name == "ADD");
    let (mut copy, mut checksum, mut unpacks) = (CopyFiles::default(), None, None);
    for (name, value) in flags {
        let value = value.map(|text| scope.expand(line, text)).transpose()?;
        let given = value.clone().filter(|value| !value.is_empty());
        match name {
            "--checksum" => {
                checksum = given.map(Digest::try_from).transpose().context("--checksum")?
            }
            "--chmod" => copy.mode = given,
            "--chown" => copy.owner = given,
            "--exclude" => copy.excludes.extend(given),
            "--from" => copy.from = given.map(|name| find_stage(&name)).transpose()?,
            "--parents" => copy.keeps_parents = syntax::switch((name, value.as_deref()))?,
            "--unpack" => unpacks = Some(syntax::switch((name, value.as_deref()))?),
            // `--link` changes only how Docker stores the layer.
            _ => {}
        }
    }
    copy.mode.as_deref().map(str::parse::<ModeChange>).transpose().context("--chmod")?;
    ensure!(copy.excludes.len() <= MAX_EXCLUDES, "it has over {MAX_EXCLUDES} of --exclude");
    copy.excludes.iter().try_for_each(|pattern| scope.budget.spend_on_pattern(pattern))?;
    CopySource::new("", false, &copy.excludes).context("--exclude")?;

    let mut paths = paths(line, rest, scope)?;
    let to = paths.pop().filter(|_| paths.len() + line.heredocs.len() > 0);
    let to = to.context("it takes sources and a destination")?;
    let is_folder = copy.keeps_parents || matches!(to.rsplit('/').next(), Some("" | "." | ".."));
    copy.to = scope.absolute(&to) + if is_folder { "/" } else { "" };
    for path in paths {
        copy.sources.push(match url(&path)? {
            Some(_) if !is_add => bail!("{path:?} is a URL, which only ADD takes"),
            Some(url) => {
                Source::Url { url, checksum: checksum.clone(), unpacks: unpacks == Some(true) }
            }
            None => {
                if copy.keeps_parents || has_wildcards(&path) {
                    scope.budget.spend_on_pattern(&path)?;
                }
                let source = CopySource::new(&path, copy.keeps_parents, &[])?;
                has_wildcards(&source.path).then(|| Pattern::parse(&source.path)).transpose()?;
                Source::Path { path, unpacks: unpacks.unwrap_or(is_add) }
            }
        });
    }
    for heredoc in &line.heredocs {
        let (name, text) = (heredoc.name.clone(), heredoc.contents());
        let text = if heredoc.expands { scope.expand_heredoc(&text)? } else { text };
        copy.sources.push(Source::Text { name, text });
    }
    let is_one_url = matches!(copy.sources[..], [Source::Url { .. }]);
    ensure!(checksum.is_none() || is_one_url, "--checksum is for one URL");
    ensure!(copy.from.is_none() || line.heredocs.is_empty(), "--from takes no here-document");
    Ok(copy)
}

/// The sources other than here-documents, and then the destination.
fn paths(line: &Line, rest: &str, scope: &Scope) -> Result<Vec<String>> {
    ensure!(line.heredocs.len() <= MAX_SOURCES, "it has over {MAX_SOURCES} sources");
    let mut plain = rest.to_owned();
    for (place, _) in heredoc::openings(rest).into_iter().rev() {
        ensure!(place.end < rest.len(), "a here-document cannot be the destination");
        plain.replace_range(place, "");
    }
    let split = |_| words::split(&plain, line.escape).map(Into::into).collect();
    let words: Vec<String> = serde_json::from_str(&plain).unwrap_or_else(split);
    ensure!(words.len() <= MAX_SOURCES, "it has over {MAX_SOURCES} sources");
    let expand = |word: &String| {
        let path = scope.expand(line, word)?;
        ensure!(path.len() <= MAX_PATH_BYTES, "a path is too long");
        Ok(path)
    };
    words.iter().map(expand).collect()
}

/// Returns `None` if the source is a local path.
fn url(source: &str) -> Result<Option<String>> {
    let is_web = source.starts_with("http://") || source.starts_with("https://");
    let url = is_web.then(|| Url::parse(source)).transpose().context("its URL is not valid")?;
    let is_git = ["git@", "git://", "ssh://"].iter().any(|start| source.starts_with(start))
        || url.as_ref().is_some_and(|url| url.path().ends_with(".git"));
    ensure!(!is_git, "a git repository is not supported as a source; clone it in a RUN step");
    ensure!(is_web || !source.contains("://"), "a URL must begin with http:// or https://");
    Ok(url.map(Into::into))
}
