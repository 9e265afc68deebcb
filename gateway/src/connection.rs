//! A guest's TCP connection, from its accept to the protocol that serves it.

use std::io;
use std::sync::Arc;

use kindling_netfast::DNS_PORT;
use socket2::SockRef;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use crate::flow::Flow;
use crate::guest::Guest;
use crate::hello::{Hello, HelloReader};
use crate::http::{self, Channel};
use crate::opening::{LONG, Opening, hear};
use crate::policy::{Destination, Host, Traffic};
use crate::refusal::Refusal;
use crate::socket::{Peeked, Socket};
use crate::{dns, relay};

/// Starts a task for the connection, if the guest has room for one.
pub async fn admit(guest: &Arc<Guest>, stream: TcpStream) {
    let original = SockRef::from(&stream).original_dst_v4();
    let Some(original) = original.ok().and_then(|address| address.as_socket_ipv4()) else { return };
    let flow = Arc::new(Flow::new(guest, original));
    match Socket::permits(guest, &guest.connections) {
        Ok(permits) => {
            let socket = Socket::of_guest(stream, &flow, permits);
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

/// An error is the guest's or its server's doing, and only ends the connection.
async fn serve(flow: &Arc<Flow>, socket: Socket) -> io::Result<()> {
    if flow.original.port() == DNS_PORT {
        return dns::serve_stream(&flow.guest, socket).await;
    }
    let (mut guest, to) = (Peeked::new(socket), flow.guest.destination_at(flow.original));
    match hear(flow, &mut guest, &to, flow.dial(&to, Traffic::Opaque)).await? {
        Opening::Tls => serve_tls(flow, guest, &to).await?,
        Opening::Http => http::serve(flow, guest, Channel::Plain).await,
        Opening::Opaque(server) => relay::between_sockets(flow, guest, server).await,
        Opening::Closed => {}
    }
    Ok(())
}

async fn serve_tls(
    flow: &Arc<Flow>,
    mut guest: Peeked<Socket>,
    presumed: &Destination,
) -> io::Result<()> {
    let hello = match timeout(LONG, read_hello(&mut guest)).await?? {
        Ok(hello) => hello,
        Err(refusal) => {
            flow.refuse("tls", presumed, &refusal).await;
            return Ok(());
        }
    };
    // With no name it is for the address, whatever the guest was told of that.
    let to = flow.to(hello.name.map_or(Host::Address(presumed.address.into()), Host::Name));
    if flow.guest.policy().judge(&to, Traffic::Sealed).is_ok() {
        pass_through(flow, guest, &to).await;
        return Ok(());
    }
    // A guest that is refused gets its handshake too, so that it can be told why.
    let verdict = flow.decide("tls", &to, Traffic::Web).await;
    let web = http::PROTOCOLS.into_iter().find(|own| hello.protocols.iter().any(|it| it == own));
    let protocol = Vec::from_iter(web.map(Into::into).or(hello.protocols.into_iter().next()));
    let config = flow.guest.shared.authority.serving(&to.host, protocol.clone());
    let handshake = TlsAcceptor::from(config.map_err(io::Error::other)?).accept(guest);
    let mut guest = Peeked::new(timeout(LONG, handshake).await??);

    let opening = match verdict {
        Ok(()) if web.is_none() => {
            hear(flow, &mut guest, &to, flow.dial_tls(&to, Traffic::Opaque, protocol)).await?
        }
        _ => Opening::Http,
    };
    match (opening, verdict) {
        (_, Err(refusal)) => http::serve(flow, guest, Channel::Refused(refusal)).await,
        (Opening::Http, _) => http::serve(flow, guest, Channel::Tls(to.host)).await,
        (Opening::Opaque(server), _) => relay::copy(flow, guest, server).await,
        (Opening::Tls, _) => {
            flow.refuse("tls", &to, &Refusal::forbidden("it holds more TLS")).await
        }
        (Opening::Closed, _) => {}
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
    if flow.decide("tls", to, Traffic::Sealed).await.is_err() {
        return flow.reset.cancel();
    }
    match flow.dial(to, Traffic::Sealed).await {
        Ok(server) => relay::between_sockets(flow, guest, server).await,
        Err(refusal) => flow.refuse("tls", to, &refusal).await,
    }
}
