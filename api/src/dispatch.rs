//! Gives a request to a preview, to E2B's API, or to the native one.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use axum::{BoxError, Router};
use bytes::Bytes;
use futures_util::future::Either;
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;

use crate::{App, e2b, ports, routes};

pub struct Routes {
    app: Arc<App>,
    native: Router,
    e2b: e2b::Routers,
}

impl Routes {
    pub fn new(app: Arc<App>) -> Self {
        Self { native: routes::router(app.clone()), e2b: e2b::Routers::new(&app), app }
    }

    pub fn call<B>(
        &self,
        request: Request<B>,
    ) -> impl Future<Output = Result<Response, Infallible>> + use<B>
    where
        B: HttpBody<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        match ports::preview_target(request.headers()) {
            None => {
                let router = self.e2b.pick(request.uri(), request.headers());
                let router = router.unwrap_or(&self.native).clone();
                Either::Left(TowerToHyperService::new(router).call(request))
            }
            Some(preview) => {
                let (app, request) = (self.app.clone(), request.map(Body::new));
                Either::Right(Box::pin(async move {
                    Ok(app.preview(preview, request).await.into_response())
                }))
            }
        }
    }
}
