//! A small internet of mock sites, in a network namespace of its own, one veth pair away from the
//! daemon. Its addresses are those set aside for documentation, and no route leads out.

mod dns;
mod services;
mod web;

use std::fs::{self, File};
use std::net::{Ipv6Addr, TcpListener, UdpSocket};
use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use kindling_netfast::{in_namespace, new_namespace};
use parking_lot::Mutex;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use tempfile::TempDir;
use tokio_rustls::TlsAcceptor;

use super::Daemon;

/// `shared.test` is at the address of `allowed.test`. `forged.test` is not in the certificate.
/// The name server knows every name under `wild.test`, and no other.
const HOSTS: &str = "127.0.0.1 localhost
192.0.2.1 own.test
203.0.113.10 allowed.test shared.test
203.0.113.20 denied.test
203.0.113.30 other.test forged.test
2001:db8:1::40 six.test
";

const CERTIFIED: [&str; 7] = [
    "allowed.test",
    "shared.test",
    "denied.test",
    "other.test",
    "six.test",
    "*.wild.test",
    "203.0.113.30",
];

const NEAR_SIDE: &str = "ip address add 192.0.2.1/24 dev sites
ip address add 2001:db8::1/64 dev sites nodad
ip link set sites up
ip route add 203.0.113.0/24 via 192.0.2.2
ip route add 2001:db8:1::/64 via 2001:db8::2";

/// The last two routes lead back to a fleet's nodes.
const FAR_SIDE: &str = "ip address add 192.0.2.2/24 dev host
for last in 10 20 30 53; do ip address add 203.0.113.$last/32 dev host; done
for address in 2001:db8::2/64 2001:db8:1::40/128; do ip address add $address dev host nodad; done
ip link set host up
ip route add 198.51.100.0/24 via 192.0.2.1
ip route add 2001:db8:2::/48 via 2001:db8::1";

/// Runs the daemon with this mock internet's DNS and trusted certificates, and saves its log.
const AS_ITS_HOST: &str = r#"for file in hosts resolv.conf; do
    test -e /etc/$file || touch /etc/$file
    mount --bind "$0/$file" /etc/$file
done
unset SSL_CERT_DIR
SSL_CERT_FILE="$0/ca.pem" exec "$@" 2>>"$0/daemon.log""#;

/// Every connection, request and datagram that arrived, one on a line.
#[derive(Clone, Default)]
pub struct Log(Arc<Mutex<Vec<String>>>);

impl Log {
    fn add(&self, line: String) {
        self.0.lock().push(line);
    }
}

pub struct Internet {
    log: Log,
    folder: TempDir,
    servers: Option<tokio::runtime::Runtime>,
    _namespace: File,
}

impl Internet {
    pub fn start() -> Self {
        let routes = fs::read_to_string("/proc/thread-self/net/route").unwrap();
        assert!(
            routes.lines().count() <= 1,
            "this namespace has routes; run these through `make test`"
        );
        let (namespace, folder) = (new_namespace().unwrap(), tempfile::tempdir().unwrap());
        let path = format!("/proc/{}/fd/{}", std::process::id(), namespace.as_raw_fd());
        shell(
            &format!("ip link add sites type veth peer name host netns {path}\n{NEAR_SIDE}"),
            folder.path(),
        );
        let (tcp, udp) = in_namespace(namespace.as_fd(), || {
            shell(FAR_SIDE, folder.path());
            let tcp = services::PORTS
                .map(|port| TcpListener::bind((Ipv6Addr::UNSPECIFIED, port)).unwrap());
            Ok((
                tcp,
                ["203.0.113.53:53", "[::]:123", "[::]:443"].map(|at| UdpSocket::bind(at).unwrap()),
            ))
        })
        .unwrap();
        fs::write(folder.path().join("hosts"), HOSTS).unwrap();
        fs::write(folder.path().join("resolv.conf"), "nameserver 203.0.113.53\n").unwrap();
        web::furnish(folder.path());

        let (log, tls) = (Log::default(), certify(folder.path()));
        let servers = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        for listener in tcp {
            servers.spawn(services::accept(
                listener,
                tls.clone(),
                log.clone(),
                folder.path().into(),
            ));
        }
        for socket in udp {
            servers.spawn(dns::serve(socket, log.clone()));
        }
        Self { log, folder, servers: Some(servers), _namespace: namespace }
    }

    pub async fn daemon(&self, settings: &str) -> Daemon {
        let mut daemon = Daemon::stopped();
        self.serve(&mut daemon, settings).await;
        daemon
    }

    /// A command that runs its further arguments as a host on this internet.
    pub fn wrapper(&self) -> Vec<String> {
        let folder = self.folder().to_str().unwrap();
        ["unshare", "--mount", "sh", "-ec", AS_ITS_HOST, folder].map(Into::into).into()
    }

    pub async fn serve(&self, daemon: &mut Daemon, settings: &str) {
        daemon.wrapper = self.wrapper();
        daemon.serve(&format!("{}log_level = 'debug'\n{settings}", super::BARE)).await;
    }

    /// The `files` folder in here is served under `/files`.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// The log lines since the last call.
    pub fn heard(&self) -> Vec<String> {
        std::mem::take(&mut self.log.0.lock())
    }

    /// The HTTP requests among the log lines since the last call.
    pub fn requests(&self) -> Vec<String> {
        self.heard().iter().filter_map(|line| Some(line.strip_prefix("request ")?.into())).collect()
    }
}

impl Drop for Internet {
    fn drop(&mut self) {
        self.servers.take().unwrap().shutdown_background();
        let _ = Command::new("ip").args(["link", "delete", "sites"]).status();
        if std::thread::panicking() {
            eprintln!(
                "{}",
                fs::read_to_string(self.folder().join("daemon.log")).unwrap_or_default()
            );
        }
    }
}

/// Runs a script that must succeed, and returns its trimmed output.
pub fn shell(script: &str, folder: &Path) -> String {
    let output = Command::new("sh").args(["-ec", script]).current_dir(folder).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().into()
}

/// Writes `ca.pem`, and the sites' `site.pem` and `site.key`. Returns acceptors with and without
/// HTTP/2.
pub fn certify(folder: &Path) -> [TlsAcceptor; 2] {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(rcgen::DnType::CommonName, "The mock sites' CA");
    let authority = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
    let (params, key) =
        (CertificateParams::new(CERTIFIED.map(Into::into)), KeyPair::generate().unwrap());
    let site = params.unwrap().signed_by(&key, &authority).unwrap();
    for (name, pem) in
        [("ca.pem", authority.pem()), ("site.pem", site.pem()), ("site.key", key.serialize_pem())]
    {
        fs::write(folder.join(name), pem).unwrap();
    }
    [&["h2", "http/1.1"][..], &[]].map(|protocols| {
        let (chain, key) = (vec![site.der().clone()], key.serialize_der().try_into().unwrap());
        let mut config = kindling_client::tls::server().with_single_cert(chain, key).unwrap();
        config.alpn_protocols = protocols.iter().map(|name| name.as_bytes().into()).collect();
        Arc::new(config).into()
    })
}
