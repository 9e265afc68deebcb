//! A sandbox's files as E2B's API treats them: root does the work, and what it creates belongs to
//! the user.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::Stream;
use kindling_wire::tool::{Change, Listing, Reply, Tool, UserFileOp};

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
        pieces: impl Stream<Item = Result<Bytes>>,
    ) -> Result<Listing> {
        self.space.check()?;
        let mut tool = self.start(path, UserFileOp::Write).await?;
        tool.feed(pieces).await?;
        Listings(tool).only().await
    }

    pub async fn stat(&self, path: &str) -> Result<Listing> {
        Listings(self.start(path, UserFileOp::Stat).await?).only().await
    }

    /// The error is `Conflict` only if the folder exists already.
    pub async fn make_folder(&self, path: &str) -> Result<Listing> {
        Listings(self.start(path, UserFileOp::MakeFolder).await?).only().await
    }

    pub async fn rename(&self, from: &str, to: &str) -> Result<Listing> {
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

    pub async fn watch(&self, path: &str, recursive: bool) -> Result<FolderWatcher> {
        let mut tool = self.start(path, UserFileOp::Watch { recursive }).await?;
        let liveness = self.access.vm.instance.liveness.clone();
        tool.ready().await.map(|_| FolderWatcher { tool, liveness, unanswered: 0 })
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

pub struct Listings(ToolRun);

impl Listings {
    pub async fn next(&mut self) -> Result<Option<Listing>> {
        match self.0.reply().await? {
            Some(Reply::Listing(listing)) => Ok(Some(listing)),
            Some(_) => Err(unexpected_reply()),
            None => Ok(None),
        }
    }

    async fn only(mut self) -> Result<Listing> {
        let listing = self.next().await?.ok_or_else(unexpected_reply)?;
        self.0.finish().await.map(|()| listing)
    }
}

/// The changes in a folder, with paths relative to that folder.
pub struct FolderWatcher {
    tool: ToolRun,
    pub liveness: Arc<Liveness>,
    unanswered: usize,
}

impl FolderWatcher {
    /// Returns `None` once the folder is gone. Nothing is lost if this is cancelled.
    pub async fn next(&mut self) -> Result<Option<(Change, String)>> {
        match self.tool.reply().await? {
            Some(Reply::Change(change, path)) => Ok(Some((change, path))),
            Some(_) => Err(unexpected_reply()),
            None => Ok(None),
        }
    }

    /// Returns the changes that have happened so far, up to about `max_bytes`.
    pub async fn pending(&mut self, max_bytes: usize) -> Result<Vec<(Change, String)>> {
        // The write fails if the tool has exited, and then the loop ends too.
        let _ = self.tool.control().write(b"?", false).await;
        self.unanswered += 1;
        let (mut changes, mut bytes) = (Vec::new(), 0);
        while self.unanswered > 0 && bytes < max_bytes {
            match self.tool.reply().await? {
                Some(Reply::Change(change, path)) => {
                    bytes += path.len() + size_of::<(Change, String)>();
                    changes.push((change, path));
                }
                Some(_) => self.unanswered -= 1,
                None => self.unanswered = 0,
            }
        }
        Ok(changes)
    }
}
