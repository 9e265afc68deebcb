//! The store: the kernel, the VMM, the templates, the snapshots, and the jails of running VMs.
//!
//! They share one file system so that a disk can be a reflink and a memory file a hard link.

use std::fs::{self, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::Mutex;

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempDir;

use crate::{StateDir, StateLock, remove_tree, volume};

/// The version of the store's layout.
const FORMAT: &str = "1";

pub struct Store {
    lock: StateLock,
    root: PathBuf,
    /// Held while removing a template's directory, or adding a first version to one.
    pub(crate) template_folders: Mutex<()>,
}

impl Store {
    /// Opens the store, creating it if needed. Calls `warn` with the reason if it cannot use btrfs.
    pub fn create(lock: StateLock, image_bytes: Option<u64>, warn: impl Fn(&str)) -> Result<Self> {
        let (state, root) = (lock.dir(), lock.dir().store());
        fs::create_dir_all(&root).with_context(|| format!("cannot make {}", root.display()))?;
        remount(state)?;
        let format = root.join("format");
        if !format.exists() {
            if !volume::is_btrfs(&root)
                && let Err(error) =
                    volume::create_image(&state.store_image(), &state.store(), image_bytes)
            {
                warn(&format!("each disk will be a slow copy, as btrfs is unavailable: {error:#}"));
            }
            fs::set_permissions(&root, Permissions::from_mode(0o700))?;
            let draft = format.with_extension("new");
            fs::write(&draft, format!("{FORMAT}\n")).and_then(|()| fs::rename(draft, format))?;
        }
        Self::open(lock)
    }

    pub fn open(lock: StateLock) -> Result<Self> {
        let root = lock.dir().store();
        remount(lock.dir())?;
        let format = match fs::read_to_string(root.join("format")) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                bail!("{} holds no store; run `kindling setup`", lock.dir().path().display())
            }
            result => result.context("cannot read the store's format")?,
        };
        let format = format.trim();
        ensure!(format == FORMAT, "the store has format {format:?}; it needs a newer kindling");
        let store = Self { lock, root, template_folders: Mutex::default() };
        remove_tree(&store.scratch_dir())?;
        for folder in [
            store.templates_dir(),
            store.scratch_dir(),
            store.jails_dir(),
            store.vmm_dir(),
            store.snapshots_dir(),
        ] {
            fs::create_dir_all(&folder)
                .with_context(|| format!("cannot make {}", folder.display()))?;
        }
        Ok(store)
    }

    pub fn state(&self) -> &StateDir {
        self.lock.dir()
    }

    pub fn kernel_dir(&self) -> PathBuf {
        self.root.join("kernel")
    }

    pub fn vmm_dir(&self) -> PathBuf {
        self.state().vmm_dir()
    }

    pub fn jails_dir(&self) -> PathBuf {
        self.root.join("jails")
    }

    /// A temporary directory. It is deleted when dropped, or when the store is next opened.
    pub fn scratch(&self, purpose: &str) -> Result<TempDir> {
        TempDir::with_prefix_in(purpose, self.scratch_dir()).context("cannot write to the store")
    }

    fn scratch_dir(&self) -> PathBuf {
        self.root.join("scratch")
    }

    pub fn snapshots_dir(&self) -> PathBuf {
        self.root.join("snapshots")
    }

    pub fn templates_dir(&self) -> PathBuf {
        self.state().templates_dir()
    }

    pub(crate) fn shared_dir(&self) -> PathBuf {
        self.root.join("shared")
    }
}

/// Mounts the store's image again if a reboot has unmounted it.
fn remount(state: &StateDir) -> Result<()> {
    if state.is_unmounted() {
        volume::mount_image(&state.store_image(), &state.store())?;
    }
    Ok(())
}
