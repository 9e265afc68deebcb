//! The tools for whole sandboxes. The comments on fields are what a model reads.

use std::collections::BTreeMap;

use anyhow::Result;
use kindling_client::Client;
use kindling_client::model::{
    self, CreateCheckpoint, CreatePreview, List, Network, Rollback, SandboxSpec,
};
use rmcp::schemars::{self, JsonSchema};
use serde::{Deserialize, Serialize};

type Pairs = BTreeMap<String, String>;

/// A listing shows this much of each label.
const MAX_LABEL_CHARS: usize = 100;
const MAX_LABELS: usize = 8;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Create {
    /// By default `base`: Debian with Python, pip, git and curl.
    template: Option<String>,
    /// Start from this checkpoint, with its files and processes, in place of a template.
    checkpoint_id: Option<String>,
    /// The hosts that it may reach, such as `example.com`, `*.example.com`, or `*` for the internet. By default it has no network.
    allow: Option<Vec<String>>,
    /// The names of stored credentials to add to its requests. Their values never enter the sandbox.
    secrets: Option<Vec<String>>,
    /// Environment variables for every command.
    env: Option<Pairs>,
    /// Labels of your own.
    metadata: Option<Pairs>,
    /// Delete the sandbox after this many seconds. By default it stays until it is deleted.
    ttl_s: Option<u64>,
    vcpus: Option<u8>,
    memory_mib: Option<u32>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct One {
    sandbox_id: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Page {
    /// The `next_cursor` of the last result.
    cursor: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Expose {
    sandbox_id: String,
    port: u16,
    /// How many seconds the URL works, 3600 by default.
    ttl_s: Option<u64>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Checkpoint {
    sandbox_id: String,
    checkpoint_id: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OneCheckpoint {
    checkpoint_id: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Fork {
    sandbox_id: String,
    /// How many copies, 1 by default.
    count: Option<usize>,
}

#[derive(Serialize, JsonSchema)]
pub struct Sandbox {
    sandbox_id: String,
    /// One that is paused or suspended wakes by itself when it is used.
    state: String,
    template: String,
    metadata: Pairs,
    #[serde(skip_serializing_if = "Option::is_none")]
    failure: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct Sandboxes {
    sandboxes: Vec<Sandbox>,
    /// Set if there are more.
    #[serde(skip_serializing_if = "Option::is_none")]
    next_cursor: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct Link {
    url: String,
    expires_at: String,
}

impl From<model::Sandbox> for Sandbox {
    fn from(model::Sandbox { id, state, template, metadata, failure, .. }: model::Sandbox) -> Self {
        let shorten = |text: String| match text.char_indices().nth(MAX_LABEL_CHARS) {
            Some((end, _)) => format!("{}[cut]", &text[..end]),
            None => text,
        };
        let more = metadata
            .len()
            .checked_sub(MAX_LABELS + 1)
            .map(|count| ("[cut]".into(), format!("{} more labels", count + 1)));
        let metadata = metadata
            .into_iter()
            .take(MAX_LABELS)
            .map(|(key, value)| (shorten(key), shorten(value)))
            .chain(more)
            .collect();
        Self {
            sandbox_id: id,
            state: format!("{state:?}").to_lowercase(),
            template,
            metadata,
            failure,
        }
    }
}

pub async fn create(client: &Client, request: Create) -> Result<Sandbox> {
    let Create {
        template,
        checkpoint_id: checkpoint,
        allow,
        secrets,
        env,
        metadata,
        ttl_s,
        vcpus,
        memory_mib,
    } = request;
    let network = allow.map(|allow| Network { allow, ..Network::default() });
    let spec = SandboxSpec {
        template,
        checkpoint,
        network,
        secrets,
        env,
        metadata,
        ttl_s,
        vcpus,
        memory_mib,
        ..SandboxSpec::default()
    };
    Ok(client.create_with(&spec).await?.into())
}

pub async fn list(client: &Client, Page { cursor }: Page) -> Result<Sandboxes> {
    let query = form_urlencoded::Serializer::new(String::new())
        .append_pair("limit", "50")
        .extend_pairs(cursor.map(|it| ("cursor", it)))
        .finish();
    let page: List<model::Sandbox> = client
        .send("GET", &format!("/v1/sandboxes?{query}"), &[], "")
        .await?
        .success()
        .await?
        .json()
        .await?;
    Ok(Sandboxes {
        sandboxes: page.data.into_iter().map(Into::into).collect(),
        next_cursor: page.next_cursor,
    })
}

pub async fn delete(client: &Client, One { sandbox_id }: One) -> Result<String> {
    client.delete(&sandbox_id).await?;
    Ok(format!("Deleted {sandbox_id}."))
}

pub async fn expose(client: &Client, Expose { sandbox_id, port, ttl_s }: Expose) -> Result<Link> {
    let preview = client.preview(&sandbox_id, &CreatePreview { port, ttl_s }).await?;
    Ok(Link { url: preview.url, expires_at: preview.expires_at.to_string() })
}

pub async fn checkpoint(client: &Client, One { sandbox_id }: One) -> Result<Checkpoint> {
    let made = client.checkpoint(&sandbox_id, &CreateCheckpoint::default()).await?;
    Ok(Checkpoint { sandbox_id: made.sandbox_id, checkpoint_id: made.id })
}

pub async fn restore(
    client: &Client,
    Checkpoint { sandbox_id, checkpoint_id }: Checkpoint,
) -> Result<Sandbox> {
    Ok(client
        .roll_back(&sandbox_id, &Rollback { checkpoint: checkpoint_id, disk_only: None })
        .await?
        .into())
}

pub async fn delete_checkpoint(
    client: &Client,
    OneCheckpoint { checkpoint_id }: OneCheckpoint,
) -> Result<String> {
    client.delete_checkpoint(&checkpoint_id).await?;
    Ok(format!("Deleted {checkpoint_id}."))
}

pub async fn fork(client: &Client, Fork { sandbox_id, count }: Fork) -> Result<Sandboxes> {
    let children = client.fork(&sandbox_id, &model::Fork { count, metadata: None }).await?;
    Ok(Sandboxes { sandboxes: children.into_iter().map(Into::into).collect(), next_cursor: None })
}
