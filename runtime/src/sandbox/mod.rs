//! Sandboxes, from their create until their delete.
//!
//! `phase.rs` is the state machine. An operation on a sandbox first waits for its turn, in order
//! of arrival, and then runs in a task of its own, so a client that leaves cuts nothing short. A
//! delete alone does not wait: it ends the VM, and the operation under way fails.

mod activity;
mod adopt;
mod checkpoints;
mod directory;
mod drain;
mod entry;
mod fork;
mod lease;
mod live;
mod phase;
mod rolling;
mod shelf;
mod sleep;
mod timers;

pub use activity::Presence;
pub use directory::{Filter, Newborn};
pub use entry::Entry;
pub use lease::{Dossier, Lease};
pub use live::Live;
pub use phase::Phase;
pub use shelf::Shelf;
pub use sleep::Visit;
