//! Validates what a client asks for, once, before any work is spent on it.

use std::time::Duration;

use jiff::Timestamp;
use kindling_gateway::{Policy, Scope, Vault};
use kindling_model::{
    CreateCheckpoint, DEFAULT_TEMPLATE, Fork, Network, Pairs, Pty, RunCommand, SandboxId,
    SandboxSpec, Size, SnapshotId, TerminalSize, UpdateSandbox, VolumeMount,
};
use kindling_wire::disks::VOLUME_DRIVES;
use kindling_wire::{Mode, Program, Spawn};
use rustix::process::Signal;

use crate::clock::now;
use crate::config::{Config, Limits};
use crate::error::{Error, Result, require};
use crate::journal::{Details, Env, RunTimeout, SandboxRecord, Settings, Status};
use crate::tenants::Caller;

const MAX_TTL_S: u64 = 10 * 366 * 24 * 3600;

const MIN_CHECKPOINT_PERIOD_S: u64 = 60;

/// No volume may hide these, or a part of them.
const SYSTEM_FOLDERS: [&str; 4] = ["dev", "etc", "proc", "sys"];

const MIN_MEMORY_MIB: u32 = 128;
const MIN_DISK_MIB: u32 = 64;

/// Linux's limit on the length of one argument or environment variable.
const MAX_STRING_BYTES: usize = 128 * 1024 - 1;

#[derive(PartialEq)]
pub enum Lifetime {
    /// Survives a daemon restart.
    Persistent,
    /// Survives a daemon restart. Its timeout starts once the sandbox is created.
    WithTimeout(RunTimeout),
    /// Created for one request, and deleted when that request ends.
    Disposable,
}

/// A validated create.
pub(crate) struct CreateSpec {
    pub template: String,
    pub checkpoint: Option<SnapshotId>,
    pub disk_only: bool,
    pub size: SizeRequest,
    pub env: Vec<(String, String)>,
    pub policy: Policy,
    pub secrets: Vec<String>,
    pub volumes: Vec<VolumeMount>,
    ttl: Option<Duration>,
    settings: Settings,
    lifetime: Lifetime,
}

/// A validated request for a checkpoint.
#[derive(Default)]
pub(crate) struct CheckpointSpec {
    pub metadata: Pairs,
    pub ttl: Option<Duration>,
}

/// A requested size. Fields that are not given default to the template's.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct SizeRequest {
    pub vcpus: Option<u8>,
    pub memory_mib: Option<u32>,
    pub disk_mib: Option<u32>,
}

impl SizeRequest {
    pub fn check(self, limits: &Limits) -> Result<Self> {
        let fields = [
            ("vcpus", self.vcpus.map(u32::from), 1, limits.sandbox_vcpus.into()),
            ("memory_mib", self.memory_mib, MIN_MEMORY_MIB, limits.sandbox_memory_mib),
            ("disk_mib", self.disk_mib, MIN_DISK_MIB, limits.sandbox_disk_mib),
        ];
        for (field, value, least, most) in fields {
            require(value.is_none_or(|value| (least..=most).contains(&value)), || {
                format!("{field} must be {least} to {most}, which is limits.sandbox_{field}")
            })?;
        }
        Ok(self)
    }

    pub fn apply_to(self, size: Size) -> Size {
        Size {
            vcpus: self.vcpus.unwrap_or(size.vcpus),
            memory_mib: self.memory_mib.unwrap_or(size.memory_mib),
            disk_mib: self.disk_mib.unwrap_or(size.disk_mib),
        }
    }
}

impl From<Size> for SizeRequest {
    fn from(Size { vcpus, memory_mib, disk_mib }: Size) -> Self {
        Self { vcpus: Some(vcpus), memory_mib: Some(memory_mib), disk_mib: Some(disk_mib) }
    }
}

pub(crate) fn create(
    request: SandboxSpec,
    lifetime: Lifetime,
    config: &Config,
) -> Result<CreateSpec> {
    let (limits, disk_only) = (&config.limits, request.disk_only == Some(true));
    require(request.template.is_none() || request.checkpoint.is_none(), || {
        "give only one of template and checkpoint".into()
    })?;
    require(!disk_only || request.checkpoint.is_some(), || "disk_only needs a checkpoint".into())?;
    let (network, secrets) = (
        request.network.unwrap_or_default(),
        secret_names(request.secrets.unwrap_or_default(), limits)?,
    );
    let SandboxSpec { vcpus, memory_mib, disk_mib, .. } = request;
    Ok(CreateSpec {
        size: SizeRequest { vcpus, memory_mib, disk_mib }.check(limits)?,
        template: request.template.unwrap_or_else(|| DEFAULT_TEMPLATE.into()),
        env: variables(request.env, limits)?,
        volumes: mounts(request.volumes.unwrap_or_default())?,
        ttl: ttl(request.ttl_s)?,
        policy: policy(&network, limits)?,
        settings: Settings {
            metadata: entries("metadata", request.metadata, limits)?,
            network: network.into(),
            expires_at: None,
            idle_timeout_s: idle_timeout(request.idle_timeout_s, config)?,
            checkpoint_every_s: checkpoint_period(request.checkpoint_every_s)?,
        },
        checkpoint: request.checkpoint.map(|id| id.parse()).transpose()?,
        disk_only,
        secrets,
        lifetime,
    })
}

impl CreateSpec {
    pub fn into_record(self, id: SandboxId, owner: &Caller, size: Size) -> Result<SandboxRecord> {
        let (created_at, is_disposable) = (now(), self.lifetime == Lifetime::Disposable);
        let run_timeout = match self.lifetime {
            Lifetime::WithTimeout(timeout) => Some(timeout),
            Lifetime::Persistent | Lifetime::Disposable => None,
        };
        let (env, volumes) = (Env::new(self.env, owner)?, Vec::new());
        Ok(SandboxRecord {
            id,
            tenant: owner.tenant().clone(),
            template: self.template,
            is_from_pool: false,
            created_at,
            parent_id: None,
            secrets: self.secrets,
            settings: Settings { expires_at: expiry(created_at, self.ttl), ..self.settings },
            details: Details { env, volumes, size, is_disposable, run_timeout },
            status: Status::new(self.checkpoint),
        })
    }
}

pub(crate) fn secret_names(mut names: Vec<String>, limits: &Limits) -> Result<Vec<String>> {
    count("secrets", names.len(), limits)?;
    names.sort();
    names.dedup();
    Ok(names)
}

fn mounts(mut mounts: Vec<VolumeMount>) -> Result<Vec<VolumeMount>> {
    check_mount_count(mounts.len())?;
    for VolumeMount { path, .. } in &mut mounts {
        let parts: Vec<_> = path.split('/').filter(|part| !["", "."].contains(part)).collect();
        let is_valid = path.starts_with('/')
            && path.len() < 4096
            && !path.contains('\0')
            && !parts.contains(&"..");
        require(is_valid, || {
            format!("a volume's path must be absolute, with no \"..\", and not {path:?}")
        })?;
        let is_free = parts.first().is_some_and(|top| !SYSTEM_FOLDERS.contains(top));
        require(is_free, || format!("a volume cannot be at {path:?}, which the guest needs"))?;
        *path = format!("/{}", parts.join("/"));
    }
    // A volume is mounted before any that lies within it.
    mounts.sort_by(|one, other| one.path.cmp(&other.path));
    for (index, VolumeMount { name, path, .. }) in mounts.iter().enumerate() {
        let is_unique = mounts[..index].iter().all(|it| it.name != *name && it.path != *path);
        require(is_unique, || format!("volumes has the name {name:?} or the path {path:?} twice"))?;
    }
    Ok(mounts)
}

pub(crate) fn check_mount_count(count: usize) -> Result<()> {
    require(count <= VOLUME_DRIVES.into(), || {
        format!("a sandbox can have {VOLUME_DRIVES} volumes, and not {count}")
    })
}

pub(crate) fn expiry(start: Timestamp, ttl: Option<Duration>) -> Option<Timestamp> {
    start.checked_add(ttl?).ok()
}

pub(crate) fn update(
    mut settings: Settings,
    request: UpdateSandbox,
    config: &Config,
) -> Result<Settings> {
    if let Some(ttl_s) = request.ttl_s {
        settings.expires_at = expiry(now(), ttl(ttl_s)?);
    }
    if let Some(seconds) = request.idle_timeout_s {
        settings.idle_timeout_s = idle_timeout(seconds, config)?;
    }
    if let Some(seconds) = request.checkpoint_every_s {
        settings.checkpoint_every_s = checkpoint_period(seconds)?;
    }
    if let Some(metadata) = request.metadata {
        settings.metadata = entries("metadata", metadata, &config.limits)?;
    }
    Ok(settings)
}

/// Refuses the name of a secret that does not exist, which would otherwise show only as a 401 from
/// some server.
pub fn check_secrets(vault: &Vault, caller: &Caller, names: &[String]) -> Result<()> {
    let scopes = || [Scope::Tenant(caller.tenant().to_string()), Scope::Installation];
    for name in names {
        let found: Vec<_> = scopes().iter().filter_map(|scope| vault.get(scope, name)).collect();
        if found.is_empty() {
            return Err(Error::NotFound(format!("there is no secret {name:?}")));
        }
        require(found.iter().any(|it| !it.is_stored_value()), || {
            format!("the secret {name:?} has no hosts; use it in E2B's network.rules")
        })?;
    }
    Ok(())
}

pub(crate) fn checkpoint(request: CreateCheckpoint, limits: &Limits) -> Result<CheckpointSpec> {
    Ok(CheckpointSpec {
        metadata: entries("metadata", request.metadata, limits)?,
        ttl: ttl(request.ttl_s)?,
    })
}

/// Returns the count, and the children's metadata.
pub(crate) fn fork(request: Fork, parent: &Settings, limits: &Limits) -> Result<(usize, Pairs)> {
    let (count, most) = (request.count.unwrap_or(1), limits.fork_count);
    require((1..=most).contains(&count), || {
        format!("count is {count}, and must be 1 to {most}, which is limits.fork_count")
    })?;
    let metadata =
        parent.metadata.clone().into_iter().chain(request.metadata.into_iter().flatten());
    Ok((count, inherited("metadata", metadata.collect(), limits)?))
}

/// `env` overrides the variables that are inherited.
pub(crate) fn merge_env(
    base: &[(String, String)],
    env: Vec<(String, String)>,
    limits: &Limits,
) -> Result<Vec<(String, String)>> {
    let env = inherited("env", base.iter().cloned().chain(env).collect(), limits)?;
    Ok(env.into_iter().collect())
}

/// Each fork can add to what it inherits, so the total is limited to the size of one request.
fn inherited(field: &str, pairs: Pairs, limits: &Limits) -> Result<Pairs> {
    let (bytes, most) = (pairs.iter().map(|(a, b)| a.len() + b.len()), limits.body_bytes);
    require(bytes.sum::<usize>() <= most, || {
        format!("with what it inherits, {field} is over {most} bytes, which is limits.body_bytes")
    })?;
    entries(field, Some(pairs), limits)
}

fn ttl(seconds: Option<u64>) -> Result<Option<Duration>> {
    require(seconds.is_none_or(|ttl| (1..=MAX_TTL_S).contains(&ttl)), || {
        format!("ttl_s must be 1 to {MAX_TTL_S}; leave it out for no expiry")
    })?;
    Ok(seconds.map(Duration::from_secs))
}

fn idle_timeout(seconds: Option<u64>, config: &Config) -> Result<u64> {
    require(seconds.is_none_or(|seconds| seconds <= MAX_TTL_S), || {
        format!("idle_timeout_s must be at most {MAX_TTL_S}; 0 is never")
    })?;
    Ok(seconds.unwrap_or(config.idle_timeout_s.into()))
}

fn checkpoint_period(seconds: Option<u64>) -> Result<Option<u64>> {
    let seconds = seconds.filter(|seconds| *seconds > 0);
    require(seconds.is_none_or(|it| (MIN_CHECKPOINT_PERIOD_S..=MAX_TTL_S).contains(&it)), || {
        format!(
            "checkpoint_every_s must be {MIN_CHECKPOINT_PERIOD_S} to {MAX_TTL_S}, or 0 for none"
        )
    })?;
    Ok(seconds)
}

pub fn policy(network: &Network, limits: &Limits) -> Result<Policy> {
    let Network { allow, deny, passthrough } = network;
    for (field, rules) in [("allow", allow), ("deny", deny), ("passthrough", passthrough)] {
        count(field, rules.len(), limits)?;
    }
    Policy::parse(network).map_err(Error::Invalid)
}

pub(crate) fn spawn(request: RunCommand, limits: &Limits) -> Result<(Spawn, Mode)> {
    let RunCommand { argv, shell, cwd, env, user, stdin, timeout_ms, interactive, pty, .. } =
        request;
    let texts = argv.iter().flatten().map(|word| ("argv", Some(word)));
    let others = [("shell", shell.as_ref()), ("cwd", cwd.as_ref()), ("user", user.as_ref())];
    for (field, text) in texts.chain(others) {
        text.map_or(Ok(()), |text| c_string(field, text))?;
    }
    let program = match (argv, shell) {
        (Some(argv), None) if !argv.is_empty() => Program::Argv(argv),
        (None, Some(script)) => Program::Shell(script),
        (Some(_), None) => return Err(Error::Invalid("argv is empty".into())),
        _ => return Err(Error::Invalid("give exactly one of argv and shell".into())),
    };
    require(timeout_ms != Some(0), || "timeout_ms is 0; leave it out for no timeout".into())?;
    let (env, stdin) = (variables(env, limits)?, stdin.unwrap_or_default().into_bytes());
    let terminal = match pty {
        Some(Pty::Sized(wanted)) => Some(terminal_size(wanted)?),
        Some(Pty::Wanted(true)) => Some(kindling_wire::Size { columns: 80, rows: 24 }),
        Some(Pty::Wanted(false)) | None => None,
    };
    let mode = Mode { is_interactive: interactive == Some(true), terminal, ends_leftovers: false };
    Ok((Spawn { program, cwd, env, user, stdin, timeout_ms }, mode))
}

pub(crate) fn terminal_size(
    TerminalSize { cols, rows }: TerminalSize,
) -> Result<kindling_wire::Size> {
    require(cols > 0 && rows > 0, || "cols and rows must be 1 or more".into())?;
    Ok(kindling_wire::Size { columns: cols, rows })
}

/// Takes a name, with or without `SIG`, or a number.
pub(crate) fn signal(text: &str) -> Result<Signal> {
    const NAMES: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM \
        STKFLT CHLD CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";
    let name = text.to_ascii_uppercase();
    let name = name.strip_prefix("SIG").unwrap_or(&name);
    let number =
        (1..).zip(NAMES.split(' ')).find(|(_, own)| *own == name).map(|(number, _)| number);
    let signal = number.or(text.parse().ok()).and_then(Signal::from_named_raw);
    signal.ok_or_else(|| Error::Invalid(format!("signal is {text:?}, and must be one of {NAMES}")))
}

fn variables(env: Option<Pairs>, limits: &Limits) -> Result<Vec<(String, String)>> {
    let env = entries("env", env, limits)?;
    for (name, value) in &env {
        require(!name.is_empty() && !name.contains('='), || {
            format!("env has the name {name:?}; a name is not empty and holds no \"=\"")
        })?;
        c_string("env", &format!("{name}={value}"))?;
    }
    Ok(env.into_iter().collect())
}

fn entries(field: &str, pairs: Option<Pairs>, limits: &Limits) -> Result<Pairs> {
    let pairs = pairs.unwrap_or_default();
    count(field, pairs.len(), limits).map(|()| pairs)
}

fn count(field: &str, len: usize, limits: &Limits) -> Result<()> {
    let most = limits.entries;
    require(len <= most, || format!("{field} has {len} entries, and limits.entries allows {most}"))
}

pub fn c_string(field: &str, text: &str) -> Result<()> {
    require(!text.contains('\0'), || format!("{field} holds a NUL character"))?;
    require(text.len() <= MAX_STRING_BYTES, || {
        format!("{field} holds a string over Linux's {MAX_STRING_BYTES} bytes; send it as stdin")
    })
}
