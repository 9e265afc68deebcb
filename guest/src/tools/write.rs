//! The tool that writes a file.
//!
//! The bytes go to an unnamed file, so a killed tool leaves the old file intact. The new file is
//! then renamed over the old one, unless that would differ from writing to the old one.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{BufWriter, Read, Seek, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use kindling_archive::TEMP_PREFIX;
use rustix::fs::{Access, AtFlags, CWD};
use rustix::io::Errno;

use super::{BUFFER_BYTES, files, relay};
use crate::sys::fd_path;

/// The kernel's own limit on a chain of symlinks.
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
        // This happens in /proc and /sys, and in a directory that the user may not write to.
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
    // Only root can change a file's owner.
    if old.is_some_and(|old| fchown(new, Some(old.uid()), Some(old.gid())).is_err()) {
        return Ok(false);
    }
    if let Some(mode) = mode.or(old.map(Metadata::mode)) {
        new.set_permissions(Permissions::from_mode(mode))?;
    }
    let draft = target.with_file_name(format!("{TEMP_PREFIX}{}", std::process::id()));
    rustix::fs::linkat(CWD, fd_path(new), CWD, &draft, AtFlags::SYMLINK_FOLLOW)?;
    match rustix::fs::rename(&draft, target).inspect_err(|_| drop(fs::remove_file(&draft))) {
        Err(Errno::BUSY) => Ok(false),
        result => Ok(result.map(|()| true)?),
    }
}

fn write_in_place(target: &Path, mode: Option<u32>, bytes: impl Read) -> Result<()> {
    let file = File::options().write(true).open(target)?;
    // The mode is set first, so that a failure to set it leaves the old contents.
    mode.map_or(Ok(()), |mode| file.set_permissions(Permissions::from_mode(mode)))?;
    file.set_len(0)?;
    // A file in /proc or /sys needs its value in a single write.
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
