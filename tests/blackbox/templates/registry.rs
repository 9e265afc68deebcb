//! Debian's registry on loopback: one that asks for a password, and one that asks for a token
//! and sends pulls of blobs on to another server, as public registries do.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::images::{Image, digest};
use crate::harness::program::{Running, printed};
use crate::harness::{eventually, setting};

pub const BY_PASSWORD: &str = "127.0.0.1:5001";
pub const BY_TOKEN: &str = "127.0.0.1:5002";
pub const LOGIN: &str = "tester:hunter2";

/// That password, in bcrypt.
const HTPASSWD: &str = "tester:$2b$04$kindlingkindlingkindlehuVOUbgY.Y1S8gWTOFEK7Nw08lI8F/C";

pub struct Registry {
    _servers: [Running; 2],
    pub folder: TempDir,
}

impl Registry {
    pub async fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let htpasswd = folder.path().join("htpasswd");
        fs::write(&htpasswd, HTPASSWD).unwrap();
        let start = |address: &str, auth: Value, middleware: Value| {
            let storage = json!({"filesystem": {"rootdirectory": folder.path()}});
            let settings = json!({"version": "0.1", "storage": storage, "http": {"addr": address}, "auth": auth, "middleware": middleware});
            let (path, log) =
                (folder.path().join("config"), File::create(folder.path().join(address)).unwrap());
            let path = path.with_extension(&address[10..]);
            fs::write(&path, settings.to_string()).unwrap();
            let mut serve =
                Command::new(format!("{}/docker-registry", setting("KINDLING_TEST_TOOLS")));
            Running(
                serve
                    .arg("serve")
                    .arg(path)
                    .stdout(log.try_clone().unwrap())
                    .stderr(log)
                    .spawn()
                    .unwrap(),
            )
        };
        let helper = serve_tokens_and_blobs(folder.path().into());
        let redirect = json!({"storage": [{"name": "redirect", "options": {"baseurl": helper}}]});
        let _servers = [
            start(BY_PASSWORD, json!({"htpasswd": {"realm": "test", "path": htpasswd}}), json!({})),
            start(
                BY_TOKEN,
                json!({"silly": {"realm": format!("{helper}/token"), "service": "test"}}),
                redirect,
            ),
        ];
        eventually(true, async || {
            [BY_PASSWORD, BY_TOKEN].iter().all(|at| TcpStream::connect(at).is_ok())
        })
        .await;
        Self { _servers, folder }
    }

    pub fn push(&self, image: &Image, tag: &str) {
        for blob in &image.blobs {
            let place = self.send(
                "POST",
                &format!("http://{BY_PASSWORD}/v2/team/app/blobs/uploads/"),
                "",
                b"",
            );
            self.send(
                "PUT",
                &format!("{place}&digest={}", digest(blob)),
                "application/octet-stream",
                blob,
            );
        }
        self.push_manifest(&image.manifest, tag);
    }

    pub fn push_manifest(&self, manifest: &[u8], tag: &str) {
        let kind = serde_json::from_slice::<Value>(manifest).unwrap()["mediaType"].take();
        self.send(
            "PUT",
            &format!("http://{BY_PASSWORD}/v2/team/app/manifests/{tag}"),
            kind.as_str().unwrap(),
            manifest,
        );
    }

    /// Where the registry keeps a blob.
    pub fn path_of(&self, blob: &[u8]) -> PathBuf {
        let hex = &digest(blob)[7..];
        self.folder.path().join(format!("docker/registry/v2/blobs/sha256/{}/{hex}/data", &hex[..2]))
    }

    /// Returns the reply's `Location`.
    fn send(&self, method: &str, url: &str, kind: &str, body: &[u8]) -> String {
        let path = self.folder.path().join("body");
        fs::write(&path, body).unwrap();
        let mut curl = Command::new("curl");
        curl.args([
            "-sS",
            "--noproxy",
            "*",
            "--fail-with-body",
            "-u",
            LOGIN,
            "-w",
            "%header{location}",
            "-X",
            method,
            url,
        ]);
        printed(curl.args([
            "-H",
            &format!("Content-Type: {kind}"),
            "--data-binary",
            &format!("@{}", path.display()),
        ]))
    }
}

/// Gives a token to whoever sends the password and asks for the right scope, and a blob to
/// whoever sends no credentials at all. Returns its URL.
fn serve_tokens_and_blobs(folder: PathBuf) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let head: String = lines.take_while(|line| !line.is_empty()).collect();
            if let Some(path) =
                head.strip_prefix("GET /docker/").filter(|_| !head.contains("uthorization"))
            {
                let blob =
                    fs::read(folder.join("docker").join(path.split(' ').next().unwrap())).unwrap();
                let _ = stream.write_all(
                    &[b"HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n", &blob[..]].concat(),
                );
                continue;
            }
            let is_good = head.contains(&BASE64_STANDARD.encode(LOGIN))
                && head.contains("?service=test&scope=repository%3Ateam%2Fapp%3Apull ");
            let status = if is_good { "200 OK" } else { "401 Unauthorized" };
            let _ = write!(
                stream,
                "HTTP/1.1 {status}\r\nconnection: close\r\n\r\n{{\"token\": \"t\"}}"
            );
        }
    });
    url
}
