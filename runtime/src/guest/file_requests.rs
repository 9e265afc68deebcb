//! A sandbox's files as E2B's API treats them: root does the work, and what it creates belongs to
//! the user.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::Stream;
use kindling_wire::METADATA_VERSION;
use kindling_wire::tool::{Change, Listing, Metadata, Reply, Tool, UserFileOp};

use super::files::check;
use crate::error::Result;
use crate::lifecycle::Access;
use crate::microvms::MicroVms;
use crate::store::StoreSpace;
use crate::vm::{Liveness, ToolRun, unexpected_reply};

/// How long a request waits when the sandbox is at its limit of running tools. An SDK sends a whole
/// batch at once.
const QUEUE_TIMEOUT: Duration = Duration::from_secs(120);

pub struct FileRequests {
    pub(super) access: Access<MicroVms>,
    pub(super) space: Arc<StoreSpace>,
    pub user: String,
}

impl FileRequests {
    /// Also returns the file's length, if that is known.
    pub async fn read(&self, path: &str) -> Result<(ToolRun, Option<u64>)> {
        let mut tool = self.start(path, UserFileOp::Read).await?;
        tool.ready().await.map(|len| (tool, len))
    }

    /// Writes in place, so a failure leaves a partial file.
    pub async fn write(
        &self,
        path: &str,
        metadata: &Metadata,
        pieces: impl Stream<Item = Result<Bytes>>,
    ) -> Result<Described> {
        self.space.check()?;
        let op = match metadata.is_empty() {
            true => UserFileOp::Write,
            false => self
                .require_new_agent("files' metadata")
                .await
                .map(|()| UserFileOp::WriteWithMetadata(metadata.clone()))?,
        };
        let mut tool = self.start(path, op).await?;
        tool.feed(pieces).await?;
        Listings(tool).only().await
    }

    pub async fn stat(&self, path: &str) -> Result<Described> {
        Listings(self.start(path, UserFileOp::Stat).await?).only().await
    }

    /// The error is `Conflict` only if the folder exists already.
    pub async fn make_folder(&self, path: &str) -> Result<Described> {
        Listings(self.start(path, UserFileOp::MakeFolder).await?).only().await
    }

    pub async fn rename(&self, from: &str, to: &str) -> Result<Described> {
        check("the destination", to)?;
        Listings(self.start(from, UserFileOp::Move { to: to.into() }).await?).only().await
    }

    pub async fn list(&self, path: &str, depth: u32) -> Result<Listings> {
        self.start(path, UserFileOp::List { depth }).await.map(Listings)
    }

    /// Removes a file, or a folder with its contents. A missing path is no error.
    pub async fn remove(&self, path: &str) -> Result<()> {
        self.start(path, UserFileOp::Remove).await?.finish().await
    }

    pub async fn watch(
        &self,
        path: &str,
        recursive: bool,
        with_entries: bool,
    ) -> Result<FolderWatcher> {
        let op = match with_entries {
            true => self
                .require_new_agent("entries in a watch's events")
                .await
                .map(|()| UserFileOp::WatchWithEntries { recursive })?,
            false => UserFileOp::Watch { recursive },
        };
        let mut tool = self.start(path, op).await?;
        let liveness = self.access.vm.instance.liveness.clone();
        tool.ready().await.map(|_| FolderWatcher {
            tool,
            liveness,
            unanswered: 0,
            metadata: Metadata::new(),
            entry: None,
        })
    }

    async fn require_new_agent(&self, feature: &str) -> Result<()> {
        self.access.vm.instance.require_agent(METADATA_VERSION, feature).await
    }

    async fn start(&self, path: &str, op: UserFileOp) -> Result<ToolRun> {
        let path = if path.is_empty() { "." } else { path };
        check("path", path)?;
        let tool = Tool::UserFileOp { user: self.user.clone(), path: path.into(), op };
        let mut run = self.access.vm.instance.tool_within(QUEUE_TIMEOUT, &tool, None).await?;
        run.held = Some(Box::new(self.access.active.clone()));
        Ok(run)
    }
}

pub struct Described {
    pub listing: Listing,
    pub metadata: Metadata,
}

/// A change, with its path relative to the watched folder.
pub struct FolderEvent {
    pub change: Change,
    pub path: String,
    pub entry: Option<Described>,
}

pub struct Listings(ToolRun);

impl Listings {
    pub async fn next(&mut self) -> Result<Option<Described>> {
        let (metadata, reply) = match self.0.reply().await? {
            Some(Reply::Metadata(metadata)) => (metadata, self.0.reply().await?),
            reply => (Metadata::new(), reply),
        };
        match reply {
            Some(Reply::Listing(listing)) => Ok(Some(Described { listing, metadata })),
            Some(_) => Err(unexpected_reply()),
            None => Ok(None),
        }
    }

    async fn only(mut self) -> Result<Described> {
        let listing = self.next().await?.ok_or_else(unexpected_reply)?;
        self.0.finish().await.map(|()| listing)
    }
}

/// The changes in a folder.
pub struct FolderWatcher {
    tool: ToolRun,
    pub liveness: Arc<Liveness>,
    unanswered: usize,
    /// What has been read of the next event.
    metadata: Metadata,
    entry: Option<Described>,
}

impl FolderWatcher {
    /// Returns `None` once the folder is gone. Nothing is lost if this is cancelled.
    pub async fn next(&mut self) -> Result<Option<FolderEvent>> {
        while let Some(reply) = self.tool.reply().await? {
            if let Some(event) = self.take(reply) {
                return Ok(Some(event));
            }
        }
        Ok(None)
    }

    /// Returns an event if the reply completes one.
    fn take(&mut self, reply: Reply) -> Option<FolderEvent> {
        match reply {
            Reply::Change(change, path) => {
                return Some(FolderEvent { change, path, entry: self.entry.take() });
            }
            Reply::Metadata(metadata) => self.metadata = metadata,
            Reply::Listing(listing) => {
                self.entry =
                    Some(Described { listing, metadata: std::mem::take(&mut self.metadata) })
            }
            _ => self.unanswered = self.unanswered.saturating_sub(1),
        }
        None
    }

    /// Returns the changes that have happened so far, up to about `max_bytes`.
    pub async fn pending(&mut self, max_bytes: usize) -> Result<Vec<FolderEvent>> {
        // The write fails if the tool has exited, and then the loop ends too.
        let _ = self.tool.control().write(b"?", false).await;
        self.unanswered += 1;
        let (mut changes, mut bytes) = (Vec::new(), 0);
        while self.unanswered > 0 && bytes < max_bytes {
            match self.tool.reply().await? {
                Some(reply) => {
                    bytes += kindling_wire::tool::encode(&reply).len() + size_of::<FolderEvent>();
                    changes.extend(self.take(reply));
                }
                None => self.unanswered = 0,
            }
        }
        Ok(changes)
    }
}
