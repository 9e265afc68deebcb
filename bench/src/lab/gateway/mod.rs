//! Measures the gateway alone, from a slot with no VM, against the same traffic sent directly.

mod site;
mod topology;

use std::io::{Read, Write};
use std::net::TcpStream;
use std::num::NonZeroU32;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use kindling_client::model::{Network, PutSecret, SecretValue};
use kindling_client::tls::Trust;
use kindling_gateway::{Gateway, Owner, Policy, Scope, Secret, Settings};
use kindling_loadgen::Latencies;
use kindling_netfast::in_namespace;
use kindling_snapfs::StateDir;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, StreamOwned};

use self::site::{BULK_PORT, HTTPS_PORT, REPLY, Site};
use self::topology::{SITE, Topology};
use super::Lab;
use crate::report::Report;

const TRANSFER: Duration = Duration::from_millis(500);
const BUFFER_BYTES: usize = 256 * 1024;
const TIMEOUT: Duration = Duration::from_secs(30);

/// Per round: the requests on one connection, and the new connections with one request each.
const REQUESTS: usize = 100;
const CONNECTIONS: usize = 20;

#[derive(Default)]
struct Samples {
    mib_per_s: Vec<f64>,
    request: Latencies,
    first_request: Latencies,
}

pub async fn run(lab: &Lab<'_>, report: &mut Report) -> Result<()> {
    (lab.plan.progress)("The gateway".into());
    lab.wait_for_quiet().await?;
    let (state, uid_offset) = lab.workspace.copy()?;
    let topology = Topology::new(lab.plan.config.first_uid.get() + uid_offset)?;
    let site = in_namespace(topology.site.as_fd(), Site::start)?;
    let gateway = start_gateway(&state, &topology, &site).await?;
    let egress = gateway.attach(topology.slot.take_ports().context("the slot has no sockets")?);
    let allow = [HTTPS_PORT, BULK_PORT].map(|port| format!("{SITE}:{port}")).into();
    let policy = Policy::parse(&Network { allow, ..Network::default() }).map_err(|e| anyhow!(e))?;
    egress.claim(Owner { tenant: "lab".into(), sandbox: "lab".into() }, &["lab".into()], policy);

    let authority = CertificateDer::from_pem_slice(gateway.certificate().as_bytes())?;
    let tls = Arc::new(Trust::in_roots(vec![authority, site.certificate.clone()])?.into_config());
    // The host's namespace is one veth pair from the site, as the guest's is from the slot.
    let mut ways = [("direct", &topology.host), ("gateway", &topology.guest)]
        .map(|way| (way, Samples::default()));
    let rounds = lab.scale(11, 3);
    for _ in 0..rounds {
        for ((_, namespace), samples) in &mut ways {
            in_namespace(namespace.as_fd(), || samples.take(&tls))?;
            // Yields, so that Ctrl-C is handled.
            tokio::task::yield_now().await;
        }
    }
    egress.close();
    let expected = rounds * (REQUESTS + CONNECTIONS);
    ensure!(site.authorized() == expected, "the site did not get the secret with each request");
    for ((name, _), samples) in &ways {
        report.add_value(&format!("{name}_tcp_mib_per_s"), &samples.mib_per_s);
        report.add_series(&format!("{name}.https_request"), &samples.request);
        report.add_series(&format!("{name}.https_connection"), &samples.first_request);
    }
    report.method.push(format!(
        "The gateway: {rounds} rounds from a slot with no VM, with its rates lifted."
    ));
    Ok(())
}

async fn start_gateway(state: &StateDir, topology: &Topology, site: &Site) -> Result<Gateway> {
    let most = NonZeroU32::MAX;
    let settings = Settings { mib_per_s: most, requests_per_s: most, ..Settings::default() };
    let gateway = in_namespace(topology.host.as_fd(), || Gateway::start(state, &settings))?;
    gateway.trust(Trust::in_roots(vec![site.certificate.clone()])?);
    let secret = Secret::new("lab", Scope::Installation, None, secret_for(&SITE.to_string()));
    gateway.vault().put(secret.map_err(|error| anyhow!(error))?).await?;
    Ok(gateway)
}

pub fn secret_for(host: &str) -> PutSecret {
    let value = SecretValue("a made-up token, for the lab".into());
    PutSecret { value, hosts: vec![host.into()], ..PutSecret::default() }
}

impl Samples {
    fn take(&mut self, tls: &Arc<ClientConfig>) -> Result<()> {
        self.mib_per_s.push(download()?);
        let mut last = None;
        for _ in 0..CONNECTIONS {
            let began = Instant::now();
            let session = ClientConnection::new(tls.clone(), SITE.into())?;
            let mut stream = StreamOwned::new(session, connect(HTTPS_PORT)?);
            get(&mut stream)?;
            self.first_request.record(began.elapsed());
            last = Some(stream);
        }
        let mut stream = last.context("no connection was made")?;
        for _ in 0..REQUESTS {
            let began = Instant::now();
            get(&mut stream)?;
            self.request.record(began.elapsed());
        }
        Ok(())
    }
}

fn connect(port: u16) -> Result<TcpStream> {
    let stream = TcpStream::connect_timeout(&(SITE, port).into(), TIMEOUT)?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    Ok(stream)
}

/// Returns MiB a second, from the first byte on.
fn download() -> Result<f64> {
    let (mut stream, mut buffer) = (connect(BULK_PORT)?, vec![0; BUFFER_BYTES]);
    stream.read_exact(&mut buffer[..1])?;
    let (began, mut bytes) = (Instant::now(), 0);
    while began.elapsed() < TRANSFER {
        stream.read_exact(&mut buffer)?;
        bytes += buffer.len();
    }
    Ok(bytes as f64 / f64::from(1 << 20) / began.elapsed().as_secs_f64())
}

fn get(stream: &mut (impl Read + Write)) -> Result<()> {
    stream.write_all(format!("GET / HTTP/1.1\r\nHost: {SITE}\r\n\r\n").as_bytes())?;
    let (mut reply, mut buffer) = (Vec::new(), [0; 4096]);
    while !reply.ends_with(REPLY) {
        let len = stream.read(&mut buffer)?;
        reply.extend(&buffer[..len]);
        ensure!(
            len > 0 && reply.starts_with(b"HTTP/1.1 200"),
            "{}",
            String::from_utf8_lossy(&reply)
        );
    }
    Ok(())
}
