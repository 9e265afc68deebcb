//! Brings up loopback and the one interface, whose address is the same in every guest.

use std::ffi::CStr;
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::AsFd;

use kindling_wire::net::{GATEWAY_ADDRESS, GUEST_ADDRESS, PREFIX_LEN};
use rustix::net::{AddressFamily, SocketType};

use crate::sys::ioctl;

const INTERFACE: &CStr = c"eth0";

pub fn bring_up() -> io::Result<()> {
    // The host's network slot drops IPv6, and router solicitations would wake an idle VM. The write
    // fails on a kernel without IPv6.
    let _ = std::fs::write("/proc/sys/net/ipv6/conf/eth0/disable_ipv6", "1");
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    let configure = |name: &CStr, operation, value| {
        let mut request = libc::ifreq { ifr_name: [0; libc::IFNAMSIZ], ifr_ifru: value };
        for (to, &from) in request.ifr_name.iter_mut().zip(name.to_bytes()) {
            *to = from as libc::c_char;
        }
        // SAFETY: each operation used below takes an `ifreq`.
        unsafe { ioctl(socket.as_fd(), operation, &mut request) }
    };
    let address = |ip| libc::__c_anonymous_ifr_ifru { ifru_addr: sockaddr(ip) };
    let up = libc::__c_anonymous_ifr_ifru { ifru_flags: libc::IFF_UP as libc::c_short };
    let mask = Ipv4Addr::from_bits(u32::MAX << (32 - PREFIX_LEN));
    configure(c"lo", libc::SIOCSIFFLAGS, up)?;
    configure(INTERFACE, libc::SIOCSIFADDR, address(GUEST_ADDRESS))?;
    configure(INTERFACE, libc::SIOCSIFNETMASK, address(mask))?;
    configure(INTERFACE, libc::SIOCSIFFLAGS, up)?;

    // SAFETY: `rtentry` holds only integers and a pointer that may be null.
    let mut route: libc::rtentry = unsafe { std::mem::zeroed() };
    route.rt_dst = sockaddr(Ipv4Addr::UNSPECIFIED);
    route.rt_genmask = sockaddr(Ipv4Addr::UNSPECIFIED);
    route.rt_gateway = sockaddr(GATEWAY_ADDRESS);
    route.rt_flags = libc::RTF_UP | libc::RTF_GATEWAY;
    // SAFETY: `SIOCADDRT` takes an `rtentry`.
    unsafe { ioctl(socket.as_fd(), libc::SIOCADDRT, &mut route) }
}

fn sockaddr(ip: Ipv4Addr) -> libc::sockaddr {
    // Two bytes of port come before the address.
    let mut sa_data = [0; 14];
    sa_data[2..6].copy_from_slice(&ip.octets().map(|byte| byte as libc::c_char));
    libc::sockaddr { sa_family: libc::AF_INET as libc::sa_family_t, sa_data }
}
