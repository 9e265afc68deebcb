//! The benchmark lab: it runs the scenarios beside their yardsticks, and reports on them.

#![forbid(unsafe_code)]

pub mod lab;
pub mod report;
mod targets;

pub use targets::Targets;
