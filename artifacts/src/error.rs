//! The errors that callers treat apart from all others. No message holds a credential.

#[derive(Clone, Debug, thiserror::Error)]
pub enum Fault {
    /// The bucket is down, slow or full. A retry may succeed.
    #[error("{0}")]
    Unavailable(String),
    /// A chunk or a manifest is missing, cut or altered.
    #[error("{0}")]
    Damaged(String),
    /// Only in a fleet. A retry may succeed.
    #[error("a garbage collection has deleted a part of the artifact meanwhile")]
    Collected,
}
