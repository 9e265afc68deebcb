//! The tools for a Dockerfile's steps.

mod copy;
mod mounts;
mod staging;

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use kindling_archive::{Fidelity, Root, Unpacker};
use kindling_wire::DISK_FOLDER;
use kindling_wire::build::BuildTool;
use rustix::fs::CWD;
use rustix::mount::{OpenTreeFlags, open_tree};

use self::staging::Staging;
use super::{READY, reply, unpack};
use crate::account::Account;

pub fn run(tool: BuildTool, input: File, out: &mut File) -> Result<()> {
    let disk = Disk::open()?;
    match tool {
        BuildTool::MakeFolder { path, owner } => disk.unpacker(path.as_ref(), &owner).map(drop),
        BuildTool::IsFolder { path } if disk.is_folder(path.as_ref()) => reply(out, &READY),
        BuildTool::IsFolder { .. } => Ok(()),
        BuildTool::Unpack { path, owner } => unpack(disk.unpacker(path.as_ref(), &owner)?, input),
        BuildTool::Copy(drive, request) => {
            copy::run(&Staging::new()?.drive(drive)?, &disk, &request)
        }
        BuildTool::Mount { mounts, scratch } => mounts::run(&mounts, scratch, input, out),
    }
}

/// The disk that is being built, without what is mounted on it, such as `/dev` and `/proc`.
struct Disk(OwnedFd);

impl Disk {
    fn open() -> Result<Self> {
        // The initramfs is the only root that is not ext4.
        let is_on_disk = rustix::fs::statfs("/")?.f_type == libc::EXT4_SUPER_MAGIC;
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        Ok(Self(open_tree(CWD, if is_on_disk { "/" } else { DISK_FOLDER }, flags)?))
    }

    fn root(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.0.as_raw_fd()).into()
    }

    fn is_folder(&self, path: &Path) -> bool {
        let found = Root::open(&self.root()).and_then(|root| root.resolve(path));
        found.and_then(|found| File::from(found).metadata()).is_ok_and(|it| it.is_dir())
    }

    /// It makes the folder. As in `--chown`, a number alone is the group's too.
    fn unpacker(&self, folder: &Path, owner: &Option<String>) -> Result<Unpacker> {
        let Some(owner) = owner else {
            return Unpacker::new(&self.root(), folder, Fidelity::Exact);
        };
        let named = || Account::find_in(&self.root(), owner).map(|it| (it.uid, it.gid));
        let ids = owner.parse().ok().map(|id| (id, id)).or_else(named);
        let (uid, gid) = ids.with_context(|| format!("there is no user or group {owner:?}"))?;
        Unpacker::new(&self.root(), folder, Fidelity::OwnedBy(uid, gid))
    }
}
