//! Servers in a sandbox: by path, by preview, in a browser, and through a forwarded port.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use kindling_client::model::{CreatePreview, RunCommand};
use rustix::process::{Pid, Signal, kill_process_group};
use tungstenite::client::IntoClientRequest;

use super::read_until;
use crate::harness::program::{Running, printed};
use crate::harness::{BARE, Daemon, assert_refused, eventually, host, is_in_the_rig};

/// It is bound to the guest's localhost: on port 8000 for IPv4, and on 8006 for IPv6.
const SERVER: &str = r#"
import base64, hashlib, socket, threading
from http.server import *
PAGE = b"""<script>const socket = new WebSocket(`ws://${location.host}/socket`);
socket.onopen = () => socket.send(location.search + document.cookie + "hi");
socket.onmessage = message => fetch("/heard/" + message.data)</script>"""
class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    def log_message(self, *_): print(self.requestline, flush=True)
    def do_GET(self):
        if self.path == "/socket":
            key = self.headers["sec-websocket-key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
            self.head(101, upgrade="websocket", connection="upgrade",
                sec_websocket_accept=base64.b64encode(hashlib.sha1(key.encode()).digest()).decode())
            length, mask = self.rfile.read(2)[1] & 127, self.rfile.read(4)
            text = bytes(byte ^ mask[at % 4] for at, byte in enumerate(self.rfile.read(length)))
            return self.wfile.write(bytes([0x81, length]) + text)
        sent = len(self.rfile.read(int(self.headers["content-length"] or 0)))
        body = PAGE if self.path == "/" else f"{self.requestline} {sent}\n{self.headers}".encode()
        extra = {"set_cookie": "own=1; Domain=localhost; HttpOnly", "location": self.headers["to"] or "/"}
        self.head(200, content_length=len(body), content_type="text/html", **extra)
        self.wfile.write(body)
    do_PATCH = do_GET
    def head(self, status, **headers):
        self.send_response(status)
        for name, value in headers.items(): self.send_header(name.replace("_", "-"), value)
        self.end_headers()
class Six(ThreadingHTTPServer): address_family = socket.AF_INET6
for server in [ThreadingHTTPServer(("127.0.0.1", 8000), Handler), Six(("::1", 8006), Handler)]:
    threading.Thread(target=server.serve_forever).start()
print("ready", flush=True)
"#;

async fn serve(daemon: &Daemon) -> (String, kindling_client::Events) {
    let id = daemon.new_sandbox().await;
    let mut log = daemon.stream(&id, &RunCommand::argv(["python3", "-c", SERVER])).await.unwrap();
    read_until(&mut log, "ready").await;
    (id, log)
}

/// The reply's head and body.
fn curl(arguments: &[&str]) -> String {
    printed(Command::new("curl").args(["-sSi", "--noproxy", "*"]).args(arguments)).to_lowercase()
}

/// The echo of a message, or the status of a refusal.
fn echo(daemon: &Daemon, url: &str, headers: &[(&'static str, &str)]) -> String {
    let mut request = url.replace("http:", "ws:").into_client_request().unwrap();
    for (name, value) in headers {
        request.headers_mut().insert(*name, value.parse().unwrap());
    }
    match tungstenite::client(request, TcpStream::connect(&daemon.url()[7..]).unwrap()) {
        Ok((mut socket, _)) => {
            socket.send("hello".into()).and_then(|()| socket.read()).unwrap().to_string()
        }
        Err(tungstenite::HandshakeError::Failure(tungstenite::Error::Http(reply))) => {
            reply.status().as_str().into()
        }
        Err(error) => panic!("{error}"),
    }
}

#[tokio::test]
async fn a_program_reaches_a_port_and_its_key_does_not() {
    let daemon = Daemon::start(BARE).await;
    let (id, _log) = serve(&daemon).await;
    let (base, key) = (format!("/v1/sandboxes/{id}/ports"), daemon.key());
    for port in [8000, 8006] {
        let (path, headers) =
            (format!("{base}/{port}/a%2Fb?c=d"), [("x-api-key", &*key), ("to", "/next")]);
        let reply = daemon.send("PATCH", &path, &headers, vec![0; 2_000_000]).await.unwrap();
        assert_eq!(
            (reply.header("content-security-policy"), reply.header("set-cookie")),
            (Some("sandbox"), None)
        );
        assert_eq!(reply.header("location").unwrap(), format!("{base}/{port}/next"));
        let seen = String::from_utf8(reply.bytes().await.unwrap()).unwrap();
        assert!(
            seen.starts_with("PATCH /a%2Fb?c=d HTTP/1.1 2000000\n") && !seen.contains(&key),
            "{seen}"
        );
    }
    let away = daemon
        .send("GET", &format!("{base}/8000"), &[("to", "http://example.com/")], "")
        .await
        .unwrap();
    assert_eq!((away.status, away.header("location")), (200, None));
    let closed = daemon.send("GET", &format!("{base}/9/"), &[], "").await.unwrap();
    assert_refused(closed.success().await, 502, "port 9 is not open");
    let url = format!("{}{base}/8000/socket", daemon.url());
    assert_eq!(echo(&daemon, &url, &[("authorization", &format!("Bearer {key}"))]), "hello");
    assert_eq!(echo(&daemon, &url, &[]), "401");

    let mut forward = Running(
        daemon.kindling(&["forward", &id, "0:8000"]).stdout(Stdio::piped()).spawn().unwrap(),
    );
    let line = BufReader::new(forward.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let (mut local, mut reply) =
        (TcpStream::connect(line.split(' ').next().unwrap()).unwrap(), String::new());
    local.write_all(b"GET /raw HTTP/1.1\r\n\r\n").unwrap();
    local.shutdown(Shutdown::Write).unwrap();
    local.read_to_string(&mut reply).unwrap();
    assert!(reply.contains("\r\n\r\nGET /raw HTTP/1.1 0\n"), "{reply}");
    eventually("0".into(), async || daemon.sh(&id, "pgrep -cf ^kindling-tool || true").await).await;
}

#[tokio::test]
async fn a_preview_opens_one_port_until_it_expires() {
    let daemon = Daemon::start(BARE).await;
    let (id, _log) = serve(&daemon).await;
    let link = printed(&mut daemon.kindling(&["preview", &id, "8000"]));
    let (origin, token) = link.split_once("/?").unwrap();
    assert!(origin.starts_with(&format!("http://8000-{id}.localhost:")));
    let first = curl(&["-H", "Accept: text/html", &link]);
    assert!(
        first.contains(" 303 ")
            && first.contains(&format!("location: {origin}/\r"))
            && first.contains("httponly"),
        "{first}"
    );
    let (cookies, bearer) =
        (format!("a=b; {token}"), format!("Authorization: Bearer {}", daemon.key()));
    // The API is not on this origin, even for its key.
    let seen = curl(&["-b", &cookies, "-H", &bearer, &format!("{origin}/v1/status")]);
    assert!(
        seen.contains("get /v1/status http/1.1")
            && seen.contains("\ncookie: a=b")
            && seen.contains("own=1; httponly"),
        "{seen}"
    );
    assert!(!seen.contains("kindling_preview") && !seen.contains(&daemon.key()), "{seen}");

    let socket = format!("{origin}/socket");
    assert_eq!(echo(&daemon, &format!("{socket}?{token}"), &[]), "hello");
    assert_eq!(echo(&daemon, &socket, &[("cookie", token), ("origin", origin)]), "hello");
    assert_eq!(echo(&daemon, &socket, &[]), "401");
    assert_eq!(
        echo(
            &daemon,
            &socket,
            &[("cookie", token), ("origin", &origin.replace("//8000", "//8006"))]
        ),
        "401"
    );
    let other = daemon.new_sandbox().await;
    for wrong in [
        link.replace("//8000", "//8006"),
        link.replace(&id, &other),
        link.replace("preview=1", "preview=2"),
    ] {
        assert!(curl(&[&wrong]).contains(" 401 "), "{wrong}");
    }
    let brief =
        daemon.preview(&id, &CreatePreview { port: 8000, ttl_s: Some(1) }).await.unwrap().url;
    eventually(true, async || curl(&[&brief]).contains("wrong or expired")).await;

    // The server says nothing on this WebSocket, so only the expiry can end it.
    let request = CreatePreview { port: 8000, ttl_s: Some(10) };
    let brief = daemon.preview(&id, &request).await.unwrap().url.replace("/?", "/socket?");
    let stream = TcpStream::connect(&daemon.url()[7..]).unwrap();
    stream.set_read_timeout(Some(crate::harness::DEADLINE)).unwrap();
    let (mut socket, _) = tungstenite::client(brief.replace("http:", "ws:"), stream).unwrap();
    assert!(matches!(socket.read(), Err(tungstenite::Error::Protocol(_))));
}

#[tokio::test]
async fn a_browser_opens_a_preview_and_its_websocket() {
    if is_in_the_rig("it has no browser") {
        return;
    }
    let daemon = Daemon::start(BARE).await;
    let (id, mut log) = serve(&daemon).await;
    let link = daemon.preview(&id, &CreatePreview { port: 8000, ttl_s: None }).await.unwrap().url;
    let (mut chromium, profile) = (Command::new("chromium"), tempfile::tempdir().unwrap());
    chromium.args(
        "--headless --no-sandbox --disable-gpu --disable-quic --no-first-run --no-proxy-server"
            .split(' '),
    );
    chromium.args("--disable-background-networking --disable-component-update --disable-sync --remote-debugging-port=0".split(' '));
    chromium.arg(format!("--user-data-dir={}", profile.path().display())).arg(link);
    let chromium = Running(
        chromium.process_group(0).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap(),
    );
    // The page adds what it can see of the token, which is nothing.
    read_until(&mut log, "GET /heard/hi HTTP").await;
    kill_process_group(Pid::from_child(&chromium.0), Signal::KILL).unwrap();
    assert!(host::ends_within(chromium.0.id(), crate::harness::DEADLINE));
}
