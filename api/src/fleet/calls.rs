//! Answers the calls of controls and other nodes.

use std::sync::Arc;

use axum::Json;
use axum::extract::Request;
use kindling_model::Drained;
use kindling_peer::protocol::Call;
use kindling_runtime::fleet::Node;
use serde_json::{Value, json};

use crate::error::{ApiError, Result};
use crate::{App, e2b};

/// Each of a fork's children comes with its `env`.
const MAX_CALL_BYTES: usize = 256 << 20;

pub async fn answer(app: &Arc<App>, node: &Arc<Node>, request: Request) -> Result<Json<Value>> {
    let body = axum::body::to_bytes(request.into_body(), MAX_CALL_BYTES).await;
    let call = serde_json::from_slice(&body.map_err(|error| ApiError::invalid(error.to_string()))?);
    let call =
        call.map_err(|_| ApiError::invalid("the call needs a newer kindling on this node"))?;
    if !matches!(call, Call::Outage { .. } | Call::Has { .. }) {
        node.check_lease()?;
    }
    Ok(Json(match call {
        Call::Outage { control } => json!(node.note_outage(&control)),
        Call::ApplySettings => json!(node.apply_settings().await?),
        Call::StoreEvents => json!(node.logs.store_events().await?),
        Call::StoreAudit => json!(node.logs.store_audit().await?),
        Call::StoreKeyUses => json!(app.runtime.metering.store_key_uses().await?),
        Call::DeleteBuilds { tenant } => {
            let tenants = &app.runtime.tenants;
            json!(app.delete_builds_of(&tenants.find_named(&tenants.admin(), &tenant)?).await?)
        }
        Call::StoreMetering { tenant, sandbox } => {
            json!(app.runtime.metering.store(tenant, sandbox).await?)
        }
        Call::Has { id } => json!(node.routing.has(&id)),
        Call::HasSigner { is_write, query } => json!(e2b::has_signer(app, is_write, &query).await),
        Call::GiveVolume { id, to } => json!(node.routing.give_volume(id, to).await?),
        Call::TakeOver { unit, state } => json!(node.take_over(unit, state).await?),
        Call::StartChildren { manifest, children } => {
            json!(node.start_children(&manifest, children.into()).await?)
        }
        Call::Delete { id } => json!(node.delete(&id).await?),
        Call::Drain { is_draining: true } => json!(node.drain().await?),
        Call::Drain { is_draining: false } => {
            node.set_closed(false).await;
            json!(Drained::default())
        }
    }))
}
