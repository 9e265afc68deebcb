//! Folders as tar, for the agent, the daemon and the command line. Every call blocks.
//!
//! An archive may be hostile: it cannot write outside its root, or make its reader hold much.

#![forbid(unsafe_code)]

mod attributes;
mod pack;
mod read;
mod root;
mod unpack;
mod whiteout;

pub use attributes::Fidelity;
pub use pack::{Choice, pack};
pub use read::{Entry, clean, each_entry};
pub use unpack::Unpacker;

/// How the names of half-written files begin.
pub const DRAFT_PREFIX: &str = ".kindling-draft-";
