//! The parts of a run, each of which can run alone.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Single,
    Counts,
    Wakes,
    Checkpoints,
    WideFork,
    Gateway,
    Files,
    Load,
    Storage,
    Fleet,
    Peer,
    Memory,
}

impl Stage {
    /// In the order in which they run.
    pub const ALL: [Self; 12] = [
        Self::Single,
        Self::Counts,
        Self::Wakes,
        Self::Checkpoints,
        Self::WideFork,
        Self::Gateway,
        Self::Files,
        Self::Load,
        Self::Storage,
        Self::Fleet,
        Self::Peer,
        Self::Memory,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Single => "single",
            Self::Counts => "counts",
            Self::Wakes => "wakes",
            Self::Checkpoints => "checkpoints",
            Self::WideFork => "wide-fork",
            Self::Gateway => "gateway",
            Self::Files => "files",
            Self::Load => "load",
            Self::Storage => "storage",
            Self::Fleet => "fleet",
            Self::Peer => "peer",
            Self::Memory => "memory",
        }
    }
}
