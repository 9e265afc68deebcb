//! Jobs that the agent does in a process of its own, so that they cannot block it.
//!
//! A tool runs as an ordinary command. Its input is a [`Tool`] and then raw bytes, and its output
//! is [`Reply`]s and then raw bytes. If it fails, its exit status is an `errno`, and stderr has the
//! message. Paths are written as [`crate::path`] describes.

use std::collections::BTreeMap;
use std::io::{self, Read};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::build::BuildTool;

const MAX_RECORD_BYTES: usize = 32 * 1024;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Tool {
    /// Replies `Ready`, then the file's bytes.
    Read {
        path: String,
    },
    /// Writes its input to the file, which appears when the input closes. Replies with its `Entry`.
    Write {
        path: String,
        mode: Option<u32>,
    },
    Stat {
        path: String,
        follow: bool,
    },
    /// Replies with the entries whose names sort after `after`.
    List {
        path: String,
        after: String,
        limit: u32,
    },
    /// Creates the directory and its parents. `owner` is unused, and stays for compatibility with
    /// earlier versions' encoding.
    MakeFolder {
        path: String,
        owner: Option<String>,
    },
    Move {
        from: String,
        to: String,
    },
    Remove {
        path: String,
        recursive: bool,
    },
    /// Replies `Ready`, then each `Change`.
    Watch {
        path: String,
        recursive: bool,
    },
    /// Replies `Ready`, then the directory's contents as tar.
    Pack {
        path: String,
    },
    /// Unpacks a tar archive, plain or gzipped, from its input.
    Unpack {
        path: String,
        how: Unpacking,
    },
    /// Replies `Ready`, then relays a TCP connection.
    Connect {
        port: u16,
    },
    /// A file operation that runs as root on behalf of `user`. A relative path starts at that
    /// user's home, and new files belong to that user.
    UserFileOp {
        user: String,
        path: String,
        op: UserFileOp,
    },
    /// Since version 4. A build's guest always has the daemon's own agent.
    Build(BuildTool),
    /// Since version 6. Replies with the file's `Entry`.
    SetAttributes {
        path: String,
        uid: Option<u32>,
        gid: Option<u32>,
        mode: Option<u32>,
    },
}

impl Tool {
    /// The paths that this tool names, if it is one that a client can request.
    pub fn paths(&self) -> impl Iterator<Item = &String> {
        let paths = match self {
            Self::Move { from, to }
            | Self::UserFileOp { path: from, op: UserFileOp::Move { to }, .. } => {
                [Some(from), Some(to)]
            }
            Self::Read { path }
            | Self::Write { path, .. }
            | Self::Stat { path, .. }
            | Self::List { path, .. }
            | Self::MakeFolder { path, .. }
            | Self::Remove { path, .. }
            | Self::Watch { path, .. }
            | Self::Pack { path }
            | Self::Unpack { path, .. }
            | Self::SetAttributes { path, .. }
            | Self::UserFileOp { path, .. } => [Some(path), None],
            Self::Connect { .. } | Self::Build(_) => [None, None],
        };
        paths.into_iter().flatten()
    }
}

/// A file's extended attributes whose names begin with [`METADATA_PREFIX`], without that prefix.
pub type Metadata = BTreeMap<String, String>;

pub const METADATA_PREFIX: &str = "user.e2b.";

/// The most that a file's metadata may take, with the prefix counted for each key.
pub const MAX_METADATA_BYTES: usize = 4096;

/// A file operation on behalf of a user. Each replies with one `Listing`, unless noted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum UserFileOp {
    /// Replies `Ready`, then the file's bytes.
    Read,
    /// Overwrites the file in place with its input.
    Write,
    Stat,
    MakeFolder,
    Move {
        to: String,
    },
    /// Replies with a `Listing` for each entry, down to this depth.
    List {
        depth: u32,
    },
    /// Sends no reply.
    Remove,
    /// Replies `Ready`, then each `Change`. Answers each byte of input with another `Ready`, once
    /// all earlier changes have been reported.
    Watch {
        recursive: bool,
    },
    /// Like `Write`, which clears the file's metadata. This variant and the next need
    /// [`METADATA_VERSION`](crate::METADATA_VERSION).
    WriteWithMetadata(Metadata),
    /// Like `Watch`, with a `Listing` before each change whose path still exists.
    WatchWithEntries {
        recursive: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Unpacking {
    /// The files belong to the user that runs the tool.
    Plain,
    /// An image's layer, of which `path` is the root. Only a build's guest is sent this.
    Layer,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply {
    Ready {
        len: Option<u64>,
    },
    Entry(Entry),
    Change(Change, String),
    Listing(Listing),
    /// Comes before the `Listing` of a file that has any.
    Metadata(Metadata),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listing {
    /// For a symlink, `target` is the fully resolved path.
    pub entry: Entry,
    /// The mode of a symlink's target, or else of the entry itself.
    pub target_mode: u32,
    pub owner: String,
    pub group: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub path: String,
    /// Includes the file type bits.
    pub mode: u32,
    pub len: u64,
    pub uid: u32,
    pub gid: u32,
    pub modified: (i64, u32),
    pub target: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Change {
    Created,
    Modified,
    Attributes,
    Removed,
    Lost,
    /// Only [`UserFileOp::Watch`] reports this. [`Tool::Watch`] reports `Removed` instead.
    Renamed,
}

/// Encodes a record: a four-byte length, then the body.
pub fn encode(record: &impl Serialize) -> Vec<u8> {
    let body = postcard::to_stdvec(record).expect("a record is plain data");
    [&(body.len() as u32).to_le_bytes()[..], &body].concat()
}

/// Reads a request. The agent trusts the host, so any length is accepted.
pub fn read_request(input: &mut impl Read) -> io::Result<Tool> {
    let mut len = [0; 4];
    input.read_exact(&mut len)?;
    let mut body = vec![0; u32::from_le_bytes(len) as usize];
    input.read_exact(&mut body)?;
    postcard::from_bytes(&body).map_err(|_| io::Error::other(Error::Unknown))
}

/// Removes and decodes the first record of `bytes`, if it is complete.
pub fn take<T: DeserializeOwned>(bytes: &mut &[u8]) -> Result<Option<T>, Error> {
    let Some((len, rest)) = bytes.split_first_chunk() else { return Ok(None) };
    let len = u32::from_le_bytes(*len) as usize;
    if len > MAX_RECORD_BYTES {
        return Err(Error::Oversized(MAX_RECORD_BYTES));
    }
    let Some((body, rest)) = rest.split_at_checked(len) else { return Ok(None) };
    *bytes = rest;
    postcard::from_bytes(body).map(Some).map_err(|_| Error::Unknown)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
        })]

        #[test]
        fn a_record_is_taken_only_whole_and_leaves_what_follows(path: String, rest: Vec<u8>) {
            let reply = Reply::Change(Change::Created, path);
            let record = encode(&reply);
            for len in 0..record.len() {
                prop_assert_eq!(take::<Reply>(&mut &record[..len]), Ok(None));
            }
            let mut bytes = &[record, rest.clone()].concat()[..];
            prop_assert_eq!(take(&mut bytes), Ok(Some(reply)));
            prop_assert_eq!(bytes, rest);
        }
    }
}
