//! Measures a Kindling server from outside, over HTTP alone.
//!
//! *Create* runs from sending the create request to its reply. *First output* runs on until the
//! client has read a random token that `/bin/echo` printed in the new sandbox.

#![forbid(unsafe_code)]

mod latencies;
mod probe;

pub use latencies::Latencies;
pub use probe::{Created, create, echo, health};
