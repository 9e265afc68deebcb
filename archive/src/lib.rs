//! Packs and unpacks tar archives for the agent, the daemon and the CLI. Every call blocks.
//!
//! An archive may be hostile. It cannot write outside its root, or make the reader use much memory.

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

pub use attributes::AttributePolicy;
pub use mode::ModeChange;
pub use pack::{Choice, Packer, pack};
pub use patterns::{Exclusions, Pattern, absolute, has_wildcards};
pub use read::{Entry, clean, each_entry};
pub use root::Root;
pub use source::CopySource;
pub use unpack::Unpacker;

/// The name prefix of temporary files that are still being written.
pub const TEMP_PREFIX: &str = ".kindling-draft-";
