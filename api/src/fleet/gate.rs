//! A node's side of a request: it runs the routes only if it has what the request is about, and
//! answers only once PostgreSQL has what the request has changed.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use kindling_peer::protocol::{self, CALL, CREATED, FULL, OWNER, PROBE, PULL, VOLUMES};
use kindling_runtime::fleet::{Node, Stay};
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
    pub async fn handle(&self, mut request: Request) -> Response {
        if request.headers().contains_key(CALL) {
            return calls::answer(&self.app, &self.node, request).await.into_response();
        }
        let route = Route::of(request.method(), request.uri(), request.headers());
        let (span, form) = (Span::at_node(&request, &route), e2b::ErrorForm::of(&request));
        let outcome = match self.admit(request.method(), &route, request.headers()).await {
            Ok(_) if request.headers().contains_key(PROBE) => {
                Ok(StatusCode::NO_CONTENT.into_response())
            }
            Ok(_stay) => {
                protocol::remove_headers(request.headers_mut());
                self.run(request, &route).await
            }
            Err(error) => Err(error),
        };
        let mut response = outcome.unwrap_or_else(|error| form.reply(error.into()));
        self.tell_control(&mut response, &route);
        span.end(&response);
        response
    }

    async fn admit(
        &self,
        method: &Method,
        route: &Route,
        headers: &HeaderMap,
    ) -> Result<Option<Stay>, Error> {
        let (node, routing) = (&self.node, &self.node.routing);
        if route.target == Target::Control {
            return Ok(None);
        }
        node.check_lease()?;
        let is_change = is_change(method, route);
        if is_change {
            node.check_database().await?;
        }
        let record = match (&route.target, self.caller(headers, route)) {
            (Target::Sandbox { id, may_wake: true }, _) => {
                routing.require_here(&id.to_string()).await?;
                routing.prepare_wake(*id).await?;
                route.record()
            }
            (Target::VolumeNamed(name), Some(caller)) => routing.volume_id(&caller, name).await?,
            (Target::New, Some(caller)) => {
                let names =
                    headers.get(VOLUMES).and_then(|it| it.to_str().ok()).unwrap_or_default();
                let names: Vec<_> = names.split(',').map(String::from).collect();
                return routing
                    .gather_volumes(&caller, &names, headers.contains_key(PULL))
                    .await
                    .map(|()| None);
            }
            (Target::Home(Some(tenant)), _) => return routing.require_home(tenant).map(|()| None),
            (Target::Home(None), Some(caller)) => {
                return routing.require_home(caller.tenant().as_str()).map(|()| None);
            }
            (Target::Build(id), Some(caller)) if !calls::has_build(&self.app, id) => {
                routing.require_no_other_has(id).await?;
                // One of E2B's that has not begun is a draft on the tenant's node.
                return routing.require_home(caller.tenant().as_str()).map(|()| None);
            }
            _ => route.record(),
        };
        match record {
            Some(id) if is_change => routing.keep_here(&id).await,
            Some(id) => routing.require_here(&id).await.map(|()| None),
            None => Ok(None),
        }
    }

    /// Only for the routes whose node depends on the caller. The routes refuse a wrong key themselves.
    fn caller(&self, headers: &HeaderMap, route: &Route) -> Option<Caller> {
        let is_needed = match route.target {
            Target::New => headers.contains_key(VOLUMES),
            Target::VolumeNamed(_) | Target::Home(None) | Target::Build(_) => true,
            _ => false,
        };
        let key = auth::key_in(headers).or(headers.get("x-api-key").map(HeaderValue::as_bytes));
        auth::holder_of(&self.app, key.filter(|_| is_needed)?).ok()
    }

    async fn run(&self, request: Request<Body>, route: &Route) -> Result<Response, Error> {
        let (is_change, setting_changes) =
            (is_change(request.method(), route), self.node.setting_changes());
        let record = route.record().filter(|id| self.node.routing.has(id));
        let Ok(response) = self.routes.call(request).await;
        let is_own_error = response.extensions().get::<Reroute>().is_some();
        match record {
            // It may have moved away while the request waited for its turn.
            Some(id) if is_own_error => self.node.routing.require_here(&id).await?,
            // A create has written its record already.
            _ if is_change && response.status().is_success() && route.target != Target::New => {
                self.node.share_changes(setting_changes).await?;
            }
            _ => {}
        }
        Ok(response)
    }

    /// What a sandbox's server has said must not pass for what the node says.
    fn tell_control(&self, response: &mut Response, route: &Route) {
        protocol::remove_headers(response.headers_mut());
        let is_closed = route.target == Target::New && self.node.is_closed();
        let (name, value) = match (response.extensions().get(), response.extensions().get()) {
            (Some(Reroute::To(node)), _) => (OWNER, node.clone()),
            (Some(Reroute::AnyOther), _) => (FULL, "1".into()),
            _ if is_closed && response.status() == StatusCode::SERVICE_UNAVAILABLE => {
                (FULL, "1".into())
            }
            (_, Some(Created(id))) => (CREATED, id.clone()),
            _ => return,
        };
        response.headers_mut().extend(value.try_into().ok().map(|value| (name, value)));
    }
}

fn is_change(method: &Method, route: &Route) -> bool {
    !route.is_traffic && !method.is_safe()
}
