//! Why a sandbox or a command has ended.

use std::io::{BufRead, BufReader, Read};
use std::process::Stdio;

use kindling_client::model::CreateSandbox;
use rustix::process::Signal;

use crate::harness::program::{Running, assert_fails, printed};
use crate::harness::{BARE, Daemon, assert_refused, eventually};
use crate::tenants::tenant;

#[tokio::test]
async fn a_log_says_why_a_sandbox_failed_after_it_is_gone() {
    let mut daemon = Daemon::start(BARE).await;
    let (id, brief) = (
        daemon.new_sandbox().await,
        daemon.create(&CreateSandbox { ttl_s: Some(1), ..Default::default() }).await.unwrap().id,
    );
    assert_fails(
        &mut daemon.kindling(&["exec", &id, "--", "sh", "-c", "kill -SEGV $$"]),
        139,
        "killed by signal 11",
    );
    assert_fails(
        &mut daemon.kindling(&["exec", &id, "--timeout-ms", "100", "sleep", "999"]),
        137,
        "timed out",
    );
    daemon.sh(&id, "echo '<0>before the restart' > /dev/kmsg").await;
    let has = async |daemon: &Daemon, id, words: &str| {
        daemon.logs(id).await.unwrap().iter().any(|it| it.message.contains(words))
    };
    eventually(true, async || has(&daemon, &id, "before the restart").await).await;
    eventually(true, async || has(&daemon, &brief, "deleted: its ttl_s is over").await).await;
    daemon.end(Signal::KILL);
    daemon.serve(BARE).await;

    daemon
        .start(
            &id,
            &kindling_client::model::RunCommand::shell("sleep 1; echo c > /proc/sysrq-trigger"),
        )
        .await
        .unwrap();
    daemon.await_failure(&id).await;
    daemon.delete(&id).await.unwrap();
    let lines = daemon.logs(&id).await.unwrap();
    let of = |source: &'static str| {
        lines.iter().filter(move |it| it.source == source).map(|it| &*it.message)
    };
    let kinds: Vec<_> = of("lifecycle").map(|text| text.split(':').next().unwrap()).collect();
    assert_eq!(kinds, ["created", "adopted", "failed", "deleted"]);
    assert_eq!(
        of("console").filter(|text| text.contains("before the restart")).count(),
        1,
        "{lines:?}"
    );
    assert!(
        printed(&mut daemon.kindling(&["logs", &id]))
            .lines()
            .any(|line| line.contains(" console ") && line.contains("Kernel panic")),
        "{lines:?}"
    );
    assert_refused(tenant(&daemon, "rival").await.0.logs(&id).await, 404, "there is no sandbox");
}

#[tokio::test]
async fn exec_follows_its_command_through_restarts_of_the_daemon() {
    let mut daemon = Daemon::start(BARE).await;
    daemon.keeps_address = true;
    let id = daemon.new_sandbox().await;
    let script =
        "for n in 1 2; do echo $n; until test -e $n; do sleep 0.1; done; done; echo end; exit 7";
    let mut exec = Running(
        daemon.kindling(&["exec", &id, "sh", "-c", script]).stdout(Stdio::piped()).spawn().unwrap(),
    );
    let (mut output, mut text) = (BufReader::new(exec.0.stdout.take().unwrap()), String::new());
    for (signal, file) in [(Signal::TERM, 1), (Signal::KILL, 2)] {
        output.read_line(&mut text).unwrap();
        daemon.end(signal);
        daemon.serve(BARE).await;
        daemon.sh(&id, &format!("touch {file}")).await;
    }
    output.read_to_string(&mut text).unwrap();
    assert_eq!((&*text, exec.0.wait().unwrap().code()), ("1\n2\nend\n", Some(7)));
}
