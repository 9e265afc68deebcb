//! OpenTelemetry traces: one span for a request at the control, and one below it at each node that
//! gets it. A span ends with the head of the reply. With no endpoint set, none is made.

use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow};
use axum::extract::Request;
use axum::http::{HeaderMap, HeaderName};
use axum::response::Response;
use kindling_client::tls::{Trust, trusting_nobody};
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{SpanKind, Status, TraceContextExt, Tracer, TracerProvider};
use opentelemetry::{Context, KeyValue};
use opentelemetry_http::{HeaderExtractor, HeaderInjector};
use opentelemetry_otlp::{SpanExporter, WithHttpConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider};

use super::route::{Route, Target};

const ENDPOINTS: [&str; 2] = ["OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"];
const EXPORT_TIMEOUT: Duration = Duration::from_secs(10);
const TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");

/// The control's span. The client's own `traceparent` stays as it is, for a server in the sandbox.
const PARENT: HeaderName = HeaderName::from_static("kindling-fleet-traceparent");

static TRACER: OnceLock<SdkTracer> = OnceLock::new();

/// Dropping it sends the spans that are left.
pub struct Traces(SdkTracerProvider);

impl Traces {
    /// `None` unless the environment names an endpoint. This blocks.
    pub fn start(service: &'static str, instance: &str) -> Result<Option<Self>> {
        if ENDPOINTS.iter().all(|name| std::env::var_os(name).is_none_or(|it| it.is_empty())) {
            return Ok(None);
        }
        // A blocking client cannot be made on a thread that has a runtime.
        let exporter = std::thread::spawn(|| {
            let tls = Trust::of_host().map_or_else(|_| trusting_nobody(), Trust::into_config);
            let client = reqwest::blocking::Client::builder().tls_backend_preconfigured(tls);
            let client = client.timeout(EXPORT_TIMEOUT).build()?;
            anyhow::Ok(SpanExporter::builder().with_http().with_http_client(client).build()?)
        });
        let exporter = exporter.join().map_err(|_| anyhow!("it panicked"))?;
        let exporter =
            exporter.with_context(|| format!("cannot send traces to {}", ENDPOINTS[0]))?;
        let resource = Resource::builder().with_service_name(service);
        let resource =
            resource.with_attribute(KeyValue::new("service.instance.id", instance.to_owned()));
        let provider = SdkTracerProvider::builder().with_resource(resource.build());
        let provider = provider.with_batch_exporter(exporter).build();
        let _ = TRACER.set(provider.tracer("kindling"));
        Ok(Some(Self(provider)))
    }
}

impl Drop for Traces {
    fn drop(&mut self) {
        let _ = self.0.shutdown();
    }
}

pub struct Span(Option<Context>);

impl Span {
    pub fn at_control(request: &mut Request, route: &Route) -> Self {
        let span = Self::start(request, route, TRACEPARENT);
        if let Some(context) = &span.0 {
            let mut own = HeaderMap::new();
            TraceContextPropagator::new().inject_context(context, &mut HeaderInjector(&mut own));
            request.headers_mut().extend(own.remove(TRACEPARENT).map(|value| (PARENT, value)));
        }
        span
    }

    pub fn at_node(request: &Request, route: &Route) -> Self {
        Self::start(request, route, PARENT)
    }

    /// A path can hold a token or a user's text, so it is not recorded.
    fn start(request: &Request, route: &Route, parent: HeaderName) -> Self {
        let Some(tracer) = TRACER.get().filter(|_| route.target != Target::Control) else {
            return Self(None);
        };
        let parent =
            HeaderMap::from_iter(request.headers().get(parent).map(|it| (TRACEPARENT, it.clone())));
        let parent = TraceContextPropagator::new().extract(&HeaderExtractor(&parent));
        let mut attributes =
            vec![KeyValue::new("http.request.method", request.method().to_string())];
        attributes.extend(route.record().map(|id| KeyValue::new("kindling.id", id)));
        let name = format!("{} {}", request.method(), route.name());
        let span =
            tracer.span_builder(name).with_kind(SpanKind::Server).with_attributes(attributes);
        Self(Some(parent.with_span(span.start_with_context(tracer, &parent))))
    }

    pub fn end(self, response: &Response) {
        let Some(context) = self.0 else { return };
        let (span, status) = (context.span(), response.status());
        span.set_attribute(KeyValue::new("http.response.status_code", i64::from(status.as_u16())));
        let phases = response.headers().get("server-timing").filter(|_| status.as_u16() == 201);
        if let Some(phases) = phases.and_then(|it| it.to_str().ok()) {
            span.set_attribute(KeyValue::new("kindling.phases", phases.to_owned()));
        }
        if status.is_server_error() {
            span.set_status(Status::error(status.to_string()));
        }
        span.end();
    }
}
