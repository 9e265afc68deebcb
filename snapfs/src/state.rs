//! The state directory: the paths in it, and the lock that gives it one owner.

use std::fs::{DirBuilder, File, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::files::newest_version;
use crate::volume;

/// How long to wait for the lock. A child that a killed daemon had just forked still holds the lock
/// until it calls `exec`.
const LOCK_TIMEOUT: Duration = Duration::from_secs(3);
const LOCK_RETRY: Duration = Duration::from_millis(10);

#[derive(Clone, Debug)]
pub struct StateDir(PathBuf);

/// Held by the one `setup` or daemon that may change a state directory.
pub struct StateLock {
    dir: StateDir,
    _file: File,
}

impl StateDir {
    pub fn new(path: &Path) -> Result<Self> {
        Ok(Self(std::path::absolute(path).context("the state folder has no usable path")?))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn api_key(&self) -> PathBuf {
        self.0.join("api-key")
    }

    /// Holds the URL at which the daemon last listened, for the local command line.
    pub fn url(&self) -> PathBuf {
        self.0.join("url")
    }

    /// The TLS certificate that the daemon served at that URL, if any.
    pub fn listener_certificate(&self) -> PathBuf {
        self.0.join("listener.der")
    }

    pub fn tenants(&self) -> PathBuf {
        self.0.join("tenants.db")
    }

    pub fn customer_keys(&self) -> PathBuf {
        self.0.join("customer-keys.db")
    }

    pub fn volumes(&self) -> PathBuf {
        self.0.join("volumes.db")
    }

    /// Says where this host's artifacts are, and has a copy of each one's manifest.
    pub fn artifact_index(&self) -> PathBuf {
        self.0.join("artifacts")
    }

    /// Holds the artifacts of a host that has no bucket.
    pub fn local_artifacts(&self) -> PathBuf {
        self.store().join("artifacts")
    }

    /// Exists from the first change that `kindling restore` makes until its last.
    pub fn unfinished_restore(&self) -> PathBuf {
        self.0.join("restore-unfinished")
    }

    /// Exists once the directory is a node's, and says of which fleet.
    pub fn membership(&self) -> PathBuf {
        self.0.join("fleet.json")
    }

    /// Says which of its fleet's builds each of a node's templates comes from.
    pub fn template_origins(&self) -> PathBuf {
        self.0.join("template-origins.json")
    }

    pub fn builds(&self) -> PathBuf {
        self.0.join("builds.db")
    }

    pub fn secrets(&self) -> PathBuf {
        self.0.join("secrets.db")
    }

    pub fn secrets_key(&self) -> PathBuf {
        self.0.join("secrets.key")
    }

    /// The key that signs preview links.
    pub fn preview_key(&self) -> PathBuf {
        self.0.join("preview.key")
    }

    pub fn audit(&self) -> PathBuf {
        self.0.join("audit.db")
    }

    /// What sandboxes have used, and their logs.
    pub fn metering(&self) -> PathBuf {
        self.0.join("metering.db")
    }

    /// The gateway's CA. It is in the store, with the snapshots that trust it.
    pub fn authority(&self) -> PathBuf {
        self.store().join("authority.json")
    }

    pub fn vmm_dir(&self) -> PathBuf {
        self.store().join("vmm")
    }

    /// The journal is outside the store, so that a delete can be recorded when the store is full.
    pub fn journal(&self) -> PathBuf {
        self.0.join("journal.db")
    }

    pub fn store(&self) -> PathBuf {
        self.0.join("store")
    }

    pub fn store_image(&self) -> PathBuf {
        self.0.join("store.img")
    }

    /// Whether the store is an image that has not been mounted since the host started.
    pub fn is_unmounted(&self) -> bool {
        self.store_image().exists() && !volume::is_mounted(&self.store())
    }

    pub fn has_template(&self, name: &str) -> bool {
        newest_version(&self.templates_dir().join(name)).is_some()
    }

    pub(crate) fn templates_dir(&self) -> PathBuf {
        self.store().join("templates")
    }

    pub fn has_reflinks(&self) -> bool {
        self.store_image().exists() || volume::is_btrfs(&self.store())
    }

    /// Free bytes in the store or on the file system that holds its image, whichever is less.
    pub fn free_bytes(&self) -> Result<u64> {
        let inside = volume::free_bytes(&self.store())?;
        if !self.store_image().exists() {
            return Ok(inside);
        }
        Ok(inside.min(volume::free_bytes(&self.0)?))
    }

    /// Creates the directory if needed, and locks it. Waits briefly if another process has the
    /// lock.
    pub fn lock(&self) -> Result<StateLock> {
        let shown = self.0.display();
        let file = DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&self.0)
            .and_then(|()| File::create(self.0.join("lock")))
            .with_context(|| format!("cannot write to the state folder {shown}"))?;
        let began = Instant::now();
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(StateLock { dir: self.clone(), _file: file }),
                Err(TryLockError::WouldBlock) => ensure!(
                    began.elapsed() < LOCK_TIMEOUT,
                    "another kindling is using the state folder {shown}; stop it, or pass --state-dir"
                ),
                Err(TryLockError::Error(error)) => {
                    return Err(error).context(format!("cannot lock {shown}"));
                }
            }
            std::thread::sleep(LOCK_RETRY);
        }
    }
}

impl StateLock {
    pub fn dir(&self) -> &StateDir {
        &self.dir
    }
}
