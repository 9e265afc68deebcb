//! Measures a Kindling server, forkd, or any that has E2B's API, from outside, over HTTP alone.
//!
//! *Create* is the time from when a create request is due until its reply. *First output* starts at
//! the same moment, and ends when the client has read a random token that a command printed in the
//! new sandbox.

#![forbid(unsafe_code)]

mod arrivals;
mod created;
mod e2b;
mod forkd;
mod latencies;
mod load;
mod tally;
mod workload;

pub use arrivals::Arrivals;
pub use created::Created;
pub use e2b::E2b;
pub use forkd::Forkd;
pub use latencies::Latencies;
pub use load::{Load, Pattern, Ramp, StopAfter};
pub use tally::{Sample, Tally, Times};
pub use workload::{Probe, Server, Token, Workload};
