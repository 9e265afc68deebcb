//! The routes by which a sandbox lasts and branches, and those for the store.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::client::{STREAM, sandbox_path, segment};
use crate::model::{
    Checkpoint, CreateCheckpoint, Drained, Fork, List, Pruned, Rollback, Sandbox, SandboxUsage,
    StoreUsage, UpdateSandbox, Wake,
};
use crate::{Client, LifeEvents, Result};

impl Client {
    pub async fn update(&self, id: &str, request: &UpdateSandbox) -> Result<Sandbox> {
        self.submit("PATCH", &sandbox_path(id), &[], request).await?.json().await
    }

    pub async fn pause(&self, id: &str) -> Result<Sandbox> {
        self.order(&format!("{}/pause", sandbox_path(id))).await
    }

    pub async fn suspend(&self, id: &str) -> Result<Sandbox> {
        self.order(&format!("{}/suspend", sandbox_path(id))).await
    }

    pub async fn wake(&self, id: &str, request: &Wake) -> Result<Sandbox> {
        self.act(id, "wake", request).await
    }

    pub async fn fork(&self, id: &str, request: &Fork) -> Result<Vec<Sandbox>> {
        self.act(id, "fork", request).await.map(|list: List<Sandbox>| list.data)
    }

    pub async fn checkpoint(&self, id: &str, request: &CreateCheckpoint) -> Result<Checkpoint> {
        self.act(id, "checkpoints", request).await
    }

    pub async fn roll_back(&self, id: &str, request: &Rollback) -> Result<Sandbox> {
        self.act(id, "rollback", request).await
    }

    /// One sandbox's, which may be gone, or all. Oldest first.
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

    /// Every change from now on: one sandbox's, or all.
    pub async fn life_events(&self, sandbox: Option<&str>) -> Result<LifeEvents> {
        let query = sandbox.map(|id| format!("?sandbox={}", segment(id))).unwrap_or_default();
        let reply = self.send("GET", &format!("/v1/events{query}"), STREAM, "").await?;
        reply.success().await.map(LifeEvents::new)
    }

    pub async fn drain(&self) -> Result<Drained> {
        self.order("/v1/drain").await
    }

    pub async fn end_drain(&self) -> Result<()> {
        self.remove("/v1/drain").await
    }

    pub async fn store_usage(&self) -> Result<StoreUsage> {
        self.get("/v1/store").await
    }

    pub async fn prune_store(&self) -> Result<Pruned> {
        self.order("/v1/store/prune").await
    }

    async fn act<T: DeserializeOwned>(
        &self,
        id: &str,
        action: &str,
        request: &impl Serialize,
    ) -> Result<T> {
        let path = format!("{}/{action}", sandbox_path(id));
        self.submit("POST", &path, &[], request).await?.json().await
    }

    async fn order<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.send("POST", path, &[], "").await?.success().await?.json().await
    }
}
