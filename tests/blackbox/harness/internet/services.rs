//! The mock's TCP ports, which are the same at each of its addresses.

use std::io;
use std::path::PathBuf;

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

use super::{Log, web};

/// 80 is HTTP, 443 HTTPS, and 8443 HTTPS without HTTP/2. The rest echo: 22 after a greeting, and
/// 993 after a greeting within TLS.
pub const PORTS: [u16; 7] = [22, 53, 80, 443, 993, 7000, 8443];

pub async fn accept(
    listener: std::net::TcpListener,
    tls: [TlsAcceptor; 2],
    log: Log,
    folder: PathBuf,
) {
    listener.set_nonblocking(true).unwrap();
    let listener = TcpListener::from_std(listener).unwrap();
    while let Ok((stream, _)) = listener.accept().await {
        tokio::spawn(serve(stream, tls.clone(), log.clone(), folder.clone()));
    }
}

async fn serve(
    stream: TcpStream,
    [new, old]: [TlsAcceptor; 2],
    log: Log,
    folder: PathBuf,
) -> io::Result<()> {
    let at = stream.local_addr()?;
    log.add(format!("connection {} {}", at.ip().to_canonical(), at.port()));
    match at.port() {
        80 => web::serve(stream, log, folder).await,
        443 => web::serve(new.accept(stream).await?, log, folder).await,
        8443 => web::serve(old.accept(stream).await?, log, folder).await,
        22 => echo(stream, "SSH-2.0-mock\r\n").await,
        993 => echo(old.accept(stream).await?, "* OK\r\n").await,
        _ => echo(stream, "").await,
    }
}

async fn echo(stream: impl AsyncRead + AsyncWrite, greeting: &str) -> io::Result<()> {
    let (mut from, mut to) = tokio::io::split(stream);
    to.write_all(greeting.as_bytes()).await?;
    to.flush().await?;
    tokio::io::copy(&mut from, &mut to).await?;
    to.shutdown().await
}
