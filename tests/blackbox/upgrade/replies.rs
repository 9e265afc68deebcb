//! What a daemon says that it holds, as JSON by path, and whether a later one says the same.

use serde_json::{Map, Value};

use super::{call, text};
use crate::harness::Daemon;

/// Each with the fields of its items that a restart may change.
const LISTINGS: [(&str, &[&str]); 8] = [
    ("/v1/audit", &[]),
    ("/v1/checkpoints", &[]),
    ("/v1/keys", &[]),
    ("/v1/pools", &["ready", "berths_ready"]),
    ("/v1/sandboxes", &[]),
    ("/v1/secrets", &[]),
    ("/v1/templates", &["version"]),
    ("/v1/tenants", &[]),
];

pub async fn read(daemon: &Daemon) -> Value {
    let mut replies = Map::new();
    for (path, changing) in LISTINGS {
        let mut reply = call(daemon, &format!("GET {path}"), &[], Value::Null).await;
        assert!(!items(&mut reply).is_empty(), "{path} lists nothing");
        for item in items(&mut reply) {
            item.as_object_mut().unwrap().retain(|name, _| !changing.contains(&name.as_str()));
        }
        replies.insert(path.into(), reply);
    }

    let (e2b, key) = (daemon.keyless_client(), daemon.key());
    let get = async |path: &str| {
        call(&e2b, &format!("GET {path}"), &[("x-api-key", &key)], Value::Null).await
    };
    for sandbox in get("/v2/sandboxes").await.as_array().unwrap() {
        let path = format!("/sandboxes/{}", text(&sandbox["sandboxID"]));
        let mut reply = get(&path).await;
        // It holds the listener's port.
        reply["domain"] = reply["domain"].is_string().into();
        replies.insert(path, reply);
    }
    replies.into()
}

pub fn items(listing: &mut Value) -> &mut Vec<Value> {
    listing["data"].as_array_mut().unwrap()
}

fn version(value: &Value) -> Vec<u32> {
    text(value).split('.').map(|part| part.parse().unwrap()).collect()
}

/// An object may have gained fields, and the version by which E2B's SDKs enable features may have risen.
/// All else must be equal.
#[track_caller]
pub fn assert_kept(old: &Value, new: &Value) {
    let found = differences("", old, new);
    assert!(found.is_empty(), "the replies have changed:\n{}", found.join("\n"));
}

fn differences(at: &str, old: &Value, new: &Value) -> Vec<String> {
    match (old, new) {
        (Value::Object(old), Value::Object(new)) => {
            let of_field = |(name, old): (&String, &Value)| match new.get(name) {
                Some(new) => differences(&format!("{at} {name}"), old, new),
                None => vec![format!("{at} {name}: it is gone")],
            };
            old.iter().flat_map(of_field).collect()
        }
        (Value::Array(old), Value::Array(new)) if old.len() == new.len() => (0..old.len())
            .flat_map(|index| differences(&format!("{at} {index}"), &old[index], &new[index]))
            .collect(),
        _ if old == new => Vec::new(),
        _ if at.ends_with(" envdVersion") && version(new) > version(old) => Vec::new(),
        _ => vec![format!("{at}: it was {old}, and is {new}")],
    }
}
