//! A guest's TCP connection, from its accept to the protocol that serves it.

use std::io;
use std::sync::Arc;

use kindling_netfast::DNS_PORT;
use socket2::SockRef;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use crate::detect::{Detected, FIRST_BYTES_TIMEOUT, detect_protocol};
use crate::flow::Flow;
use crate::guest::Guest;
use crate::hello::{Hello, HelloReader};
use crate::http::{self, Channel};
use crate::policy::{Destination, Host, Traffic};
use crate::refusal::Refusal;
use crate::socket::{Peeked, Socket};
use crate::{dns, relay};

/// Starts a task for the connection, unless a connection limit has been reached.
pub async fn admit(guest: &Arc<Guest>, stream: TcpStream) {
    let original = SockRef::from(&stream).original_dst_v4();
    let Some(original) = original.ok().and_then(|address| address.as_socket_ipv4()) else { return };
    let flow = Arc::new(Flow::new(guest, original));
    match Socket::permits(guest, &guest.connections) {
        Ok(permits) => {
            let socket =
                Socket::of_guest(stream, (&flow.guest, &flow.counts), &flow.reset, permits);
            tokio::spawn(async move {
                flow.reset.run_until_cancelled(serve(&flow, socket)).await;
                flow.finish().await;
            });
        }
        Err(refusal) => {
            let _ = stream.set_zero_linger();
            flow.refuse("tcp", &guest.destination_at(original), &refusal).await;
        }
    }
}

/// An error comes from the guest or the upstream server, and only ends this connection.
async fn serve(flow: &Arc<Flow>, socket: Socket) -> io::Result<()> {
    if flow.original.port() == DNS_PORT {
        return dns::serve_stream(&flow.guest, socket).await;
    }
    let (mut guest, to) = (Peeked::new(socket), flow.guest.destination_at(flow.original));
    match detect_protocol(flow, &mut guest, &to, flow.dial(&to, Traffic::Opaque)).await? {
        Detected::Tls => serve_tls(flow, guest, &to).await?,
        Detected::Http => http::serve(flow, guest, Channel::Plain).await,
        Detected::Opaque(server) => relay::between_sockets(flow, guest, server).await,
        Detected::Closed => {}
    }
    Ok(())
}

async fn serve_tls(
    flow: &Arc<Flow>,
    mut guest: Peeked<Socket>,
    presumed: &Destination,
) -> io::Result<()> {
    let hello = match timeout(FIRST_BYTES_TIMEOUT, read_hello(&mut guest)).await?? {
        Ok(hello) => hello,
        Err(refusal) => {
            flow.refuse("tls", presumed, &refusal).await;
            return Ok(());
        }
    };
    // Without SNI the destination is the IP address, whatever name the guest resolved to it.
    let to = flow.to(hello.name.map_or(Host::Address(presumed.address.into()), Host::Name));
    let may_pass = flow.guest.policy().evaluate(&to, Traffic::Passthrough).is_ok();
    if may_pass && !flow.guest.must_decrypt(&to) {
        pass_through(flow, guest, &to).await;
        return Ok(());
    }
    // The handshake is completed even for a refused guest, so that an HTTP reply can say why.
    let verdict = flow.decide("tls", &to, Traffic::Web).await;
    let web = http::PROTOCOLS.into_iter().find(|own| hello.protocols.iter().any(|it| it == own));
    let protocol = Vec::from_iter(web.map(Into::into).or(hello.protocols.into_iter().next()));
    let config = flow.guest.shared.authority.serving(&to.host, protocol.clone());
    let handshake = TlsAcceptor::from(config.map_err(io::Error::other)?).accept(guest);
    let mut guest = Peeked::new(timeout(FIRST_BYTES_TIMEOUT, handshake).await??);

    let detected = match verdict {
        Ok(()) if web.is_none() => {
            detect_protocol(flow, &mut guest, &to, flow.dial_tls(&to, Traffic::Opaque, protocol))
                .await?
        }
        _ => Detected::Http,
    };
    match (detected, verdict) {
        (_, Err(refusal)) => http::serve(flow, guest, Channel::Refused(refusal)).await,
        (Detected::Http, _) => http::serve(flow, guest, Channel::Tls(to.host)).await,
        (Detected::Opaque(server), _) => relay::copy(flow, guest, server).await,
        (Detected::Tls, _) => {
            flow.refuse("tls", &to, &Refusal::forbidden("it carries TLS inside TLS")).await
        }
        (Detected::Closed, _) => {}
    }
    Ok(())
}

async fn read_hello(guest: &mut Peeked<Socket>) -> io::Result<Result<Hello, Refusal>> {
    let mut reader = HelloReader::default();
    loop {
        if let Some(hello) = reader.read(guest.seen()).transpose() {
            return Ok(hello.map_err(|error| Refusal::forbidden(error.to_string())));
        }
        if !guest.peek_more().await? {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
}

async fn pass_through(flow: &Flow, guest: Peeked<Socket>, to: &Destination) {
    if flow.decide("tls", to, Traffic::Passthrough).await.is_err() {
        return flow.reset.cancel();
    }
    let server = match flow.dial(to, Traffic::Passthrough).await {
        Ok(server) => server,
        Err(refusal) => return flow.refuse("tls", to, &refusal).await,
    };
    let mut relay = std::pin::pin!(relay::between_sockets(flow, guest, server));
    tokio::select! {
        () = &mut relay => {}
        // The client's next connection gets the secret.
        () = flow.guest.await_must_decrypt(to) => {
            flow.refuse("tls", to, &Refusal::forbidden("it was passed through, and its host now has a secret")).await
        }
    }
}
