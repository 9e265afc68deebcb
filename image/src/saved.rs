//! An image in a tar archive: from `docker save`, an OCI layout, or a plain root file system.

use std::path::Path;

use anyhow::{Context as _, Result, bail};
use serde::Deserialize;

use crate::manifest::{self, Image, Layer};
use crate::{Blob, Context, Digest};

/// An archive with more entries than this is assumed to be a root file system.
const MAX_ENTRIES: usize = 10_000;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct SavedManifest {
    config: String,
    layers: Option<Vec<String>>,
}

/// `archive` is not compressed.
pub async fn read_image_archive(archive: Blob) -> Result<Image> {
    let files = Context::index(&archive, MAX_ENTRIES)?;
    let file = |path: &str| files.file(Path::new(path)).with_context(|| format!("it lacks {path}"));
    let saved = || {
        serde_json::from_slice::<Vec<SavedManifest>>(&file("manifest.json")?.bytes()?)
            .map_err(anyhow::Error::from)
    };
    // Try `manifest.json` first. Docker's newer archives are also OCI layouts, but their indexes
    // may list platforms that the archive lacks.
    match saved().as_deref() {
        Ok([SavedManifest { config, layers }]) => {
            let layer = |path: &String| {
                let blob = file(path)?;
                Ok(Layer {
                    digest: digest_in(path),
                    plain_digest: None,
                    len: blob.len,
                    blob: Some(blob),
                })
            };
            let bytes = file(config)?.bytes()?;
            digest_in(config)
                .map_or(Ok(()), |it| it.check(&Digest::of(&bytes)))
                .context("its config")?;
            manifest::assemble(&bytes, layers.iter().flatten().map(layer).collect::<Result<_>>()?)
        }
        Ok([_, _, ..]) => bail!("it holds several images; save only one"),
        _ if file("oci-layout").is_ok() => {
            let blob = |digest: &Digest| file(&format!("blobs/sha256/{}", digest.hex()));
            let index = file("index.json")?.bytes()?;
            let mut image =
                manifest::resolve(index, async |_, digest| blob(digest)?.bytes()).await?;
            for layer in &mut image.layers {
                layer.blob = layer.digest.as_ref().map(blob).transpose()?;
            }
            Ok(image)
        }
        _ if files.is_empty() => bail!("it holds no file"),
        _ if files.has_image_parts() => {
            bail!("it has an image's layers, but no valid manifest.json or index.json at its top")
        }
        _ => {
            let layer =
                Layer { digest: None, plain_digest: None, len: archive.len, blob: Some(archive) };
            Ok(Image { config: Default::default(), layers: vec![layer] })
        }
    }
}

/// Blobs and configs are named by their digests.
fn digest_in(path: &str) -> Option<Digest> {
    let hex = path.rsplit(['/', ':']).next()?.trim_end_matches(".json");
    format!("sha256:{hex}").try_into().ok()
}
