//! One secret: the header that it becomes, and the requests that get it.
//!
//! E2B's API splits a secret in two. A *stored value* has no hosts, so it is never sent by itself.
//! A *header rule* has no format: its value is the header's text, which may refer to stored values.
//!
//! No error here quotes the value, or the format, which may contain the value by mistake.

use std::collections::VecDeque;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::Method;
use hyper::header::{self, HeaderName, HeaderValue};
use jiff::Timestamp;
use kindling_model::{self as model, PutSecret, SecretValue};
use parking_lot::Mutex;
use percent_encoding::percent_decode;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::Scope;
use super::redact::{Needle, needle};
use crate::hop_headers::HOP_HEADERS;
use crate::policy::{Destination, Rule};

const PLACEHOLDER: &str = "kindling-placeholder";
const MAX_NAME_LEN: usize = 128;
const MAX_VALUE_BYTES: usize = 8192;
const MAX_TEXT_BYTES: usize = 1024;
const MAX_ENTRIES: usize = 64;
const MAX_REFERENCES: usize = 8;
const HOSTS_NEEDED: &str = "hosts must name 1 to 64 hosts to which the secret may be sent";

pub struct Secret {
    pub about: model::Secret,
    pub(super) scope: Scope,
    /// The owning tenant, or `None` for an installation-wide secret.
    pub(super) tenant: Option<String>,
    pub(super) value: String,
    pub(crate) header: (HeaderName, HeaderValue),
    /// Carried over when the secret is replaced, and cancelled when it is deleted.
    pub(crate) revoked: CancellationToken,
    /// The forms in which a server may echo the value: plain, and base64 for Basic auth.
    pub(crate) encodings: Vec<Needle>,
    hosts: Vec<Rule>,
    /// The last minute's uses, in one-second buckets. Also carried over when the secret is
    /// replaced.
    pub(super) uses: Arc<Mutex<VecDeque<(Instant, u32)>>>,
}

impl Secret {
    pub fn new(
        name: &str,
        scope: Scope,
        tenant: Option<String>,
        put: PutSecret,
    ) -> Result<Self, String> {
        check(name, &put)?;
        require(!put.hosts.is_empty(), HOSTS_NEEDED)?;
        Self::from_request(name, scope, tenant, put)
    }

    pub fn stored_value(name: &str, tenant: String, value: SecretValue) -> Result<Self, String> {
        let put = PutSecret { value, ..PutSecret::default() };
        check(name, &put)?;
        Self::from_request(name, Scope::Tenant(tenant.clone()), Some(tenant), put)
    }

    /// `put` has one host, a header and its text.
    pub fn header_rule(
        name: &str,
        scope: Scope,
        tenant: String,
        put: PutSecret,
    ) -> Result<Self, String> {
        let Self { about, tenant, value, .. } = Self::new(name, scope, Some(tenant), put)?;
        require(value.matches("${").count() <= MAX_REFERENCES, "it refers to over 8 secrets")?;
        Self::assemble(model::Secret { format: None, ..about }, tenant, value)
    }

    pub fn is_stored_value(&self) -> bool {
        self.hosts.is_empty()
    }

    /// Empty unless it is a header rule.
    pub fn rule_text(&self) -> &str {
        if self.is_header_rule() { &self.value } else { "" }
    }

    pub fn is_header_rule(&self) -> bool {
        is_header_rule(&self.about)
    }

    fn from_request(
        name: &str,
        scope: Scope,
        tenant: Option<String>,
        put: PutSecret,
    ) -> Result<Self, String> {
        let header = put.header.unwrap_or_else(|| "Authorization".into());
        let is_authorization = header.eq_ignore_ascii_case("authorization");
        let default = || if is_authorization { "Bearer {}" } else { "{}" }.into();
        let about = model::Secret {
            name: name.into(),
            scope: scope.to_string(),
            hosts: put.hosts,
            format: put.format.or_else(|| put.basic_user.is_none().then(default)),
            basic_user: put.basic_user,
            placeholder_env: put.placeholder_env,
            methods: put.methods.map(|all| all.iter().map(|it| it.to_ascii_uppercase()).collect()),
            path_prefix: put.path_prefix,
            rate_per_min: put.rate_per_min,
            updated_at: Timestamp::now(),
            header,
        };
        Self::assemble(about, tenant, check_value(&put.value)?)
    }

    pub(super) fn with_value(&self, value: &SecretValue) -> Result<Self, String> {
        let about = model::Secret { updated_at: Timestamp::now(), ..self.about.clone() };
        Self::assemble(about, self.tenant.clone(), check_value(value)?)
    }

    pub(super) fn assemble(
        about: model::Secret,
        tenant: Option<String>,
        value: String,
    ) -> Result<Self, String> {
        require(!value.is_empty(), "value is missing, or empty")?;
        let hosts = Rule::parse_all("hosts", &about.hosts)?;
        if let Some(rule) = hosts.iter().find(|rule| rule.is_broad()) {
            return Err(format!(
                "hosts has \"{rule}\", under which a guest could send the secret anywhere"
            ));
        }
        let name =
            HeaderName::try_from(&about.header).map_err(|_| "header is not a valid header name")?;
        let frames =
            [header::HOST, header::CONTENT_LENGTH].contains(&name) || HOP_HEADERS.contains(&name);
        require(!frames, "header is one that the gateway itself sets")?;
        let encoded =
            about.basic_user.as_ref().map(|user| BASE64_STANDARD.encode(format!("{user}:{value}")));
        let text = match &encoded {
            Some(encoded) => format!("Basic {encoded}"),
            None => about.format.as_deref().unwrap_or("{}").replacen("{}", &value, 1),
        };
        let mut text = HeaderValue::try_from(text)
            .map_err(|_| "value or format holds a control character, which no header can")?;
        text.set_sensitive(true);
        let (scope, header) = (about.scope.parse()?, (name, text));
        let (revoked, uses) = Default::default();
        // A rule's text may be as common as `true`, which must not be masked in replies.
        let hidden = [&value].into_iter().chain(&encoded).filter(|_| !is_header_rule(&about));
        let encodings = hidden.map(|text| needle(text)).collect();
        Ok(Self { about, scope, tenant, value, header, revoked, encodings, hosts, uses })
    }

    pub(crate) fn placeholder(&self) -> Option<(String, String)> {
        Some((self.about.placeholder_env.clone()?, PLACEHOLDER.into()))
    }

    pub(crate) fn is_for(&self, to: &Destination) -> bool {
        self.hosts.iter().any(|rule| rule.matches(&to.host, to.port))
    }

    pub(crate) fn covers(&self, method: &Method, path: &str) -> bool {
        let has_method = match &self.about.methods {
            Some(methods) => methods.iter().any(|own| own == method.as_str()),
            // A reply to TRACE echoes the request, and so the secret.
            None => !method.as_str().eq_ignore_ascii_case("TRACE"),
        };
        has_method && self.about.path_prefix.as_ref().is_none_or(|prefix| is_under(prefix, path))
    }

    /// Counts a use, or returns the seconds until the rate limit allows one.
    pub(crate) fn count_use(&self) -> Result<(), u64> {
        let Some(most) = self.about.rate_per_min else { return Ok(()) };
        let mut uses = self.uses.lock();
        // Keep a bucket for 61 s, since its uses may have come at the end of its second.
        uses.retain(|(began, _)| began.elapsed().as_secs() <= 60);
        if uses.iter().map(|(_, count)| count).sum::<u32>() >= most {
            return Err(61u64.saturating_sub(uses[0].0.elapsed().as_secs()));
        }
        match uses.back_mut() {
            Some((began, count)) if began.elapsed().as_secs() == 0 => *count += 1,
            _ => uses.push_back((Instant::now(), 1)),
        }
        Ok(())
    }
}

fn is_header_rule(about: &model::Secret) -> bool {
    about.format.is_none() && about.basic_user.is_none()
}

/// A path that some server might resolve to outside the prefix is not under it.
fn is_under(prefix: &str, path: &str) -> bool {
    let Some(rest) = path.strip_prefix(prefix.trim_end_matches('/')) else { return false };
    let decode = |bytes: Vec<u8>| percent_decode(&bytes).collect::<Vec<_>>();
    // Proxies and frameworks may each decode once.
    let plain = decode(decode(decode(rest.into())));
    let climbs = |segment: &[u8]| {
        let name = segment.split(|byte| b";?#\0".contains(byte)).next().unwrap_or_default();
        name.starts_with(b"..") && name.iter().all(|byte| b". \t".contains(byte))
    };
    (rest.is_empty() || rest.starts_with('/'))
        && str::from_utf8(&plain).is_ok()
        && decode(plain.clone()) == plain
        && !plain.split(|byte| b"/\\".contains(byte)).any(climbs)
}

/// A value that was read from a file ends in a line break, which is removed.
fn check_value(SecretValue(value): &SecretValue) -> Result<String, String> {
    require(value.len() <= MAX_VALUE_BYTES, "value is over 8192 bytes")?;
    Ok(value.trim_end_matches(['\r', '\n']).into())
}

fn check(name: &str, put: &PutSecret) -> Result<(), String> {
    let is_word = |text: &str, others: &[u8]| {
        (1..=MAX_NAME_LEN).contains(&text.len())
            && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || others.contains(&byte))
    };
    let holds = |text: &Option<String>, test: &dyn Fn(&str) -> bool| {
        text.as_deref().is_none_or(|text| text.len() <= MAX_TEXT_BYTES && test(text))
    };
    let is_list = |list: &[String]| (1..=MAX_ENTRIES).contains(&list.len());
    let is_method = |method: &String| is_word(method, b"-");
    let is_path = |path: &str| {
        path.starts_with('/') && path.bytes().all(|b| b.is_ascii_graphic() && !b"?#".contains(&b))
    };
    let rules = [
        (
            is_word(name, b"._-"),
            "a secret's name is 1 to 128 letters, digits, \".\", \"_\" or \"-\"",
        ),
        (put.hosts.len() <= MAX_ENTRIES, HOSTS_NEEDED),
        (holds(&put.header, &|_| true), "header is too long"),
        (
            put.format.is_none() || put.basic_user.is_none(),
            "give only one of format and basic_user",
        ),
        (
            holds(&put.format, &|text| text.matches("{}").count() == 1),
            "format must hold \"{}\" once, in at most 1024 bytes",
        ),
        (
            holds(&put.basic_user, &|user| !user.contains(':')),
            "basic_user must hold no \":\", in at most 1024 bytes",
        ),
        (
            holds(&put.placeholder_env, &|name| is_word(name, b"_")),
            "placeholder_env is not a valid variable name",
        ),
        (
            put.methods.as_ref().is_none_or(|all| is_list(all) && all.iter().all(is_method)),
            "methods must name 1 to 64 methods, such as GET; leave it out for any",
        ),
        (
            holds(&put.path_prefix, &is_path),
            "path_prefix must begin with \"/\", be percent-encoded and have no query",
        ),
        (put.rate_per_min != Some(0), "rate_per_min is 0; leave it out for no limit"),
    ];
    rules.into_iter().try_for_each(|(holds, message)| require(holds, message))
}

fn require(holds: bool, message: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(message.into()) }
}

#[cfg(test)]
pub(super) mod tests {
    use std::time::Duration;

    use serde_json::{Value, json};

    use super::*;

    pub fn secret(scope: &str, fields: Value) -> Result<Secret, String> {
        let mut put = json!({"value": "hunter2", "hosts": ["a.test"]});
        put.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        let tenant = (scope != "installation").then(|| "t".into());
        Secret::new("s", scope.parse()?, tenant, serde_json::from_value(put).unwrap())
    }

    #[test]
    fn the_header_is_made_as_asked() {
        for (fields, name, text) in [
            (json!({"value": "a{}b\r\n"}), "authorization", "Bearer a{}b"),
            (json!({"header": "X-Api-Key"}), "x-api-key", "hunter2"),
            (json!({"format": "token {}"}), "authorization", "token hunter2"),
            (json!({"basic_user": "git"}), "authorization", "Basic Z2l0Omh1bnRlcjI="),
        ] {
            let (own_name, own_text) = secret("installation", fields).unwrap().header;
            assert_eq!((own_name.as_str(), own_text.to_str().unwrap()), (name, text));
        }
    }

    #[test]
    fn a_wrong_field_is_named_and_the_value_is_not() {
        for (field, wrong) in [
            ("value", json!("")),
            ("value", json!("hunter2\r\nX: y")),
            ("hosts", json!([])),
            ("hosts", json!(["*"])),
            ("hosts", json!(["*.com"])),
            ("hosts", json!(["0.0.0.0/0"])),
            ("header", json!("Host")),
            ("header", json!("a b")),
            ("format", json!("Bearer hunter2")),
            ("basic_user", json!("a:b")),
            ("placeholder_env", json!("A=B")),
            ("methods", json!([])),
            ("path_prefix", json!("v1")),
            ("rate_per_min", json!(0)),
        ] {
            let error = secret("installation", json!({field: wrong})).err().unwrap();
            assert!(error.contains(field) && !error.contains("hunter2"), "{error}");
        }
    }

    #[test]
    fn no_spelling_of_a_path_leaves_its_prefix() {
        for path in ["/org/repo", "/org/repo/", "/org/repo/a..b/c%2Fd", "/org/repo/compare/a...b"] {
            assert!(is_under("/org/repo", path) && is_under("/org/repo/", path), "{path}");
        }
        let climbs = [
            "..",
            "%2e%2E",
            ".%2e",
            "%252e%252e",
            "%2525252e.",
            "..;x",
            "a%2f..",
            "a\\..",
            "%c0%ae",
        ];
        let outside = climbs.map(|climb| format!("/org/repo/{climb}/other"));
        for path in
            outside.iter().map(String::as_str).chain(["/org/repo2", "/org", "//org/repo", "*"])
        {
            assert!(!is_under("/org/repo", path), "{path}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn no_minute_has_more_uses_than_the_rate() {
        let secret = secret("installation", json!({"rate_per_min": 5})).unwrap();
        let mut used = Vec::new();
        for _ in 0..600 {
            used.extend(secret.count_use().ok().map(|()| Instant::now()));
            tokio::time::advance(Duration::from_millis(300)).await;
        }
        assert_eq!(used.len(), 15);
        assert!(used.windows(6).all(|six| six[5] - six[0] >= Duration::from_secs(60)));
    }
}
