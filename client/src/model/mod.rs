//! What travels in requests and replies. The comments here are the API's reference.

mod egress;
mod tenants;

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use self::egress::*;
pub use self::tenants::*;

pub type Pairs = BTreeMap<String, String>;

/// The template that `kindling setup` builds.
pub const DEFAULT_TEMPLATE: &str = "base";

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CreateSandbox {
    /// `base` unless given.
    pub template: Option<String>,
    /// Variables for every command.
    #[schema(value_type = Option<BTreeMap<String, String>>)]
    pub env: Option<Pairs>,
    /// Your own labels, by which a listing can filter.
    #[schema(value_type = Option<BTreeMap<String, String>>)]
    pub metadata: Option<Pairs>,
    /// Delete the sandbox after this many seconds. Without it, it lives until it is deleted.
    pub ttl_s: Option<u64>,
    /// Without it, nothing gets out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network: Option<Network>,
    /// The names of the secrets that the gateway may add to its requests.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secrets: Option<Vec<String>>,
}

/// Give either `argv` or `shell`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RunCommand {
    /// A program and its arguments, run without a shell.
    pub argv: Option<Vec<String>>,
    /// A script for `bash -c`, or for `sh -c` where there is no bash.
    pub shell: Option<String>,
    /// The user's home unless given.
    pub cwd: Option<String>,
    /// Variables, over the sandbox's own.
    #[schema(value_type = Option<BTreeMap<String, String>>)]
    pub env: Option<Pairs>,
    /// An account in the guest; root unless given.
    pub user: Option<String>,
    /// Text for the command to read. Its input is closed after that, or from the start.
    pub stdin: Option<String>,
    /// Kill the command and all that it started after this long.
    pub timeout_ms: Option<u64>,
}

impl RunCommand {
    pub fn argv(words: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { argv: Some(words.into_iter().map(Into::into).collect()), ..Self::default() }
    }

    pub fn shell(script: impl Into<String>) -> Self {
        Self { shell: Some(script.into()), ..Self::default() }
    }
}

/// A create's fields and a command's together.
// They are spelled out because serde cannot refuse unknown fields through `flatten`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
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
    pub argv: Option<Vec<String>>,
    pub shell: Option<String>,
    pub cwd: Option<String>,
    pub user: Option<String>,
    pub stdin: Option<String>,
    pub timeout_ms: Option<u64>,
}

impl RunOnce {
    pub fn join(create: CreateSandbox, command: RunCommand) -> Self {
        let CreateSandbox { template, env, metadata, ttl_s, network, secrets } = create;
        let RunCommand { argv, shell, cwd, env: own, user, stdin, timeout_ms } = command;
        let env = Some(env.into_iter().chain(own).flatten().collect());
        Self {
            template,
            env,
            metadata,
            ttl_s,
            network,
            secrets,
            argv,
            shell,
            cwd,
            user,
            stdin,
            timeout_ms,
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
            argv,
            shell,
            cwd,
            user,
            stdin,
            timeout_ms,
        } = self;
        let command = RunCommand { argv, shell, cwd, env: None, user, stdin, timeout_ms };
        (CreateSandbox { template, env, metadata, ttl_s, network, secrets }, command)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Sandbox {
    pub id: String,
    pub state: State,
    pub template: String,
    pub source: Source,
    #[schema(value_type = BTreeMap<String, String>)]
    pub metadata: Pairs,
    #[schema(value_type = String, format = DateTime)]
    pub created_at: Timestamp,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub expires_at: Option<Timestamp>,
    /// The sandbox that this one was forked from.
    pub parent_id: Option<String>,
    /// Why the sandbox failed.
    pub failure: Option<String>,
    #[serde(default)]
    pub tenant: String,
    #[serde(default)]
    pub network: Network,
    /// The secrets that its create named.
    #[serde(default)]
    pub secrets: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Running,
    Paused,
    Suspended,
    Failed,
}

/// Whether the VM was waiting in the warm pool, or was restored for the request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    Pool,
    Restore,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct List<T> {
    pub data: Vec<T>,
    /// Pass it as `cursor` for the next page.
    pub next_cursor: Option<String>,
}

impl<T> From<Vec<T>> for List<T> {
    fn from(data: Vec<T>) -> Self {
        Self { data, next_cursor: None }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Start {
    pub id: String,
    pub pid: u32,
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

/// One event of a streamed command.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    Start(Start),
    Stdout(Vec<u8>),
    Stderr(Vec<u8>),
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

/// What each sandbox made from it gets, and what that takes of a quota.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Template {
    pub name: String,
    pub vcpus: u8,
    pub memory_mib: u32,
    pub disk_mib: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Pool {
    pub template: String,
    pub size: usize,
    pub ready: usize,
    /// Jails whose VMM waits for a snapshot. A miss takes one.
    pub berths_ready: usize,
    /// Why the latest refill failed, until one succeeds.
    pub error: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ResizePool {
    pub size: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Status {
    pub version: String,
    /// `firecracker` or `qemu`.
    pub vmm: String,
    pub vmm_version: String,
    /// Why this VMM was chosen.
    pub vmm_reason: String,
    /// `kvm`; `tcg`, which is emulation; or `kvm-emulated`, which is KVM on an emulated processor.
    pub accelerator: String,
    /// Where restored guests get their memory: `uffd` or `file`.
    pub memory_backend: String,
    pub cpu: String,
    pub shards: usize,
    /// For a tenant's key, this and `slots` count only that tenant's share.
    pub capacity: Capacity,
    pub slots: Slots,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Capacity {
    pub sandboxes: usize,
    pub max_sandboxes: usize,
    /// The memory of all guests, pooled ones included.
    pub memory_mib: u64,
    pub max_memory_mib: u64,
    pub store_free_mib: u64,
    /// Creates that missed the pool and have no VM yet.
    pub waiting: usize,
}

/// Network slots. Every sandbox, pooled VM and berth has one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Slots {
    pub in_use: usize,
    pub free: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ErrorBody {
    pub error: Problem,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Problem {
    pub code: String,
    pub message: String,
    /// Whether the same request may succeed later.
    pub retryable: bool,
}
