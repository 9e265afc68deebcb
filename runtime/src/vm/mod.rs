//! A running VM. One task owns it, on the shard that started it; all else holds an [`Instance`].

mod command;
mod connection;
mod control;
mod instance;
mod life;
mod owner;
mod session;
mod tool;

pub use command::{Command, News, Output};
pub use control::Control;
pub use instance::{Instance, new_sandbox_id};
pub use life::Life;
pub use session::tame;
pub use tool::{ToolRun, nonsense};
