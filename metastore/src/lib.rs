//! A fleet's shared records, in PostgreSQL. This is the only crate that has SQL for it.
//!
//! [`Metastore`] has what any control or node may ask. [`Session`] has a node's writes, each of which
//! fails once the node has been declared lost. Every call has a time limit.

#![forbid(unsafe_code)]

mod artifacts;
mod builds;
mod connections;
mod leader;
mod logs;
mod members;
mod metering;
mod records;
mod replies;
mod schema;
mod settings;
mod tenants;
mod usage;
mod writes;

pub use artifacts::UsedArtifact;
pub use builds::{BuildRow, LogChunk};
pub use connections::{Error, Metastore, Result, WRITE_OPTIONS, block_on};
pub use leader::{Leader, StrandedUnit};
pub use logs::{AuditRow, EVENT_GAP};
pub use members::{Heartbeat, MAX_OUTAGE, NodeRow, Report, Session};
pub use metering::{DELETED_SUFFIX, LogRow, PRUNE_LOGS, Segment, SegmentQuery};
pub use records::{Kind, Listing, Ownership, Record};
pub use replies::{Claim, Reply};
pub use settings::SettingRow;
pub use usage::NodeUsage;
pub use writes::{Batch, WRITE_STATEMENT};
