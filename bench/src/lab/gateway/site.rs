//! What the gateway is measured against: an endless download, and a short page over HTTPS.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::Result;
use bytes::Bytes;
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::header::AUTHORIZATION;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use rustls::pki_types::CertificateDer;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{Builder, Runtime};
use tokio_rustls::TlsAcceptor;

use super::BUFFER_BYTES;
use super::topology::SITE;

pub const BULK_PORT: u16 = 7000;
pub const HTTPS_PORT: u16 = 443;
pub const REPLY: &[u8] = b"the end of the page";

pub struct Site {
    pub certificate: CertificateDer<'static>,
    authorized: Arc<AtomicUsize>,
    runtime: Option<Runtime>,
}

impl Site {
    /// Listens in this thread's namespace, and serves on one thread of its own.
    pub fn start() -> Result<Self> {
        let own = rcgen::generate_simple_self_signed([SITE.to_string()])?;
        let (certificate, key) = (own.cert.der().clone(), own.signing_key.into());
        let config =
            kindling_client::tls::server().with_single_cert(vec![certificate.clone()], key)?;
        let (tls, authorized) =
            (TlsAcceptor::from(Arc::new(config)), Arc::<AtomicUsize>::default());
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        for port in [BULK_PORT, HTTPS_PORT] {
            let listener = runtime.block_on(TcpListener::bind((SITE, port)))?;
            let (tls, authorized) = (tls.clone(), authorized.clone());
            runtime.spawn(async move {
                while let Ok((stream, _)) = listener.accept().await {
                    match port {
                        BULK_PORT => tokio::spawn(send_forever(stream)),
                        _ => tokio::spawn(serve(stream, tls.clone(), authorized.clone())),
                    };
                }
            });
        }
        Ok(Self { certificate, authorized, runtime: Some(runtime) })
    }

    /// How many requests have come with credentials.
    pub fn authorized(&self) -> usize {
        self.authorized.load(Relaxed)
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

async fn send_forever(mut stream: TcpStream) -> io::Result<()> {
    let buffer = vec![1; BUFFER_BYTES];
    loop {
        stream.write_all(&buffer).await?;
    }
}

async fn serve(
    stream: TcpStream,
    tls: TlsAcceptor,
    authorized: Arc<AtomicUsize>,
) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let reply = |request: Request<Incoming>| {
        authorized.fetch_add(request.headers().contains_key(AUTHORIZATION).into(), Relaxed);
        async { Ok::<_, Infallible>(Response::new(Full::new(Bytes::from_static(REPLY)))) }
    };
    let stream = TokioIo::new(tls.accept(stream).await?);
    http1::Builder::new()
        .serve_connection(stream, service_fn(reply))
        .await
        .map_err(io::Error::other)
}
