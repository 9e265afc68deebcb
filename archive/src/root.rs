//! A directory that no path can escape: the kernel resolves every symlink as if it were `/`.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{Gid, Mode, OFlags, ResolveFlags, Uid};
use rustix::io::Errno;

const FLAGS: OFlags = OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

pub struct Root(OwnedFd);

/// An open folder within a root.
pub struct Folder(pub OwnedFd);

impl Root {
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self(rustix::fs::open(path, FLAGS, Mode::empty())?))
    }

    /// Opens a path's target with `O_PATH`, to read its metadata or its real path.
    pub fn resolve(&self, path: &Path) -> io::Result<OwnedFd> {
        self.open_within(path, FLAGS.difference(OFlags::DIRECTORY))
    }

    pub(crate) fn folder(&self, path: &Path) -> io::Result<Folder> {
        self.open_within(path, FLAGS).map(Folder)
    }

    fn open_within(&self, path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
        let (path, how) = (Path::new("/").join(path), ResolveFlags::IN_ROOT);
        loop {
            match rustix::fs::openat2(&self.0, &path, flags, Mode::empty(), how) {
                // A concurrent rename anywhere on the host can stop the kernel from proving that a
                // `..` is safe. Retry.
                Err(Errno::AGAIN) => {}
                result => return Ok(result?),
            }
        }
    }

    /// Makes the folder and its parents, where they are missing.
    pub(crate) fn make_folder(&self, path: &Path, owner: Option<(u32, u32)>) -> io::Result<Folder> {
        let mut missing = Vec::new();
        let (mut at, mut folder) = (path, self.folder(path));
        while folder.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
            && let Some((parent, name)) = at.parent().zip(at.file_name())
        {
            missing.push((at, name));
            (at, folder) = (parent, self.folder(parent));
        }
        missing.into_iter().rev().try_fold(folder?, |parent, (path, name)| {
            rustix::fs::mkdirat(&parent.0, name, Mode::from(0o755))?;
            owner.map_or(Ok(()), |owner| parent.chown(name, owner))?;
            self.folder(path)
        })
    }
}

impl Folder {
    /// A path to `name`, for system calls that take no directory descriptor. The call must not
    /// follow a symlink in the last component.
    pub fn path_of(&self, name: &OsStr) -> PathBuf {
        Path::new(&format!("/proc/self/fd/{}", self.0.as_raw_fd())).join(name)
    }

    /// Fails if the path is longer than the kernel's limit.
    pub fn real_path(&self) -> io::Result<PathBuf> {
        std::fs::read_link(format!("/proc/self/fd/{}", self.0.as_raw_fd()))
    }

    pub fn chown(&self, name: &OsStr, (uid, gid): (u32, u32)) -> io::Result<()> {
        let valid = |id| Some(id).filter(|id| *id != u32::MAX);
        let (uid, gid) = (valid(uid).map(Uid::from_raw), valid(gid).map(Gid::from_raw));
        Ok(rustix::fs::chownat(&self.0, name, uid, gid, rustix::fs::AtFlags::SYMLINK_NOFOLLOW)?)
    }
}
