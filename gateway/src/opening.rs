//! Finds out what a connection is. TLS and HTTP name their host, and are handed back to be checked.
//! Any other protocol is dialled here.
//!
//! A silent guest may be waiting for the server to speak first, so the gateway dials for it. It
//! goes on listening, though: TLS or HTTP that comes late is checked like any other.

use std::io;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{sleep, timeout};

use crate::flow::Flow;
use crate::policy::{Destination, Host, Traffic};
use crate::refusal::Refusal;
use crate::sniff::{Speech, is_web_greeting, sniff};
use crate::socket::{Peeked, Stream};

const WEB_PORTS: [u16; 2] = [80, 443];

/// How long a silent guest waits for its server's greeting.
const BRIEF: Duration = Duration::from_millis(25);

/// How long it waits to be refused, in case it is a web client that can be told why.
const SHORT: Duration = Duration::from_secs(3);

/// How long a web client may take over its first bytes.
pub const LONG: Duration = Duration::from_secs(30);

pub enum Opening<U> {
    Tls,
    Http,
    /// Whatever is still to be read from the guest goes to this server.
    Opaque(U),
    Closed,
}

/// `dial` is awaited only for an opaque protocol that the policy allows.
pub async fn hear<U: Stream>(
    flow: &Flow,
    guest: &mut Peeked<impl Stream>,
    to: &Destination,
    dial: impl Future<Output = Result<U, Refusal>>,
) -> io::Result<Opening<U>> {
    let policy = flow.guest.policy();
    let allows = |to: &Destination, traffic| policy.judge(to, traffic).is_ok();
    let is_web_port = WEB_PORTS.contains(&to.port);
    let patience = match (allows(to, Traffic::Opaque), is_web_port) {
        (true, false) => BRIEF,
        (true, true) => SHORT,
        (false, false) if !allows(to, Traffic::Web) => SHORT,
        (false, _) => LONG,
    };
    let mut speech = listen_for(patience, guest).await?;
    if patience == BRIEF
        && as_web::<U>(speech).is_none()
        && flow.admit(to, Traffic::Opaque).await.is_err()
    {
        speech = listen_for(SHORT, guest).await?;
    }
    if let Some(web) = as_web(speech) {
        return Ok(web);
    }
    // A browser opens connections that it may never use.
    if guest.seen().is_empty()
        && is_web_port
        && !allows(to, Traffic::Opaque)
        && allows(to, Traffic::Web)
    {
        return Ok(Opening::Closed);
    }
    if flow.decide("tcp", to, Traffic::Opaque).await.is_err() {
        flow.reset.cancel();
        return Ok(Opening::Closed);
    }
    // On these ports a name's address is often a web server that other sites share. It gets no
    // byte that the gateway has not understood, unless it shows by a greeting that it is not one.
    let must_greet =
        is_web_port && !allows(&flow.to(Host::Address(to.address.into())), Traffic::Opaque);
    let opening = match dial.await {
        Ok(server) => introduce(guest, server, speech, must_greet).await?,
        Err(refusal) => Err(refusal),
    };
    match opening {
        Ok(opening) => Ok(opening),
        Err(refusal) => {
            flow.refuse("tcp", to, &refusal).await;
            Ok(Opening::Closed)
        }
    }
}

/// Carries the first bytes, until one side has shown that the protocol is not the web's.
async fn introduce<U: Stream>(
    guest: &mut Peeked<impl Stream>,
    mut server: U,
    mut speech: Speech,
    must_greet: bool,
) -> io::Result<Result<Opening<U>, Refusal>> {
    let unchecked =
        || Refusal::forbidden("a web server was sent what cannot be checked as TLS or HTTP");
    let (mut sent, mut greeting) = (0, [0; 1024]);
    while must_greet || speech != Speech::Other {
        if speech == Speech::Text && !must_greet {
            server.write_all(&guest.seen()[sent..]).await?;
            server.flush().await?;
            sent = guest.seen().len();
        }
        tokio::select! {
            more = guest.peek_more(), if speech != Speech::Other => {
                speech = if more? { sniff(guest.seen()) } else { Speech::Other };
                if let Some(web) = as_web(speech) {
                    return Ok(if sent == 0 { Ok(web) } else { Err(unchecked()) });
                }
            }
            len = server.read(&mut greeting) => match &greeting[..len?] {
                [] => return guest.shutdown().await.map(|()| Ok(Opening::Closed)),
                greeting if is_web_greeting(greeting) => {
                    drop(server);
                    let web = as_web(timeout(LONG, listen(guest)).await??).filter(|_| sent == 0);
                    return Ok(web.ok_or_else(unchecked));
                }
                greeting => {
                    guest.write_all(greeting).await?;
                    guest.flush().await?;
                    break;
                }
            },
            () = sleep(SHORT), if speech == Speech::Other => return Ok(Err(unchecked())),
        }
    }
    guest.skip(sent);
    Ok(Ok(Opening::Opaque(server)))
}

async fn listen_for(time: Duration, guest: &mut Peeked<impl Stream>) -> io::Result<Speech> {
    timeout(time, listen(guest)).await.unwrap_or_else(|_| Ok(sniff(guest.seen())))
}

/// Reads until the protocol is known. What ends before that is none of the web's.
async fn listen(guest: &mut Peeked<impl Stream>) -> io::Result<Speech> {
    loop {
        match sniff(guest.seen()) {
            Speech::Unheard | Speech::Text if guest.peek_more().await? => {}
            Speech::Unheard | Speech::Text => return Ok(Speech::Other),
            known => return Ok(known),
        }
    }
}

fn as_web<U>(speech: Speech) -> Option<Opening<U>> {
    match speech {
        Speech::Tls => Some(Opening::Tls),
        Speech::Http => Some(Opening::Http),
        _ => None,
    }
}
