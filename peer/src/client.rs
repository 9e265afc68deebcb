//! Sends requests to nodes, over connections that are kept alive.

use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::{Request, Response, Uri, Version};
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kindling_metastore::NodeRow;
use kindling_model::{ErrorBody, Problem};
use serde::de::{DeserializeOwned, IgnoredAny};

use crate::credential::{Credential, SERVER_NAME};
use crate::placement::{is_serving, is_suspect};
use crate::protocol::{CALL, Call};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// Shorter than a node's own, so a connection is never reused just as it closes.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

/// With three retries, a stream from a node that has lost power ends after four times this.
const KEEP_ALIVE: Duration = Duration::from_secs(5);
const BUFFER_BYTES: usize = 64 * 1024;

pub type Body = UnsyncBoxBody<Bytes, Box<dyn std::error::Error + Send + Sync>>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Nothing was sent.
    #[error("the node {0} cannot be reached: {1}")]
    Unreachable(String, String),
    /// The request may have had its effect.
    #[error("the node {0} did not answer: {1}")]
    NoAnswer(String, String),
    #[error("{}", .0.message)]
    Refused(Problem),
}

#[derive(Clone)]
pub struct Peers(Client<HttpsConnector<HttpConnector>, Body>);

impl Peers {
    pub fn new(credential: &Credential) -> Self {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        tcp.set_keepalive(Some(KEEP_ALIVE));
        tcp.set_keepalive_interval(Some(KEEP_ALIVE));
        tcp.set_keepalive_retries(Some(3));
        let name = FixedServerNameResolver::new(SERVER_NAME.try_into().expect("it is a name"));
        let tls = HttpsConnectorBuilder::new().with_tls_config(credential.client.clone());
        let tls = tls.https_only().with_server_name_resolver(name).enable_http1();
        let mut client = Client::builder(TokioExecutor::new());
        client.pool_timer(TokioTimer::new()).pool_idle_timeout(IDLE_TIMEOUT);
        Self(client.http1_max_buf_size(BUFFER_BYTES).build(tls.wrap_connector(tcp)))
    }

    /// The request keeps its path and its `Host`. There is no time limit for the reply.
    pub async fn send(
        &self,
        node: &NodeRow,
        mut request: Request<Body>,
    ) -> Result<Response<Incoming>, Error> {
        let path = request.uri().path_and_query().cloned().filter(|it| it.path().starts_with('/'));
        let uri = Uri::builder().scheme("https").authority(node.address.as_str());
        let uri = uri.path_and_query(path.unwrap_or_else(|| "/".parse().expect("it is a path")));
        *request.uri_mut() =
            uri.build().map_err(|it| Error::Unreachable(node.id.clone(), it.to_string()))?;
        *request.version_mut() = Version::HTTP_11;
        self.0.request(request).await.map_err(|error| {
            let kind = if error.is_connect() { Error::Unreachable } else { Error::NoAnswer };
            kind(node.id.clone(), anyhow::Error::from(error).root_cause().to_string())
        })
    }

    pub async fn call<T: DeserializeOwned>(
        &self,
        node: &NodeRow,
        call: &Call,
        limit: Duration,
    ) -> Result<T, Error> {
        let no_answer =
            |why: &dyn std::fmt::Display| Error::NoAnswer(node.id.clone(), why.to_string());
        let json = serde_json::to_vec(call).expect("a call is plain data");
        let body = Full::from(json).map_err(Into::into).boxed_unsync();
        let request = Request::post("/").header(CALL, "1").body(body).expect("it is valid");
        let exchange = async {
            let (head, body) = self.send(node, request).await?.into_parts();
            let body = body.collect().await.map_err(|it| no_answer(&it))?.to_bytes();
            if head.status.is_success() {
                return serde_json::from_slice(&body).map_err(|it| no_answer(&it));
            }
            let refusal: ErrorBody = serde_json::from_slice(&body).map_err(|it| no_answer(&it))?;
            Err(Error::Refused(refusal.error))
        };
        tokio::time::timeout(limit, exchange).await.map_err(|it| no_answer(&it))?
    }

    /// Makes the call to each node that is serving, and ignores the answers.
    pub async fn tell_all<'a>(
        &self,
        nodes: impl Iterator<Item = &'a NodeRow>,
        call: &Call,
        limit: Duration,
    ) {
        let nodes: Vec<_> = nodes.filter(|it| is_serving(it) && !is_suspect(it)).collect();
        join_all(nodes.into_iter().map(|node| self.call::<IgnoredAny>(node, call, limit))).await;
    }

    /// The id of the node that has this sandbox.
    pub async fn find_holder<'a>(
        &self,
        nodes: impl Iterator<Item = &'a NodeRow>,
        id: &str,
        limit: Duration,
    ) -> Option<String> {
        self.find(nodes, &Call::Has { id: id.into() }, limit).await
    }

    /// Asks all nodes at once, and returns the id of the first that says yes.
    pub async fn find<'a>(
        &self,
        nodes: impl Iterator<Item = &'a NodeRow>,
        call: &Call,
        limit: Duration,
    ) -> Option<String> {
        let mut answers = FuturesUnordered::new();
        for node in nodes.filter(|it| is_serving(it)) {
            answers.push(async move { (node, self.call(node, call, limit).await) });
        }
        while let Some((node, answer)) = answers.next().await {
            if matches!(answer, Ok(true)) {
                return Some(node.id.clone());
            }
        }
        None
    }
}
