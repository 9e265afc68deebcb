//! What makes a host a node of a fleet.
//!
//! Each sandbox, checkpoint and volume belongs to one node, which treats it as one host does.
//! PostgreSQL has a copy of its record, and says which node that is. Its snapshots are in the bucket,
//! so it moves to another node by a change of that record.

mod arrivals;
mod departures;
mod holdings;
mod items;
mod joining;
mod lease;
mod logs;
mod membership;
mod mirror;
mod node;
mod pages;
mod routing;
mod settings;
mod spill;
mod unit_locks;
mod upkeep;

pub use self::lease::Lease;
pub use self::membership::{Membership, NodeOptions};
pub(crate) use self::mirror::Mirror;
pub use self::node::Node;
pub(crate) use self::node::NodeParts;
pub(crate) use self::settings::share_secrets;
pub use self::unit_locks::Stay;
pub use self::upkeep::{EVENTS_PERIOD, REPORT_PERIOD};
pub(crate) use self::upkeep::{fence, run as run_upkeep};
