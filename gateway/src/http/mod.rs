//! Proxies an HTTP/1.1 or HTTP/2 connection. Each request is checked separately, then parsed and
//! re-serialized, so the server cannot interpret it differently from the gateway.

mod drain_on_drop;
mod headers;
mod reply;
mod request;
mod upstream;

use std::sync::Arc;
use std::time::Duration;

use hyper::rt::Executor;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use tokio_util::sync::CancellationToken;

pub use self::drain_on_drop::DrainOnDrop;
pub use self::headers::remove_hop_headers;
use self::request::Proxy;
use crate::flow::Flow;
use crate::policy::Host;
use crate::refusal::Refusal;
use crate::socket::Stream;

/// The ALPN names of HTTP/2 and HTTP/1.1, in order of preference.
pub const PROTOCOLS: [&[u8]; 2] = [b"h2", b"http/1.1"];

/// The buffer limit for a message in one direction, which also limits the size of its headers.
const BUFFER_BYTES: usize = 64 * 1024;

/// The HTTP/2 flow-control window for a guest's connection. It can be small, as latency is low.
const WINDOW_BYTES: u32 = 256 * 1024;

const MAX_STREAMS: u32 = 100;
const IDLE_TIMEOUT: Duration = Duration::from_secs(300);

/// How long a refused client has to send its request and read the reply.
const REFUSED_TIMEOUT: Duration = Duration::from_secs(30);

/// How the requests arrive.
pub enum Channel {
    Plain,
    /// Inside a TLS connection to this host.
    Tls(Host),
    /// Inside a TLS connection that the policy does not allow.
    Refused(Refusal),
}

pub async fn serve(flow: &Arc<Flow>, guest: impl Stream, channel: Channel) {
    let (tasks, is_refused) =
        (Tasks(flow.reset.child_token()), matches!(channel, Channel::Refused(_)));
    let _ending = tasks.0.clone().drop_guard();
    let proxy = Arc::new(Proxy::new(flow.clone(), tasks.clone(), channel));
    let mut builder = Builder::new(tasks);
    builder
        .http1()
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_TIMEOUT)
        .max_buf_size(BUFFER_BYTES)
        .preserve_header_case(true)
        .auto_date_header(false)
        .http2()
        .max_concurrent_streams(MAX_STREAMS)
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES)
        .max_send_buf_size(BUFFER_BYTES)
        .max_header_list_size(BUFFER_BYTES as u32)
        .auto_date_header(false);
    let service = service_fn(|request| proxy.clone().answer(DrainOnDrop::wrap(request)));
    let connection = builder.serve_connection_with_upgrades(TokioIo::new(guest), service);
    let mut connection = std::pin::pin!(connection);
    if is_refused {
        // Close after one reply, so that a retry is checked against the policy in force by then.
        let explain = async {
            tokio::select! {
                _ = &mut connection => return,
                () = proxy.has_answered.notified() => connection.as_mut().graceful_shutdown(),
            }
            let _ = connection.await;
        };
        let _ = tokio::time::timeout(REFUSED_TIMEOUT, explain).await;
    } else if connection.await.is_ok() {
        proxy.relay_websocket().await;
    }
}

/// Runs hyper's background tasks until their connection ends.
#[derive(Clone)]
struct Tasks(CancellationToken);

impl<F: Future<Output: Send> + Send + 'static> Executor<F> for Tasks {
    fn execute(&self, task: F) {
        tokio::spawn(self.0.clone().run_until_cancelled_owned(task));
    }
}
