//! What the benchmark lab says to a guest that runs no agent, to measure the channel alone.
//!
//! The host sends a count of mebibytes as one byte. It then sends that many, and the guest answers
//! with one byte. After one more byte from the host, the guest sends as many back.

/// If the initramfs has this folder, the guest's first process speaks this and nothing else.
pub const FOLDER: &str = "/bare-channel";

pub const MIB: usize = 1 << 20;
