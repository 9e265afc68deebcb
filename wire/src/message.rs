//! The messages that the host and the agent exchange.
//!
//! Variants and fields are encoded by position, so a later version may only append variants.

use serde::{Deserialize, Serialize};

use crate::disks::{Disk, FreeBlocks, Mount};

/// From the host. The agent handles each message fully before it reads the next.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ToGuest {
    Claim(Claim),
    /// Answered by [`ToHost::Pong`], which therefore proves that all earlier messages took effect.
    Ping(u64),
    Spawn {
        command: u64,
        spawn: Spawn,
    },
    /// Adds `bytes` to the command's output window.
    Credit {
        command: u64,
        bytes: u32,
    },
    /// Nobody reads this command any more: let it run, and discard its output.
    Detach {
        command: u64,
    },
    /// Write the file system out to the disk.
    Sync,
    /// End the command and all that it started.
    Kill {
        command: u64,
    },
    /// Like `Spawn`, with a mode. This variant and those below need version 2.
    Start {
        command: u64,
        spawn: Spawn,
        mode: Mode,
    },
    Input {
        command: u64,
        #[serde(with = "serde_bytes")]
        bytes: Vec<u8>,
    },
    CloseInput {
        command: u64,
    },
    /// Send a signal to the command's process group.
    Signal {
        command: u64,
        signal: u8,
    },
    Resize {
        command: u64,
        size: Size,
    },
    /// Sent by a new host that takes over. The agent kills its tools, stops sending output, and
    /// answers with a `Recalled` for each command, oldest first. This variant and those below need
    /// version 3.
    Recall(u64),
    /// Send the stored output of a recalled command, and then its new output.
    Replay {
        command: u64,
    },
    /// Leave all commands so far out of any later `Recall`.
    Forget,
    /// Since [`FREEZE_VERSION`](crate::FREEZE_VERSION). Freezes all processes until the next claim
    /// or command, so that no copy of a snapshot runs them before its random generator is reseeded.
    Freeze,
    /// Answered by [`ToHost::FreeMemory`]. Since version 5, as is a guest's balloon.
    MeasureMemory,
    /// Answered by [`ToHost::Mounted`]. From then on `Freeze` also leaves these file systems clean.
    /// This variant and those below need [`DISKS_VERSION`](crate::DISKS_VERSION).
    Mount(Vec<Mount>),
    /// Answered by [`ToHost::FreeBlocks`], which has runs only if the disk uses at most
    /// `max_used_bytes`. They stay free, and later messages wait, until `EndTrim` or `Recall`.
    BeginTrim {
        disk: Disk,
        max_used_bytes: u64,
    },
    EndTrim,
}

/// From the agent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ToHost {
    Pong(u64),
    /// The guest cannot serve as a sandbox, for this reason.
    Fault(String),
    Started {
        command: u64,
        pid: u32,
    },
    NotStarted {
        command: u64,
        reason: String,
    },
    Output {
        command: u64,
        stream: Stream,
        #[serde(with = "serde_bytes")]
        bytes: Vec<u8>,
    },
    /// The last message about a command, after all of its output.
    Exit {
        command: u64,
        exit: Exit,
    },
    /// Adds `bytes` to the command's input window.
    Room {
        command: u64,
        bytes: u32,
    },
    /// Carries the token of the `Recall` that it answers.
    Recalled(u64, Recalled),
    /// A recalled command has ended. Its `Exit` is sent only after its output is replayed.
    Ended {
        command: u64,
        exit: Exit,
    },
    /// Starts a replay. The first `skipped` chunks were discarded, and the next `count` are stored
    /// output.
    Replaying {
        command: u64,
        skipped: u32,
        count: u32,
    },
    /// The bytes that the guest uses for nothing, not even for its cache.
    FreeMemory(u64),
    /// Holds the reason if a mount has failed.
    Mounted(Option<String>),
    FreeBlocks(FreeBlocks),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Recalled {
    pub command: u64,
    pub pid: u32,
    pub summary: String,
    pub started_at_us: u64,
    /// `is_interactive` is set only while the command's input is still open.
    pub mode: Mode,
    pub exit: Option<Exit>,
}

/// Gives a clone of a snapshot the identity of one sandbox.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    pub unix_time_ns: u64,
    pub entropy: [u8; 32],
    pub hostname: String,
    pub machine_id: String,
    /// Variables for every later command.
    pub env: Vec<(String, String)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Program {
    Argv(Vec<String>),
    Shell(String),
    /// The agent's own program, as a [`crate::tool`].
    Tool,
}

impl Program {
    /// The arguments or the script, truncated to 1,024 characters.
    pub fn summary(&self) -> String {
        let words = match self {
            Self::Argv(words) => &words[..],
            Self::Shell(script) => std::slice::from_ref(script),
            Self::Tool => &[],
        };
        words.iter().flat_map(|word| " ".chars().chain(word.chars())).skip(1).take(1024).collect()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mode {
    /// Keep the command's input open for `Input` messages.
    pub is_interactive: bool,
    /// Run the command on a terminal, whose input stays open and whose output is all stdout.
    pub terminal: Option<Size>,
    /// When the command ends, kill the processes that it left running.
    pub ends_leftovers: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Size {
    pub columns: u16,
    pub rows: u16,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spawn {
    pub program: Program,
    pub cwd: Option<String>,
    pub env: Vec<(String, String)>,
    /// The user to run as, with an optional `:group`.
    pub user: Option<String>,
    #[serde(with = "serde_bytes")]
    pub stdin: Vec<u8>,
    pub timeout_ms: Option<u64>,
}

impl Spawn {
    /// Runs `program` as root, in root's home, with no input and no timeout.
    pub fn new(program: Program) -> Self {
        Self {
            program,
            cwd: None,
            env: Vec::new(),
            user: None,
            stdin: Vec::new(),
            timeout_ms: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stream {
    Stdout,
    Stderr,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    /// The exit status, or 128 + n after signal n.
    pub code: u8,
    pub signal: Option<u8>,
    pub timed_out: bool,
    pub out_of_memory: bool,
}
