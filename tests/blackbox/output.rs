//! Output arrives byte for byte, whatever the bytes, the reader or the channel do.

use std::time::Duration;

use kindling_client::model::{Chunk, Event, RunCommand};

use crate::harness::{BARE, Daemon, drain, host};

fn numbers(last: u32) -> Vec<u8> {
    (1..=last).flat_map(|n| format!("{n}\n").into_bytes()).collect()
}

#[tokio::test]
async fn text_and_binary_arrive_exactly() {
    let daemon = Daemon::start(&format!("{BARE}limits.output_bytes = 100000")).await;
    let id = daemon.new_sandbox().await;
    let python = |script| RunCommand::argv(["python3", "-c", script]);
    let text = "import sys, time\n\
        out = sys.stdout.buffer\n\
        for byte in '🔥'.encode(): out.write(bytes([byte])); out.flush(); time.sleep(0.2)\n\
        out.write('漢字か'.encode() * 120_000)";
    let expected = format!("🔥{}", "漢字か".repeat(120_000));
    let binary =
        format!("{text}\nout.write(bytes(range(256))); sys.stderr.buffer.write(b'\\xf0\\x9f')");
    let (stdout, stderr, _) =
        drain(&mut daemon.stream(&id, &python(&binary)).await.unwrap()).await.unwrap();
    assert!(stdout == expected.bytes().chain(0..=255).collect::<Vec<_>>());
    assert_eq!(stderr, b"\xf0\x9f");

    let (path, body) = (format!("/v1/sandboxes/{id}/commands"), serde_json::to_vec(&python(text)));
    let reply = daemon.send("POST", &path, &[("accept", "text/event-stream")], body.unwrap()).await;
    let raw = String::from_utf8(reply.unwrap().bytes().await.unwrap()).unwrap();
    assert!(raw.starts_with("id: 1\nevent: start\n") && raw.contains("{\"text\":\"🔥"));
    assert!(!raw.contains("base64"), "a character was cut");

    let result = daemon.exec(&id, &python("print('漢' * 50_000)")).await.unwrap();
    assert!(result.truncated && result.stdout == "漢".repeat(33_333));
    let result = daemon.exec(&id, &RunCommand::shell(r"printf 'a\xff\0'")).await.unwrap();
    assert_eq!((&*result.stdout, result.truncated), ("a\u{fffd}\0", false));
    assert_eq!(Chunk::Base64(result.stdout_base64.unwrap()).into_bytes().unwrap(), b"a\xff\0");
}

#[tokio::test]
async fn a_stalled_reader_holds_up_only_its_own_command() {
    let daemon = Daemon::start(BARE).await;
    let id = daemon.new_sandbox().await;
    let before = host::resident_mib(daemon.pid());
    let mut stalled = daemon.stream(&id, &RunCommand::argv(["cat", "/dev/zero"])).await.unwrap();
    let Some(Event::Start(start)) = stalled.next().await.unwrap() else { panic!("no start") };
    let written = async || daemon.sh(&id, &format!("grep wchar /proc/{}/io", start.pid)).await;
    let mut seen = String::new();
    for round in 0.. {
        assert!(round < 60, "the command is not held back");
        tokio::time::sleep(Duration::from_secs(1)).await;
        if std::mem::replace(&mut seen, written().await) == seen {
            break;
        }
    }
    let mut other = daemon.stream(&id, &RunCommand::argv(["seq", "100000"])).await.unwrap();
    assert!(drain(&mut other).await.unwrap().0 == numbers(100_000));
    assert!(host::resident_mib(daemon.pid()) < before + 16);
    while written().await == seen {
        for _ in 0..20 {
            assert!(matches!(stalled.next().await.unwrap(), Some(Event::Stdout(_))));
        }
    }
}

#[tokio::test]
async fn cutting_the_channel_loses_and_repeats_nothing() {
    let daemon = Daemon::start(BARE).await;
    let id = daemon.new_sandbox().await;
    let vmm = host::vmms(daemon.state())[0];
    let script = "echo once >> /tmp/runs; for n in $(seq 0 19); do \
                  seq $((n * 20000 + 1)) $((n * 20000 + 20000)); sleep 0.1; done";
    let mut events = daemon.stream(&id, &RunCommand::shell(script)).await.unwrap();
    let (mut stdout, mut cuts) = (Vec::new(), 0);
    while let Some(event) = events.next().await.unwrap() {
        if let Event::Stdout(bytes) = event {
            stdout.extend(bytes);
            cuts += usize::from(stdout.len() > cuts * 200_000 && host::cut_channel(vmm));
        }
    }
    assert!(cuts >= 5, "only {cuts} cuts");
    assert!(stdout == numbers(400_000));
    host::cut_channel(vmm);
    assert_eq!(daemon.sh(&id, "cat /tmp/runs").await, "once");
}
