//! Network slots: a namespace with one TAP, fixed rules and no uplink.
//!
//! A slot is wired once and then serves one VM after another. Its namespace has no name and lives
//! only through descriptors and its VMM, so a crash leaves nothing behind. Every call may block.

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
use crate::ports::Census;
pub use crate::ports::{DNS_PORT, Ports};
pub use crate::rules::rules_json;

/// The TAP's name in every slot.
pub const TAP_NAME: &str = "tap0";

/// Settings under `/proc/sys/net` that a slot depends on.
const SETTINGS: [(&str, &str); 2] = [
    // A refusal that is rate-limited away would leave the guest to time out.
    ("ipv4/icmp_ratemask", "0"),
    // A connection that lingered would meet the next guest, which has the same address.
    ("ipv4/tcp_max_tw_buckets", "0"),
];

/// Conntrack forgets these states after 10 s, not minutes. With the rules' limit on new flows, that
/// bounds the kernel memory that a guest can fill.
const BRIEF_STATES: [&str; 6] = [
    "tcp_timeout_syn_sent",
    "tcp_timeout_syn_recv",
    "tcp_timeout_last_ack",
    "tcp_timeout_time_wait",
    "udp_timeout",
    "udp_timeout_stream",
];

/// The host's slots. Each has a user id of its own, which owns its TAP and runs its VMM.
#[derive(Clone)]
pub struct Slots(Arc<Mutex<Shelf>>);

struct Shelf {
    free: Vec<Wiring>,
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
        let shelf =
            Shelf { free: Vec::new(), unused_uids: uids.clone().collect(), uids, in_use: 0 };
        Self(Arc::new(Mutex::new(shelf)))
    }

    /// Takes a free slot, or wires one if there is none.
    pub fn take(&self) -> Result<Slot> {
        let free = self.0.lock().free.pop();
        self.issue(free.map_or_else(|| self.wire(), Ok)?)
    }

    /// The slot of a VM that an earlier daemon left. It serves no other, as its rules may be old.
    pub fn adopt(&self, uid: u32, namespace: File) -> Result<Slot> {
        self.0.lock().unused_uids.remove(&uid);
        self.issue(Wiring { uid, namespace, recycling: None })
    }

    fn issue(&self, wiring: Wiring) -> Result<Slot> {
        self.0.lock().in_use += 1;
        let mut slot = Slot { wiring: Some(wiring), ports: Mutex::default(), slots: self.clone() };
        let ports = in_namespace(slot.namespace(), || Ok(Ports::open()?));
        *slot.ports.get_mut() = Some(ports.context("cannot open the gateway's sockets")?);
        Ok(slot)
    }

    /// A slot for one use, in the namespace that `wire` makes for the given user id. The lab's
    /// baseline wires its own.
    pub fn take_wired_by(&self, wire: impl FnOnce(u32) -> Result<File>) -> Result<Slot> {
        let uid = self.0.lock().unused_uids.pop_first().context("every network slot is in use")?;
        let namespace = wire(uid).inspect_err(|_| self.0.lock().unused_uids.extend([uid]))?;
        self.0.lock().in_use += 1;
        let wiring = Some(Wiring { uid, namespace, recycling: None });
        Ok(Slot { wiring, ports: Mutex::default(), slots: self.clone() })
    }

    /// Wires or removes slots until `spare` are free.
    pub fn keep_spare(&self, spare: usize) -> Result<()> {
        while self.counts().free < spare {
            let wiring = self.wire()?;
            self.0.lock().free.push(wiring);
        }
        let surplus: Vec<_> = {
            let mut shelf = self.0.lock();
            let count = shelf.free.len().saturating_sub(spare);
            shelf.free.drain(..count).collect()
        };
        surplus.into_iter().for_each(|wiring| self.remove(wiring));
        Ok(())
    }

    pub fn counts(&self) -> SlotCounts {
        let shelf = self.0.lock();
        SlotCounts { in_use: shelf.in_use, free: shelf.free.len() }
    }

    fn wire(&self) -> Result<Wiring> {
        let uid = self.0.lock().unused_uids.pop_first().context("every network slot is in use")?;
        Wiring::new(uid)
            .context("cannot make a network slot")
            .inspect_err(|_| self.0.lock().unused_uids.extend([uid]))
    }

    fn remove(&self, wiring: Wiring) {
        let mut shelf = self.0.lock();
        if shelf.uids.contains(&wiring.uid) {
            shelf.unused_uids.insert(wiring.uid);
        }
    }
}

struct Wiring {
    uid: u32,
    namespace: File,
    /// A slot without it is not used again.
    recycling: Option<(Conntrack, Census)>,
}

impl Wiring {
    fn new(uid: u32) -> Result<Self> {
        let namespace = new_namespace()?;
        let recycling = in_namespace(namespace.as_fd(), || {
            // Absent on a kernel without IPv6, and the rules drop it anyway.
            let _ = fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1");
            SETTINGS.into_iter().try_for_each(|(name, value)| set(name, value))?;
            tap::create(TAP_NAME, uid).context("cannot make a TAP")?;
            netlink::configure_gateway(TAP_NAME).context("cannot configure the TAP")?;
            rules::install()?;
            for state in BRIEF_STATES {
                set(&format!("netfilter/nf_conntrack_{state}"), "10")?;
            }
            Ok(Some((Conntrack::open().context("cannot reach conntrack")?, Census::open()?)))
        })?;
        Ok(Self { uid, namespace, recycling })
    }

    /// Returns whether nothing is left of the last guest. A socket of its time would serve the
    /// next guest under the old policy, or send it the old one's data.
    fn scrub(&self) -> bool {
        let scrub = |(conntrack, census): &(Conntrack, Census)| {
            census.finds_none() && conntrack.flush().is_ok()
        };
        self.recycling.as_ref().is_some_and(scrub)
    }
}

fn set(name: &str, value: &str) -> Result<()> {
    fs::write(format!("/proc/sys/net/{name}"), value).with_context(|| format!("cannot set {name}"))
}

/// One slot. Drop it only after its VMM has ended: that gives it back for the next one.
pub struct Slot {
    wiring: Option<Wiring>,
    ports: Mutex<Option<Ports>>,
    slots: Slots,
}

impl Slot {
    pub fn uid(&self) -> u32 {
        self.wiring().uid
    }

    pub fn namespace(&self) -> BorrowedFd<'_> {
        self.wiring().namespace.as_fd()
    }

    /// Hands over the gateway's sockets, once. This does not block.
    pub fn take_ports(&self) -> Option<Ports> {
        self.ports.lock().take()
    }

    /// For a VM that goes on without this process. The slot is never issued again.
    pub fn release(&mut self) {
        self.wiring = None;
    }

    fn wiring(&self) -> &Wiring {
        self.wiring.as_ref().expect("the slot is not released")
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let Some(wiring) = self.wiring.take() else { return };
        self.take_ports();
        match wiring.scrub() {
            true => self.slots.0.lock().free.push(wiring),
            false => self.slots.remove(wiring),
        }
        self.slots.0.lock().in_use -= 1;
    }
}
