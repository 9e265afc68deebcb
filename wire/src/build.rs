//! The tools for a Dockerfile's steps. Their paths are absolute, on the disk that is being built.

use serde::{Deserialize, Serialize};

/// One of the guest's extra disks, counted from 0 in the order in which they were attached.
pub type Drive = u8;

/// An `owner` is a user with an optional `:group`, as in `--chown`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum BuildTool {
    /// Creates the directory and its parents.
    MakeFolder { path: String, owner: Option<String> },
    /// Replies `Ready` if the path resolves to a directory, and otherwise nothing.
    IsFolder { path: String },
    /// Unpacks a tar archive from its input. With no `owner`, the archive's owners are kept.
    Unpack { path: String, owner: Option<String>, mode: Option<String> },
    /// Copies from another stage's disk.
    Copy(Drive, CopyRequest),
    /// Reads a tar archive for each `MountSource::Archive`, in order, and replies `Ready`. The
    /// mounts stay until the input closes. `scratch` is an empty disk, for mounts that need space.
    Mount { mounts: Vec<Mount>, scratch: Option<Drive> },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CopyRequest {
    pub sources: Vec<String>,
    /// The destination. Ends in a slash if it is known to be a directory.
    pub to: String,
    pub owner: Option<String>,
    /// In `chmod` syntax.
    pub mode: Option<String>,
    pub keeps_parents: bool,
    pub excludes: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mount {
    pub target: String,
    pub is_read_only: bool,
    pub source: MountSource,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MountSource {
    /// A path on another stage's disk. A writable one is first copied to the scratch disk.
    Stage(Drive, String),
    /// A directory on a disk that outlives the build. A new one is filled from `seed`.
    Cache {
        drive: Drive,
        seed: Option<(Drive, String)>,
        uid: u32,
        gid: u32,
        mode: u32,
    },
    /// The archive's contents, or only its `file`, unpacked on the scratch disk or in memory.
    Archive {
        file: Option<String>,
        is_in_memory: bool,
    },
    Tmpfs {
        max_bytes: Option<u64>,
    },
}
