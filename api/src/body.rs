//! Reads request bodies that are held in memory whole, within one budget for the whole daemon.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::http::StatusCode;
use futures_util::StreamExt;
use kindling_model::ErrorCode;
use kindling_runtime::{Error, Limits};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::error::{ApiError, Result};

/// A body this small is outside the budget, so that clients which stall in large ones cannot hold up
/// ordinary requests. `limits.connections` bounds how many there are.
const SMALL_BYTES: usize = 16 * 1024;

const BUDGET_TIMEOUT: Duration = Duration::from_secs(10);
const BODY_TIMEOUT: Duration = Duration::from_secs(60);

pub struct BodyBudget {
    bytes: Arc<Semaphore>,
    /// The setting `limits.body_bytes`.
    pub max_body_bytes: usize,
}

/// A share of the body budget, released on drop.
#[derive(Default)]
pub struct BodyReservation(Option<OwnedSemaphorePermit>);

impl BodyBudget {
    pub fn new(limits: &Limits) -> Self {
        let bytes = Semaphore::new((limits.buffered_body_mib as usize) << 20).into();
        Self { bytes, max_body_bytes: limits.body_bytes }
    }

    pub async fn reserve(&self, bytes: usize) -> Result<BodyReservation> {
        let permit = timeout(BUDGET_TIMEOUT, self.bytes.clone().acquire_many_owned(bytes as u32));
        let busy = "other requests' bodies take up all of limits.buffered_body_mib";
        let permit = permit.await.map_err(|_| Error::Busy(busy.into()))?;
        Ok(BodyReservation(permit.ok()))
    }

    /// A large body reserves its whole length at once, since partial reservations could deadlock.
    pub async fn read(&self, body: Body) -> Result<(Vec<u8>, BodyReservation)> {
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
                    reservation = self.reserve(expected).await?;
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
