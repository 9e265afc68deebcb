//! Classifies the addresses that are not on the public internet. Does no I/O.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// Describes an address (such as "a private address"), or returns `None` if it is public.
pub fn classify(address: IpAddr) -> Option<&'static str> {
    let inner = equivalent_addresses(address).find_map(|address| match address {
        IpAddr::V4(address) => classify_v4(address),
        IpAddr::V6(_) => None,
    });
    match address {
        IpAddr::V4(_) => inner,
        IpAddr::V6(address) => classify_v6(address, inner),
    }
}

fn classify_v4(address: Ipv4Addr) -> Option<&'static str> {
    Some(match address.octets() {
        // The last is Azure's, which is inside a public range.
        [169, 254, 169, 254] | [100, 100, 100, 200] | [192, 0, 0, 192] | [168, 63, 129, 16] => {
            "a cloud's metadata address"
        }
        [127, ..] => "a loopback address",
        [169, 254, ..] => "a link-local address",
        [10, ..] | [172, 16..=31, ..] | [192, 168, ..] => "a private address",
        [100, 64..=127, ..] => "a carrier-grade NAT address",
        [224..=239, ..] => "a multicast address",
        [0, ..] | [192, 0, 0, _] | [192, 88, 99, _] | [198, 18..=19, ..] | [240..=255, ..] => {
            "a reserved address"
        }
        _ => return None,
    })
}

/// `inner` is the classification of the IPv4 addresses embedded in `address`.
fn classify_v6(address: Ipv6Addr, inner: Option<&'static str>) -> Option<&'static str> {
    Some(match address.segments() {
        [0, 0, 0, 0, 0, 0, 0, 1] => "a loopback address",
        [0xfe80..=0xfebf, ..] => "a link-local address",
        [0xfc00..=0xfdff | 0xfec0..=0xfeff, ..] => "a private address",
        [0xff00..=0xffff, ..] => "a multicast address",
        // Global, IPv4-mapped, and NAT64's well-known prefix.
        [0x2000..=0x3fff, ..] | [0, 0, 0, 0, 0, 0xffff, ..] | [0x64, 0xff9b, 0, 0, 0, 0, ..] => {
            inner?
        }
        _ => inner.unwrap_or("a reserved address"),
    })
}

/// The address, and each IPv4 address to which a translator or a tunnel would take it.
pub fn equivalent_addresses(address: IpAddr) -> impl Iterator<Item = IpAddr> {
    let v4 = |high: u16, low: u16| Some(Ipv4Addr::from(u32::from(high) << 16 | u32::from(low)));
    let (mut by_prefix, mut by_suffix) = ([None; 2], None);
    if let IpAddr::V6(address) = address {
        by_prefix = match address.segments() {
            // Compatible, mapped, translated and NAT64.
            [0, 0, 0, 0, 0, 0 | 0xffff, high, low]
            | [0, 0, 0, 0, 0xffff, 0, high, low]
            | [0x64, 0xff9b, .., high, low] => [v4(high, low), None],
            // 6to4.
            [0x2002, high, low, ..] => [v4(high, low), None],
            // Teredo: a server, and a client with its bits inverted.
            [0x2001, 0, a, b, _, _, high, low] => [v4(a, b), v4(!high, !low)],
            _ => [None; 2],
        };
        // ISATAP.
        if let [.., 0 | 0x200, 0x5efe, high, low] = address.segments() {
            by_suffix = v4(high, low);
        }
    }
    let inner = by_prefix.into_iter().chain([by_suffix]).flatten().map(IpAddr::V4);
    [address].into_iter().chain(inner)
}

#[cfg(test)]
mod tests {
    use ipnet::{Ipv4Net, Ipv6Net};
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;

    const CLOSED_V4: &[&str] = &[
        "0.0.0.0/8",
        "10.0.0.0/8",
        "100.64.0.0/10",
        "127.0.0.0/8",
        "168.63.129.16/32",
        "169.254.0.0/16",
        "172.16.0.0/12",
        "192.0.0.0/24",
        "192.88.99.0/24",
        "192.168.0.0/16",
        "198.18.0.0/15",
        "224.0.0.0/3",
    ];

    const CLOSED_V6: &[&str] =
        &["::/96", "64:ff9b:1::/48", "100::/64", "fc00::/7", "fe80::/10", "fec0::/10", "ff00::/8"];

    /// Addresses inside the non-public ranges, at and just past their ends, and at random.
    fn boundary_v4() -> impl Strategy<Value = Ipv4Addr> {
        (select(CLOSED_V4), any::<u32>(), 0..6usize).prop_map(|(range, bits, place)| {
            let range: Ipv4Net = range.parse().unwrap();
            let (first, last) = (range.network().to_bits(), range.broadcast().to_bits());
            let within = first | bits & range.hostmask().to_bits();
            [first.wrapping_sub(1), first, within, last, last.wrapping_add(1), bits][place].into()
        })
    }

    fn is_listed(address: Ipv4Addr) -> bool {
        CLOSED_V4.iter().any(|range| range.parse::<Ipv4Net>().unwrap().contains(&address))
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, ..crate::seeded() })]

        #[test]
        fn ipv4_is_closed_in_the_listed_ranges_and_nowhere_else(address in boundary_v4()) {
            prop_assert_eq!(classify(address.into()).is_some(), is_listed(address));
        }

        #[test]
        fn an_ipv6_spelling_is_as_closed_as_what_it_spells(address in boundary_v4()) {
            let (high, low) = ((address.to_bits() >> 16) as u16, address.to_bits() as u16);
            for text in [
                format!("::ffff:{address}"),
                format!("64:ff9b::{address}"),
                format!("2002:{high:x}:{low:x}::1"),
                format!("2001:0:cb00:7101::{:x}:{:x}", !high, !low),
                format!("2001:db8::5efe:{address}"),
            ] {
                prop_assert_eq!(classify(text.parse().unwrap()), classify(address.into()), "{}", text);
            }
            for text in [format!("::{address}"), format!("::ffff:0:{address}")] {
                prop_assert!(classify(text.parse().unwrap()).is_some(), "{}", text);
            }
        }

        #[test]
        fn ipv6_is_closed_outside_the_global_range(range in select(CLOSED_V6), bits: u128) {
            let range: Ipv6Net = range.parse().unwrap();
            let closed = range.network().to_bits() | bits & range.hostmask().to_bits();
            prop_assert!(classify(Ipv6Addr::from(closed).into()).is_some());
            prop_assert_eq!(classify(Ipv6Addr::from(0x2600 << 112 | bits >> 16).into()), None);
        }
    }

    #[test]
    fn metadata_addresses_are_closed() {
        for text in ["169.254.169.254", "169.254.170.2", "100.100.100.200", "fd00:ec2::254", "::"] {
            assert!(classify(text.parse().unwrap()).is_some(), "{text}");
        }
    }
}
