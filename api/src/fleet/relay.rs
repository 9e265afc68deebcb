//! A control's side of a request: it finds the node, and tries others if that one is full or wrong.
//! The node checks the key and everything else.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::Request;
use axum::http::{HeaderValue, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use futures_util::future::join_all;
use kindling_control::merge::Merge;
use kindling_control::{Control, Placement};
use kindling_metastore::NodeRow;
use kindling_model::NodeState;
use kindling_peer::placement::{is_serving, is_suspect};
use kindling_peer::protocol::{self, CHECK_KEY, CREATED, Call, FOR_NOW, FULL, PULL, VOLUMES};
use kindling_runtime::{Error, Limits};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};
use tokio_util::task::TaskTracker;

use super::admin::Admin;
use super::forward::{Attempt, Outgoing};
use super::hints::Hints;
use super::route::{Route, Target};
use super::trace::Span;
use crate::admin_key::AdminKey;
use crate::body::BodyBudget;
use crate::error::{ApiError, Result};
use crate::{auth, e2b};

/// Beyond two leases: how long a request waits for a node that is restarting, or is about to be lost.
const EXTRA_WAIT: Duration = Duration::from_secs(15);
const RETRY: Duration = Duration::from_millis(250);
const MAX_REDIRECTS: usize = 8;
const SEARCH_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_MERGED_BYTES: usize = 64 << 20;

pub struct Relay {
    control: Arc<Control>,
    admin: Admin,
    body_budget: BodyBudget,
    has_tls: bool,
    /// Allows one search at a time for a signed URL's sandbox, since anyone can trigger a search.
    search_turn: tokio::sync::Mutex<()>,
    pub connections: TaskTracker,
}

/// Where to look for the node that takes a request.
#[derive(Default)]
struct Search<'a> {
    first: Option<String>,
    /// The id of what the request is about.
    record: Option<String>,
    /// Set for a create.
    template: Option<&'a str>,
    excluded: Vec<String>,
}

impl Relay {
    pub fn new(control: Arc<Control>, admin_key: AdminKey, limits: &Limits, has_tls: bool) -> Self {
        let (admin, body_budget) =
            (Admin::new(control.clone(), admin_key), BodyBudget::new(limits));
        let (search_turn, connections) = Default::default();
        Self { control, admin, body_budget, has_tls, search_turn, connections }
    }

    pub async fn handle(&self, mut request: Request) -> Response {
        protocol::remove_headers(request.headers_mut());
        let route = Route::of(request.method(), request.uri(), request.headers());
        let (span, form) = (Span::at_control(&mut request, &route), e2b::ErrorForm::of(&request));
        let mut response =
            self.answer(request, route).await.unwrap_or_else(|error| form.reply(error));
        protocol::remove_headers(response.headers_mut());
        self.control.metrics.note_request(response.status().as_u16());
        span.end(&response);
        response
    }

    async fn answer(&self, mut request: Request, route: Route) -> Result<Response> {
        if self.has_tls && matches!(route.target, Target::Home(_)) {
            request.headers_mut().insert("x-forwarded-proto", HeaderValue::from_static("https"));
        }
        let is_admin = self.admin.is_key(auth::key_in(request.headers()));
        let mut outgoing = Outgoing::new(request);
        let is_doubtful =
            !outgoing.is_small || (outgoing.key().is_none() && route.target != Target::Control);
        if is_doubtful && !route.is_traffic && !is_admin {
            // Only the holder of a key may take a part of the budget for bodies.
            let answer = self.deliver(&mut outgoing.question(CHECK_KEY), Search::default()).await?;
            if answer.status() != StatusCode::NO_CONTENT {
                return Ok(answer);
            }
        }
        if outgoing.is_small || !route.is_traffic {
            outgoing.read(&self.body_budget).await?;
        }
        let first = match &route.target {
            Target::Control => match self.admin.answer(&outgoing, is_admin).await? {
                Some(response) => return Ok(response),
                None => None,
            },
            // A tenant's status is of its own quota, which any node knows.
            Target::AllNodes(Merge::Totals) if !is_admin => None,
            Target::AllNodes(merge) => return self.ask_all(&mut outgoing, *merge).await,
            Target::New => return self.create(&mut outgoing).await,
            Target::Signed => self.find_signer(&outgoing).await,
            _ => match route.record() {
                Some(id) => self.control.owner_of(&id).await.map_err(Error::from)?,
                None => None,
            },
        };
        self.deliver(&mut outgoing, Search { first, record: route.record(), ..Search::default() })
            .await
    }

    async fn create(&self, outgoing: &mut Outgoing) -> Result<Response> {
        let (began, hints) = (Instant::now(), Hints::of(outgoing.bytes()));
        outgoing.head.headers.extend(hints.volumes().map(|names| (VOLUMES, names)));
        let template = hints.template();
        let mut search = Search { template: Some(&template), ..Search::default() };
        if let Some(id) = hints.checkpoint()
            && let Some(checkpoint) =
                self.control.store.owner(&id.to_string()).await.map_err(Error::from)?
        {
            let nodes = self.control.nodes.all().into_iter().filter(is_serving);
            let (able, others): (Vec<_>, _) =
                nodes.partition(|it| it.report.platform == checkpoint.platform);
            // Its own node has the snapshot in its store. Any other must fetch it.
            search.first = able
                .iter()
                .find(|it| it.id == checkpoint.node && !is_suspect(it))
                .map(|it| it.id.clone());
            search.excluded =
                others.into_iter().filter(|_| !able.is_empty()).map(|it| it.id).collect();
        }
        let response = self.deliver(outgoing, search).await;
        let is_created = response.as_ref().is_ok_and(|it| it.headers().contains_key(CREATED));
        if is_created {
            self.control.metrics.note_create(began.elapsed());
        }
        response
    }

    async fn deliver(&self, outgoing: &mut Outgoing, search: Search<'_>) -> Result<Response> {
        let Search { first: mut named, record, template, excluded } = search;
        let (control, deadline) =
            (&*self.control, Instant::now() + 2 * self.control.lease + EXTRA_WAIT);
        let (mut skipped, mut refusal, mut redirects) = (excluded.clone(), None, 0);
        let note = |outcome| template.iter().for_each(|_| control.metrics.note_placement(outcome));
        loop {
            let is_named = named.is_some();
            let node = match named.take() {
                Some(id) => self
                    .find_serving(&id)
                    .await
                    .ok_or_else(|| format!("the node {id} is not available")),
                None => match template {
                    Some(template) => control.nodes.place(template, &skipped).ok_or_else(no_node),
                    None => control.nodes.any(&skipped).ok_or_else(no_node),
                },
            };
            let attempt = match &node {
                Ok(node) => Ok((node, outgoing.send(control, node, &self.connections).await)),
                Err(why) => Err(why.clone()),
            };
            let why_waiting = match attempt {
                Ok((node, Attempt::Answered(response))) => {
                    let created = response.headers().get(CREATED).and_then(|it| it.to_str().ok());
                    created
                        .or(record.as_deref().filter(|_| redirects > 0))
                        .inspect(|id| control.note_owner(id, &node.id));
                    note(Placement::Placed);
                    return Ok(response);
                }

                Ok((node, Attempt::Full(response))) => {
                    note(Placement::Skipped);
                    skipped.push(node.id.clone());
                    // A client waits for room only if the refusal that it gets says that some may come.
                    refusal = refusal.filter(is_full_for_now).or(Some(response));
                    continue;
                }
                Ok((node, Attempt::Elsewhere(owner))) if redirects < MAX_REDIRECTS => {
                    redirects += 1;
                    let is_full = refusal.is_some() && skipped.contains(&owner);
                    if !is_full {
                        named = Some(owner);
                    } else if outgoing.head.headers.contains_key(PULL) {
                        // It must run on that node, and on no other.
                        return refusal.ok_or_else(|| busy(no_node()));
                    } else {
                        outgoing.head.headers.insert(PULL, HeaderValue::from(1));
                        named = Some(node.id.clone());
                    }
                    continue;
                }
                Ok((_, Attempt::Elsewhere(_))) => "the nodes do not agree yet on who has it".into(),
                Ok((node, Attempt::Unreachable(_))) if !is_named => {
                    note(Placement::Skipped);
                    skipped.push(node.id.clone());
                    continue;
                }
                Ok((_, Attempt::Unreachable(error))) => error.to_string(),
                Ok((_, Attempt::Failed(error))) => return Err(busy(error.to_string())),
                Err(why) if is_named => why,
                Err(why) => match refusal {
                    None if self.is_a_node_coming(&skipped).await => why,
                    refusal => {
                        note(Placement::Refused);
                        return refusal.ok_or_else(|| busy(why));
                    }
                },
            };
            // The node comes back, or its records go to others. Neither happens without PostgreSQL.
            if Instant::now() > deadline || !control.is_database_up() {
                return Err(busy(why_waiting));
            }
            sleep(RETRY).await;
            (skipped, redirects) = (excluded.clone(), 0);
            if let Some(id) = &record {
                control.forget_owner(id);
                named = control.owner_of(id).await.map_err(Error::from)?;
            }
        }
    }

    async fn find_serving(&self, id: &str) -> Option<NodeRow> {
        let find = || self.control.nodes.find(id).filter(is_serving);
        if let Some(node) = find() {
            return Some(node);
        }
        self.control.refresh_nodes().await.ok().and_then(|_| find())
    }

    /// Whether a node that has not been tried is starting, or has only just become ready.
    async fn is_a_node_coming(&self, tried: &[String]) -> bool {
        let is_coming = |it: &NodeRow| it.state != NodeState::Lost && !tried.contains(&it.id);
        self.control.refresh_nodes().await.is_ok() && self.control.nodes.all().iter().any(is_coming)
    }

    async fn find_signer(&self, outgoing: &Outgoing) -> Option<String> {
        let (is_write, query) =
            (outgoing.head.method == Method::POST, outgoing.head.uri.query()?.into());
        let (_turn, nodes) = (self.search_turn.lock().await, self.control.nodes.all());
        self.control
            .peers
            .find(nodes.iter(), &Call::HasSigner { is_write, query }, SEARCH_TIMEOUT)
            .await
    }

    /// One node is asked first, so that a request which is refused costs no more than any other.
    async fn ask_all(&self, outgoing: &mut Outgoing, merge: Merge) -> Result<Response> {
        // This waits for the first node, if one is coming.
        if self.control.nodes.any(&[]).is_none() {
            self.deliver(&mut outgoing.question(CHECK_KEY), Search::default()).await?;
        }
        let (control, mut nodes) = (&*self.control, self.control.nodes.all());
        let is_read = outgoing.head.method == Method::GET;
        let mut missing: Vec<_> = nodes.extract_if(.., |it| !is_serving(it)).collect();
        missing.retain(|it| it.state != NodeState::Lost);
        nodes.sort_by_key(is_suspect);
        let (mut missing, mut nodes): (Vec<_>, _) =
            (missing.into_iter().map(|it| it.id).collect(), nodes.iter());
        let first = loop {
            let node = nodes.next().ok_or_else(|| busy(no_node()))?;
            match outgoing.send_copy(control, node).await {
                Attempt::Answered(response) if response.status().is_success() => break response,
                Attempt::Answered(refusal) | Attempt::Full(refusal) => return Ok(refusal),
                _ => missing.push(node.id.clone()),
            }
        };
        let (status, outgoing) = (first.status(), &*outgoing);
        let mut all = json_of(first).await.unwrap_or_default();
        let ask = async |node: &NodeRow| match outgoing.send_copy(control, node).await {
            Attempt::Answered(response) if response.status().is_success() => {
                json_of(response).await
            }
            _ => None,
        };
        let (silent, rest): (Vec<_>, Vec<_>) = nodes.partition(|it| is_read && is_suspect(it));
        missing.extend(silent.iter().map(|it| it.id.clone()));
        let mut asked = Vec::new();
        rest.iter().for_each(|node| asked.push(ask(node)));
        for (node, reply) in rest.iter().zip(join_all(asked).await) {
            match reply {
                Some(reply) => all = merge.of(all, reply),
                None => missing.push(node.id.clone()),
            }
        }
        match (missing.first(), merge) {
            (Some(node), _) if !is_read => {
                Err(busy(format!("the node {node} has not done it; the others have")))
            }
            _ if status == StatusCode::NO_CONTENT => Ok(status.into_response()),
            (Some(_), Merge::LeastSealed) => {
                all["sealed"] = json!(false);
                Ok(Json(all).into_response())
            }
            _ => Ok(Json(all).into_response()),
        }
    }
}

/// It is `null` for an empty body.
async fn json_of(response: Response) -> Option<Value> {
    let bytes = axum::body::to_bytes(response.into_body(), MAX_MERGED_BYTES).await.ok()?;
    if bytes.is_empty() { Some(Value::Null) } else { serde_json::from_slice(&bytes).ok() }
}

fn is_full_for_now(refusal: &Response) -> bool {
    refusal.headers().get(FULL).is_some_and(|it| it == FOR_NOW)
}

fn no_node() -> String {
    "no node is available; `kindling nodes` lists them".into()
}

fn busy(why: String) -> ApiError {
    Error::Busy(why).into()
}
