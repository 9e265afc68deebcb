//! Brings an evicted snapshot back into the store.
//!
//! The directory appears once it has all but the memory, and the working set of that. The rest
//! arrives in the background, or sooner when the page server asks: see
//! [`kindling_snapfs::pages::download`].

use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use anyhow::{Context, Result};
use kindling_artifacts::Download;
use kindling_snapfs::pages::WorkingSet;
use kindling_snapfs::pages::download::{
    MISSING, SOCKET, decode_ranges, encode_ranges, is_unfinished, path_in,
};
use kindling_snapfs::{Snapshot, TemplateFile};
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::eviction::make_room;
use super::{LocalFiles, SnapshotHandle, SnapshotStore};
use crate::error::{self, Error};
use crate::template::StoredTemplate;
use crate::tenants::Caller;

/// The rest of a download waits this long, so that it does not slow the guest's first command.
const BACKGROUND_DELAY: Duration = Duration::from_secs(3);

/// A file in the download directory, made once all others are synced.
const SYNCED: &str = "synced";

const RETRY: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    All,
    AllButMemory,
}

/// A download that has memory left to fetch, or files left to sync.
pub struct Partial {
    /// Cancelled once the directory is complete and synced, or is no longer wanted.
    pub finished: CancellationToken,
    /// After a restart it is opened only once the owner's key is known.
    download: Mutex<Option<Arc<Download>>>,
    missing: File,
    has_working_set: bool,
    /// The download directory. Its path may by now be that of a later download.
    folder: File,
    files: Arc<Snapshot>,
    artifact: String,
    owner: Caller,
    snapshots: Arc<SnapshotStore>,
}

/// Does no I/O if the snapshot is in the store.
pub async fn fetch(snapshot: &Arc<SnapshotHandle>, need: Need) -> error::Result<LocalFiles> {
    let (local, snapshots) = (LocalFiles::hold(snapshot), &snapshot.snapshots);
    let own_turn = snapshot.cache_turn.clone().lock_owned().await;
    if !snapshot.is_local() && snapshot.is_uploaded() {
        let (turns, this) = (
            (own_turn, snapshots.artifacts.downloads.clone().acquire_owned().await),
            local.clone(),
        );
        snapshots.workers.call(move || begin(&this).map(|()| drop(turns))).await?;
    } else {
        drop(own_turn);
    }
    if let Some(partial) = snapshot.partial().filter(|_| need == Need::All) {
        let turn = snapshots.artifacts.downloads.clone().acquire_owned().await;
        snapshots.workers.call(move || partial.complete().map(|_| drop(turn))).await?;
    }
    Ok(local)
}

/// Goes on with what the last daemon was downloading for a VM that still runs. This blocks.
pub fn resume_download(snapshot: &LocalFiles) -> Result<()> {
    if is_unfinished(&snapshot.files.download) && snapshot.partial().is_none() {
        start_serving(snapshot, None)?;
    }
    Ok(())
}

/// Whether the snapshot that has this download directory may lack data after a crash.
pub fn may_be_incomplete(download: &Path) -> bool {
    download.exists() && !download.join(SYNCED).exists()
}

/// This blocks.
fn begin(snapshot: &LocalFiles) -> Result<()> {
    let SnapshotStore { store, artifacts, .. } = &*snapshot.snapshots;
    let (manifest, key) =
        (artifacts.repository.load(&snapshot.artifact())?, snapshot.owner.data_key()?);
    let template = manifest.template.as_ref().and_then(|id| StoredTemplate::with_id(store, id));
    let scratch = store.scratch("download")?;
    let (folder, memory) = (scratch.path().join("snapshot"), TemplateFile::Memory.name());
    let files = Snapshot::in_folder(&folder);
    fs::create_dir_all(&files.download)?;
    let base_of = |name: &str| template.as_ref()?.local_copy(name);
    let download = Download::begin(artifacts.repository.clone(), &manifest, key, &folder, base_of)?;
    make_room(&snapshot.snapshots, download.missing_bytes())?;
    download.fetch_all_but(memory)?;
    download.fetch_ranges(
        memory,
        &WorkingSet::of(&files).map_or_else(Vec::new, WorkingSet::prefetched),
    )?;

    fs::write(files.download.join(MISSING), encode_ranges(&download.missing(memory)))?;
    fs::rename(&folder, snapshot.directory())?;
    start_serving(snapshot, Some(download.into()))
        .inspect_err(|_| drop(snapshot.snapshots.remove_directory(&snapshot.directory())))?;
    snapshot.is_local.store(true, SeqCst);
    Ok(())
}

/// This blocks.
fn start_serving(snapshot: &LocalFiles, download: Option<Arc<Download>>) -> Result<()> {
    let (files, snapshots) = (snapshot.files.clone(), snapshot.snapshots.clone());
    let folder = File::open(&files.download)?;
    let _ = fs::remove_file(path_in(&folder, SOCKET));
    let _on_the_shard = snapshot.snapshots.shard.enter();
    let listener = UnixListener::bind(path_in(&folder, SOCKET))?;
    let partial = Arc::new(Partial {
        finished: CancellationToken::new(),
        download: download.into(),
        missing: File::options().write(true).open(files.download.join(MISSING))?,
        has_working_set: files.working_set.exists(),
        artifact: snapshot.artifact(),
        owner: snapshot.owner.clone(),
        folder,
        files,
        snapshots,
    });
    *snapshot.partial.lock() = Some(partial.clone());
    tokio::spawn(async move {
        tokio::select! {
            () = partial.finished.cancelled() => {}
            () = partial.clone().serve(listener) => {}
            () = partial.clone().finish() => partial.finished.cancel(),
        }
        // The download holds the owner's key.
        partial.download.lock().take();
    });
    Ok(())
}

impl Partial {
    /// The page server takes only a snapshot that has a working set.
    pub fn can_be_paged(&self) -> bool {
        self.has_working_set
    }

    pub(super) fn cancel(&self) {
        self.download.lock().iter().for_each(|download| download.cancel());
        self.finished.cancel();
    }

    /// This blocks.
    fn download(&self) -> Result<Arc<Download>> {
        if let Some(download) = self.download.lock().clone() {
            return Ok(download);
        }
        let (repository, key) =
            (self.snapshots.artifacts.repository.clone(), self.owner.data_key()?);
        let (manifest, missing) =
            (repository.load(&self.artifact)?, fs::read(self.files.download.join(MISSING))?);
        let file = (
            self.files.memory.parent().context("it has no directory")?,
            TemplateFile::Memory.name(),
        );
        let download =
            Arc::new(Download::resume(repository, &manifest, key, file, &decode_ranges(&missing))?);
        *self.download.lock() = Some(download.clone()).filter(|_| !self.finished.is_cancelled());
        Ok(download)
    }

    /// Afterwards no page server needs this download. This blocks.
    fn complete(&self) -> Result<Arc<Download>> {
        let download = self.download()?;
        download.fetch_all()?;
        self.missing.set_len(0)?;
        Ok(download)
    }

    async fn finish(self: Arc<Self>) {
        let (mut delay, mut has_warned) = (BACKGROUND_DELAY, false);
        loop {
            sleep(std::mem::replace(&mut delay, RETRY)).await;
            let (this, _turn) =
                (self.clone(), self.snapshots.artifacts.background_downloads.acquire().await);
            let finish = move || {
                this.complete()?.sync()?;
                Ok(File::create(path_in(&this.folder, SYNCED)).map(drop)?)
            };
            let Err(error) = self.snapshots.workers.call(finish).await else {
                return;
            };
            if !std::mem::replace(&mut has_warned, true) {
                tracing::warn!(
                    "{} is not complete yet, and its guest may have to wait: {error}",
                    self.artifact
                );
            }
        }
    }

    async fn serve(self: Arc<Self>, listener: UnixListener) {
        let mut sessions = JoinSet::new();
        loop {
            match listener.accept().await {
                Ok((stream, _)) => _ = sessions.spawn(self.clone().answer(stream)),
                Err(_) => sleep(RETRY).await,
            }
            while sessions.try_join_next().is_some() {}
        }
    }

    async fn answer(self: Arc<Self>, mut stream: UnixStream) -> std::io::Result<()> {
        loop {
            let (mut range, this) = ([0; 16], self.clone());
            stream.read_exact(&mut range).await?;
            let fetch = move || {
                this.download()?.fetch_ranges(TemplateFile::Memory.name(), &decode_ranges(&range))
            };
            let line = match self.snapshots.workers.call(fetch).await {
                Ok(()) => String::new(),
                Err(Error::Unusable(why)) => why,
                Err(_) => return Ok(()),
            };
            stream.write_all(format!("{line}\n").as_bytes()).await?;
        }
    }
}
