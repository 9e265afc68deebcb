//! What Kindling keeps on disk, and how a snapshot's memory gets from there into a VM.
//!
//! Every call may block.

mod cache;
mod database;
pub mod extents;
mod files;
pub mod pages;
mod pending_writes;
mod snapshot;
mod space;
mod state;
mod store;
mod template;
mod template_file;
mod volume;

pub use cache::Cache;
pub use database::{Database, copy_database, open_database, scrub_database};
pub use files::{
    allocated_bytes, clone_file, clone_into, entries, make_disk, make_read_only_disk,
    make_volume_disk, open_regular_file, remove_tree, run_tool, write_private,
};
pub use pending_writes::PendingWrites;
pub use snapshot::{Snapshot, volume_file};
pub use state::{StateDir, StateLock};
pub use store::Store;
pub use template::{TemplateDraft, TemplateVersion};
pub use template_file::TemplateFile;
