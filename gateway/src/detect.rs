//! Detects a connection's protocol. TLS and HTTP name their host, and are returned to the caller to
//! be checked. Any other protocol is dialled here.
//!
//! A silent guest may be waiting for the server to send first, so the gateway dials for it. The
//! gateway keeps reading, so TLS or HTTP that arrives late is still checked.

use std::io;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{sleep, timeout};

use crate::flow::Flow;
use crate::policy::{Destination, Host, Traffic};
use crate::refusal::Refusal;
use crate::sniff::{Sniffed, is_web_greeting, sniff};
use crate::socket::{Peeked, Stream};

const WEB_PORTS: [u16; 2] = [80, 443];

/// How long to wait for a silent guest before dialling, in case its server sends first.
const SERVER_FIRST_DELAY: Duration = Duration::from_millis(25);

/// How long to wait before refusing a silent guest, in case it is a web client that can be told
/// why.
const WEB_CLIENT_WAIT: Duration = Duration::from_secs(3);

/// How long a web client may take to send its first bytes.
pub const FIRST_BYTES_TIMEOUT: Duration = Duration::from_secs(30);

pub enum Detected<U> {
    Tls,
    Http,
    /// Whatever is still to be read from the guest goes to this server.
    Opaque(U),
    Closed,
}

/// `dial` is awaited only for an opaque protocol that the policy allows.
pub async fn detect_protocol<U: Stream>(
    flow: &Flow,
    guest: &mut Peeked<impl Stream>,
    to: &Destination,
    dial: impl Future<Output = Result<U, Refusal>>,
) -> io::Result<Detected<U>> {
    let policy = flow.guest.policy();
    let allows = |to: &Destination, traffic| policy.evaluate(to, traffic).is_ok();
    let is_web_port = WEB_PORTS.contains(&to.port);
    let wait = match (allows(to, Traffic::Opaque), is_web_port) {
        (true, false) => SERVER_FIRST_DELAY,
        (true, true) => WEB_CLIENT_WAIT,
        (false, false) if !allows(to, Traffic::Web) => WEB_CLIENT_WAIT,
        (false, _) => FIRST_BYTES_TIMEOUT,
    };
    let mut sniffed = sniff_with_timeout(wait, guest).await?;
    if wait == SERVER_FIRST_DELAY
        && as_web::<U>(sniffed).is_none()
        && flow.admit(to, Traffic::Opaque).await.is_err()
    {
        sniffed = sniff_with_timeout(WEB_CLIENT_WAIT, guest).await?;
    }
    if let Some(web) = as_web(sniffed) {
        return Ok(web);
    }
    // A browser opens connections that it may never use.
    if guest.seen().is_empty()
        && is_web_port
        && !allows(to, Traffic::Opaque)
        && allows(to, Traffic::Web)
    {
        return Ok(Detected::Closed);
    }
    if flow.decide("tcp", to, Traffic::Opaque).await.is_err() {
        flow.reset.cancel();
        return Ok(Detected::Closed);
    }
    // On the web ports, a name's address is often a server shared with other sites. Unrecognized
    // bytes are forwarded only after the server's greeting shows that it is not a web server.
    let must_greet =
        is_web_port && !allows(&flow.to(Host::Address(to.address.into())), Traffic::Opaque);
    let detected = match dial.await {
        Ok(server) => exchange_first_bytes(guest, server, sniffed, must_greet).await?,
        Err(refusal) => Err(refusal),
    };
    match detected {
        Ok(detected) => Ok(detected),
        Err(refusal) => {
            flow.refuse("tcp", to, &refusal).await;
            Ok(Detected::Closed)
        }
    }
}

/// Relays the first bytes, until one side shows that the protocol is neither TLS nor HTTP.
async fn exchange_first_bytes<U: Stream>(
    guest: &mut Peeked<impl Stream>,
    mut server: U,
    mut sniffed: Sniffed,
    must_greet: bool,
) -> io::Result<Result<Detected<U>, Refusal>> {
    let unchecked =
        || Refusal::forbidden("a web server was sent what cannot be checked as TLS or HTTP");
    let (mut sent, mut greeting) = (0, [0; 1024]);
    while must_greet || sniffed != Sniffed::Other {
        if sniffed == Sniffed::PartialLine && !must_greet {
            server.write_all(&guest.seen()[sent..]).await?;
            server.flush().await?;
            sent = guest.seen().len();
        }
        tokio::select! {
            more = guest.peek_more(), if sniffed != Sniffed::Other => {
                sniffed = if more? { sniff(guest.seen()) } else { Sniffed::Other };
                if let Some(web) = as_web(sniffed) {
                    return Ok(if sent == 0 { Ok(web) } else { Err(unchecked()) });
                }
            }
            len = server.read(&mut greeting) => match &greeting[..len?] {
                [] => return guest.shutdown().await.map(|()| Ok(Detected::Closed)),
                greeting if is_web_greeting(greeting) => {
                    drop(server);
                    let known = timeout(FIRST_BYTES_TIMEOUT, sniff_until_known(guest)).await??;
                    let web = as_web(known).filter(|_| sent == 0);
                    return Ok(web.ok_or_else(unchecked));
                }
                greeting => {
                    guest.write_all(greeting).await?;
                    guest.flush().await?;
                    break;
                }
            },
            () = sleep(WEB_CLIENT_WAIT), if sniffed == Sniffed::Other => {
                return Ok(Err(unchecked()));
            }
        }
    }
    guest.skip(sent);
    Ok(Ok(Detected::Opaque(server)))
}

async fn sniff_with_timeout(
    time: Duration,
    guest: &mut Peeked<impl Stream>,
) -> io::Result<Sniffed> {
    timeout(time, sniff_until_known(guest)).await.unwrap_or_else(|_| Ok(sniff(guest.seen())))
}

/// Reads until the protocol is known. A stream that ends before then counts as `Other`.
async fn sniff_until_known(guest: &mut Peeked<impl Stream>) -> io::Result<Sniffed> {
    loop {
        match sniff(guest.seen()) {
            Sniffed::Undecided | Sniffed::PartialLine if guest.peek_more().await? => {}
            Sniffed::Undecided | Sniffed::PartialLine => return Ok(Sniffed::Other),
            known => return Ok(known),
        }
    }
}

fn as_web<U>(sniffed: Sniffed) -> Option<Detected<U>> {
    match sniffed {
        Sniffed::Tls => Some(Detected::Tls),
        Sniffed::Http => Some(Detected::Http),
        _ => None,
    }
}
