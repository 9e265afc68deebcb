//! A connection that speaks HTTP/1.1 or HTTP/2. Every request on it is judged on its own, and is
//! parsed and written anew, so the server reads what the gateway read.

mod drained;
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

pub use self::drained::Drained;
pub use self::headers::{HOP_HEADERS, remove_hop_headers};
use self::request::Proxy;
use crate::flow::Flow;
use crate::policy::Host;
use crate::refusal::Refusal;
use crate::socket::Stream;

/// Their names in TLS, the better one first.
pub const PROTOCOLS: [&[u8]; 2] = [b"h2", b"http/1.1"];

/// The most that is buffered for a message in one direction, and so the largest head.
const BUFFER_BYTES: usize = 64 * 1024;

/// What a guest may send ahead on one HTTP/2 connection. It is a short way off.
const WINDOW_BYTES: u32 = 256 * 1024;

const MAX_STREAMS: u32 = 100;
const IDLE_TIMEOUT: Duration = Duration::from_secs(300);

/// A refused client has this long to ask and to read the answer.
const REFUSED_TIMEOUT: Duration = Duration::from_secs(30);

/// How the requests arrive.
pub enum Channel {
    Plain,
    /// Within TLS for this host.
    Tls(Host),
    /// Within TLS that the policy does not allow.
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
    let service = service_fn(|request| proxy.clone().answer(Drained::wrap(request)));
    let connection = builder.serve_connection_with_upgrades(TokioIo::new(guest), service);
    let mut connection = std::pin::pin!(connection);
    if is_refused {
        // It is closed after one answer, so that the next try meets the policy of its time.
        let explain = async {
            tokio::select! {
                _ = &mut connection => return,
                () = proxy.has_answered.notified() => connection.as_mut().graceful_shutdown(),
            }
            let _ = connection.await;
        };
        let _ = tokio::time::timeout(REFUSED_TIMEOUT, explain).await;
    } else if connection.await.is_ok() {
        proxy.carry_websocket().await;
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
