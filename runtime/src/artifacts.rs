//! This host's repository of artifacts: in the configured bucket, or else in the store.
//!
//! Each host has a directory of its own under the configured URL, named by a random id, so hosts
//! that share a URL never collect each other's chunks. The nodes of a fleet share one directory.

use std::fs;
use std::io::ErrorKind;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use kindling_artifacts::{Bucket, FleetIndex, Location, Repository};
use kindling_keys::random_hex;
use kindling_snapfs::{StateDir, write_private};
use serde::{Deserialize, Serialize};
use tokio::sync::{Semaphore, watch};

use crate::config::ArtifactSettings;
use crate::tenants::Caller;

const FORMAT: u32 = 1;

/// Each takes a few threads and about 10 MiB.
const MAX_UPLOADS: usize = 4;
const MAX_DOWNLOADS: usize = 8;
const MAX_BACKGROUND_DOWNLOADS: usize = 2;

/// The file `artifacts/location.json`.
#[derive(Serialize, Deserialize)]
struct Stored {
    format: u32,
    id: String,
    /// `None` while the artifacts are in the store.
    url: Option<Location>,
}

pub struct Artifacts {
    pub repository: Arc<Repository>,
    /// The setting `[artifacts]`.
    pub settings: Option<ArtifactSettings>,
    pub uploads: Arc<Semaphore>,
    pub downloads: Arc<Semaphore>,
    /// For the memory of guests that are running already.
    pub background_downloads: Arc<Semaphore>,
    pub work: watch::Sender<()>,
    pub fleet: Option<Arc<FleetIndex>>,
}

impl Artifacts {
    /// If the configured URL has changed, this first moves the artifacts there. With none, they stay
    /// where they are. A node passes its fleet's id and index. This blocks.
    pub fn open(
        state: &StateDir,
        settings: Option<ArtifactSettings>,
        fleet: Option<(&str, Arc<FleetIndex>)>,
    ) -> Result<Self> {
        let (path, index) = (
            state.artifact_index().join("location.json"),
            state.artifact_index().join("manifests"),
        );
        let mut stored = read(&path).with_context(|| format!("cannot use {}", path.display()))?;
        let (id, fleet) = fleet.map(|(id, index)| (format!("fleet-{id}"), index)).unzip();
        let id = id.unwrap_or_else(|| stored.id.clone());
        let open = |stored: &Stored, index| {
            let in_store = || Location::of_folder(&state.local_artifacts());
            let location =
                stored.url.as_ref().map_or_else(in_store, |url| Ok(url.join(&stored.id)))?;
            let mut repository =
                Repository::open(Bucket::open(location, &Bucket::own_variables())?, index)?;
            if let Some(fleet) = fleet.clone().filter(|_| stored.id == id) {
                repository.share(fleet);
            }
            repository.prepare_for_writes().map(|()| repository)
        };
        let mut repository = open(&stored, index.clone())?;
        repository.check_against_fleet()?;
        if let Some(url) = settings
            .as_ref()
            .map(|it| &it.url)
            .filter(|url| stored.url.as_ref() != Some(url) || stored.id != id)
        {
            (stored.url, stored.id) = (Some(url.clone()), id.clone());
            // Both have the same index, since a copy has the same manifests.
            let new = open(&stored, index)?;
            let (from, to) = (&repository.bucket.location, &new.bucket.location);
            copy_all(&repository, &new)
                .with_context(|| format!("cannot move the artifacts from {from} to {to}"))?;
            write_private(&path, &serde_json::to_string(&stored)?)?;
            if let Err(error) = kindling_snapfs::remove_tree(&state.local_artifacts()) {
                tracing::warn!("{error:#}");
            }
            repository = new;
        }
        if settings.is_none() && stored.url.is_some() {
            let place = &repository.bucket.location;
            tracing::warn!(
                "[artifacts] is not set, so earlier artifacts stay in {place}, which must stay too"
            );
        }
        let [uploads, downloads, background_downloads] =
            [MAX_UPLOADS, MAX_DOWNLOADS, MAX_BACKGROUND_DOWNLOADS]
                .map(|most| Arc::new(Semaphore::new(most)));
        Ok(Self {
            repository: repository.into(),
            settings,
            uploads,
            downloads,
            background_downloads,
            work: watch::Sender::new(()),
            fleet,
        })
    }

    /// Something may need an upload, an eviction or a collection.
    pub fn note_work(&self) {
        self.work.send_replace(());
    }

    /// False for a host that has no bucket, and no artifact or garbage in its store.
    pub fn is_in_use(&self) -> bool {
        self.settings.is_some() || self.repository.may_have_garbage() || !self.repository.is_empty()
    }

    /// Whether what this tenant stores becomes an artifact.
    pub fn takes_data_of(&self, owner: &Caller) -> bool {
        self.settings.is_some() || owner.has_own_key()
    }
}

fn read(path: &std::path::Path) -> Result<Stored> {
    let json: serde_json::Value = match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            return Ok(Stored { format: FORMAT, id: random_hex::<8>(), url: None });
        }
        bytes => serde_json::from_slice(&bytes?)?,
    };
    let format = &json["format"];
    ensure!(*format == FORMAT, "it has format {format}, and needs a newer kindling");
    Ok(serde_json::from_value(json)?)
}

fn copy_all(from: &Repository, to: &Repository) -> Result<()> {
    let names = from.names();
    if !names.is_empty() {
        tracing::info!(
            "copying {} artifacts from {} to {}",
            names.len(),
            from.bucket.location,
            to.bucket.location
        );
        to.survey()?;
    }
    names.iter().try_for_each(|name| to.copy_from(from, name, None))?;
    to.end_survey();
    Ok(())
}
