//! An image's name, as Docker reads it.

use std::fmt;
use std::str::FromStr;

use anyhow::{Error, Result, ensure};

use crate::Digest;

const HUB: &str = "docker.io";

#[derive(Clone, Debug, PartialEq)]
pub struct Reference {
    /// A host, with an optional port.
    pub registry: String,
    pub repository: String,
    pub tag: String,
    /// Takes precedence over the tag.
    pub digest: Option<Digest>,
}

impl Reference {
    pub(crate) fn is_on_hub(&self) -> bool {
        self.registry == HUB
    }

    /// The host name to connect to for this registry.
    pub fn host(&self) -> String {
        let prefix = if self.registry == HUB { "registry-1." } else { "" };
        format!("{prefix}{}", self.registry)
    }

    /// The key under which Docker stores this registry's credentials.
    pub fn login(&self) -> String {
        if self.registry == HUB {
            format!("https://index.{HUB}/v1/")
        } else {
            self.registry.clone()
        }
    }
}

impl FromStr for Reference {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, digest) = text.split_once('@').map_or((text, None), |(a, b)| (a, Some(b)));
        let is_host = |first: &str| first.contains(['.', ':']) || first == "localhost";
        let (registry, rest) =
            name.split_once('/').filter(|(first, _)| is_host(first)).unwrap_or((HUB, name));
        let registry = if registry.strip_prefix("index.") == Some(HUB) { HUB } else { registry };
        let (repository, tag) = rest.split_once(':').unwrap_or((rest, "latest"));
        let is_word = |word: &str, others: &str| {
            word.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_' || c == '[')
                && word.chars().all(|c| c.is_ascii_alphanumeric() || others.contains(c))
        };
        let is_name = |name: &str| is_word(name, "._-") && name == name.to_ascii_lowercase();
        ensure!(
            text.len() <= 512
                && is_word(registry, ".-:[]")
                && is_word(tag, "._-")
                && repository.split('/').all(is_name),
            "{text:?} is not an image's name, such as python:3.13 or example.com/team/app:v1"
        );
        let library = if registry == HUB && !repository.contains('/') { "library/" } else { "" };
        Ok(Self {
            registry: registry.into(),
            repository: format!("{library}{repository}"),
            tag: tag.into(),
            digest: digest.map(|digest| digest.to_owned().try_into()).transpose()?,
        })
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}/{}:{}", self.registry, self.repository, self.tag)?;
        self.digest.iter().try_for_each(|digest| write!(out, "@{digest}"))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn short_names_are_completed_and_odd_ones_refused() {
        let full = |text: &str| text.parse().ok().map(|it: Reference| it.to_string());
        assert_eq!(full("python:3.13").unwrap(), format!("{HUB}/library/python:3.13"));
        assert_eq!(full("team/app").unwrap(), format!("{HUB}/team/app:latest"));
        assert_eq!(full("localhost:5000/a").unwrap(), "localhost:5000/a:latest");
        for text in
            ["", "App", "a/../b", "a:", "a?x", "https://a.test/b", "u@a.test/b", "a@sha256:1"]
        {
            assert_eq!(full(text), None, "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_full_name_reads_back_the_same(text in "[ab./:_-]{1,12}(@sha256:[0-9a-f]{64})?") {
            if let Ok(reference) = text.parse::<Reference>() {
                prop_assert_eq!(reference.to_string().parse::<Reference>().unwrap(), reference);
            }
        }
    }
}
