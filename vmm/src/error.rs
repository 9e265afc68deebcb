//! Classifies a VMM's errors. A VMM reports them only as text, and only this module parses it.

use std::io;

use rustix::io::Errno;

/// The host resource that ran out during a step. A retry may succeed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortage {
    Disk,
    Memory,
    Descriptors,
    Time,
}

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct VmmError {
    message: String,
    shortage: Option<Shortage>,
}

impl VmmError {
    /// Wraps a message that quotes a VMM, and looks in it for a shortage.
    pub fn new(message: String) -> Self {
        const PATTERNS: [(&str, Shortage); 4] = [
            ("No space left", Shortage::Disk),
            ("allocate memory", Shortage::Memory),
            ("out of memory", Shortage::Memory),
            ("Too many open files", Shortage::Descriptors),
        ];
        let pattern = PATTERNS.into_iter().find(|(pattern, _)| message.contains(pattern));
        Self { shortage: pattern.map(|(_, shortage)| shortage), message }
    }

    pub fn timeout(seconds: u64) -> Self {
        let message = format!("the VMM gave no answer in {seconds} s");
        Self { message, shortage: Some(Shortage::Time) }
    }
}

impl Shortage {
    /// The shortage, if any, that caused a VMM's or a system call's error.
    pub fn of(error: &anyhow::Error) -> Option<Self> {
        let of_call = || match Errno::from_io_error(error.downcast_ref::<io::Error>()?)? {
            Errno::NOSPC => Some(Self::Disk),
            Errno::NOMEM => Some(Self::Memory),
            Errno::MFILE | Errno::NFILE => Some(Self::Descriptors),
            _ => None,
        };
        // Only `downcast_ref` finds an anyhow context, and only `chain` finds the causes under it.
        let mut of_vmm = error
            .downcast_ref()
            .into_iter()
            .chain(error.chain().filter_map(|cause| cause.downcast_ref()));
        of_vmm.find_map(|it: &VmmError| it.shortage).or_else(of_call)
    }
}

/// Whether Firecracker's log shows that a guest's write failed on a full store. Firecracker cannot
/// delay such a write, so the guest has seen an I/O error.
pub fn shows_lost_write(console: &str) -> bool {
    console.lines().any(|line| line.contains("virtio block") && line.contains("No space left"))
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;

    #[test]
    fn a_shortage_is_found_behind_contexts_and_not_in_other_text() {
        let full = || VmmError::new("write: No space left on device".into());
        let ended = || VmmError::new("the VMM ended".into());
        for error in [
            anyhow!(full()).context("cannot take a snapshot"),
            anyhow!(full()).context(ended()),
            anyhow!("the socket closed").context(full()),
            anyhow!(io::Error::from(Errno::NOSPC)).context("cannot copy"),
        ] {
            assert_eq!(Shortage::of(&error), Some(Shortage::Disk), "{error:#}");
        }
        assert_eq!(Shortage::of(&anyhow!("no template is named \"No space left\"")), None);
    }
}
