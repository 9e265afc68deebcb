//! SFTP on the API's files. An open file is a local temporary copy, which is uploaded whole when it is
//! closed. What the API lacks, such as links and times, is done by commands.

use std::collections::HashMap;
use std::fs;
use std::io::{self, Seek, Write};
use std::os::unix::fs::FileExt;

use indicatif::ProgressBar;
use kindling_client::Error;
use kindling_client::model::{FileInfo, FileKind, RunCommand};
use russh_sftp::protocol::{
    Attrs, Data, File, FileAttributes, Handle, Name, OpenFlags, Status, StatusCode,
};
use russh_sftp::server::{Handler, StatusReply};

use super::Guest;
use crate::remote::pieces;

const MAX_READ_BYTES: u32 = 128 << 10;
const NAMES_PER_REPLY: usize = 100;
const FOLDER_MODE: u32 = 0o755;

pub struct Sftp {
    guest: Guest,
    files: HashMap<String, OpenFile>,
    /// The entries that each open directory has yet to give.
    folders: HashMap<String, Vec<FileInfo>>,
    opened: u64,
}

struct OpenFile {
    path: String,
    copy: fs::File,
    appends: bool,
    is_changed: bool,
    /// For a new file.
    mode: Option<u32>,
    /// What is to be set once it is uploaded.
    changes: Vec<FileAttributes>,
}

pub struct Failure(StatusReply);

type Result<T> = std::result::Result<T, Failure>;

impl From<Failure> for StatusReply {
    fn from(Failure(reply): Failure) -> Self {
        reply
    }
}

impl<E: Into<anyhow::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        let error = error.into();
        let code = match error.downcast_ref() {
            Some(Error::Refused { status: 404, .. }) => StatusCode::NoSuchFile,
            Some(Error::Refused { status: 403, .. }) => StatusCode::PermissionDenied,
            _ => StatusCode::Failure,
        };
        Self(code.with_message(format!("{error:#}")))
    }
}

fn fail<T>(code: StatusCode) -> Result<T> {
    Err(Failure(code.into()))
}

impl Sftp {
    pub(super) fn new(guest: Guest) -> Self {
        Self { guest, files: HashMap::new(), folders: HashMap::new(), opened: 0 }
    }

    fn new_handle(&mut self) -> String {
        self.opened += 1;
        self.opened.to_string()
    }

    fn file(&mut self, handle: &str) -> Result<&mut OpenFile> {
        self.files.get_mut(handle).map_or(fail(StatusCode::Failure), Ok)
    }

    async fn info(&self, path: &str, follow: bool) -> kindling_client::Result<FileInfo> {
        self.guest
            .client
            .stat(self.guest.place(if path.is_empty() { "." } else { path }), follow)
            .await
    }

    /// Returns what the command has printed.
    async fn command(&self, words: &[&str]) -> Result<String> {
        let command =
            RunCommand { user: self.guest.user.clone(), ..RunCommand::argv(words.iter().copied()) };
        let result = self.guest.client.exec(&self.guest.id, &command).await?;
        match result.exit.exit_code {
            0 => Ok(result.stdout),
            _ => Err(Failure(StatusCode::Failure.with_message(result.stderr.trim()))),
        }
    }

    async fn set_attributes(&self, path: &str, to: &FileAttributes) -> Result<()> {
        if let Some(size) = to.size {
            self.command(&["truncate", "-s", &size.to_string(), "--", path]).await?;
        }
        if let (Some(uid), Some(gid)) = (to.uid, to.gid) {
            self.command(&["chown", &format!("{uid}:{gid}"), "--", path]).await?;
        }
        if let Some(mode) = to.permissions {
            self.command(&["chmod", &format!("{:o}", mode & 0o7777), "--", path]).await?;
        }
        if let Some(time) = to.mtime {
            self.command(&["touch", "-c", "-d", &format!("@{time}"), "--", path]).await?;
        }
        Ok(())
    }

    async fn upload(&self, path: &str, mut copy: fs::File, mode: Option<u32>) -> Result<()> {
        copy.rewind()?;
        let write = move |out: &mut dyn Write| Ok(io::copy(&mut copy, out).map(drop)?);
        let (client, place) = (&self.guest.client, self.guest.place(path));
        Ok(pieces::send(ProgressBar::hidden(), write, |pieces| {
            client.write_file(place, mode, pieces)
        })
        .await
        .map(drop)?)
    }
}

impl Handler for Sftp {
    type Error = Failure;

    fn unimplemented(&self) -> Failure {
        Failure(StatusCode::OpUnsupported.into())
    }

    async fn open(
        &mut self,
        id: u32,
        path: String,
        flags: OpenFlags,
        attributes: FileAttributes,
    ) -> Result<Handle> {
        let exists = match self.info(&path, true).await {
            Err(Error::Refused { status: 404, .. }) if flags.contains(OpenFlags::CREATE) => false,
            Ok(found)
                if found.kind == FileKind::Directory || flags.contains(OpenFlags::EXCLUDE) =>
            {
                return fail(StatusCode::Failure);
            }
            found => found.map(|_| true)?,
        };
        let (mut copy, is_changed) =
            (tempfile::tempfile()?, !exists || flags.contains(OpenFlags::TRUNCATE));
        if !is_changed {
            let mut reply = self.guest.client.read_file(self.guest.place(&path)).await?;
            while let Some(piece) = reply.piece().await? {
                copy.write_all(&piece)?;
            }
        }
        // As under the usual umask.
        let mode = attributes.permissions.filter(|_| !exists).map(|mode| mode & 0o755);
        let (handle, appends) = (self.new_handle(), flags.contains(OpenFlags::APPEND));
        self.files.insert(
            handle.clone(),
            OpenFile { path, copy, appends, is_changed, mode, changes: Vec::new() },
        );
        Ok(Handle { id, handle })
    }

    async fn close(&mut self, id: u32, handle: String) -> Result<Status> {
        self.folders.remove(&handle);
        if let Some(OpenFile { path, copy, is_changed, mode, changes, .. }) =
            self.files.remove(&handle)
        {
            if is_changed {
                self.upload(&path, copy, mode).await?;
            }
            for change in changes {
                self.set_attributes(&path, &change).await?;
            }
        }
        done(id)
    }

    async fn read(&mut self, id: u32, handle: String, offset: u64, len: u32) -> Result<Data> {
        let mut data = vec![0; len.min(MAX_READ_BYTES) as usize];
        let len = self.file(&handle)?.copy.read_at(&mut data, offset)?;
        data.truncate(len);
        if len == 0 { fail(StatusCode::Eof) } else { Ok(Data { id, data }) }
    }

    async fn write(
        &mut self,
        id: u32,
        handle: String,
        offset: u64,
        data: Vec<u8>,
    ) -> Result<Status> {
        let file = self.file(&handle)?;
        file.is_changed = true;
        file.copy
            .write_all_at(&data, if file.appends { file.copy.metadata()?.len() } else { offset })?;
        done(id)
    }

    async fn lstat(&mut self, id: u32, path: String) -> Result<Attrs> {
        Ok(Attrs { id, attrs: attributes(&self.info(&path, false).await?) })
    }

    async fn stat(&mut self, id: u32, path: String) -> Result<Attrs> {
        Ok(Attrs { id, attrs: attributes(&self.info(&path, true).await?) })
    }

    async fn fstat(&mut self, id: u32, handle: String) -> Result<Attrs> {
        let file = self.file(&handle)?;
        let (path, size) = (file.path.clone(), Some(file.copy.metadata()?.len()));
        let stored =
            self.info(&path, true).await.map_or(FileAttributes::empty(), |it| attributes(&it));
        Ok(Attrs { id, attrs: FileAttributes { size, ..stored } })
    }

    async fn setstat(&mut self, id: u32, path: String, to: FileAttributes) -> Result<Status> {
        self.set_attributes(&path, &to).await.and(done(id))
    }

    async fn fsetstat(
        &mut self,
        id: u32,
        handle: String,
        mut to: FileAttributes,
    ) -> Result<Status> {
        let file = self.file(&handle)?;
        if let Some(size) = to.size.take() {
            file.is_changed = true;
            file.copy.set_len(size)?;
        }
        file.changes.push(to);
        done(id)
    }

    async fn opendir(&mut self, id: u32, path: String) -> Result<Handle> {
        let (entries, handle) =
            (self.guest.client.list_files(self.guest.place(&path)).await?, self.new_handle());
        self.folders.insert(handle.clone(), entries);
        Ok(Handle { id, handle })
    }

    async fn readdir(&mut self, id: u32, handle: String) -> Result<Name> {
        let Some(left) = self.folders.get_mut(&handle).filter(|left| !left.is_empty()) else {
            return fail(StatusCode::Eof);
        };
        let next = left.drain(..left.len().min(NAMES_PER_REPLY));
        Ok(Name { id, files: next.map(|it| File::new(&it.name, attributes(&it))).collect() })
    }

    async fn remove(&mut self, id: u32, path: String) -> Result<Status> {
        self.guest.client.remove_file(self.guest.place(&path), false).await?;
        done(id)
    }

    async fn rmdir(&mut self, id: u32, path: String) -> Result<Status> {
        self.command(&["rmdir", "--", &path]).await.and(done(id))
    }

    async fn mkdir(&mut self, id: u32, path: String, attributes: FileAttributes) -> Result<Status> {
        let mode = attributes.permissions.map_or(FOLDER_MODE, |mode| mode & FOLDER_MODE);
        self.command(&["mkdir", "-m", &format!("{mode:o}"), "--", &path]).await.and(done(id))
    }

    async fn rename(&mut self, id: u32, from: String, to: String) -> Result<Status> {
        self.guest.client.move_file(self.guest.place(&from), &to).await?;
        done(id)
    }

    async fn realpath(&mut self, id: u32, path: String) -> Result<Name> {
        let real = self
            .command(&["readlink", "-f", "--", if path.is_empty() { "." } else { &path }])
            .await?;
        Ok(Name { id, files: vec![File::dummy(real.strip_suffix('\n').unwrap_or(&real))] })
    }

    async fn readlink(&mut self, id: u32, path: String) -> Result<Name> {
        self.info(&path, false).await?.target.map_or(fail(StatusCode::Failure), |target| {
            Ok(Name { id, files: vec![File::dummy(target)] })
        })
    }

    /// OpenSSH sends the target first, unlike the draft standard, and other clients follow it.
    async fn symlink(&mut self, id: u32, target: String, link: String) -> Result<Status> {
        self.command(&["ln", "-s", "--", &target, &link]).await.and(done(id))
    }
}

fn done(id: u32) -> Result<Status> {
    Ok(Status {
        id,
        status_code: StatusCode::Ok,
        error_message: String::new(),
        language_tag: String::new(),
    })
}

fn attributes(file: &FileInfo) -> FileAttributes {
    use rustix::fs::FileType;
    let kind = match file.kind {
        FileKind::File => FileType::RegularFile,
        FileKind::Directory => FileType::Directory,
        FileKind::Symlink => FileType::Symlink,
        FileKind::Other => FileType::Fifo,
    };
    let (mode, time) = (
        u32::from_str_radix(&file.mode, 8).unwrap_or(0),
        Some(file.modified_at.as_second() as u32),
    );
    FileAttributes {
        size: Some(file.size_bytes),
        uid: Some(file.uid),
        gid: Some(file.gid),
        permissions: Some(kind.as_raw_mode() | mode),
        atime: time,
        mtime: time,
        ..FileAttributes::empty()
    }
}
