//! The routes for volumes, customer keys and backups.

use crate::client::segment;
use crate::model::{
    Backup, CreateBackup, CreateVolume, CustomerKey, SetCustomerKey, UpdateVolume, Volume,
};
use crate::{Client, Result};

impl Client {
    pub async fn create_volume(&self, request: &CreateVolume) -> Result<Volume> {
        self.submit("POST", "/v1/volumes", &[], request).await?.json().await
    }

    /// Oldest first.
    pub async fn volumes(&self) -> Result<Vec<Volume>> {
        self.list("/v1/volumes", &[], usize::MAX).await
    }

    pub async fn volume(&self, name: &str) -> Result<Volume> {
        self.get(&volume_path(name)).await
    }

    pub async fn update_volume(&self, name: &str, request: &UpdateVolume) -> Result<Volume> {
        self.submit("PATCH", &volume_path(name), &[], request).await?.json().await
    }

    pub async fn delete_volume(&self, name: &str) -> Result<()> {
        self.remove(&volume_path(name)).await
    }

    /// Returns once what the tenant has stored is sealed.
    pub async fn set_customer_key(
        &self,
        tenant: &str,
        key: &SetCustomerKey,
    ) -> Result<CustomerKey> {
        self.submit("PUT", &key_path(tenant), &[], key).await?.json().await
    }

    pub async fn customer_key(&self, tenant: &str) -> Result<CustomerKey> {
        self.get(&key_path(tenant)).await
    }

    pub async fn rotate_customer_key(&self, tenant: &str) -> Result<CustomerKey> {
        self.post_empty(&format!("{}/rotate", key_path(tenant))).await
    }

    pub async fn back_up(&self, request: &CreateBackup) -> Result<Backup> {
        self.submit("POST", "/v1/backups", &[], request).await?.json().await
    }
}

pub(crate) fn volume_path(name: &str) -> String {
    format!("/v1/volumes/{}", segment(name))
}

fn key_path(tenant: &str) -> String {
    format!("/v1/tenants/{}/key", segment(tenant))
}
