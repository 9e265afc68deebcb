//! The addresses that every guest has. They never change, so a snapshot fits any network slot.

use std::net::Ipv4Addr;

pub const GUEST_ADDRESS: Ipv4Addr = Ipv4Addr::new(169, 254, 77, 2);
pub const GATEWAY_ADDRESS: Ipv4Addr = Ipv4Addr::new(169, 254, 77, 1);
pub const PREFIX_LEN: u8 = 30;
pub const GUEST_MAC: [u8; 6] = [0x02, 0x4b, 0x44, 0x00, 0x00, 0x02];
pub const GATEWAY_MAC: [u8; 6] = [0x02, 0x4b, 0x44, 0x00, 0x00, 0x01];

/// [`GUEST_MAC`] as colon-separated hex.
pub fn guest_mac_text() -> String {
    GUEST_MAC.map(|byte| format!("{byte:02x}")).join(":")
}
