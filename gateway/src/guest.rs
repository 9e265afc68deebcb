//! The gateway's side of one guest: its policy, its limits, and the task that serves its slot.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddrV4};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use kindling_netfast::Ports;
use parking_lot::Mutex;
use tokio::io::DuplexStream;
use tokio::net::{TcpListener, UdpSocket};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use crate::audit::Entry;
use crate::flow::{ActiveGrant, Flow};
use crate::http::{self, Channel};
use crate::names::{Names, placeholder_address};
use crate::policy::{Destination, Host, Traffic};
use crate::rate_limiter::RateLimiter;
use crate::refusal::Refusal;
use crate::{Policy, Secret, Shared, connection, dns};

/// The tenant and sandbox that a guest belongs to.
pub struct Owner {
    pub tenant: String,
    pub sandbox: String,
    /// The names of the secrets that the sandbox asked for.
    pub secrets: Vec<String>,
}

/// A handle to one guest's outbound network access. No method blocks.
#[derive(Clone)]
pub struct Egress(Arc<Guest>);

pub struct Guest {
    pub shared: Arc<Shared>,
    pub names: Names,
    pub queries: RateLimiter,
    /// Limits new connections and HTTP requests together.
    pub requests: RateLimiter,
    pub bytes: RateLimiter,
    pub connections: Arc<Semaphore>,
    pub open_requests: Arc<Semaphore>,
    pub upstreams: Arc<Semaphore>,
    pub ended: CancellationToken,
    /// The policy and the grants share a lock, so no connection is granted under a replaced policy.
    pub state: Mutex<State>,
    owner: OnceLock<Owner>,
}

#[derive(Default)]
pub struct State {
    pub policy: Arc<Policy>,
    pub active_grants: HashMap<u64, ActiveGrant>,
}

impl Egress {
    pub(crate) fn new(shared: Arc<Shared>) -> Self {
        let settings = &shared.settings;
        let permits =
            |factor| Arc::new(Semaphore::new(factor * settings.connections.get() as usize));
        Self(Arc::new(Guest {
            names: Names::new(settings.dns_per_s.get().into()),
            queries: RateLimiter::new(settings.dns_per_s.get().into()),
            requests: RateLimiter::new(settings.requests_per_s.get().into()),
            bytes: RateLimiter::new(u64::from(settings.mib_per_s.get()) << 20),
            connections: permits(1),
            open_requests: permits(1),
            // Twice the limit: one for each request, plus idle ones and those being dialled.
            upstreams: permits(2),
            ended: CancellationToken::new(),
            state: Mutex::default(),
            owner: OnceLock::new(),
            shared,
        }))
    }

    pub(crate) fn serve(&self, ports: Ports) {
        let served = self.0.clone();
        self.0.shared.threads.spawn(async move {
            if let Some(Err(error)) = served.ended.run_until_cancelled(served.serve(ports)).await {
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
    pub fn claim(&self, owner: Owner, policy: Policy) {
        let _ = self.0.owner.set(owner);
        self.set_policy(policy);
    }

    /// Also closes the connections that the new policy does not allow.
    pub fn set_policy(&self, policy: Policy) {
        let mut state = self.0.state.lock();
        state.active_grants.values_mut().for_each(|active| active.recheck(&policy));
        state.policy = policy.into();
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

impl Guest {
    async fn serve(self: &Arc<Self>, ports: Ports) -> io::Result<()> {
        let (tcp, udp) = (TcpListener::from_std(ports.tcp)?, UdpSocket::from_std(ports.dns)?);
        let accept = async {
            loop {
                match tcp.accept().await {
                    Ok((stream, _)) => connection::admit(self, stream).await,
                    // Probably out of file descriptors. An immediate retry would busy-loop.
                    Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
                }
                self.requests.take(1).await;
            }
        };
        tokio::join!(accept, dns::serve_datagrams(self, udp)).0
    }

    pub fn policy(&self) -> Arc<Policy> {
        self.state.lock().policy.clone()
    }

    /// Whether `gateway.proxy` resolves this host instead of the gateway.
    pub fn proxy_resolves(&self, host: &Host, port: u16) -> bool {
        self.shared.proxy.as_ref().is_some_and(|proxy| proxy.resolves(host, port))
    }

    pub fn sandbox(&self) -> &str {
        self.owner.get().map_or("ID", |owner| &owner.sandbox)
    }

    /// The sandbox's current secrets, narrowest scope first.
    pub fn secrets(&self) -> Vec<Arc<Secret>> {
        self.owner.get().map(|owner| self.shared.vault.of(owner)).unwrap_or_default()
    }

    /// Infers the destination of a connection that names no host from the guest's DNS answers. If
    /// several names share the address, a denied name is preferred, then an allowed one.
    pub fn destination_at(&self, address: SocketAddrV4) -> Destination {
        let (policy, port, address) = (self.policy(), address.port(), *address.ip());
        let to = |host| Destination { host, port, address };
        let rank = |to: &Destination| {
            let is_allowed = |traffic| policy.evaluate(to, traffic).is_ok();
            let is_denied = policy.denies(&to.host, port).is_some();
            (!is_denied, !is_allowed(Traffic::Opaque), !is_allowed(Traffic::Web))
        };
        let named = self.names.at(address).into_iter().map(Host::Name).map(to);
        named.min_by_key(rank).unwrap_or_else(|| to(Host::Address(address.into())))
    }

    /// Writes an audit record. `verdict` is the allowing rule or the refusal. Waits if the log's
    /// queue is full.
    pub async fn record(&self, entry: Entry, verdict: Result<&str, &Refusal>) {
        if let Some(owner) = self.owner.get() {
            self.shared.audit.write(entry.complete(owner, verdict)).await;
        }
    }
}
