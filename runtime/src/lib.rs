//! Sandboxes from request to teardown. `create.rs` is the create path, top to bottom.
//!
//! Shards run all that is asynchronous, and never block. Worker threads build and tear down jails,
//! and the journal has a thread of its own.

#![forbid(unsafe_code)]

mod admission;
mod builds;
mod capacity;
mod catalog;
mod commands;
mod config;
mod create;
mod egress;
mod errands;
mod error;
mod events;
mod files;
mod history;
mod journal;
#[doc(hidden)]
pub mod lab;
mod log;
mod metrics;
mod request;
mod runtime;
mod sandbox;
mod shard;
mod sizes;
mod snapshot;
mod storage;
mod supply;
pub mod template;
mod tenants;
mod utf8;
mod vm;
mod workers;
mod workshop;

pub use builds::{Build, check_template_name};
pub use config::{Config, Limits, LogFormat, LogLevel, MemoryBackend, TlsFiles, VmmSetting};
pub use create::{Phases, Tenure};
pub use errands::{Errands, Listings, Lookout};
pub use error::{Error, Result};
pub use events::{News, Subscription};
pub use files::{Files, Watch};
pub use history::{Process, describe_exit};
pub use kindling_gateway::AuditFilter;
pub use log::{Log, Reader, Record};
pub use runtime::Runtime;
pub use sandbox::{Dossier, Filter, Lease, Presence};
pub use shard::Shards;
pub use tenants::{Caller, Tenants, new_key};
pub use utf8::Joiner;
pub use vm::{Command, Control, Life, Output, ToolRun};
pub use workshop::Workshop;

/// To the microsecond, which is what the databases keep.
fn now() -> jiff::Timestamp {
    let now = jiff::Timestamp::now();
    now.round(jiff::Unit::Microsecond).unwrap_or(now)
}
