//! A sandbox's or a volume's files. In a sandbox, a relative path begins at the template's
//! `WORKDIR`, or else the user's home, which is also `~`. In a volume, every path begins at its root.

use axum::Json;
use axum::extract::FromRequestParts;
use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::http::request::Parts;
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use kindling_model::{ErrorBody, FileInfo, List, MakeFolder, MoveFile};
use kindling_runtime::guest::Files;
use kindling_runtime::vm::ToolRun;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use utoipa::IntoParams;

use super::file_system::FileSystem;
use crate::error::{ApiError, Result};
use crate::extract::{Body, Nothing};
use crate::query::{Flag, PageQuery, Parameters};
use crate::{App, State, sse, streams};

/// The parameters that every route here takes.
#[derive(Default, IntoParams)]
#[into_params(parameter_in = Query)]
struct Place {
    path: String,
    /// The account that acts; the template's, or root, unless given.
    user: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Write {
    mode: Option<Mode>,
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
struct Mode(u32);

impl TryFrom<String> for Mode {
    type Error = &'static str;

    fn try_from(text: String) -> std::result::Result<Self, &'static str> {
        let mode = u32::from_str_radix(&text, 8).ok().filter(|mode| *mode <= 0o7777);
        mode.map(Self).ok_or("it must be in octal, such as 644")
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Recursive {
    recursive: Flag,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Follow {
    follow: Flag,
}

/// A path in a sandbox or a volume, with the route's own parameters as `T`.
pub struct Target<T = Nothing> {
    file_system: FileSystem,
    place: Place,
    options: T,
}

impl<S: Send + Sync, T: DeserializeOwned> FromRequestParts<S> for Target<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let file_system = FileSystem::from_request_parts(parts, state).await?;
        let mut parameters = Parameters::from_request_parts(parts, state).await?;
        let [path, user] = ["path", "user"].map(|name| parameters.take_all(name).pop());
        let place = Place { path: path.unwrap_or_default(), user };
        Ok(Self { file_system, place, options: parameters.parse()? })
    }
}

impl<T> Target<T> {
    /// Returns the files for reading, the path and the options.
    async fn open(self, app: &App) -> Result<(Files, String, T)> {
        let files = self.file_system.open(app, self.place.user).await?;
        Ok((files, self.place.path, self.options))
    }
}

/// Download a file
#[utoipa::path(get, path = "/v1/sandboxes/{id}/files", operation_id = "read_file",
    params(("id" = String, Path), Place), responses(
    (status = 200, description = "Its bytes", content_type = "application/octet-stream"),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn read(app: State, target: Target) -> Result<Response> {
    let (files, path, _) = target.open(&app).await?;
    let (tool, len) = files.read(&path).await?;
    Ok(download("application/octet-stream", tool, len))
}

pub fn download(kind: &'static str, tool: ToolRun, len: Option<u64>) -> Response {
    let headers = [(CONTENT_TYPE, kind), (X_CONTENT_TYPE_OPTIONS, "nosniff")];
    let length = len.map(|len| [(CONTENT_LENGTH, HeaderValue::from(len))]);
    (headers, length, streams::output(tool, len)).into_response()
}

/// Upload a file
///
/// It replaces the old one only once it is whole, and keeps that one's mode, owner and hard links.
/// Missing folders are made.
#[utoipa::path(put, path = "/v1/sandboxes/{id}/files", operation_id = "write_file",
    params(("id" = String, Path), Place, ("mode" = Option<String>, Query, description = "In octal")),
    request_body(content_type = "application/octet-stream"), responses(
    (status = 200, description = "The file", body = FileInfo),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn write(
    app: State,
    target: Target<Write>,
    body: axum::body::Body,
) -> Result<Json<FileInfo>> {
    let pieces = streams::pieces(body);
    let Target { file_system, place: Place { path, user }, options: Write { mode } } = target;
    let write = async move |files: Files| files.write(&path, mode.map(|it| it.0), pieces).await;
    file_system.change(&app, user, write).await.map(Json)
}

/// Remove a file, a link or a folder
#[utoipa::path(delete, path = "/v1/sandboxes/{id}/files", operation_id = "remove_file",
    params(("id" = String, Path), Place, ("recursive" = Option<bool>, Query)), responses(
    (status = 204, description = "It is gone"),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn remove(app: State, target: Target<Recursive>) -> Result<StatusCode> {
    let Target { file_system, place: Place { path, user }, options: Recursive { recursive } } =
        target;
    file_system
        .change(&app, user, async move |files: Files| files.remove(&path, recursive.0).await)
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Download a folder's contents as tar
#[utoipa::path(get, path = "/v1/sandboxes/{id}/files/tar", params(("id" = String, Path), Place), responses(
    (status = 200, description = "The archive", content_type = "application/x-tar"),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn read_tar(app: State, target: Target) -> Result<Response> {
    let (files, path, _) = target.open(&app).await?;
    Ok(download("application/x-tar", files.pack(&path).await?, None))
}

/// Unpack a tar archive, plain or in gzip, into a folder
#[utoipa::path(put, path = "/v1/sandboxes/{id}/files/tar", params(("id" = String, Path), Place),
    request_body(content_type = "application/x-tar"), responses(
    (status = 204, description = "It is unpacked"),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn write_tar(app: State, target: Target, body: axum::body::Body) -> Result<StatusCode> {
    let pieces = streams::pieces(body);
    let Target { file_system, place: Place { path, user }, .. } = target;
    file_system
        .change(&app, user, async move |files: Files| files.unpack(&path, pieces).await)
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Describe a file, a link or a folder
#[utoipa::path(get, path = "/v1/sandboxes/{id}/files/stat", params(("id" = String, Path), Place,
    ("follow" = Option<bool>, Query, description = "Describe what a link leads to")), responses(
    (status = 200, description = "What is there", body = FileInfo),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn stat(app: State, target: Target<Follow>) -> Result<Json<FileInfo>> {
    let (files, path, Follow { follow }) = target.open(&app).await?;
    Ok(Json(files.stat(&path, follow.0).await?))
}

/// List a folder, in order of name
#[utoipa::path(get, path = "/v1/sandboxes/{id}/files/list", operation_id = "list_files", params(
    ("id" = String, Path), Place,
    ("limit" = Option<usize>, Query, description = "1 to 1000, and 100 unless given"),
    ("cursor" = Option<String>, Query, description = "The last page's `next_cursor`"),
), responses(
    (status = 200, description = "One page", body = List<FileInfo>),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn list(app: State, target: Target<PageQuery>) -> Result<Json<List<FileInfo>>> {
    let (files, path, PageQuery { limit, cursor }) = target.open(&app).await?;
    Ok(Json(files.list(&path, cursor, limit.0).await?))
}

/// Make a folder, with its parents
#[utoipa::path(post, path = "/v1/sandboxes/{id}/files/mkdir", params(("id" = String, Path)),
    request_body = MakeFolder, responses(
    (status = 200, description = "The folder, which may have been there", body = FileInfo),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn make_folder(
    app: State,
    file_system: FileSystem,
    Body(MakeFolder { path, user }, _): Body<MakeFolder>,
) -> Result<Json<FileInfo>> {
    file_system
        .change(&app, user, async move |files: Files| files.make_folder(&path).await)
        .await
        .map(Json)
}

/// Move or rename a file or a folder
#[utoipa::path(post, path = "/v1/sandboxes/{id}/files/move", params(("id" = String, Path)),
    request_body = MoveFile, responses(
    (status = 200, description = "What is now there", body = FileInfo),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn move_file(
    app: State,
    file_system: FileSystem,
    Body(MoveFile { from, to, user }, _): Body<MoveFile>,
) -> Result<Json<FileInfo>> {
    file_system
        .change(&app, user, async move |files: Files| files.rename(&from, &to).await)
        .await
        .map(Json)
}

/// Watch a folder
///
/// The watch is in place when the reply begins. Each event is a `change` (a `FileChange`), or last
/// an `error`. It ends when the folder is gone.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/files/watch",
    params(("id" = String, Path), Place, ("recursive" = Option<bool>, Query)), responses(
    (status = 200, description = "The changes", content_type = "text/event-stream"),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn watch(app: State, target: Target<Recursive>) -> Result<Response> {
    let (files, path, Recursive { recursive }) = target.open(&app).await?;
    Ok(sse::changes(files.watch(&path, recursive.0).await?))
}
