//! How a VMM starts its VM.

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    BootTemplate,
    /// Boots with anonymous memory, not backed by a file.
    BootPrivate,
    RestoreMapped,
    RestorePaged,
    /// Restores from a state file that also holds the memory.
    RestoreWhole,
}

impl Mode {
    pub fn is_boot(self) -> bool {
        matches!(self, Self::BootTemplate | Self::BootPrivate)
    }
}
