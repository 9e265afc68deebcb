//! One guest's DNS state: a cache of the host's lookups, and the answers given to the guest.

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use dns_lookup::{AddrInfoHints, LookupErrorKind, SockType, getaddrinfo};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::rate_limiter::RateLimiter;

/// How long the gateway caches a lookup, and the TTL of its answers to the guest.
pub const TTL: Duration = Duration::from_secs(30);

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_LOOKUPS: usize = 8;
const MAX_ADDRESSES: usize = 8;
const MAX_RESOLVED: usize = 256;
const MAX_ANSWERS: usize = 1024;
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
    /// Lookups have their own rate limit, since a connection can cause one without a DNS query.
    rate_limiter: RateLimiter,
    /// Oldest first, as is `answers`.
    resolved: Mutex<VecDeque<(String, Vec<IpAddr>, Instant)>>,
    answers: Mutex<VecDeque<(Ipv4Addr, String)>>,
}

impl Names {
    pub fn new(per_s: u64) -> Self {
        let (lookups, rate_limiter) =
            (Arc::new(Semaphore::new(MAX_LOOKUPS)), RateLimiter::new(per_s));
        Self { lookups, rate_limiter, resolved: Mutex::default(), answers: Mutex::default() }
    }

    /// Resolves with `getaddrinfo`, like any program on the host. The caller must have checked that
    /// the policy allows the name.
    pub async fn resolve(&self, name: &str) -> Result<Vec<IpAddr>, LookupError> {
        let is_fresh = |(own, _, at): &&(String, _, Instant)| own == name && at.elapsed() < TTL;
        if let Some((_, addresses, _)) = self.resolved.lock().iter().rfind(is_fresh) {
            return Ok(addresses.clone());
        }
        self.rate_limiter.take(1).await;
        let lookup = async {
            // The blocking thread holds the permit, since its lookup cannot be cancelled.
            let (permit, owned) = (self.lookups.clone().acquire_owned().await, name.to_owned());
            tokio::task::spawn_blocking(move || (look_up(&owned), drop(permit)).0).await.ok()
        };
        let found = tokio::time::timeout(LOOKUP_TIMEOUT, lookup).await.ok().flatten();
        let addresses = found.ok_or(LookupError::Unanswered)??;
        let entry = (name.into(), addresses.clone(), Instant::now());
        push(&mut self.resolved.lock(), entry, MAX_RESOLVED);
        Ok(addresses)
    }

    pub fn record_answer(&self, address: Ipv4Addr, name: &str) {
        let (entry, mut answers) = ((address, name.to_owned()), self.answers.lock());
        answers.retain(|old| *old != entry);
        push(&mut answers, entry, MAX_ANSWERS);
    }

    /// The names that the guest resolved to this address, latest first.
    pub fn at(&self, address: Ipv4Addr) -> Vec<String> {
        let answers = self.answers.lock();
        let there = answers.iter().rev().filter(|(own, _)| *own == address);
        there.take(MAX_NAMES_AT_ONE_ADDRESS).map(|(_, name)| name.clone()).collect()
    }
}

/// A placeholder for a name whose real address the guest may not see. It is in 198.18.0.0/15, which
/// is never dialled.
pub fn placeholder_address(name: &str) -> Ipv4Addr {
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
    // The limit is per address family, since the host may have a route for only one.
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
