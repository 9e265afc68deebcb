//! A sandbox's files. Each call runs one of the agent's tools.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::Stream;
use jiff::Timestamp;
use kindling_model::{ChangeKind, FileChange, FileInfo, FileKind, List};
use kindling_wire::tool::{self, Change, Reply, Tool, Unpacking};
use rustix::fs::FileType;

use crate::error::{Result, require};
use crate::lifecycle::Access;
use crate::microvms::MicroVms;
use crate::store::StoreSpace;
use crate::vm::{ToolRun, unexpected_reply};

const MAX_PATH_BYTES: usize = 4095;

/// A page ends early once its paths and links are this long.
const MAX_PAGE_BYTES: usize = 512 * 1024;

/// A sandbox's files, as one of its accounts sees them.
pub struct Files {
    pub(super) access: Access<MicroVms>,
    pub(super) user: Option<String>,
    pub(super) space: Arc<StoreSpace>,
}

impl Files {
    /// Also returns the file's length, if that is known.
    pub async fn read(&self, path: &str) -> Result<(ToolRun, Option<u64>)> {
        let mut tool = self.start(Tool::Read { path: self.resolve(path)? }).await?;
        tool.ready().await.map(|len| (tool, len))
    }

    /// If it fails or is cancelled, the old file stays.
    pub async fn write(
        &self,
        path: &str,
        mode: Option<u32>,
        pieces: impl Stream<Item = Result<Bytes>>,
    ) -> Result<FileInfo> {
        self.space.check()?;
        let mut tool = self.start(Tool::Write { path: self.resolve(path)?, mode }).await?;
        tool.feed(pieces).await?;
        tool.entry().await.map(describe)
    }

    pub async fn pack(&self, path: &str) -> Result<ToolRun> {
        let mut tool = self.start(Tool::Pack { path: self.resolve(path)? }).await?;
        tool.ready().await.map(|_| tool)
    }

    pub async fn unpack(
        &self,
        path: &str,
        pieces: impl Stream<Item = Result<Bytes>>,
    ) -> Result<()> {
        self.space.check()?;
        let mut tool =
            self.start(Tool::Unpack { path: self.resolve(path)?, how: Unpacking::Plain }).await?;
        tool.feed(pieces).await?;
        tool.finish().await
    }

    pub async fn stat(&self, path: &str, follow: bool) -> Result<FileInfo> {
        self.query(Tool::Stat { path: self.resolve(path)?, follow }).await
    }

    /// Sorted by name.
    pub async fn list(
        &self,
        path: &str,
        cursor: Option<String>,
        limit: usize,
    ) -> Result<List<FileInfo>> {
        cursor.as_deref().map_or(Ok(()), |cursor| check("cursor", cursor))?;
        let (path, after) = (self.resolve(path)?, cursor.unwrap_or_default());
        let mut tool = self.start(Tool::List { path, after, limit: limit as u32 + 1 }).await?;
        let (mut data, mut bytes) = (Vec::<FileInfo>::new(), 0);
        while let Some(reply) = tool.reply().await? {
            let Reply::Entry(entry) = reply else { return Err(unexpected_reply()) };
            if data.len() == limit || bytes > MAX_PAGE_BYTES {
                return Ok(List { next_cursor: data.last().map(|last| last.name.clone()), data });
            }
            bytes += entry.path.len() + entry.target.as_ref().map_or(0, String::len);
            data.push(describe(entry));
        }
        Ok(data.into())
    }

    pub async fn make_folder(&self, path: &str) -> Result<FileInfo> {
        self.query(Tool::MakeFolder { path: self.resolve(path)?, owner: None }).await
    }

    pub async fn rename(&self, from: &str, to: &str) -> Result<FileInfo> {
        self.query(Tool::Move { from: self.resolve(from)?, to: self.resolve(to)? }).await
    }

    pub async fn remove(&self, path: &str, recursive: bool) -> Result<()> {
        self.start(Tool::Remove { path: self.resolve(path)?, recursive }).await?.finish().await
    }

    /// Every change after this returns is reported.
    pub async fn watch(&self, path: &str, recursive: bool) -> Result<Watch> {
        let mut tool = self.start(Tool::Watch { path: self.resolve(path)?, recursive }).await?;
        tool.ready().await.map(|_| Watch(tool))
    }

    async fn query(&self, tool: Tool) -> Result<FileInfo> {
        self.start(tool).await?.entry().await.map(describe)
    }

    async fn start(&self, tool: Tool) -> Result<ToolRun> {
        let mut run = self.access.vm.instance.tool(&tool, self.user.clone()).await?;
        run.active = Some(self.access.active.clone());
        Ok(run)
    }

    fn resolve(&self, path: &str) -> Result<String> {
        check("path", path)?;
        Ok(self.access.vm.resolve_path(path))
    }
}

pub struct Watch(ToolRun);

impl Watch {
    /// Returns `None` once the folder is gone. Nothing is lost if this is cancelled.
    pub async fn next(&mut self) -> Result<Option<FileChange>> {
        let Some(reply) = self.0.reply().await? else { return Ok(None) };
        let Reply::Change(change, path) = reply else { return Err(unexpected_reply()) };
        let kind = match change {
            Change::Created => ChangeKind::Created,
            Change::Modified => ChangeKind::Modified,
            Change::Attributes => ChangeKind::Attributes,
            Change::Removed | Change::Renamed => ChangeKind::Removed,
            Change::Lost => ChangeKind::Lost,
        };
        Ok(Some(FileChange { kind, path }))
    }
}

pub fn check(field: &str, text: &str) -> Result<()> {
    require(!text.is_empty(), || format!("{field} is missing, or empty"))?;
    require(!text.contains('\0'), || format!("{field} holds a NUL character"))?;
    require(text.len() <= MAX_PATH_BYTES, || format!("{field} is over {MAX_PATH_BYTES} bytes"))
}

fn describe(entry: tool::Entry) -> FileInfo {
    let tool::Entry { path, mode, len, uid, gid, modified: (seconds, nanos), target } = entry;
    let kind = match FileType::from_raw_mode(mode) {
        FileType::RegularFile => FileKind::File,
        FileType::Directory => FileKind::Directory,
        FileType::Symlink => FileKind::Symlink,
        _ => FileKind::Other,
    };
    FileInfo {
        name: path.rsplit('/').next().unwrap_or_default().into(),
        mode: format!("{:04o}", mode & 0o7777),
        modified_at: Timestamp::new(seconds, nanos as i32).unwrap_or_default(),
        size_bytes: len,
        path,
        kind,
        uid,
        gid,
        target,
    }
}
