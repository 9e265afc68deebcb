//! File helpers that the rest of the store is built on.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use rustix::fs::OFlags;
use rustix::io::Errno;
use tempfile::NamedTempFile;

use crate::extents::data_extents;

/// Makes `to` a private copy of `from`: a reflink if the file system can, or else a sparse copy.
pub fn clone_file(from: &Path, to: &Path) -> Result<File> {
    let copy = || -> io::Result<File> {
        let source = open_regular_file(from)?;
        let target = File::options().write(true).create_new(true).mode(0o600).open(to)?;
        clone_into(&source, &target).map(|()| target)
    };
    copy().with_context(|| format!("cannot copy {} to {}", from.display(), to.display()))
}

/// Like [`clone_file`], into a file that is open and empty.
pub fn clone_into(source: &File, target: &File) -> io::Result<()> {
    match rustix::fs::ioctl_ficlone(target, source) {
        Err(Errno::OPNOTSUPP | Errno::XDEV | Errno::INVAL | Errno::NOTTY) => {
            copy_sparse(source, target)
        }
        result => Ok(result?),
    }
}

/// A VMM can write in its jail, so what is found there may be a link or a FIFO.
pub fn open_regular_file(path: &Path) -> io::Result<File> {
    let flags = (OFlags::NOFOLLOW | OFlags::NONBLOCK).bits() as i32;
    let file = File::options().read(true).custom_flags(flags).open(path)?;
    match file.metadata()?.is_file() {
        true => Ok(file),
        false => Err(io::Error::other("it is not a regular file")),
    }
}

fn copy_sparse(mut source: &File, mut target: &File) -> io::Result<()> {
    target.set_len(source.metadata()?.len())?;
    for extent in data_extents(source)? {
        source.seek(io::SeekFrom::Start(extent.start))?;
        target.seek(io::SeekFrom::Start(extent.start))?;
        io::copy(&mut source.take(extent.end - extent.start), &mut target)?;
    }
    Ok(())
}

/// Makes a sparse ext4 image of `len` bytes, which holds `tree` or is empty.
pub fn make_disk(image: &Path, len: u64, tree: Option<&Path>) -> Result<()> {
    make_ext4(image, len, tree, &[])
}

/// Makes an empty ext4 image, to whose root any user may write.
pub fn make_volume_disk(image: &Path, len: u64) -> Result<()> {
    // A small volume gets the same inodes as a large one, since it may grow.
    make_ext4(image, len, None, &["-T", "default"])?;
    run_tool(Command::new("debugfs").args(["-w", "-R", "sif / mode 040777"]).arg(image)).map(drop)
}

/// Makes an ext4 image of `tree` with no journal, for guests to mount read-only.
pub fn make_read_only_disk(image: &Path, tree: &Path) -> Result<()> {
    let len = (allocated_bytes(tree) * 2).next_multiple_of(1 << 20) + (64 << 20);
    make_ext4(image, len, Some(tree), &["-O", "^has_journal"])?;
    Ok(fs::set_permissions(image, Permissions::from_mode(0o444))?)
}

fn make_ext4(image: &Path, len: u64, tree: Option<&Path>, options: &[&str]) -> Result<()> {
    File::create_new(image)?.set_len(len)?;
    // The file is new, so what these options leave unwritten reads as zeros.
    let sparse = "lazy_itable_init=1,lazy_journal_init=1,nodiscard";
    let mut mkfs = Command::new("mkfs.ext4");
    mkfs.args(["-q", "-m", "0", "-b", "4096", "-E", sparse]).args(options);
    run_tool(mkfs.args(tree.iter().flat_map(|tree| [Path::new("-d"), tree])).arg(image)).map(drop)
}

/// Writes a file that only its owner can read. A crash never leaves it partly written.
pub fn write_private(path: &Path, text: &str) -> Result<()> {
    let write = || -> io::Result<()> {
        let folder = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
        // A temporary file is private from the start.
        let mut file = NamedTempFile::new_in(folder)?;
        file.write_all(text.as_bytes())?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        File::open(folder)?.sync_all()
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// The paths in a directory, or none if it cannot be read.
pub fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

pub(crate) fn names_in(folder: &Path) -> Result<Vec<String>> {
    let entries = fs::read_dir(folder).with_context(|| format!("cannot list {}", folder.display()));
    Ok(entries?.flatten().filter_map(|entry| entry.file_name().into_string().ok()).collect())
}

/// Removes a directory and its contents. A missing directory is not an error.
pub fn remove_tree(path: &Path) -> Result<()> {
    match fs::remove_dir_all(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result.with_context(|| format!("cannot remove {}", path.display())),
    }
}

/// Runs a host program and returns its stdout. An error quotes the last lines of its stderr.
pub fn run_tool(command: &mut Command) -> Result<Vec<u8>> {
    let name = command.get_program().display().to_string();
    let output = command
        .stdin(Stdio::null())
        .output()
        .with_context(|| format!("cannot run {name}; is it installed?"))?;
    let errors = String::from_utf8_lossy(&output.stderr);
    let lines: Vec<_> = errors.trim().lines().collect();
    let last = lines[lines.len().saturating_sub(12)..].join("\n");
    ensure!(output.status.success(), "{name} failed ({}): {last}", output.status);
    Ok(output.stdout)
}

/// Bytes allocated to a file or a directory tree. A shared block counts once for each file.
pub fn allocated_bytes(path: &Path) -> u64 {
    match path.symlink_metadata() {
        Ok(found) if found.is_dir() => entries(path).map(|path| allocated_bytes(&path)).sum(),
        found => found.map_or(0, |file| file.blocks() * 512),
    }
}

/// The highest number among the names in a template's directory.
pub fn newest_version(template: &Path) -> Option<u64> {
    names_in(template)
        .ok()?
        .iter()
        .filter_map(|name| name.trim_end_matches(".archived").parse().ok())
        .max()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{FileExt, MetadataExt};

    use super::*;

    #[test]
    fn a_copy_keeps_the_bytes_and_the_holes() {
        let dir = tempfile::tempdir().unwrap();
        let (from, to) = (dir.path().join("from"), dir.path().join("to"));
        let file = File::create(&from).unwrap();
        file.set_len(16 << 20).unwrap();
        file.write_all_at(b"first", 5).unwrap();
        file.write_all_at(b"second", 9 << 20).unwrap();
        let copy = clone_file(&from, &to).unwrap();
        assert!(fs::read(from).unwrap() == fs::read(to).unwrap());
        assert!(copy.metadata().unwrap().blocks() * 512 < 1 << 20);
    }
}
