//! Sandboxes from request to teardown. `create.rs` is the create path, top to bottom.
//!
//! Shards run all that is asynchronous, and never block. Worker threads build and tear down jails,
//! and the journal has a thread of its own.

#![forbid(unsafe_code)]

mod admission;
mod config;
mod create;
mod directory;
mod error;
mod journal;
#[doc(hidden)]
pub mod lab;
mod metrics;
mod request;
mod runtime;
mod shard;
mod supply;
pub mod template;
mod vm;
mod workers;
mod workshop;

pub use config::{Config, Limits, LogFormat, LogLevel, MemoryBackend, VmmSetting};
pub use create::Phases;
pub use directory::Filter;
pub use error::{Error, Result};
pub use runtime::Runtime;
pub use shard::Shards;
pub use vm::{Command, Output};
pub use workshop::Workshop;

/// Bytes from the kernel's generator.
fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("getrandom cannot fail on a booted Linux");
    bytes
}
