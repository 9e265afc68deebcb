//! Checks what a client asks for, once, before anything is spent on it.

use std::time::Duration;

use kindling_client::model::{
    CreateSandbox, DEFAULT_TEMPLATE, Network, Pairs, Pty, RunCommand, TerminalSize,
};
use kindling_gateway::Policy;
use kindling_wire::{Mode, Program, Size, Spawn};
use rustix::process::Signal;

use crate::{Error, Limits, Result};

const MAX_TTL_S: u64 = 10 * 366 * 24 * 3600;

/// Linux starts no program with a longer argument or variable.
const MAX_STRING_BYTES: usize = 128 * 1024 - 1;

/// A create that makes sense.
pub struct Order {
    pub template: String,
    pub env: Vec<(String, String)>,
    pub metadata: Pairs,
    pub ttl: Option<Duration>,
    pub policy: Policy,
    pub network: Network,
    pub secrets: Vec<String>,
}

pub fn order(request: CreateSandbox, limits: &Limits) -> Result<Order> {
    require(request.ttl_s.is_none_or(|ttl| (1..=MAX_TTL_S).contains(&ttl)), || {
        format!("ttl_s must be 1 to {MAX_TTL_S}; leave it out for no expiry")
    })?;
    let (network, mut secrets) =
        (request.network.unwrap_or_default(), request.secrets.unwrap_or_default());
    count("secrets", secrets.len(), limits)?;
    secrets.sort();
    secrets.dedup();
    Ok(Order {
        template: request.template.unwrap_or_else(|| DEFAULT_TEMPLATE.into()),
        env: variables(request.env, limits)?,
        metadata: entries("metadata", request.metadata, limits)?,
        ttl: request.ttl_s.map(Duration::from_secs),
        policy: policy(&network, limits)?,
        network,
        secrets,
    })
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
