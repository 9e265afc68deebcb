//! The tool that reports changes in a directory.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Read;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use kindling_archive::TEMP_PREFIX;
use kindling_wire::path;
use kindling_wire::tool::{Change, Reply};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, Reader, WatchFlags};
use rustix::io::{Errno, retry_on_intr};

use super::listing::describe;
use super::{READY, reply};
use crate::account::Names;

const EVENTS: WatchFlags = WatchFlags::CREATE
    .union(WatchFlags::MODIFY)
    .union(WatchFlags::ATTRIB)
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MOVE)
    .union(WatchFlags::MOVE_SELF)
    .union(WatchFlags::ONLYDIR)
    .union(WatchFlags::EXCL_UNLINK);

struct Watcher<'a> {
    inotify: &'a OwnedFd,
    recursive: bool,
    folders: HashMap<i32, PathBuf>,
}

/// Reports changes until the directory is removed. `sync_requests` is given for
/// `UserFileOp::Watch`, which reports relative paths. With `names`, each change comes with its entry.
pub fn run(
    path: &Path,
    recursive: bool,
    sync_requests: Option<File>,
    names: Option<Names>,
    out: &mut File,
) -> Result<()> {
    let (inotify, top) = (inotify::init(CreateFlags::CLOEXEC)?, std::path::absolute(path)?);
    let top_watch = inotify::add_watch(&inotify, &top, EVENTS)?;
    let mut watcher = Watcher { inotify: &inotify, recursive, folders: HashMap::new() };
    watcher.add(&top)?;
    reply(out, &READY)?;
    let (out, is_for_user) = (&*out, sync_requests.is_some());
    let report = |change, path: &Path| {
        let is_draft = path.iter().any(|name| name.as_bytes().starts_with(TEMP_PREFIX.as_bytes()));
        let exists =
            matches!(change, Change::Created | Change::Modified | Change::Attributes) && !is_draft;
        if let Some(Ok(entry)) =
            names.as_ref().filter(|_| exists).map(|names| describe(path, names))
        {
            entry.send(&mut &*out)?;
        }
        let path = path.strip_prefix(&top).ok().filter(|_| is_for_user).unwrap_or(path);
        let change = Reply::Change(change, path::to_text(path));
        if is_draft { Ok(()) } else { reply(&mut &*out, &change) }
    };
    let mut buffer = [MaybeUninit::uninit(); 16 * 1024];
    let mut events = Reader::new(&inotify, &mut buffer);
    loop {
        if let Some(sync_requests) = sync_requests.as_ref().filter(|_| events.is_buffer_empty()) {
            answer_sync_requests(&inotify, sync_requests, out)?;
        }
        let event = events.next()?;
        let has = |flags| event.events().intersects(flags);
        let name = event.file_name().map(|name| OsStr::from_bytes(name.to_bytes()));
        let path = watcher.folders.get(&event.wd()).zip(name).map(|(at, name)| at.join(name));
        match path {
            None if has(ReadFlags::QUEUE_OVERFLOW) => report(Change::Lost, &top)?,
            None if event.wd() == top_watch && has(ReadFlags::IGNORED | ReadFlags::MOVE_SELF) => {
                return report(Change::Removed, &top);
            }
            None if has(ReadFlags::IGNORED) => drop(watcher.folders.remove(&event.wd())),
            None => {}
            Some(path) if has(ReadFlags::CREATE | ReadFlags::MOVED_TO) => {
                report(Change::Created, &path)?;
                // Files may have been created in the new directory before its watch was added.
                if recursive && has(ReadFlags::ISDIR) {
                    watcher
                        .add(&path)?
                        .iter()
                        .try_for_each(|path| report(Change::Created, path))?;
                }
            }
            Some(path) if has(ReadFlags::DELETE | ReadFlags::MOVED_FROM) => {
                if has(ReadFlags::ISDIR) && has(ReadFlags::MOVED_FROM) {
                    watcher.forget(&path);
                }
                let is_renamed = is_for_user && has(ReadFlags::MOVED_FROM);
                report(if is_renamed { Change::Renamed } else { Change::Removed }, &path)?;
            }
            Some(path) if has(ReadFlags::MODIFY) => report(Change::Modified, &path)?,
            Some(path) => report(Change::Attributes, &path)?,
        }
    }
}

/// Answers each sync request with `Ready`, and returns once there is an event to read.
fn answer_sync_requests(inotify: &OwnedFd, mut sync_requests: &File, mut out: &File) -> Result<()> {
    loop {
        // inotify is polled last, so any event that preceded a request is seen before the answer.
        let mut fds =
            [PollFd::new(sync_requests, PollFlags::IN), PollFd::new(inotify, PollFlags::IN)];
        retry_on_intr(|| poll(&mut fds, None))?;
        if !fds[1].revents().is_empty() {
            return Ok(());
        }
        sync_requests.read_exact(&mut [0])?;
        reply(&mut out, &READY)?;
    }
}

impl Watcher<'_> {
    /// Watches `top`. If recursive, also watches its subdirectories and returns all paths under it.
    fn add(&mut self, top: &Path) -> Result<Vec<PathBuf>> {
        let (mut pending, mut found) = (vec![top.to_owned()], Vec::new());
        while let Some(folder) = pending.pop() {
            match inotify::add_watch(self.inotify, &folder, EVENTS) {
                Ok(watch) => drop(self.folders.insert(watch, folder.clone())),
                Err(Errno::NOSPC) => bail!("it has more folders than fs.inotify.max_user_watches"),
                Err(_) => continue,
            }
            let entries = self.recursive.then(|| fs::read_dir(folder).ok()).flatten();
            for entry in entries.into_iter().flatten().flatten() {
                pending.extend(entry.file_type().is_ok_and(|it| it.is_dir()).then(|| entry.path()));
                found.push(entry.path());
            }
        }
        Ok(found)
    }

    fn forget(&mut self, top: &Path) {
        for (watch, _) in self.folders.extract_if(|_, path| path.starts_with(top)) {
            let _ = inotify::remove_watch(self.inotify, watch);
        }
    }
}
