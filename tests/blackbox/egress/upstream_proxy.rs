//! Guests' traffic through the host's HTTP proxy, which here is Tinyproxy.

use std::fs::{self, File};
use std::net::TcpStream;
use std::process::Command;

use rustix::process::Signal;
use serde_json::json;

use crate::harness::internet::Internet;
use crate::harness::program::Running;
use crate::harness::{BARE, eventually, setting};

const PROXY: &str = "Port 3128\nListen 127.0.0.1\nBasicAuth host hunter2\nLogLevel Connect\n";

const REQUESTS: &str = r#"
expect("200", lambda: status(tls("allowed.test", "allowed.test"), "allowed.test"))
expect("200", lambda: status(tcp("allowed.test", 80), "allowed.test", "/plain"))
expect(b"SSH-2.0-mock\r\n", lambda: tcp("allowed.test", 22).recv(99))
expect("200", lambda: status(tls("other.test", "other.test"), "other.test"))
expect("403", lambda: status(tls("denied.test", "denied.test"), "denied.test"))
"#;

#[tokio::test]
async fn the_hosts_proxy_carries_what_the_policy_allows_with_its_secrets() {
    let internet = Internet::start();
    let (config, log) = (internet.folder().join("proxy"), internet.folder().join("proxy.log"));
    fs::write(&config, PROXY).unwrap();
    // It resolves names as the daemon does.
    let wrapper = internet.wrapper();
    let mut serve = Command::new(&wrapper[0]);
    serve.args(&wrapper[1..]).arg(format!("{}/tinyproxy", setting("KINDLING_TEST_TOOLS")));
    let _proxy =
        Running(serve.arg("-dc").arg(config).stdout(File::create(&log).unwrap()).spawn().unwrap());
    eventually(true, async || TcpStream::connect("127.0.0.1:3128").is_ok()).await;
    let mut seen = 0;
    let mut carried = || {
        let text = fs::read_to_string(&log).unwrap();
        let requests = text[std::mem::replace(&mut seen, text.len())..].lines();
        let requests = requests.filter_map(|it| it.strip_suffix(" HTTP/1.1")?.rsplit_once("): "));
        requests.map(|(_, request)| request.to_owned()).collect::<Vec<_>>().join(", ")
    };

    let settings = |password| {
        format!(
            "gateway.proxy = 'http://host:{password}@127.0.0.1:3128'\ngateway.no_proxy = ['other.test']\n"
        )
    };
    let mut daemon = internet.daemon(&settings("hunter2")).await;
    daemon.store_secret("key", json!({"value": "token", "hosts": ["allowed.test"]})).await;
    let allow = ["allowed.test", "allowed.test:22", "other.test"];
    let id = daemon.sandbox_with(json!({"allow": allow}), &["key"]).await;
    let expected = ["GET allowed.test/ Bearer token", "GET allowed.test/plain", "GET other.test/"];
    daemon.python(&id, REQUESTS).await;
    assert_eq!(internet.requests(), expected);
    assert_eq!(
        carried(),
        "CONNECT 203.0.113.10:443, CONNECT 203.0.113.10:80, CONNECT 203.0.113.10:22"
    );

    daemon.end(Signal::TERM);
    daemon.serve(&format!("{BARE}{}gateway.proxy_resolves = true", settings("hunter2"))).await;
    daemon.python(&id, REQUESTS).await;
    assert_eq!(internet.requests(), expected);
    assert_eq!(
        carried(),
        "CONNECT allowed.test:443, GET http://allowed.test/plain, CONNECT allowed.test:22"
    );

    daemon.end(Signal::TERM);
    daemon.serve(&format!("{BARE}{}", settings("wrong"))).await;
    let reply = daemon.sh(&id, "curl -sS https://allowed.test/").await;
    assert!(reply.contains("gateway.proxy answers 40") && !reply.contains("host:"), "{reply}");
    assert_eq!(internet.requests(), [""; 0]);
}
