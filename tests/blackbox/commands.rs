//! How commands start and end.

use futures_util::future::join_all;
use kindling_client::model::{Exit, RunCommand};

use crate::harness::{BARE, Daemon, assert_refused, eventually};

const CLEAN: Exit = Exit { exit_code: 0, signal: None, timed_out: false, out_of_memory: false };
const KILLED: Exit = Exit { exit_code: 137, signal: Some(9), ..CLEAN };

#[tokio::test]
async fn a_command_gets_its_user_folder_variables_and_input() {
    let daemon = Daemon::start(BARE).await;
    let id = daemon.new_sandbox().await;
    assert_eq!(daemon.sh(&id, "echo $(id -u) $PWD ${BASH_VERSION:+bash}").await, "0 /root bash");
    let command = RunCommand {
        user: Some("user".into()),
        cwd: Some("/tmp".into()),
        env: Some([("WORD".into(), "a \"b\"\n$c".into())].into()),
        stdin: Some("é".repeat(200_000)),
        ..RunCommand::shell(
            "id -un; sudo id -un; pwd; echo \"$WORD\"; wc -c; echo no > /dev/stderr",
        )
    };
    let result = daemon.exec(&id, &command).await.unwrap();
    assert_eq!(result.stdout, "user\nroot\n/tmp\na \"b\"\n$c\n400000\n");
    assert_eq!((&*result.stderr, result.exit), ("no\n", CLEAN));

    let run = async |command| daemon.exec(&id, &command).await;
    assert_eq!(run(RunCommand::argv(["echo", "$HOME; *"])).await.unwrap().stdout, "$HOME; *\n");
    assert_eq!(run(RunCommand::argv(["cat"])).await.unwrap().exit, CLEAN);
    assert_refused(run(RunCommand::argv(["absent"])).await, 422, "\"absent\": No such file");
    assert_refused(run(RunCommand::argv(["/etc/passwd"])).await, 422, "Permission denied");
    assert_refused(
        run(RunCommand { cwd: Some("/no".into()), ..command.clone() }).await,
        422,
        "/no",
    );
    assert_refused(run(RunCommand { user: Some("ghost".into()), ..command }).await, 422, "ghost");

    let tools = "git --version && curl --version && python3 -c 'import ensurepip, venv' && \
                 test -x /usr/bin/pip -a -s /etc/ssl/certs/ca-certificates.crt && \
                 getent hosts $(hostname) && cat /etc/debian_version";
    assert!(daemon.sh(&id, tools).await.lines().last().unwrap().starts_with("13."));
}

#[tokio::test]
async fn a_command_ends_by_exit_signal_timeout_or_lack_of_memory() {
    let daemon = Daemon::start(BARE).await;
    let id = daemon.new_sandbox().await;
    let end = async |command| daemon.exec(&id, &command).await.unwrap().exit;
    assert_eq!(end(RunCommand::shell("exit 7")).await, Exit { exit_code: 7, ..CLEAN });
    assert_eq!(end(RunCommand::shell("kill -9 $$")).await, KILLED);

    let tree = RunCommand::shell("setsid sleep 1000 & sleep 1000");
    let timed = RunCommand { timeout_ms: Some(2000), ..tree };
    assert_eq!(end(timed).await, Exit { timed_out: true, ..KILLED });
    eventually("0".into(), async || daemon.sh(&id, "pgrep -c sleep || true").await).await;

    let runaway = RunCommand::shell("echo $$ > /sys/fs/cgroup/cgroup.procs; sleep 1000");
    let timed = RunCommand { timeout_ms: Some(2000), ..runaway };
    assert_eq!(end(timed).await, Exit { timed_out: true, ..KILLED });

    let greedy = RunCommand::argv(["dd", "if=/dev/zero", "of=/dev/null", "bs=450M", "count=1"]);
    assert_eq!(end(greedy).await, Exit { out_of_memory: true, ..KILLED });
    assert_eq!(end(RunCommand::shell("exit 1")).await, Exit { exit_code: 1, ..CLEAN });
}

#[tokio::test]
async fn commands_outlive_their_parents_and_their_clients() {
    let daemon = Daemon::start(BARE).await;
    let id = daemon.new_sandbox().await;
    assert_eq!(daemon.sh(&id, "sleep 1000 & echo ok").await, "ok");
    assert_eq!(daemon.sh(&id, "pgrep -c sleep").await, "1");

    let noisy = RunCommand::shell("head -c 2M /dev/zero && echo yes > /tmp/finished");
    drop(daemon.stream(&id, &noisy).await.unwrap());
    eventually("yes".into(), async || daemon.sh(&id, "cat /tmp/finished || true").await).await;

    let scripts: Vec<_> = (0..16).map(|n| format!("echo {n}")).collect();
    let answers = join_all(scripts.iter().map(|script| daemon.sh(&id, script))).await;
    assert_eq!(answers, (0..16).map(|n| n.to_string()).collect::<Vec<_>>());
}
