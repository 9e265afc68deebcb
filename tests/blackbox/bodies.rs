//! Clients that stall in the middle of large bodies.

use futures_util::future::join_all;
use kindling_client::model::CreateSandbox;
use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::harness::{BARE, Daemon, assert_refused, eventually, host};

const CLIENTS: usize = 1500;
const BODY_BYTES: usize = 1_000_000;

#[tokio::test]
async fn all_buffered_bodies_share_one_bound() {
    let mut files = getrlimit(Resource::Nofile);
    files.current = files.maximum;
    setrlimit(Resource::Nofile, files).unwrap();
    let daemon = Daemon::start(BARE).await;
    let (address, before) = (daemon.url().replace("http://", ""), host::resident_mib(daemon.pid()));
    let head = format!(
        "POST /v1/sandboxes HTTP/1.1\r\nhost: a\r\nauthorization: Bearer {}\r\ncontent-length: {BODY_BYTES}\r\n\r\n",
        daemon.key()
    );
    let request = head + &" ".repeat(BODY_BYTES - 1);
    let stall = async |_| {
        let mut stream = TcpStream::connect(&address).await.unwrap();
        // The daemon may close the connection of a body that it refuses.
        let _ = stream.write_all(request.as_bytes()).await;
        stream
    };
    let mut streams = join_all((0..CLIENTS).map(stall)).await;

    // Small requests are served meanwhile.
    let typo = CreateSandbox { template: Some("typo".into()), ..Default::default() };
    assert_refused(daemon.create(&typo).await, 404, "typo");
    let peak =
        host::status(daemon.pid(), "VmHWM").trim_end_matches(" kB").parse::<u64>().unwrap() >> 10;
    // A tenant's share of the budget is 64 MiB, and each connection has buffers of its own.
    assert!(peak - before < 64 + CLIENTS as u64 / 5, "it grew by {} MiB", peak - before);
    let mut reply = [0; 12];
    streams[CLIENTS - 1].read_exact(&mut reply).await.unwrap();
    assert_eq!(&reply, b"HTTP/1.1 503");

    drop(streams);
    let metadata = Some([("a".into(), "b".repeat(BODY_BYTES / 2))].into());
    let large = CreateSandbox { metadata, ..typo };
    let is_read = |error: kindling_client::Error| error.to_string().contains("typo");
    eventually(true, async || daemon.create(&large).await.is_err_and(is_read)).await;
    eventually(true, async || host::resident_mib(daemon.pid()) < before + 32).await;
}
