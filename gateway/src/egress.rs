//! The runtime's handle to one guest's network access, and the task that serves the guest's slot.

use std::io;
use std::net::{IpAddr, SocketAddrV4};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use kindling_netfast::Ports;
use tokio::io::DuplexStream;
use tokio::net::{TcpListener, UdpSocket};

use crate::flow::Flow;
use crate::guest::Guest;
use crate::http::{self, Channel};
use crate::names::placeholder_address;
use crate::owner::Owner;
use crate::policy::{Host, Policy};
use crate::{Shared, connection, dns};

/// A handle to one guest's outbound network access. No method blocks.
#[derive(Clone)]
pub struct Egress(Arc<Guest>);

impl Egress {
    pub(crate) fn new(shared: Arc<Shared>) -> Self {
        Self(Guest::new(shared).into())
    }

    pub(crate) fn serve(&self, ports: Ports) {
        let served = self.0.clone();
        self.0.shared.threads.spawn(async move {
            if let Some(Err(error)) =
                served.ended.run_until_cancelled(serve_ports(&served, ports)).await
            {
                tracing::warn!("a guest has no network: {error}");
            }
        });
    }

    /// Opens an in-memory connection that is treated like the guest's own connection to `host`: the
    /// same policy, secrets and audit log apply. The caller writes plain HTTP, even with `is_tls`.
    pub fn open_http(&self, host: &str, port: u16, is_tls: bool) -> Option<DuplexStream> {
        let (host, (own, theirs)) = (Host::parse(host)?, tokio::io::duplex(64 * 1024));
        let address = match host {
            Host::Address(IpAddr::V4(address)) => address,
            _ => placeholder_address(&host.to_string()),
        };
        let flow = Arc::new(Flow::new(&self.0, SocketAddrV4::new(address, port)));
        let channel = if is_tls { Channel::Tls(host) } else { Channel::Plain };
        self.0.shared.threads.spawn(async move {
            flow.reset.run_until_cancelled(http::serve(&flow, own, channel)).await;
        });
        Some(theirs)
    }

    /// Assigns the guest to a sandbox. Until then all traffic is refused, and nothing is recorded.
    /// A later call changes only the secrets and the policy, and closes the connections that the
    /// new policy does not allow.
    pub fn claim(&self, owner: Owner, secrets: &[String], policy: Policy) {
        let is_first = self.0.owner.set(owner).is_ok();
        *self.0.secret_names.lock() = secrets.into();
        self.0.set_policy(policy);
        if !is_first {
            self.0.shared.vault.note_change();
        }
    }

    /// Also closes the connections that the new policy does not allow.
    pub fn set_policy(&self, policy: Policy) {
        self.0.set_policy(policy);
    }

    /// The bytes that the guest's connections have carried since the last call.
    pub fn take_unmetered_bytes(&self) -> u64 {
        self.0.unmetered_bytes.swap(0, Relaxed)
    }

    /// Environment variables with dummy values in place of the sandbox's secrets.
    pub fn placeholders(&self) -> Vec<(String, String)> {
        self.0.secrets().iter().filter_map(|secret| secret.placeholder()).collect()
    }

    /// Resets every connection, and closes the slot's sockets.
    pub fn close(&self) {
        self.0.ended.cancel();
    }
}

async fn serve_ports(guest: &Arc<Guest>, ports: Ports) -> io::Result<()> {
    let (tcp, udp) = (TcpListener::from_std(ports.tcp)?, UdpSocket::from_std(ports.dns)?);
    let accept = async {
        loop {
            match tcp.accept().await {
                Ok((stream, _)) => connection::admit(guest, stream).await,
                // Probably out of file descriptors. An immediate retry would busy-loop.
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            }
            guest.requests.take(1).await;
        }
    };
    let apply_ceilings = async {
        let mut changes = guest.shared.ceilings.changes();
        while changes.changed().await.is_ok() {
            drop(guest.state());
        }
    };
    tokio::join!(accept, dns::serve_datagrams(guest, udp), apply_ceilings).0
}
