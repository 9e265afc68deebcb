//! A running VM. One task owns it, on the shard that started it; all else holds an [`Instance`].

mod command;
mod connection;
mod control;
mod instance;
mod session;
mod tool;

pub use command::{Command, Output};
pub use control::Control;
pub use instance::{Instance, Life};
pub use session::tame;
pub use tool::{ToolRun, nonsense};
