//! A guest is held to its share. The times here are lower bounds, which no slow host can break.

use std::fs;

use serde_json::json;

use crate::harness::internet::Internet;

#[tokio::test]
async fn a_greedy_guest_is_held_back_and_its_neighbour_is_not() {
    let internet = Internet::start();
    let limits = "gateway = { connections = 8, dns_per_s = 5, requests_per_s = 10, mib_per_s = 1 }";
    let daemon = internet.daemon(limits).await;
    fs::write(internet.folder().join("files/large"), vec![b'x'; 4 << 20]).unwrap();
    let greedy = daemon.sandbox_with(json!({"allow": ["*"]}), &[]).await;
    let neighbour = daemon.sandbox_with(json!({"allow": ["*"]}), &[]).await;
    let script = r#"
def takes(seconds, job):
    began = time.monotonic()
    job()
    assert time.monotonic() - began > seconds, time.monotonic() - began
s = udp("203.0.113.53", 53)
takes(2.5, lambda: [talk(s, query("allowed.test")) for _ in range(20)])
with tcp("203.0.113.10", 80) as s:
    takes(2.5, lambda: [get(s, "allowed.test") for _ in range(40)])
with tcp("203.0.113.10", 80) as s:
    s.sendall(b"GET /files/large HTTP/1.1\r\nHost: allowed.test\r\nConnection: close\r\n\r\n")
    takes(2.5, lambda: expect(True, lambda: len(s.makefile("rb").read()) > 4 << 20))
with tcp("203.0.113.10", 7000) as s:
    threading.Thread(target=lambda: (s.sendall(bytes(2 << 20)), s.shutdown(socket.SHUT_WR))).start()
    takes(2.5, lambda: expect(2 << 20, lambda: len(s.makefile("rb").read())))
held = [tcp("203.0.113.10", 7000) for _ in range(8)]
for s in held:
    expect(b"\0", lambda: talk(s, b"\0"))
expect(RESET, lambda: talk(tcp("203.0.113.10", 7000), b"\0"))
import os
os.fork() or time.sleep(999)
"#;
    daemon.python(&greedy, script).await;
    let [refused] = &daemon.records(&[("decision", "denied")]).await[..] else { panic!() };
    assert!(refused.reason.as_ref().unwrap().contains("gateway.connections"));
    let fetched = daemon.sh(&neighbour, "curl -sS http://allowed.test/").await;
    assert_eq!(fetched, "allowed.test got 0 bytes by HTTP/1.1");
}
