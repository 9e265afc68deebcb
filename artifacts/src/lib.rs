//! Artifacts: a template, a snapshot or a volume in a form that can leave the host.
//!
//! An artifact is a [`Manifest`] that maps its files' bytes to content-addressed chunks. A
//! [`Repository`] keeps both in a folder or an S3 bucket. It has one owner, unless it has a
//! [`FleetIndex`]. Every call blocks.

#![forbid(unsafe_code)]

mod bucket;
mod chunk;
mod collector;
mod download;
mod error;
mod fleet;
mod manifest;
mod parallel;
mod repository;
#[cfg(test)]
mod tests;
mod upload;

pub use bucket::{Bucket, Location, Traffic, Variables};
pub use chunk::Digest;
pub use download::{Download, LocalCopy};
pub use error::Fault;
pub use fleet::FleetIndex;
pub use manifest::{Manifest, split_name};
pub use repository::Repository;
pub use upload::{Protection, Source, Upload};
