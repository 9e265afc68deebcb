//! What Kindling keeps on disk, and how a snapshot's memory gets from there into a VM.
//!
//! Every call may block.

mod cache;
mod database;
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
pub use database::{Database, open_database};
pub use files::{
    allocated_bytes, clone_file, entries, make_disk, make_read_only_disk, open_regular_file,
    remove_tree, run_tool, write_private,
};
pub use pending_writes::PendingWrites;
pub use snapshot::Snapshot;
pub use state::{StateDir, StateLock};
pub use store::Store;
pub use template::{TemplateDraft, TemplateVersion};
pub use template_file::TemplateFile;
