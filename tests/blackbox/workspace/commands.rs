//! Background commands, their input, signals, and attaching again.

use std::io::Write;
use std::process::Stdio;

use kindling_client::model::{Event, RunCommand};

use super::read_until;
use crate::harness::program::{Running, outcome, printed};
use crate::harness::{BARE, DEADLINE, Daemon, assert_refused, drain, eventually, host};

#[tokio::test]
async fn a_background_command_takes_input_and_signals_and_is_found_again() {
    let daemon = Daemon::start(BARE).await;
    let id = daemon.new_sandbox().await;
    let script = "trap 'echo caught' USR1; setsid sleep 1000 & echo one; while :; do read -r && echo got $REPLY; done";
    let command = RunCommand { interactive: Some(true), ..RunCommand::shell(script) };
    let command = daemon.start(&id, &command).await.unwrap().id;
    let mut events = daemon.attach(&id, &command, 0).await.unwrap();
    read_until(&mut events, "one\n").await;
    let last = events.last_id();
    drop(events);

    daemon.send_input(&id, &command, b"two\n", false).await.unwrap();
    let mut events = daemon.attach(&id, &command, last).await.unwrap();
    assert_eq!(events.next().await.unwrap(), Some(Event::Stdout("got two\n".into())));
    daemon.signal(&id, &command, "sigusr1").await.unwrap();
    daemon.send_input(&id, &command, b"three\n", false).await.unwrap();
    read_until(&mut events, "caught\n").await;
    let [listed] = &daemon.commands(&id).await.unwrap()[..] else { panic!() };
    assert_eq!((&*listed.command, listed.running, listed.exit), (script, true, None));
    assert_refused(daemon.signal(&id, &command, "KILLL").await, 400, "KILLL");

    printed(&mut daemon.kindling(&["command", "kill", &id, &command]));
    assert_eq!(drain(&mut events).await.unwrap().2.signal, Some(9));
    eventually("0".into(), async || daemon.sh(&id, "pgrep -c sleep || true").await).await;
    let detail = daemon.command(&id, &command).await.unwrap();
    assert!(
        detail.stdout.starts_with("one\ngot two\n") && !detail.truncated && !detail.info.running
    );
    assert_eq!(outcome(&mut daemon.kindling(&["command", "attach", &id, &command])).0, 137);
    assert_refused(daemon.send_input(&id, &command, b"x", false).await, 409, "has ended");
    assert_refused(daemon.command(&id, "cmd-0").await, 404, "cmd-0");
    let closed = printed(&mut daemon.kindling(&["exec", &id, "--background", "sleep", "1000"]));
    assert_refused(daemon.send_input(&id, &closed, b"x", false).await, 409, "interactive");
}

#[tokio::test]
async fn a_stalled_reader_silences_no_other_and_is_told_what_it_lost() {
    let daemon = Daemon::start(BARE).await;
    let id = daemon.new_sandbox().await;
    let before = host::resident_mib(daemon.pid());
    let mut stalled = daemon
        .stream(&id, &RunCommand::shell("head -c 16M /dev/zero | tr '\\0' x; echo end"))
        .await
        .unwrap();
    let Some(Event::Start(start)) = stalled.next().await.unwrap() else { panic!("no start") };
    let read = async |mut events: kindling_client::Events| {
        let (mut lost, mut last) = (0, Vec::new());
        while let Some(event) = events.next().await.unwrap() {
            match event {
                Event::Lost(gap) => lost += gap.events,
                Event::Stdout(bytes) => last = bytes,
                _ => {}
            }
        }
        assert!(last.ends_with(b"end\n"));
        lost
    };
    read(daemon.attach(&id, &start.id, 0).await.unwrap()).await;
    assert!(read(stalled).await > 0);
    let detail = daemon.command(&id, &start.id).await.unwrap();
    assert!(
        detail.truncated && detail.stdout.len() <= 1 << 20 && detail.stdout.ends_with("xend\n")
    );
    assert!(host::resident_mib(daemon.pid()) < before + 16);
}

#[tokio::test]
async fn input_streams_exactly_and_an_open_one_holds_nothing_up() {
    let daemon = Daemon::start(BARE).await;
    let bytes: Vec<u8> = (0..1_500_000).map(|_| fastrand::u8(..)).collect();
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(&bytes).unwrap();
    let mut cat = daemon.kindling(&["run", "--stdin", "cat"]);
    assert!(outcome(cat.stdin(file.reopen().unwrap())) == (0, bytes, String::new()));

    let id = daemon.new_sandbox().await;
    for (arguments, status) in [(&["echo"][..], 0), (&["--timeout-ms", "1000", "cat"], 137)] {
        let mut exec = daemon.kindling(&[&["exec", &id, "--stdin"], arguments].concat());
        let mut child = Running(exec.stdin(Stdio::piped()).spawn().unwrap());
        assert!(host::ends_within(child.0.id(), DEADLINE));
        assert_eq!(child.0.wait().unwrap().code(), Some(status));
    }
}
