//! What else gets through, under which rule, and until when.

use std::fs;

use kindling_client::model::{Event, RunCommand};
use serde_json::json;

use super::{network, python_script};
use crate::harness::internet::Internet;
use crate::harness::{assert_refused, drain, eventually};

#[tokio::test]
async fn other_tcp_and_unopened_tls_work_under_their_rules() {
    let internet = Internet::start();
    let daemon = internet.daemon("gateway.block = ['203.0.113.20:7000']").await;
    let allow =
        ["allowed.test:22", "allowed.test:993", "six.test:7000", "forged.test", "203.0.113.30"];
    let id =
        daemon.sandbox_with(json!({"allow": allow, "passthrough": ["denied.test"]}), &[]).await;
    let authority = fs::read_to_string(internet.folder().join("ca.pem")).unwrap();
    let by_rule = r#"
expect("203.0.113.10", lambda: socket.gethostbyname("allowed.test"))
for s, greeting in [(tcp("allowed.test", 22), b"SSH-2.0-mock\r\n"), (tls("allowed.test", "allowed.test", 993), b"* OK\r\n")]:
    expect(greeting, lambda: talk(s))
    expect(b"ping", lambda: talk(s, b"ping"))

# The client speaks first, with no line's end, and then sends much and closes its half.
s = tcp("six.test", 7000)
expect(b"ping", lambda: talk(s, b"ping"))
data = bytes(range(256)) * 8000
threading.Thread(target=lambda: (s.sendall(data), s.shutdown(socket.SHUT_WR))).start()
expect(True, lambda: s.makefile("rb").read() == data)

expect("200", lambda: status(tls("203.0.113.30", "203.0.113.30"), "203.0.113.30"))
reply = get(tls("forged.test", "forged.test"), "forged.test", "/unverified")
assert reply.startswith("502") and "certificate" in reply, reply

# A pinned client sees the site's own certificate.
expect("SSLCertVerificationError", lambda: tls("denied.test", "denied.test"))
trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
trusting.load_verify_locations(cadata=AUTHORITY)
expect("200", lambda: status(tls("denied.test", "denied.test"), "denied.test"))
"#;
    daemon.python(&id, &format!("AUTHORITY = '''{authority}'''{by_rule}")).await;
    assert_eq!(internet.requests(), ["GET 203.0.113.30/", "GET denied.test/"]);

    let rules = json!({"allow": ["*"], "deny": ["203.0.113.10", "other.test:7000"]});
    daemon.set_network(&id, &network(rules)).await.unwrap();
    let under_any = r#"
expect(b"SSH-2.0-mock\r\n", lambda: talk(tcp("203.0.113.20", 22)))
expect("gaierror", lambda: socket.gethostbyname("unknown.test"))
reply = get(tls("allowed.test", "allowed.test"), "allowed.test")
assert 'the rule "203.0.113.10" denies allowed.test:443' in reply, reply
expect(RESET, lambda: talk(tcp("other.test", 7000), b"\0"))
reply = get(tcp("denied.test", 7000), "denied.test:7000")
assert reply.startswith("403") and "gateway.block" in reply, reply

# A refusal that comes before its request's body leaves the connection fit for the next.
s = tcp("denied.test", 7000)
head = b"POST / HTTP/1.1\r\nHost: denied.test:7000\r\nContent-Length: 4\r\n\r\n"
for sent in [head, b"late" + head]:
    expect(b"HTTP/1.1 403", lambda: talk(s, sent)[:12])
"#;
    daemon.python(&id, under_any).await;
    let mut heard = internet.heard();
    heard.retain(|line| !line.starts_with("lookup unknown.test"));
    assert_eq!(heard, ["connection 203.0.113.20 22"]);
}

#[tokio::test]
async fn a_host_that_gets_a_secret_is_passed_through_only_by_a_rule_of_its_own() {
    let internet = Internet::start();
    let daemon = internet.daemon("").await;
    let id = daemon.sandbox_with(json!({"passthrough": ["*", "denied.test"]}), &[]).await;
    let authority = fs::read_to_string(internet.folder().join("ca.pem")).unwrap();
    let script = r#"
own_trust, trusting = trusting, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
trusting.load_verify_locations(cadata=AUTHORITY)
early, other, listed = [tls(host, host) for host in ["allowed.test", "other.test", "denied.test"]]
print("open")
expect(RESET, lambda: talk(early) or RESET)
expect("200", lambda: status(other, "other.test"))
expect("200", lambda: status(listed, "denied.test"))
trusting = own_trust
expect("200", lambda: status(tls("allowed.test", "allowed.test"), "allowed.test"))
"#;
    let script = python_script(&format!("AUTHORITY = '''{authority}'''{script}"));
    let mut events = daemon.stream(&id, &RunCommand::shell(script)).await.unwrap();
    while !matches!(events.next().await.unwrap().unwrap(), Event::Stdout(_) | Event::Stderr(_)) {}

    let scope = format!("sandbox:{id}");
    let secret =
        json!({"value": "hunter2", "hosts": ["allowed.test", "denied.test"], "scope": scope});
    daemon.store_secret("key", secret).await;
    let (_, errors, exit) = drain(&mut events).await.unwrap();
    assert_eq!(exit.exit_code, 0, "{}", String::from_utf8_lossy(&errors));
    assert_eq!(
        internet.requests(),
        ["GET other.test/", "GET denied.test/", "GET allowed.test/ Bearer hunter2"]
    );
    daemon.sh(&id, "curl -sk https://denied.test").await;
    let record = daemon.records(&[("host", "denied.test")]).await.pop().unwrap();
    assert!(record.reason.unwrap().starts_with("the secret key is not added"));
}

#[tokio::test]
async fn a_new_policy_closes_what_it_no_longer_allows_and_nothing_else() {
    let internet = Internet::start();
    let daemon = internet.daemon("").await;
    daemon.store_secret("key", json!({"value": "hunter2", "hosts": ["six.test"]})).await;
    let id = daemon.sandbox_with(json!({"allow": ["*"]}), &["key"]).await;
    let script = r#"
def websocket(host):
    s = tls(host, host)
    s.sendall(f"GET /socket HTTP/1.1\r\nHost: {host}\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n".encode())
    while b"hi " not in talk(s):
        pass
    return s
kept, by_address, by_name = [tcp(host, 7000) for host in ["allowed.test", "other.test", "denied.test"]]
for s in [kept, by_address, by_name]:
    expect(b"\0", lambda: talk(s, b"\0"))
web = tls("denied.test", "denied.test")
expect("200", lambda: status(web, "denied.test"))
sockets = [websocket("denied.test"), websocket("six.test")]
print("open")
for s in [by_address, by_name, web] + sockets:
    expect(RESET, lambda: talk(s) or RESET)
expect(b"\1", lambda: talk(kept, b"\1"))
"#;
    let mut events = daemon.stream(&id, &RunCommand::shell(python_script(script))).await.unwrap();
    while !matches!(events.next().await.unwrap().unwrap(), Event::Stdout(_) | Event::Stderr(_)) {}

    assert_refused(
        daemon.set_network(&id, &network(json!({"deny": ["a b"]}))).await,
        400,
        "\"a b\"",
    );
    let allow = ["allowed.test:7000", "other.test:7000", "six.test"];
    let rules = network(json!({"allow": allow, "deny": ["203.0.113.30/31"]}));
    assert_eq!(daemon.set_network(&id, &rules).await.unwrap(), rules);
    assert_eq!(daemon.sandbox(&id).await.unwrap().network, rules);
    // This closes the WebSocket that the secret opened.
    daemon.delete_secret("key", None).await.unwrap();
    let (_, errors, exit) = drain(&mut events).await.unwrap();
    assert_eq!(exit.exit_code, 0, "{}", String::from_utf8_lossy(&errors));
    let counted_sockets = async || {
        let records = daemon.audit_details(&[], 1000).await.unwrap();
        records.iter().filter(|it| it.status == Some(101) && it.received_bytes > Some(0)).count()
    };
    eventually(2, counted_sockets).await;
    let denials = daemon.records(&[("decision", "denied")]).await;
    let closed =
        denials.iter().filter(|it| it.reason.as_ref().unwrap().starts_with("a new policy"));
    assert_eq!(closed.count(), 4);
}
