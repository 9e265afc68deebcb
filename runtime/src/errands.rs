//! A sandbox's files as root reaches them on a user's behalf, which is E2B's way.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::Stream;
use kindling_wire::tool::{Change, Errand, Listing, Reply, Tool};

use crate::files::check;
use crate::sandbox::Visit;
use crate::vm::{Life, ToolRun, nonsense};
use crate::{Caller, Result, Runtime};

/// How long an errand waits for room. An SDK sends all the files of a batch at once.
const PATIENCE: Duration = Duration::from_secs(120);

pub struct Errands {
    visit: Visit,
    pub user: String,
}

impl Runtime {
    /// They are for `user`, or the template's, or else `fallback`. This wakes the sandbox.
    pub async fn errands(
        self: &Arc<Self>,
        caller: &Caller,
        id: &str,
        user: Option<String>,
        fallback: &str,
    ) -> Result<Errands> {
        let entry = self.entry(caller, id)?;
        user.as_deref().map_or(Ok(()), |user| check("user", user))?;
        let visit = self.visit(&entry).await?;
        let user = user.or(visit.live.blueprint.recipe.defaults.user.clone());
        Ok(Errands { visit, user: user.unwrap_or_else(|| fallback.into()) })
    }
}

impl Errands {
    /// Also returns the file's length, if that is known.
    pub async fn read(&self, path: &str) -> Result<(ToolRun, Option<u64>)> {
        let mut tool = self.start(path, Errand::Read).await?;
        tool.ready().await.map(|len| (tool, len))
    }

    /// In place, so one that fails leaves a part.
    pub async fn write(
        &self,
        path: &str,
        pieces: impl Stream<Item = Result<Bytes>>,
    ) -> Result<Listing> {
        let mut tool = self.start(path, Errand::Write).await?;
        tool.feed(pieces).await?;
        Listings(tool).only().await
    }

    pub async fn stat(&self, path: &str) -> Result<Listing> {
        Listings(self.start(path, Errand::Stat).await?).only().await
    }

    /// Only a folder that is there already is a conflict.
    pub async fn make_folder(&self, path: &str) -> Result<Listing> {
        Listings(self.start(path, Errand::MakeFolder).await?).only().await
    }

    pub async fn rename(&self, from: &str, to: &str) -> Result<Listing> {
        check("the destination", to)?;
        Listings(self.start(from, Errand::Move { to: to.into() }).await?).only().await
    }

    pub async fn list(&self, path: &str, depth: u32) -> Result<Listings> {
        self.start(path, Errand::List { depth }).await.map(Listings)
    }

    /// With all that it holds. It need not be there.
    pub async fn remove(&self, path: &str) -> Result<()> {
        self.start(path, Errand::Remove).await?.finish().await
    }

    pub async fn watch(&self, path: &str, recursive: bool) -> Result<Lookout> {
        let mut tool = self.start(path, Errand::Watch { recursive }).await?;
        let life = self.visit.live.instance.life.clone();
        tool.ready().await.map(|_| Lookout { tool, life, unanswered: 0 })
    }

    async fn start(&self, path: &str, errand: Errand) -> Result<ToolRun> {
        let path = if path.is_empty() { "." } else { path };
        check("path", path)?;
        let tool = Tool::Errand { user: self.user.clone(), path: path.into(), errand };
        let mut run = self.visit.live.instance.tool_within(PATIENCE, &tool, None).await?;
        run.presence = Some(self.visit.presence.clone());
        Ok(run)
    }
}

pub struct Listings(ToolRun);

impl Listings {
    pub async fn next(&mut self) -> Result<Option<Listing>> {
        match self.0.reply().await? {
            Some(Reply::Listing(listing)) => Ok(Some(listing)),
            Some(_) => Err(nonsense()),
            None => Ok(None),
        }
    }

    async fn only(mut self) -> Result<Listing> {
        let listing = self.next().await?.ok_or_else(nonsense)?;
        self.0.finish().await.map(|()| listing)
    }
}

/// The changes in a folder, with paths that begin at that folder.
pub struct Lookout {
    tool: ToolRun,
    pub life: Arc<Life>,
    unanswered: usize,
}

impl Lookout {
    /// Returns `None` once the folder is gone. Nothing is lost if this is cancelled.
    pub async fn next(&mut self) -> Result<Option<(Change, String)>> {
        match self.tool.reply().await? {
            Some(Reply::Change(change, path)) => Ok(Some((change, path))),
            Some(_) => Err(nonsense()),
            None => Ok(None),
        }
    }

    /// All that has happened by now, or about `most_bytes` of it.
    pub async fn so_far(&mut self, most_bytes: usize) -> Result<Vec<(Change, String)>> {
        // A tool that has ended takes no input, and its end stops the loop.
        let _ = self.tool.control().write(b"?", false).await;
        self.unanswered += 1;
        let (mut changes, mut bytes) = (Vec::new(), 0);
        while self.unanswered > 0 && bytes < most_bytes {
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
