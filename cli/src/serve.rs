//! `kindling serve`: starts the daemon's parts, and shuts them down on a signal.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Context, Result};
use kindling_api::{Listeners, Server, Tls};
use kindling_builder::Builder;
use kindling_client::model::DEFAULT_TEMPLATE;
use kindling_runtime::{Config, Host, LogFormat, LogLevel, PoolSetting, Runtime, Shards, TlsFiles};
use kindling_snapfs::{StateDir, Store};
use tracing::Level;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::args::ServeArgs;
use crate::signals::Stop;
use crate::{AGENT, config, key, require_root, setup};

pub async fn run(state: &StateDir, args: ServeArgs) -> Result<()> {
    let mut config = config::load(&args.host)?;
    config.listen = args.listen.unwrap_or(config.listen);
    config.pools.extend(args.pool.map(|size| (DEFAULT_TEMPLATE.into(), PoolSetting::Fixed(size))));
    config.refills_on_resize = args.refill_on_resize;
    let files = args.tls_certificate.zip(args.tls_key);
    config.tls = files.map(|(certificate, key)| TlsFiles { certificate, key }).or(config.tls);
    config.check()?;
    require_root("serve")?;
    let tls = config.tls.as_ref().map(Tls::load).transpose()?;
    let _log = start_log(&config);

    let store = Store::open(state.lock()?)?;
    setup::complete_kernel(&store);
    let shards = Shards::start(config.shards)?;
    let listeners = Listeners::bind(&config.listen, &shards).with_context(|| {
        format!("cannot listen on {} (--listen picks another address)", config.listen)
    })?;
    let key = key::for_daemon(state)?;
    let mut stop = Stop::listen()?;
    let (host, recovered) = Host::open(store, config, AGENT)?;
    let start = async {
        let runtime = Runtime::start(host.clone(), recovered, &shards).await?;
        Ok((Builder::open(&runtime)?, runtime))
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
    if let Err(error) = announce(state, listeners.address(), tls.as_ref()) {
        tracing::warn!("local clients will need KINDLING_URL: {error}");
    }
    tracing::info!("listening on {}", listeners.address());
    if tls.is_none() && !listeners.address().ip().is_loopback() {
        tracing::warn!(
            "keys and secrets will cross the network unencrypted; see --tls-certificate"
        );
    }
    let server = Server::start(listeners, &shards, runtime.clone(), builder.clone(), key, tls);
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

/// A thread writes the log, and lines are dropped rather than block a shard. Dropping the guard
/// flushes the log.
fn start_log(config: &Config) -> WorkerGuard {
    let (writer, guard) =
        NonBlockingBuilder::default().buffered_lines_limit(4096).finish(std::io::stderr());
    let log = tracing_subscriber::fmt().with_writer(writer).with_target(false);
    // Libraries would log each frame of a guest's traffic.
    let only_own = Targets::new().with_target("kindling", Level::DEBUG);
    let log = log.with_max_level(match config.log_level {
        LogLevel::Debug => Level::DEBUG,
        LogLevel::Info => Level::INFO,
        LogLevel::Warn => Level::WARN,
    });
    match config.log_format {
        LogFormat::Text => log.finish().with(only_own).init(),
        LogFormat::Json => log.json().flatten_event(true).finish().with(only_own).init(),
    }
    guard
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
