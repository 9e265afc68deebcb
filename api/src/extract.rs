//! Reads the parts of a request, with errors in the API's own form.

use std::convert::Infallible;
use std::str::FromStr;
use std::sync::Arc;

use axum::extract::{FromRequest, FromRequestParts, Path, Request};
use axum::http::HeaderValue;
use axum::http::header::ACCEPT;
use axum::http::request::Parts;
use kindling_model::{SandboxId, UnknownId};
use kindling_runtime::IdempotencyKey;
use serde::Serialize;
use serde::de::DeserializeOwned;
use utoipa::IntoParams;

use crate::App;
use crate::body::BodyReservation;
use crate::error::{ApiError, Result};

/// The body as JSON, whatever its `Content-Type` says. It counts against the body budget until the
/// handler returns, or drops the reservation.
pub struct Body<T>(pub T, pub BodyReservation);

impl<T: DeserializeOwned> FromRequest<Arc<App>> for Body<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, app: &Arc<App>) -> Result<Self> {
        let (bytes, reservation) = app.body_budget.read(request).await?;
        Ok(Self(parse(&bytes)?, reservation))
    }
}

pub fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    let body = match body.trim_ascii_start() {
        [] => b"{}",
        [b'{', ..] => body,
        _ => return Err(ApiError::invalid("the body is not a JSON object")),
    };
    let mut reader = serde_json::Deserializer::from_slice(body);
    let not_json = |error| ApiError::invalid(format!("the body is not valid JSON: {error}"));
    let value = serde_path_to_error::deserialize(&mut reader).map_err(|error| {
        let is_data = error.inner().is_data();
        if is_data { ApiError::invalid(error.to_string()) } else { not_json(error.into_inner()) }
    })?;
    reader.end().map(|()| value).map_err(not_json)
}

/// The body of a route that takes no field.
#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Nothing {}

/// The route's one path parameter.
pub struct Name(pub String);

impl<S: Send + Sync> FromRequestParts<S> for Name {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let path = Path::from_request_parts(parts, state).await;
        path.map(|Path(name)| Self(name)).map_err(|error| ApiError::invalid(error.body_text()))
    }
}

/// Takes either form of a sandbox's id.
pub fn parse_id(text: &str) -> std::result::Result<SandboxId, UnknownId> {
    SandboxId::from_either_form(text)
}

/// The route's one path parameter, as an id. A malformed id gets 404, like an unknown one.
pub struct Id<T = SandboxId>(pub T);

impl<S: Send + Sync, T: FromStr<Err = UnknownId>> FromRequestParts<S> for Id<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let Name(text) = Name::from_request_parts(parts, state).await?;
        Ok(Self(text.parse().or_else(|_| SandboxId::to_native_form(&text).parse())?))
    }
}

/// The route's two path parameters, of which the first is a sandbox's id.
pub struct IdAndName(pub SandboxId, pub String);

impl<S: Send + Sync> FromRequestParts<S> for IdAndName {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let Names(id, name) = Names::from_request_parts(parts, state).await?;
        Ok(Self(parse_id(&id)?, name))
    }
}

#[derive(IntoParams)]
#[into_params(names("Idempotency-Key"), parameter_in = Header)]
pub struct Key(
    /// A retry with the same key gets the first result
    #[param(value_type = Option<String>)]
    Option<HeaderValue>,
);

impl<S: Send + Sync> FromRequestParts<S> for Key {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> std::result::Result<Self, Infallible> {
        Ok(Self(parts.headers.get("idempotency-key").filter(|key| !key.is_empty()).cloned()))
    }
}

impl Key {
    /// `request` must differ between routes, and be the same for every retry.
    pub fn for_request(self, request: &impl Serialize) -> Option<IdempotencyKey> {
        self.0.map(|key| IdempotencyKey::new(key.as_bytes(), request))
    }
}

/// The route's two path parameters.
pub struct Names(pub String, pub String);

impl<S: Send + Sync> FromRequestParts<S> for Names {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let path = Path::from_request_parts(parts, state).await;
        path.map(|Path((a, b))| Self(a, b)).map_err(|error| ApiError::invalid(error.body_text()))
    }
}

/// The last event that the client has. 0 comes before all events.
pub struct LastEventId(pub Option<u64>);

impl<S: Send + Sync> FromRequestParts<S> for LastEventId {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let header = parts.headers.get("last-event-id").filter(|id| !id.is_empty());
        let id = header.map_or(Some(None), |id| id.to_str().ok()?.parse().ok().map(Some));
        id.map(Self).ok_or_else(|| ApiError::invalid("Last-Event-ID is no event's id"))
    }
}

/// Whether the client asked for server-sent events.
pub struct WantsEvents(pub bool);

impl<S: Send + Sync> FromRequestParts<S> for WantsEvents {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let lists = parts.headers.get_all(ACCEPT).iter().filter_map(|value| value.to_str().ok());
        let mut kinds = lists.flat_map(|list| list.split([',', ';']));
        Ok(Self(kinds.any(|kind| kind.trim().eq_ignore_ascii_case("text/event-stream"))))
    }
}

#[cfg(test)]
mod tests {
    use kindling_model::SandboxSpec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_saved_file_reads_like_a_clean_one(bom in "\u{feff}?", gap in "[ \r\n\t]*", name: String) {
            let text = format!("{bom}{gap}{{{gap}\"template\":{}}}{gap}", serde_json::json!(name));
            prop_assert_eq!(parse::<SandboxSpec>(text.as_bytes()).unwrap().template, Some(name));
            prop_assert!(parse::<SandboxSpec>((bom + &gap).as_bytes()).is_ok());
        }

        #[test]
        fn an_unknown_field_is_named(name in "x[a-z_]{1,12}") {
            let error = parse::<SandboxSpec>(format!("{{\"{name}\":1}}").as_bytes()).unwrap_err();
            prop_assert!(error.body().error.message.contains(&name));
        }

        #[test]
        fn nothing_may_follow_the_object(rest in "[!-~]+") {
            let text = format!("{{}}{rest}");
            prop_assert!(parse::<SandboxSpec>(text.as_bytes()).is_err());
        }
    }
}
