//! `RUN --mount`: holds a step's mounts while the step runs, and then leaves no trace of them.

use std::fs::{self, File, Permissions};
use std::io::{self, BufReader, Read};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use kindling_archive::{AttributePolicy, Unpacker};
use kindling_wire::build::{Drive, Mount, MountSource};
use rustix::mount::{MountFlags, UnmountFlags, mount, mount_bind, mount_remount, unmount};

use super::copy::duplicate;
use super::staging::{Staging, resolve};
use crate::tools::{BUFFER_BYTES, READY, reply};

/// A tar archive ends with two empty blocks, and the unpacker reads only the first.
const TAR_BLOCK_BYTES: usize = 512;

/// A mount, and the files and directories that were made for it to be mounted on, outermost first.
struct Mounted {
    target: PathBuf,
    made: Vec<PathBuf>,
}

/// Does not clean up after an error, since the build then fails and its guest is discarded.
pub fn run(mounts: &[Mount], scratch: Option<Drive>, input: File, out: &mut File) -> Result<()> {
    let (mut staging, mut input) = (Staging::new()?, BufReader::with_capacity(BUFFER_BYTES, input));
    let mut scratch_dir = staging.memory().to_owned();
    if let Some(scratch) = scratch {
        scratch_dir = staging.drive(scratch)?.join("step");
        // An earlier step's files may be there.
        let _ = fs::remove_dir_all(&scratch_dir);
        fs::create_dir(&scratch_dir)?;
    }
    let mut mounted = Vec::new();
    for (number, mount) in mounts.iter().enumerate() {
        let [on_disk, in_memory] =
            [&scratch_dir, staging.memory()].map(|it| it.join(number.to_string()));
        let done = prepare(mount, &mut staging, [&on_disk, &in_memory], &mut input)
            .and_then(|source| bind(&source, mount.target.as_ref()));
        mounted.push(done.with_context(|| format!("cannot mount {:?}", mount.target))?);
    }
    // Read-only is applied last, so that a mount point can be created within a read-only mount.
    for mount in mounts.iter().filter(|mount| mount.is_read_only) {
        mount_remount(&mount.target, MountFlags::BIND | MountFlags::RDONLY, "")?;
    }
    let drives = staging.unmount_keeping_drives();
    reply(out, &READY)?;

    io::copy(&mut input, &mut io::sink())?;
    for Mounted { target, made } in mounted.iter().rev() {
        // The step may have unmounted it, or put files of its own in a directory that was made for
        // it.
        let _ = unmount(target, UnmountFlags::DETACH);
        for path in made.iter().rev() {
            let _ = fs::remove_dir(path).or_else(|_| fs::remove_file(path));
        }
    }
    Ok(drives.iter().try_for_each(rustix::fs::syncfs)?)
}

/// Prepares a mount's source, and returns the path to bind. `on_disk` and `in_memory` are unused
/// paths that this mount may create.
fn prepare(
    request: &Mount,
    staging: &mut Staging,
    [on_disk, in_memory]: [&Path; 2],
    input: &mut impl Read,
) -> Result<PathBuf> {
    let in_stage = |staging: &mut Staging, drive, path: &String| {
        resolve(&staging.drive(drive)?, path.as_ref())
            .with_context(|| format!("{path:?} is not in the stage or image that it is from"))
    };
    match &request.source {
        MountSource::Stage(drive, path) if request.is_read_only => in_stage(staging, *drive, path),
        MountSource::Stage(drive, path) => {
            duplicate(&in_stage(staging, *drive, path)?, on_disk).map(|()| on_disk.into())
        }
        MountSource::Cache { drive, seed, uid, gid, mode } => {
            let folder = staging.drive(*drive)?.join("cache");
            match seed {
                _ if folder.exists() => {}
                Some((drive, path)) => duplicate(&in_stage(staging, *drive, path)?, &folder)?,
                None => {
                    fs::create_dir(&folder)?;
                    chown(&folder, Some(*uid), Some(*gid))?;
                    fs::set_permissions(&folder, Permissions::from_mode(*mode))?;
                }
            }
            Ok(folder)
        }
        MountSource::Archive { file, is_in_memory } => {
            let folder = if *is_in_memory { in_memory } else { on_disk };
            fs::create_dir(folder)?;
            Unpacker::new(folder, Path::new(""), AttributePolicy::Exact)?.unpack(&mut *input)?;
            input.read_exact(&mut [0; TAR_BLOCK_BYTES])?;
            Ok(file.as_ref().map_or(folder.into(), |name| folder.join(name)))
        }
        MountSource::Tmpfs { max_bytes } => {
            let options = max_bytes.map(|bytes| format!("size={bytes}")).unwrap_or_default();
            fs::create_dir(in_memory)?;
            let options = std::ffi::CString::new(options)?;
            mount("tmpfs", in_memory, "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, &*options)?;
            Ok(in_memory.into())
        }
    }
}

fn bind(source: &Path, target: &Path) -> Result<Mounted> {
    let missing = target.ancestors().take_while(|path| fs::symlink_metadata(path).is_err());
    let mut made: Vec<PathBuf> = missing.map(Into::into).collect();
    made.reverse();
    for path in &made {
        match path == target && !source.is_dir() {
            true => File::create_new(path).map(drop)?,
            false => fs::create_dir(path)?,
        }
    }
    mount_bind(source, target)?;
    Ok(Mounted { target: target.into(), made })
}
