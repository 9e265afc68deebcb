//! One host's sandboxes, from request to teardown. [`Runtime`] holds the parts together, and
//! `lifecycle/create.rs` is the create path, top to bottom.
//!
//! Shards run all asynchronous work, and never block. Worker threads build and tear down jails, and
//! the journal has a thread of its own.

#![forbid(unsafe_code)]

mod activity;
mod age_index;
mod artifacts;
pub mod backup;
mod capacity;
pub mod catalog;
mod ceilings;
mod clock;
mod config;
mod customer_keys;
mod error;
mod events;
pub mod fleet;
pub mod guest;
mod history;
mod host;
mod ids;
pub mod journal;
pub mod lab;
pub mod lifecycle;
mod listings;
mod log;
mod machine;
mod maintenance;
mod meter;
mod metering;
mod metrics;
mod microvms;
mod replies;
pub mod request;
mod runtime;
mod secrets;
mod shard;
mod shared_settings;
mod snapshot;
mod storage;
mod store;
pub mod template;
mod tenant_deleter;
mod tenant_remains;
mod tenants;
mod utf8;
pub mod vm;
mod volume_claims;
mod volume_store;
pub mod volumes;
mod workers;

pub use activity::ActivityGuard;
pub use clock::now;
pub use config::{
    ArtifactSettings, Config, FleetSettings, Limits, LogFormat, LogLevel, MAX_VMS, MemoryBackend,
    PoolSetting, TlsFiles, VmmSetting,
};
pub use customer_keys::CustomerKeys;
pub use error::{Error, Result, require};
pub use events::{Notice, Subscription};
pub use history::{Process, describe_exit};
pub use host::{Host, RecoveredState, raise_file_limit};
pub use kindling_gateway::AuditFilter;
pub use log::{Log, Reader, Record};
pub use meter::Sample;
pub use metering::UsageQuery;
pub use metrics::Phases;
pub use replies::IdempotencyKey;
pub use runtime::Runtime;
pub use secrets::{HeaderRule, Secrets};
pub use shard::Shards;
pub use tenants::{Caller, KeyRefusal, QuotaReservation, Tenants};
pub use utf8::Joiner;
