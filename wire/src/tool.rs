//! Jobs that the agent does in a process of its own, so that they cannot block it.
//!
//! A tool is a command like any other. Its input is a [`Tool`] and then raw bytes, and its output is
//! [`Reply`]s and then raw bytes. If it fails, its exit status is an `errno`, and stderr says why.
//! Paths are written as [`crate::path`] describes.

use std::io::{self, Read};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::build::BuildTool;

const MAX_RECORD_BYTES: usize = 32 * 1024;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Tool {
    /// Gives `Ready`, and the file.
    Read {
        path: String,
    },
    /// Takes the file, puts it in place when its input closes, and gives its `Entry`.
    Write {
        path: String,
        mode: Option<u32>,
    },
    Stat {
        path: String,
        follow: bool,
    },
    /// Gives the entries whose names sort behind `after`.
    List {
        path: String,
        after: String,
        limit: u32,
    },
    /// With its parents. `owner` is not used, and keeps the encoding of earlier versions.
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
    /// Gives `Ready`, and each `Change`.
    Watch {
        path: String,
        recursive: bool,
    },
    /// Gives `Ready`, and the folder's contents as tar.
    Pack {
        path: String,
    },
    /// Takes a tar archive, plain or in gzip.
    Unpack {
        path: String,
        how: Unpacking,
    },
    /// Gives `Ready`, and then carries a TCP connection.
    Connect {
        port: u16,
    },
    /// Done as root for `user`, at whose home the path begins, and whose the new files are.
    Errand {
        user: String,
        path: String,
        errand: Errand,
    },
    /// Since version 4. A build's guest always has the daemon's own agent.
    Build(BuildTool),
}

impl Tool {
    /// The paths in a tool that a client can ask for.
    pub fn paths(&self) -> impl Iterator<Item = &String> {
        let paths = match self {
            Self::Move { from, to }
            | Self::Errand { path: from, errand: Errand::Move { to }, .. } => {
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
            | Self::Errand { path, .. } => [Some(path), None],
            Self::Connect { .. } | Self::Build(_) => [None, None],
        };
        paths.into_iter().flatten()
    }
}

/// Each gives one `Listing`, unless it says otherwise.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Errand {
    /// Gives `Ready`, and the file.
    Read,
    /// Takes the file, and writes it in place.
    Write,
    Stat,
    MakeFolder,
    Move {
        to: String,
    },
    /// Gives one for each entry, down to this depth.
    List {
        depth: u32,
    },
    /// Gives nothing.
    Remove,
    /// Gives `Ready`, and each `Change`. It answers each byte of input with another `Ready`, once
    /// it has told of all that came before.
    Watch {
        recursive: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Unpacking {
    /// The files are the tool's user's.
    Plain,
    /// An image's layer, of which `path` is the root. Only a build's guest is sent this.
    Layer,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply {
    Ready { len: Option<u64> },
    Entry(Entry),
    Change(Change, String),
    Listing(Listing),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listing {
    /// A link's target is where it leads in the end.
    pub entry: Entry,
    /// That of what a link leads to, or else the entry's own.
    pub target_mode: u32,
    pub owner: String,
    pub group: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub path: String,
    /// With the bits of its type.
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
    /// Only an errand tells this apart from `Removed`.
    Renamed,
}

/// A record is its length, in four bytes, and itself.
pub fn encode(record: &impl Serialize) -> Vec<u8> {
    let body = postcard::to_stdvec(record).expect("a record is plain data");
    [&(body.len() as u32).to_le_bytes()[..], &body].concat()
}

/// Reads a request. The agent trusts the host, so any length is taken.
pub fn read_request(input: &mut impl Read) -> io::Result<Tool> {
    let mut len = [0; 4];
    input.read_exact(&mut len)?;
    let mut body = vec![0; u32::from_le_bytes(len) as usize];
    input.read_exact(&mut body)?;
    postcard::from_bytes(&body).map_err(|_| io::Error::other(Error::Unknown))
}

/// Takes the first record out of `bytes`, if it is whole.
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
