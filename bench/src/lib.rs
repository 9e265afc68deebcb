//! The benchmark lab: runs each scenario beside a reference measurement, and writes a report.

#![forbid(unsafe_code)]

pub mod lab;
pub mod report;
mod targets;

pub use targets::Targets;
