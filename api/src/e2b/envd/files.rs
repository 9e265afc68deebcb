//! Downloads and uploads, by token or by a signed URL.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use async_compression::tokio::bufread::GzipDecoder;
use axum::Json;
use axum::body::Body;
use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method};
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt};
use jiff::Timestamp;
use kindling_runtime::{Errands, Error};
use kindling_wire::MAX_CHUNK_BYTES;
use kindling_wire::tool::Listing;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use tokio_util::io::{ReaderStream, StreamReader};

use super::filesystem::name_of;
use super::{Guest, unauthorized};
use crate::e2b::errors::unsupported;
use crate::e2b::names::{Purpose, header};
use crate::error::{ApiError, Result};
use crate::routes::download as send_file;
use crate::{App, query, streams};

/// Of what the parser of a form may hold, and of the paths in one reply.
const MAX_HELD_BYTES: usize = 1 << 20;

pub struct Transfer {
    guest: Guest,
    path: String,
}

impl FromRequestParts<Arc<App>> for Transfer {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> Result<Self> {
        let (mut path, mut user, mut signature, mut expiry) = (String::new(), None, None, None);
        query::read(parts.uri.query().map(Into::into), |name, text| {
            match name {
                "path" => path = text,
                "username" => user = Some(text),
                "signature" => signature = Some(text),
                "signature_expiration" => {
                    expiry = Some(text.parse().map_err(|_| "it must be a Unix time")?)
                }
                _ => {
                    return Err("expected path, username, signature or signature_expiration".into());
                }
            }
            Ok(())
        })?;
        let id = match signature {
            None => Guest::from_request_parts(parts, app).await?.id,
            Some(signature) => {
                let operation = if parts.method == Method::POST { "write" } else { "read" };
                let signed = format!("{path}:{operation}:{}:", user.as_deref().unwrap_or_default());
                signer(app, &signed, expiry, &signature)?
            }
        };
        Ok(Self { guest: Guest::new(app, id, user)?, path })
    }
}

/// The URL names no sandbox, so each one's token is tried.
fn signer(app: &App, signed: &str, expiry: Option<i64>, signature: &str) -> Result<String> {
    let digest =
        signature.strip_prefix("v1_").and_then(|it| BASE64_STANDARD_NO_PAD.decode(it).ok());
    let (start, end) =
        (Sha256::new_with_prefix(signed), expiry.map(|it| format!(":{it}")).unwrap_or_default());
    let fits = |id: &String| {
        let own = start
            .clone()
            .chain_update(app.e2b.tokens.issue(Purpose::Access, id))
            .chain_update(&end);
        digest.as_ref().is_some_and(|digest| own.finalize()[..].ct_eq(digest).into())
    };
    match app.runtime.sandbox_ids().into_iter().find(fits) {
        None => Err(unauthorized("the signature is wrong, or its sandbox is gone")),
        Some(_) if expiry.is_some_and(|it| it < Timestamp::now().as_second()) => {
            Err(unauthorized("signature is already expired"))
        }
        Some(id) => Ok(id),
    }
}

pub async fn download(Transfer { guest, path }: Transfer) -> Result<Response> {
    let (tool, len) = guest.errands().await?.read(&path).await?;
    Ok(send_file("application/octet-stream", tool, len))
}

pub async fn upload(
    transfer: Result<Transfer>,
    headers: HeaderMap,
    body: Body,
) -> Result<Json<Vec<Value>>> {
    // A refusal too must wait for the body.
    let (pieces, Transfer { guest, path }) = (streams::pieces(body), transfer?);
    let errands = guest.errands().await?;
    let boundary = header(&headers, "content-type").and_then(|it| multer::parse_boundary(it).ok());
    let written = match (boundary, header(&headers, "content-encoding")) {
        (Some(boundary), None) => {
            return write_form(&errands, &path, boundary, pieces).await.map(Json);
        }
        (None, _) if path.is_empty() => return Err(ApiError::invalid("path is missing, or empty")),
        (None, None | Some("identity")) => errands.write(&path, pieces).await?,
        (None, Some("gzip")) => errands.write(&path, gunzip(pieces)).await?,
        (_, Some(other)) => {
            return Err(unsupported(format!("this upload in the encoding {other:?}")));
        }
    };
    Ok(Json(vec![describe(written)]))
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
    errands: &Errands,
    path: &str,
    boundary: String,
    pieces: impl Stream<Item = kindling_runtime::Result<Bytes>> + Send + 'static,
) -> Result<Vec<Value>> {
    // The parser holds all that it is given until it finds a boundary, or the end of a head.
    let held = Arc::new(AtomicUsize::new(0));
    let given = held.clone();
    let metered = pieces.map(move |piece| {
        let len = piece.as_ref().map_or(0, Bytes::len);
        match given.fetch_add(len, Relaxed) < MAX_HELD_BYTES {
            true => piece,
            false => Err(Error::Invalid("a part's head does not end".into())),
        }
    });
    let broken = |error| Error::Invalid(format!("the form cannot be read: {error}"));
    let (mut form, mut written, mut bytes) =
        (multer::Multipart::new(metered, boundary), Vec::new(), 0);
    while let Some(part) = form.next_field().await.map_err(broken)? {
        let name = part.file_name().filter(|_| path.is_empty()).unwrap_or(path).to_owned();
        bytes += name.len() + 64;
        if part.name() != Some("file") || name.is_empty() || bytes > MAX_HELD_BYTES {
            let message =
                "each part is named \"file\" and has a path, and their paths fit in 1 MiB";
            return Err(ApiError::invalid(message));
        }
        let pieces = part.map_err(broken).inspect(|_| held.store(0, Relaxed));
        written.push(describe(errands.write(&name, pieces).await?));
    }
    Ok(written)
}

/// Any further field would break an old SDK.
fn describe(Listing { entry, .. }: Listing) -> Value {
    json!({"name": name_of(&entry.path), "type": "file", "path": entry.path})
}
