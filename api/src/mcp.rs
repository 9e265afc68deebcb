//! `/mcp`. Its tools call the API with the request's own key, over connections within this process. So
//! they can do nothing that the key cannot, and work on a control as they do on a host.

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::Response;
use kindling_client::Client;
use kindling_model::ErrorCode;
use kindling_runtime::{Error, Limits};
use tokio::io::DuplexStream;

use crate::body::{BodyBudget, Sender};
use crate::error::{ApiError, Result};
use crate::{auth, e2b, ports};

pub struct Mcp {
    body_budget: BodyBudget,
}

impl Mcp {
    pub fn new(limits: &Limits) -> Self {
        Self { body_budget: BodyBudget::new(limits) }
    }

    /// A server in a sandbox may have the same path.
    pub fn takes(uri: &Uri, headers: &HeaderMap) -> bool {
        matches!(uri.path(), "/mcp" | "/mcp/")
            && ports::preview_target(headers).is_none()
            && e2b::Plane::of(uri, headers).is_none()
    }

    pub async fn answer(
        &self,
        request: Request,
        connect: Box<dyn Fn() -> DuplexStream + Send + Sync>,
    ) -> Result<Response> {
        let (head, body) = request.into_parts();
        let key = auth::require_bearer(&head.headers)?;
        let client = Client::in_process(&String::from_utf8_lossy(key), connect).map_err(refusal)?;
        // Only the holder of a key may take a part of the budget for bodies.
        client.templates().await.map_err(refusal)?;
        let mut unread = Request::new(body);
        unread.extensions_mut().insert(Sender::of_key(key));
        let (bytes, _reservation) = self.body_budget.read(unread).await?;
        Ok(kindling_mcp::answer(client, Request::from_parts(head, Body::from(bytes))).await)
    }
}

fn refusal(error: kindling_client::Error) -> ApiError {
    match error {
        kindling_client::Error::Refused { status: 401, .. }
        | kindling_client::Error::Settings(_) => {
            ApiError::new(StatusCode::UNAUTHORIZED, ErrorCode::Unauthorized, error.to_string())
        }
        error => Error::Busy(error.to_string()).into(),
    }
}
