//! The contract of the routes.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use kindling_client::Client;
use kindling_client::model::{CreateSandbox, List, RunCommand, RunOnce, Sandbox, Source, State};
use serde_json::{Value, json};

use crate::harness::{BARE, Daemon, assert_refused, drain, eventually};

const SANDBOXES: &str = "/v1/sandboxes";

#[tokio::test]
async fn a_sandbox_is_created_listed_and_deleted() {
    let daemon = Daemon::start("pools.base = 1").await;
    daemon.await_ready(1, 2).await;
    let body = json!({"metadata": {"a b&c": "é=1"}, "env": {"GREETING": "it's $HOME"}});
    let reply = daemon.send("POST", SANDBOXES, &[], body.to_string()).await.unwrap();
    assert_eq!(reply.status, 201);
    assert!(reply.header("server-timing").unwrap().contains("journal;dur="));
    let first: Sandbox = reply.json().await.unwrap();
    assert_eq!(
        (first.state, first.source, &*first.template),
        (State::Running, Source::Pool, "base")
    );
    assert_eq!(daemon.sandbox(&first.id).await.unwrap(), first);
    assert_eq!(daemon.sh(&first.id, "printenv GREETING").await, "it's $HOME");

    let second: Sandbox =
        daemon.send("POST", SANDBOXES, &[], "").await.unwrap().json().await.unwrap();
    let list = async |query: &str| -> List<Sandbox> {
        let reply = daemon.send("GET", &format!("{SANDBOXES}?{query}"), &[], "").await;
        reply.unwrap().json().await.unwrap()
    };
    let page = list("limit=1").await;
    let rest = list(&format!("limit=1&cursor={}", page.next_cursor.unwrap())).await;
    assert_eq!(
        (&page.data, rest.data, rest.next_cursor),
        (&vec![first.clone()], vec![second], None)
    );
    let filter = [("metadata.a b&c".into(), "é=1".into())];
    assert_eq!(daemon.sandboxes(&filter).await.unwrap(), page.data);
    assert_eq!(list("state=failed").await.data, []);

    daemon.delete(&first.id).await.unwrap();
    assert_refused(daemon.sandbox(&first.id).await, 404, &first.id);
    assert_refused(daemon.delete(&first.id).await, 404, &first.id);
    assert_refused(daemon.exec(&first.id, &RunCommand::shell("true")).await, 404, &first.id);
}

#[tokio::test]
async fn bad_requests_get_clear_errors_and_leak_nothing() {
    let daemon = Daemon::start(BARE).await;
    let many: Value = (0..257).map(|n| (format!("V{n}"), "")).collect();
    let (many, large) = (json!({"env": many}).to_string(), " ".repeat((1 << 20) + 1));
    for (route, body, status, words) in [
        ("POST /v1/sandboxes", "{\"template\":", 400, "not valid JSON"),
        ("POST /v1/sandboxes", "[]", 400, "not a JSON object"),
        ("POST /v1/sandboxes", r#"{"tempalte": "base"}"#, 400, "tempalte"),
        ("POST /v1/sandboxes", r#"{"ttl_s": "soon"}"#, 400, "ttl_s"),
        ("POST /v1/sandboxes", r#"{"ttl_s": 18446744073709551615}"#, 400, "ttl_s"),
        ("POST /v1/sandboxes", r#"{"env": {"A=B": ""}}"#, 400, "A=B"),
        ("POST /v1/sandboxes", r#"{"template": "../base"}"#, 404, "this host has: base"),
        ("POST /v1/sandboxes", &many, 400, "limits.entries"),
        ("POST /v1/sandboxes", &large, 413, "limits.body_bytes"),
        ("POST /v1/run", "{}", 400, "argv and shell"),
        ("POST /v1/run", r#"{"argv": []}"#, 400, "argv is empty"),
        ("POST /v1/run", r#"{"argv": ["a\u0000b"]}"#, 400, "NUL"),
        ("POST /v1/run", r#"{"argv": ["no-such-program"]}"#, 422, "no-such-program"),
        ("GET /v1/sandboxes?state=asleep", "", 400, "asleep"),
        ("GET /v1/sandboxes?colour=red", "", 400, "colour"),
        ("GET /v1/sandboxes/%ff", "", 400, "UTF-8"),
        ("PUT /v1/pools/base", "", 400, "size"),
        ("PUT /v1/pools/base", r#"{"size": 99999999}"#, 400, "limits.sandboxes"),
        ("PUT /v1/pools/other", r#"{"size": 1}"#, 404, "other"),
        ("POST /v1/nodes/absent/drain", "", 404, "absent"),
        ("DELETE /v1/nodes/absent/drain", "", 404, "absent"),
        ("PUT /v1/status", "", 405, "PUT"),
        ("GET /v0/status", "", 404, "/openapi.json"),
    ] {
        let (method, path) = route.split_once(' ').unwrap();
        let reply = daemon.send(method, path, &[], body).await.unwrap();
        assert_eq!(reply.status, status, "{route}");
        assert_refused(reply.success().await, status, words);
    }
    assert_eq!(daemon.sandboxes(&[]).await.unwrap(), []);
    daemon.await_vms(0).await;
    let nodes: Value =
        daemon.send("GET", "/v1/nodes", &[], "").await.unwrap().json().await.unwrap();
    assert_eq!(nodes["data"].as_array().unwrap().len(), if daemon.controls > 0 { 2 } else { 0 });
}

#[tokio::test]
async fn a_reply_that_comes_before_the_body_leaves_the_connection_open() {
    let daemon = Daemon::start(BARE).await;
    let mut stream = BufReader::new(TcpStream::connect(&daemon.url()[7..]).unwrap());
    let mut ask = |text: &str| {
        stream.get_mut().write_all(text.as_bytes()).unwrap();
        let mut lines = stream.by_ref().lines().map(Result::unwrap);
        let start = lines.find_map(|line| Some(line.split_once("HTTP/1.1 ")?.1.to_owned()));
        start.expect("the connection is closed")
    };
    let mut last_body = "";
    for (path, framing, body) in [
        (SANDBOXES, "content-length: 2", "{}"),
        ("/v2/sandboxes", "content-length: 2", "{}"),
        (SANDBOXES, "transfer-encoding: chunked", "2\r\n{}\r\n0\r\n\r\n"),
    ] {
        let head = format!("POST {path} HTTP/1.1\r\nhost: localhost\r\n{framing}\r\n\r\n");
        assert_eq!(ask(&format!("{last_body}{head}")), "401 Unauthorized");
        last_body = body;
    }
    let health = format!("{last_body}GET /healthz HTTP/1.1\r\nhost: localhost\r\n\r\n");
    assert_eq!(ask(&health), "200 OK");

    // This body will never come, and the next request must not be taken for it.
    let unsent = "host: localhost\r\ncontent-length: 999\r\nexpect: 100-continue";
    assert_eq!(ask(&format!("POST {SANDBOXES} HTTP/1.1\r\n{unsent}\r\n\r\n")), "401 Unauthorized");
    stream.get_ref().set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    stream.read_to_end(&mut Vec::new()).expect("the connection is still open");
}

#[tokio::test]
async fn every_documented_route_but_health_needs_the_key() {
    let daemon = Daemon::start(BARE).await;
    let stranger = Client::new(&daemon.url(), "wrong").unwrap();
    let reply = stranger.send("GET", "/openapi.json", &[], "").await.unwrap();
    let document: Value = reply.json().await.unwrap();
    let mut routes = 0;
    for (path, methods) in document["paths"].as_object().unwrap() {
        for method in methods.as_object().unwrap().keys() {
            let target = path.replace(['{', '}'], "");
            let reply = stranger.send(&method.to_uppercase(), &target, &[], "").await.unwrap();
            match path.as_str() {
                "/healthz" => assert_eq!(reply.status, 200),
                _ => assert_refused(reply.success().await, 401, "key is wrong"),
            }
            routes += 1;
        }
    }
    assert_eq!(routes, 93);
    for reference in document.to_string().split("\"$ref\":\"#").skip(1) {
        let pointer = reference.split('"').next().unwrap();
        assert!(document.pointer(pointer).is_some(), "{pointer} is not in the document");
    }
}

#[tokio::test]
async fn a_retried_create_gets_the_first_result() {
    let daemon = Daemon::start(BARE).await;
    let create = async |key, body: &str| {
        let reply = daemon.send("POST", SANDBOXES, &[("idempotency-key", key)], body).await?;
        reply.success().await?.json::<Sandbox>().await
    };
    assert_refused(create("one", r#"{"template": "typo"}"#).await, 404, "typo");
    let (first, at_once) = tokio::join!(create("one", "{}"), create("one", "{}"));
    let first = first.unwrap();
    assert_eq!(
        (at_once.unwrap(), create("one", "").await.unwrap()),
        (first.clone(), first.clone())
    );
    assert_refused(create("one", r#"{"ttl_s": 5}"#).await, 409, "different request");
    assert_eq!(daemon.sandboxes(&[]).await.unwrap(), [first]);
}

#[tokio::test]
async fn a_sandbox_ends_with_its_ttl_or_its_run() {
    let daemon = Daemon::start(BARE).await;
    let request = CreateSandbox { ttl_s: Some(2), ..Default::default() };
    let sandbox = daemon.create(&request).await.unwrap();
    assert_eq!(sandbox.expires_at.unwrap().duration_since(sandbox.created_at).as_secs(), 2);
    eventually(true, async || daemon.sandbox(&sandbox.id).await.is_err()).await;
    let now = std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap();
    assert!(now >= sandbox.expires_at.unwrap().as_duration().unsigned_abs());

    let run = |script| RunOnce::join(CreateSandbox::default(), RunCommand::shell(script));
    let (stdout, _, exit) =
        drain(&mut daemon.run(&run("echo hi; exit 3")).await.unwrap()).await.unwrap();
    assert_eq!((&stdout[..], exit.exit_code), (&b"hi\n"[..], 3));
    assert_eq!(daemon.sandboxes(&[]).await.unwrap(), []);

    let abandoned = daemon.run(&run("sleep 1000")).await.unwrap();
    assert_eq!(daemon.sandboxes(&[]).await.unwrap().len(), 1);
    drop(abandoned);
    daemon.await_vms(0).await;
}
