//! Downloads and uploads, by token or by a signed URL.

use std::io;
use std::sync::Arc;

use async_compression::tokio::bufread::GzipDecoder;
use axum::Json;
use axum::body::Body;
use axum::extract::FromRequestParts;
use axum::http::header::{ACCESS_CONTROL_ALLOW_ORIGIN, HeaderName};
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method};
use axum::response::IntoResponse;
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use jiff::Timestamp;
use kindling_model::SandboxId;
use kindling_runtime::Error;
use kindling_runtime::guest::{Described, FileRequests};
use kindling_wire::MAX_CHUNK_BYTES;
use kindling_wire::tool::{MAX_METADATA_BYTES, METADATA_PREFIX, Metadata};
use serde::Deserialize;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use tokio_util::io::{ReaderStream, StreamReader};

use super::filesystem::name_of;
use super::form::Form;
use super::{Guest, unauthorized};
use crate::e2b::errors::unsupported;
use crate::e2b::names::{Purpose, header};
use crate::error::{ApiError, Result};
use crate::query::{Parameters, Query};
use crate::routes::download as send_file;
use crate::{App, streams};

/// The maximum total length of the paths in one reply.
const MAX_PATHS_BYTES: usize = 4 << 20;

/// Linux's limit for the name of an extended attribute.
const MAX_ATTRIBUTE_NAME_BYTES: usize = 255;

/// Any web page may use a signed URL. That is safe, since these routes ignore cookies.
const ALLOW_ANY_ORIGIN: [(HeaderName, &str); 1] = [(ACCESS_CONTROL_ALLOW_ORIGIN, "*")];

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct TransferQuery {
    path: String,
    username: Option<String>,
    signature: Option<String>,
    /// A Unix time.
    signature_expiration: Option<i64>,
}

pub struct Transfer {
    guest: Guest,
    path: String,
}

impl FromRequestParts<Arc<App>> for Transfer {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> Result<Self> {
        let Query(query) = Query::from_request_parts(parts, app).await?;
        let id = match &query {
            TransferQuery { signature: None, .. } => {
                Guest::from_request_parts(parts, app).await?.id
            }
            signed => signer(app, parts.method == Method::POST, signed).await?,
        };
        Ok(Self { guest: Guest::new(app, id, query.username)?, path: query.path })
    }
}

/// Whether one of this host's sandboxes has signed the query.
pub async fn has_signer(app: &Arc<App>, is_write: bool, query: &str) -> bool {
    let Ok(query) = Parameters::decode(query).parse() else { return false };
    signer(app, is_write, &query).await.is_ok()
}

/// Finds the sandbox whose token signed the URL. The URL names no sandbox, so every sandbox's token
/// is tried, on a worker thread.
async fn signer(app: &Arc<App>, is_write: bool, query: &TransferQuery) -> Result<SandboxId> {
    let (operation, user) = (if is_write { "write" } else { "read" }, query.username.as_deref());
    let signed = format!("{}:{operation}:{}:", query.path, user.unwrap_or_default());
    let (signature, expiry) =
        (query.signature.as_deref().unwrap_or_default(), query.signature_expiration);
    if expiry.is_some_and(|it| it < Timestamp::now().as_second()) {
        return Err(unauthorized("signature is already expired"));
    }
    let wrong = || unauthorized("the signature is wrong, or its sandbox is gone");
    let digest =
        signature.strip_prefix("v1_").and_then(|it| BASE64_STANDARD_NO_PAD.decode(it).ok());
    let digest = digest.filter(|it| it.len() == Sha256::output_size()).ok_or_else(wrong)?;
    let (app, turn) = (app.clone(), app.e2b.search_turn.clone().lock_owned().await);
    let search = move || {
        let (_turn, start) = (turn, Sha256::new_with_prefix(signed));
        let end = expiry.map(|it| format!(":{it}")).unwrap_or_default();
        app.runtime.lifecycle.sandboxes.ids().into_iter().find(|id| {
            let token = app.e2b.tokens.issue(Purpose::Access, *id);
            start.clone().chain_update(token).chain_update(&end).finalize()[..]
                .ct_eq(&digest)
                .into()
        })
    };
    tokio::task::spawn_blocking(search).await.ok().flatten().ok_or_else(wrong)
}

pub async fn download(Transfer { guest, path }: Transfer) -> Result<impl IntoResponse> {
    let (tool, len) = guest.file_requests().await?.read(&path).await?;
    Ok((ALLOW_ANY_ORIGIN, send_file("application/octet-stream", tool, len)))
}

pub async fn upload(
    transfer: Result<Transfer>,
    headers: HeaderMap,
    body: Body,
) -> Result<impl IntoResponse> {
    // Take the body first, since even an error reply must wait for it.
    let (pieces, Transfer { guest, path }) = (streams::pieces(body), transfer?);
    let (metadata, file_requests) = (&metadata(&headers)?, guest.file_requests().await?);
    let boundary = header(&headers, "content-type").and_then(|it| multer::parse_boundary(it).ok());
    let written = match (boundary, header(&headers, "content-encoding")) {
        (Some(boundary), None) => {
            write_form(&file_requests, &path, metadata, Form::new(pieces, &boundary)).await?
        }
        (None, _) if path.is_empty() => return Err(ApiError::invalid("path is missing, or empty")),
        (None, None | Some("identity")) => {
            vec![describe(file_requests.write(&path, metadata, pieces).await?)]
        }
        (None, Some("gzip")) => {
            vec![describe(file_requests.write(&path, metadata, gunzip(pieces)).await?)]
        }
        (_, Some(other)) => {
            return Err(unsupported(format!("this upload in the encoding {other:?}")));
        }
    };
    Ok((ALLOW_ANY_ORIGIN, Json(written)))
}

fn gunzip(
    pieces: impl Stream<Item = kindling_runtime::Result<Bytes>>,
) -> impl Stream<Item = kindling_runtime::Result<Bytes>> {
    let mut decoder = GzipDecoder::new(StreamReader::new(pieces.map_err(io::Error::other)));
    decoder.multiple_members(true);
    ReaderStream::with_capacity(decoder, MAX_CHUNK_BYTES)
        .map_err(|error| Error::Invalid(format!("the body is not whole gzip: {error}")))
}

/// With no `path`, each part's file name is its whole path.
async fn write_form(
    file_requests: &FileRequests,
    path: &str,
    metadata: &Metadata,
    mut form: Form,
) -> Result<Vec<Value>> {
    let (mut written, mut bytes) = (Vec::new(), 0);
    while let Some(part) = form.next_part().await? {
        let name = part.file_name().filter(|_| path.is_empty()).unwrap_or(path).to_owned();
        if part.name() != Some("file") || name.is_empty() {
            return Err(ApiError::invalid("each part must be named \"file\", and have a path"));
        }
        let listing = describe(file_requests.write(&name, metadata, form.pieces_of(part)).await?);
        bytes += listing.to_string().len() + 256;
        if bytes > MAX_PATHS_BYTES {
            return Err(ApiError::invalid(format!(
                "it has too many files; it ended after {name:?}"
            )));
        }
        written.push(listing);
    }
    Ok(written)
}

/// Any further field would break an old SDK, which sends no metadata.
fn describe(Described { listing, metadata }: Described) -> Value {
    let mut described =
        json!({"name": name_of(&listing.entry.path), "type": "file", "path": listing.entry.path});
    if !metadata.is_empty() {
        described["metadata"] = json!(metadata);
    }
    described
}

/// Each header `X-Metadata-KEY` gives one entry.
fn metadata(headers: &HeaderMap) -> Result<Metadata> {
    let (mut all, mut bytes) = (Metadata::new(), 0);
    for (key, value) in headers
        .iter()
        .filter_map(|(name, value)| Some((name.as_str().strip_prefix("x-metadata-")?, value)))
    {
        let value = value.to_str().map_err(|_| {
            ApiError::invalid(format!("the metadata {key:?} is not printable ASCII"))
        })?;
        let name_bytes = METADATA_PREFIX.len() + key.len();
        bytes += name_bytes + value.len();
        if key.is_empty() || name_bytes > MAX_ATTRIBUTE_NAME_BYTES || bytes > MAX_METADATA_BYTES {
            let most = MAX_ATTRIBUTE_NAME_BYTES - METADATA_PREFIX.len();
            return Err(ApiError::invalid(format!(
                "metadata may take {MAX_METADATA_BYTES} bytes, with keys of 1 to {most}"
            )));
        }
        all.insert(key.into(), value.into());
    }
    Ok(all)
}
