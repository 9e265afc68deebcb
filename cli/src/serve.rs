//! `kindling serve`: starts the daemon's parts, and shuts them down on a signal.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Context, Result, ensure};
use kindling_api::{Listeners, Server, Tls};
use kindling_client::model::DEFAULT_TEMPLATE;
use kindling_runtime::{PoolSetting, Shards};
use kindling_snapfs::{StateDir, Store};

use crate::args::ServeArgs;
use crate::signals::Stop;
use crate::{cannot_listen, config, daemon, key, log, require_root, setup};

pub async fn run(state: &StateDir, args: ServeArgs) -> Result<()> {
    let mut config = config::load(&args.host)?;
    config.listen = args.listen.unwrap_or(config.listen);
    config.pools.extend(args.pool.map(|size| (DEFAULT_TEMPLATE.into(), PoolSetting::Fixed(size))));
    config.refills_on_resize = args.refill_on_resize;
    config.tls = args.tls.files().or(config.tls);
    config.check()?;
    require_root("serve")?;
    let tls = config.tls.as_ref().map(Tls::load).transpose()?;
    let _log = log::start(&config);
    // Its sandboxes may be another node's by now.
    ensure!(
        !state.membership().exists(),
        "{} is a node's; use `kindling node`",
        state.path().display()
    );

    let store = Store::open(state.lock()?)?;
    setup::complete_kernel(&store);
    let shards = Shards::start(config.shards)?;
    let listeners =
        Listeners::bind(&config.listen, &shards).with_context(|| cannot_listen(&config.listen))?;
    let key = key::for_daemon(state)?;
    let mut stop = Stop::listen()?;
    let (runtime, builder) = daemon::start(store, config, None, &shards, &mut stop).await?;
    if let Err(error) = announce(state, listeners.address(), tls.as_ref()) {
        tracing::warn!("local clients will need KINDLING_URL: {error}");
    }
    log::listening(listeners.address(), tls.is_some());
    let server = Server::for_host(listeners, &shards, (runtime.clone(), builder.clone()), key, tls);
    let stop_all = async { _ = tokio::join!(builder.stop(), runtime.stop()) };
    if let Ok(server) = &server {
        // This does nothing unless systemd waits for it.
        let _ = sd_notify::notify(false, &[sd_notify::NotifyState::Ready]);
        stop.requested().await;
        tracing::info!("stopping; sandboxes go on, for the next daemon to adopt");
        server.stop(stop_all).await;
    } else {
        stop_all.await;
    }
    server.map(drop).context("cannot start the server")
}

/// Records the daemon's address, and how to verify its identity, for the local command line.
fn announce(state: &StateDir, mut address: SocketAddr, tls: Option<&Tls>) -> std::io::Result<()> {
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    if let Some(tls) = tls {
        std::fs::write(state.listener_certificate(), &tls.certificate)?;
    }
    let scheme = if tls.is_some() { "https" } else { "http" };
    std::fs::write(state.url(), format!("{scheme}://{address}"))
}
