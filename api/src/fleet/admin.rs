//! The routes that a control answers itself, so that they work when no node does.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::http::header::CONTENT_TYPE;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use kindling_control::Control;
use kindling_metastore::NodeRow;
use kindling_model::{Drained, List};
use kindling_peer::placement::is_serving;
use kindling_peer::protocol::Call;
use kindling_runtime::Error;
use serde::Deserialize;

use super::forward::{Attempt, Outgoing};
use crate::admin_key::AdminKey;
use crate::error::Result;
use crate::extract::{Nothing, parse};
use crate::query::Parameters;
use crate::routes::{METRICS_TYPE, health};

/// A node with many large sandboxes takes long. Its drain goes on after this too.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(3600);

pub struct Admin {
    control: Arc<Control>,
    key: AdminKey,
}

#[derive(Deserialize)]
struct MetricsQuery {
    node: Option<String>,
}

impl Admin {
    pub fn new(control: Arc<Control>, key: AdminKey) -> Self {
        Self { control, key }
    }

    pub fn is_key(&self, key: Option<&[u8]>) -> bool {
        key.is_some_and(|key| self.key.matches(key))
    }

    /// `None` leaves the request to a node, which knows whether to say 401, 403, 404 or 405.
    pub async fn answer(&self, request: &Outgoing, is_admin: bool) -> Result<Option<Response>> {
        let (control, uri) = (&self.control, &request.head.uri);
        let path: Vec<_> = uri.path().split('/').skip(1).collect();
        Ok(Some(match (&request.head.method, &path[..]) {
            (&Method::GET | &Method::HEAD, ["readyz"]) if !control.nodes.are_known() => {
                return Err(
                    Error::Busy("this control has not reached PostgreSQL yet".into()).into()
                );
            }
            (&Method::GET | &Method::HEAD, ["healthz" | "readyz"]) => {
                health().await.into_response()
            }
            _ if !is_admin => return Ok(None),
            (&Method::GET, ["metrics"]) => {
                match Parameters::decode(uri.query().unwrap_or_default()).parse()? {
                    MetricsQuery { node: None } => {
                        ([(CONTENT_TYPE, METRICS_TYPE)], control.encode_metrics()).into_response()
                    }
                    MetricsQuery { node: Some(id) } => {
                        match request.send_copy(control, &self.find(&id)?).await {
                            Attempt::Answered(response) => response,
                            _ => {
                                return Err(
                                    Error::Busy(format!("the node {id} does not answer")).into()
                                );
                            }
                        }
                    }
                }
            }
            (&Method::GET, ["v1", "nodes"]) => {
                let nodes = control.refresh_nodes().await.map_err(Error::from)?;
                Json(List::from(Vec::from_iter(nodes.iter().map(NodeRow::describe))))
                    .into_response()
            }
            (&Method::POST, ["v1", "nodes", id, "drain"]) => {
                parse::<Nothing>(request.bytes())?;
                Json(self.set_draining(id, true).await?).into_response()
            }
            (&Method::DELETE, ["v1", "nodes", id, "drain"]) => {
                self.set_draining(id, false).await?;
                StatusCode::NO_CONTENT.into_response()
            }
            _ => return Ok(None),
        }))
    }

    fn find(&self, id: &str) -> std::result::Result<NodeRow, Error> {
        self.control
            .nodes
            .find(id)
            .ok_or_else(|| Error::NotFound(format!("there is no node {id:?}")))
    }

    /// A node that is not serving learns of it when it is back.
    async fn set_draining(
        &self,
        id: &str,
        is_draining: bool,
    ) -> std::result::Result<Drained, Error> {
        let control = &self.control;
        control.refresh_nodes().await?;
        let node = self.find(id)?;
        control.store.set_draining(id, is_draining).await?;
        let call = Call::Drain { is_draining };
        let drained = match node.state {
            _ if is_serving(&node) => tokio::select! {
                drained = control.peers.call(&node, &call, DRAIN_TIMEOUT) => drained?,
                () = control.nodes.await_loss(id) => return Err(Error::Busy(format!("the node {id} is lost"))),
            },
            state if is_draining && state != kindling_model::NodeState::Lost => {
                return Err(Error::Busy(format!(
                    "the node {id} is {}, and will drain once it is back",
                    state.as_str()
                )));
            }
            _ => Drained::default(),
        };
        control.refresh_nodes().await?;
        Ok(drained)
    }
}
