//! A simulated node's port: mutual TLS, and the four routes that the lab uses.

use std::convert::Infallible;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::header::{AUTHORIZATION, CONTENT_TYPE};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use kindling_metastore::Listing;
use kindling_model::{List, Sandbox};
use kindling_peer::protocol::CREATED;
use rustls::ServerConfig;
use serde::Serialize;
use serde_json::json;
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

use super::model;
use super::node::Node;

const DEFAULT_PAGE: usize = 100;

type Reply = Response<Full<Bytes>>;

/// A sandbox as the admin key sees it.
#[derive(Serialize)]
struct Placed {
    #[serde(flatten)]
    sandbox: Sandbox,
    node: String,
}

pub async fn serve(node: Arc<Node>, listener: TcpListener, tls: Arc<ServerConfig>) {
    while let Ok((stream, _)) = listener.accept().await {
        let (node, tls) = (node.clone(), TlsAcceptor::from(tls.clone()));
        tokio::spawn(async move {
            stream.set_nodelay(true)?;
            let stream = TokioIo::new(tls.accept(stream).await?);
            let service = service_fn(|request| answer(node.clone(), request));
            anyhow::Ok(http1::Builder::new().serve_connection(stream, service).await?)
        });
    }
}

async fn answer(node: Arc<Node>, request: Request<Incoming>) -> Result<Reply, Infallible> {
    Ok(route(&node, request).await.unwrap_or_else(|error| {
        let error =
            json!({"code": "internal", "message": format!("{error:#}"), "retryable": false});
        reply(StatusCode::INTERNAL_SERVER_ERROR, &json!({"error": error}))
    }))
}

async fn route(node: &Node, request: Request<Incoming>) -> Result<Reply> {
    let (head, body) = request.into_parts();
    let key = head.headers.get(AUTHORIZATION);
    ensure!(key.is_some_and(|it| *it == node.shared.authorization), "the key is wrong");
    let here = |sandbox| Placed { sandbox, node: node.session.node.clone() };
    let path: Vec<_> = head.uri.path().split('/').skip(1).collect();
    Ok(match (&head.method, &path[..]) {
        (&Method::POST, ["v1", "sandboxes"]) => {
            let request = serde_json::from_slice(&body.collect().await?.to_bytes())?;
            let placed = here(node.create(&request).await?);
            let mut reply = reply(StatusCode::CREATED, &placed);
            reply.headers_mut().insert(CREATED, placed.sandbox.id.parse()?);
            reply
        }
        (&Method::GET, ["v1", "sandboxes"]) => {
            reply(StatusCode::OK, &list(node, head.uri.query().unwrap_or_default()).await?)
        }
        (&Method::GET, ["v1", "sandboxes", id]) => {
            reply(StatusCode::OK, &here(node.find(id.parse()?)?.describe()))
        }
        (&Method::DELETE, ["v1", "sandboxes", id]) => {
            node.delete(id.parse()?).await?;
            Response::builder().status(StatusCode::NO_CONTENT).body(Full::default())?
        }
        _ => bail!("a simulated node has no {} {}", head.method, head.uri.path()),
    })
}

async fn list(node: &Node, query: &str) -> Result<List<Placed>> {
    let (mut listing, mut limit) = (Listing::default(), DEFAULT_PAGE);
    for (name, value) in form_urlencoded::parse(query.as_bytes()) {
        match (&*name, name.strip_prefix("metadata.")) {
            ("limit", _) => limit = value.parse()?,
            ("cursor", _) => listing.after = Some(value.into()),
            (_, Some(key)) => listing.labels.push(model::label(key, &value)),
            _ => bail!("a simulated node cannot list by {name}"),
        }
    }
    let mut rows = node.session.store.list(&Listing { limit: limit + 1, ..listing }).await?;
    let has_more = rows.len() > limit;
    rows.truncate(limit);
    let next_cursor = rows.last().filter(|_| has_more).map(|row| row.cursor.clone());
    let data = rows
        .into_iter()
        .map(|row| Ok(Placed { sandbox: model::sandbox_in(&row)?.describe(), node: row.node }));
    Ok(List { data: data.collect::<Result<_>>()?, next_cursor })
}

fn reply(status: StatusCode, body: &impl Serialize) -> Reply {
    let body = serde_json::to_vec(body).expect("a reply is plain data");
    let head = Response::builder().status(status).header(CONTENT_TYPE, "application/json");
    head.body(body.into()).expect("it is valid")
}
