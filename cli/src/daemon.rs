//! Starts the parts that one host and a node both have.

use std::sync::Arc;

use anyhow::Result;
use kindling_builder::Builder;
use kindling_runtime::fleet::Membership;
use kindling_runtime::{Config, Host, Runtime, Shards};
use kindling_snapfs::Store;

use crate::AGENT;
use crate::signals::Stop;

pub async fn start(
    store: Store,
    config: Config,
    membership: Option<Membership>,
    shards: &Shards,
    stop: &mut Stop,
) -> Result<(Arc<Runtime>, Arc<Builder>)> {
    let (host, recovered) = Host::open(store, config, AGENT)?;
    let start = async {
        let runtime = Runtime::start(host.clone(), recovered, shards, membership).await?;
        Ok((Builder::open(&runtime).await?, runtime))
    };
    let (builder, runtime) = match stop.run_until_stopped(start).await {
        Ok(started) => started,
        Err(error) => {
            host.close().await;
            return Err(error);
        }
    };
    let status = runtime.status();
    let (vmm, version, accelerator) = (status.vmm, status.vmm_version, status.accelerator);
    tracing::info!("using {vmm} {version} on {accelerator}, because {}", status.vmm_reason);
    if let Some(warning) = host.program().warning() {
        tracing::warn!("{warning}");
    }
    Ok((runtime, builder))
}
