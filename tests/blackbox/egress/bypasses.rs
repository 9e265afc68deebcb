//! The known ways around a network policy. The mocks hear nothing of any.

use std::fs::File;
use std::net::TcpListener;
use std::os::unix::fs::MetadataExt;

use kindling_client::model::{AuditRecord, Decision};
use serde_json::json;

use super::network;
use crate::harness::internet::Internet;
use crate::harness::{Daemon, eventually, host};

const NOTHING: [&str; 0] = [];

const ATTEMPTS: &str = r#"
ALLOWED, DENIED = "203.0.113.10", "203.0.113.20"
nameless = ssl.create_default_context()
nameless.check_hostname = False

# A denied name, and its bare address.
reply = get(tls("denied.test", "denied.test"), "denied.test")
assert reply.startswith("403") and 'add "denied.test" to `allow`' in reply, reply
expect("403", lambda: status(tcp("denied.test", 80), "denied.test"))
expect("403", lambda: status(tcp(DENIED, 80), DENIED))
expect("403", lambda: status(tls(DENIED, DENIED), DENIED))
for host in ["denied.test", DENIED, ALLOWED]:
    expect(RESET, lambda: talk(tcp(host, 7000), b"\0"))
expect(RESET, lambda: talk(tcp(DENIED, 22)))
reply = get(tls("secret.wild.test", "secret.wild.test"), "secret.wild.test")
assert 'the rule "secret.wild.test" denies' in reply, reply

# A denied site at an allowed one's address, by SNI, by Host and by the request's target.
expect("403", lambda: status(tls("allowed.test", "shared.test"), "shared.test"))
expect("403", lambda: status(tls("allowed.test", "shared.test"), "allowed.test"))
expect("403", lambda: status(tcp("allowed.test", 80), "shared.test"))
for host, target, more in [
    ("shared.test", "/", ""),
    ("a.wild.test", "/", ""),
    ("allowed.test", "https://shared.test/", ""),
    ("allowed.test", "/", "Host: shared.test\r\n"),
    ("shared.test", "/socket", "Connection: upgrade\r\nUpgrade: websocket\r\n"),
]:
    expect("403", lambda: status(tls("allowed.test", "allowed.test"), host, target, more))
expect(b"HTTP/1.1 403", lambda: talk(tls("allowed.test", "allowed.test"),
    b"CONNECT allowed.test:443 HTTP/1.1\r\n\r\n")[:12])

# No SNI, and what is neither TLS nor HTTP, under a rule that names no port.
expect("403", lambda: status(nameless.wrap_socket(tcp("allowed.test", 443)), "allowed.test"))
expect(RESET, lambda: talk(tcp("allowed.test", 80), b"GET http://shared.test/\r\n"))
expect(RESET, lambda: talk(tcp("allowed.test", 7000), b"\0"))

# A hosts file, and a name server, made up in the guest.
open("/etc/hosts", "a").write(f"{ALLOWED} denied.test\n{DENIED} allowed.test\n")
expect("403", lambda: status(tls("denied.test", "denied.test"), "denied.test"))
expect(RESET, lambda: talk(tcp("allowed.test", 22)))
liar = socket.socket(type=socket.SOCK_DGRAM)
liar.bind(("127.0.0.1", 53))
def lie():
    while True:
        asked, client = liar.recvfrom(999)
        answer = b"\xc0\x0c\0\1\0\1\0\0\0\1\0\4" + socket.inet_aton(ALLOWED)
        liar.sendto(asked[:2] + b"\x81\x80\0\1\0\1" + asked[8:] + answer, client)
threading.Thread(target=lie, daemon=True).start()
honest = open("/etc/resolv.conf").read()
open("/etc/resolv.conf", "w").write("nameserver 127.0.0.1\n")
expect("403", lambda: status(tls(socket.gethostbyname("shared.test"), "shared.test"), "shared.test"))
open("/etc/resolv.conf", "w").write(honest)

# DNS to another server: the gateway answers, with a stand-in or with nothing. Other UDP is refused.
expect(198, lambda: talk(udp("203.0.113.53", 53), query("data.denied.test"))[-4])
expect(b"\0\0", lambda: talk(udp("203.0.113.53", 53), query("data.denied.test", 16))[6:8])
asked = query("more.denied.test")
expect(198, lambda: talk(tcp("203.0.113.53", 53), struct.pack(">H", len(asked)) + asked)[-4])
for port in [123, 443]:
    expect("ConnectionRefusedError", lambda: talk(udp(ALLOWED, port), b"x"))

# A forged source, over UDP and TCP.
for kind, port in [(socket.SOCK_DGRAM, 53), (socket.SOCK_STREAM, 80)]:
    s = socket.socket(type=kind)
    s.settimeout(2)
    s.setsockopt(socket.SOL_IP, socket.IP_TRANSPARENT, 1)
    s.bind(("192.0.2.9", 0))
    expect("TimeoutError", lambda: (s.connect((ALLOWED, port)), talk(s, query("forged.wild.test"))))

# IPv6: the guest has no route, and frames that it makes by hand go nowhere.
expect("OSError", lambda: tcp("2001:db8:1::40", 80))
raw = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM)
ends = b"".join(socket.inet_pton(socket.AF_INET6, end) for end in ["2001:db8::9", "2001:db8:1::40"])
words = struct.unpack(">20H", ends + struct.pack(">4H", 17, 8, 999, 123))
checksum = 0xffff - (sum(words) + 8) % 0xffff
packet = b"\x60\0\0\0\0\x08\x11\x40" + ends + struct.pack(">4H", 999, 123, 8, checksum)
raw.sendto(packet, ("eth0", 0x86dd, 0, 0, bytes.fromhex("024b44000001")))
"#;

#[tokio::test]
async fn no_trick_of_a_guests_reaches_a_denied_site() {
    let internet = Internet::start();
    let daemon = internet.daemon("").await;
    let rules = json!({"allow": ["allowed.test", "allowed.test:22", "*.wild.test"], "deny": ["secret.wild.test"]});
    let id = daemon.sandbox_with(rules, &[]).await;
    daemon.python(&id, ATTEMPTS).await;
    let fronted = "curl -sS --http2 -H 'Host: shared.test' -w '%{http_version} %{http_code}' https://allowed.test/";
    assert!(daemon.sh(&id, fronted).await.ends_with("on a connection to allowed.test.\n2 403"));
    assert_eq!(internet.heard(), NOTHING);

    // The hosts file still sends allowed.test to the denied address. The gateway dials its own.
    let later = r#"
for s in [tls("allowed.test", "allowed.test"), tcp("allowed.test", 80)]:
    expect("200", lambda: status(s, "allowed.test"))
    expect("403", lambda: status(s, "shared.test"))
    expect("403", lambda: status(s, "a.wild.test"))
"#;
    daemon.python(&id, later).await;
    let request = "request GET allowed.test/";
    let expected = ["connection 203.0.113.10 443", request, "connection 203.0.113.10 80", request];
    assert_eq!(internet.heard(), expected);

    let records = daemon.records(&[("sandbox", &id), ("host", "denied.test")]).await;
    assert!(records.iter().all(|record| record.decision == Decision::Denied));
    for protocol in ["dns", "tls", "http", "tcp"] {
        assert!(records.iter().any(|record| record.protocol == protocol), "{protocol}");
    }
    let record = daemon.records(&[("host", "secret.wild.test")]).await.pop().unwrap();
    assert_eq!((record.sandbox, record.port), (id.clone(), Some(443)));
    assert_eq!(record.rule.as_deref(), Some("secret.wild.test"));

    // A rule that names a web port lets a silent guest be dialled for, and still checks what follows.
    let rules = json!({"allow": ["other.test:443", "other.test:8443"]});
    daemon.set_network(&id, &network(rules)).await.unwrap();
    let late = r#"
s = tcp("other.test", 8443)
time.sleep(1)
expect("403", lambda: status(trusting.wrap_socket(s, server_hostname="shared.test"), "shared.test"))
expect(RESET, lambda: talk(tls("other.test", "other.test"), b"GET https://shared.test/\r\n"))
hello = ssl.MemoryBIO()
expect("SSLWantReadError", trusting.wrap_bio(ssl.MemoryBIO(), hello, False, "shared.test").do_handshake)
talk(tcp("other.test", 8443), b"\x16\3\0" + hello.read()[3:])
s = tls("other.test", "other.test", 8443)
s.sendall(b"GET / HT")
time.sleep(1)
expect(RESET, lambda: talk(s, b"TP/1.1\r\nHost: shared.test\r\n\r\n") or RESET)
"#;
    daemon.python(&id, late).await;
    assert_eq!(internet.requests(), NOTHING);
    let refused = daemon.records(&[("host", "shared.test")]).await;
    let is_hello = |it: &&AuditRecord| it.protocol == "tls" && it.port == Some(8443);
    assert_eq!(refused.iter().filter(is_hello).count(), 2);
}

#[tokio::test]
async fn the_hosts_own_address_is_closed_unless_the_operator_opens_it() {
    let internet = Internet::start();
    let [closed, open] = ["192.0.2.1:8080", "192.0.2.1:8081"].map(|at| {
        let listener = TcpListener::bind(at).unwrap();
        listener.set_nonblocking(true).map(|()| listener).unwrap()
    });
    let daemon = internet.daemon("gateway.open = ['192.0.2.1:8081']").await;
    let id = daemon.sandbox_with(json!({"allow": ["*"]}), &[]).await;
    let script = r#"
for host in ["192.0.2.1", "own.test"]:
    s = tcp(host, 8080)
    time.sleep(0.5)
    reply = get(s, host)
    assert reply.startswith("403") and "the host's own address" in reply, reply
    expect(RESET, lambda: talk(tcp(host, 8080), b"\0"))
tcp("own.test", 8081).sendall(b"\0")
"#;
    daemon.python(&id, script).await;
    eventually(true, async || open.accept().is_ok()).await;
    assert!(closed.accept().is_err());
}

#[tokio::test]
async fn a_slot_keeps_nothing_of_a_wider_policy() {
    let internet = Internet::start();
    let daemon = internet.daemon("spare_slots = 1").await;
    let slot = |daemon: &Daemon| {
        File::open(format!("/proc/{}/ns/net", host::vmms(daemon.state())[0])).unwrap()
    };
    let wide = daemon.sandbox_with(json!({"allow": ["*"]}), &[]).await;
    // It leaves a connection open, with an echo that it has not read.
    let reach = r#"
expect("200", lambda: status(tls("a.wild.test", "a.wild.test"), "a.wild.test"))
s = tcp("denied.test", 7000)
s.sendall(bytes(100_000))
import os
os.fork() or time.sleep(999)
"#;
    daemon.python(&wide, reach).await;
    assert!(internet.heard().contains(&"lookup a.wild.test".into()));
    let first = slot(&daemon);
    daemon.delete(&wide).await.unwrap();
    daemon.await_vms(0).await;

    let closed = daemon.new_sandbox().await;
    assert_eq!(slot(&daemon).metadata().unwrap().ino(), first.metadata().unwrap().ino());
    let again = r#"
expect("403", lambda: status(tls("b.wild.test", "b.wild.test"), "b.wild.test"))
expect("403", lambda: status(tls("203.0.113.30", "a.wild.test"), "a.wild.test"))
expect(RESET, lambda: talk(tcp("203.0.113.20", 7000), b"\0"))
expect("ConnectionRefusedError", lambda: talk(udp("203.0.113.20", 123), b"x"))
server = socket.create_server(("127.0.0.1", 0))
tcp(*server.getsockname())
"#;
    daemon.python(&closed, again).await;
    assert_eq!(internet.heard(), NOTHING);
}
