//! Reads request bodies that are held in memory whole, within one budget for the whole daemon.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::body::HttpBody;
use axum::extract::Request;
use axum::http::StatusCode;
use futures_util::StreamExt;
use kindling_model::ErrorCode;
use kindling_runtime::{Caller, Error, Limits};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};

use crate::error::{ApiError, Result};

/// A body this small is outside the budget, so that clients which stall in large ones cannot hold up
/// ordinary requests. `limits.connections` bounds how many there are.
pub const SMALL_BYTES: usize = 16 * 1024;

const BUDGET_TIMEOUT: Duration = Duration::from_secs(10);
const BURST_CHECK: Duration = Duration::from_secs(2);
const BODY_TIMEOUT: Duration = Duration::from_secs(60);

pub struct BodyBudget {
    bytes: Arc<Semaphore>,
    /// Each tenant may take half of the budget, so that its clients cannot hold up everyone else's.
    shares: Mutex<HashMap<Sender, Arc<Semaphore>>>,
    share_bytes: usize,
    total_bytes: usize,
    /// Locked from when a body has had to wait until the memory of that burst is released.
    burst: Arc<tokio::sync::Mutex<()>>,
    /// The setting `limits.body_bytes`.
    pub max_body_bytes: usize,
}

/// The tenant that a body counts against. A request that has no API key carries it as an extension.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Sender(pub String);

impl Sender {
    /// For a server that does not know whose a key is. The keys then share the budget in 64 groups.
    pub fn of_key(key: &[u8]) -> Self {
        Self((crc32fast::hash(key) % 64).to_string())
    }
}

/// A part of the body budget, released on drop.
#[derive(Default)]
pub struct BodyReservation(Option<[OwnedSemaphorePermit; 2]>);

impl BodyBudget {
    pub fn new(limits: &Limits) -> Self {
        let (total, max_body_bytes) =
            ((limits.buffered_body_mib as usize) << 20, limits.body_bytes);
        let (bytes, share_bytes) = (Semaphore::new(total).into(), max_body_bytes.max(total / 2));
        Self {
            bytes,
            shares: Mutex::default(),
            burst: Arc::default(),
            total_bytes: total,
            share_bytes,
            max_body_bytes,
        }
    }

    pub async fn reserve(&self, sender: &Sender, bytes: usize) -> Result<BodyReservation> {
        let new_share = || Semaphore::new(self.share_bytes).into();
        let share = self.shares.lock().entry(sender.clone()).or_insert_with(new_share).clone();
        if share.available_permits() < bytes {
            self.release_memory_after_burst();
        }
        let acquire = async {
            let own = share.acquire_many_owned(bytes as u32).await.ok()?;
            Some([own, self.bytes.clone().acquire_many_owned(bytes as u32).await.ok()?])
        };
        let busy = "too many large bodies are in memory; see limits.buffered_body_mib";
        let permits = timeout(BUDGET_TIMEOUT, acquire).await;
        Ok(BodyReservation(permits.map_err(|_| Error::Busy(busy.into()))?))
    }

    /// The allocator would otherwise keep all that the bodies and their connections have freed.
    fn release_memory_after_burst(&self) {
        let Ok(burst) = self.burst.clone().try_lock_owned() else { return };
        let (bytes, total) = (self.bytes.clone(), self.total_bytes);
        tokio::spawn(async move {
            while bytes.available_permits() < total - total / 8 {
                sleep(BURST_CHECK).await;
            }
            sleep(BURST_CHECK).await;
            drop(burst);
            #[cfg(target_env = "gnu")]
            #[expect(unsafe_code)]
            // SAFETY: this has no preconditions, and any thread may call it.
            tokio::task::spawn_blocking(|| unsafe { libc::malloc_trim(0) });
        });
    }

    /// A large body reserves its whole length at once, since partial reservations could deadlock.
    pub async fn read(&self, request: Request) -> Result<(Vec<u8>, BodyReservation)> {
        let (head, body) = request.into_parts();
        let sender = || match head.extensions.get::<Caller>() {
            Some(caller) => Sender(caller.tenant().to_string()),
            None => head.extensions.get().cloned().unwrap_or_default(),
        };
        let (most, declared) = (self.max_body_bytes, body.size_hint().exact());
        let expected = declared.map_or(most, |len| most.min(len as usize));
        let read = async {
            let (mut bytes, mut reservation) = (Vec::new(), BodyReservation::default());
            let mut pieces = body.into_data_stream();
            while let Some(piece) = pieces.next().await {
                let piece =
                    piece.map_err(|e| ApiError::invalid(format!("the body broke off: {e}")))?;
                let len = bytes.len() + piece.len();
                if len > most {
                    let message =
                        format!("the body is over {most} bytes, which is limits.body_bytes");
                    return Err(ApiError::new(
                        StatusCode::PAYLOAD_TOO_LARGE,
                        ErrorCode::TooLarge,
                        message,
                    ));
                }
                if len > SMALL_BYTES && reservation.0.is_none() {
                    reservation = self.reserve(&sender(), expected).await?;
                    bytes.reserve_exact(expected.saturating_sub(bytes.len()));
                }
                bytes.extend_from_slice(&piece);
            }
            Ok((bytes, reservation))
        };
        let slow = |_| {
            ApiError::new(
                StatusCode::REQUEST_TIMEOUT,
                ErrorCode::Timeout,
                "the body came too slowly",
            )
        };
        timeout(BODY_TIMEOUT, read).await.map_err(slow)?
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn one_tenant_can_take_only_half_of_the_budget() {
        let budget = BodyBudget::new(&Limits { buffered_body_mib: 4, ..Limits::default() });
        let reserve = async |tenant: &str| budget.reserve(&Sender(tenant.into()), 2 << 20).await;
        let first = reserve("a").await.unwrap();
        assert!(reserve("a").await.is_err());
        let _second = reserve("b").await.unwrap();
        assert!(reserve("c").await.is_err());
        drop(first);
        assert!(reserve("c").await.is_ok());
    }
}
