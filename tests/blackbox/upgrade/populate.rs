//! Has a daemon store one of everything, and checks the parts that need none of its VMs.

use kindling_client::Client;
use kindling_client::model::{Fork, RunCommand, Source};
use serde_json::{Value, json};

use super::{call, text};
use crate::harness::internet::Internet;
use crate::harness::{Daemon, assert_refused, eventually};
use crate::lifecycle::Counter;
use crate::templates::build;

/// The fixtures are opened long after they are recorded, and nothing in them may have expired.
const TEN_YEARS_S: u64 = 10 * 365 * 24 * 3600;

const QUOTA_SANDBOXES: usize = 20;

pub struct Keys {
    pub tenant: String,
    pub revoked: String,
}

/// All of it belongs to the tenant `acme`. Each counter has counted to 1.
pub struct Stored {
    pub keys: Keys,
    pub running: Counter,
    pub paused: Counter,
    pub suspended: Counter,
    /// Of the running sandbox, with `saved` in `/file`. The sandbox itself has `changed` there.
    pub checkpoint: String,
    /// A link to a web server in the running sandbox, whose page is `/file`.
    pub preview: String,
    /// What E2B's create replied.
    pub e2b_running: Value,
    pub e2b_paused: Value,
}

pub async fn populate(daemon: &Daemon, internet: &Internet) -> Stored {
    let keys = store_tenant(daemon).await;
    let tenant = daemon.client_with(&keys.tenant);
    store_template(daemon, &tenant).await;
    store_secret(&tenant, "shared", "tenant", "allowed.test").await;
    store_secret(daemon, "global", "installation", "six.test").await;

    let running = start_counter(&tenant, "base").await;
    let id = &running.sandbox;
    store_secret(&tenant, "private", &format!("sandbox:{id}"), "other.test").await;
    assert_network(daemon, internet, id, true).await;
    daemon.sh(id, "echo saved > /file").await;
    let about = json!({"ttl_s": TEN_YEARS_S, "metadata": {"step": "first"}});
    let checkpoint =
        call(&tenant, &format!("POST /v1/sandboxes/{id}/checkpoints"), &[], about).await;
    daemon.sh(id, "echo changed > /file; mkdir /site; ln -s /file /site/index.html").await;
    tenant.start(id, &RunCommand::shell("cd /site; python3 -m http.server 8000")).await.unwrap();
    let port = json!({"port": 8000, "ttl_s": 24 * 3600});
    let preview = call(&tenant, &format!("POST /v1/sandboxes/{id}/previews"), &[], port).await;

    let paused = start_counter(&tenant, "base").await;
    tenant.pause(&paused.sandbox).await.unwrap();
    let suspended = start_counter(&tenant, "app").await;
    tenant.suspend(&suspended.sandbox).await.unwrap();

    let e2b_running = create_through_e2b(daemon, &keys, TEN_YEARS_S).await;
    let e2b_paused = create_through_e2b(daemon, &keys, TEN_YEARS_S).await;
    let pause = format!("POST /sandboxes/{}/pause", text(&e2b_paused["sandboxID"]));
    call(&daemon.keyless_client(), &pause, &[("x-api-key", &keys.tenant)], json!({})).await;

    let (checkpoint, preview) = (text(&checkpoint["id"]), text(&preview["url"]));
    Stored { keys, running, paused, suspended, checkpoint, preview, e2b_running, e2b_paused }
}

async fn store_tenant(daemon: &Daemon) -> Keys {
    let issue = async |name: &str| {
        call(daemon, "POST /v1/keys", &[], json!({"tenant": "acme", "name": name})).await
    };
    let (kept, revoked) = (issue("kept").await, issue("revoked").await);
    daemon.revoke_key(&text(&revoked["id"])).await.unwrap();
    let quota = json!({"sandboxes": QUOTA_SANDBOXES, "memory_mib": 65536, "disk_mib": 524288});
    call(daemon, "PUT /v1/tenants/acme/quota", &[], quota).await;
    Keys { tenant: text(&kept["key"]), revoked: text(&revoked["key"]) }
}

/// Its files are those of `base`, so the fixtures need no disk for it.
async fn store_template(daemon: &Daemon, tenant: &Client) {
    let request = json!({
        "name": "app",
        "dockerfile": "FROM base\nENV GREETING=hello\nWORKDIR /usr",
        "memory_mib": 256,
        "start": "echo started > /started; exec sleep infinity",
        "ready": "test -s /started",
    });
    build(tenant, request).await.unwrap();
    daemon.resize_pool("app@acme", 1).await.unwrap();
}

async fn store_secret(client: &Client, name: &str, scope: &str, host: &str) {
    let secret = json!({"value": format!("{name}-value"), "scope": scope, "hosts": [host]});
    call(client, &format!("PUT /v1/secrets/{name}"), &[], secret).await;
}

async fn create(tenant: &Client, template: &str) -> String {
    let request = json!({
        "template": template,
        "env": {"COLOUR": "green"},
        "metadata": {"owner": "Zoë"},
        "ttl_s": TEN_YEARS_S,
        "idle_timeout_s": TEN_YEARS_S,
        "network": {"allow": ["*.test"], "deny": ["denied.test"]},
        "secrets": ["shared", "global"],
    });
    text(&call(tenant, "POST /v1/sandboxes", &[], request).await["id"])
}

async fn start_counter(tenant: &Client, template: &str) -> Counter {
    let mut counter = Counter::start(tenant, &create(tenant, template).await).await;
    assert_eq!(counter.next(tenant).await, 1);
    counter
}

pub async fn create_through_e2b(daemon: &Daemon, keys: &Keys, timeout_s: u64) -> Value {
    let request = json!({
        "timeout": timeout_s,
        "pausedRetentionSeconds": TEN_YEARS_S,
        "metadata": {"through": "e2b"},
        "envVars": {"COLOUR": "blue"},
    });
    call(&daemon.keyless_client(), "POST /sandboxes", &[("x-api-key", &keys.tenant)], request).await
}

/// The sandbox's policy holds, and its requests get the secrets.
pub async fn assert_network(daemon: &Daemon, internet: &Internet, id: &str, has_own_secret: bool) {
    let script = "curl -fsS https://{allowed,six,other}.test/ && ! curl -fs https://denied.test/";
    daemon.sh(id, script).await;
    let own = if has_own_secret { " Bearer private-value" } else { "" };
    let expected = [
        "GET allowed.test/ Bearer shared-value",
        "GET six.test/ Bearer global-value",
        &format!("GET other.test/{own}"),
    ];
    assert_eq!(internet.requests(), expected);
}

/// Uses the keys, the template, its pool, the secrets and the quota. Returns a new sandbox.
pub async fn assert_tenant_works(daemon: &Daemon, internet: &Internet, keys: &Keys) -> String {
    assert_refused(daemon.client_with(&keys.revoked).status().await, 401, "key");
    let tenant = daemon.client_with(&keys.tenant);
    assert_refused(tenant.keys().await, 403, "admin");
    eventually(Some(1), async || {
        let pools = daemon.pools().await.unwrap();
        pools.iter().find(|it| it.template == "app@acme").map(|it| it.ready)
    })
    .await;
    let id = create(&tenant, "app").await;
    assert_eq!(tenant.sandbox(&id).await.unwrap().source, Source::Pool);
    assert_eq!(daemon.sh(&id, "echo $GREETING $PWD $(< /started)").await, "hello /usr started");
    assert_network(daemon, internet, &id, false).await;
    let too_many = Fork { count: Some(QUOTA_SANDBOXES), metadata: None };
    assert_refused(tenant.fork(&id, &too_many).await, 429, "quota");
    id
}
