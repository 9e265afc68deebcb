//! The egress gateway. All of a guest's network traffic arrives here, and what its policy allows is
//! forwarded from the host. Read `connection.rs` top to bottom to follow one connection.
//!
//! The gateway runs on its own threads, at a lower priority than the shards. It trusts nothing that
//! a guest sends: it resolves names itself, and checks each address as it dials it.

#![forbid(unsafe_code)]

mod audit;
mod authority;
mod byte_counts;
mod ceilings;
mod connection;
mod detect;
mod dns;
mod egress;
mod flow;
mod grant;
mod guest;
mod hello;
mod hop_headers;
mod http;
mod names;
mod owner;
mod policy;
mod rate_limiter;
mod refusal;
mod relay;
mod secrets;
mod settings;
mod sniff;
mod socket;
mod upstream_proxy;

use std::sync::Arc;

use anyhow::{Context, Result};
use kindling_client::tls::Trust;
use kindling_netfast::Ports;
use kindling_snapfs::StateDir;
use rustix::process::{Resource, getrlimit};
use rustls::ClientConfig;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::sync::{OnceCell, Semaphore};

pub use crate::audit::{Audit, AuditFilter};
use crate::authority::Authority;
pub use crate::ceilings::Ceilings;
pub use crate::egress::Egress;
pub use crate::http::{DrainOnDrop, remove_hop_headers};
pub use crate::owner::Owner;
pub use crate::policy::Policy;
use crate::policy::{Host, Perimeter};
pub use crate::secrets::{RotationError, Scope, Secret, SharedSecret, Vault};
pub use crate::settings::Settings;
use crate::upstream_proxy::UpstreamProxy;

/// The most blocking DNS lookups at one time, across all guests.
const LOOKUP_THREADS: usize = 512;

const NICE: i32 = 5;

/// Creates the CA's file if it is missing. This blocks.
pub fn ensure_authority(path: &std::path::Path) -> Result<()> {
    Authority::open(path).map(drop)
}

pub struct Gateway {
    shared: Arc<Shared>,
    runtime: Option<Runtime>,
}

/// State shared by the tasks of all guests.
struct Shared {
    settings: Settings,
    perimeter: Perimeter,
    proxy: Option<UpstreamProxy>,
    authority: Authority,
    vault: Vault,
    audit: Audit,
    ceilings: Ceilings,
    /// The TLS configuration for upstream servers. Loaded when the first one is dialled.
    trust: OnceCell<ClientConfig>,
    /// The gateway's share of the daemon's file descriptors.
    descriptors: Arc<Semaphore>,
    threads: Handle,
}

impl Gateway {
    /// Blocks. Call it on a thread that is not pinned to a CPU, in the network namespace from which
    /// upstream connections should be made.
    pub fn start(state: &StateDir, settings: &Settings) -> Result<Self> {
        let (perimeter, authority) = (settings.perimeter()?, Authority::open(&state.authority())?);
        let vault = Vault::open(&state.secrets(), &state.secrets_key())?;
        let audit = Audit::open(&state.audit(), u64::from(settings.audit_mib.get()) << 20)?;
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(1 << 20) as usize / 2;
        let runtime = Builder::new_multi_thread()
            .thread_name("gateway")
            .max_blocking_threads(LOOKUP_THREADS)
            .on_thread_start(|| {
                let _ = rustix::process::setpriority_process(None, NICE);
            })
            .enable_all()
            .build()
            .context("cannot start the gateway")?;
        let shared = Shared {
            settings: settings.clone(),
            proxy: settings.upstream_proxy()?,
            trust: OnceCell::new(),
            ceilings: Ceilings::default(),
            descriptors: Arc::new(Semaphore::new(descriptors)),
            threads: runtime.handle().clone(),
            perimeter,
            authority,
            vault,
            audit,
        };
        Ok(Self { shared: shared.into(), runtime: Some(runtime) })
    }

    /// Replaces the host's trust store. Has no effect if a trust store is already loaded.
    pub fn trust(&self, trust: Trust) {
        let _ = self.shared.trust.set(trust.into_config());
    }

    /// Starts serving the guest in a network slot. The guest has no policy yet. Does not block.
    pub fn attach(&self, ports: Ports) -> Egress {
        let egress = self.egress_without_guest();
        egress.serve(ports);
        egress
    }

    /// An `Egress` with no guest attached, for [`Egress::open_http`].
    pub fn egress_without_guest(&self) -> Egress {
        Egress::new(self.shared.clone())
    }

    /// The upstream proxy's URL, if the daemon's own request to `host` should use it. If a tenant
    /// chose the host, the proxy is used only where it would also resolve that name for a guest.
    pub fn proxy_for(&self, host: &str, port: u16, is_tenants: bool) -> Option<String> {
        let (proxy, host) = (self.shared.proxy.as_ref()?, Host::parse(host)?);
        let is_used =
            if is_tenants { proxy.resolves(&host, port) } else { proxy.serves(&host, port) };
        is_used.then(|| proxy.url.to_string())
    }

    /// The certificate that guests must trust, in PEM.
    pub fn certificate(&self) -> &str {
        self.shared.authority.certificate()
    }

    /// Describes the address (such as "a private address") if no policy can allow it.
    pub fn blocked_reason(&self, address: std::net::SocketAddr) -> Option<&'static str> {
        self.shared.perimeter.blocked_reason(address.ip().to_canonical(), address.port())
    }

    pub fn vault(&self) -> &Vault {
        &self.shared.vault
    }

    pub fn ceilings(&self) -> &Ceilings {
        &self.shared.ceilings
    }

    pub fn audit(&self) -> &Audit {
        &self.shared.audit
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), ..Config::default() }
}
