//! The tools for single files and directories.

use std::collections::BinaryHeap;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use kindling_archive::{AttributePolicy, Choice, TEMP_PREFIX, Unpacker};
use kindling_wire::path;
use kindling_wire::tool::{Entry, Reply};
use rustix::io::Errno;

use super::{BUFFER_BYTES, relay, reply};

pub fn read(path: &Path, out: &mut File) -> Result<()> {
    // Opening a FIFO would wait for a writer.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    let found = file.metadata()?;
    require_file(&found)?;
    // Files in /proc and /sys report a wrong size.
    let mut start = Vec::with_capacity(BUFFER_BYTES);
    let read = (&file).take(BUFFER_BYTES as u64).read_to_end(&mut start)? as u64;
    let len = match read < BUFFER_BYTES as u64 {
        true => Some(read),
        false => Some(found.len()).filter(|len| *len >= read),
    };
    reply(out, &Reply::Ready { len })?;
    out.write_all(&start)?;
    Ok(relay(file.take(len.unwrap_or(u64::MAX) - read), out)?)
}

pub fn stat(path: &Path, follow: bool, out: &mut impl Write) -> Result<()> {
    reply(out, &Reply::Entry(entry(path, follow)?))
}

pub fn set_attributes(
    path: &Path,
    (uid, gid): (Option<u32>, Option<u32>),
    mode: Option<u32>,
    out: &mut File,
) -> Result<()> {
    chown(path, uid, gid)?;
    mode.map_or(Ok(()), |mode| fs::set_permissions(path, Permissions::from_mode(mode)))?;
    stat(path, false, out)
}

pub fn entry(path: &Path, follow: bool) -> Result<Entry> {
    let found = if follow { fs::metadata(path) } else { fs::symlink_metadata(path) }?;
    let text = |path: PathBuf| path::to_text(&path);
    Ok(Entry {
        path: text(std::path::absolute(path)?.components().collect()),
        mode: found.mode(),
        len: found.len(),
        uid: found.uid(),
        gid: found.gid(),
        modified: (found.mtime(), found.mtime_nsec() as u32),
        target: found.is_symlink().then(|| fs::read_link(path).map(text)).transpose()?,
    })
}

pub fn list(folder: &Path, after: &str, limit: u32, out: &mut File) -> Result<()> {
    let mut first = BinaryHeap::new();
    for entry in fs::read_dir(folder)? {
        let name = entry?.file_name();
        let text = path::to_text(name.as_ref());
        first.extend((*text > *after).then_some((text, name)));
        if first.len() > limit as usize {
            first.pop();
        }
    }
    let mut out = BufWriter::new(out);
    for (_, name) in first.into_sorted_vec() {
        let path = folder.join(name);
        // The entry may have been deleted since `read_dir`.
        if let Err(error) = stat(&path, false, &mut out)
            && !matches!(path.try_exists(), Ok(false))
        {
            return Err(error);
        }
    }
    Ok(out.flush()?)
}

pub fn rename(from: &Path, to: &Path, out: &mut impl Write) -> Result<()> {
    let (from, to) = (std::path::absolute(from)?, std::path::absolute(to)?);
    fs::symlink_metadata(&from)?;
    let folder = make_parent(&to)?;
    match fs::rename(&from, &to) {
        Err(error) if error.kind() == io::ErrorKind::CrossesDevices => {
            let draft = folder.join(format!("{TEMP_PREFIX}{}", std::process::id()));
            let moved = copy_into(&from, &draft).and_then(|copy| Ok(fs::rename(copy, &to)?));
            let _ = fs::remove_dir_all(draft);
            moved.and_then(|()| remove(&from, true))?;
        }
        result => result?,
    }
    stat(&to, false, out)
}

/// Returns the copy's path.
fn copy_into(from: &Path, folder: &Path) -> Result<PathBuf> {
    let (parent, name) = from.parent().zip(from.file_name()).context("it has no name")?;
    let is_root = rustix::process::geteuid().is_root();
    let policy = if is_root { AttributePolicy::Exact } else { AttributePolicy::Plain { umask: 0 } };
    let (unpacker, (reader, writer)) = (Unpacker::new("/".as_ref(), folder, policy)?, io::pipe()?);
    let choose = |path: &Path| if path.starts_with(name) { Choice::Take } else { Choice::Skip };
    std::thread::scope(|scope| {
        let packing = scope.spawn(move || kindling_archive::pack(parent, writer, choose));
        let unpacked = unpacker.unpack(&reader);
        io::copy(&mut &reader, &mut io::sink())?;
        packing.join().expect("a panic aborts").and(unpacked).map(|()| folder.join(name))
    })
}

pub fn remove(path: &Path, recursive: bool) -> Result<()> {
    // Strips any trailing slash, which would make a symlink mean its target.
    let path: PathBuf = path.components().collect();
    ensure!(path.file_name().is_some(), "give the folder by its name");
    Ok(match (fs::symlink_metadata(&path)?.is_dir(), recursive) {
        (true, true) => fs::remove_dir_all(path),
        (true, false) => fs::remove_dir(path),
        (false, _) => fs::remove_file(path),
    }?)
}

pub fn require_file(found: &Metadata) -> Result<()> {
    ensure!(!found.is_dir(), Errno::ISDIR);
    ensure!(found.is_file(), "it is a device, a pipe or a socket");
    Ok(())
}

pub fn make_parent(path: &Path) -> Result<&Path> {
    let folder = path.parent().ok_or(Errno::ISDIR)?;
    Ok(fs::create_dir_all(folder).map(|()| folder)?)
}
