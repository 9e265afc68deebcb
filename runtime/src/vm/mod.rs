//! A running VM. One task owns it, on the shard that started it; all else holds an [`Instance`].

mod command;
mod connection;
mod instance;
mod session;

pub use command::{Command, Output};
pub use instance::{Instance, Life};
