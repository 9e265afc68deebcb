//! E2B's API. Its real SDKs run the programs in `tests/e2b`, and need Python and Node.

use std::path::{Path, PathBuf};
use std::process::Command;

use kindling_client::Client;
use kindling_client::model::{Fork, Source, State};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::internet::Internet;
use crate::harness::program::printed;
use crate::harness::{BARE, Daemon, eventually, is_in_the_rig, setting};
use crate::workloads::stocked_daemon;

pub const NO_SDKS: &str = "it has neither Python nor Node";

fn sdks() -> PathBuf {
    setting("KINDLING_TEST_SDKS").into()
}

/// The three settings, and a domain that leads nowhere in case an SDK should ignore them.
fn point<'a>(command: &'a mut Command, daemon: &Daemon, key: &str) -> &'a mut Command {
    let urls =
        ["E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"].map(|name| (name, daemon.url()));
    command
        .envs(urls)
        .env("E2B_API_KEY", key)
        .env("E2B_DOMAIN", "e2b.invalid")
        .env_remove("E2B_DEBUG")
}

pub fn run(daemon: &Daemon, key: &str, command: &mut Command) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("e2b");
    assert!(point(command, daemon, key).current_dir(folder).status().unwrap().success());
}

pub fn pytest(set: &str, target: &str) -> Command {
    let mut command = Command::new(sdks().join(set).join("bin/python"));
    command.args([
        "-B",
        "-m",
        "pytest",
        "-qrs",
        "--tb=short",
        "-pno:cacheprovider",
        "--timeout=600",
        target,
    ]);
    command
}

pub fn key_of(daemon: &Daemon, tenant: &str) -> String {
    printed(&mut daemon.kindling(&["key", "issue", tenant]))
}

async fn run_as_a_tenant(command: impl FnOnce() -> Command) {
    if !is_in_the_rig(NO_SDKS) {
        let internet = Internet::start();
        let daemon = internet.daemon("").await;
        run(&daemon, &key_of(&daemon, "acme"), &mut command());
    }
}

#[tokio::test]
async fn python_2_21_1_works() {
    run_as_a_tenant(|| pytest("old", ".")).await;
}

#[tokio::test]
async fn the_newest_python_sdk_works() {
    run_as_a_tenant(|| pytest("new", ".")).await;
}

#[tokio::test]
async fn the_newest_node_sdk_works() {
    let mut node = Command::new("node");
    node.args(["--test", "sdk.test.mjs"]);
    run_as_a_tenant(|| node).await;
}

/// The build has no way out, so its base has the packages that it would fetch.
#[tokio::test]
async fn the_code_interpreter_works() {
    if is_in_the_rig(NO_SDKS) {
        return;
    }
    let internet = Internet::start();
    let (daemon, folder) = (stocked_daemon(&internet).await, tempfile::tempdir().unwrap());
    let (dockerfile, site) =
        (folder.path().join("Dockerfile"), "/usr/local/lib/python3.13/dist-packages");
    std::fs::copy(sdks().join("interpreter.tar"), folder.path().join("packages.tar")).unwrap();
    std::fs::write(&dockerfile, format!("FROM stocked\nADD --chown=user packages.tar {site}"))
        .unwrap();
    printed(daemon.kindling(&["template", "build", "packages", "--dockerfile"]).arg(dockerfile));
    let build =
        ["template", "build", "code-interpreter-v1", "--preset", "--build-arg=BASE=packages"];
    printed(&mut daemon.kindling(&build));
    run(&daemon, &daemon.key(), &mut pytest("new", "interpreter.py"));
}

/// Its contexts for JavaScript and bash need no VM.
#[test]
fn the_interpreters_other_languages_work() {
    if !is_in_the_rig(NO_SDKS) {
        let preset = Path::new(env!("CARGO_MANIFEST_DIR")).join("../presets/code-interpreter-v1");
        printed(
            pytest("new", "presets/test_process_context.py")
                .env("PYTHONPATH", preset)
                .current_dir(env!("CARGO_MANIFEST_DIR")),
        );
    }
}

#[tokio::test]
async fn a_commands_result_outlives_the_daemon() {
    if is_in_the_rig(NO_SDKS) {
        return;
    }
    let mut daemon = Daemon::start(BARE).await;
    let python = |daemon: &Daemon, script: &str| {
        let mut python = Command::new(sdks().join("new/bin/python"));
        printed(point(
            python.args(["-c", &format!("from e2b import Sandbox\n{script}")]),
            daemon,
            &daemon.key(),
        ))
    };
    let start = "s = Sandbox.create(); c = s.commands.run('echo early; until test -e go; do sleep 0.1; done; echo late', background=True, timeout=0); print(s.sandbox_id, c.pid)";
    let started = python(&daemon, start);
    let (id, pid) = started.split_once(' ').unwrap();
    daemon.end(Signal::KILL);
    daemon.serve(BARE).await;
    daemon.sh(id, "touch /home/user/go").await;
    eventually(false, async || daemon.commands(id).await.unwrap().iter().any(|it| it.running))
        .await;
    assert_eq!(
        python(
            &daemon,
            &format!("print(Sandbox.connect('{id}').commands.connect({pid}).wait().stdout)")
        ),
        "early\nlate"
    );
}

async fn call(
    daemon: &Daemon,
    method: &str,
    path: &str,
    header: (&str, &str),
    body: Value,
) -> (u16, Value) {
    let client = Client::keyless(&daemon.url()).unwrap();
    let reply = client.send(method, path, &[header], body.to_string()).await.unwrap();
    (reply.status, reply.json().await.unwrap_or_default())
}

#[tokio::test]
async fn a_create_is_a_hit_and_its_token_and_timeout_outlive_the_daemon() {
    let mut daemon = Daemon::start("pools.base = 1\nberths = 0").await;
    let keys = ["acme", "rival"].map(|tenant| key_of(&daemon, tenant));
    let [own, rival] = [&keys[0], &keys[1]].map(|key| ("x-api-key", &**key));
    daemon.await_ready(1, 0).await;
    let (_, new) = call(&daemon, "POST", "/sandboxes", own, json!({"autoPause": true})).await;
    let sandbox = daemon.sandboxes(&[]).await.unwrap().remove(0);
    assert_eq!((sandbox.source, &*sandbox.tenant), (Source::Pool, "acme"));
    let path = format!("/sandboxes/{}", new["sandboxID"].as_str().unwrap());
    for (method, action) in [
        ("GET", ""),
        ("GET", "/metrics"),
        ("PUT", "/network"),
        ("POST", "/connect"),
        ("POST", "/pause"),
        ("POST", "/fork"),
        ("POST", "/snapshots"),
        ("DELETE", ""),
    ] {
        let (status, _) = call(&daemon, method, &format!("{path}{action}"), rival, json!({})).await;
        assert_eq!(status, 404, "{method} {action}");
    }
    assert_eq!(call(&daemon, "GET", "/v2/sandboxes", rival, json!({})).await.1, json!([]));

    call(&daemon, "POST", &format!("{path}/timeout"), own, json!({"timeout": 3})).await;
    daemon.end(Signal::KILL);
    daemon.serve(BARE).await;
    eventually(State::Suspended, async || daemon.sandbox(&sandbox.id).await.unwrap().state).await;
    assert_eq!(call(&daemon, "POST", &format!("{path}/connect"), own, json!({})).await.0, 201);
    let token = ("x-access-token", new["envdAccessToken"].as_str().unwrap());
    let (_, home) = call(&daemon, "POST", "/filesystem.Filesystem/Stat", token, json!({})).await;
    assert_eq!(home["entry"]["path"], "/home/user");

    let mut load = daemon.kindling(&["bench", "load", "--e2b", "--count", "1", "--command", "id"]);
    assert!(printed(point(&mut load, &daemon, &keys[0])).contains("load.first_output"));
    assert_eq!(daemon.sandboxes(&[]).await.unwrap().len(), 1);
}

#[tokio::test]
async fn a_pause_without_memory_stores_only_disks_that_boot() {
    let daemon = Daemon::start(BARE).await;
    let key = ("x-api-key", &*daemon.key());
    let (_, new) = call(&daemon, "POST", "/sandboxes", key, json!({"timeout": 3600})).await;
    let id = new["sandboxID"].as_str().unwrap();
    daemon.sh(id, "echo disk >/mark; echo memory >/dev/shm/mark").await;
    let pause = format!("/sandboxes/{id}/pause");
    assert_eq!(call(&daemon, "POST", &pause, key, json!({"memory": false})).await.0, 204);
    let folder = daemon.snapshots().remove(0);
    let stored = ["disk.ext4", "vmstate", "memory"].map(|name| folder.join(name).exists());
    assert_eq!(stored, [true, false, false]);

    let child = daemon.fork(id, &Fork::default()).await.unwrap().remove(0).id;
    for id in [id, &child] {
        assert_eq!(daemon.sh(id, "cat /mark; ls /dev/shm").await.trim(), "disk");
    }
    daemon.sh(id, "touch /dev/shm/mark").await;
    assert_eq!(call(&daemon, "POST", &pause, key, json!({})).await.0, 204);
    assert_eq!(daemon.sh(id, "ls /dev/shm").await.trim(), "mark");
}

#[tokio::test]
async fn only_a_create_that_could_fit_later_is_told_to_queue() {
    for (limit_mib, fitting, queues) in [(600, 1, true), (300, 0, false)] {
        let limits = format!("limits.memory_mib = {limit_mib}\nlimits.memory_overcommit = 1.0");
        let daemon = Daemon::start(&format!("{BARE}{limits}")).await;
        let key = ("x-api-key", &*daemon.key());
        let mut created = 0;
        let (status, error) = loop {
            match call(&daemon, "POST", "/sandboxes", key, json!({})).await {
                (201, _) if created < 2 => created += 1,
                refusal => break refusal,
            }
        };
        let says_to_queue = error["message"].as_str().unwrap().contains("number of concurrent");
        assert_eq!((status, created.min(1), says_to_queue), (429, fitting, queues), "{error}");
    }
}

#[tokio::test]
async fn what_cannot_be_done_is_refused_in_e2bs_shape() {
    let daemon = Daemon::start(BARE).await;
    let (id, key) = (daemon.new_sandbox().await.replace('-', ""), daemon.key());
    let path = format!("/sandboxes/{id}/network");
    for (settings, status) in [
        (json!({"allowPublicTraffic": true}), 501),
        (json!({"maskRequestHost": "a.test"}), 501),
        (json!({"allowPublicTraffic": false}), 204),
    ] {
        assert_eq!(call(&daemon, "PUT", &path, ("x-api-key", &key), settings).await.0, status);
    }
    for path in ["/teams", "/teams/own/metrics", "/api-keys", "/sandboxes/metrics"] {
        assert_eq!(
            call(&daemon, "GET", path, ("x-api-key", &key), json!({})).await.0,
            501,
            "{path}"
        );
    }
    let to_envd = [("e2b-sandbox-port", "49983"), ("e2b-sandbox-id", &*id)];
    for path in ["/init", "/metrics"] {
        assert_eq!(daemon.send("GET", path, &to_envd, "").await.unwrap().status, 501);
    }
}
