//! Saves a dead VM's disks before its jail is removed.
//!
//! They become a snapshot that has no memory. Its name follows from the jail's, so the next daemon
//! finds it whether or not this one has recorded it.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::Path;

use anyhow::{Context, Result};
use kindling_snapfs::{remove_tree, volume_file};
use kindling_wire::disks::VOLUME_DRIVES;

use crate::names;

/// The manifest of what the VM had started from. A crash of the host can lose it.
pub const RESCUED_MANIFEST: &str = "origin.json";

/// The name of the snapshot that holds the disks of this jail.
pub fn rescued_name(jail_id: &str) -> String {
    jail_id.replacen("vm-", "cp-", 1)
}

/// The VMM must have ended. It does nothing if the jail has no disk, and may be repeated.
pub fn rescue(jail: &Path, manifest: &Path, snapshots: &Path) -> Result<()> {
    let id = jail.file_name().unwrap_or_default().to_string_lossy();
    let (root, draft, to) =
        (jail.join("root"), jail.join("rescued"), snapshots.join(rescued_name(&id)));
    if to.exists() || !has_data(&root.join(names::DISK)) {
        return Ok(());
    }
    let run = || -> Result<()> {
        remove_tree(&draft)?;
        fs::create_dir(&draft)?;
        // A link needs no room for data, so this works on a full store.
        for name in (0..VOLUME_DRIVES).map(volume_file).chain([names::DISK.into()]) {
            if has_data(&root.join(&name)) {
                fs::hard_link(root.join(&name), draft.join(&name))?;
                File::open(draft.join(&name))?.sync_all()?;
            }
        }
        fs::hard_link(manifest, draft.join(RESCUED_MANIFEST)).or_else(ignore_missing)?;
        fs::rename(&draft, &to)?;
        Ok([&to, snapshots].into_iter().try_for_each(|it| File::open(it)?.sync_all())?)
    };
    run().with_context(|| format!("cannot save the disk of {}", jail.display()))
}

/// The VMM could have put anything at this path.
fn has_data(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|it| it.is_file() && it.len() > 0)
}

fn ignore_missing(error: io::Error) -> io::Result<()> {
    if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) }
}
