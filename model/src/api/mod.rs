//! The API's request and reply types. The doc comments here become the API reference.

mod backups;
mod commands;
mod customer_keys;
mod egress;
mod extensible;
mod files;
mod lifecycle;
mod metering;
mod nodes;
mod store;
mod templates;
mod tenants;
mod volumes;

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use self::backups::*;
pub use self::commands::*;
pub use self::customer_keys::*;
pub use self::egress::*;
use self::extensible::extensible;
pub use self::files::*;
pub use self::lifecycle::*;
pub use self::metering::*;
pub use self::nodes::*;
pub use self::store::*;
pub use self::templates::*;
pub use self::tenants::*;
pub use self::volumes::*;

pub type Pairs = BTreeMap<String, String>;

/// The template that `kindling setup` builds.
pub const DEFAULT_TEMPLATE: &str = "base";

extensible! {
    #[serde(default, deny_unknown_fields)]
    pub struct CreateSandbox {
        /// Defaults to `base`.
        pub template: Option<String>,
        /// Environment variables for every command.
        #[schema(value_type = Option<BTreeMap<String, String>>)]
        pub env: Option<Pairs>,
        /// Your own labels, by which a listing can filter.
        #[schema(value_type = Option<BTreeMap<String, String>>)]
        pub metadata: Option<Pairs>,
        /// Delete the sandbox after this many seconds. By default it is kept until you delete it.
        pub ttl_s: Option<u64>,
        /// The network policy. By default all outbound traffic is denied.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub network: Option<Network>,
        /// The names of the secrets that the gateway may add to the sandbox's requests.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub secrets: Option<Vec<String>>,
        /// Start from this checkpoint, and not from a template.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub checkpoint: Option<String>,
        /// Boot from the checkpoint's disk, without its processes.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub disk_only: Option<bool>,
        /// Suspend the sandbox after this many seconds without activity. Defaults to 6 hours; 0
        /// means never.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub idle_timeout_s: Option<u64>,
        /// While the sandbox runs, take a rolling checkpoint this often: 60 or more, or 0 for none.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub checkpoint_every_s: Option<u64>,
    }
    pub struct SandboxSpec {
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
    /// The secrets named in the create request.
    #[serde(default)]
    pub secrets: Vec<String>,
    /// The sandbox is suspended after this many idle seconds. 0 means never.
    #[serde(default)]
    pub idle_timeout_s: u64,
    pub checkpoint_every_s: Option<u64>,
    /// The checkpoint that the sandbox last started from, through its create, a rollback, or a wake
    /// after a failure.
    pub checkpoint: Option<String>,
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

extensible! {
    #[derive(PartialEq, Eq)]
    #[serde()]
    pub struct Pool {
        /// The template's name, followed by `+VCPUSxMEMORY_MIBxDISK_MIB` if the pool's VMs differ in
        /// size from the template.
        pub template: String,
        /// How many VMs the pool keeps at the moment.
        pub size: usize,
        pub ready: usize,
        /// The number of berths: jails with a started VMM, whose guest has not run yet. A create
        /// that misses the pool takes one.
        pub berths_ready: usize,
        /// Why the latest refill failed. Cleared when a refill succeeds.
        pub error: Option<String>,
    }
    pub struct PoolDetails {
        /// `size` follows demand between this and `max_size`.
        pub min_size: Option<usize>,
        pub max_size: Option<usize>,
    }
}

extensible! {
    #[serde(deny_unknown_fields)]
    pub struct ResizePool {
        pub size: usize,
    }
    pub struct PoolSpec {
        /// Lets the pool grow from `size` to this many VMs after creates have missed it.
        pub max_size: Option<usize>,
        /// If `vcpus`, `memory_mib` or `disk_mib` is given, the pool is for sandboxes of that size.
        pub vcpus: Option<u8>,
        pub memory_mib: Option<u32>,
        pub disk_mib: Option<u32>,
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Status {
    pub version: String,
    /// `firecracker` or `qemu`.
    pub vmm: String,
    pub vmm_version: String,
    /// Why this VMM was chosen.
    pub vmm_reason: String,
    /// `kvm`; `tcg`, which is emulation; or `kvm-emulated`, which is KVM on an emulated CPU.
    pub accelerator: String,
    /// Where restored guests get their memory: `uffd` or `file`.
    pub memory_backend: String,
    pub cpu: String,
    pub shards: usize,
    /// For a tenant's key, this and `slots` count only that tenant's share.
    pub capacity: Capacity,
    pub slots: Slots,
    /// Whether the host is drained. If so, no sandbox is created or woken.
    #[serde(default)]
    pub drained: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Capacity {
    /// The sandboxes that have a VM. For a tenant's key, suspended ones count too.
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
