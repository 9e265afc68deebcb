//! A request's way through a fleet. A control's [`Relay`] sends it to a node as it is. There a [`Gate`]
//! makes sure that it is at the right node, and then runs the same routes as one host does.

mod admin;
mod calls;
mod forward;
mod gate;
mod hints;
mod relay;
mod route;
mod trace;

pub use self::gate::Gate;
pub use self::relay::Relay;
pub use self::trace::Traces;
