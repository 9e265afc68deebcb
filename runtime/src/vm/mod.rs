//! A running VM. One task supervises it, on the shard that started it. All other code holds an
//! [`Instance`].

mod claim;
mod command;
mod connection;
mod control;
mod gauges;
mod instance;
mod liveness;
mod output;
mod reclaim;
mod session;
mod supervisor;
mod tool;
mod trim;

pub use command::Command;
pub(crate) use connection::guest_round_trips;
pub use control::Control;
pub use instance::Instance;
pub use liveness::Liveness;
pub use output::Output;
pub(crate) use output::Update;
pub use session::escape_controls;
pub use tool::ToolRun;
pub(crate) use tool::unexpected_reply;

pub(crate) use self::gauges::{ConsoleText, Gauges};
