//! One method for each route.

use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::http::Server;
use crate::model::{
    CommandResult, CreateSandbox, List, Pool, ResizePool, RunCommand, RunOnce, Sandbox, Status,
};
use crate::{Events, Reply, Result};

const STREAM: &[(&str, &str)] = &[("accept", "text/event-stream")];

/// Clones share their connections.
#[derive(Clone)]
pub struct Client(Arc<Server>);

impl Client {
    pub fn new(url: &str, key: &str) -> Result<Self> {
        Ok(Self(Arc::new(Server::new(url, key)?)))
    }

    /// Sends any request, and returns the reply whatever its status.
    pub async fn send(
        &self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: impl Into<Vec<u8>>,
    ) -> Result<Reply> {
        self.0.send(method, path, headers, body.into()).await
    }

    pub async fn health(&self) -> Result<()> {
        self.send("GET", "/healthz", &[], "").await?.success().await?.bytes().await.map(drop)
    }

    pub async fn status(&self) -> Result<Status> {
        self.get("/v1/status").await
    }

    pub async fn create(&self, request: &CreateSandbox) -> Result<Sandbox> {
        self.submit("POST", "/v1/sandboxes", &[], request).await?.json().await
    }

    /// Also returns each phase of the create that the server timed, in milliseconds.
    pub async fn create_timed(
        &self,
        request: &CreateSandbox,
    ) -> Result<(Sandbox, Vec<(String, f64)>)> {
        let reply = self.submit("POST", "/v1/sandboxes", &[], request).await?;
        let phases =
            reply.header("server-timing").unwrap_or_default().split(',').filter_map(|phase| {
                let (name, ms) = phase.trim().split_once(";dur=")?;
                Some((name.into(), ms.parse().ok()?))
            });
        let phases = phases.collect();
        Ok((reply.json().await?, phases))
    }

    pub async fn sandbox(&self, id: &str) -> Result<Sandbox> {
        self.get(&sandbox_path(id)).await
    }

    /// Every sandbox that passes the filters, such as `("state", "running")`, oldest first.
    pub async fn sandboxes(&self, filters: &[(String, String)]) -> Result<Vec<Sandbox>> {
        let (mut all, mut cursor) = (Vec::new(), None);
        loop {
            let query = form_urlencoded::Serializer::new(String::new())
                .extend_pairs(filters)
                .extend_pairs(cursor.map(|cursor| ("cursor", cursor)))
                .finish();
            let page: List<Sandbox> = self.get(&format!("/v1/sandboxes?{query}")).await?;
            all.extend(page.data);
            cursor = page.next_cursor;
            if cursor.is_none() {
                return Ok(all);
            }
        }
    }

    pub async fn delete(&self, id: &str) -> Result<()> {
        let reply = self.send("DELETE", &sandbox_path(id), &[], "").await?;
        reply.success().await?.bytes().await.map(drop)
    }

    /// Runs a command to its end.
    pub async fn exec(&self, id: &str, command: &RunCommand) -> Result<CommandResult> {
        let path = format!("{}/commands", sandbox_path(id));
        self.submit("POST", &path, &[], command).await?.json().await
    }

    pub async fn stream(&self, id: &str, command: &RunCommand) -> Result<Events> {
        let path = format!("{}/commands", sandbox_path(id));
        self.submit("POST", &path, STREAM, command).await.map(Events::new)
    }

    /// Streams a command in a sandbox of its own, which ends with it.
    pub async fn run(&self, request: &RunOnce) -> Result<Events> {
        self.submit("POST", "/v1/run", STREAM, request).await.map(Events::new)
    }

    pub async fn pools(&self) -> Result<Vec<Pool>> {
        Ok(self.get::<List<Pool>>("/v1/pools").await?.data)
    }

    pub async fn resize_pool(&self, template: &str, size: usize) -> Result<Pool> {
        let path = format!("/v1/pools/{}", segment(template));
        self.submit("PUT", &path, &[], &ResizePool { size }).await?.json().await
    }

    async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.send("GET", path, &[], "").await?.success().await?.json().await
    }

    async fn submit(
        &self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: &impl Serialize,
    ) -> Result<Reply> {
        let body = serde_json::to_vec(body).expect("requests are plain data");
        self.send(method, path, headers, body).await?.success().await
    }
}

fn sandbox_path(id: &str) -> String {
    format!("/v1/sandboxes/{}", segment(id))
}

fn segment(text: &str) -> String {
    form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>().replace('+', "%20")
}
