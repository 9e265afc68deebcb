//! The routes for running a service: usage, logs, tenants, keys and sandboxes' secrets.

use crate::client::{sandbox_path, segment};
use crate::model::{
    AdminKey, AuditDetails, KeyDetails, KeySpec, LogLine, MeteredUsage, Network, SecretNames,
};
use crate::{Client, Result};

impl Client {
    /// Takes parameters such as `("from", time)` and `("group_by", "tenant")`.
    pub async fn metered_usage(
        &self,
        parameters: &[(String, String)],
    ) -> Result<Vec<MeteredUsage>> {
        self.list("/v1/usage", parameters, usize::MAX).await
    }

    /// The sandbox may be deleted. Oldest first.
    pub async fn logs(&self, id: &str) -> Result<Vec<LogLine>> {
        self.all(&format!("{}/logs", sandbox_path(id))).await
    }

    /// [`Self::audit`], with every field that the server sends.
    pub async fn audit_details(
        &self,
        filters: &[(String, String)],
        most: usize,
    ) -> Result<Vec<AuditDetails>> {
        self.list("/v1/audit", filters, most).await
    }

    /// Replaces the list of the secrets that a sandbox has, and returns the new one.
    pub async fn set_secrets(&self, id: &str, secrets: Vec<String>) -> Result<Vec<String>> {
        let reply = self
            .submit("PUT", &format!("{}/secrets", sandbox_path(id)), &[], &SecretNames { secrets })
            .await?;
        reply.json().await.map(|names: SecretNames| names.secrets)
    }

    /// [`Self::issue_key`], with every field that the server takes.
    pub async fn issue_key_with(&self, request: &KeySpec) -> Result<KeyDetails> {
        self.submit("POST", "/v1/keys", &[], request).await?.json().await
    }

    /// [`Self::keys`], with every field that the server sends.
    pub async fn key_details(&self) -> Result<Vec<KeyDetails>> {
        self.all("/v1/keys").await
    }

    /// Returns the new key. This client's own is refused from now on.
    pub async fn rotate_admin_key(&self) -> Result<String> {
        self.post_empty("/v1/admin-key/rotate").await.map(|new: AdminKey| new.key)
    }

    pub async fn delete_tenant(&self, tenant: &str) -> Result<()> {
        self.remove(&format!("/v1/tenants/{}", segment(tenant))).await
    }

    pub async fn ceiling(&self, tenant: &str) -> Result<Network> {
        self.get(&ceiling_path(tenant)).await
    }

    pub async fn set_ceiling(&self, tenant: &str, ceiling: &Network) -> Result<Network> {
        self.submit("PUT", &ceiling_path(tenant), &[], ceiling).await?.json().await
    }

    pub async fn remove_ceiling(&self, tenant: &str) -> Result<()> {
        self.remove(&ceiling_path(tenant)).await
    }
}

fn ceiling_path(tenant: &str) -> String {
    format!("/v1/tenants/{}/network", segment(tenant))
}
