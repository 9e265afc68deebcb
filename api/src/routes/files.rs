//! A sandbox's files. A relative path begins at the template's `WORKDIR`, or else the user's home,
//! which is also `~`.

use axum::Json;
use axum::extract::{FromRequestParts, RawQuery};
use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::http::request::Parts;
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use kindling_model::{ErrorBody, FileInfo, List, MakeFolder, MoveFile};
use kindling_runtime::{Caller, Files, ToolRun};
use utoipa::IntoParams;

use crate::auth::Who;
use crate::error::{ApiError, Result};
use crate::extract::{Body, Name};
use crate::query::{self, DEFAULT_PAGE};
use crate::{App, State, sse, streams};

#[derive(Default, IntoParams)]
#[into_params(parameter_in = Query)]
struct Place {
    path: String,
    /// The account that acts; the template's, or root, unless given.
    user: Option<String>,
}

/// All that a route's query may hold.
#[derive(Default)]
struct Options {
    path: String,
    flag: bool,
    mode: Option<u32>,
    cursor: Option<String>,
    limit: Option<usize>,
}

pub struct Target(Caller, String, Option<String>);

impl<S: Send + Sync> FromRequestParts<S> for Target {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let Who(caller) = Who::from_request_parts(parts, state).await?;
        let Name(id) = Name::from_request_parts(parts, state).await?;
        let Ok(RawQuery(query)) = RawQuery::from_request_parts(parts, state).await;
        Ok(Self(caller, id, query))
    }
}

impl Target {
    /// `known` are the parameters that the route takes, besides the path and the user.
    async fn open(self, app: &App, known: &[&str]) -> Result<(Files, Options)> {
        let (mut place, mut options) = (Place::default(), Options::default());
        query::read(self.2, |name, text| {
            match name {
                "path" => place.path = text,
                "user" => place.user = Some(text),
                _ if !known.contains(&name) => {
                    return Err(format!(
                        "expected one of {}",
                        [&["path", "user"], known].concat().join(", ")
                    ));
                }
                "mode" => {
                    let mode = u32::from_str_radix(&text, 8).ok().filter(|mode| *mode <= 0o7777);
                    options.mode = Some(mode.ok_or("it must be in octal, such as 644")?);
                }
                "cursor" => options.cursor = Some(text),
                "limit" => options.limit = Some(query::page_size(&text)?),
                _ => {
                    options.flag =
                        text.to_lowercase().parse().map_err(|_| "it must be true or false")?
                }
            }
            Ok(())
        })?;
        Ok((
            app.runtime.files(&self.0, &self.1, place.user).await?,
            Options { path: place.path, ..options },
        ))
    }
}

/// Download a file
#[utoipa::path(get, path = "/v1/sandboxes/{id}/files", operation_id = "read_file",
    params(("id" = String, Path), Place), responses(
    (status = 200, description = "Its bytes", content_type = "application/octet-stream"),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn read(app: State, target: Target) -> Result<Response> {
    let (files, options) = target.open(&app, &[]).await?;
    let (tool, len) = files.read(&options.path).await?;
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
pub async fn write(app: State, target: Target, body: axum::body::Body) -> Result<Json<FileInfo>> {
    let pieces = streams::pieces(body);
    let (files, options) = target.open(&app, &["mode"]).await?;
    Ok(Json(files.write(&options.path, options.mode, pieces).await?))
}

/// Remove a file, a link or a folder
#[utoipa::path(delete, path = "/v1/sandboxes/{id}/files", operation_id = "remove_file",
    params(("id" = String, Path), Place, ("recursive" = Option<bool>, Query)), responses(
    (status = 204, description = "It is gone"),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn remove(app: State, target: Target) -> Result<StatusCode> {
    let (files, options) = target.open(&app, &["recursive"]).await?;
    files.remove(&options.path, options.flag).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Download a folder's contents as tar
#[utoipa::path(get, path = "/v1/sandboxes/{id}/files/tar", params(("id" = String, Path), Place), responses(
    (status = 200, description = "The archive", content_type = "application/x-tar"),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn read_tar(app: State, target: Target) -> Result<Response> {
    let (files, options) = target.open(&app, &[]).await?;
    Ok(download("application/x-tar", files.pack(&options.path).await?, None))
}

/// Unpack a tar archive, plain or in gzip, into a folder
#[utoipa::path(put, path = "/v1/sandboxes/{id}/files/tar", params(("id" = String, Path), Place),
    request_body(content_type = "application/x-tar"), responses(
    (status = 204, description = "It is unpacked"),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn write_tar(app: State, target: Target, body: axum::body::Body) -> Result<StatusCode> {
    let pieces = streams::pieces(body);
    let (files, options) = target.open(&app, &[]).await?;
    files.unpack(&options.path, pieces).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Describe a file, a link or a folder
#[utoipa::path(get, path = "/v1/sandboxes/{id}/files/stat", params(("id" = String, Path), Place,
    ("follow" = Option<bool>, Query, description = "Describe what a link leads to")), responses(
    (status = 200, description = "What is there", body = FileInfo),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn stat(app: State, target: Target) -> Result<Json<FileInfo>> {
    let (files, options) = target.open(&app, &["follow"]).await?;
    Ok(Json(files.stat(&options.path, options.flag).await?))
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
pub async fn list(app: State, target: Target) -> Result<Json<List<FileInfo>>> {
    let (files, Options { path, cursor, limit, .. }) =
        target.open(&app, &["limit", "cursor"]).await?;
    Ok(Json(files.list(&path, cursor, limit.unwrap_or(DEFAULT_PAGE)).await?))
}

/// Make a folder, with its parents
#[utoipa::path(post, path = "/v1/sandboxes/{id}/files/mkdir", params(("id" = String, Path)),
    request_body = MakeFolder, responses(
    (status = 200, description = "The folder, which may have been there", body = FileInfo),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn make_folder(
    app: State,
    Who(caller): Who,
    Name(id): Name,
    Body(request): Body<MakeFolder>,
) -> Result<Json<FileInfo>> {
    Ok(Json(app.runtime.files(&caller, &id, request.user).await?.make_folder(&request.path).await?))
}

/// Move or rename a file or a folder
#[utoipa::path(post, path = "/v1/sandboxes/{id}/files/move", params(("id" = String, Path)),
    request_body = MoveFile, responses(
    (status = 200, description = "What is now there", body = FileInfo),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn move_file(
    app: State,
    Who(caller): Who,
    Name(id): Name,
    Body(request): Body<MoveFile>,
) -> Result<Json<FileInfo>> {
    Ok(Json(
        app.runtime
            .files(&caller, &id, request.user)
            .await?
            .rename(&request.from, &request.to)
            .await?,
    ))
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
pub async fn watch(app: State, target: Target) -> Result<Response> {
    let (files, options) = target.open(&app, &["recursive"]).await?;
    Ok(sse::changes(files.watch(&options.path, options.flag).await?))
}
