//! Describes a file with its owner's name, its link's target and its metadata.

use std::fs;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Result;
use kindling_wire::path;
use kindling_wire::tool::{Listing, Reply};

use super::{files, metadata, reply};
use crate::account::Names;

pub struct Described(Listing, kindling_wire::tool::Metadata);

pub fn describe(path: &Path, names: &Names) -> Result<Described> {
    let mut entry = files::entry(path, false)?;
    let mut target_mode = entry.mode;
    if entry.target.is_some()
        && let Ok(target) = fs::canonicalize(path)
    {
        target_mode = target.metadata()?.mode();
        entry.target = Some(path::to_text(&target));
    }
    let (owner, group) = (names.user(entry.uid), names.group(entry.gid));
    Ok(Described(Listing { entry, target_mode, owner, group }, metadata::read(path)))
}

impl Described {
    pub fn send(self, out: &mut impl Write) -> Result<()> {
        let Self(listing, metadata) = self;
        if !metadata.is_empty() {
            reply(out, &Reply::Metadata(metadata))?;
        }
        reply(out, &Reply::Listing(listing))
    }
}
