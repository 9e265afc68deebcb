//! Commands, their input and their output.

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::VolumeMount;
use super::{CreateSandbox, Network, Pairs, SandboxSpec, extensible};

/// Give either `argv` or `shell`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RunCommand {
    /// A program and its arguments, run without a shell.
    pub argv: Option<Vec<String>>,
    /// A script for `bash -c`, or for `sh -c` where there is no bash.
    pub shell: Option<String>,
    /// The working directory. Defaults to the template's `WORKDIR`, or else the user's home.
    pub cwd: Option<String>,
    /// Environment variables, which override the sandbox's.
    #[schema(value_type = Option<BTreeMap<String, String>>)]
    pub env: Option<Pairs>,
    /// An account in the guest, with an optional `:group`. Defaults to the template's user, or
    /// root.
    pub user: Option<String>,
    /// Text for the command to read. Its input is then closed, unless it is `interactive`.
    pub stdin: Option<String>,
    /// Kill the command and all that it started after this long.
    pub timeout_ms: Option<u64>,
    /// Leave the command's input open, for `POST .../stdin`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub interactive: Option<bool>,
    /// Run the command on a terminal. Its input stays open, and all its output is `stdout`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pty: Option<Pty>,
    /// Reply as soon as the command has started.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub background: Option<bool>,
}

/// A terminal size, or `true` for 80 columns by 24 rows.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
#[serde(untagged, expecting = "pty is true, or an object of cols and rows")]
pub enum Pty {
    Wanted(bool),
    Sized(TerminalSize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct TerminalSize {
    pub cols: u16,
    pub rows: u16,
}

/// Give `text` or `base64`, or neither to only close the input.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Input {
    pub text: Option<String>,
    pub base64: Option<String>,
    /// Close the input afterwards. On a terminal this types Ctrl-D.
    pub close: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SendSignal {
    /// A signal name, such as `TERM`. `KILL` ends every process that the command started. Any other
    /// signal goes to the command's process group.
    pub signal: String,
}

impl RunCommand {
    pub fn argv(words: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { argv: Some(words.into_iter().map(Into::into).collect()), ..Self::default() }
    }

    pub fn shell(script: impl Into<String>) -> Self {
        Self { shell: Some(script.into()), ..Self::default() }
    }
}

// The fields are repeated here because serde cannot refuse unknown fields through `flatten`.
extensible! {
    /// The fields of a create request and of a command together.
    #[serde(default, deny_unknown_fields)]
    pub struct RunOnce {
        pub template: Option<String>,
        #[schema(value_type = Option<BTreeMap<String, String>>)]
        pub env: Option<Pairs>,
        #[schema(value_type = Option<BTreeMap<String, String>>)]
        pub metadata: Option<Pairs>,
        pub ttl_s: Option<u64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub network: Option<Network>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub secrets: Option<Vec<String>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub checkpoint: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub disk_only: Option<bool>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub idle_timeout_s: Option<u64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub checkpoint_every_s: Option<u64>,
        pub argv: Option<Vec<String>>,
        pub shell: Option<String>,
        pub cwd: Option<String>,
        pub user: Option<String>,
        pub stdin: Option<String>,
        pub timeout_ms: Option<u64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub interactive: Option<bool>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub pty: Option<Pty>,
    }
    pub struct RunSpec {
        /// CPUs, memory and disk default to the template's. The first create of a new size waits
        /// while the template is booted at that size.
        pub vcpus: Option<u8>,
        pub memory_mib: Option<u32>,
        /// Cannot be less than the template's disk size.
        pub disk_mib: Option<u32>,
        /// The volumes to mount, at most three.
        pub volumes: Option<Vec<VolumeMount>>,
    }
}

impl RunSpec {
    pub fn join(create: SandboxSpec, command: RunCommand) -> Self {
        let SandboxSpec { vcpus, memory_mib, disk_mib, .. } = create;
        let volumes = create.volumes.clone();
        Self {
            vcpus,
            memory_mib,
            disk_mib,
            volumes,
            ..RunOnce::join(create.into(), command).into()
        }
    }

    pub fn split(self) -> (SandboxSpec, RunCommand) {
        let Self { vcpus, memory_mib, disk_mib, .. } = self;
        let volumes = self.volumes.clone();
        let (create, command) = RunOnce::from(self).split();
        (SandboxSpec { vcpus, memory_mib, disk_mib, volumes, ..create.into() }, command)
    }
}

impl RunOnce {
    pub fn join(create: CreateSandbox, command: RunCommand) -> Self {
        let CreateSandbox {
            template,
            env,
            metadata,
            ttl_s,
            network,
            secrets,
            checkpoint,
            disk_only,
            idle_timeout_s,
            checkpoint_every_s,
        } = create;
        let RunCommand {
            argv,
            shell,
            cwd,
            env: own,
            user,
            stdin,
            timeout_ms,
            interactive,
            pty,
            ..
        } = command;
        let env = Some(env.into_iter().chain(own).flatten().collect());
        Self {
            template,
            env,
            metadata,
            ttl_s,
            network,
            secrets,
            checkpoint,
            disk_only,
            idle_timeout_s,
            checkpoint_every_s,
            argv,
            shell,
            cwd,
            user,
            stdin,
            timeout_ms,
            interactive,
            pty,
        }
    }

    pub fn split(self) -> (CreateSandbox, RunCommand) {
        let Self {
            template,
            env,
            metadata,
            ttl_s,
            network,
            secrets,
            checkpoint,
            disk_only,
            idle_timeout_s,
            checkpoint_every_s,
            argv,
            shell,
            cwd,
            user,
            stdin,
            timeout_ms,
            interactive,
            pty,
        } = self;
        let command = RunCommand {
            argv,
            shell,
            cwd,
            env: None,
            user,
            stdin,
            timeout_ms,
            interactive,
            pty,
            background: None,
        };
        (
            CreateSandbox {
                template,
                env,
                metadata,
                ttl_s,
                network,
                secrets,
                checkpoint,
                disk_only,
                idle_timeout_s,
                checkpoint_every_s,
            },
            command,
        )
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Start {
    pub id: String,
    pub pid: u32,
    #[serde(default)]
    pub sandbox: String,
}

/// Output that was dropped from the buffer before it was read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Lost {
    pub events: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct CommandInfo {
    pub id: String,
    pub pid: u32,
    /// The command's arguments or script, truncated to 1,024 characters.
    pub command: String,
    pub running: bool,
    #[schema(value_type = String, format = DateTime)]
    pub started_at: Timestamp,
    /// These fields are present once the command has exited.
    #[serde(flatten)]
    pub exit: Option<Exit>,
}

/// A command, with as much of its latest output as is kept.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct CommandDetail {
    #[serde(flatten)]
    pub info: CommandInfo,
    pub stdout: String,
    pub stderr: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stdout_base64: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stderr_base64: Option<String>,
    pub truncated: bool,
}

/// A piece of output: `text` if it is UTF-8, and `base64` if not.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Chunk {
    Text(String),
    Base64(String),
}

impl Chunk {
    pub fn new(bytes: Vec<u8>) -> Self {
        let encode = |bytes: Vec<u8>| Self::Base64(BASE64_STANDARD.encode(bytes));
        String::from_utf8(bytes).map_or_else(|error| encode(error.into_bytes()), Self::Text)
    }

    pub fn into_bytes(self) -> Result<Vec<u8>, base64::DecodeError> {
        match self {
            Self::Text(text) => Ok(text.into_bytes()),
            Self::Base64(text) => BASE64_STANDARD.decode(text),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Exit {
    /// The exit status, or 128 + n after signal n.
    pub exit_code: u8,
    /// The number of the signal that ended the command.
    pub signal: Option<u8>,
    pub timed_out: bool,
    pub out_of_memory: bool,
}

impl Exit {
    /// Why the command was ended, in words that follow "the command". `None` if it exited by itself.
    pub fn cause(&self) -> Option<String> {
        match self {
            Self { timed_out: true, .. } => Some("timed out".into()),
            Self { out_of_memory: true, .. } => {
                Some("was killed, since the sandbox ran out of memory".into())
            }
            Self { signal, .. } => signal.map(|number| format!("was killed by signal {number}")),
        }
    }
}

/// One event of a streamed command.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    Start(Start),
    Stdout(Vec<u8>),
    Stderr(Vec<u8>),
    Lost(Lost),
    Exit(Exit),
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct CommandResult {
    pub id: String,
    #[serde(flatten)]
    pub exit: Exit,
    /// Bytes that are not UTF-8 are replaced here, and `stdout_base64` has the exact output.
    pub stdout: String,
    pub stderr: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stdout_base64: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stderr_base64: Option<String>,
    /// Whether output beyond the server's limit was left out.
    pub truncated: bool,
}
