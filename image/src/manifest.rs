//! An image, as its index, manifest and configuration describe it.

use std::io::Write;

use anyhow::{Context, Result, bail, ensure};
use kindling_archive::absolute;
use serde::{Deserialize, Serialize};

use crate::{Blob, Digest, Hashing, decompress};

/// The limit on nested indexes above a manifest.
const MAX_DEPTH: usize = 4;

/// The environment, working directory and user that an image sets for its commands.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Defaults {
    pub env: Vec<(String, String)>,
    pub workdir: Option<String>,
    pub user: Option<String>,
}

/// The settings that a Dockerfile inherits from its base image.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BuildSettings {
    /// From `SHELL`.
    pub shell: Option<Vec<String>>,
    /// The instructions stored by `ONBUILD`.
    pub on_build: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ImageConfig {
    pub defaults: Defaults,
    pub for_builds: BuildSettings,
}

pub struct Image {
    pub config: ImageConfig,
    /// The bottom layer is first.
    pub layers: Vec<Layer>,
}

#[derive(Clone)]
pub struct Layer {
    /// `digest` is of the layer as stored, and `plain_digest` of the uncompressed tar. Not every
    /// source provides them.
    pub digest: Option<Digest>,
    pub plain_digest: Option<Digest>,
    pub len: u64,
    /// `None` if the layer is in a registry.
    pub blob: Option<Blob>,
}

impl Layer {
    /// Writes the layer as uncompressed tar. A wrong digest may be detected only after all is
    /// written.
    pub fn write(&self, blob: &Blob, out: &mut dyn Write) -> Result<()> {
        if let Some(digest) = &self.digest {
            digest.check(&blob.digest()?)?;
        }
        let mut out = Hashing::new(out);
        decompress(blob, &mut out)?;
        let found = out.finish();
        self.plain_digest.as_ref().map_or(Ok(()), |digest| digest.check(&found))
    }
}

/// An index or a manifest. An index has `manifests`, and a manifest has the other fields.
#[derive(Deserialize)]
struct Document {
    manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

#[derive(Deserialize)]
struct Descriptor {
    digest: Digest,
    size: u64,
    platform: Option<Platform>,
}

#[derive(Deserialize)]
struct Platform {
    os: Option<String>,
    architecture: Option<String>,
}

impl Platform {
    fn name(&self) -> String {
        let (os, architecture) = (self.os.as_deref(), self.architecture.as_deref());
        let name = format!("{}/{}", os.unwrap_or("linux"), architecture.unwrap_or("amd64"));
        if is_own_platform(&name) { PLATFORM.into() } else { name }
    }
}

pub const PLATFORM: &str = "linux/amd64";

/// Whether it is one of Docker's spellings of [`PLATFORM`].
pub fn is_own_platform(text: &str) -> bool {
    let text = text.to_lowercase();
    let is_own = |name| matches!(name, "amd64" | "x86_64" | "x86-64");
    match text.split('/').collect::<Vec<_>>()[..] {
        ["" | "linux"] => true,
        [name] | ["linux", name] | ["linux", name, "" | "v1" | "v2" | "v3" | "v4"] => is_own(name),
        _ => false,
    }
}

#[derive(Deserialize)]
struct Config {
    #[serde(flatten)]
    platform: Platform,
    config: Option<Settings>,
    rootfs: Root,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Settings {
    env: Option<Vec<String>>,
    working_dir: Option<String>,
    user: Option<String>,
    shell: Option<Vec<String>>,
    on_build: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct Root {
    diff_ids: Option<Vec<Digest>>,
}

/// A registry serves manifests and blobs under different paths.
#[derive(Clone, Copy)]
pub enum ObjectKind {
    Manifests,
    Blobs,
}

/// Resolves an index or a manifest to the image for this platform.
pub async fn resolve(
    mut bytes: Vec<u8>,
    mut fetch: impl AsyncFnMut(ObjectKind, &Digest) -> Result<Vec<u8>>,
) -> Result<Image> {
    let mut checked = async |kind, digest: &Digest| {
        let bytes = fetch(kind, digest).await?;
        digest.check(&Digest::of(&bytes)).map(|()| bytes)
    };
    for _ in 0..MAX_DEPTH {
        match serde_json::from_slice(&bytes).context("its manifest is not valid")? {
            Document { manifests: Some(all), .. } => {
                bytes =
                    checked(ObjectKind::Manifests, choose(&all)?).await.context("its manifest")?;
            }
            Document { config: Some(config), layers, .. } => {
                let config =
                    checked(ObjectKind::Blobs, &config.digest).await.context("its config")?;
                let layers =
                    layers.into_iter().flatten().map(|Descriptor { digest, size, .. }| Layer {
                        digest: Some(digest),
                        plain_digest: None,
                        len: size,
                        blob: None,
                    });
                return assemble(&config, layers.collect());
            }
            _ => bail!("its manifest is in neither OCI's format nor Docker's schema 2"),
        }
    }
    bail!("its indexes nest too deeply")
}

fn choose(all: &[Descriptor]) -> Result<&Digest> {
    let name = |one: &Descriptor| one.platform.as_ref().map(Platform::name);
    let exact = all.iter().find(|one| name(one).is_some_and(|name| name == PLATFORM));
    let mut unmarked = all.iter().filter(|one| one.platform.is_none()).map(|one| &one.digest);
    match (exact, unmarked.next()) {
        (Some(exact), _) => Ok(&exact.digest),
        (None, Some(first)) if unmarked.all(|other| other == first) => Ok(first),
        (None, Some(_)) => bail!("it holds several images; save only one"),
        (None, None) => {
            let names: Vec<_> = all.iter().filter_map(name).collect();
            bail!("it is not made for {PLATFORM}, only for: {}", names.join(", "))
        }
    }
}

pub fn assemble(config: &[u8], mut layers: Vec<Layer>) -> Result<Image> {
    let Config { platform, config, rootfs } =
        serde_json::from_slice(config).context("its config is not valid")?;
    ensure!(platform.name() == PLATFORM, "it is made for {}, not {PLATFORM}", platform.name());
    let digests = rootfs.diff_ids.unwrap_or_default();
    let (listed, held) = (digests.len(), layers.len());
    ensure!(listed == held, "its config lists {listed} layers, and its manifest {held}");
    layers.iter_mut().zip(digests).for_each(|(layer, digest)| layer.plain_digest = Some(digest));
    let Settings { env, working_dir, user, shell, on_build } = config.unwrap_or_default();
    let pair = |text: String| text.split_once('=').map(|(name, value)| (name.into(), value.into()));
    let defaults = Defaults {
        env: env.into_iter().flatten().filter_map(pair).collect(),
        workdir: working_dir.filter(|path| !path.is_empty()).map(|path| absolute("/", &path)),
        user: user.and_then(account),
    };
    let (shell, on_build) = (shell.filter(|it| !it.is_empty()), on_build.unwrap_or_default());
    let config = ImageConfig { defaults, for_builds: BuildSettings { shell, on_build } };
    Ok(Image { config, layers })
}

/// Converts Docker's `USER` to a guest account. Docker puts a numeric user with no passwd entry in
/// root's group, which an empty group (`1000:`) asks for here.
pub fn account(user: String) -> Option<String> {
    let group = if user.parse::<u32>().is_ok() { ":" } else { "" };
    (!user.is_empty()).then(|| user + group)
}
