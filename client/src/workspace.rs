//! The routes for work inside a sandbox: its commands, files and ports.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Serialize;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::client::{STREAM, sandbox_path, segment};
use crate::model::{
    CommandDetail, CommandInfo, CreatePreview, FileInfo, Input, MakeFolder, MoveFile, Preview,
    RunCommand, SendSignal, Start, TerminalSize,
};
use crate::storage::volume_path;
use crate::{Changes, Client, Events, Pieces, Reply, Result};

/// A path in a sandbox or a volume, and the account that acts on it.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    /// A sandbox's id, or `volume:NAME`.
    pub sandbox: &'a str,
    pub path: &'a str,
    pub user: Option<&'a str>,
}

impl<'a> Place<'a> {
    pub fn new(sandbox: &'a str, path: &'a str) -> Self {
        Self { sandbox, path, user: None }
    }

    fn route(self, tail: &str) -> String {
        let holder = self
            .sandbox
            .strip_prefix("volume:")
            .map_or_else(|| sandbox_path(self.sandbox), volume_path);
        format!("{holder}/files{tail}")
    }

    fn filters(self) -> Vec<(String, String)> {
        let user = self.user.map(|user| ("user".into(), user.into()));
        [("path".into(), self.path.into())].into_iter().chain(user).collect()
    }

    /// `more` is empty, or begins with `&`.
    fn url(self, tail: &str, more: &str) -> String {
        let query =
            form_urlencoded::Serializer::new(String::new()).extend_pairs(self.filters()).finish();
        format!("{}?{query}{more}", self.route(tail))
    }
}

impl Client {
    /// Starts a command in the background.
    pub async fn start(&self, id: &str, command: &RunCommand) -> Result<Start> {
        let command = RunCommand { background: Some(true), ..command.clone() };
        self.submit("POST", &format!("{}/commands", sandbox_path(id)), &[], &command)
            .await?
            .json()
            .await
    }

    pub async fn commands(&self, id: &str) -> Result<Vec<CommandInfo>> {
        self.all(&format!("{}/commands", sandbox_path(id))).await
    }

    pub async fn command(&self, id: &str, command: &str) -> Result<CommandDetail> {
        self.get(&command_path(id, command)).await
    }

    /// Streams a command's events after the one with the id `after`, or all of them if it is 0.
    pub async fn attach(&self, id: &str, command: &str, after: u64) -> Result<Events> {
        let (path, after) = (format!("{}/events", command_path(id, command)), after.to_string());
        let reply = self.send("GET", &path, &[STREAM[0], ("last-event-id", &after)], "").await?;
        reply.success().await.map(Events::new)
    }

    pub async fn send_input(
        &self,
        id: &str,
        command: &str,
        bytes: &[u8],
        close: bool,
    ) -> Result<()> {
        let input = Input { text: None, base64: Some(BASE64_STANDARD.encode(bytes)), close };
        self.control(id, command, "stdin", &input).await
    }

    pub async fn signal(&self, id: &str, command: &str, signal: &str) -> Result<()> {
        self.control(id, command, "signal", &SendSignal { signal: signal.into() }).await
    }

    pub async fn resize(&self, id: &str, command: &str, size: TerminalSize) -> Result<()> {
        self.control(id, command, "resize", &size).await
    }

    async fn control(
        &self,
        id: &str,
        command: &str,
        verb: &str,
        body: &impl Serialize,
    ) -> Result<()> {
        let path = format!("{}/{verb}", command_path(id, command));
        self.submit("POST", &path, &[], body).await?.bytes().await.map(drop)
    }

    pub async fn write_file(
        &self,
        place: Place<'_>,
        mode: Option<u32>,
        pieces: Pieces,
    ) -> Result<FileInfo> {
        let mode = mode.map(|mode| format!("&mode={mode:o}")).unwrap_or_default();
        self.send_pieces("PUT", &place.url("", &mode), pieces).await?.json().await
    }

    pub async fn read_file(&self, place: Place<'_>) -> Result<Reply> {
        self.send("GET", &place.url("", ""), &[], "").await?.success().await
    }

    pub async fn write_tar(&self, place: Place<'_>, pieces: Pieces) -> Result<()> {
        self.send_pieces("PUT", &place.url("/tar", ""), pieces).await?.bytes().await.map(drop)
    }

    pub async fn read_tar(&self, place: Place<'_>) -> Result<Reply> {
        self.send("GET", &place.url("/tar", ""), &[], "").await?.success().await
    }

    pub async fn stat(&self, place: Place<'_>, follow: bool) -> Result<FileInfo> {
        self.get(&place.url("/stat", &format!("&follow={follow}"))).await
    }

    pub async fn list_files(&self, place: Place<'_>) -> Result<Vec<FileInfo>> {
        self.list(&place.route("/list"), &place.filters(), usize::MAX).await
    }

    pub async fn make_folder(&self, place: Place<'_>) -> Result<FileInfo> {
        let request = MakeFolder { path: place.path.into(), user: place.user.map(Into::into) };
        self.submit("POST", &place.route("/mkdir"), &[], &request).await?.json().await
    }

    pub async fn move_file(&self, place: Place<'_>, to: &str) -> Result<FileInfo> {
        let request =
            MoveFile { from: place.path.into(), to: to.into(), user: place.user.map(Into::into) };
        self.submit("POST", &place.route("/move"), &[], &request).await?.json().await
    }

    pub async fn remove_file(&self, place: Place<'_>, recursive: bool) -> Result<()> {
        self.remove(&place.url("", &format!("&recursive={recursive}"))).await
    }

    /// Watches a directory. Every change made after this returns is reported.
    pub async fn watch(&self, place: Place<'_>, recursive: bool) -> Result<Changes> {
        let path = place.url("/watch", &format!("&recursive={recursive}"));
        self.send("GET", &path, STREAM, "").await?.success().await.map(Changes::new)
    }

    pub async fn preview(&self, id: &str, request: &CreatePreview) -> Result<Preview> {
        self.submit("POST", &format!("{}/previews", sandbox_path(id)), &[], request)
            .await?
            .json()
            .await
    }

    /// A TCP connection to a port in the sandbox.
    pub async fn tunnel(
        &self,
        id: &str,
        port: u16,
    ) -> Result<impl AsyncRead + AsyncWrite + Unpin + use<>> {
        let path = format!("{}/tunnels/{port}", sandbox_path(id));
        let upgrade = [("connection", "upgrade"), ("upgrade", "tcp")];
        self.send("GET", &path, &upgrade, "").await?.upgraded().await
    }
}

fn command_path(id: &str, command: &str) -> String {
    format!("{}/commands/{}", sandbox_path(id), segment(command))
}
