//! A daemon's log.

use std::net::SocketAddr;

use kindling_runtime::{Config, LogFormat, LogLevel};
use tracing::Level;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// A thread writes the log, and lines are dropped rather than block a shard. Dropping the guard
/// flushes the log.
pub fn start(config: &Config) -> WorkerGuard {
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

pub fn listening(address: SocketAddr, has_tls: bool) {
    tracing::info!("listening on {address}");
    if !has_tls && !address.ip().is_loopback() {
        tracing::warn!(
            "keys and secrets will cross the network unencrypted; see --tls-certificate"
        );
    }
}
