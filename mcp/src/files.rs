//! The tools for files. The comments on fields are what a model reads.

use anyhow::{Result, bail, ensure};
use kindling_client::model::{Chunk, FileKind, RunCommand};
use kindling_client::{Client, Place};
use rmcp::schemars::{self, JsonSchema};
use serde::{Deserialize, Serialize};

const DEFAULT_READ_BYTES: usize = 32 << 10;
const MAX_READ_BYTES: usize = 256 << 10;

/// The longest character of UTF-8.
const MIN_READ_BYTES: usize = 4;

#[derive(Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(inline)]
enum Encoding {
    #[default]
    Text,
    Base64,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Read {
    sandbox_id: String,
    path: String,
    /// The first byte to read, 0 by default.
    offset: Option<u64>,
    /// The most to read: 32768 by default, and at most 262144.
    max_bytes: Option<usize>,
}

#[derive(Serialize, JsonSchema)]
pub struct Content {
    content: String,
    /// It is base64 if the content is not UTF-8.
    encoding: Encoding,
    /// Of the whole file.
    size_bytes: u64,
    /// Whether the file goes on after this.
    truncated: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    next_offset: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    note: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Write {
    sandbox_id: String,
    path: String,
    content: String,
    /// How content is written in this call.
    #[serde(default)]
    encoding: Encoding,
}

#[derive(Serialize, JsonSchema)]
pub struct Written {
    path: String,
    size_bytes: u64,
}

pub async fn read(
    client: &Client,
    Read { sandbox_id, path, offset, max_bytes }: Read,
) -> Result<Content> {
    let (offset, most) = (
        offset.unwrap_or(0),
        max_bytes.unwrap_or(DEFAULT_READ_BYTES).clamp(MIN_READ_BYTES, MAX_READ_BYTES),
    );
    let file = client.stat(Place::new(&sandbox_id, &path), true).await?;
    ensure!(
        file.kind == FileKind::File,
        "{path} is not a regular file; use run_command, such as with ls"
    );
    let mut bytes =
        read_range(client, Place::new(&sandbox_id, &file.path), offset, most + 1).await?;
    let truncated = bytes.len() > most;
    bytes.truncate(most);
    // A character that the limit has split is left to the next call.
    if let Err(error) = str::from_utf8(&bytes)
        && truncated
        && error.error_len().is_none()
    {
        bytes.truncate(error.valid_up_to());
    }
    let (end, size_bytes) = (offset + bytes.len() as u64, file.size_bytes);
    let (content, encoding) = match Chunk::new(bytes) {
        Chunk::Text(text) => (text, Encoding::Text),
        Chunk::Base64(text) => (text, Encoding::Base64),
    };
    let note = truncated.then(|| format!("The file was cut: this is bytes {offset} to {end} of {size_bytes}. Pass offset={end} to read on."));
    Ok(Content {
        content,
        encoding,
        size_bytes,
        truncated,
        next_offset: truncated.then_some(end),
        note,
    })
}

/// It may return a little more than `len`.
async fn read_range(client: &Client, place: Place<'_>, offset: u64, len: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if offset == 0 {
        let mut reply = client.read_file(place).await?;
        while bytes.len() < len
            && let Some(piece) = reply.piece().await?
        {
            bytes.extend_from_slice(&piece);
        }
        return Ok(bytes);
    }
    // A download has no range.
    let (script, first) = (r#"tail -c "+$1" < "$3" | head -c "$2""#, offset.saturating_add(1));
    let command = RunCommand::argv([
        "sh",
        "-c",
        script,
        "sh",
        &first.to_string(),
        &len.to_string(),
        place.path,
    ]);
    let result = client.exec(place.sandbox, &command).await?;
    if result.stdout.is_empty() && !result.stderr.is_empty() {
        bail!(
            "cannot read {}: {}",
            place.path,
            result.stderr.chars().take(500).collect::<String>()
        );
    }
    Ok(result.stdout_base64.map_or(Chunk::Text(result.stdout), Chunk::Base64).into_bytes()?)
}

pub async fn write(
    client: &Client,
    Write { sandbox_id, path, content, encoding }: Write,
) -> Result<Written> {
    let bytes = match encoding {
        Encoding::Text => content.into_bytes(),
        Encoding::Base64 => Chunk::Base64(content).into_bytes()?,
    };
    let (sender, pieces) = tokio::sync::mpsc::channel(1);
    sender.send(Ok(bytes)).await?;
    drop(sender);
    let file = client.write_file(Place::new(&sandbox_id, &path), None, pieces).await?;
    Ok(Written { path: file.path, size_bytes: file.size_bytes })
}
