//! The memory balloon, through which a Firecracker's guest gives its free pages back to the host.
//!
//! From 1.14 the guest reports free pages by itself. Before that the host must inflate the balloon
//! over them and deflate it again. A snapshot never holds a balloon that is meant to be inflated.

use std::time::Duration;

use anyhow::Result;
use hyper::Method;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::firecracker::Api;
use crate::program::Release;
use crate::{Kind, Vm};

/// Statistics cannot be turned on after the boot, so they are on, with the longest interval.
const STATISTICS_INTERVAL_S: u16 = u16::MAX;

const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// The guest's programs are short of memory while the balloon is inflated.
const MAX_INFLATED_TIME: Duration = Duration::from_secs(10);

/// The part of the free memory that the balloon leaves, so that the guest drops none of its cache.
const SPARE_MIB: u64 = 24;

pub fn device(release: Release) -> Value {
    let mut device = json!({"amount_mib": 0, "deflate_on_oom": true});
    match release.reports_free_pages() {
        true => device["free_page_reporting"] = true.into(),
        false => device["stats_polling_interval_s"] = STATISTICS_INTERVAL_S.into(),
    }
    device
}

/// What the guest says about its memory. It may be false.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
pub struct GuestMemory {
    #[serde(rename = "free_memory")]
    pub free_bytes: u64,
    #[serde(rename = "actual_mib")]
    balloon_mib: u64,
}

impl Vm {
    /// Whether the guest has a balloon that frees nothing until [`Self::reclaim`] is called.
    pub async fn needs_reclaims(&self) -> bool {
        let device = async { Api::connect(&self.root).await?.get::<Value>("/balloon").await };
        self.kind == Kind::Firecracker
            && device.await.is_ok_and(|device| device["free_page_reporting"] != true)
    }

    pub async fn guest_memory(&self) -> Result<GuestMemory> {
        let mut api = Api::connect(&self.root).await?;
        // A change of the interval makes Firecracker ask the guest at once.
        for seconds in [STATISTICS_INTERVAL_S - 1, STATISTICS_INTERVAL_S] {
            let interval = json!({"stats_polling_interval_s": seconds});
            api.call(Method::PATCH, "/balloon/statistics", interval).await?;
            sleep(POLL_INTERVAL).await;
        }
        api.get("/balloon/statistics").await
    }

    /// Gives the guest's free pages back to the host. It ends early once `is_wanted` is false.
    pub async fn reclaim(&self, memory: GuestMemory, is_wanted: impl Fn() -> bool) -> Result<()> {
        let (mib, began) = ((memory.free_bytes >> 20).saturating_sub(SPARE_MIB), Instant::now());
        let inflate = async {
            let mut may_be_inflated = self.may_be_inflated.lock().await;
            *may_be_inflated = true;
            self.set_balloon(mib).await?;
            drop(may_be_inflated);
            let mut api = Api::connect(&self.root).await?;
            while began.elapsed() < MAX_INFLATED_TIME
                && is_wanted()
                && api.get::<GuestMemory>("/balloon/statistics").await?.balloon_mib < mib
            {
                sleep(POLL_INTERVAL).await;
            }
            Ok(())
        };
        let inflated = inflate.await;
        drop(self.deflate_balloon().await);
        inflated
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
