//! File tools that run as root on a user's behalf. Relative paths start at that user's home, and
//! new files belong to that user.

use std::fs::{self, File};
use std::io::{BufWriter, ErrorKind, Write};
use std::os::unix::fs::{OpenOptionsExt, chown, fchown};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use kindling_wire::path;

use kindling_wire::tool::{Metadata, UserFileOp};
use rustix::io::Errno;

use super::listing::describe;
use super::metadata;
use super::{files, relay, watch};
use crate::account::{Account, Names};

pub fn run(user: &str, path: &str, op: UserFileOp, input: File, out: &mut File) -> Result<()> {
    let account = Account::find(user).with_context(|| format!("there is no user {user:?}"))?;
    let path = locate(&account.home, path);
    let done = perform(&account, &path, op, input, out);
    done.with_context(|| format!("{path:?}"))
}

fn perform(user: &Account, path: &Path, op: UserFileOp, input: File, out: &mut File) -> Result<()> {
    let parent = |path: &Path| make_folders(user, path.parent().ok_or(Errno::ISDIR)?);
    let shown = match op {
        UserFileOp::Read => return files::read(path, out),
        UserFileOp::Watch { recursive } => {
            return watch::run(path, recursive, Some(input), None, out);
        }
        UserFileOp::WatchWithEntries { recursive } => {
            return watch::run(path, recursive, Some(input), Some(Names::read()), out);
        }
        UserFileOp::List { depth } => {
            let mut out = BufWriter::new(out);
            list(path, depth, &Names::read(), &mut out)?;
            return Ok(out.flush()?);
        }
        UserFileOp::Remove => {
            let is_gone =
                fs::symlink_metadata(path).is_err_and(|e| e.kind() == ErrorKind::NotFound);
            return if is_gone { Ok(()) } else { files::remove(path, true) };
        }
        UserFileOp::Stat => path.into(),
        UserFileOp::Write => {
            return perform(user, path, UserFileOp::WriteWithMetadata(Metadata::new()), input, out);
        }
        UserFileOp::WriteWithMetadata(metadata) => {
            parent(path)?;
            // Opening a FIFO would wait for a reader.
            let mut options = File::options();
            options.write(true).create(true).truncate(true).custom_flags(libc::O_NONBLOCK);
            let file = options.open(path)?;
            files::require_file(&file.metadata()?)?;
            fchown(&file, Some(user.uid), Some(user.gid))?;
            metadata::replace(&file, &metadata)?;
            relay(input, file)?;
            path.into()
        }
        UserFileOp::MakeFolder => {
            ensure!(!path.is_dir(), Errno::EXIST);
            make_folders(user, path).map_err(|error| anyhow::anyhow!("{error:#}"))?;
            path.into()
        }
        UserFileOp::Move { to } => {
            let to = locate(&user.home, &to);
            fs::symlink_metadata(path)?;
            parent(&to)?;
            files::rename(path, &to, &mut std::io::sink())?;
            to
        }
    };
    describe(&shown, &Names::read())?.send(out)
}

/// Makes a path absolute, with no `~`, `.` or `..`.
fn locate(home: &str, text: &str) -> PathBuf {
    let path = &path::from_text(text);
    let mut clean = PathBuf::from("/");
    for part in Path::new(home).join(path.strip_prefix("~").unwrap_or(path)).components() {
        match part {
            Component::Normal(name) => clean.push(name),
            Component::ParentDir => _ = clean.pop(),
            _ => {}
        }
    }
    clean
}

fn make_folders(user: &Account, path: &Path) -> Result<()> {
    let missing: Vec<_> = path.ancestors().take_while(|folder| !folder.is_dir()).collect();
    for folder in missing.into_iter().rev() {
        match fs::create_dir(folder) {
            Ok(()) => chown(folder, Some(user.uid), Some(user.gid))?,
            // Another upload may have made it just now.
            Err(_) if folder.is_dir() => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

/// Lists depth first, each directory before its contents. Symlinks are listed, not followed.
fn list(folder: &Path, depth: u32, names: &Names, out: &mut impl Write) -> Result<()> {
    let mut entries: Vec<_> = fs::read_dir(folder)?.flatten().collect();
    entries.sort_by_cached_key(fs::DirEntry::file_name);
    for entry in entries {
        // The entry may have been deleted since `read_dir`.
        let Ok(listing) = describe(&entry.path(), names) else { continue };
        listing.send(out)?;
        if depth > 1
            && entry.file_type().is_ok_and(|it| it.is_dir())
            && let Err(error) = list(&entry.path(), depth - 1, names, out)
            && entry.path().exists()
        {
            return Err(error);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_begins_at_home_and_is_cleaned() {
        for (path, expected) in [
            ("", "/home/u"),
            ("a/./b/", "/home/u/a/b"),
            ("~/a", "/home/u/a"),
            ("~a", "/home/u/~a"),
            ("../../../etc", "/etc"),
            ("/a//~", "/a/~"),
        ] {
            assert_eq!(locate("/home/u", path).to_str(), Some(expected));
        }
    }
}
