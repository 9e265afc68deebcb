//! Sandboxes' ids as E2B writes them, their host names, and their tokens.

use aws_lc_rs::hmac;
use axum::http::header::HOST;
use axum::http::{HeaderMap, Uri};
use kindling_model::{SandboxId, VolumeId};
use subtle::ConstantTimeEq;

use crate::extract::parse_id;

/// The first segments of the paths of each plane.
const CONTROL: [&str; 12] = [
    "sandboxes",
    "v2",
    "v3",
    "templates",
    "snapshots",
    "volumes",
    "volumecontent",
    "secrets",
    "default-templates",
    "teams",
    "api-keys",
    "access-tokens",
];
const ENVD: [&str; 5] = ["process.Process", "filesystem.Filesystem", "files", "health", "envs"];

const ENVD_PORT: u16 = 49983;

/// The parts of E2B's API.
pub enum Plane {
    Control,
    Envd,
    Ports,
}

impl Plane {
    /// `None` for the native API. A request to a sandbox's host name never reaches an API.
    pub fn of(uri: &Uri, headers: &HeaderMap) -> Option<Self> {
        let first = uri.path().split('/').nth(1).unwrap_or_default();
        match addressed(headers) {
            Some((port, _)) if port != ENVD_PORT => Some(Self::Ports),
            _ if by_host_name(headers).is_some() || ENVD.contains(&first) => Some(Self::Envd),
            // An old SDK names envd's port in some calls to the control plane too.
            _ if CONTROL.contains(&first) => Some(Self::Control),
            named => named.map(|_| Self::Envd),
        }
    }
}

/// The sandbox that a request to `envd` or to a port says that it is for. It checks no token.
pub fn named_sandbox(headers: &HeaderMap) -> Option<SandboxId> {
    let in_token = || Some(header(headers, Purpose::Access.header())?.split_once('.')?.0.into());
    parse_id(&addressed(headers).map(|(_, id)| id).or_else(in_token)?).ok()
}

pub fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// The port and the sandbox that a request names: by its host name, or else by two headers. The id
/// is returned unparsed.
pub fn addressed(headers: &HeaderMap) -> Option<(u16, String)> {
    by_host_name(headers).or_else(|| {
        let port = header(headers, "e2b-sandbox-port")?.parse().ok()?;
        Some((port, header(headers, "e2b-sandbox-id")?.into()))
    })
}

pub fn by_host_name(headers: &HeaderMap) -> Option<(u16, String)> {
    let (label, _) = header(headers, HOST.as_str())?.split_once('.')?;
    // With the native form of an id, the host name is a preview's.
    let (port, id) = label.rsplit_once('-')?;
    let id = SandboxId::from_either_form(&id.to_ascii_lowercase()).ok()?;
    Some((port.parse().ok()?, id.to_string()))
}

#[derive(Clone, Copy, Debug)]
pub enum Purpose {
    /// Commands and files.
    Access,
    /// Ports that are not public.
    Traffic,
}

/// Issues and verifies tokens, without storing them. A token includes its sandbox's id, since an
/// old SDK sends nothing else that identifies the sandbox.
pub struct Tokens(hmac::Key);

impl Tokens {
    pub fn new(key: &[u8]) -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, key))
    }

    pub fn issue(&self, purpose: Purpose, id: SandboxId) -> String {
        let kind = match purpose {
            Purpose::Access => "access",
            Purpose::Traffic => "traffic",
        };
        let tag = hmac::sign(&self.0, format!("e2b {kind} {id}").as_bytes());
        format!("{}.{}", id.e2b_form(), hex::encode(&tag.as_ref()[..24]))
    }

    pub fn for_volume(&self, id: VolumeId) -> String {
        hex::encode(&hmac::sign(&self.0, format!("e2b volume {id}").as_bytes()).as_ref()[..24])
    }

    /// Returns the sandbox for which the request carries a valid token of this purpose.
    pub fn holder(&self, purpose: Purpose, headers: &HeaderMap) -> Option<SandboxId> {
        let token = header(headers, purpose.header())?;
        let id = parse_id(token.split_once('.')?.0).ok()?;
        bool::from(self.issue(purpose, id).as_bytes().ct_eq(token.as_bytes())).then_some(id)
    }
}

impl Purpose {
    pub fn header(self) -> &'static str {
        match self {
            Self::Access => "x-access-token",
            Self::Traffic => "e2b-traffic-access-token",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: &str = "sb-0123456789abcdef";

    fn with(name: &'static str, value: &str) -> HeaderMap {
        HeaderMap::from_iter([(name.parse().unwrap(), value.parse().unwrap())])
    }

    #[test]
    fn a_token_opens_one_sandbox_for_one_purpose() {
        let tokens = Tokens::new(b"key");
        let token = tokens.issue(Purpose::Access, ID.parse().unwrap());
        let holder =
            |purpose: Purpose, token: &str| tokens.holder(purpose, &with(purpose.header(), token));
        assert_eq!(holder(Purpose::Access, &token), ID.parse().ok());
        assert_eq!(holder(Purpose::Traffic, &token), None);
        for wrong in [&token.replacen("0123", "3210", 1), &token[..token.len() - 1], ID, ""] {
            assert_eq!(holder(Purpose::Access, wrong), None);
        }
    }

    #[test]
    fn only_a_whole_id_in_a_host_name_is_a_port() {
        let named = |host| addressed(&with("host", host));
        assert_eq!(named("80-sb0123456789abcdef.localhost:7070"), Some((80, ID.into())));
        for host in ["80-sb-0123456789abcdef.a", "1-sbx.example.com", "a-sb0123456789abcdef.a"] {
            assert_eq!(named(host), None);
        }
    }
}
