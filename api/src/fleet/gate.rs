//! A node's side of a request: it runs the routes only if it has what the request is about, and
//! answers only once PostgreSQL has what the request has changed.

use std::sync::Arc;

use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use kindling_model::SandboxId;
use kindling_peer::protocol::{self, CALL, CHECK_KEY, CREATED, FULL, OWNER, PROBE, PULL, VOLUMES};
use kindling_runtime::fleet::Node;
use kindling_runtime::{Caller, Error};

use super::calls;
use super::route::{Route, Target};
use super::trace::Span;
use crate::dispatch::Routes;
use crate::error::Reroute;
use crate::routes::Created;
use crate::{App, auth, e2b};

pub struct Gate {
    pub app: Arc<App>,
    pub node: Arc<Node>,
    pub routes: Routes,
}

impl Gate {
    pub async fn handle(&self, request: Request) -> Response {
        if request.headers().contains_key(CALL) {
            return calls::answer(&self.app, &self.node, request).await.into_response();
        }
        let route = Route::of(request.method(), request.uri(), request.headers());
        let (span, form) = (Span::at_node(&request, &route), e2b::ErrorForm::of(&request));
        let outcome = self.answer(request, &route).await;
        let mut response = outcome.unwrap_or_else(|error| form.reply(error.into()));
        self.tell_control(&mut response, &route);
        span.end(&response);
        response
    }

    async fn answer(&self, mut request: Request, route: &Route) -> Result<Response, Error> {
        let (headers, is_change) =
            (request.headers(), !route.is_traffic && !request.method().is_safe());
        if headers.contains_key(CHECK_KEY) && self.caller(headers).is_some() {
            return Ok(StatusCode::NO_CONTENT.into_response());
        }
        if headers.contains_key(CHECK_KEY) || route.target == Target::Control {
            let Ok(response) = self.routes.call(request).await;
            return Ok(response);
        }
        self.node.check_lease()?;
        if is_change {
            self.node.check_database().await?;
        }
        let (records, routing) = (self.find_records(route, headers).await?, &self.node.routing);
        let stay = match &records[..] {
            [id] if is_change && route.target != Target::New => routing.keep_here(id).await?,
            _ => None,
        };
        if headers.contains_key(PROBE) {
            return Ok(StatusCode::NO_CONTENT.into_response());
        }
        protocol::remove_headers(request.headers_mut());
        let setting_changes = self.node.setting_changes();
        let Ok(response) = self.routes.call(request).await;
        drop(stay);
        match (response.extensions().get::<Reroute>().cloned(), &route.target) {
            (Some(Reroute::IfMoved), _) => {
                for id in &records {
                    routing.require_here(id).await?;
                }
            }
            // The routes have found the request's credential good, and the node too full.
            (Some(_), Target::Sandbox { id, may_wake: true }) if self.is_full(&response) => {
                routing.prepare_wake(*id).await?
            }
            // A request that has failed may have changed something, as a run does whose program is
            // missing. A 503 must not wait for PostgreSQL again. The node repeats a failed write.
            (Some(Reroute::No), _)
                if is_change && !matches!(response.status().as_u16(), 401 | 503) =>
            {
                _ = self.node.share_submitted().await
            }
            // A create has written its record already.
            (None, target) if is_change && *target != Target::New => {
                self.node.share_changes(setting_changes).await?
            }
            _ => {}
        }
        Ok(response)
    }

    /// The ids of what the request is about. It fails if another node should have the request.
    async fn find_records(&self, route: &Route, headers: &HeaderMap) -> Result<Vec<String>, Error> {
        let (routing, mut record) = (&self.node.routing, route.record());
        match &route.target {
            Target::Sandbox { id, may_wake: true }
                if routing.has_no_vm(*id) && self.may_use(headers, *id) =>
            {
                routing.prepare_wake(*id).await?;
            }
            Target::VolumeNamed(name) if let Some(caller) = self.caller(headers) => {
                record = routing.volume_id(&caller, name).await?;
            }
            Target::New
                if let Some((names, caller)) = headers
                    .get(VOLUMES)
                    .and_then(|it| it.to_str().ok().zip(self.caller(headers))) =>
            {
                let names: Vec<_> = names.split(',').map(String::from).collect();
                return routing.gather_volumes(&caller, &names, headers.contains_key(PULL)).await;
            }
            Target::Home(Some(tenant)) => routing.require_home(tenant).await?,
            Target::Home(None) if let Some(caller) = self.caller(headers) => {
                routing.require_home(caller.tenant().as_str()).await?
            }
            // One of E2B's that has not begun is a draft on the tenant's node.
            Target::Build(id)
                if let Some(caller) = self.caller(headers)
                    && self.app.builder.find_own(&caller, id).is_none() =>
            {
                routing.require_home(caller.tenant().as_str()).await?;
            }
            _ => {}
        }
        if let Some(id) = &record {
            routing.require_here(id).await?;
        }
        Ok(Vec::from_iter(record))
    }

    /// By the key of either API. The routes refuse a wrong one themselves.
    fn caller(&self, headers: &HeaderMap) -> Option<Caller> {
        auth::keys_in(headers).find_map(|key| auth::holder_of(&self.app, key).ok())
    }

    fn may_use(&self, headers: &HeaderMap, id: SandboxId) -> bool {
        let sees = |caller| self.app.runtime.lifecycle.sandboxes.get(&caller, id).is_ok();
        self.caller(headers).is_some_and(sees) || self.app.e2b.gives_access(headers, id)
    }

    /// Whether the routes have refused a new VM that another node might start.
    fn is_full(&self, response: &Response) -> bool {
        match response.extensions().get() {
            Some(Reroute::AnyOther { .. }) => true,
            Some(_) => {
                self.node.is_closed() && response.status() == StatusCode::SERVICE_UNAVAILABLE
            }
            None => false,
        }
    }

    /// What a sandbox's server has said must not pass for what the node says.
    fn tell_control(&self, response: &mut Response, route: &Route) {
        protocol::remove_headers(response.headers_mut());
        let (name, value) = match (response.extensions().get(), response.extensions().get()) {
            (Some(Reroute::To(node)), _) => (OWNER, node.clone()),
            (reroute, _) if route.target == Target::New && self.is_full(response) => {
                let for_now = matches!(reroute, Some(Reroute::AnyOther { for_now: true }));
                (FULL, if for_now { protocol::FOR_NOW } else { "1" }.into())
            }
            (_, Some(Created(id))) => (CREATED, id.clone()),
            _ => return,
        };
        response.headers_mut().extend(value.try_into().ok().map(|value| (name, value)));
    }
}
