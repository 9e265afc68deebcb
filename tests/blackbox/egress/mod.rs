//! The gateway, with real clients in real guests, against the mock sites of `harness/internet`.

mod bypasses;
mod ceilings;
mod clients;
mod lifecycle;
mod limits;
mod protocols;
mod secrets;
mod upstream_proxy;

use kindling_client::model::{AuditRecord, Network};
use serde_json::{Value, json};

use crate::harness::Daemon;

/// What the guests' Python scripts begin with.
const PRELUDE: &str = r#"
import socket, ssl, struct, sys, threading, time
socket.setdefaulttimeout(120)
trusting = ssl.create_default_context()
def tcp(host, port):
    return socket.create_connection((host, port))
def tls(host, name, port=443):
    return trusting.wrap_socket(tcp(host, port), server_hostname=name)
def get(s, host, target="/", more=""):
    s.sendall(f"GET {target} HTTP/1.1\r\nHost: {host}\r\n{more}\r\n".encode())
    reply = s.makefile("rb")
    status, length = reply.readline().split()[1].decode(), 0
    while (line := reply.readline().lower()) != b"\r\n":
        length = int(line[15:]) if line.startswith(b"content-length:") else length
    return status + " " + reply.read(length).decode().strip()
def status(*request):
    return get(*request)[:3]
def talk(s, words=b""):
    s.sendall(words)
    return s.recv(999)
def query(name, kind=1):
    labels = b"".join(bytes([len(label)]) + label.encode() for label in name.split("."))
    return b"\0\7\1\0\0\1\0\0\0\0\0\0" + labels + b"\0\0" + bytes([kind]) + b"\0\1"
def udp(host, port):
    s = socket.socket(type=socket.SOCK_DGRAM)
    s.connect((host, port))
    return s
def expect(outcome, attempt):
    try:
        found = attempt()
    except OSError as error:
        found = type(error).__name__
    assert found == outcome, found
RESET = "ConnectionResetError"
"#;

fn network(rules: Value) -> Network {
    serde_json::from_value(rules).unwrap()
}

fn python_script(script: &str) -> String {
    format!("cat > /tmp/script.py <<'END'\n{PRELUDE}{script}\nEND\npython3 -u /tmp/script.py")
}

impl Daemon {
    async fn sandbox_with(&self, rules: Value, secrets: &[&str]) -> String {
        let request = serde_json::from_value(json!({"network": rules, "secrets": secrets}));
        self.create(&request.unwrap()).await.unwrap().id
    }

    async fn python(&self, id: &str, script: &str) -> String {
        self.sh(id, &python_script(script)).await
    }

    pub async fn store_secret(&self, name: &str, fields: Value) {
        self.put_secret(name, &serde_json::from_value(fields).unwrap()).await.unwrap();
    }

    /// Oldest first.
    async fn records(&self, filters: &[(&str, &str)]) -> Vec<AuditRecord> {
        let filters: Vec<_> =
            filters.iter().map(|&(name, text)| (name.into(), text.into())).collect();
        self.audit(&filters, usize::MAX).await.unwrap().into_iter().rev().collect()
    }
}
