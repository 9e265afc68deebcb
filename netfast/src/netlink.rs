//! The few netlink requests that a slot needs. A socket acts on the namespace it was opened in.

use std::io;
use std::net::IpAddr;

use anyhow::Result;
use kindling_wire::net::{GATEWAY_ADDRESS, GATEWAY_MAC, GUEST_ADDRESS, GUEST_MAC, PREFIX_LEN};
use netlink_packet_core::{NLM_F_ACK, NLM_F_CREATE, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_route::address::{AddressAttribute, AddressMessage};
use netlink_packet_route::link::{LinkAttribute, LinkFlags, LinkMessage};
use netlink_packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourMessage, NeighbourState,
};
use netlink_packet_route::route::{RouteAttribute, RouteMessage, RouteType};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};
use netlink_sys::Socket;
use netlink_sys::protocols::{NETLINK_NETFILTER, NETLINK_ROUTE};

const HEADER_BYTES: usize = 16;

/// Gives the interface the gateway's addresses and brings it up.
pub fn configure_gateway(name: &str) -> Result<()> {
    let socket = Socket::new(NETLINK_ROUTE)?;
    let index = rustix::net::netdevice::name_to_index(&socket, name)?;

    let mut link = LinkMessage::default();
    link.header.index = index;
    (link.header.flags, link.header.change_mask) = (LinkFlags::Up, LinkFlags::Up);
    link.attributes.push(LinkAttribute::Address(GATEWAY_MAC.to_vec()));
    route_request(&socket, RouteNetlinkMessage::SetLink(link), 0)?;

    let mut address = AddressMessage::default();
    address.header.family = AddressFamily::Inet;
    (address.header.index, address.header.prefix_len) = (index, PREFIX_LEN);
    address.attributes.push(AddressAttribute::Local(GATEWAY_ADDRESS.into()));
    address.attributes.push(AddressAttribute::Address(GATEWAY_ADDRESS.into()));
    route_request(&socket, RouteNetlinkMessage::NewAddress(address), NLM_F_CREATE)?;

    // With a permanent neighbour entry, no packet is queued for an ARP reply, where it could end up
    // at the next guest.
    let mut guest = NeighbourMessage::default();
    guest.header.family = AddressFamily::Inet;
    (guest.header.ifindex, guest.header.state) = (index, NeighbourState::Permanent);
    guest.attributes.push(NeighbourAttribute::Destination(NeighbourAddress::Inet(GUEST_ADDRESS)));
    guest.attributes.push(NeighbourAttribute::LinkLayerAddress(GUEST_MAC.to_vec()));
    Ok(route_request(&socket, RouteNetlinkMessage::NewNeighbour(guest), NLM_F_CREATE)?)
}

/// Whether `address` is local to this thread's namespace. Only queries the routing table, so it
/// sends no packet and does not block.
pub fn is_own_address(address: IpAddr) -> io::Result<bool> {
    let mut route = RouteMessage::default();
    (route.header.address_family, route.header.destination_prefix_length) = match address {
        IpAddr::V4(_) => (AddressFamily::Inet, 32),
        IpAddr::V6(_) => (AddressFamily::Inet6, 128),
    };
    route.attributes.push(RouteAttribute::Destination(address.into()));
    let (socket, mut reply) = (Socket::new(NETLINK_ROUTE)?, Vec::with_capacity(1024));
    socket.send(&encode(RouteNetlinkMessage::GetRoute(route), 0), 0)?;
    socket.recv(&mut reply, 0)?;
    match NetlinkMessage::deserialize(&reply).map_err(io::Error::other)?.payload {
        NetlinkPayload::InnerMessage(RouteNetlinkMessage::NewRoute(route)) => {
            Ok(matches!(route.header.kind, RouteType::Local | RouteType::Anycast))
        }
        NetlinkPayload::Error(error) => match -error.raw_code() {
            // There is no route at all, so a connection would fail too.
            libc::ENETUNREACH | libc::EHOSTUNREACH | libc::EOPNOTSUPP => Ok(false),
            _ => Err(error.to_io()),
        },
        _ => Err(io::ErrorKind::InvalidData.into()),
    }
}

fn route_request(socket: &Socket, body: RouteNetlinkMessage, flags: u16) -> io::Result<()> {
    request(socket, &encode(body, NLM_F_ACK | flags))
}

fn encode(body: RouteNetlinkMessage, flags: u16) -> Vec<u8> {
    let mut message = NetlinkMessage::from(body);
    message.header.flags = NLM_F_REQUEST | flags;
    message.finalize();
    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);
    bytes
}

/// Sends a request whose only reply is an acknowledgement: a header, then zero or minus errno.
fn request(socket: &Socket, bytes: &[u8]) -> io::Result<()> {
    socket.send(bytes, 0)?;
    let mut reply = Vec::with_capacity(1024);
    socket.recv(&mut reply, 0)?;
    let code = reply.get(HEADER_BYTES..).and_then(<[u8]>::first_chunk);
    match i32::from_ne_bytes(*code.ok_or(io::ErrorKind::UnexpectedEof)?) {
        0 => Ok(()),
        code => Err(io::Error::from_raw_os_error(-code)),
    }
}

/// A namespace's table of tracked connections.
pub struct Conntrack(Socket);

impl Conntrack {
    pub fn open() -> io::Result<Self> {
        Socket::new(NETLINK_NETFILTER).map(Self)
    }

    pub fn flush(&self) -> io::Result<()> {
        /// `IPCTNL_MSG_CT_DELETE` of `NFNL_SUBSYS_CTNETLINK`. With no filter it deletes all.
        const DELETE: u16 = 1 << 8 | 2;
        let mut bytes = [0; HEADER_BYTES + 4];
        bytes[..4].copy_from_slice(&(HEADER_BYTES as u32 + 4).to_ne_bytes());
        bytes[4..6].copy_from_slice(&DELETE.to_ne_bytes());
        bytes[6..8].copy_from_slice(&(NLM_F_REQUEST | NLM_F_ACK).to_ne_bytes());
        request(&self.0, &bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_routing_table_tells_own_addresses_from_others() {
        assert!(is_own_address([127, 0, 0, 9].into()).unwrap());
        assert!(!is_own_address([203, 0, 113, 254].into()).unwrap());
        assert!(!is_own_address("2001:db8::fe".parse().unwrap()).unwrap());
    }
}
