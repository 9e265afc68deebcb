//! Four namespaces, with no way out: a guest joined to a real slot, and a host joined to a site.
//! A veth pair takes the TAP's place.

use std::fs::File;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::process::Command;

use anyhow::Result;
use kindling_netfast::{Slot, Slots, in_namespace, new_namespace};
use kindling_snapfs::run_tool;
use kindling_wire::net::{GATEWAY_ADDRESS, GUEST_ADDRESS, PREFIX_LEN};

/// An address from a range reserved for documentation.
pub const SITE: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 2);

pub struct Topology {
    pub guest: File,
    pub slot: Slot,
    pub host: File,
    pub site: File,
}

impl Topology {
    pub fn new(uid: u32) -> Result<Self> {
        let (guest, host, site) = (new_namespace()?, new_namespace()?, new_namespace()?);
        let slot = Slots::new(uid..uid + 1).take()?;
        join(
            (slot.namespace(), &format!("route add {GUEST_ADDRESS}/32 dev wire")),
            (guest.as_fd(), &format!("address add {GUEST_ADDRESS}/{PREFIX_LEN} dev wire")),
        )?;
        // The slot's rules redirect a connection to the address of the interface that it came in
        // on.
        ip(slot.namespace(), &format!("address add {GATEWAY_ADDRESS}/32 dev wire"))?;
        ip(guest.as_fd(), &format!("route add default via {GATEWAY_ADDRESS}"))?;
        join(
            (host.as_fd(), "address add 203.0.113.1/24 dev wire"),
            (site.as_fd(), &format!("address add {SITE}/24 dev wire")),
        )?;
        Ok(Self { guest, slot, host, site })
    }
}

/// Joins two namespaces with a veth pair. Each comes with the `ip` command that sets up its end.
fn join(near: (BorrowedFd, &str), far: (BorrowedFd, &str)) -> Result<()> {
    let path = format!("/proc/{}/fd/{}", std::process::id(), far.0.as_raw_fd());
    ip(near.0, &format!("link add wire type veth peer name wire netns {path}"))?;
    [near, far]
        .into_iter()
        .try_for_each(|(end, set_up)| ip(end, "link set wire up").and_then(|()| ip(end, set_up)))
}

fn ip(namespace: BorrowedFd, command: &str) -> Result<()> {
    in_namespace(namespace, || run_tool(Command::new("ip").args(command.split(' '))).map(drop))
}
