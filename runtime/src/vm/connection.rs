//! The connection to the agent, which carries a session's bytes and reconnects when it breaks.

use std::io::ErrorKind::WouldBlock;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use kindling_vmm::Dialer;
use tokio::net::UnixStream;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::session::{Request, Session, Violation};

/// How long to wait for the agent's welcome message. A restore can leave a connection half open.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// A restored guest resets its vsock connections and tells nobody, and may do so just after a new
/// one has opened. Only a write then shows that the connection is gone.
const PROBE_INTERVAL: Duration = Duration::from_millis(250);

/// The delay between connection attempts doubles from the minimum to the maximum, so that a guest
/// which keeps disconnecting costs the shard little.
const MIN_RETRY_DELAY: Duration = Duration::from_millis(1);
const MAX_RETRY_DELAY: Duration = Duration::from_millis(200);

const READ_BYTES: usize = 64 * 1024;

static ROUND_TRIPS: AtomicU64 = AtomicU64::new(0);

/// How often this process has connected to an agent, or has heard from one after writing to it.
pub fn guest_round_trips() -> u64 {
    ROUND_TRIPS.load(Relaxed)
}

/// While this exists, a silent agent does not fail its VM.
pub struct Excuse(Arc<ConnectionState>);

impl Excuse {
    pub(super) fn new(connection: &Arc<ConnectionState>) -> Self {
        connection.excuses.fetch_add(1, Relaxed);
        Self(connection.clone())
    }
}

impl Drop for Excuse {
    fn drop(&mut self) {
        self.0.excuses.fetch_sub(1, Relaxed);
    }
}

/// The state of the agent's connection, shared with the rest of the daemon.
#[derive(Default)]
pub struct ConnectionState {
    /// While the guest is paused, the daemon neither connects to it nor expects answers.
    pub is_paused: watch::Sender<bool>,
    /// How many reasons the agent has not to answer, such as that it is syncing its disk.
    pub excuses: AtomicUsize,
    /// Held from a `BeginTrim` until its `EndTrim`.
    pub trim_turn: tokio::sync::Mutex<()>,
    /// Set whenever a command or a tool is started.
    pub has_new_work: AtomicBool,
    /// Signals that the connection is dead, even if the socket reports no error.
    pub cut: Notify,
    /// The protocol version that the agent speaks, or 0 until it has answered.
    pub guest_version: AtomicU32,
}

/// Returns only if the guest breaks the protocol, with the reason.
pub async fn serve(
    mut dialer: Dialer,
    connection: &ConnectionState,
    mut first: Option<UnixStream>,
    session: &mut Session<'_>,
    requests: &mut UnboundedReceiver<Request>,
) -> String {
    let mut retry_delay = MIN_RETRY_DELAY;
    loop {
        let _ = connection.is_paused.subscribe().wait_for(|is_paused| !is_paused).await;
        let began = Instant::now();
        let stream = match first.take() {
            None => {
                ROUND_TRIPS.fetch_add(dialer.round_trips(), Relaxed);
                timeout(CONNECT_TIMEOUT, dialer.dial()).await.ok().and_then(Result::ok)
            }
            stream => stream,
        };
        if let Some(stream) = stream
            && let Err(violation) = exchange(&stream, connection, session, requests).await
        {
            return violation.to_string();
        }
        sleep_until(began + retry_delay).await;
        retry_delay = MAX_RETRY_DELAY.min(retry_delay * 2);
    }
}

/// Returns when the connection ends.
async fn exchange(
    stream: &UnixStream,
    connection: &ConnectionState,
    session: &mut Session<'_>,
    requests: &mut UnboundedReceiver<Request>,
) -> Result<(), Violation> {
    session.link.connected();
    let mut unwelcome = std::pin::pin!(sleep_until(Instant::now() + CONNECT_TIMEOUT));
    let mut has_written = false;
    loop {
        while let Ok(request) = requests.try_recv() {
            session.handle(request)?;
        }
        has_written |= !session.link.outgoing().is_empty();
        let Some(blocked) = flush(stream, session) else { return Ok(()) };
        tokio::select! {
            Some(request) = requests.recv() => session.handle(request)?,
            _ = stream.writable(), if blocked => {}
            _ = stream.readable() => {
                let Some(len) = read(stream, session) else { return Ok(()) };
                if len > 0 && std::mem::take(&mut has_written) {
                    ROUND_TRIPS.fetch_add(1, Relaxed);
                }
                session.receive()?;
                connection.guest_version.store(session.link.guest_version(), Relaxed);
                // Yield, so that a guest which sends constantly cannot starve the shard's other
                // tasks.
                tokio::task::yield_now().await;
            }
            () = connection.cut.notified() => return Ok(()),
            // A zero byte between frames means nothing.
            () = sleep(PROBE_INTERVAL), if !session.link.welcomed() && !blocked => {
                let _ = stream.try_write(&[0]);
            }
            () = &mut unwelcome, if !session.link.welcomed() => return Ok(()),
        }
    }
}

/// Returns whether bytes are left to write, or `None` if the connection has ended.
fn flush(stream: &UnixStream, session: &mut Session) -> Option<bool> {
    loop {
        let bytes = session.link.outgoing();
        if bytes.is_empty() {
            return Some(false);
        }
        match stream.try_write(bytes) {
            Ok(len) => session.link.wrote(len),
            Err(error) => return (error.kind() == WouldBlock).then_some(true),
        }
    }
}

/// Returns how many bytes came, or `None` if the connection has ended.
fn read(stream: &UnixStream, session: &mut Session) -> Option<usize> {
    let mut buffer = Vec::with_capacity(READ_BYTES);
    match stream.try_read_buf(&mut buffer) {
        Ok(len) => {
            session.link.feed(&buffer);
            (len > 0).then_some(len)
        }
        Err(error) => (error.kind() == WouldBlock).then_some(0),
    }
}
