//! One build, as clients see it: its record, its state and its log.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use jiff::Timestamp;
use kindling_metastore::LogChunk;
use kindling_model::{self as model, BuildId, BuildState, TemplateKey, TenantName};
use kindling_runtime::vm::escape_controls;
use kindling_runtime::{Caller, Log, Record};
use kindling_wire::{Exit, Stream};
use tokio_util::sync::CancellationToken;

const MAX_ERROR_LEN: usize = 2000;

pub struct Build {
    pub log: Arc<Log>,
    pub(crate) record: BuildRecord,
    /// Set when the build leaves the queue.
    pub(crate) deadline: OnceLock<Instant>,
    pub(crate) outcome: OnceLock<Outcome>,
    pub(crate) cancelled: CancellationToken,
    /// The uploads that it holds open until it ends.
    pub(crate) open_files: usize,
    /// Whether the build was cancelled because the daemon is stopping.
    is_interrupted: AtomicBool,
}

#[derive(Clone)]
pub struct BuildRecord {
    pub id: BuildId,
    pub template: TemplateKey,
    pub tenant: TenantName,
    pub created_at: Timestamp,
    pub alias: Option<String>,
}

#[derive(Clone)]
pub struct Outcome {
    /// The exit code that ends the log.
    pub code: u8,
    pub error: Option<String>,
}

impl Outcome {
    pub const SUCCESS: Self = Self { code: 0, error: None };

    pub fn failure(message: &str, code: u8) -> Self {
        let error = message.replace(char::is_control, " ").chars().take(MAX_ERROR_LEN).collect();
        Self { code, error: Some(error) }
    }
}

impl Build {
    pub(crate) fn new(record: BuildRecord, cancelled: CancellationToken) -> Self {
        let (log, deadline, outcome, is_interrupted) = Default::default();
        Self { log, record, deadline, outcome, cancelled, open_files: 0, is_interrupted }
    }

    pub fn describe(&self, caller: &Caller) -> model::Build {
        let (BuildRecord { id, template, tenant, created_at, .. }, outcome) =
            (&self.record, self.outcome.get());
        let state = match outcome {
            Some(Outcome { error: Some(_), .. }) => BuildState::Failed,
            Some(_) => BuildState::Succeeded,
            None if self.deadline.get().is_some() => BuildState::Building,
            None => BuildState::Queued,
        };
        model::Build {
            id: id.to_string(),
            template: caller.template_name(template),
            tenant: tenant.to_string(),
            error: outcome.and_then(|it| it.error.clone()),
            created_at: *created_at,
            state,
        }
    }

    /// Returns once the build has ended.
    pub async fn cancel(&self) {
        self.cancelled.cancel();
        self.wait().await;
    }

    /// Returns once the build has ended, with its error if it has failed.
    pub async fn wait(&self) -> Option<String> {
        let mut reader = self.log.reader(u64::MAX);
        while !matches!(reader.next().await, (_, Record::End(_))) {}
        self.outcome.get()?.error.clone()
    }

    pub(crate) fn interrupt(&self) {
        self.is_interrupted.store(true, SeqCst);
        self.cancelled.cancel();
    }

    pub(crate) fn is_interrupted(&self) -> bool {
        self.is_interrupted.load(SeqCst)
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.outcome.get().is_some()
    }

    /// What the log has now, as it is stored.
    pub(crate) fn chunks(&self) -> Vec<LogChunk> {
        let (reader, mut chunks) = (self.log.reader(0), Vec::new());
        while let Some((id, record)) = reader.try_next() {
            match record {
                Record::Output(stream, bytes) => {
                    chunks.push((id as i64, stream == Stream::Stderr, bytes.into()))
                }
                Record::Lost(_) => {}
                Record::End(_) => break,
            }
        }
        chunks
    }

    pub(crate) fn restore_chunk(&self, (id, is_stderr, bytes): LogChunk) {
        self.log.restore(id as u64, if is_stderr { Stream::Stderr } else { Stream::Stdout }, bytes);
    }

    pub(crate) fn log_line(&self, text: impl AsRef<str>) {
        self.log.write(Stream::Stdout, format!("{}\n", escape_controls(text.as_ref())).into());
    }

    pub(crate) fn end(&self, outcome: Outcome) {
        if let Some(error) = &outcome.error {
            self.log.write(Stream::Stderr, format!("The build failed: {error}\n").into());
        }
        self.set_outcome(outcome);
    }

    /// Like [`Self::end`], for a build whose log has its last line already.
    pub(crate) fn set_outcome(&self, outcome: Outcome) {
        let code = self.outcome.get_or_init(|| outcome).code;
        self.log.end(Ok(Exit { code, signal: None, timed_out: false, out_of_memory: false }));
    }
}
