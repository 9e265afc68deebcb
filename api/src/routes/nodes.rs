//! A fleet's nodes. A control answers the admin key itself, in `fleet/admin.rs`. These are the answers
//! of a host that is on its own.

use axum::Json;
use kindling_model::{Drained, ErrorBody, List, Node};
use kindling_runtime::Error;

use crate::error::ApiError;
use crate::extract::Name;

/// List a fleet's nodes
#[utoipa::path(get, path = "/v1/nodes", responses(
    (status = 200, description = "The nodes, by id. A host that is on its own has none", body = List<Node>),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn nodes() -> Json<List<Node>> {
    Json(Vec::new().into())
}

/// Move a node's sandboxes to other nodes, with their processes, and give it no new ones
///
/// A sandbox that no other node can take is suspended. The node stays drained across its restarts.
#[utoipa::path(post, path = "/v1/nodes/{id}/drain", params(("id" = String, Path)), responses(
    (status = 200, description = "How many had a VM, and what has stayed", body = Drained),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn drain_node(Name(id): Name) -> ApiError {
    no_such_node(&id)
}

/// Let a node take work again
#[utoipa::path(delete, path = "/v1/nodes/{id}/drain", params(("id" = String, Path)), responses(
    (status = 204, description = "It is not drained"),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn end_node_drain(Name(id): Name) -> ApiError {
    no_such_node(&id)
}

fn no_such_node(id: &str) -> ApiError {
    Error::NotFound(format!("there is no node {id:?}, since this host is not in a fleet")).into()
}
