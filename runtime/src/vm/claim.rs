//! Sends a guest its claims: its names, its variables, the time and fresh entropy.
//!
//! A pooled guest has had all but the variables, and its clock is kept right. So a hit with no
//! variables sends nothing, and the guest's first work is the first command.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use kindling_keys::random;
use kindling_model::SandboxId;
use kindling_wire::{Claim, ToGuest};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use tokio::sync::mpsc::UnboundedSender;

use super::session::Request;

const RENEWAL_INTERVAL: Duration = Duration::from_secs(60);

pub struct Claims {
    hostname: String,
    machine_id: String,
    requests: UnboundedSender<Request>,
    /// Set only while the VM is in a pool. It is wall time, which counts a suspend of the host too.
    renewed_at: Mutex<Option<SystemTime>>,
}

impl Claims {
    pub fn new(id: SandboxId, requests: UnboundedSender<Request>) -> Arc<Self> {
        let hostname = id.to_string();
        let machine_id = hex::encode(&Sha256::digest(&hostname)[..16]);
        Arc::new(Self { hostname, machine_id, requests, renewed_at: Mutex::default() })
    }

    /// Ends the renewals, and queues a claim unless the last renewal has said the same.
    pub fn claim(&self, env: Vec<(String, String)>) {
        let mut renewed_at = self.renewed_at.lock();
        let age = renewed_at.take().and_then(|time| time.elapsed().ok());
        if !env.is_empty() || age.is_none_or(|age| age > 2 * RENEWAL_INTERVAL) {
            self.send(env);
        }
    }

    /// Sends a claim now, and again at intervals until [`Self::claim`] is called. Each time, it calls
    /// `while_pooled`.
    pub fn start_renewals(self: &Arc<Self>, while_pooled: impl Fn() + Send + 'static) {
        while_pooled();
        *self.renewed_at.lock() = Some(SystemTime::now());
        self.send(Vec::new());
        let this = Arc::downgrade(self);
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(RENEWAL_INTERVAL).await;
                if !this.upgrade().is_some_and(|this| this.renew()) {
                    return;
                }
                while_pooled();
            }
        });
    }

    /// The lock is held while it sends, so that no renewal follows a claim and clears its variables.
    fn renew(&self) -> bool {
        let mut renewed_at = self.renewed_at.lock();
        if renewed_at.is_some() {
            *renewed_at = Some(SystemTime::now());
            self.send(Vec::new());
        }
        renewed_at.is_some()
    }

    fn send(&self, env: Vec<(String, String)>) {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let _ = self.requests.send(Request::Tell(ToGuest::Claim(Claim {
            unix_time_ns: now.as_nanos() as u64,
            entropy: random(),
            hostname: self.hostname.clone(),
            machine_id: self.machine_id.clone(),
            env,
        })));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_hit_sends_a_claim_only_for_its_variables_and_ends_the_renewals() {
        for (env, claims_of_the_hit) in [(vec![], 0), (vec![("A".into(), "b".into())], 1)] {
            let (requests, sent) = tokio::sync::mpsc::unbounded_channel();
            let claims = Claims::new(SandboxId::from_bytes([1; 8]), requests);
            claims.start_renewals(|| ());
            tokio::time::sleep(RENEWAL_INTERVAL * 5 / 2).await;
            assert_eq!(sent.len(), 3);
            claims.claim(env);
            tokio::time::sleep(RENEWAL_INTERVAL * 3).await;
            assert_eq!(sent.len(), 3 + claims_of_the_hit);
            claims.claim(Vec::new());
            assert_eq!(sent.len(), 4 + claims_of_the_hit);
        }
    }
}
