//! The files of a volume, as E2B's volume API has them. The volume's token is the only credential.

use std::collections::VecDeque;
use std::sync::Arc;

use axum::extract::FromRequestParts;
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Json, Router, middleware};
use kindling_model::{ErrorCode, FileInfo, FileKind, VolumeId};
use kindling_runtime::guest::Files;
use kindling_runtime::volumes::PendingChanges;
use kindling_runtime::{Caller, Error};
use serde::Deserialize;
use serde_json::{Value, json};
use subtle::ConstantTimeEq;

use crate::error::{ApiError, Result};
use crate::extract::{Body, Id};
use crate::query::{Flag, Query};
use crate::routes::download;
use crate::{App, State, auth, streams};

const MAX_DEPTH: u32 = 10;
const PAGE: usize = 1000;

/// A listing has no pages, so it is refused beyond this size.
const MAX_LISTING_BYTES: usize = 16 << 20;

/// What is new is open to every account, since sandboxes run as different ones.
const FILE_MODE: u32 = 0o666;
const FOLDER_MODE: u32 = 0o777;

pub fn router() -> Router<Arc<App>> {
    Router::new()
        .route("/volumecontent/{id}/path", get(stat).patch(set_attributes).delete(remove))
        .route("/volumecontent/{id}/dir", get(list).post(make_folder))
        .route("/volumecontent/{id}/file", get(read).put(write))
        .route_layer(middleware::map_response(with_named_code))
}

async fn with_named_code(mut response: Response) -> Response {
    let Some(ApiError { status, code, message, reroute, .. }) = response.extensions_mut().remove()
    else {
        return response;
    };
    (status, Extension(reroute), Json(json!({"code": code.as_str(), "message": message})))
        .into_response()
}

/// The volume in the route's path, if the request has its token.
struct Volume {
    owner: Caller,
    name: String,
}

impl FromRequestParts<Arc<App>> for Volume {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> Result<Self> {
        let Id(id) = Id::<VolumeId>::from_request_parts(parts, app).await?;
        let token = auth::key_in(&parts.headers).unwrap_or_default();
        if !bool::from(token.ct_eq(app.e2b.tokens.for_volume(id).as_bytes())) {
            let message = "the volume's token is missing, or wrong";
            return Err(ApiError::new(StatusCode::UNAUTHORIZED, ErrorCode::Unauthorized, message));
        }
        let (owner, name) = app.runtime.volumes.locate(id)?;
        Ok(Self { owner, name })
    }
}

impl Volume {
    async fn files(&self, app: &App) -> Result<Files> {
        Ok(app.runtime.volumes.files(&self.owner, &self.name, None).await?)
    }

    async fn files_to_change(&self, app: &App) -> Result<(Files, PendingChanges)> {
        Ok(app.runtime.volumes.files_to_change(&self.owner, &self.name, None).await?)
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Place {
    path: String,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Listing {
    path: String,
    depth: Option<u32>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct NewEntry {
    path: String,
    uid: Option<u32>,
    gid: Option<u32>,
    mode: Option<u32>,
    /// Makes missing parents, and accepts what is there already.
    force: Flag,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Attributes {
    uid: Option<u32>,
    gid: Option<u32>,
    mode: Option<u32>,
}

async fn stat(
    app: State,
    volume: Volume,
    Query(Place { path }): Query<Place>,
) -> Result<Json<Value>> {
    Ok(Json(describe(volume.files(&app).await?.stat(&path, false).await?)))
}

async fn read(app: State, volume: Volume, Query(Place { path }): Query<Place>) -> Result<Response> {
    let (tool, len) = volume.files(&app).await?.read(&path).await?;
    Ok(download("application/octet-stream", tool, len))
}

async fn list(
    app: State,
    volume: Volume,
    Query(Listing { path, depth }): Query<Listing>,
) -> Result<Response> {
    let depth = Some(depth.unwrap_or(1)).filter(|it| (1..=MAX_DEPTH).contains(it));
    let depth =
        depth.ok_or_else(|| ApiError::invalid(format!("depth must be 1 to {MAX_DEPTH}")))?;
    let (files, mut entries, mut bytes) = (volume.files(&app).await?, Vec::new(), 0);
    let mut pages = VecDeque::from([(path, None, 1)]);
    while let Some((folder, cursor, level)) = pages.pop_front() {
        let page = files.list(&folder, cursor, PAGE).await?;
        if page.next_cursor.is_some() {
            pages.push_front((folder, page.next_cursor, level));
        }
        for entry in page.data {
            if entry.kind == FileKind::Directory && level < depth {
                pages.push_back((entry.path.clone(), None, level + 1));
            }
            let text = describe(entry).to_string();
            bytes += text.len();
            entries.push(text);
        }
        if bytes > MAX_LISTING_BYTES {
            let most = MAX_LISTING_BYTES >> 20;
            return Err(ApiError::invalid(format!(
                "the listing is over {most} MiB; list less, or use /v1/volumes"
            )));
        }
    }
    Ok(([("content-type", "application/json")], format!("[{}]", entries.join(","))).into_response())
}

async fn write(
    app: State,
    volume: Volume,
    Query(new): Query<NewEntry>,
    body: axum::body::Body,
) -> Result<(StatusCode, Json<Value>)> {
    let pieces = streams::pieces(body);
    let (files, changes) = volume.files_to_change(&app).await?;
    let is_new = prepare(&files, &new).await?;
    files.write(&new.path, is_new.then_some(FILE_MODE), pieces).await?;
    let written = files.set_attributes(&new.path, [new.uid, new.gid, new.mode]).await?;
    changes.save().await?;
    Ok((StatusCode::CREATED, Json(describe(written))))
}

async fn make_folder(
    app: State,
    volume: Volume,
    Query(new): Query<NewEntry>,
) -> Result<(StatusCode, Json<Value>)> {
    let (files, changes) = volume.files_to_change(&app).await?;
    let is_new = prepare(&files, &new).await?;
    files.make_folder(&new.path).await?;
    let mode = new.mode.or(is_new.then_some(FOLDER_MODE));
    let made = files.set_attributes(&new.path, [new.uid, new.gid, mode]).await?;
    changes.save().await?;
    Ok((StatusCode::CREATED, Json(describe(made))))
}

/// Makes the missing parents if that is asked for. Returns whether nothing is at the path yet.
async fn prepare(files: &Files, new: &NewEntry) -> Result<bool> {
    if exists(files, &new.path).await? {
        let refusal =
            || Error::Conflict(format!("{:?} exists already; use force", new.path)).into();
        return new.force.0.then_some(false).ok_or_else(refusal);
    }
    let path = new.path.trim_end_matches('/');
    for (end, _) in path.match_indices('/').filter(|(end, _)| *end > 0).collect::<Vec<_>>() {
        let parent = &path[..end];
        if exists(files, parent).await? {
            continue;
        }
        if !new.force.0 {
            return Err(Error::NotFound(format!("there is no folder {parent:?}; use force")).into());
        }
        files.make_folder(parent).await?;
        files.set_attributes(parent, [new.uid, new.gid, Some(FOLDER_MODE)]).await?;
    }
    Ok(true)
}

async fn exists(files: &Files, path: &str) -> Result<bool> {
    match files.stat(path, false).await {
        Err(Error::NotFound(_)) => Ok(false),
        found => Ok(found.map(|_| true)?),
    }
}

async fn set_attributes(
    app: State,
    volume: Volume,
    Query(Place { path }): Query<Place>,
    Body(Attributes { uid, gid, mode }, _): Body<Attributes>,
) -> Result<Json<Value>> {
    let (files, changes) = volume.files_to_change(&app).await?;
    let changed = files.set_attributes(&path, [uid, gid, mode]).await?;
    changes.save().await?;
    Ok(Json(describe(changed)))
}

async fn remove(
    app: State,
    volume: Volume,
    Query(Place { path }): Query<Place>,
) -> Result<StatusCode> {
    let (files, changes) = volume.files_to_change(&app).await?;
    files.remove(&path, true).await?;
    changes.save().await?;
    Ok(StatusCode::NO_CONTENT)
}

/// A guest reports only the time of the last modification, which stands for all three.
fn describe(entry: FileInfo) -> Value {
    let kind = match entry.kind {
        FileKind::File => "file",
        FileKind::Directory => "directory",
        FileKind::Symlink => "symlink",
        FileKind::Other => "unknown",
    };
    let mut described = json!({
        "name": entry.name,
        "type": kind,
        "path": entry.path,
        "size": entry.size_bytes,
        "mode": u32::from_str_radix(&entry.mode, 8).unwrap_or_default(),
        "uid": entry.uid,
        "gid": entry.gid,
        "atime": entry.modified_at,
        "mtime": entry.modified_at,
        "ctime": entry.modified_at,
    });
    if let Some(target) = entry.target {
        described["target"] = target.into();
    }
    described
}
