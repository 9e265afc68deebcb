//! Keys, what each may see and do, and the listener's TLS.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use kindling_client::Client;
use kindling_client::model::{CreateSandbox, CreateVolume, IssueKey, Key, Quota, RunCommand};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::internet::certify;
use crate::harness::{BARE, Daemon, assert_refused, host, scan};
use crate::templates::build;

pub async fn tenant(daemon: &Daemon, name: &str) -> (Client, Key) {
    let key = daemon.issue_key(&IssueKey { tenant: name.into(), name: None }).await.unwrap();
    (Client::new(&daemon.url(), key.key.as_ref().unwrap()).unwrap(), key)
}

async fn reply(client: &Client, method: &str, path: &str, body: &Value) -> (u16, String) {
    let reply = client.send(method, path, &[], body.to_string()).await.unwrap();
    (reply.status, String::from_utf8(reply.bytes().await.unwrap()).unwrap())
}

#[tokio::test]
async fn every_route_treats_another_tenants_things_as_absent() {
    let daemon = Daemon::start(BARE).await;
    let ((owner, _), (other, _)) = (tenant(&daemon, "acme").await, tenant(&daemon, "rival").await);
    let create = async |client: &Client| {
        let reply = client.send("POST", "/v1/sandboxes", &[("idempotency-key", "1")], "").await;
        reply.unwrap().json::<Value>().await.unwrap()["id"].as_str().unwrap().to_owned()
    };
    let id = create(&owner).await;
    for (name, scope) in [("acmes", "tenant".into()), ("its", format!("sandbox:{id}"))] {
        let secret = json!({"value": "hunter2", "hosts": ["a.test"], "scope": scope});
        owner.put_secret(name, &serde_json::from_value(secret).unwrap()).await.unwrap();
    }
    // With no policy this goes nowhere, and leaves a record.
    owner.exec(&id, &RunCommand::argv(["getent", "ahostsv4", "a.test"])).await.unwrap();

    let checkpoint = owner.checkpoint(&id, &Default::default()).await.unwrap().id;
    let command = owner.commands(&id).await.unwrap().remove(0).id;
    build(&owner, json!({"name": "acmes", "dockerfile": "FROM scratch"})).await.unwrap();
    let volume = CreateVolume { name: "acmes".into(), size_mib: Some(16), from: None };
    owner.create_volume(&volume).await.unwrap();
    let reply_to_upload = reply(&owner, "POST", "/v1/uploads", &json!({})).await.1;
    let upload = serde_json::from_str::<Value>(&reply_to_upload).unwrap()["id"].take();
    let (upload, built) = (upload.as_str().unwrap(), owner.builds().await.unwrap().remove(0).id);

    // The routes come from the API's own document, so a new one fails here until it is thought of.
    let document: Value =
        serde_json::from_str(&reply(&other, "GET", "/openapi.json", &json!({})).await.1).unwrap();
    let mut probes = Vec::new();
    for (path, methods) in document["paths"].as_object().unwrap() {
        for method in methods.as_object().unwrap().keys().map(|method| method.to_uppercase()) {
            let mut probe = |path: String, body| probes.push((method.clone(), path, body));
            match (&*method, path.split('/').nth(2).unwrap_or(path)) {
                (_, "/healthz") => {}
                (
                    _,
                    "/metrics" | "pools" | "keys" | "store" | "drain" | "backups" | "nodes"
                    | "admin-key",
                )
                | ("PUT" | "POST" | "DELETE", "tenants") => {
                    assert_eq!(
                        reply(&other, &method, &path.replace(['{', '}'], ""), &json!({})).await.0,
                        403
                    );
                }
                (_, "sandboxes" | "volumes") if path.contains('{') => {
                    let body = match path.rsplit('/').next().unwrap() {
                        "commands" => json!({"shell": "true"}),
                        "signal" => json!({"signal": "KILL"}),
                        "resize" => json!({"cols": 1, "rows": 1}),
                        "mkdir" => json!({"path": "a"}),
                        "move" => json!({"from": "a", "to": "b"}),
                        "rollback" => json!({"checkpoint": "SAVED"}),
                        "previews" => json!({"port": 80}),
                        "secrets" => json!({"secrets": []}),
                        _ => json!({}),
                    };
                    let path = path.replace("{id}", "ID").replace("{command}", &command);
                    let path = path.replace("{name}", "SECRET@TENANT");
                    probe(path.replace("{port}", "80").replace("{path}", ""), body);
                }
                (_, "builds") if path.contains("{id}") => {
                    probe(path.replace("{id}", "BUILD"), json!({}))
                }
                ("DELETE", "templates") => {
                    probe(path.replace("{name}", "SECRET@TENANT"), json!({}))
                }
                ("GET", "tenants") if path.contains("{name}") => {
                    probe(path.replace("{name}", "TENANT"), json!({}))
                }
                ("POST", "volumes") => {
                    probe(path.clone(), json!({"name": "a", "from": "SECRET"}));
                    probe(path.clone(), json!({"name": "a", "from": "SECRET@TENANT"}));
                }
                ("POST", "templates") => probe(path.clone(), json!({"name": "a", "tar": "UPLOAD"})),
                // The end of this test has events.
                ("POST", "uploads") | ("GET", "events") => {}
                ("DELETE", "checkpoints") => probe(path.replace("{id}", "SAVED"), json!({})),
                ("POST", "sandboxes") => {
                    probe(path.clone(), json!({"secrets": ["SECRET"]}));
                    probe(path.clone(), json!({"checkpoint": "SAVED"}));
                    probe(path.clone(), json!({"template": "SECRET"}));
                    probe(path.clone(), json!({"template": "SECRET@TENANT"}));
                }
                ("POST", "run") => {
                    probe(path.clone(), json!({"secrets": ["SECRET"], "shell": "true"}))
                }
                ("PUT" | "DELETE", "secrets") => {
                    for scope in ["sandbox:ID", "tenant:TENANT"] {
                        let body = json!({"value": "v", "hosts": ["a.test"], "scope": scope});
                        probe(format!("/v1/secrets/SECRET?scope={scope}"), body);
                    }
                }
                (
                    "GET",
                    "sandboxes" | "secrets" | "audit" | "tenants" | "templates" | "builds"
                    | "status" | "checkpoints" | "volumes" | "usage",
                ) => {
                    let (status, text) = reply(&other, "GET", path, &json!({})).await;
                    assert!(
                        status == 200 && !text.contains("acme") && !text.contains(&id),
                        "{text}"
                    );
                }
                _ => panic!("{method} {path} is not covered"),
            }
        }
    }
    probes.push(("DELETE".into(), "/v1/secrets/SECRET".into(), json!({})));
    let no_upload = format!("sha256:{:064}", 0);
    for (method, path, body) in probes {
        let mut replies = Vec::new();
        for names in [
            [&*id, &built, upload, "acmes", "acme", &checkpoint],
            ["sb-0123456789abcdef", "build-0", &no_upload, "absent", "nobody", "cp-0"],
        ] {
            let pairs =
                || ["ID", "BUILD", "UPLOAD", "SECRET", "TENANT", "SAVED"].into_iter().zip(names);
            let fill = |text: &str| {
                pairs().fold(text.to_owned(), |text, (slot, name)| text.replace(slot, name))
            };
            let body = serde_json::from_str(&fill(&body.to_string())).unwrap();
            let (status, text) = reply(&other, &method, &fill(&path), &body).await;
            replies
                .push((status, pairs().fold(text, |text, (slot, name)| text.replace(name, slot))));
        }
        assert!(replies[0].0 == 404 && replies[0] == replies[1], "{method} {path}: {replies:?}");
    }
    for filter in [("sandbox".into(), id.clone()), ("tenant".into(), "acme".into())] {
        let filter = [filter];
        assert_eq!(other.audit(&filter, 9).await.unwrap(), []);
        assert_eq!(owner.audit(&filter, 9).await.unwrap()[0].host, "a.test");
    }
    assert_eq!(other.status().await.unwrap().capacity.sandboxes, 0);
    assert_refused(other.delete_secret("any", Some("installation")).await, 403, "admin key");
    assert_refused(other.delete_template("base").await, 403, "admin key");
    let names = async |client: &Client| {
        client.templates().await.unwrap().into_iter().map(|it| it.name).collect::<Vec<_>>()
    };
    assert_eq!(
        [names(&owner).await, names(&daemon).await],
        [["acmes", "base"], ["acmes@acme", "base"]]
    );
    assert_eq!(owner.tenants().await.unwrap()[0].usage.disk_mib, 3 * 4096 + 512 + 16);
    let mut events = other.life_events(None).await.unwrap();
    owner.pause(&id).await.unwrap();
    let own = create(&other).await;
    assert!(own != id && events.next().await.unwrap().unwrap().sandbox_id == own);
    assert_eq!(
        (owner.secrets().await.unwrap().len(), daemon.sandboxes(&[]).await.unwrap().len()),
        (2, 2)
    );
    assert_eq!(daemon.sandbox(&id).await.unwrap().tenant, "acme");
}

#[tokio::test]
async fn keys_and_quotas_hold_and_outlast_the_daemon() {
    let settings = format!("{BARE}quota.sandboxes = 1");
    let mut daemon = Daemon::start(&settings).await;
    let ((client, kept), (second, revoked)) =
        (tenant(&daemon, "acme").await, tenant(&daemon, "acme").await);
    let (request, template) =
        (CreateSandbox::default(), client.templates().await.unwrap().remove(0));
    let (first, again) = tokio::join!(client.create(&request), second.create(&request));
    let (id, refused) =
        if let Ok(first) = first { (first.id, again) } else { (again.unwrap().id, first) };
    assert_refused(refused, 429, "quota of 1 sandboxes");
    let roomy = Quota { sandboxes: Some(9), ..Quota::default() };
    for (quota, words) in [
        (Quota { memory_mib: Some(2 * template.memory_mib - 1), ..roomy }, "memory_mib"),
        (Quota { disk_mib: Some(2 * template.disk_mib - 1), ..roomy }, "disk_mib"),
    ] {
        daemon.set_quota("acme", &quota).await.unwrap();
        assert_refused(client.create(&request).await, 429, words);
    }
    second.delete(&id).await.unwrap();
    let id = client.create(&request).await.unwrap().id;

    daemon.revoke_key(&revoked.id).await.unwrap();
    assert_refused(second.status().await, 401, "revoked");
    assert_refused(daemon.revoke_key(&revoked.id).await, 404, "no key");
    for name in ["admin", "A B", ""] {
        assert_refused(
            daemon.issue_key(&IssueKey { tenant: name.into(), name: None }).await,
            400,
            "tenant",
        );
    }
    let quota = client.tenants().await.unwrap()[0].quota;
    daemon.end(Signal::TERM);
    daemon.serve(&settings).await;
    let [client, second] =
        [&kept, &revoked].map(|key| Client::new(&daemon.url(), key.key.as_ref().unwrap()).unwrap());
    assert_eq!(
        (client.sandbox(&id).await.unwrap().id, client.tenants().await.unwrap()[0].quota),
        (id, quota)
    );
    assert_refused(second.status().await, 401, "revoked");
    assert_eq!(daemon.keys().await.unwrap(), [Key { key: None, ..kept.clone() }]);
    let needles = [&*kept.id, kept.key.as_ref().unwrap()];
    let files = |state: &PathBuf| ["tenants.db", "tenants.db-wal"].map(|name| state.join(name));
    let found: Vec<_> = host::states(daemon.state()).iter().flat_map(files).collect();
    let found: Vec<_> =
        found.iter().filter(|file| file.exists()).map(|file| scan::file(file, needles)).collect();
    assert!(found.contains(&[true, false]) && found.iter().all(|[_, key]| !key));
}

#[tokio::test]
async fn the_listener_serves_tls() {
    let (mut daemon, folder) = (Daemon::stopped(), tempfile::tempdir().unwrap());
    certify(folder.path());
    let [authority, certificate, key] =
        ["ca.pem", "site.pem", "site.key"].map(|name| folder.path().join(name));
    let saved_on_windows =
        format!("\u{feff}{}", fs::read_to_string(&key).unwrap().replace('\n', "\r\n"));
    fs::write(&key, saved_on_windows).unwrap();
    // The harness, like the local command line, knows the daemon by its certificate.
    daemon.serve(&format!("{BARE}tls = {{ certificate = {certificate:?}, key = {key:?} }}")).await;
    assert!(daemon.kindling(&["status"]).output().unwrap().status.success());

    let port = daemon.url().strip_prefix("https://127.0.0.1:").unwrap().to_owned();
    let curl = |scheme: &str| {
        let mut curl = Command::new("curl");
        curl.args([
            "-sS",
            "--noproxy",
            "*",
            "--resolve",
            &format!("allowed.test:{port}:127.0.0.1"),
            "--cacert",
        ]);
        let output =
            curl.arg(&authority).arg(format!("{scheme}://allowed.test:{port}/healthz")).output();
        String::from_utf8(output.unwrap().stdout).unwrap()
    };
    assert_eq!(curl("https"), r#"{"status":"ok"}"#);
    assert!(curl("http").contains("use https"));
    // Elsewhere the certificate must be trusted, and for the name.
    let mut remote = daemon.kindling(&["status"]);
    remote
        .env("KINDLING_URL", format!("https://localhost:{port}"))
        .env("SSL_CERT_FILE", &authority);
    assert!(
        String::from_utf8(remote.output().unwrap().stderr).unwrap().contains("not valid for name")
    );
}
