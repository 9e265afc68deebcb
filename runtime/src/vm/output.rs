//! What a command sends to its reader.

use kindling_wire::{Exit, Stream};

pub enum Output {
    Bytes(Stream, Vec<u8>),
    /// A command's last update.
    Exit(Exit),
}

pub enum Update {
    Output(Output),
    /// This variant and the next occur only for a recalled command. See [`kindling_wire::ToHost`].
    Ended(Exit),
    Replaying {
        skipped: u32,
        count: u32,
    },
}
