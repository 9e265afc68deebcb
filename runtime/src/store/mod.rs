//! Free space in the store: measuring it, reserving it, and keeping guests from using it up.

mod guard;
mod space;

pub use guard::StoreGuard;
pub use space::StoreSpace;
