//! The two ends, joined by a line that is cut at random places.

use kindling_wire::{Error, GuestLink, HostLink, Stream, ToGuest, ToHost};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

#[derive(Clone, Debug)]
enum Step {
    HostSends,
    GuestSends(Vec<u8>),
    /// This many bytes travel to the guest.
    Down(usize),
    Up(usize),
    /// What is in flight is lost. Only on vsock does the guest notice.
    Cut {
        noticed: bool,
    },
}

struct Line {
    host: HostLink,
    guest: GuestLink,
    at_host: Vec<ToHost>,
    at_guest: Vec<ToGuest>,
}

impl Line {
    fn new() -> Self {
        let mut host = HostLink::new(7);
        host.connected();
        Self { host, guest: GuestLink::default(), at_host: vec![], at_guest: vec![] }
    }

    fn down(&mut self, limit: usize) -> usize {
        let bytes = self.host.outgoing();
        let len = bytes.len().min(limit);
        self.guest.feed(&bytes[..len]);
        self.host.wrote(len);
        self.at_guest.extend(std::iter::from_fn(|| self.guest.receive()));
        len
    }

    fn up(&mut self, limit: usize) -> usize {
        let bytes = self.guest.outgoing();
        let len = bytes.len().min(limit);
        self.host.feed(&bytes[..len]);
        self.guest.wrote(len);
        self.at_host.extend(std::iter::from_fn(|| self.host.receive().unwrap()));
        len
    }

    fn cut(&mut self, noticed: bool) {
        let lost = self.guest.outgoing().len() / 2;
        self.guest.wrote(lost);
        if noticed {
            self.guest.disconnected();
        }
        self.host.connected();
    }

    fn settle(&mut self) {
        while self.down(usize::MAX) + self.up(usize::MAX) > 0 {}
    }
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        2 => Just(Step::HostSends),
        2 => prop::collection::vec(any::<u8>(), 0..600).prop_map(Step::GuestSends),
        3 => (0..80usize).prop_map(Step::Down),
        3 => (0..900usize).prop_map(Step::Up),
        1 => any::<bool>().prop_map(|noticed| Step::Cut { noticed }),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn cuts_lose_and_repeat_nothing(steps in prop::collection::vec(step(), 0..300)) {
        let mut line = Line::new();
        let (mut from_host, mut from_guest) = (vec![], vec![]);
        for (index, step) in (0..).zip(steps) {
            match step {
                Step::HostSends => {
                    from_host.push(ToGuest::Ping(index));
                    line.host.send(from_host.last().unwrap()).unwrap();
                }
                Step::GuestSends(bytes) => {
                    from_guest.push(ToHost::Output { command: index, stream: Stream::Stdout, bytes });
                    line.guest.send(from_guest.last().unwrap()).unwrap();
                }
                Step::Down(limit) => drop(line.down(limit)),
                Step::Up(limit) => drop(line.up(limit)),
                Step::Cut { noticed } => line.cut(noticed),
            }
        }
        line.settle();
        prop_assert_eq!(line.at_guest, from_host);
        prop_assert_eq!(line.at_host, from_guest);
    }

    #[test]
    fn garbage_is_never_a_message(garbage in prop::collection::vec(any::<u8>(), 1..2000)) {
        let mut line = Line::new();
        line.settle();
        line.host.feed(&[1]);
        line.host.feed(&garbage);
        line.host.feed(&[0]);
        prop_assert_eq!(line.host.receive(), Err(Error::Corrupt));
    }
}

#[test]
fn a_new_host_takes_over_a_guest() {
    let mut line = Line::new();
    line.host.send(&ToGuest::Ping(1)).unwrap();
    line.settle();
    line.guest.send(&ToHost::Pong(1)).unwrap();
    line.host = HostLink::new(8);
    line.host.connected();
    line.host.send(&ToGuest::Ping(2)).unwrap();
    line.settle();
    assert_eq!(line.at_guest, [ToGuest::Ping(1), ToGuest::Ping(2)]);
    assert_eq!(line.at_host, [ToHost::Pong(1)]);
}

#[test]
fn an_endless_frame_is_refused() {
    let mut line = Line::new();
    line.settle();
    line.host.feed(&[1; 70_000]);
    assert!(matches!(line.host.receive(), Err(Error::Oversized(_))));
}

#[test]
fn endless_noise_before_the_welcome_is_refused() {
    let mut host = Line::new().host;
    let error = (0..100).find_map(|_| {
        host.feed(&[1; 65_536]);
        host.receive().err()
    });
    assert!(matches!(error, Some(Error::NoGreeting(_))));
}

#[test]
fn a_guest_that_acknowledges_nothing_cannot_bloat_the_host() {
    let mut host = Line::new().host;
    let error = (0..1_000_000).find_map(|token| host.send(&ToGuest::Ping(token)).err());
    assert_eq!(error, Some(Error::Backlog));
}

/// Agents in stored snapshots read exactly these bytes. They accept a hello of any version, so only
/// its version number and checksum may change.
#[test]
fn the_encoding_of_version_1_is_fixed() {
    let mut host = Line::new().host;
    host.send(&ToGuest::Credit { command: 300, bytes: 5 }).unwrap();
    let mut bytes = host.outgoing().to_vec();
    host.wrote(bytes.len());
    bytes.extend(host.outgoing());
    let first_hello = [0, 1, 4, 1, 7, 8, 5, 245, 12, 8, 179, 0];
    let hello = [0, 1, 4, 7, 7, 8, 5, 41, 83, 99, 150, 0];
    let credit = [2, 2, 1, 9, 3, 172, 2, 5, 176, 83, 120, 138, 0];
    assert_eq!(bytes, [&hello[..], &credit].concat());
    let mut guest = GuestLink::default();
    guest.feed(&[&first_hello[..], &credit].concat());
    assert_eq!(guest.receive(), Some(ToGuest::Credit { command: 300, bytes: 5 }));
}
