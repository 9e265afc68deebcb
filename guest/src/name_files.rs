//! The files in `/etc` that hold a sandbox's own names.
//!
//! Each is a link to a file in memory. A claim therefore writes nothing to the disk, and a restored
//! guest need not fault in the file system's journal before it answers.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::{Context, Result};
use rustix::mount::MountFlags;

use crate::system;

/// It is in `/etc`, so that the links also work where a program has a `/run` of its own.
const FOLDER: &str = ".kindling";

/// If this fails, the files are on the disk.
pub fn prepare() {
    let flags = MountFlags::NOSUID | MountFlags::NODEV;
    let _ = system::mount_at(&format!("/etc/{FOLDER}"), "tmpfs", flags, c"mode=755,size=64m");
}

/// Sets the text of `/etc/NAME`, and restores the link if something else has taken its place.
pub fn write(name: &str, text: &str) -> Result<()> {
    let (link, target) = (Path::new("/etc").join(name), Path::new(FOLDER).join(name));
    let file = Path::new("/etc").join(&target);
    let write = || {
        // Truncating first would free the file's page, and allocating another costs more faults.
        let mut opened = File::options().write(true).create(true).truncate(false).open(&file)?;
        opened.write_all(text.as_bytes())?;
        if opened.metadata()?.len() > text.len() as u64 {
            opened.set_len(text.len() as u64)?;
        }
        if !fs::read_link(&link).is_ok_and(|found| found == target) {
            let _ = fs::remove_file(&link);
            symlink(&target, &link)?;
        }
        std::io::Result::Ok(())
    };
    // A user may have mounted something over either path.
    let link = link.to_string_lossy();
    write().or_else(|_| replace_file(&link, text))
}

/// Writes a regular file, replacing any link that the image has at `path`.
pub fn replace_file(path: &str, text: &str) -> Result<()> {
    let _ = fs::remove_file(path);
    fs::write(path, text).with_context(|| format!("cannot write {path}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_replaced_whole_and_never_through_a_link() {
        let folder = tempfile::tempdir().unwrap();
        let [plain, soft, hard] = ["plain", "soft", "hard"].map(|name| folder.path().join(name));
        for text in ["a long one", "short", "other"] {
            replace_file(plain.to_str().unwrap(), text).unwrap();
            assert_eq!(fs::read_to_string(&plain).unwrap(), text);
        }
        std::os::unix::fs::symlink("plain", &soft).unwrap();
        fs::hard_link(&plain, &hard).unwrap();
        for link in [soft, hard] {
            replace_file(link.to_str().unwrap(), "fresh").unwrap();
            assert_eq!(fs::read_to_string(link).unwrap(), "fresh");
            assert_eq!(fs::read_to_string(&plain).unwrap(), "other");
        }
    }
}
