//! How a fleet's controls and nodes trust, choose and call each other.

#![forbid(unsafe_code)]

mod client;
mod credential;
mod membership;
pub mod placement;
pub mod protocol;

pub use client::{Body, Error, Peers};
pub use credential::Credential;
pub use membership::{enter_fleet, heartbeat_period};
