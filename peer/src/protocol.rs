//! What controls and nodes say to each other, over HTTP/1.1 and mutual TLS.
//!
//! A control relays a client's request as it is, with the headers below. All else is a [`Call`].
//! Members of two releases talk to each other, so nothing here may be renamed or removed.

use hyper::header::{HeaderMap, HeaderName};
use serde::{Deserialize, Serialize};

const PREFIX: &str = "kindling-fleet-";

/// In a request: its body is a [`Call`].
pub const CALL: HeaderName = HeaderName::from_static("kindling-fleet-call");

/// In a request: it has no body, and only asks whether this is the right node. The answer is 204, or
/// what the request itself would get.
pub const PROBE: HeaderName = HeaderName::from_static("kindling-fleet-probe");

/// In a request: it has no body, and only asks whether its API key is valid. The answer is as to a probe.
pub const CHECK_KEY: HeaderName = HeaderName::from_static("kindling-fleet-check-key");

/// In a request: the names of the volumes that its body uses, with commas between them.
pub const VOLUMES: HeaderName = HeaderName::from_static("kindling-fleet-volumes");

/// In a request: the node that has those volumes is full, so they are to come to this one.
pub const PULL: HeaderName = HeaderName::from_static("kindling-fleet-pull");

/// In a reply: the request has had no effect, and belongs to the node with this id.
pub const OWNER: HeaderName = HeaderName::from_static("kindling-fleet-owner");

/// In a reply: the request has had no effect, and another node may have room for it.
pub const FULL: HeaderName = HeaderName::from_static("kindling-fleet-full");

/// The value of [`FULL`] if this node may have room too, once other work has ended.
pub const FOR_NOW: &str = "for-now";

/// In a reply: the id of the sandbox that the request has created.
pub const CREATED: HeaderName = HeaderName::from_static("kindling-fleet-created");

/// Neither a client nor a sandbox's server may send these headers.
pub fn remove_headers(headers: &mut HeaderMap) {
    let own: Vec<_> =
        headers.keys().filter(|it| it.as_str().starts_with(PREFIX)).cloned().collect();
    own.into_iter().for_each(|name| drop(headers.remove(name)));
}

/// The reply is JSON, or an error as the API has them. It is `null` unless a variant says otherwise.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Call {
    /// This control cannot reach PostgreSQL, and will give up no node for a lease.
    Outage { control: String },
    /// Apply the latest settings.
    ApplySettings,
    /// Store the latest events.
    StoreEvents,
    /// Store the latest audit records.
    StoreAudit,
    /// Store when keys were last used.
    StoreKeyUses,
    /// Cancel and forget the builds of a tenant that is being deleted.
    DeleteBuilds { tenant: String },
    /// Meter these sandboxes now, and store all usage and logs.
    StoreMetering { tenant: Option<String>, sandbox: Option<String> },
    /// Does the node have the sandbox with this id? The reply is a boolean.
    Has { id: String },
    /// Has one of the node's sandboxes signed this query of E2B's `/files`? The reply is a boolean.
    HasSigner { is_write: bool, query: String },
    /// Give a volume that has no writer to the node `to`.
    GiveVolume { id: String, to: String },
    /// Take over records that have been given to the node, and bring a sandbox to this state.
    TakeOver { unit: String, state: Option<kindling_model::State> },
    /// Start some of a fork's children, all or none. The reply is the sandboxes.
    StartChildren { manifest: String, children: Vec<serde_json::Value> },
    /// Delete a sandbox, a checkpoint or a volume.
    Delete { id: String },
    /// Move everything to other nodes, or stop refusing work. The reply is a `Drained`.
    Drain { is_draining: bool },
}
