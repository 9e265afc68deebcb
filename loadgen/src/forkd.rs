//! The part of forkd's HTTP API that a load test needs. Its snapshot tags stand for templates.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use kindling_client::Client;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::oneshot;

const JSON: (&str, &str) = ("content-type", "application/json");

const COMMAND_TIMEOUT_S: u32 = 300;

/// Gets the id of a new sandbox, or the message of an error.
type Waiter = oneshot::Sender<Result<String, String>>;

#[derive(Clone)]
pub struct Forkd(Arc<Shared>);

struct Shared {
    client: Client,
    /// The creates that have not been sent, by tag.
    waiting: Mutex<HashMap<String, Vec<Waiter>>>,
    sending: tokio::sync::Mutex<()>,
    /// The process id of each sandbox that this client has made and not deleted. forkd has no
    /// metadata by which to find them.
    made: Mutex<HashMap<String, u32>>,
}

impl Forkd {
    pub fn new(url: &str, token: Option<&str>) -> Result<Self> {
        let client = token.map_or_else(|| Client::keyless(url), |it| Client::new(url, it))?;
        let (waiting, sending, made) = Default::default();
        Ok(Self(Arc::new(Shared { client, waiting, sending, made })))
    }

    pub async fn version(&self) -> Result<String> {
        let reply = self.call("GET", "/version", Value::Null).await?;
        Ok(reply["version"].as_str().context("the server is not forkd")?.into())
    }

    /// The Firecracker process of a sandbox that this client has made.
    pub fn process_id(&self, id: &str) -> Option<u32> {
        self.0.made.lock().get(id).copied()
    }

    /// Creates that are due together are sent as one request, which is forkd's way to start many
    /// sandboxes. It gives concurrent requests the same network namespace.
    pub(crate) async fn create(&self, tag: &str) -> Result<String> {
        let ((waiter, created), this, tag) = (oneshot::channel(), self.clone(), tag.to_owned());
        self.0.waiting.lock().entry(tag.clone()).or_default().push(waiter);
        tokio::spawn(async move { this.send_waiting(&tag).await });
        created.await?.map_err(|message| anyhow!(message))
    }

    /// Returns once the creates that have been sent are answered.
    pub(crate) async fn made(&self) -> Vec<String> {
        let _turn = self.0.sending.lock().await;
        self.0.made.lock().keys().cloned().collect()
    }

    async fn send_waiting(&self, tag: &str) {
        let _turn = self.0.sending.lock().await;
        let mut waiters = self.0.waiting.lock().remove(tag).unwrap_or_default();
        waiters.retain(|waiter| !waiter.is_closed());
        if waiters.is_empty() {
            return;
        }
        let created = self.create_many(tag, waiters.len()).await.map_err(|it| format!("{it:#}"));
        for (index, waiter) in waiters.into_iter().enumerate() {
            let _ = waiter.send(created.as_ref().map(|ids| ids[index].clone()).map_err(Into::into));
        }
    }

    async fn create_many(&self, tag: &str, count: usize) -> Result<Vec<String>> {
        let request = json!({"snapshot_tag": tag, "n": count, "per_child_netns": true});
        let reply = self.call("POST", "/v1/sandboxes", request).await?;
        let mut ids = Vec::new();
        for sandbox in reply.as_array().context("the reply is not a list")? {
            let id =
                sandbox["id"].as_str().filter(|id| is_plain(id)).context("an id is not valid")?;
            self.0.made.lock().insert(id.into(), sandbox["pid"].as_u64().unwrap_or(0) as u32);
            ids.push(id.into());
        }
        ensure!(ids.len() == count, "it made {} sandboxes, and not {count}", ids.len());
        Ok(ids)
    }

    /// Takes a diff snapshot, and starts children from it. Also returns the snapshot's tag.
    pub async fn fork(&self, id: &str, count: usize) -> Result<(Vec<String>, String)> {
        let tag = format!("loadgen-{:016x}", fastrand::u64(..));
        let request = json!({"tag": tag, "mode": "diff"});
        self.call("POST", &format!("/v1/sandboxes/{id}/branch"), request).await?;
        Ok((self.create_many(&tag, count).await?, tag))
    }

    pub async fn delete_snapshot(&self, tag: &str) -> Result<()> {
        self.call("DELETE", &format!("/v1/snapshots/{tag}"), Value::Null).await.map(drop)
    }

    /// Returns the output, which forkd sends only when the program has ended. Fails unless it exits
    /// with 0.
    pub(crate) async fn run(&self, id: &str, argv: &[String]) -> Result<String> {
        let request = json!({"args": argv, "timeout_secs": COMMAND_TIMEOUT_S});
        let reply = self.call("POST", &format!("/v1/sandboxes/{id}/exec"), request).await?;
        ensure!(reply["exit_code"] == 0, "the command exited with {}", reply["exit_code"]);
        Ok(reply["stdout"].as_str().unwrap_or_default().into())
    }

    pub(crate) async fn delete(&self, id: &str) -> Result<()> {
        self.0.made.lock().remove(id);
        self.call("DELETE", &format!("/v1/sandboxes/{id}"), Value::Null).await.map(drop)
    }

    async fn call(&self, method: &str, path: &str, body: Value) -> Result<Value> {
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let reply = self.0.client.send(method, path, &[JSON], body).await?;
        let (status, body) = (reply.status, reply.json::<Value>().await.unwrap_or_default());
        if !(200..300).contains(&status) {
            bail!("{status}: {}", body["error"].as_str().unwrap_or("the server gives no reason"));
        }
        Ok(body)
    }
}

/// Whether the text can be part of a URL's path as it is.
fn is_plain(text: &str) -> bool {
    text.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_".contains(&it))
}
