//! One method for each route. More are in the files beside this one.

use std::sync::Arc;

use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Frame;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::http::{Connector, Server};
use crate::model::{
    AuditRecord, Build, BuildSpec, BuildTemplate, CommandResult, CreateSandbox, IssueKey, Key,
    List, Network, PlacedSandbox, Pool, PoolDetails, PoolSpec, PutSecret, Quota, ResizePool,
    RunCommand, RunOnce, RunSpec, Sandbox, SandboxSpec, Secret, SecretValue, Status, Template,
    Tenant, Upload,
};
use crate::tls::Trust;
use crate::{Events, Reply, Result};

pub(crate) const STREAM: &[(&str, &str)] = &[("accept", "text/event-stream")];

/// The chunks of a streamed request body.
pub type Pieces = tokio::sync::mpsc::Receiver<std::io::Result<Vec<u8>>>;

/// Clones share their connections.
#[derive(Clone)]
pub struct Client(Arc<Server>);

impl Client {
    pub fn new(url: &str, key: &str) -> Result<Self> {
        Self::trusting(url, key, Trust::of_host)
    }

    /// `trust` is called if the URL is `https`.
    pub fn trusting(url: &str, key: &str, trust: impl FnOnce() -> Result<Trust>) -> Result<Self> {
        Ok(Self(Arc::new(Server::new(url, Some(key), trust)?)))
    }

    /// A client with no API key, for using [`Self::send`] with a server that authenticates
    /// differently.
    pub fn keyless(url: &str) -> Result<Self> {
        Ok(Self(Arc::new(Server::new(url, None, Trust::of_host)?)))
    }

    /// For Kindling's own server. It is not a part of this crate's stable interface.
    #[doc(hidden)]
    pub fn in_process(key: &str, connector: Connector) -> Result<Self> {
        let mut server = Server::new("http://localhost", Some(key), Trust::of_host)?;
        server.connector = Some(connector);
        Ok(Self(Arc::new(server)))
    }

    /// Sends any request, and returns the reply whatever its status.
    pub async fn send(
        &self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: impl Into<Vec<u8>>,
    ) -> Result<Reply> {
        let body = Full::from(body.into()).map_err(|never| match never {});
        self.0.send(method, path, headers, body.boxed_unsync()).await
    }

    /// Streams `pieces` as the request body. An error in the stream aborts the request.
    pub(crate) async fn send_pieces(
        &self,
        method: &str,
        path: &str,
        mut pieces: Pieces,
    ) -> Result<Reply> {
        let frames = futures_util::stream::poll_fn(move |cx| {
            pieces.poll_recv(cx).map_ok(|piece| Frame::data(piece.into()))
        });
        self.0
            .send(method, path, &[], StreamBody::new(frames).boxed_unsync())
            .await?
            .success()
            .await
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

    /// [`Self::create`], with every field that the server takes.
    pub async fn create_with(&self, request: &SandboxSpec) -> Result<Sandbox> {
        self.submit("POST", "/v1/sandboxes", &[], request).await?.json().await
    }

    /// Also returns each phase of the create that the server timed, in milliseconds.
    pub async fn create_timed(
        &self,
        request: &CreateSandbox,
    ) -> Result<(Sandbox, Vec<(String, f64)>)> {
        self.create_timed_with(&request.clone().into()).await
    }

    /// [`Self::create_timed`], with every field that the server takes.
    pub async fn create_timed_with(
        &self,
        request: &SandboxSpec,
    ) -> Result<(Sandbox, Vec<(String, f64)>)> {
        let reply = self.submit("POST", "/v1/sandboxes", &[], request).await?;
        let phases = reply.phases();
        Ok((reply.json().await?, phases))
    }

    pub async fn sandbox(&self, id: &str) -> Result<Sandbox> {
        self.get(&sandbox_path(id)).await
    }

    /// Every sandbox that passes the filters, such as `("state", "running")`, oldest first.
    pub async fn sandboxes(&self, filters: &[(String, String)]) -> Result<Vec<Sandbox>> {
        self.list("/v1/sandboxes", filters, usize::MAX).await
    }

    /// [`Self::sandboxes`], each with its node in a fleet.
    pub async fn placed_sandboxes(
        &self,
        filters: &[(String, String)],
    ) -> Result<Vec<PlacedSandbox>> {
        self.list("/v1/sandboxes", filters, usize::MAX).await
    }

    pub async fn delete(&self, id: &str) -> Result<()> {
        self.remove(&sandbox_path(id)).await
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

    /// Streams a command in a new sandbox, which is deleted when the command ends.
    pub async fn run(&self, request: &RunOnce) -> Result<Events> {
        self.submit("POST", "/v1/run", STREAM, request).await.map(Events::new)
    }

    /// [`Self::run`], with every field that the server takes.
    pub async fn run_with(&self, request: &RunSpec) -> Result<Events> {
        self.submit("POST", "/v1/run", STREAM, request).await.map(Events::new)
    }

    pub async fn pools(&self) -> Result<Vec<Pool>> {
        self.all("/v1/pools").await
    }

    /// [`Self::pools`], with every field that the server sends.
    pub async fn pool_details(&self) -> Result<Vec<PoolDetails>> {
        self.all("/v1/pools").await
    }

    pub async fn resize_pool(&self, template: &str, size: usize) -> Result<Pool> {
        self.resize_pool_with(template, &ResizePool { size }.into()).await
    }

    /// [`Self::resize_pool`], with every field that the server takes.
    pub async fn resize_pool_with(&self, template: &str, request: &PoolSpec) -> Result<Pool> {
        let path = format!("/v1/pools/{}", segment(template));
        self.submit("PUT", &path, &[], request).await?.json().await
    }

    pub async fn templates(&self) -> Result<Vec<Template>> {
        self.all("/v1/templates").await
    }

    pub async fn delete_template(&self, name: &str) -> Result<()> {
        self.remove(&format!("/v1/templates/{}", segment(name))).await
    }

    pub async fn upload(&self, pieces: Pieces) -> Result<Upload> {
        self.send_pieces("POST", "/v1/uploads", pieces).await?.json().await
    }

    /// Returns once the build is queued.
    pub async fn build_template(&self, request: &BuildTemplate) -> Result<Build> {
        self.submit("POST", "/v1/templates", &[], request).await?.json().await
    }

    /// [`Self::build_template`], with every field that the server takes.
    pub async fn build_template_with(&self, request: &BuildSpec) -> Result<Build> {
        self.submit("POST", "/v1/templates", &[], request).await?.json().await
    }

    pub async fn builds(&self) -> Result<Vec<Build>> {
        self.all("/v1/builds").await
    }

    pub async fn build(&self, id: &str) -> Result<Build> {
        self.get(&format!("/v1/builds/{}", segment(id))).await
    }

    pub async fn build_log(&self, id: &str) -> Result<Events> {
        let path = format!("/v1/builds/{}/events", segment(id));
        self.send("GET", &path, STREAM, "").await?.success().await.map(Events::new)
    }

    pub async fn cancel_build(&self, id: &str) -> Result<()> {
        self.remove(&format!("/v1/builds/{}", segment(id))).await
    }

    pub async fn set_network(&self, id: &str, network: &Network) -> Result<Network> {
        let path = format!("{}/network", sandbox_path(id));
        self.submit("PUT", &path, &[], network).await?.json().await
    }

    pub async fn put_secret(&self, name: &str, secret: &PutSecret) -> Result<()> {
        let path = format!("/v1/secrets/{}", segment(name));
        self.submit("PUT", &path, &[], secret).await?.bytes().await.map(drop)
    }

    /// Replaces a secret's value, and keeps its hosts, its header and its limits.
    pub async fn rotate_secret(
        &self,
        name: &str,
        value: SecretValue,
        scope: Option<&str>,
    ) -> Result<()> {
        let path = format!("/v1/secrets/{}?rotate=true", segment(name));
        let body = serde_json::json!({"value": value, "scope": scope});
        self.submit("PUT", &path, &[], &body).await?.bytes().await.map(drop)
    }

    pub async fn secrets(&self) -> Result<Vec<Secret>> {
        self.all("/v1/secrets").await
    }

    pub async fn delete_secret(&self, name: &str, scope: Option<&str>) -> Result<()> {
        let query = scope.map(|scope| format!("?scope={}", segment(scope))).unwrap_or_default();
        self.remove(&format!("/v1/secrets/{}{query}", segment(name))).await
    }

    /// At most `most` records that pass the filters, such as `("sandbox", id)`, newest first.
    pub async fn audit(
        &self,
        filters: &[(String, String)],
        most: usize,
    ) -> Result<Vec<AuditRecord>> {
        self.list("/v1/audit", filters, most).await
    }

    pub async fn issue_key(&self, request: &IssueKey) -> Result<Key> {
        self.submit("POST", "/v1/keys", &[], request).await?.json().await
    }

    pub async fn keys(&self) -> Result<Vec<Key>> {
        self.all("/v1/keys").await
    }

    pub async fn revoke_key(&self, id: &str) -> Result<()> {
        self.remove(&format!("/v1/keys/{}", segment(id))).await
    }

    pub async fn tenants(&self) -> Result<Vec<Tenant>> {
        self.all("/v1/tenants").await
    }

    pub async fn set_quota(&self, tenant: &str, quota: &Quota) -> Result<Tenant> {
        let path = format!("/v1/tenants/{}/quota", segment(tenant));
        self.submit("PUT", &path, &[], quota).await?.json().await
    }

    pub(crate) async fn all<T: DeserializeOwned>(&self, path: &str) -> Result<Vec<T>> {
        self.list(path, &[], usize::MAX).await
    }

    /// Follows the pagination cursor, for at most `most` items.
    pub(crate) async fn list<T: DeserializeOwned>(
        &self,
        path: &str,
        filters: &[(String, String)],
        most: usize,
    ) -> Result<Vec<T>> {
        let (mut all, mut cursor) = (Vec::new(), None);
        loop {
            let query = form_urlencoded::Serializer::new(String::new())
                .extend_pairs(filters)
                .extend_pairs(cursor.map(|cursor| ("cursor", cursor)))
                .finish();
            let page: List<T> = self.get(format!("{path}?{query}").trim_end_matches('?')).await?;
            all.extend(page.data);
            cursor = page.next_cursor;
            if cursor.is_none() || all.len() >= most {
                all.truncate(most);
                return Ok(all);
            }
        }
    }

    pub(crate) async fn remove(&self, path: &str) -> Result<()> {
        self.send("DELETE", path, &[], "").await?.success().await?.bytes().await.map(drop)
    }

    pub(crate) async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.send("GET", path, &[], "").await?.success().await?.json().await
    }

    pub(crate) async fn submit(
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

pub(crate) fn sandbox_path(id: &str) -> String {
    format!("/v1/sandboxes/{}", segment(id))
}

pub(crate) fn segment(text: &str) -> String {
    form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>().replace('+', "%20")
}
