//! A client's request as a control holds it, and one attempt to send it to a node.

use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::http::header::{CONNECTION, CONTENT_LENGTH, EXPECT, UPGRADE};
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use axum::response::Response;
use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use kindling_control::Control;
use kindling_gateway::remove_hop_headers;
use kindling_metastore::NodeRow;
use kindling_peer::Error;
use kindling_peer::placement::is_suspect;
use kindling_peer::protocol::{FULL, OWNER, PROBE};
use parking_lot::Mutex;
use tokio_util::task::TaskTracker;

use crate::auth;
use crate::body::{BodyBudget, BodyReservation, SMALL_BYTES, Sender};
use crate::error::Result;
use crate::ports::proxy::splice;

pub struct Outgoing {
    pub head: Parts,
    /// Whether its body is known to be outside the budget for bodies.
    pub is_small: bool,
    payload: Payload,
    upgrade: Option<OnUpgrade>,
}

enum Payload {
    /// It can be sent any number of times.
    Whole { bytes: Bytes, _reservation: BodyReservation },
    /// It is sent once, to a node that has said that it is the right one.
    Stream(Mutex<Option<Body>>),
}

pub enum Attempt {
    Answered(Response),
    /// The id of the node that should have it.
    Elsewhere(String),
    Full(Response),
    /// The request has not been sent.
    Unreachable(Error),
    Failed(Error),
}

impl Outgoing {
    /// Its body has yet to be read.
    pub fn new(request: Request) -> Self {
        let (mut head, body) = request.into_parts();
        let upgrade = head.extensions.remove::<OnUpgrade>();
        keep_only_upgrade(&mut head.headers, upgrade.is_some());
        head.headers.remove(EXPECT);
        let is_small = body.size_hint().exact().is_some_and(|len| len <= SMALL_BYTES as u64);
        Self { head, is_small, payload: Payload::Stream(Some(body).into()), upgrade }
    }

    pub fn key(&self) -> Option<&[u8]> {
        auth::keys_in(&self.head.headers).next()
    }

    /// Takes the body into memory.
    pub async fn read(&mut self, budget: &BodyBudget) -> Result<()> {
        let sender = Sender::of_key(self.key().unwrap_or_default());
        let Payload::Stream(body) = &mut self.payload else { return Ok(()) };
        let mut whole = Request::new(body.get_mut().take().unwrap_or_default());
        whole.extensions_mut().insert(sender);
        let (bytes, _reservation) = budget.read(whole).await?;
        self.payload = Payload::Whole { bytes: bytes.into(), _reservation };
        Ok(())
    }

    /// The request without its body, which asks the question that this header stands for.
    pub fn question(&self, header: HeaderName) -> Self {
        let mut head = self.head.clone();
        head.headers.remove(CONTENT_LENGTH);
        head.headers.insert(header, HeaderValue::from(1));
        let payload =
            Payload::Whole { bytes: Bytes::new(), _reservation: BodyReservation::default() };
        Self { head, is_small: true, payload, upgrade: None }
    }

    /// Empty for a stream.
    pub fn bytes(&self) -> &[u8] {
        if let Payload::Whole { bytes, .. } = &self.payload { bytes } else { &[] }
    }

    /// For a request that all nodes get at once.
    pub async fn send_copy(&self, control: &Control, node: &NodeRow) -> Attempt {
        exchange(control, node, self.request(Bytes::copy_from_slice(self.bytes()).into())).await
    }

    /// A connection that the node upgrades is carried by a task of `tunnels`.
    pub async fn send(
        &mut self,
        control: &Control,
        node: &NodeRow,
        tunnels: &TaskTracker,
    ) -> Attempt {
        // What has been sent to a node that then turns out to be lost cannot be sent to another.
        if matches!(self.payload, Payload::Stream(_)) || is_suspect(node) {
            match self.question(PROBE).send_copy(control, node).await {
                Attempt::Answered(it) if it.status() == StatusCode::NO_CONTENT => {}
                Attempt::Failed(error) => return Attempt::Unreachable(error),
                refusal => return refusal,
            }
        }
        let body = match &mut self.payload {
            Payload::Whole { bytes, .. } => Some(bytes.clone().into()),
            Payload::Stream(body) => body.get_mut().take(),
        };
        let Some(body) = body else {
            return Attempt::Failed(Error::NoAnswer(
                node.id.clone(),
                "it has only just moved there".into(),
            ));
        };
        let mut attempt = exchange(control, node, self.request(body)).await;
        if let Attempt::Answered(response) = &mut attempt
            && response.status() == StatusCode::SWITCHING_PROTOCOLS
            && let Some(client) = self.upgrade.take()
        {
            let node = hyper::upgrade::on(response);
            tunnels.spawn(async { splice(client, &mut TokioIo::new(node.await.ok()?)).await });
        }
        attempt
    }

    fn request(&self, body: Body) -> Request {
        Request::from_parts(self.head.clone(), body)
    }
}

async fn exchange(control: &Control, node: &NodeRow, request: Request) -> Attempt {
    let request = request.map(|body| body.map_err(Into::into).boxed_unsync());
    let outcome = tokio::select! {
        biased;
        outcome = control.peers.send(node, request) => outcome,
        () = control.nodes.await_loss(&node.id) => Err(Error::NoAnswer(node.id.clone(), "it is lost".into())),
    };
    let mut response = match outcome {
        Ok(response) => response.map(Body::new),
        Err(error @ Error::Unreachable(..)) => return Attempt::Unreachable(error),
        Err(error) => return Attempt::Failed(error),
    };
    let switches = response.status() == StatusCode::SWITCHING_PROTOCOLS;
    keep_only_upgrade(response.headers_mut(), switches);
    match response.headers().get(OWNER).and_then(|it| it.to_str().ok()) {
        Some(owner) => Attempt::Elsewhere(owner.into()),
        None if response.headers().contains_key(FULL) => Attempt::Full(response),
        None => Attempt::Answered(response),
    }
}

/// Removes the headers that are about one connection, but for those of an upgrade.
fn keep_only_upgrade(headers: &mut HeaderMap, is_upgrade: bool) {
    let protocol = headers.get(UPGRADE).filter(|_| is_upgrade).cloned();
    remove_hop_headers(headers, false);
    if let Some(protocol) = protocol {
        headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
        headers.insert(UPGRADE, protocol);
    }
}
