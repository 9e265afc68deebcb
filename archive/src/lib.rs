//! Folders as tar, for the agent, the daemon and the command line. Every call blocks.
//!
//! An archive may be hostile: it cannot write outside its root, or make its reader hold much.

#![forbid(unsafe_code)]

mod attributes;
mod mode;
mod pack;
mod patterns;
mod read;
mod root;
mod source;
mod unpack;
mod whiteout;

pub use attributes::Fidelity;
pub use mode::ModeChange;
pub use pack::{Choice, Packer, pack};
pub use patterns::{Exclusions, Pattern, absolute, has_wildcards};
pub use read::{Entry, clean, each_entry};
pub use root::Root;
pub use source::CopySource;
pub use unpack::Unpacker;

/// How the names of half-written files begin.
pub const DRAFT_PREFIX: &str = ".kindling-draft-";
