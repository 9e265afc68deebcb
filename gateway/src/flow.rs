//! A flow is one guest connection. It records what the policy granted, and makes every upstream
//! connection on the guest's behalf.

use std::net::{IpAddr, SocketAddr, SocketAddrV4};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use kindling_client::tls::Trust;
use rustls::pki_types::ServerName;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_util::sync::CancellationToken;

use crate::Policy;
use crate::audit::{Entry, OpenRecord};
use crate::byte_counts::ByteCounts;
use crate::grant::ActiveGrant;
use crate::guest::Guest;
use crate::policy::{Destination, Host, Traffic};
use crate::refusal::Refusal;
use crate::socket::Socket;

const DIAL_TIMEOUT: Duration = Duration::from_secs(30);

/// How long one address is tried alone, before the next joins it.
const HEAD_START: Duration = Duration::from_millis(250);

const KEEPALIVE: TcpKeepalive = TcpKeepalive::new().with_time(Duration::from_secs(120));

#[derive(Clone, Copy, PartialEq)]
enum Target {
    Address(IpAddr),
    /// The destination's name, which `gateway.proxy` resolves.
    Name,
}

pub struct Flow {
    pub guest: Arc<Guest>,
    /// Where the guest sent its packets.
    pub original: SocketAddrV4,
    /// Cancelling this resets the guest's connection and its upstream ones, discarding unsent data.
    pub reset: CancellationToken,
    /// Of the guest's side of the connection.
    pub counts: Arc<ByteCounts>,
    /// The audit record that gets the counts when the flow ends.
    record: OnceLock<OpenRecord>,
    number: u64,
}

impl Flow {
    pub fn new(guest: &Arc<Guest>, original: SocketAddrV4) -> Self {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let (reset, number) = (guest.ended.child_token(), COUNT.fetch_add(1, Relaxed));
        let (counts, record) = Default::default();
        Self { guest: guest.clone(), original, reset, counts, record, number }
    }

    pub fn to(&self, host: Host) -> Destination {
        Destination { host, port: self.original.port(), address: *self.original.ip() }
    }

    /// Returns the rule that allows the destination, provided that at least one of its addresses
    /// may be dialled.
    pub async fn admit(&self, to: &Destination, traffic: Traffic) -> Result<Arc<str>, Refusal> {
        let (rule, targets) = self.route(to, traffic).await?;
        let mut refusal = None;
        for target in targets {
            let Target::Address(address) = target else { return Ok(rule) };
            match self.check_address(to, address, &self.guest.policy()) {
                Ok(()) => return Ok(rule),
                Err(why) => refusal = refusal.or(Some(why)),
            }
        }
        Err(refusal.unwrap_or_else(|| no_address(to)))
    }

    /// [`Self::admit`], with the decision recorded.
    pub async fn decide(
        &self,
        protocol: &'static str,
        to: &Destination,
        traffic: Traffic,
    ) -> Result<(), Refusal> {
        let (verdict, mut entry) = (self.admit(to, traffic).await, Entry::to(protocol, to));
        if matches!(traffic, Traffic::Passthrough) {
            let skipped =
                self.guest.skipped_secret_warning(to, "a passthrough rule names this host");
            entry.warning = skipped.or_else(|| self.guest.deleted_secret_warning());
        } else if protocol == "tls" && self.guest.policy().ceiling_bars_passthrough(to) {
            let why = "it is decrypted, since the tenant's ceiling has no passthrough rule for it";
            entry.warning = Some(why.into());
        }
        match &verdict {
            Ok(rule) => {
                let record = self.guest.record_open(entry, rule, self.counts.clone()).await;
                drop(record.map(|record| self.record.set(record)));
            }
            Err(refusal) => self.guest.record(entry, Err(refusal)).await,
        }
        verdict.map(drop)
    }

    /// Records a refusal and resets the connection. For protocols that cannot carry an explanation.
    pub async fn refuse(&self, protocol: &'static str, to: &Destination, refusal: &Refusal) {
        self.guest.record(Entry::to(protocol, to), Err(refusal)).await;
        self.reset.cancel();
    }

    pub async fn dial(&self, to: &Destination, traffic: Traffic) -> Result<Socket, Refusal> {
        self.race(to, self.route(to, traffic).await?.1).await
    }

    /// Dials for HTTP/1.1 without TLS. Most proxies refuse to tunnel plain HTTP, and expect to be
    /// sent the requests themselves. Also returns whether the connection is to such a proxy.
    pub async fn dial_plain_http(&self, to: &Destination) -> Result<(Socket, bool), Refusal> {
        let (_, targets) = self.route(to, Traffic::Web).await?;
        match self.guest.shared.proxy.as_ref().filter(|_| targets == [Target::Name]) {
            Some(proxy) => {
                let connect = timeout(DIAL_TIMEOUT, self.open(to, proxy.connect()));
                Ok((connect.await.map_err(|_| no_answer(to))??, true))
            }
            None => Ok((self.race(to, targets).await?, false)),
        }
    }

    async fn race(&self, to: &Destination, mut targets: Vec<Target>) -> Result<Socket, Refusal> {
        targets.sort_by_key(|target| *target != Target::Address(to.address.into()));
        let (mut untried, mut attempts) = (targets.into_iter(), FuturesUnordered::new());
        let race = async {
            let mut refusal = None;
            loop {
                attempts.extend(untried.next().map(|target| self.connect(to, target)));
                match timeout(HEAD_START, attempts.next()).await {
                    Ok(Some(Ok(socket))) => return Ok(socket),
                    Ok(Some(Err(why))) => refusal = refusal.or(Some(why)),
                    Ok(None) => return Err(refusal.unwrap_or_else(|| no_address(to))),
                    Err(_) => {}
                }
            }
        };
        timeout(DIAL_TIMEOUT, race).await.map_err(|_| no_answer(to))?
    }

    /// Dials with TLS, and verifies that the server's certificate is for `to.host`.
    pub async fn dial_tls(
        &self,
        to: &Destination,
        traffic: Traffic,
        protocols: Vec<Vec<u8>>,
    ) -> Result<TlsStream<Socket>, Refusal> {
        let failed = |why: String| Refusal::failed(format!("no verified TLS with {to}: {why}"));
        let load = async || {
            let trust = tokio::task::spawn_blocking(Trust::of_host).await;
            let trust = trust.map_err(|error| error.to_string())?;
            trust.map(Trust::into_config).map_err(|error| error.to_string())
        };
        let mut config =
            self.guest.shared.trust.get_or_try_init(load).await.map_err(failed)?.clone();
        config.alpn_protocols = protocols;
        let name = match &to.host {
            Host::Name(name) => {
                ServerName::try_from(name.clone()).map_err(|e| failed(e.to_string()))?
            }
            Host::Address(address) => (*address).into(),
        };
        let socket = self.dial(to, traffic).await?;
        let handshake =
            timeout(DIAL_TIMEOUT, TlsConnector::from(Arc::new(config)).connect(name, socket));
        handshake.await.map_err(|_| no_answer(to))?.map_err(|error| failed(error.to_string()))
    }

    /// Removes the connection's grant. If a new policy closed the connection, records the reason.
    pub async fn finish(&self) {
        let active = self.guest.state().active_grants.remove(&self.number);
        if let Some(ActiveGrant { to, revoked: Some(refusal), .. }) = active {
            self.refuse("tcp", &to, &refusal).await;
        }
    }

    /// Returns the rule that allows the destination, and the targets that may be tried.
    async fn route(
        &self,
        to: &Destination,
        traffic: Traffic,
    ) -> Result<(Arc<str>, Vec<Target>), Refusal> {
        let grant = {
            let mut state = self.guest.state();
            let grant = state.policy.evaluate(to, traffic)?;
            // A revoked grant must not be replaced by a new one.
            if self.reset.is_cancelled() {
                return Err(Refusal::failed("the connection is closed"));
            }
            let (reset, by_address) = (self.reset.clone(), grant.by_address);
            let dialled =
                state.active_grants.remove(&self.number).map(|old| old.dialled).unwrap_or_default();
            let active =
                ActiveGrant { to: to.clone(), traffic, by_address, dialled, reset, revoked: None };
            state.active_grants.insert(self.number, active);
            grant
        };
        let addresses = match &to.host {
            Host::Address(address) => vec![*address],
            Host::Name(_) if grant.by_address => vec![to.address.into()],
            Host::Name(_) if self.guest.proxy_resolves(&to.host, to.port) => {
                return Ok((grant.rule, vec![Target::Name]));
            }
            Host::Name(name) => {
                let failed = |error| Refusal::failed(format!("cannot resolve {name}: {error}"));
                self.guest.names.resolve(name).await.map_err(failed)?
            }
        };
        Ok((grant.rule, addresses.into_iter().map(Target::Address).collect()))
    }

    fn check_address(
        &self,
        to: &Destination,
        address: IpAddr,
        policy: &Policy,
    ) -> Result<(), Refusal> {
        if let Some(rule) = policy.denies_address(address, to.port) {
            return Err(Refusal::denied(to, rule.text()));
        }
        let barred = self.guest.shared.perimeter.blocked_reason(address, to.port);
        barred.map_or(Ok(()), |kind| Err(Refusal::barred(to, kind)))
    }

    async fn connect(&self, to: &Destination, target: Target) -> Result<Socket, Refusal> {
        let proxy = self.guest.shared.proxy.as_ref();
        let Target::Address(address) = target else {
            let proxy = proxy.ok_or_else(|| no_address(to))?;
            return self.open(to, proxy.tunnel(&to.to_string())).await;
        };
        // The address is recorded before it is checked, so a policy change between the two steps
        // cannot miss it.
        let policy = {
            let mut state = self.guest.state();
            let (policy, active) =
                (state.policy.clone(), state.active_grants.get_mut(&self.number));
            let is_new = |active: &&mut ActiveGrant| !active.dialled.contains(&address);
            if policy.denies_address(address, to.port).is_none()
                && let Some(active) = active.filter(is_new)
            {
                active.dialled.push(address);
            }
            policy
        };
        self.check_address(to, address, &policy)?;
        let socket_address = SocketAddr::new(address, to.port);
        match proxy.filter(|proxy| proxy.serves_address(&to.host, address, to.port)) {
            Some(proxy) => self.open(to, proxy.tunnel(&socket_address.to_string())).await,
            None => self.open(to, TcpStream::connect(socket_address)).await,
        }
    }

    async fn open(
        &self,
        to: &Destination,
        connect: impl Future<Output = std::io::Result<TcpStream>>,
    ) -> Result<Socket, Refusal> {
        let permits = Socket::permits(&self.guest, &self.guest.upstreams)?;
        let failed = |error| Refusal::failed(format!("cannot connect to {to}: {error}"));
        let stream = connect.await.map_err(failed)?;
        stream.set_nodelay(true).map_err(failed)?;
        SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE).map_err(failed)?;
        Ok(Socket::upstream(stream, &self.reset, permits))
    }
}

impl Drop for Flow {
    fn drop(&mut self) {
        self.guest.state().active_grants.remove(&self.number);
    }
}

fn no_address(to: &Destination) -> Refusal {
    Refusal::failed(format!("{} has no address", to.host))
}

fn no_answer(to: &Destination) -> Refusal {
    Refusal::failed(format!("{to} gave no answer in {} s", DIAL_TIMEOUT.as_secs()))
}
