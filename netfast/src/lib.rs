//! Network slots: a namespace with one TAP, fixed rules and no uplink.
//!
//! A slot is wired once and then serves one VM after another. Its namespace has no name and lives
//! only through descriptors, so a crash leaves nothing behind. Every call may block.

mod netlink;
mod rules;
mod tap;

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use parking_lot::Mutex;
use rustix::thread::UnshareFlags;

use crate::netlink::Conntrack;
pub use crate::rules::rules_json;

/// The TAP's name in every slot.
pub const TAP_NAME: &str = "tap0";

/// The host's slots. Each has a user id of its own, which owns its TAP and runs its VMM.
#[derive(Clone)]
pub struct Slots(Arc<Mutex<Shelf>>);

struct Shelf {
    free: Vec<Wiring>,
    unused_uids: BTreeSet<u32>,
    in_use: usize,
}

/// How many slots are wired.
pub struct SlotCounts {
    pub in_use: usize,
    pub free: usize,
}

impl Slots {
    pub fn new(uids: std::ops::Range<u32>) -> Self {
        let shelf = Shelf { free: Vec::new(), unused_uids: uids.collect(), in_use: 0 };
        Self(Arc::new(Mutex::new(shelf)))
    }

    /// Takes a free slot, or wires one if there is none.
    pub fn take(&self) -> Result<Slot> {
        let free = self.0.lock().free.pop();
        let wiring = free.map_or_else(|| self.wire(), Ok)?;
        self.0.lock().in_use += 1;
        Ok(Slot { wiring: Some(wiring), slots: self.clone() })
    }

    /// A slot for one use, in the namespace that `wire` makes for the given user id. The lab's
    /// baseline wires its own.
    pub fn take_wired_by(&self, wire: impl FnOnce(u32) -> Result<File>) -> Result<Slot> {
        let uid = self.0.lock().unused_uids.pop_first().context("every network slot is in use")?;
        let namespace = wire(uid).inspect_err(|_| self.0.lock().unused_uids.extend([uid]))?;
        self.0.lock().in_use += 1;
        Ok(Slot { wiring: Some(Wiring { uid, namespace, conntrack: None }), slots: self.clone() })
    }

    /// Wires or removes slots until `spare` are free.
    pub fn keep_spare(&self, spare: usize) -> Result<()> {
        while self.counts().free < spare {
            let wiring = self.wire()?;
            self.0.lock().free.push(wiring);
        }
        let surplus = {
            let mut shelf = self.0.lock();
            let keep = spare.min(shelf.free.len());
            shelf.free.split_off(keep)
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
        // The thread that enters the namespace ends there, so no other work can run in it.
        std::thread::Builder::new()
            .spawn(move || Wiring::in_new_namespace(uid))
            .context("cannot start a thread")
            .and_then(|thread| thread.join().map_err(|_| anyhow!("the thread panicked"))?)
            .context("cannot make a network slot")
            .inspect_err(|_| self.0.lock().unused_uids.extend([uid]))
    }

    fn remove(&self, wiring: Wiring) {
        self.0.lock().unused_uids.insert(wiring.uid);
    }
}

struct Wiring {
    uid: u32,
    namespace: File,
    /// A slot without it is not used again.
    conntrack: Option<Conntrack>,
}

impl Wiring {
    fn in_new_namespace(uid: u32) -> Result<Self> {
        // SAFETY: only unsharing the descriptor table can invalidate what other threads hold.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }
            .context("cannot make a namespace")?;
        // Absent on a kernel without IPv6, and the rules drop it anyway.
        let _ = fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1");
        // A refusal that is rate-limited away would leave the guest to time out.
        fs::write("/proc/sys/net/ipv4/icmp_ratemask", "0").context("cannot set icmp_ratemask")?;
        tap::create(TAP_NAME, uid).context("cannot make a TAP")?;
        netlink::configure_gateway(TAP_NAME).context("cannot configure the TAP")?;
        rules::install()?;
        let conntrack = Some(Conntrack::open().context("cannot reach conntrack")?);
        Ok(Self { uid, namespace: File::open("/proc/thread-self/ns/net")?, conntrack })
    }
}

/// One slot. Drop it only after its VMM has ended: that gives it back for the next one.
pub struct Slot {
    wiring: Option<Wiring>,
    slots: Slots,
}

impl Slot {
    pub fn uid(&self) -> u32 {
        self.wiring().uid
    }

    pub fn namespace(&self) -> BorrowedFd<'_> {
        self.wiring().namespace.as_fd()
    }

    fn wiring(&self) -> &Wiring {
        self.wiring.as_ref().expect("only drop takes the wiring")
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let Some(wiring) = self.wiring.take() else { return };
        // A slot that may remember its last guest's connections is not used again.
        match wiring.conntrack.as_ref().map(Conntrack::flush) {
            Some(Ok(())) => self.slots.0.lock().free.push(wiring),
            _ => self.slots.remove(wiring),
        }
        self.slots.0.lock().in_use -= 1;
    }
}
