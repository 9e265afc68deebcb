//! Kernel modules: the drivers that a boot needs, and the rest on demand.
//!
//! The rest are on a read-only disk that all guests share. When the kernel needs a module it runs
//! the agent's program as the loader, so an image needs no `modprobe`.

use std::ffi::CString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use rustix::io::Errno;
use rustix::mount::MountFlags;

/// What the kernel runs, and so what the loader has as `argv[0]`.
pub const LOADER: &str = "/proc/1/exe";

/// The second disk holds the modules if it is read-only. A build's extra disks are writable.
const DISK: &str = "vdb";

/// The virtio device id of a memory balloon.
const BALLOON_ID: &str = "0x0005";

/// The recursion limit for soft dependencies.
const MAX_DEPTH: usize = 4;

pub fn folder() -> PathBuf {
    Path::new("/lib/modules").join(&*rustix::system::uname().release().to_string_lossy())
}

/// Loads the drivers in the initramfs. The host names the files so that they sort in load order.
pub fn load_drivers() -> Result<()> {
    let mut modules: Vec<_> = fs::read_dir("/modules")?.flatten().map(|e| e.path()).collect();
    modules.sort();
    for module in modules {
        insert(&module)?;
        fs::remove_file(module)?;
    }
    Ok(())
}

/// Does nothing in a guest that was given no disk of modules.
pub fn mount() -> Result<()> {
    if !fs::read(format!("/sys/block/{DISK}/ro")).is_ok_and(|flag| flag == b"1\n") {
        return Ok(());
    }
    fs::create_dir_all(folder())?;
    let flags = MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV;
    rustix::mount::mount(format!("/dev/{DISK}"), folder(), "ext4", flags, c"")?;
    fs::write("/proc/sys/kernel/modprobe", LOADER)?;
    // Nothing requests a device's driver in a guest with no udev.
    let devices = fs::read_dir("/sys/bus/virtio/devices")?.flatten();
    let mut ids = devices.flat_map(|device| fs::read_to_string(device.path().join("device")));
    if ids.any(|id| id.trim() == BALLOON_ID) {
        Index::read()?.load("virtio_balloon", 0);
    }
    Ok(())
}

/// The kernel's arguments are `-q -- NAME`, where the name is a module's or an alias.
pub fn main() -> Result<ExitCode> {
    let name = std::env::args().next_back().context("no module is named")?;
    Ok(if Index::read()?.load(&name, 0) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// The text of the files that `depmod` writes.
struct Index {
    dependencies: String,
    aliases: String,
    optional: String,
}

impl Index {
    fn read() -> Result<Self> {
        let read = |name| fs::read_to_string(folder().join(name));
        Ok(Self {
            dependencies: read("modules.dep")?,
            aliases: read("modules.alias")?,
            optional: read("modules.softdep")?,
        })
    }

    /// Returns whether any module loaded. Of several for one alias, some may not suit the CPU.
    fn load(&self, name: &str, depth: usize) -> bool {
        let mut has_loaded = false;
        for files in self.modules_for(name).into_iter().filter_map(|it| self.files_of(it)) {
            has_loaded |= files.into_iter().all(|file| {
                for first in self.soft_dependencies(module_name(file)).filter(|_| depth < MAX_DEPTH)
                {
                    self.load(first, depth + 1);
                }
                insert(&folder().join(file)).is_ok()
            });
        }
        has_loaded
    }

    fn modules_for<'a>(&'a self, name: &'a str) -> Vec<&'a str> {
        if self.files_of(name).is_some() {
            return vec![name];
        }
        let aliases =
            self.aliases.lines().filter_map(|it| it.strip_prefix("alias ")?.split_once(' '));
        aliases.filter(|(pattern, _)| matches(pattern, name)).map(|(_, module)| module).collect()
    }

    /// The files to load for a module: its dependencies first, and its own last.
    fn files_of(&self, module: &str) -> Option<Vec<&str>> {
        let mut lines = self.dependencies.lines().filter_map(|line| line.split_once(':'));
        let (file, needed) = lines.find(|(file, _)| is_same(module_name(file), module))?;
        Some(needed.split_whitespace().rev().chain([file]).collect())
    }

    fn soft_dependencies<'a>(&'a self, module: &'a str) -> impl Iterator<Item = &'a str> {
        let lines =
            self.optional.lines().filter_map(|it| it.strip_prefix("softdep ")?.split_once(' '));
        lines.filter(move |(own, _)| is_same(own, module)).flat_map(|(_, rest)| {
            let words = rest.split_whitespace().skip_while(|word| *word != "pre:");
            words.skip(1).take_while(|word| *word != "post:")
        })
    }
}

fn module_name(file: &str) -> &str {
    file.rsplit('/').next().unwrap_or(file).trim_end_matches(".ko")
}

/// In the names of modules, `-` and `_` are the same.
fn is_same(one: &str, other: &str) -> bool {
    let plain = |byte| if byte == b'-' { b'_' } else { byte };
    one.bytes().map(plain).eq(other.bytes().map(plain))
}

fn matches(pattern: &str, name: &str) -> bool {
    if !pattern.contains(['*', '?', '[']) {
        return is_same(pattern, name);
    }
    let (Ok(pattern), Ok(name)) = (CString::new(pattern), CString::new(name)) else { return false };
    // SAFETY: both are C strings that outlive the call.
    unsafe { libc::fnmatch(pattern.as_ptr(), name.as_ptr(), 0) == 0 }
}

fn insert(file: &Path) -> Result<()> {
    match rustix::system::finit_module(File::open(file)?, c"", 0) {
        Err(Errno::EXIST) => Ok(()),
        result => result.with_context(|| format!("cannot load {}", file.display())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_leads_to_its_modules_after_what_they_need() {
        let index = Index {
            dependencies: "k/br_netfilter.ko: k/bridge.ko k/llc.ko\nk/dm-mod.ko:\nk/loop.ko:\n"
                .into(),
            aliases: "# Aliases\nalias block-major-7-* loop\nalias crypto-x a\nalias crypto_x b\n"
                .into(),
            optional: "softdep loop pre: one two post: three\nsoftdep dm_mod four\n".into(),
        };
        let files = index.files_of("br-netfilter").unwrap();
        assert_eq!(files, ["k/llc.ko", "k/bridge.ko", "k/br_netfilter.ko"]);
        assert_eq!(index.modules_for("dm_mod"), ["dm_mod"]);
        assert_eq!(index.modules_for("block-major-7-3"), ["loop"]);
        assert_eq!(index.modules_for("crypto-x"), ["a", "b"]);
        assert!(index.modules_for("block-major-8-3").is_empty());
        assert_eq!(index.soft_dependencies("loop").collect::<Vec<_>>(), ["one", "two"]);
        assert_eq!(index.soft_dependencies("dm-mod").count(), 0);
    }
}
