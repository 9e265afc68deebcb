//! The tools for a Dockerfile's steps.

mod copy;
mod mounts;
mod staging;

use std::fs::{self, File, Permissions};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use kindling_archive::{AttributePolicy, Root, Unpacker};
use kindling_wire::DISK_FOLDER;
use kindling_wire::build::BuildTool;
use rustix::fs::CWD;
use rustix::mount::{OpenTreeFlags, open_tree};

use self::staging::Staging;
use super::{READY, reply, unpack};
use crate::account::Account;
use crate::sys::fd_path;

pub fn run(tool: BuildTool, input: File, out: &mut File) -> Result<()> {
    let disk = Disk::open()?;
    match tool {
        BuildTool::MakeFolder { path, owner } => {
            disk.unpacker(path.as_ref(), &owner, &None).map(drop)
        }
        BuildTool::IsFolder { path } if disk.is_folder(path.as_ref()) => reply(out, &READY),
        BuildTool::IsFolder { .. } => Ok(()),
        BuildTool::Unpack { path, owner, mode } => {
            unpack(disk.unpacker(path.as_ref(), &owner, &mode)?, input)
        }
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
        fd_path(&self.0)
    }

    fn is_folder(&self, path: &Path) -> bool {
        let found = Root::open(&self.root()).and_then(|root| root.resolve(path));
        found.and_then(|found| File::from(found).metadata()).is_ok_and(|it| it.is_dir())
    }

    /// Creates `folder` and returns an unpacker for it. New directories get the `--chown` owner,
    /// and the `--chmod` mode if that is octal.
    fn unpacker(
        &self,
        folder: &Path,
        owner: &Option<String>,
        mode: &Option<String>,
    ) -> Result<Unpacker> {
        let new: Vec<_> = folder.ancestors().take_while(|it| !self.is_folder(it)).collect();
        let unpacker = Unpacker::new(&self.root(), folder, self.attribute_policy(owner)?)?;
        if let Some(mode) = mode.as_ref().and_then(|text| u32::from_str_radix(text, 8).ok()) {
            // Adds search permission wherever there is read permission, which Docker does not do.
            let permissions = Permissions::from_mode(mode | (mode & 0o444) >> 2);
            for folder in new {
                let found = Root::open(&self.root())?.resolve(folder)?;
                fs::set_permissions(fd_path(&found), permissions.clone())?;
            }
        }
        Ok(unpacker)
    }

    /// As in `--chown`, a number with no group is used as both uid and gid.
    fn attribute_policy(&self, owner: &Option<String>) -> Result<AttributePolicy> {
        let Some(owner) = owner else { return Ok(AttributePolicy::Exact) };
        let named = || Account::find_in(&self.root(), owner).map(|it| (it.uid, it.gid));
        let ids = owner.parse().ok().map(|id| (id, id)).or_else(named);
        let (uid, gid) = ids.with_context(|| format!("there is no user or group {owner:?}"))?;
        Ok(AttributePolicy::OwnedBy(uid, gid))
    }
}
