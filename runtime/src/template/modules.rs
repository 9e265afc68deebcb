//! Prepares a kernel's modules for the store.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use kindling_snapfs::{make_read_only_disk, run_tool};

/// The drivers that a boot needs. One that is not among the modules is assumed to be built in.
const DRIVERS: [&str; 7] = [
    "virtio_mmio",
    "virtio_blk",
    "virtio_net",
    "virtio_console",
    "vmw_vsock_virtio_transport",
    "crc32c_generic",
    "ext4",
];

/// Each extension, and the command that unpacks such files in place.
const UNPACKERS: [(&str, &[&str]); 3] =
    [("gz", &["gzip", "-d"]), ("xz", &["xz", "-d"]), ("zst", &["zstd", "-dq", "--rm"])];

/// An unpacked copy of a kernel's modules, laid out as `ROOT/lib/modules/RELEASE`.
pub struct Modules<'a> {
    root: &'a Path,
    release: &'a str,
    files: HashMap<String, PathBuf>,
}

impl<'a> Modules<'a> {
    /// `from` holds the modules, or a folder of them for each release. They are unpacked, since not
    /// every kernel can do that itself.
    pub fn gather(from: &Path, release: &'a str, root: &'a Path) -> Result<Self> {
        let own = ["", "lib/modules", "usr/lib/modules"].map(|it| from.join(it).join(release));
        let from = own.iter().find(|folder| folder.is_dir()).map_or(from, |folder| folder);
        let (mut this, mut files) = (Self { root, release, files: HashMap::new() }, Vec::new());
        copy_files(from, &this.folder(), &mut files)?;
        for (extension, command) in UNPACKERS {
            let is_packed =
                |file: &&mut PathBuf| file.extension().is_some_and(|it| it == extension);
            let mut packed: Vec<_> = files.iter_mut().filter(is_packed).collect();
            for batch in packed.chunks(512) {
                run_tool(Command::new(command[0]).args(&command[1..]).arg("--").args(batch))?;
            }
            packed.iter_mut().for_each(|file| _ = file.set_extension(""));
        }
        for file in files {
            if let Some(name) = file.file_name().and_then(|it| it.to_str()?.strip_suffix(".ko")) {
                this.files.insert(name.replace('-', "_"), file.clone());
            }
        }
        Ok(this)
    }

    /// The name and contents of each driver, with dependencies first.
    pub fn drivers(&self) -> Result<Vec<(String, Vec<u8>)>> {
        let (mut left, mut ordered) = (self.files.clone(), Vec::new());
        DRIVERS.iter().try_for_each(|name| self.add_driver(name, &mut left, &mut ordered))?;
        Ok(ordered)
    }

    fn add_driver(
        &self,
        name: &str,
        left: &mut HashMap<String, PathBuf>,
        ordered: &mut Vec<(String, Vec<u8>)>,
    ) -> Result<()> {
        let Some(path) = left.remove(&name.replace('-', "_")) else { return Ok(()) };
        let (module, release) = (fs::read(path)?, self.release);
        let built_for = info(&module, "vermagic=").split(' ').next().unwrap_or_default();
        ensure!(
            built_for == release,
            "{name} is for Linux {built_for}, and the kernel is {release}"
        );
        for needed in info(&module, "depends=").split(',') {
            self.add_driver(needed, left, ordered)?;
        }
        ordered.push((name.into(), module));
        Ok(())
    }

    /// Writes the modules to a disk image, with `depmod`'s indexes. Returns the index that lists
    /// them.
    pub fn write_disk(&self, image: &Path) -> Result<Vec<u8>> {
        run_tool(Command::new("depmod").arg("--basedir").arg(self.root).arg(self.release))?;
        make_read_only_disk(image, &self.folder())?;
        fs::read(self.folder().join("modules.dep")).context("depmod wrote no index")
    }

    fn folder(&self) -> PathBuf {
        self.root.join("lib/modules").join(self.release)
    }
}

/// A field of a module's `.modinfo` section.
fn info<'a>(module: &'a [u8], key: &str) -> &'a str {
    let value = module.split(|byte| *byte == 0).find_map(|text| text.strip_prefix(key.as_bytes()));
    value.and_then(|value| str::from_utf8(value).ok()).unwrap_or_default()
}

/// Links, such as the one to the kernel's sources, are left out.
fn copy_files(from: &Path, to: &Path, copies: &mut Vec<PathBuf>) -> Result<()> {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let (kind, copy) = (entry.file_type()?, to.join(entry.file_name()));
        if kind.is_dir() {
            copy_files(&entry.path(), &copy, copies)?;
        } else if kind.is_file() {
            fs::copy(entry.path(), &copy)?;
            copies.push(copy);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn drivers_come_from_the_kernels_own_release_or_are_refused() {
        let from = tempfile::tempdir().unwrap();
        for release in ["6.1.1", "6.1.2"] {
            let folder = from.path().join(release);
            fs::create_dir(&folder).unwrap();
            for (name, depends) in [("ext4", "jbd2"), ("jbd2", "")] {
                let module = format!("\0depends={depends}\0vermagic={release} SMP\0");
                fs::write(folder.join(format!("{name}.ko")), module).unwrap();
            }
            run_tool(Command::new("xz").arg(folder.join("jbd2.ko"))).unwrap();
        }
        let drivers = |from: &Path| {
            Modules::gather(from, "6.1.1", tempfile::tempdir().unwrap().path())?.drivers()
        };
        let found = drivers(from.path()).unwrap();
        assert_eq!(found.iter().map(|(name, _)| name).collect::<Vec<_>>(), ["jbd2", "ext4"]);
        let error = drivers(&from.path().join("6.1.2")).unwrap_err().to_string();
        assert_eq!(error, "ext4 is for Linux 6.1.2, and the kernel is 6.1.1");
    }
}
