//! Pulls from a registry that limits, fails, forgets its tokens and cuts connections.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::json;

use super::images::{Image, OCI, SURVEY, digest, layers};
use crate::harness::{BARE, Daemon};

/// What the registry does to one request that it would otherwise answer.
#[derive(Clone, Copy)]
enum Fault {
    None,
    Status(&'static str),
    /// Sends half of what is asked for, and then closes the connection.
    Cut,
    ExpireToken,
    WrongBytes,
}

/// Serves one image, under any name.
struct FlakyRegistry {
    address: String,
    /// Each request with a valid token: its path, and its range if it has one.
    requests: Arc<Mutex<Vec<String>>>,
}

impl FlakyRegistry {
    fn start(image: Image, faults: &'static [Fault]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let this =
            Self { address: listener.local_addr().unwrap().to_string(), requests: Arc::default() };
        let (address, requests) = (this.address.clone(), this.requests.clone());
        std::thread::spawn(move || {
            let (mut faults, mut token) = (faults.iter(), 1);
            for mut stream in listener.incoming().flatten() {
                // Anything else is the client's try at TLS.
                let mut reader = BufReader::new(stream.try_clone().unwrap());
                if !reader.fill_buf().is_ok_and(|bytes| bytes.starts_with(b"GET")) {
                    continue;
                }
                let head: Vec<_> =
                    reader.lines().map_while(Result::ok).take_while(|it| !it.is_empty()).collect();
                let path = head[0].split(' ').nth(1).unwrap();
                let header = |name| head.iter().find_map(|line| line.strip_prefix(name));
                let mut reply = |status: &str, body: &[u8], sent: usize| {
                    let head = format!(
                        "HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n",
                        body.len()
                    );
                    let _ = stream.write_all(&[head.as_bytes(), &body[..sent]].concat());
                };
                let challenge = format!(
                    "401 Unauthorized\r\nwww-authenticate: Bearer realm=\"http://{address}/token\""
                );
                if path.starts_with("/token") {
                    let body = json!({"token": token.to_string()}).to_string();
                    reply("200 OK", body.as_bytes(), body.len());
                    continue;
                }
                if header("authorization: Bearer ") != Some(&token.to_string()) {
                    reply(&challenge, b"", 0);
                    continue;
                }
                let range = header("range: bytes=").unwrap_or_default();
                requests.lock().push(format!("{path} {range}").trim().into());
                let whole = image.blobs.iter().find(|blob| path.ends_with(&digest(blob)));
                let whole = whole.unwrap_or(&image.manifest);
                let (start, len) = (range.trim_end_matches('-').parse().unwrap_or(0), whole.len());
                let status = match start {
                    0 => format!("200 OK\r\ncontent-type: {OCI}.manifest.v1+json"),
                    _ => format!("206 Partial\r\ncontent-range: bytes {start}-{}/{len}", len - 1),
                };
                match faults.next().unwrap_or(&Fault::None) {
                    Fault::None => reply(&status, &whole[start..], len - start),
                    Fault::Cut => reply(&status, &whole[start..], (len - start) / 2),
                    Fault::WrongBytes => reply(&status, &vec![0; len - start], len - start),
                    Fault::Status(status) => reply(status, b"", 0),
                    Fault::ExpireToken => {
                        token += 1;
                        reply(&challenge, b"", 0);
                    }
                }
            }
        });
        this
    }
}

#[tokio::test]
async fn a_pull_waits_retries_logs_in_again_and_resumes() {
    const FAULTS: [Fault; 8] = [
        Fault::Status("429 Too Many Requests\r\nretry-after: 3"),
        Fault::None,
        Fault::Status("503 Service Unavailable"),
        Fault::None,
        Fault::Cut,
        Fault::ExpireToken,
        Fault::Cut,
        Fault::Status("502 Bad Gateway"),
    ];
    let image = Image::new("amd64", &layers());
    let (layer, len) = (digest(&image.blobs[0]), image.blobs[0].len());
    let (registry, daemon) = (FlakyRegistry::start(image, &FAULTS), Daemon::start(BARE).await);
    let log =
        daemon.built(json!({"name": "app", "image": format!("{}/app", registry.address)})).await;
    assert!(log.contains("asks for a wait of 3 s; trying again in 3 s"), "{log}");
    assert_eq!(daemon.sh(&daemon.sandbox_of("app").await, SURVEY[0]).await, SURVEY[1]);

    let requests = registry.requests.lock().clone();
    let ranges = requests.iter().filter_map(|it| Some(it.split_once(&layer)?.1.trim().to_owned()));
    let [half, most] = [len / 2, len / 2 + (len - len / 2) / 2].map(|at| format!("{at}-"));
    assert_eq!(ranges.collect::<Vec<_>>(), ["", &half, &half, &most, &most]);
}

#[tokio::test]
async fn mirrors_are_tried_in_order_before_their_registry() {
    let start = |faults| FlakyRegistry::start(Image::new("amd64", &layers()), faults);
    let empty = start(&[Fault::Status("404 Not Found")]);
    let damaged = start(&[Fault::None, Fault::None, Fault::WrongBytes]);
    let (stocked, origin) = (start(&[]), start(&[]));
    let settings = format!(
        "{BARE}mirrors.'{}' = ['http://{}', 'http://{}', 'http://{}/cache']",
        origin.address, empty.address, damaged.address, stocked.address
    );
    let daemon = Daemon::start(&settings).await;
    let log =
        daemon.built(json!({"name": "app", "image": format!("{}/app:1", origin.address)})).await;
    assert_eq!(log.matches("Leaving the mirror").count(), 2, "{log}");
    assert_eq!(*empty.requests.lock(), ["/v2/app/manifests/1"]);
    let served = stocked.requests.lock().clone();
    assert!(served.len() == 3 && served[0].starts_with("/v2/cache/app/blobs/"), "{served:?}");
    assert_eq!(*origin.requests.lock(), [""; 0]);
}
