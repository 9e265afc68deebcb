//! The routes for pausing, suspending, forking and checkpointing sandboxes, and for the store.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::client::{STREAM, sandbox_path, segment};
use crate::model::{
    Checkpoint, CreateCheckpoint, Drained, Fork, List, Node, Pruned, Rollback, Sandbox,
    SandboxUsage, StoreDetails, StoreUsage, UpdateSandbox, Wake,
};
use crate::{Client, LifeEvents, Result};

impl Client {
    pub async fn update(&self, id: &str, request: &UpdateSandbox) -> Result<Sandbox> {
        self.submit("PATCH", &sandbox_path(id), &[], request).await?.json().await
    }

    pub async fn pause(&self, id: &str) -> Result<Sandbox> {
        self.post_empty(&format!("{}/pause", sandbox_path(id))).await
    }

    pub async fn suspend(&self, id: &str) -> Result<Sandbox> {
        self.post_empty(&format!("{}/suspend", sandbox_path(id))).await
    }

    pub async fn wake(&self, id: &str, request: &Wake) -> Result<Sandbox> {
        self.post_action(id, "wake", request).await
    }

    pub async fn fork(&self, id: &str, request: &Fork) -> Result<Vec<Sandbox>> {
        self.post_action(id, "fork", request).await.map(|list: List<Sandbox>| list.data)
    }

    pub async fn checkpoint(&self, id: &str, request: &CreateCheckpoint) -> Result<Checkpoint> {
        self.post_action(id, "checkpoints", request).await
    }

    pub async fn roll_back(&self, id: &str, request: &Rollback) -> Result<Sandbox> {
        self.post_action(id, "rollback", request).await
    }

    /// Lists all checkpoints, or those of one sandbox, even a deleted one. Oldest first.
    pub async fn checkpoints(&self, sandbox: Option<&str>) -> Result<Vec<Checkpoint>> {
        let filter = sandbox.map(|id| ("sandbox".into(), id.into()));
        self.list("/v1/checkpoints", filter.as_slice(), usize::MAX).await
    }

    pub async fn delete_checkpoint(&self, id: &str) -> Result<()> {
        self.remove(&format!("/v1/checkpoints/{}", segment(id))).await
    }

    pub async fn usage(&self, id: &str) -> Result<SandboxUsage> {
        self.get(&format!("{}/usage", sandbox_path(id))).await
    }

    /// Streams future lifecycle events, for one sandbox or for all.
    pub async fn life_events(&self, sandbox: Option<&str>) -> Result<LifeEvents> {
        let query = sandbox.map(|id| format!("?sandbox={}", segment(id))).unwrap_or_default();
        let reply = self.send("GET", &format!("/v1/events{query}"), STREAM, "").await?;
        reply.success().await.map(LifeEvents::new)
    }

    pub async fn drain(&self) -> Result<Drained> {
        self.post_empty("/v1/drain").await
    }

    pub async fn end_drain(&self) -> Result<()> {
        self.remove("/v1/drain").await
    }

    /// Empty unless the server is a fleet's control.
    pub async fn nodes(&self) -> Result<Vec<Node>> {
        self.list("/v1/nodes", &[], usize::MAX).await
    }

    /// Returns once the node's sandboxes have moved to other nodes.
    pub async fn drain_node(&self, id: &str) -> Result<Drained> {
        self.post_empty(&format!("/v1/nodes/{}/drain", segment(id))).await
    }

    pub async fn end_node_drain(&self, id: &str) -> Result<()> {
        self.remove(&format!("/v1/nodes/{}/drain", segment(id))).await
    }

    pub async fn store_usage(&self) -> Result<StoreUsage> {
        self.get("/v1/store").await
    }

    /// [`Self::store_usage`], with every field that the server sends.
    pub async fn store_details(&self) -> Result<StoreDetails> {
        self.get("/v1/store").await
    }

    pub async fn prune_store(&self) -> Result<Pruned> {
        self.post_empty("/v1/store/prune").await
    }

    async fn post_action<T: DeserializeOwned>(
        &self,
        id: &str,
        action: &str,
        request: &impl Serialize,
    ) -> Result<T> {
        let path = format!("{}/{action}", sandbox_path(id));
        self.submit("POST", &path, &[], request).await?.json().await
    }

    pub(crate) async fn post_empty<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.send("POST", path, &[], "").await?.success().await?.json().await
    }
}
