//! The memory balloon, through which a Firecracker's guest gives its free pages back to the host.
//!
//! From 1.14 the guest reports free pages by itself. Before that the host must inflate the balloon
//! over them and deflate it again. A snapshot never holds a balloon that is meant to be inflated.

use anyhow::Result;
use hyper::Method;
use serde_json::{Value, json};

use crate::firecracker::Api;
use crate::{Kind, Vm};

impl Vm {
    /// Whether the guest has a balloon that frees nothing until it is inflated.
    pub async fn needs_inflations(&self) -> bool {
        let device = async { Api::connect(&self.root).await?.get::<Value>("/balloon").await };
        self.kind == Kind::Firecracker
            && device.await.is_ok_and(|device| device["free_page_reporting"] != true)
    }

    /// Returns at once. The guest then gives the host this much memory, at its own pace.
    pub async fn inflate_balloon(&self, mib: u64) -> Result<()> {
        let mut may_be_inflated = self.may_be_inflated.lock().await;
        *may_be_inflated = true;
        self.set_balloon(mib).await
    }

    /// The balloon stays deflated while the result is held.
    pub async fn deflate_balloon(&self) -> impl Sized {
        let mut may_be_inflated = self.may_be_inflated.lock().await;
        if *may_be_inflated {
            // This fails if an adopted guest has no balloon.
            let _ = self.set_balloon(0).await;
            *may_be_inflated = false;
        }
        may_be_inflated
    }

    async fn set_balloon(&self, mib: u64) -> Result<()> {
        let mut api = Api::connect(&self.root).await?;
        api.call(Method::PATCH, "/balloon", json!({"amount_mib": mib})).await
    }
}
