//! What a control knows and decides: which node gets a request, and which nodes are lost. It stores
//! nothing, and all that it has in memory is a cache of PostgreSQL.

#![forbid(unsafe_code)]

mod control;
mod controller;
pub mod merge;
mod metrics;
mod nodes;

pub use control::{Control, ControlOptions};
pub use metrics::{Metrics, Placement};
pub use nodes::Nodes;
