//! Whom a guest belongs to.

/// The tenant and sandbox that a guest belongs to.
pub struct Owner {
    pub tenant: String,
    pub sandbox: String,
}
