//! A sandbox's files. Each call runs one of the agent's tools.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::Stream;
use jiff::Timestamp;
use kindling_model::{ChangeKind, FileChange, FileInfo, FileKind, List};
use kindling_wire::tool::{self, Change, Reply, Tool, Unpacking};
use rustix::fs::FileType;

use crate::error::{Result, require};
use crate::microvms::SandboxVm;
use crate::store::StoreSpace;
use crate::vm::{ToolRun, unexpected_reply};

const MAX_PATH_BYTES: usize = 4095;

/// A page ends early once its paths and links are this long.
const MAX_PAGE_BYTES: usize = 512 * 1024;

/// A sandbox's or a volume's files, as one account sees them.
pub struct Files {
    pub(crate) vm: Arc<SandboxVm>,
    /// Whatever keeps the VM running.
    pub(crate) held: Arc<dyn Send + Sync>,
    /// For a volume, where it is mounted. Paths then begin there.
    pub(crate) root: Option<&'static str>,
    pub(crate) user: Option<String>,
    pub(crate) space: Arc<StoreSpace>,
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
        tool.entry().await.map(|entry| self.describe(entry))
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
        let mut tool = self.start(Tool::List { path, after, limit: limit as u32 + 2 }).await?;
        let (mut data, mut bytes) = (Vec::<FileInfo>::new(), 0);
        while let Some(reply) = tool.reply().await? {
            let Reply::Entry(entry) = reply else { return Err(unexpected_reply()) };
            if data.len() == limit || bytes > MAX_PAGE_BYTES {
                return Ok(List { next_cursor: data.last().map(|last| last.name.clone()), data });
            }
            bytes += entry.path.len() + entry.target.as_ref().map_or(0, String::len);
            let found = self.describe(entry);
            data.extend(Some(found).filter(|it| self.root.is_none() || it.path != "/lost+found"));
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
        let path = self.resolve(path)?;
        require(self.root != Some(path.trim_end_matches('/')), || {
            "a volume's root cannot be removed".into()
        })?;
        self.start(Tool::Remove { path, recursive }).await?.finish().await
    }

    /// What is `None` stays as it is. Only a volume's guest is sure to be new enough for this.
    pub async fn set_attributes(
        &self,
        path: &str,
        [uid, gid, mode]: [Option<u32>; 3],
    ) -> Result<FileInfo> {
        self.query(Tool::SetAttributes { path: self.resolve(path)?, uid, gid, mode }).await
    }

    /// Every change after this returns is reported.
    pub async fn watch(&self, path: &str, recursive: bool) -> Result<Watch> {
        let mut tool = self.start(Tool::Watch { path: self.resolve(path)?, recursive }).await?;
        tool.ready().await.map(|_| Watch(tool))
    }

    async fn query(&self, tool: Tool) -> Result<FileInfo> {
        self.start(tool).await?.entry().await.map(|entry| self.describe(entry))
    }

    fn describe(&self, mut entry: tool::Entry) -> FileInfo {
        if let Some(inside) = self.root.and_then(|root| entry.path.strip_prefix(root)) {
            entry.path = format!("/{}", inside.trim_start_matches('/'));
        }
        describe(entry)
    }

    async fn start(&self, tool: Tool) -> Result<ToolRun> {
        let mut run = self.vm.instance.tool(&tool, self.user.clone()).await?;
        run.held = Some(Box::new(self.held.clone()));
        Ok(run)
    }

    fn resolve(&self, path: &str) -> Result<String> {
        check("path", path)?;
        Ok(self.root.map_or_else(|| self.vm.resolve_path(path), |root| confine(root, path)))
    }
}

/// No `..` leads above `root`.
fn confine(root: &str, path: &str) -> String {
    let mut parts = Vec::new();
    for part in path.split('/') {
        match part {
            "" | "." => {}
            ".." => _ = parts.pop(),
            name => parts.push(name),
        }
    }
    parts.extend(path.ends_with('/').then_some(""));
    format!("{root}/{}", parts.join("/"))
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_path_leaves_a_volume(path in "(a|\\.|/|~){1,12}") {
            let confined = confine("/volume", &path);
            prop_assert!(confined.starts_with("/volume/") && confined.split('/').all(|it| it != ".."));
        }
    }
}
