//! The outcome of one check.

pub enum Finding {
    Good(String),
    Warning(String),
    /// It would keep sandboxes from running.
    Bad(String),
}
