//! envd's filesystem service. Its watch calls are in `watch.rs`.

use axum::Json;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use kindling_model::ErrorCode;
use kindling_runtime::Error;
use kindling_runtime::guest::Described;
use kindling_wire::tool::Listing;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Guest;
use crate::error::{ApiError, Result};
use crate::extract::Body;

const KIND_BITS: u32 = 0o170_000;
const FOLDER: u32 = 0o040_000;
const LINK: u32 = 0o120_000;

/// Deeper than this, a path would be too long.
const MAX_DEPTH: u32 = 2048;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Place {
    path: String,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ListDir {
    path: String,
    depth: u32,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Move {
    source: String,
    destination: String,
}

pub async fn stat(guest: Guest, Body(Place { path }, _): Body<Place>) -> Result<Json<Value>> {
    match guest.file_requests().await?.stat(&path).await {
        // A parent in the path is a file, not a folder.
        Err(Error::Conflict(message)) => Err(Error::NotFound(message).into()),
        found => Ok(one(found?)),
    }
}

pub async fn make_dir(guest: Guest, Body(Place { path }, _): Body<Place>) -> Result<Json<Value>> {
    match guest.file_requests().await?.make_folder(&path).await {
        Err(Error::Conflict(message)) => {
            Err(ApiError::new(StatusCode::CONFLICT, ErrorCode::AlreadyExists, message))
        }
        made => Ok(one(made?)),
    }
}

pub async fn rename(guest: Guest, Body(request, _): Body<Move>) -> Result<Json<Value>> {
    Ok(one(guest.file_requests().await?.rename(&request.source, &request.destination).await?))
}

pub async fn remove(guest: Guest, Body(Place { path }, _): Body<Place>) -> Result<Json<Value>> {
    if path.is_empty() {
        return Err(ApiError::invalid("path is missing, or empty"));
    }
    guest.file_requests().await?.remove(&path).await?;
    Ok(Json(json!({})))
}

/// The listing is not paginated, so the reply is streamed. An error aborts the reply.
pub async fn list(
    guest: Guest,
    Body(ListDir { path, depth }, _): Body<ListDir>,
) -> Result<Response> {
    let mut listings = guest.file_requests().await?.list(&path, depth.min(MAX_DEPTH)).await?;
    let Some(first) = listings.next().await? else { return Ok(Json(json!({})).into_response()) };
    let rest = stream::try_unfold(listings, async |mut listings| {
        Ok::<_, Error>(listings.next().await?.map(|it| (format!(",{}", describe(it)), listings)))
    });
    let text = |text| stream::iter([Ok(text)]);
    let body =
        text(format!("{{\"entries\":[{}", describe(first))).chain(rest).chain(text("]}".into()));
    Ok(([(CONTENT_TYPE, "application/json")], axum::body::Body::from_stream(body)).into_response())
}

fn one(listing: Described) -> Json<Value> {
    Json(json!({"entry": describe(listing)}))
}

pub fn name_of(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or_default()
}

/// The SDKs drop entries of any other type, so everything but a folder is reported as a file.
pub fn describe(Described { listing, metadata }: Described) -> Value {
    let Listing { entry, target_mode, owner, group } = listing;
    let is_folder = target_mode & KIND_BITS == FOLDER;
    let modified = Timestamp::new(entry.modified.0, entry.modified.1 as i32).unwrap_or_default();
    let mut described = json!({
        "name": name_of(&entry.path),
        "type": if is_folder { "FILE_TYPE_DIRECTORY" } else { "FILE_TYPE_FILE" },
        "path": entry.path,
        "size": entry.len.to_string(),
        "mode": target_mode & 0o777,
        "permissions": permissions(entry.mode),
        "owner": owner,
        "group": group,
        "modifiedTime": modified.max(Timestamp::UNIX_EPOCH),
    });
    if !metadata.is_empty() {
        described["metadata"] = json!(metadata);
    }
    if let Some(target) = entry.target {
        described["symlinkTarget"] = target.into();
    }
    described
}

fn permissions(mode: u32) -> String {
    let kind = match mode & KIND_BITS {
        FOLDER => 'd',
        LINK => 'L',
        _ => '-',
    };
    let letters = "rwxrwxrwx".chars().zip((0..9).rev());
    [kind]
        .into_iter()
        .chain(letters.map(|(it, bit)| if mode >> bit & 1 == 1 { it } else { '-' }))
        .collect()
}
