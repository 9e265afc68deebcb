//! Network slots: a namespace with one TAP, fixed rules and no uplink.
//!
//! A slot is set up ("wired") once, then reused by one VM after another. Its namespace has no name
//! and is kept alive only by descriptors and its VMM, so a crash leaves nothing behind. Every call
//! may block.

mod namespace;
mod netlink;
mod ports;
mod rules;
mod tap;

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::Mutex;

pub use crate::namespace::{in_namespace, new_namespace};
use crate::netlink::Conntrack;
pub use crate::netlink::is_own_address;
use crate::ports::SocketCounter;
pub use crate::ports::{DNS_PORT, Ports};
pub use crate::rules::rules_json;

/// The TAP's name in every slot.
pub const TAP_NAME: &str = "tap0";

/// Settings under `/proc/sys/net` that a slot depends on.
const SETTINGS: [(&str, &str); 2] = [
    // If ICMP rejections were rate-limited, the guest would time out instead of failing at once.
    ("ipv4/icmp_ratemask", "0"),
    // A connection in TIME_WAIT would affect the next guest, which has the same address.
    ("ipv4/tcp_max_tw_buckets", "0"),
];

/// These conntrack timeouts are cut from minutes to 10 s. Together with the nftables limit on new
/// flows, that bounds the kernel memory that a guest can fill.
const SHORT_CONNTRACK_TIMEOUTS: [&str; 6] = [
    "tcp_timeout_syn_sent",
    "tcp_timeout_syn_recv",
    "tcp_timeout_last_ack",
    "tcp_timeout_time_wait",
    "udp_timeout",
    "udp_timeout_stream",
];

/// The host's slots. Each has a user id of its own, which owns its TAP and runs its VMM.
#[derive(Clone)]
pub struct Slots(Arc<Mutex<SlotPool>>);

struct SlotPool {
    free: Vec<SlotNetwork>,
    uids: Range<u32>,
    unused_uids: BTreeSet<u32>,
    in_use: usize,
}

/// How many slots are wired.
pub struct SlotCounts {
    pub in_use: usize,
    pub free: usize,
}

impl Slots {
    pub fn new(uids: Range<u32>) -> Self {
        let pool =
            SlotPool { free: Vec::new(), unused_uids: uids.clone().collect(), uids, in_use: 0 };
        Self(Arc::new(Mutex::new(pool)))
    }

    /// Takes a free slot, or wires one if there is none.
    pub fn take(&self) -> Result<Slot> {
        let free = self.0.lock().free.pop();
        self.issue(free.map_or_else(|| self.wire(), Ok)?)
    }

    /// Takes over the slot of a VM that an earlier daemon left running. The slot is not reused
    /// afterwards, since its rules may be out of date.
    pub fn adopt(&self, uid: u32, namespace: File) -> Result<Slot> {
        self.0.lock().unused_uids.remove(&uid);
        self.issue(SlotNetwork { uid, namespace, recycling: None })
    }

    fn issue(&self, network: SlotNetwork) -> Result<Slot> {
        self.0.lock().in_use += 1;
        let mut slot =
            Slot { network: Some(network), ports: Mutex::default(), slots: self.clone() };
        let ports = in_namespace(slot.namespace(), || Ok(Ports::open()?));
        *slot.ports.get_mut() = Some(ports.context("cannot open the gateway's sockets")?);
        Ok(slot)
    }

    /// Makes a single-use slot in the namespace that `wire` creates for the given user id. The
    /// benchmark's baseline uses this to set up its own network.
    pub fn take_wired_by(&self, wire: impl FnOnce(u32) -> Result<File>) -> Result<Slot> {
        let uid = self.0.lock().unused_uids.pop_first().context("every network slot is in use")?;
        let namespace = wire(uid).inspect_err(|_| self.0.lock().unused_uids.extend([uid]))?;
        self.0.lock().in_use += 1;
        let network = Some(SlotNetwork { uid, namespace, recycling: None });
        Ok(Slot { network, ports: Mutex::default(), slots: self.clone() })
    }

    /// Wires or removes slots until `spare` are free.
    pub fn keep_spare(&self, spare: usize) -> Result<()> {
        while self.counts().free < spare {
            let network = self.wire()?;
            self.0.lock().free.push(network);
        }
        let surplus: Vec<_> = {
            let mut pool = self.0.lock();
            let count = pool.free.len().saturating_sub(spare);
            pool.free.drain(..count).collect()
        };
        surplus.into_iter().for_each(|network| self.remove(network));
        Ok(())
    }

    pub fn counts(&self) -> SlotCounts {
        let pool = self.0.lock();
        SlotCounts { in_use: pool.in_use, free: pool.free.len() }
    }

    fn wire(&self) -> Result<SlotNetwork> {
        let uid = self.0.lock().unused_uids.pop_first().context("every network slot is in use")?;
        SlotNetwork::new(uid)
            .context("cannot make a network slot")
            .inspect_err(|_| self.0.lock().unused_uids.extend([uid]))
    }

    fn remove(&self, network: SlotNetwork) {
        let mut pool = self.0.lock();
        if pool.uids.contains(&network.uid) {
            pool.unused_uids.insert(network.uid);
        }
    }
}

struct SlotNetwork {
    uid: u32,
    namespace: File,
    /// Used to clean the slot between guests. If `None`, the slot is not reused.
    recycling: Option<(Conntrack, SocketCounter)>,
}

impl SlotNetwork {
    fn new(uid: u32) -> Result<Self> {
        let namespace = new_namespace()?;
        let recycling = in_namespace(namespace.as_fd(), || {
            // This setting is absent on a kernel without IPv6, and the rules drop IPv6 anyway.
            let _ = fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1");
            SETTINGS.into_iter().try_for_each(|(name, value)| set(name, value))?;
            tap::create(TAP_NAME, uid).context("cannot make a TAP")?;
            netlink::configure_gateway(TAP_NAME).context("cannot configure the TAP")?;
            rules::install()?;
            for state in SHORT_CONNTRACK_TIMEOUTS {
                set(&format!("netfilter/nf_conntrack_{state}"), "10")?;
            }
            Ok(Some((Conntrack::open().context("cannot reach conntrack")?, SocketCounter::open()?)))
        })?;
        Ok(Self { uid, namespace, recycling })
    }

    /// Flushes conntrack, and returns whether nothing is left of the last guest. A leftover socket
    /// would serve the next guest under the old policy, or send it the old guest's data.
    fn reset_for_reuse(&self) -> bool {
        let reset = |(conntrack, sockets): &(Conntrack, SocketCounter)| {
            sockets.is_zero() && conntrack.flush().is_ok()
        };
        self.recycling.as_ref().is_some_and(reset)
    }
}

fn set(name: &str, value: &str) -> Result<()> {
    fs::write(format!("/proc/sys/net/{name}"), value).with_context(|| format!("cannot set {name}"))
}

/// One slot. Dropping it frees it for the next VM, so drop it only after its VMM has exited.
pub struct Slot {
    network: Option<SlotNetwork>,
    ports: Mutex<Option<Ports>>,
    slots: Slots,
}

impl Slot {
    pub fn uid(&self) -> u32 {
        self.network().uid
    }

    pub fn namespace(&self) -> BorrowedFd<'_> {
        self.network().namespace.as_fd()
    }

    /// Hands over the gateway's sockets, once. This does not block.
    pub fn take_ports(&self) -> Option<Ports> {
        self.ports.lock().take()
    }

    /// Gives up the slot without freeing it, for a VM that outlives this process. The slot is never
    /// issued again.
    pub fn leak(&mut self) {
        self.network = None;
    }

    fn network(&self) -> &SlotNetwork {
        self.network.as_ref().expect("the slot is not released")
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let Some(network) = self.network.take() else { return };
        self.take_ports();
        match network.reset_for_reuse() {
            true => self.slots.0.lock().free.push(network),
            false => self.slots.remove(network),
        }
        self.slots.0.lock().in_use -= 1;
    }
}
