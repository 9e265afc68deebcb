//! The daemon's settings, as the configuration file spells them.

use std::collections::BTreeMap;
use std::num::{NonZeroU32, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use kindling_artifacts::Location;
use kindling_image::{Mirror, Reference};
use kindling_model::Quota;
use kindling_pool::Bounds;
use kindling_vmm::Kind;
use serde::Deserialize;

/// The upper limit for every setting that counts VMs.
pub const MAX_VMS: usize = 16_384;

pub const MAX_BUILDS: usize = 64;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub listen: String,
    /// The scheme, domain and port under which previews are reached.
    pub preview_url: Option<String>,
    pub vmm: VmmSetting,
    pub memory: MemoryBackend,
    pub shards: Option<NonZeroUsize>,
    /// Warm VMs, by template.
    pub pools: BTreeMap<String, PoolSetting>,
    /// Only the benchmark lab sets this, by a flag.
    #[serde(skip)]
    pub refills_on_resize: bool,
    pub berths: usize,
    pub spare_slots: usize,
    pub first_uid: NonZeroU32,
    pub agent_timeout_s: NonZeroU32,
    /// The default for sandboxes that set none.
    pub idle_timeout_s: u32,
    /// Whether the admin key's images are unpacked on the host, and not in a microVM.
    pub unpack_on_host: bool,
    pub log_level: LogLevel,
    pub log_format: LogFormat,
    /// Mirrors, by the registry's name in image references. They are tried in order, before the
    /// registry.
    pub mirrors: BTreeMap<String, Vec<Mirror>>,
    pub limits: Limits,
    /// The default for tenants that have no quota of their own.
    pub quota: Quota,
    pub gateway: kindling_gateway::Settings,
    pub tls: Option<TlsFiles>,
    pub artifacts: Option<ArtifactSettings>,
    pub fleet: FleetSettings,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct FleetSettings {
    /// A node that is silent for this long is lost.
    pub lease_s: u32,
}

impl Default for FleetSettings {
    fn default() -> Self {
        Self { lease_s: 15 }
    }
}

impl FleetSettings {
    pub fn lease(&self) -> Duration {
        Duration::from_secs(self.lease_s.into())
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ArtifactSettings {
    pub url: Location,
    /// The most that uploaded snapshots and volumes which are not in use may take in the store.
    pub cache_mib: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(untagged, deny_unknown_fields)]
#[serde(expecting = "a pool is a number, or a table with size and max_size")]
pub enum PoolSetting {
    Fixed(usize),
    FollowsDemand { size: usize, max_size: usize },
}

impl PoolSetting {
    pub fn bounds(self) -> Bounds {
        match self {
            Self::Fixed(size) => size.into(),
            Self::FollowsDemand { size, max_size } => Bounds { min: size, max: max_size },
        }
    }
}

/// Both files are in PEM format.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TlsFiles {
    /// The certificate, followed by its chain.
    pub certificate: PathBuf,
    pub key: PathBuf,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            listen: "127.0.0.1:7070".into(),
            preview_url: None,
            vmm: VmmSetting::Auto,
            memory: MemoryBackend::Uffd,
            shards: None,
            pools: BTreeMap::new(),
            refills_on_resize: false,
            berths: 2,
            spare_slots: 4,
            first_uid: const { NonZeroU32::new(1_900_000_000).unwrap() },
            agent_timeout_s: const { NonZeroU32::new(60).unwrap() },
            idle_timeout_s: 6 * 3600,
            unpack_on_host: true,
            log_level: LogLevel::Info,
            log_format: LogFormat::Text,
            mirrors: BTreeMap::new(),
            limits: Limits::default(),
            quota: Quota::default(),
            gateway: Default::default(),
            tls: None,
            artifacts: None,
            fleet: FleetSettings::default(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// Counts only sandboxes that have a VM.
    pub sandboxes: usize,
    pub all_sandboxes: usize,
    pub fork_count: usize,
    pub checkpoints: usize,
    /// Defaults to the host's memory.
    pub memory_mib: Option<u32>,
    pub memory_overcommit: f64,
    /// The most that a create or a build may ask for.
    pub sandbox_vcpus: u8,
    pub sandbox_memory_mib: u32,
    pub sandbox_disk_mib: u32,
    /// How many resized templates a tenant may have, not counting those with a pool.
    pub sizes: usize,
    pub size_idle_s: u32,
    /// For each disk of each guest. 0 is no limit.
    pub disk_mib_per_s: u32,
    pub disk_operations_per_s: u32,
    pub store_reserve_mib: u32,
    /// Concurrent restores. Defaults to twice the number of shards.
    pub restores: Option<NonZeroUsize>,
    pub waiting_creates: usize,
    pub connections: usize,
    pub body_bytes: usize,
    /// For all request bodies that are held in memory at once.
    pub buffered_body_mib: u32,
    pub entries: usize,
    pub secrets: usize,
    pub output_bytes: usize,
    pub buffered_output_mib: u32,
    pub builds: usize,
    pub templates: usize,
    /// For each tenant.
    pub volumes: usize,
    pub volume_mib: u32,
    pub upload_mib: u32,
    pub build_cache_mib: u32,
    /// How long metered usage is kept.
    pub usage_days: u16,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            sandboxes: 1024,
            all_sandboxes: 32_768,
            fork_count: 100,
            checkpoints: 4096,
            memory_mib: None,
            memory_overcommit: 1.5,
            sandbox_vcpus: 32,
            sandbox_memory_mib: 1 << 20,
            sandbox_disk_mib: 1 << 22,
            sizes: 8,
            size_idle_s: 3600,
            disk_mib_per_s: 512,
            disk_operations_per_s: 20_000,
            store_reserve_mib: 1024,
            restores: None,
            waiting_creates: 256,
            connections: 4096,
            body_bytes: 1 << 20,
            buffered_body_mib: 128,
            entries: 256,
            secrets: 2048,
            output_bytes: 4 << 20,
            buffered_output_mib: 256,
            builds: 2,
            templates: 64,
            volumes: 1024,
            volume_mib: 1 << 22,
            upload_mib: 16_384,
            build_cache_mib: 32_768,
            usage_days: 100,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum VmmSetting {
    Auto,
    Firecracker,
    Qemu,
}

impl VmmSetting {
    pub fn kind(self) -> Option<Kind> {
        match self {
            Self::Auto => None,
            Self::Firecracker => Some(Kind::Firecracker),
            Self::Qemu => Some(Kind::Qemu),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum MemoryBackend {
    Uffd,
    File,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogLevel {
    Debug,
    Info,
    Warn,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    Text,
    Json,
}

impl Config {
    /// How long to put off work that is meant to come after a new VM's first command. The lab counts
    /// what comes before that, which under emulation can take many seconds.
    pub(crate) fn after_first_command(&self, usual: Duration) -> Duration {
        if self.refills_on_resize { usual + Duration::from_secs(120) } else { usual }
    }

    /// Checks the ranges that the types do not.
    pub fn check(&self) -> Result<()> {
        let limits = &self.limits;
        let given = |count: Option<NonZeroUsize>| count.map_or(1, NonZeroUsize::get);
        let ranges = [
            ("shards", given(self.shards), 1..=1024),
            ("berths", self.berths, 0..=MAX_VMS),
            ("spare_slots", self.spare_slots, 0..=MAX_VMS),
            ("first_uid", self.first_uid.get() as usize, 1..=2_000_000_000),
            ("fleet.lease_s", self.fleet.lease_s as usize, 3..=600),
            ("limits.sandboxes", limits.sandboxes, 1..=MAX_VMS),
            ("limits.all_sandboxes", limits.all_sandboxes, 1..=1 << 20),
            ("limits.fork_count", limits.fork_count, 1..=MAX_VMS),
            ("limits.sandbox_vcpus", limits.sandbox_vcpus.into(), 1..=32),
            ("limits.sandbox_memory_mib", limits.sandbox_memory_mib as usize, 128..=1 << 20),
            ("limits.sandbox_disk_mib", limits.sandbox_disk_mib as usize, 64..=1 << 22),
            ("limits.volume_mib", limits.volume_mib as usize, 16..=1 << 22),
            ("limits.sizes", limits.sizes, 1..=1024),
            ("limits.usage_days", limits.usage_days.into(), 1..=3660),
            ("limits.restores", given(limits.restores), 1..=1024),
            ("limits.waiting_creates", limits.waiting_creates, 0..=MAX_VMS),
            ("limits.connections", limits.connections, 1..=1 << 20),
            ("limits.builds", limits.builds, 1..=MAX_BUILDS),
            // A command travels to its guest in one message, of at most 4 MiB.
            ("limits.body_bytes", limits.body_bytes, 1024..=3 << 20),
            ("limits.buffered_body_mib", limits.buffered_body_mib as usize, 4..=1 << 20),
        ];
        let pools =
            self.pools.values().map(|pool| pool.bounds()).flat_map(|Bounds { min, max }| {
                [("a pool's size", min, 0..=MAX_VMS), ("a pool's max_size", max, min..=MAX_VMS)]
            });
        for (name, value, range) in ranges.into_iter().chain(pools) {
            let (least, most) = (range.start(), range.end());
            ensure!(range.contains(&value), "{name} is {value}, and must be {least} to {most}");
        }
        let factor = limits.memory_overcommit;
        ensure!(
            factor > 0.0 && factor <= 100.0,
            "limits.memory_overcommit is {factor}, and must be above 0 and at most 100"
        );
        for registry in self.mirrors.keys() {
            let named = format!("{registry}/image").parse::<Reference>();
            ensure!(
                named.is_ok_and(|image| image.registry == *registry),
                "mirrors has {registry:?}, which is no registry as an image's name has it"
            );
        }
        self.gateway.check()
    }
}
