//! A server that guests report to, which shows where each sandbox really runs.
//!
//! A guest keeps one connection open, and sends its name a few times a second. A connection ends
//! with its VM, and its source address is the node's. No partition blocks this port.

use std::io::{BufRead, BufReader};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use kindling_client::model::{Network, RunCommand, SandboxSpec};
use parking_lot::Mutex;

/// The time for which one connection showed a sandbox to be running on a node.
#[derive(Clone, Debug, PartialEq)]
pub struct Sighting {
    pub sandbox: String,
    pub node: IpAddr,
    pub first: Duration,
    pub last: Duration,
}

impl Sighting {
    /// Two threads note the times, and either can be late by this much on a busy host.
    const TOLERANCE: Duration = Duration::from_millis(500);

    pub fn is_second_copy_of(&self, other: &Self) -> bool {
        self.sandbox == other.sandbox
            && self.node != other.node
            && self.first >= other.first
            && self.first + Self::TOLERANCE < other.last
    }
}

pub struct Witness {
    sightings: Arc<Mutex<Vec<Sighting>>>,
    /// Where guests find it.
    address: SocketAddr,
    pub began: Instant,
}

impl Witness {
    pub fn start(address: Ipv4Addr) -> Self {
        let (listener, began) = (TcpListener::bind("127.0.0.1:0").unwrap(), Instant::now());
        let address = (address, listener.local_addr().unwrap().port()).into();
        let this = Self { sightings: Arc::default(), address, began };
        let sightings = Arc::downgrade(&this.sightings);
        thread::spawn(move || {
            for stream in listener.incoming().flatten().take_while(|_| sightings.strong_count() > 0)
            {
                let sightings = sightings.clone();
                thread::spawn(move || listen(stream, &sightings, began));
            }
        });
        this
    }

    /// A create whose policy lets the guest report.
    pub fn request(&self) -> SandboxSpec {
        let network = Network { allow: vec![self.address.to_string()], ..Network::default() };
        SandboxSpec { network: Some(network), ..SandboxSpec::default() }
    }

    /// The NUL tells the gateway at once that this is not HTTP. `read` is the pause, and ends early
    /// if the connection does.
    pub fn reporter(&self) -> RunCommand {
        let (ip, port) = (self.address.ip(), self.address.port());
        RunCommand::shell(format!(
            r"trap '' PIPE; exec 2> /dev/null
            while :; do
                read -r name < /proc/sys/kernel/hostname
                while printf '\0%s\n' $name >&3; do read -t 0.3 -u 3; (($? > 128)) || break; done \
                    3<> /dev/tcp/{ip}/{port}
                sleep 0.3
            done"
        ))
    }

    pub fn sightings(&self) -> Vec<Sighting> {
        self.sightings.lock().clone()
    }

    /// When the sandbox was last heard from on that node.
    pub fn last_heard(&self, sandbox: &str, node: Ipv4Addr) -> Option<Duration> {
        let all = self.sightings().into_iter();
        all.filter(|it| it.sandbox == sandbox && it.node == node).map(|it| it.last).max()
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        // The next connection ends the listener's thread.
        self.sightings = Arc::default();
        let _ = TcpStream::connect((Ipv4Addr::LOCALHOST, self.address.port()));
    }
}

fn listen(stream: TcpStream, sightings: &Weak<Mutex<Vec<Sighting>>>, began: Instant) -> Option<()> {
    stream.set_read_timeout(Some(Duration::from_secs(300))).ok()?;
    let (node, mut index) = (stream.peer_addr().ok()?.ip(), None);
    for line in BufReader::new(stream).lines() {
        let (sandbox, now) = (line.ok()?.trim_start_matches('\0').into(), began.elapsed());
        let sightings = sightings.upgrade()?;
        let mut sightings = sightings.lock();
        let index = *index.get_or_insert_with(|| {
            sightings.push(Sighting { sandbox, node, first: now, last: now });
            sightings.len() - 1
        });
        sightings[index].last = now;
    }
    None
}
