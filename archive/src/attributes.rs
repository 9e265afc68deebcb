//! An entry's owner, mode, time and extended attributes.

use std::ffi::OsStr;

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, Mode, Timespec, Timestamps, XattrFlags};
use rustix::io::Errno;

use crate::Entry;
use crate::root::Folder;

/// Which of an archive's attributes are applied when unpacking.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AttributePolicy {
    /// Ignores owners, set-id bits, extended attributes and devices, and applies the umask.
    Plain {
        umask: u32,
    },
    /// Applies all attributes except the owner, which is set to this uid and gid.
    OwnedBy(u32, u32),
    Exact,
}

pub struct Attributes {
    owner: Option<(u32, u32)>,
    /// `None` for a symlink.
    mode: Option<u32>,
    modified: i64,
    extended: Vec<(Vec<u8>, Vec<u8>)>,
}

impl Attributes {
    pub fn of(entry: &mut Entry, policy: AttributePolicy) -> Result<Self> {
        let header = entry.header();
        // Some writers leave these fields blank.
        let id = |id: std::io::Result<u64>| u32::try_from(id.unwrap_or(0)).context("its owner");
        let (owner, mask) = match policy {
            AttributePolicy::Plain { umask } => (None, 0o777 & !umask),
            AttributePolicy::OwnedBy(uid, gid) => (Some((uid, gid)), 0o7777),
            AttributePolicy::Exact => (Some((id(header.uid())?, id(header.gid())?)), 0o7777),
        };
        let mode = Some(header.mode()? & mask).filter(|_| !header.entry_type().is_symlink());
        let modified = header.mtime().unwrap_or(0).try_into().unwrap_or(0);
        let records = entry.pax_extensions()?.filter(|_| owner.is_some());
        let extended = records.into_iter().flatten().flatten().filter_map(|record| {
            let name = record.key_bytes().strip_prefix(b"SCHILY.xattr.")?;
            Some((name.into(), record.value_bytes().into()))
        });
        Ok(Self { owner, mode, modified, extended: extended.collect() })
    }

    /// `name` must be the file created for this entry. The owner is set first, since `chown` clears
    /// set-id bits and capabilities.
    pub fn apply(&self, folder: &Folder, name: &OsStr) -> Result<()> {
        self.owner.map_or(Ok(()), |owner| folder.chown(name, owner))?;
        if let Some(mode) = self.mode {
            rustix::fs::chmodat(&folder.0, name, Mode::from(mode), AtFlags::empty())?;
        }
        for (key, value) in &self.extended {
            match rustix::fs::lsetxattr(folder.path_of(name), &key[..], value, XattrFlags::empty())
            {
                // Skip unsupported attributes, such as macOS's, or `user.*` on a symlink.
                Ok(()) | Err(Errno::OPNOTSUPP | Errno::PERM) => {}
                Err(errno) => return Err(std::io::Error::from(errno)).context("its attributes"),
            }
        }
        let time = Timespec { tv_sec: self.modified, tv_nsec: 0 };
        let times = Timestamps { last_access: time, last_modification: time };
        Ok(rustix::fs::utimensat(&folder.0, name, &times, AtFlags::SYMLINK_NOFOLLOW)?)
    }
}
