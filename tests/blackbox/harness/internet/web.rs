//! The mock web site: an echo, files, a package index, a registry, a git server and a WebSocket.

use std::convert::Infallible;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::http::request::Parts;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto::Builder;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};

use super::{Log, shell};

type Reply = Response<UnsyncBoxBody<Bytes, Infallible>>;

/// A wheel is a zip archive, which git can write.
const FURNISH: &str = r#"export GIT_CONFIG_GLOBAL=/dev/null
mkdir -p files/simple/demo work/demo-1.0.dist-info
cd work
echo 'ANSWER = 42' > demo.py
printf 'Metadata-Version: 2.1\nName: demo\nVersion: 1.0\n' > demo-1.0.dist-info/METADATA
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' > demo-1.0.dist-info/WHEEL
touch demo-1.0.dist-info/RECORD
git init -q -b main && git add . && git -c user.name=test -c user.email=test@test commit -qm first
git archive -o ../files/demo-1.0-py3-none-any.whl --format zip main
echo '<a href="/files/demo-1.0-py3-none-any.whl">demo</a>' > ../files/simple/demo/index.html
git clone -q --bare . ../repo.git"#;

pub fn furnish(folder: &Path) {
    shell(FURNISH, folder);
}

pub async fn serve(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    log: Log,
    folder: PathBuf,
) -> io::Result<()> {
    let service = service_fn(|request| answer(request, log.clone(), folder.clone()));
    let builder = Builder::new(TokioExecutor::new());
    builder
        .serve_connection_with_upgrades(TokioIo::new(stream), service)
        .await
        .map_err(io::Error::other)
}

async fn answer(mut request: Request<Incoming>, log: Log, folder: PathBuf) -> hyper::Result<Reply> {
    let upgrade = hyper::upgrade::on(&mut request);
    let (head, body) = request.into_parts();
    let (path, credentials) = (head.uri.path(), header(&head, "authorization").to_owned());
    let host = head.uri.authority().map_or(header(&head, "host"), |host| host.as_str());
    log.add(format!("request {} {host}{path} {credentials}", head.method).trim_end().into());
    let body = body.collect().await?.to_bytes();
    let reply = Response::builder();
    let reply = match path.split('/').nth(1).unwrap_or_default() {
        "repo.git" => return Ok(git(&head, &body, &folder)),
        "files" => match File::open(folder.join(path[1..].replace("demo/", "demo/index.html"))) {
            Ok(file) => reply.header("content-type", "text/html").body(stream_file(file)),
            Err(_) => reply.status(404).body(whole("")),
        },
        // A registry's manifests and blobs, with no login.
        "v2" if path == "/v2/" => reply.body(whole("{}")),
        "v2" => match std::fs::read(folder.join(&path[1..])) {
            Ok(bytes) => reply
                .header("content-type", "application/vnd.oci.image.manifest.v1+json")
                .header("content-length", bytes.len())
                .body(whole(bytes)),
            Err(_) => reply.status(404).body(whole("")),
        },
        // Echoes the credentials in a header, and in a body whose chunks split them in the middle.
        "echo" => {
            let text = Bytes::from(format!("you sent {credentials}."));
            let pieces = stream::unfold(text, async |mut rest| {
                tokio::time::sleep(Duration::from_millis(2)).await;
                let piece = rest.split_to(rest.len().min(20));
                (!piece.is_empty()).then(|| (Ok(Frame::data(piece)), rest))
            });
            reply.header("x-echo", &credentials).body(StreamBody::new(pieces).boxed_unsync())
        }
        "socket" => {
            let key = tungstenite::handshake::derive_accept_key(
                header(&head, "sec-websocket-key").as_bytes(),
            );
            tokio::spawn(async move {
                let (mut socket, text) =
                    (TokioIo::new(upgrade.await.ok()?), format!("hi {credentials}\n"));
                socket
                    .write_all(&[&[0x81, text.len() as u8], text.as_bytes()].concat())
                    .await
                    .ok()?;
                socket.flush().await.ok()?;
                tokio::io::copy(&mut socket, &mut tokio::io::sink()).await.ok()
            });
            let reply =
                reply.status(101).header("connection", "upgrade").header("upgrade", "websocket");
            reply.header("sec-websocket-accept", key).body(whole(""))
        }
        _ => reply.body(whole(format!("{host} got {} bytes by {:?}\n", body.len(), head.version))),
    };
    Ok(reply.unwrap())
}

fn header<'a>(head: &'a Parts, name: &str) -> &'a str {
    head.headers.get(name).map_or("", |value| value.to_str().unwrap())
}

fn whole(bytes: impl Into<Bytes>) -> UnsyncBoxBody<Bytes, Infallible> {
    Full::new(bytes.into()).boxed_unsync()
}

fn stream_file(file: File) -> UnsyncBoxBody<Bytes, Infallible> {
    let pieces = std::iter::from_fn(move || {
        let mut piece = Vec::new();
        let len = (&file).take(1 << 16).read_to_end(&mut piece).unwrap();
        (len > 0).then(|| Ok(Frame::data(piece.into())))
    });
    StreamBody::new(stream::iter(pieces)).boxed_unsync()
}

/// Git's own HTTP server, for clients that send the credentials in the file `git-credentials`.
fn git(head: &Parts, body: &[u8], folder: &Path) -> Reply {
    let expected = std::fs::read_to_string(folder.join("git-credentials")).unwrap();
    if header(head, "authorization") != expected {
        let reply =
            Response::builder().status(401).header("www-authenticate", "Basic realm=\"git\"");
        return reply.body(whole("")).unwrap();
    }
    let mut git = Command::new("git");
    git.arg("http-backend").env("GIT_PROJECT_ROOT", folder).envs([
        ("GIT_HTTP_EXPORT_ALL", "1"),
        ("REMOTE_USER", "git"),
        ("REQUEST_METHOD", head.method.as_str()),
        ("PATH_INFO", head.uri.path()),
        ("QUERY_STRING", head.uri.query().unwrap_or_default()),
        ("CONTENT_TYPE", header(head, "content-type")),
        ("HTTP_CONTENT_ENCODING", header(head, "content-encoding")),
        ("HTTP_GIT_PROTOCOL", header(head, "git-protocol")),
    ]);
    let mut git = git.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    git.stdin.take().unwrap().write_all(body).unwrap();
    let output = git.wait_with_output().unwrap().stdout;
    let (head, body) = output.split_at(memchr::memmem::find(&output, b"\r\n\r\n").unwrap());
    let headers = str::from_utf8(head).unwrap().lines().filter_map(|line| line.split_once(": "));
    let reply = headers.fold(Response::builder(), |reply, (name, value)| reply.header(name, value));
    reply.body(whole(body[4..].to_vec())).unwrap()
}
