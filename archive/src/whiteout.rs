//! Applies a layer's whiteouts. They delete only files from lower layers, regardless of their
//! position in the layer.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::hash::{BuildHasher, RandomState};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::{fs, io};

use anyhow::{Result, ensure};

use crate::root::Root;

/// The hashes of the paths that this layer has created.
#[derive(Default)]
pub struct Layer(HashSet<u64>, RandomState);

impl Layer {
    /// If the entry is a whiteout, applies it and returns true. Otherwise records its path.
    pub fn apply_or_record(&mut self, root: &Root, path: &Path) -> Result<bool> {
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
            return Ok(false);
        };
        let Some(hidden) = name.as_bytes().strip_prefix(b".wh.") else {
            self.record(path);
            return Ok(false);
        };
        self.record(parent);
        let folder = root.make_folder(parent, None)?;
        match hidden {
            b".wh..opq" => self.hide_within(&folder.path_of(".".as_ref()), parent)?,
            _ => {
                ensure!(!matches!(hidden, b"" | b"." | b".."), "the whiteout names no file");
                let hidden = OsStr::from_bytes(hidden);
                self.hide(&folder.path_of(hidden), &parent.join(hidden))?;
            }
        }
        Ok(true)
    }

    fn record(&mut self, path: &Path) {
        let _ = path.ancestors().all(|path| self.0.insert(self.1.hash_one(path)));
    }

    /// `real` is where `path` is on this machine.
    fn hide(&self, real: &Path, path: &Path) -> io::Result<()> {
        let Ok(found) = fs::symlink_metadata(real) else { return Ok(()) };
        match (self.0.contains(&self.1.hash_one(path)), found.is_dir()) {
            (true, true) => self.hide_within(real, path),
            (true, false) => Ok(()),
            (false, true) => fs::remove_dir_all(real),
            (false, false) => fs::remove_file(real),
        }
    }

    fn hide_within(&self, real: &Path, path: &Path) -> io::Result<()> {
        fs::read_dir(real)?.try_for_each(|entry| {
            let name = entry?.file_name();
            self.hide(&real.join(&name), &path.join(name))
        })
    }
}
