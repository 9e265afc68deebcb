//! A bridge in the test's own namespace, and a network namespace on it for each control and node.
//!
//! The test's servers listen on its loopback address. Address translation makes that address the
//! same for the hosts, and gives each control a port on it. The hosts' default route leads to the
//! test's namespace, and from there only to the mock internet.

use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;
use std::process::{Child, Command};
use std::sync::atomic::{AtomicU8, Ordering};

use kindling_netfast::{in_namespace, new_namespace};

use crate::harness::internet::shell;

/// Each network has 16 addresses, of a range that is set aside for documentation.
static NETWORKS: AtomicU8 = AtomicU8::new(0);

pub struct Network {
    index: u8,
    hosts: u8,
}

pub struct Namespace {
    file: File,
    pub address: Ipv4Addr,
}

fn run(script: &str) {
    shell(script, Path::new("/"));
}

impl Network {
    pub fn new() -> Self {
        let routes = fs::read_to_string("/proc/thread-self/net/route").unwrap();
        assert!(
            routes.lines().skip(1).all(|it| it.starts_with("sites") || it.starts_with("fleet")),
            "this namespace has routes; run these through `make test`"
        );
        let this = Self { index: NETWORKS.fetch_add(1, Ordering::Relaxed) % 16, hosts: 0 };
        let (bridge, own, index) = (this.bridge(), this.own_address(), this.index);
        run(&format!(
            "ip link add {bridge} address 02:00:00:00:00:{index:02x} type bridge
            ip address add {own}/28 dev {bridge}
            ip address add 2001:db8:2:{index}::1/64 dev {bridge} nodad
            ip link set {bridge} up
            cd /proc/sys/net
            for file in ipv4/conf/{bridge}/route_localnet ipv4/ip_forward ipv6/conf/all/forwarding
            do echo 1 > $file; done
            nft 'table ip {bridge} {{
                chain arriving {{ type nat hook prerouting priority -100
                    iifname {bridge} ip daddr {own} ip protocol tcp dnat to 127.0.0.1; }}
                chain published {{ type nat hook output priority -100; }}
                chain leaving {{ type nat hook postrouting priority 100
                    oifname {bridge} ip saddr 127.0.0.1 masquerade; }}
            }}'"
        ));
        this
    }

    fn bridge(&self) -> String {
        format!("fleet{}", self.index)
    }

    fn address(&self, number: u8) -> Ipv4Addr {
        Ipv4Addr::new(198, 51, 100, self.index * 16 + number)
    }

    /// Where the hosts reach the test's servers.
    pub fn own_address(&self) -> Ipv4Addr {
        self.address(1)
    }

    pub fn add_host(&mut self) -> Namespace {
        self.hosts += 1;
        let (number, bridge, index) = (self.hosts + 1, self.bridge(), self.index);
        let host = Namespace { file: new_namespace().unwrap(), address: self.address(number) };
        let path = format!("/proc/{}/fd/{}", std::process::id(), host.file.as_raw_fd());
        run(&format!(
            "ip link add {bridge}-{number} type veth peer name uplink netns {path}
            ip link set {bridge}-{number} master {bridge} up"
        ));
        let (address, own) = (host.address, self.own_address());
        host.run(&format!(
            "ip address add {address}/28 dev uplink
            ip address add 2001:db8:2:{index}::{number}/64 dev uplink nodad
            ip link set lo up
            ip link set uplink up
            ip route add default via {own}
            ip route add default via 2001:db8:2:{index}::1
            echo 1 > /proc/sys/net/ipv4/conf/uplink/route_localnet
            nft 'table ip test {{
                chain loopback {{ type nat hook output priority -100
                    ip daddr 127.0.0.1 ip protocol tcp dnat to {own}; }}
                chain leaving {{ type nat hook postrouting priority 100
                    oifname uplink ip saddr 127.0.0.1 masquerade; }}
                chain inbound {{ type filter hook input priority 0; }}
                chain outbound {{ type filter hook output priority 0; }}
            }}'"
        ));
        host
    }

    /// Forwards a port of the test's loopback address to the host's `port`.
    pub fn publish(&self, host: &Namespace, port: u16) {
        let (bridge, from, address) = (self.bridge(), host.published_port(), host.address);
        run(&format!(
            "nft add rule ip {bridge} published \
                ip daddr 127.0.0.1 tcp dport {from} dnat to {address}:{port}"
        ));
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        let bridge = self.bridge();
        let links = (2..self.hosts + 2).map(|number| format!("ip link delete {bridge}-{number};"));
        let script = format!("ip link delete {bridge}; nft delete table ip {bridge};");
        let _ = Command::new("sh").args(["-c", &(script + &links.collect::<String>())]).output();
    }
}

impl Namespace {
    pub fn published_port(&self) -> u16 {
        17000 + u16::from(self.address.octets()[3])
    }

    pub fn spawn(&self, command: &mut Command) -> Child {
        in_namespace(self.file.as_fd(), || Ok(command.spawn()?)).unwrap()
    }

    /// Silently drops all packets to and from that address, or only those of one of its ports.
    pub fn block(&self, address: Ipv4Addr, port: Option<u16>) {
        let [from, to] = ["sport", "dport"]
            .map(|field| port.map(|port| format!("tcp {field} {port}")).unwrap_or_default());
        self.run(&format!(
            "nft 'add rule ip test inbound ip saddr {address} {from} drop
                add rule ip test outbound ip daddr {address} {to} drop'"
        ));
    }

    pub fn unblock_all(&self) {
        self.run("nft 'flush chain ip test inbound; flush chain ip test outbound'");
    }

    fn run(&self, script: &str) {
        let job = || {
            run(script);
            Ok(())
        };
        in_namespace(self.file.as_fd(), job).unwrap();
    }
}
