//! One guest's names: what the host resolves them to, and which addresses the guest was told.

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use dns_lookup::{AddrInfoHints, LookupErrorKind, SockType, getaddrinfo};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::pace::Pace;

/// How long the gateway keeps a lookup, and the guest an answer.
pub const TTL: Duration = Duration::from_secs(30);

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_LOOKUPS: usize = 8;
const MAX_ADDRESSES: usize = 8;
const MAX_RESOLVED: usize = 256;
const MAX_TOLD: usize = 1024;
const MAX_NAMES_AT_ONE_ADDRESS: usize = 16;

#[derive(Clone, Debug, thiserror::Error)]
pub enum LookupError {
    #[error("the name is not known")]
    Unknown,
    #[error("the host's resolver gave no answer")]
    Unanswered,
}

pub struct Names {
    lookups: Arc<Semaphore>,
    /// A connection can cause a lookup too, with no query.
    pace: Pace,
    /// Both hold the oldest first.
    resolved: Mutex<VecDeque<(String, Vec<IpAddr>, Instant)>>,
    told: Mutex<VecDeque<(Ipv4Addr, String)>>,
}

impl Names {
    pub fn new(per_s: u64) -> Self {
        let (lookups, pace) = (Arc::new(Semaphore::new(MAX_LOOKUPS)), Pace::new(per_s));
        Self { lookups, pace, resolved: Mutex::default(), told: Mutex::default() }
    }

    /// Asks the C library, as any program on the host would. The name must be an allowed one.
    pub async fn resolve(&self, name: &str) -> Result<Vec<IpAddr>, LookupError> {
        let is_fresh = |(own, _, at): &&(String, _, Instant)| own == name && at.elapsed() < TTL;
        if let Some((_, addresses, _)) = self.resolved.lock().iter().rfind(is_fresh) {
            return Ok(addresses.clone());
        }
        self.pace.take(1).await;
        let lookup = async {
            // The thread holds the permit, as nothing can cancel its lookup.
            let (permit, owned) = (self.lookups.clone().acquire_owned().await, name.to_owned());
            tokio::task::spawn_blocking(move || (look_up(&owned), drop(permit)).0).await.ok()
        };
        let found = tokio::time::timeout(LOOKUP_TIMEOUT, lookup).await.ok().flatten();
        let addresses = found.ok_or(LookupError::Unanswered)??;
        let entry = (name.into(), addresses.clone(), Instant::now());
        push(&mut self.resolved.lock(), entry, MAX_RESOLVED);
        Ok(addresses)
    }

    pub fn note_told(&self, address: Ipv4Addr, name: &str) {
        let (entry, mut told) = ((address, name.to_owned()), self.told.lock());
        told.retain(|old| *old != entry);
        push(&mut told, entry, MAX_TOLD);
    }

    /// The names for which the guest was told this address, latest first.
    pub fn at(&self, address: Ipv4Addr) -> Vec<String> {
        let told = self.told.lock();
        let there = told.iter().rev().filter(|(own, _)| *own == address);
        there.take(MAX_NAMES_AT_ONE_ADDRESS).map(|(_, name)| name.clone()).collect()
    }
}

/// An address in 198.18.0.0/15, which is never dialled, for a name whose own the guest cannot have.
pub fn stand_in(name: &str) -> Ipv4Addr {
    const FIRST: u32 = Ipv4Addr::new(198, 18, 0, 1).to_bits();
    (FIRST + crc32fast::hash(name.as_bytes()) % 0x1_fffe).into()
}

fn push<T>(queue: &mut VecDeque<T>, entry: T, most: usize) {
    if queue.len() == most {
        queue.pop_front();
    }
    queue.push_back(entry);
}

fn look_up(name: &str) -> Result<Vec<IpAddr>, LookupError> {
    // The standard library would keep only the text of the error.
    let hints = AddrInfoHints { socktype: SockType::Stream.into(), ..AddrInfoHints::default() };
    let found = getaddrinfo(Some(name), None, Some(hints)).map_err(|error| match error.kind() {
        LookupErrorKind::NoName | LookupErrorKind::NoData => LookupError::Unknown,
        _ => LookupError::Unanswered,
    })?;
    // So many of each family, as the host may have a route for only one.
    let (mut addresses, mut counts) = (Vec::new(), [0; 2]);
    for address in found.flatten().map(|found| found.sockaddr.ip().to_canonical()) {
        let count = &mut counts[usize::from(address.is_ipv6())];
        if *count < MAX_ADDRESSES && !addresses.contains(&address) {
            *count += 1;
            addresses.push(address);
        }
    }
    Ok(addresses)
}
