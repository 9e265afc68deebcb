//! envd's process service, which identifies processes by pid.

use std::sync::Arc;

use axum::Json;
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::{StreamExt, stream};
use kindling_model::{Pairs, Pty, RunCommand, SendSignal, TerminalSize};
use kindling_runtime::{ActivityGuard, Error, Process, Reader, Record};
use kindling_wire::{Exit, Stream};
use serde::Deserialize;
use serde_json::{Value, json};

use super::Guest;
use super::connect::{self, CallTimeout, SingleMessage};
use crate::e2b::errors::refuse_if_given;
use crate::error::{ApiError, Result};
use crate::extract::{Body, Nothing};
use crate::streams;

/// How the SDKs run a command.
const SHELL: &str = "/bin/bash -l -c ";

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Start {
    process: Program,
    pty: Option<Terminal>,
    stdin: Option<bool>,
    tag: Value,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Program {
    cmd: String,
    args: Vec<String>,
    envs: Option<Pairs>,
    cwd: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Terminal {
    size: TerminalSize,
}

/// A call about one process. Each kind of call uses only some of the other fields.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Call {
    process: Option<Selector>,
    pty: Option<Terminal>,
    input: Option<Input>,
    signal: Option<Value>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Selector {
    pid: u32,
    tag: Value,
}

/// Input for a process, in base64.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Input {
    Stdin(String),
    Pty(String),
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum InputEvent {
    Start(Call),
    Data(Call),
    Keepalive(Nothing),
}

pub async fn start(
    guest: Guest,
    call_timeout: CallTimeout,
    SingleMessage(start, _): SingleMessage<Start>,
) -> Result<Response> {
    refuse_if_given([("a process's tag", &start.tag)])?;
    let (Program { cmd, args, envs, cwd }, file_requests) =
        (start.process, guest.file_requests().await?);
    let cwd = match cwd.filter(|cwd| !cwd.is_empty()) {
        Some(cwd) if !cwd.starts_with('/') => match file_requests.stat(&cwd).await {
            Err(Error::NotFound(words)) => return Err(ApiError::invalid(format!("cwd {words}"))),
            found => Some(found?.listing.entry.path),
        },
        cwd => cwd,
    };
    let request = RunCommand {
        cwd,
        env: Some(guest.variables.clone().into_iter().chain(envs.unwrap_or_default()).collect()),
        user: Some(file_requests.user.clone()),
        timeout_ms: call_timeout.0.map(|time| time.as_millis() as u64),
        interactive: Some(start.stdin != Some(false)),
        pty: start.pty.map(|terminal| Pty::Sized(terminal.size)),
        ..RunCommand::argv([cmd].into_iter().chain(args))
    };
    let (process, reader) =
        guest.app.runtime.guests.spawn(&guest.caller, guest.id, request).await?;
    Ok(follow(&process, reader, call_timeout, None))
}

/// Attaches to a process. Earlier output is replayed only if the process has outlived a daemon or a
/// pause, and has ended since.
pub async fn connect(
    guest: Guest,
    call_timeout: CallTimeout,
    SingleMessage(call, _): SingleMessage<Call>,
) -> Result<Response> {
    let (process, active) =
        guest.app.runtime.guests.attachable_command(&guest.caller, guest.id, call.pid()?).await?;
    process.fetch_output().await;
    let has_ended = !process.describe().running;
    let mut reader = process.log.reader(if has_ended { 0 } else { u64::MAX });
    // The start of a long output is no longer kept.
    if let Some((id, Record::Lost(_))) = process.log.reader(0).try_next().filter(|_| has_ended) {
        reader = process.log.reader(id);
    }
    Ok(follow(&process, reader, call_timeout, Some(active)))
}

fn follow(
    process: &Process,
    reader: Reader,
    call_timeout: CallTimeout,
    held: Option<ActivityGuard>,
) -> Response {
    let stdout = if process.control.is_terminal { "pty" } else { "stdout" };
    let rest = stream::unfold(Some((reader, held)), move |state| async move {
        let (mut reader, held) = state?;
        Some(match reader.next().await.1 {
            Record::Output(stream, bytes) => {
                let name = if stream == Stream::Stdout { stdout } else { "stderr" };
                (Ok(json!({"data": {name: BASE64_STANDARD.encode(bytes)}})), Some((reader, held)))
            }
            Record::Lost(_) => (Err(connect::lost("output")), None),
            Record::End(exit) => (exit.map_err(Into::into).and_then(end), None),
        })
    });
    let events = stream::iter([Ok(json!({"start": {"pid": process.start.pid}}))]).chain(rest);
    let wrap = |event| json!({"event": event});
    connect::reply(
        call_timeout,
        wrap(json!({"keepalive": {}})),
        events.map(move |event| event.map(wrap)),
    )
}

fn end(exit: Exit) -> Result<Value> {
    let (code, status) = match exit {
        Exit { timed_out: true, .. } => return Err(connect::deadline_exceeded()),
        Exit { signal: Some(9), .. } => (-1, "signal: killed".into()),
        Exit { signal: Some(15), .. } => (-1, "signal: terminated".into()),
        Exit { signal: Some(number), .. } => (-1, format!("signal: {number}")),
        Exit { code, .. } => (code.into(), format!("exit status {code}")),
    };
    let mut end = json!({"exitCode": code, "exited": code >= 0, "status": status});
    if code != 0 {
        let cause = if exit.out_of_memory { ", out of memory" } else { "" };
        end["error"] = format!("{status}{cause}").into();
    }
    Ok(json!({"end": end}))
}

/// Only a command's arguments are stored, so the reply has no `envs` or `cwd`.
pub async fn list(guest: Guest, _: Body<Nothing>) -> Result<Json<Value>> {
    let all = guest.app.runtime.guests.commands(&guest.caller, guest.id).await?;
    let running = all.iter().filter(|it| it.running).map(|it| {
        let words: Vec<_> = match it.command.strip_prefix(SHELL) {
            Some(script) => SHELL.split_whitespace().chain([script]).collect(),
            None => it.command.split(' ').collect(),
        };
        json!({"pid": it.pid, "config": {"cmd": words[0], "args": words[1..]}})
    });
    Ok(Json(json!({"processes": running.collect::<Vec<_>>()})))
}

pub async fn update(guest: Guest, Body(call, _): Body<Call>) -> Result<Json<Value>> {
    let (process, _active) = guest.process(&call).await?;
    if let Some(terminal) = call.pty {
        process.resize(terminal.size).await?;
    }
    Ok(Json(json!({})))
}

pub async fn send_input(guest: Guest, Body(call, _): Body<Call>) -> Result<Json<Value>> {
    let (process, _active) = guest.process(&call).await?;
    write(&process, call).await.map(|()| Json(json!({})))
}

pub async fn stream_input(guest: Guest, body: axum::body::Body) -> Result<Response> {
    let most = guest.app.body_budget.max_body_bytes;
    let _reservation = guest.app.body_budget.reserve(&guest.tenant, most).await?;
    let (mut events, mut target) = (connect::messages(streams::pieces(body), most).boxed(), None);
    while let Some(event) = events.next().await {
        match (event?, &target) {
            (InputEvent::Start(call), _) => target = Some(guest.process(&call).await?),
            (InputEvent::Data(call), Some((process, _))) => write(process, call).await?,
            (InputEvent::Data(_), None) => return Err(ApiError::invalid("data came before start")),
            (InputEvent::Keepalive(Nothing {}), _) => {}
        }
    }
    Ok(connect::reply(CallTimeout(None), json!({}), stream::iter([Ok(json!({}))])))
}

async fn write(process: &Process, call: Call) -> Result<()> {
    let Some(Input::Stdin(text) | Input::Pty(text)) = call.input else {
        return Err(ApiError::invalid("input is missing"));
    };
    let bytes =
        BASE64_STANDARD.decode(text).map_err(|it| ApiError::invalid(format!("input: {it}")))?;
    Ok(process.control.write(&bytes, false).await?)
}

pub async fn close_stdin(guest: Guest, Body(call, _): Body<Call>) -> Result<Json<Value>> {
    let (process, _active) = guest.process(&call).await?;
    process.control.write(&[], true).await?;
    Ok(Json(json!({})))
}

pub async fn send_signal(guest: Guest, Body(call, _): Body<Call>) -> Result<Json<Value>> {
    let (process, _active) = guest.process(&call).await?;
    let signal = call.signal.unwrap_or_default();
    let signal = signal.as_str().map_or(signal.to_string(), |it| it.replace("SIGNAL_", ""));
    match process.signal(&SendSignal { signal }).await {
        Err(Error::Conflict(ended)) => Err(Error::NotFound(ended).into()),
        outcome => Ok(outcome.map(|()| Json(json!({})))?),
    }
}

impl Guest {
    async fn process(&self, call: &Call) -> Result<(Arc<Process>, ActivityGuard)> {
        Ok(self.app.runtime.guests.running_command(&self.caller, self.id, call.pid()?).await?)
    }
}

impl Call {
    fn pid(&self) -> Result<u32> {
        let Selector { pid, tag } =
            self.process.as_ref().ok_or_else(|| ApiError::invalid("process is missing"))?;
        refuse_if_given([("a process's tag", tag)]).map(|()| *pid)
    }
}
