//! The tool that writes a file.
//!
//! The bytes go to a file with no name, so a tool that is killed leaves the old file as it was. The
//! new file then takes the old one's name, unless that would not be the same as writing to it.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{BufWriter, Read, Seek, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use kindling_archive::DRAFT_PREFIX;
use rustix::fs::{Access, AtFlags, CWD};
use rustix::io::Errno;

use super::{BUFFER_BYTES, files, relay};

/// As many as the kernel follows.
const MAX_LINKS: usize = 40;

pub fn run(path: &Path, mode: Option<u32>, input: File, out: &mut File) -> Result<()> {
    ensure!(!path.as_os_str().as_encoded_bytes().ends_with(b"/"), Errno::ISDIR);
    let target = follow(path.into())?;
    let old = fs::metadata(&target).ok();
    if let Some(old) = &old {
        files::require_file(old)?;
        rustix::fs::access(&target, Access::WRITE_OK)?;
    }
    let mut options = File::options();
    options.read(true).write(true).custom_flags(libc::O_TMPFILE);
    let (mut new, is_beside) = match options.open(files::make_parent(&target)?) {
        // As in /proc and /sys, or in a folder that the user may not write to.
        Err(_) if old.is_some() => {
            (options.open("/tmp").or_else(|_| options.open("/dev/shm"))?, false)
        }
        opened => (opened?, true),
    };
    relay(input, &mut new)?;
    // Another hard link would keep the old bytes, and a mount point cannot be replaced.
    let has_links = old.as_ref().is_some_and(|old| old.nlink() > 1);
    if !is_beside || has_links || !replace(&target, old.as_ref(), mode, &new)? {
        new.rewind()?;
        write_in_place(&target, mode, new)?;
    }
    files::stat(path, true, out)
}

/// Returns false if the old file is one that can be written, but not replaced.
fn replace(target: &Path, old: Option<&Metadata>, mode: Option<u32>, new: &File) -> Result<bool> {
    // Only root can give a file away.
    if old.is_some_and(|old| fchown(new, Some(old.uid()), Some(old.gid())).is_err()) {
        return Ok(false);
    }
    if let Some(mode) = mode.or(old.map(Metadata::mode)) {
        new.set_permissions(Permissions::from_mode(mode))?;
    }
    let draft = target.with_file_name(format!("{DRAFT_PREFIX}{}", std::process::id()));
    let nameless = format!("/proc/self/fd/{}", new.as_raw_fd());
    rustix::fs::linkat(CWD, nameless, CWD, &draft, AtFlags::SYMLINK_FOLLOW)?;
    match rustix::fs::rename(&draft, target).inspect_err(|_| drop(fs::remove_file(&draft))) {
        Err(Errno::BUSY) => Ok(false),
        result => Ok(result.map(|()| true)?),
    }
}

fn write_in_place(target: &Path, mode: Option<u32>, bytes: impl Read) -> Result<()> {
    let file = File::options().write(true).open(target)?;
    // First, so that a mode which the user may not set leaves the old bytes.
    mode.map_or(Ok(()), |mode| file.set_permissions(Permissions::from_mode(mode)))?;
    file.set_len(0)?;
    // The kernel takes a setting's value only in one write.
    let mut out = BufWriter::with_capacity(BUFFER_BYTES, file);
    relay(bytes, &mut out)?;
    Ok(out.flush()?)
}

/// Where a chain of links ends, whether or not anything is there.
fn follow(mut path: PathBuf) -> Result<PathBuf> {
    for _ in 0..MAX_LINKS {
        let Ok(target) = fs::read_link(&path) else { return Ok(path) };
        path = path.parent().unwrap_or(&path).join(target);
    }
    Err(Errno::LOOP.into())
}
