//! A running VM. One task supervises it, on the shard that started it. All other code holds an
//! [`Instance`].

mod command;
mod connection;
mod control;
mod instance;
mod liveness;
mod session;
mod supervisor;
mod tool;

pub(crate) use command::Update;
pub use command::{Command, Output};
pub use control::Control;
pub use instance::Instance;
pub use liveness::Liveness;
pub use session::escape_controls;
pub use tool::ToolRun;
pub(crate) use tool::unexpected_reply;
