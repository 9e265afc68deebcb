//! Reads a key service's reply, and tells a refusal from an outage.

use std::error::Error;

use http_body_util::{BodyExt, Limited};
use serde_json::Value;

const MAX_REPLY_BYTES: usize = 64 * 1024;

/// No message holds a credential.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum ServiceError {
    #[error("the key service refuses: {0}")]
    Refused(String),
    #[error("the key service is unreachable: {0}")]
    Unreachable(String),
}

impl ServiceError {
    pub fn not_understood() -> Self {
        Self::Unreachable("its reply is not understood".into())
    }

    pub fn no_answer(error: &(dyn Error + 'static)) -> Self {
        let cause = std::iter::successors(Some(error), |it| (*it).source()).last();
        Self::Unreachable(cause.unwrap_or(error).to_string())
    }
}

/// Returns the status, and the body if it is JSON.
pub async fn read<B>(reply: hyper::Response<B>) -> Result<(u16, Value), ServiceError>
where
    B: hyper::body::Body<Error: Error + Send + Sync + 'static>,
{
    let status = reply.status().as_u16();
    let body = Limited::new(reply.into_body(), MAX_REPLY_BYTES).collect().await;
    let body = body.map_err(|error| ServiceError::no_answer(&*error))?.to_bytes();
    Ok((status, serde_json::from_slice(&body).unwrap_or_default()))
}

pub fn text(field: &Value) -> Result<String, ServiceError> {
    field.as_str().map(Into::into).ok_or_else(ServiceError::not_understood)
}
