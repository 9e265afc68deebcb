//! Checks what a client asks for, once, before anything is spent on it.

use std::time::Duration;

use kindling_gateway::Policy;
use kindling_model::{
    CreateCheckpoint, DEFAULT_TEMPLATE, Fork, Network, Pairs, Pty, RunCommand, Sandbox,
    SandboxSpec, Source, State, TerminalSize, UpdateSandbox,
};
use kindling_wire::{Mode, Program, Size, Spawn};
use rustix::process::Signal;

use crate::journal::{self, Details, Record};
use crate::sizes::SizeRequest;
use crate::{Caller, Config, Error, Limits, Result, Tenure};

const MAX_TTL_S: u64 = 10 * 366 * 24 * 3600;

const MIN_CHECKPOINT_PERIOD_S: u64 = 60;

/// Linux starts no program with a longer argument or variable.
const MAX_STRING_BYTES: usize = 128 * 1024 - 1;

/// A create that makes sense.
pub struct Order {
    pub template: String,
    pub checkpoint: Option<String>,
    pub disk_only: bool,
    pub size: SizeRequest,
    pub env: Vec<(String, String)>,
    pub policy: Policy,
    pub secrets: Vec<String>,
    metadata: Pairs,
    ttl: Option<Duration>,
    idle_timeout_s: u64,
    checkpoint_every_s: Option<u64>,
    network: Network,
    tenure: Tenure,
}

/// A request for a checkpoint that makes sense.
#[derive(Default)]
pub struct Wish {
    pub metadata: Pairs,
    pub ttl: Option<Duration>,
}

pub fn order(request: SandboxSpec, tenure: Tenure, config: &Config) -> Result<Order> {
    let (limits, disk_only) = (&config.limits, request.disk_only == Some(true));
    require(request.template.is_none() || request.checkpoint.is_none(), || {
        "give only one of template and checkpoint".into()
    })?;
    require(!disk_only || request.checkpoint.is_some(), || "disk_only needs a checkpoint".into())?;
    let (network, mut secrets) =
        (request.network.unwrap_or_default(), request.secrets.unwrap_or_default());
    count("secrets", secrets.len(), limits)?;
    secrets.sort();
    secrets.dedup();
    let SandboxSpec { vcpus, memory_mib, disk_mib, .. } = request;
    Ok(Order {
        size: SizeRequest { vcpus, memory_mib, disk_mib }.check(limits)?,
        template: request.template.unwrap_or_else(|| DEFAULT_TEMPLATE.into()),
        checkpoint: request.checkpoint,
        env: variables(request.env, limits)?,
        metadata: entries("metadata", request.metadata, limits)?,
        ttl: ttl(request.ttl_s)?,
        idle_timeout_s: idle_timeout(request.idle_timeout_s, config)?,
        checkpoint_every_s: checkpoint_period(request.checkpoint_every_s)?,
        policy: policy(&network, limits)?,
        disk_only,
        network,
        secrets,
        tenure,
    })
}

impl Order {
    pub fn record(
        self,
        id: String,
        source: Source,
        caller: &Caller,
        size: journal::Size,
    ) -> Record {
        let created_at = crate::now();
        let sandbox = Sandbox {
            id,
            state: State::Running,
            template: self.template,
            source,
            metadata: self.metadata,
            created_at,
            expires_at: self.ttl.and_then(|ttl| created_at.checked_add(ttl).ok()),
            parent_id: None,
            failure: None,
            tenant: caller.tenant().into(),
            network: self.network,
            secrets: self.secrets,
            idle_timeout_s: self.idle_timeout_s,
            checkpoint_every_s: self.checkpoint_every_s,
            checkpoint: self.checkpoint,
        };
        let (env, is_disposable) = (self.env, self.tenure == Tenure::Disposable);
        let lease = if let Tenure::Leased(lease) = self.tenure { Some(lease) } else { None };
        let details = Details { env, size, is_disposable, lease, ..Details::default() };
        Record { sandbox, details }
    }
}

pub fn update(mut sandbox: Sandbox, request: UpdateSandbox, config: &Config) -> Result<Sandbox> {
    if let Some(ttl_s) = request.ttl_s {
        sandbox.expires_at = ttl(ttl_s)?.and_then(|ttl| crate::now().checked_add(ttl).ok());
    }
    if let Some(seconds) = request.idle_timeout_s {
        sandbox.idle_timeout_s = idle_timeout(seconds, config)?;
    }
    if let Some(seconds) = request.checkpoint_every_s {
        sandbox.checkpoint_every_s = checkpoint_period(seconds)?;
    }
    if let Some(metadata) = request.metadata {
        sandbox.metadata = entries("metadata", metadata, &config.limits)?;
    }
    Ok(sandbox)
}

pub fn checkpoint(request: CreateCheckpoint, limits: &Limits) -> Result<Wish> {
    Ok(Wish { metadata: entries("metadata", request.metadata, limits)?, ttl: ttl(request.ttl_s)? })
}

/// Returns the count, and the children's labels.
pub fn fork(request: Fork, parent: &Sandbox, limits: &Limits) -> Result<(usize, Pairs)> {
    let (count, most) = (request.count.unwrap_or(1), limits.fork_count);
    require((1..=most).contains(&count), || {
        format!("count is {count}, and must be 1 to {most}, which is limits.fork_count")
    })?;
    let metadata =
        parent.metadata.clone().into_iter().chain(request.metadata.into_iter().flatten());
    Ok((count, inherited("metadata", metadata.collect(), limits)?))
}

pub fn lay_over(
    beneath: &[(String, String)],
    env: Vec<(String, String)>,
    limits: &Limits,
) -> Result<Vec<(String, String)>> {
    let env = inherited("env", beneath.iter().cloned().chain(env).collect(), limits)?;
    Ok(env.into_iter().collect())
}

/// What is added to with each generation stays within what one request could carry.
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

pub fn spawn(request: RunCommand, limits: &Limits) -> Result<(Spawn, Mode)> {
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
        Some(Pty::Sized(wanted)) => Some(size(wanted)?),
        Some(Pty::Wanted(true)) => Some(Size { columns: 80, rows: 24 }),
        Some(Pty::Wanted(false)) | None => None,
    };
    let mode = Mode { is_interactive: interactive == Some(true), terminal, ends_leftovers: false };
    Ok((Spawn { program, cwd, env, user, stdin, timeout_ms }, mode))
}

pub fn size(TerminalSize { cols, rows }: TerminalSize) -> Result<Size> {
    require(cols > 0 && rows > 0, || "cols and rows must be 1 or more".into())?;
    Ok(Size { columns: cols, rows })
}

/// Takes a name, with or without `SIG`, or a number.
pub fn signal(text: &str) -> Result<Signal> {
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

pub fn require(holds: bool, message: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::Invalid(message())) }
}
