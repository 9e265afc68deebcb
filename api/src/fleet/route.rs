//! Tells from a request's head what it is about, and so which node should have it. It decides nothing
//! else: a request that it misreads gets its answer from a node that lacks the thing, which is 404.

use axum::http::{HeaderMap, Method, Uri};
use kindling_control::merge::Merge;
use kindling_model::{SandboxId, SnapshotId, VolumeId};
use percent_encoding::percent_decode_str;

use crate::e2b::{self, Plane};
use crate::extract::parse_id;
use crate::ports::preview_target;

#[derive(Debug, PartialEq)]
pub struct Route {
    pub target: Target,
    /// It carries commands, files or a port's traffic. Its body may be endless, and if it is for a
    /// running sandbox, it works while PostgreSQL is down.
    pub is_traffic: bool,
}

#[derive(Debug, PartialEq)]
pub enum Target {
    Sandbox {
        id: SandboxId,
        may_wake: bool,
    },
    /// A checkpoint or a volume, by its id.
    Record(String),
    VolumeNamed(String),
    /// A URL of E2B's that only its signature ties to a sandbox.
    Signed,
    /// A new sandbox or volume.
    New,
    /// The node that has this tenant's builds, or the caller's.
    Home(Option<String>),
    Build(String),
    AllNodes(Merge),
    AnyNode,
    /// The control answers the admin key itself.
    Control,
}

impl Route {
    pub fn of(method: &Method, uri: &Uri, headers: &HeaderMap) -> Self {
        let traffic = |target| Self { target, is_traffic: true };
        if let Some((_, id)) = preview_target(headers) {
            return traffic(sandbox(id.parse().ok(), true));
        }
        let plane = Plane::of(uri, headers);
        if matches!(plane, Some(Plane::Envd | Plane::Ports)) {
            let is_signed =
                uri.path() == "/files" && uri.query().is_some_and(|it| it.contains("signature="));
            return traffic(match e2b::named_sandbox(headers) {
                None if is_signed => Target::Signed,
                id => sandbox(id, true),
            });
        }
        let decode = |segment| percent_decode_str(segment).decode_utf8_lossy();
        let segments: Vec<_> = uri.path().split('/').skip(1).take(6).map(decode).collect();
        let segments: Vec<&str> = segments.iter().map(|it| &**it).collect();
        let (target, is_traffic) = match segments[..] {
            ["v1", ref rest @ ..] => native(method, rest),
            ["metrics" | "healthz" | "readyz"] => (Target::Control, false),
            ["v2" | "v3", ref rest @ ..] | ref rest => of_e2b(method, rest),
        };
        Self { target, is_traffic }
    }

    /// What kind of request it is, in a few words that hold nothing of the client's.
    pub fn name(&self) -> &'static str {
        match self.target {
            Target::Sandbox { .. } | Target::Signed if self.is_traffic => "sandbox traffic",
            Target::Sandbox { .. } | Target::Signed => "sandbox",
            Target::Record(_) | Target::VolumeNamed(_) => "checkpoint or volume",
            Target::New => "create",
            Target::Home(_) | Target::Build(_) => "template or key",
            Target::AllNodes(_) | Target::AnyNode | Target::Control => "fleet",
        }
    }

    /// The id by which a control looks up the node.
    pub fn record(&self) -> Option<String> {
        match &self.target {
            Target::Sandbox { id, .. } => Some(id.to_string()),
            Target::Record(id) => Some(id.clone()),
            _ => None,
        }
    }
}

fn native(method: &Method, path: &[&str]) -> (Target, bool) {
    let is_post = method == Method::POST;
    let target = match *path {
        ["sandboxes" | "run" | "volumes"] if is_post => Target::New,
        ["sandboxes", id]
        | ["sandboxes", id, "pause" | "suspend" | "fork" | "checkpoints" | "network" | "secrets"] => {
            sandbox(parse_id(id).ok(), false)
        }
        ["sandboxes", _, "logs"] => Target::AnyNode,
        ["sandboxes", id, "wake" | "rollback"] => sandbox(parse_id(id).ok(), true),
        ["sandboxes", id, part, ..] => {
            return (sandbox(parse_id(id).ok(), !matches!(part, "usage" | "previews")), true);
        }
        ["checkpoints", id] => record::<SnapshotId>(id),
        ["volumes", name, ref rest @ ..] => {
            return (Target::VolumeNamed(name.into()), !rest.is_empty());
        }
        ["uploads"] => return (Target::Home(None), true),
        ["templates"] if is_post => Target::Home(None),
        ["templates", name] => Target::Home(name.split_once('@').map(|(_, tenant)| tenant.into())),
        ["builds", id, ..] => Target::Build(id.into()),
        ["builds"] => Target::Home(None),
        ["pools"] => Target::AllNodes(Merge::Pools),
        ["status" | "store" | "drain"] | ["store", "prune"] => Target::AllNodes(Merge::Totals),
        ["tenants", _, "key"] if method == Method::GET => Target::AllNodes(Merge::LeastSealed),
        ["tenants", name] | ["tenants", name, "key", ..] => Target::Home(Some(name.into())),
        ["nodes", ..] => Target::Control,
        _ => Target::AnyNode,
    };
    (target, false)
}

fn of_e2b(method: &Method, path: &[&str]) -> (Target, bool) {
    let target = match *path {
        ["sandboxes" | "volumes"] if method == Method::POST => Target::New,
        ["sandboxes", _, "logs"] => Target::AnyNode,
        ["sandboxes", id, ref rest @ ..] => {
            sandbox(parse_id(id).ok(), matches!(rest, ["connect" | "resume"]))
        }
        ["volumes", id] => record::<VolumeId>(id),
        ["volumecontent", id, ..] => return (record::<VolumeId>(id), true),
        ["templates", "uploads", tenant, _] => return (Target::Home(Some(tenant.into())), true),
        ["templates", _, "builds", id, "status"] => Target::Build(id.into()),
        // It may be a snapshot, so only the route can tell which node should have it.
        ["templates", name] if method == Method::DELETE && name != "tags" => Target::AnyNode,
        ["templates" | "secrets", ..] => Target::Home(None),
        _ => Target::AnyNode,
    };
    (target, false)
}

fn sandbox(id: Option<SandboxId>, may_wake: bool) -> Target {
    id.map_or(Target::AnyNode, |id| Target::Sandbox { id, may_wake })
}

fn record<T: std::str::FromStr>(id: &str) -> Target {
    if id.parse::<T>().is_ok() { Target::Record(id.into()) } else { Target::AnyNode }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const ID: &str = "sb-00000000000000ab";

    fn route(line: &str, headers: &[(&'static str, &str)]) -> Route {
        let (method, path) = line.split_once(' ').unwrap();
        let headers =
            headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
        Route::of(&method.parse().unwrap(), &path.parse().unwrap(), &headers.collect())
    }

    #[test]
    fn each_way_to_name_a_sandbox_leads_to_it() {
        let (short, host) = (ID.replace('-', ""), |label: &str| format!("{label}.example.com"));
        for (line, headers, is_traffic) in [
            (format!("DELETE /v1/sandboxes/{ID}"), vec![], false),
            (format!("POST /v1/sandboxes/{}/suspend", ID.replace('-', "%2d")), vec![], false),
            (format!("PUT /v1/sandboxes/{ID}/ports/80/v1/nodes"), vec![], true),
            (format!("GET /v1/sandboxes/{short}"), vec![], false),
            (format!("POST /v2/sandboxes/{short}/connect"), vec![], false),
            ("GET /metrics".into(), vec![("host", host(&format!("80-{ID}")))], true),
            ("GET /v1/nodes".into(), vec![("host", host(&format!("80-{short}")))], true),
            ("GET /files".into(), vec![("x-access-token", format!("{short}.tag"))], true),
            (
                "GET /".into(),
                vec![("e2b-sandbox-id", short.clone()), ("e2b-sandbox-port", "80".into())],
                true,
            ),
        ] {
            let headers: Vec<_> =
                headers.iter().map(|(name, value)| (*name, value.as_str())).collect();
            let found = route(&line, &headers);
            assert_eq!(
                (found.record().as_deref(), found.is_traffic),
                (Some(ID), is_traffic),
                "{line}"
            );
        }
    }

    #[test]
    fn a_listing_goes_to_any_node_and_a_create_is_placed() {
        for path in ["/v1/sandboxes", "/sandboxes", "/v2/sandboxes", "/v1/volumes"] {
            assert_eq!(route(&format!("GET {path}"), &[]).target, Target::AnyNode);
            assert_eq!(route(&format!("POST {path}"), &[]).target, Target::New);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn only_a_well_formed_id_is_looked_up(path in "(/(v1|v2|sandboxes|volumes|checkpoints|%00|sb-0|[a-z%]{0,4})){1,7}") {
            prop_assert_eq!(route(&format!("GET {path}"), &[]).record(), None);
        }
    }
}
