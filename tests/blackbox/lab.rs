//! What operators measure with, and the checks on speed that need no clock.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::sync::mpsc::{Sender, channel};

use kindling_client::model::{CreateSandbox, Source};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::program::{outcome, printed};
use crate::harness::{BARE, Daemon, eventually, host, setting};

const PROCESS: &[&str] = &["execve(", "fork(", "CLONE_VFORK", "SIGCHLD"];
const COPY: &[&str] = &["FICLONE", "copy_file_range(", "sendfile(", "O_CREAT"];
const SYNC: &[&str] = &["fsync(", "fdatasync(", "syncfs(", "sync_file_range(", "msync("];

/// The system calls that the daemon makes during `work`, each on a line that begins with its thread.
async fn trace<T>(daemon: &Daemon, options: &[&str], work: impl Future<Output = T>) -> (String, T) {
    let (log, pid) = (daemon.state().join("calls"), daemon.pid());
    let mut strace = Command::new("strace");
    strace.args(options).args(["-f", "-qq", "--detach-on=execve", "-p", &pid.to_string(), "-o"]);
    let mut strace = strace.arg(&log).spawn().expect("strace is not installed");
    eventually(true, async || host::is_traced(pid)).await;
    let result = work.await;
    daemon.health().await.unwrap();
    host::signal(strace.id(), Signal::INT);
    // It waits for ever if it detaches from a thread whose vfork child it has stopped.
    if !host::ends_within(strace.id(), std::time::Duration::from_secs(10)) {
        strace.kill().unwrap();
    }
    strace.wait().unwrap();
    (fs::read_to_string(log).unwrap(), result)
}

/// Every system call of the daemon's, on any thread, from a create's request to its reply.
async fn calls_of_a_create(daemon: &Daemon, source: Source) -> String {
    let (calls, sandbox) = trace(daemon, &[], daemon.create(&CreateSandbox::default())).await;
    let sandbox = sandbox.unwrap();
    assert_eq!(sandbox.source, source);
    daemon.delete(&sandbox.id).await.unwrap();
    let (_, calls) = calls.split_once("POST /v1/sandboxes").expect("no request was traced");
    calls.split_once("HTTP/1.1 201").expect("no reply was traced").0.into()
}

#[tokio::test]
async fn a_hit_makes_no_process_copy_or_fsync_before_its_reply() {
    // With memory for just one VM no refill begins, so all that is traced is the create's.
    let one_vm = "limits.memory_mib = 512\nlimits.memory_overcommit = 1.0";
    let daemon = Daemon::start(&format!("{BARE}{one_vm}")).await;
    let has = |calls: &str, signs: &[&str]| signs.iter().any(|sign| calls.contains(sign));
    let miss = calls_of_a_create(&daemon, Source::Restore).await;
    assert!(has(&miss, PROCESS) && has(&miss, COPY), "the trace is blind: {miss}");

    daemon.resize_pool("base", 1).await.unwrap();
    daemon.await_ready(1, 0).await;
    eventually(4, async || daemon.status().await.unwrap().slots.free).await;
    let hit = calls_of_a_create(&daemon, Source::Pool).await;
    assert!(hit.contains("pwrite64("), "the journal was not written: {hit}");
    assert!(!has(&hit, &[PROCESS, COPY, SYNC].concat()), "{hit}");
}

#[tokio::test]
async fn no_shard_makes_a_file_call_that_can_block() {
    let daemon = Daemon::start("pools.base = 1\nberths = 1").await;
    let threads = fs::read_dir(format!("/proc/{}/task", daemon.pid())).unwrap();
    let threads = threads.map(|thread| thread.unwrap().file_name().into_string().unwrap());
    let is_shard = |id: &String| host::status(id.parse().unwrap(), "Name").starts_with("shard-");
    let shards: Vec<_> = threads.filter(is_shard).collect();
    let work = async {
        let id = daemon.new_sandbox().await;
        let checkpoint = daemon.checkpoint(&id, &Default::default()).await.unwrap().id;
        daemon.delete(&daemon.children(&id, 1).await[0]).await.unwrap();
        daemon.suspend(&id).await.unwrap();
        daemon.put(&id, "/file", "text").await;
        daemon.usage(&id).await.unwrap();
        daemon.delete_checkpoint(&checkpoint).await.unwrap();
        daemon.prune_store().await.unwrap();
        daemon.delete(&id).await.unwrap();
    };
    let filter = "trace=%file,%statfs,fsync,fdatasync,syncfs,getdents64";
    let (calls, ()) = trace(&daemon, &["-e", filter], work).await;
    let is_a_shards = |line: &&str| shards.iter().any(|id| line.split(' ').next() == Some(id));
    let (own, others): (Vec<_>, Vec<_>) = calls.lines().partition(is_a_shards);
    assert!(
        !own.is_empty() && others.iter().any(|line| line.contains("fsync(")),
        "the trace is blind"
    );
    // A VMM's socket is found by its name in the jail, which is open and cached.
    let may_block =
        |line: &&str| line.contains('(') && !line.contains("resumed>") && !line.contains("O_PATH");
    assert_eq!(own.into_iter().filter(may_block).collect::<Vec<_>>(), [""; 0]);
}

#[tokio::test]
async fn a_load_is_counted_in_its_report_and_in_the_metrics() {
    let daemon = Daemon::start("pools.base = 1\nberths = 0").await;
    daemon.await_ready(1, 0).await;
    let load = |arguments: &[&str]| {
        let mut command = daemon.kindling(&["bench", "load", "--url", &daemon.url(), "--out"]);
        let status =
            command.arg(daemon.state().join("out")).args(arguments).output().unwrap().status;
        let report = fs::read(daemon.state().join("out/report.json")).unwrap();
        (status.code().unwrap(), serde_json::from_slice::<Value>(&report).unwrap())
    };
    let (status, report) = load(&["--burst", "2", "--command", "echo \"it's\" # a comment"]);
    let series = report["series"].as_array().unwrap();
    let counts: Vec<_> =
        series.iter().map(|series| format!("{} {}", series["name"], series["count"])).collect();
    assert_eq!(
        (status, &*counts[1], &*counts[3]),
        (0, "\"load.hit.first_output\" 1", "\"load.miss.first_output\" 1")
    );
    let (status, report) = load(&["--rate", "50", "--count", "2", "--command", "exit 3"]);
    assert_eq!((status, &report["errors"]["load: the command exited with 3"]), (1, &2.into()));
    assert_eq!(daemon.sandboxes(&[]).await.unwrap(), []);

    daemon.create(&CreateSandbox { ttl_s: Some(0), ..Default::default() }).await.unwrap_err();
    daemon.await_ready(1, 0).await;
    let metrics = daemon.metrics_text().await;
    let total = |start: &str| -> f64 {
        let lines = metrics.lines().filter(|line| line.starts_with(&format!("kindling_{start}")));
        lines.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    };
    assert_eq!(total("create_seconds_count"), 4.0, "{metrics}");
    assert!(total("create_phase_seconds_count{source=\"pool\",phase=\"journal\"}") >= 1.0);
    assert_eq!(total("create_errors_total{code=\"invalid_request\"}"), 1.0);
    assert_eq!(total("pool_ready{template=\"base\"}"), 1.0);
    assert_eq!(total("page_faults_total") > 0.0, setting("KINDLING_TEST_VMM") == "firecracker");
}

#[tokio::test]
async fn an_interrupted_load_deletes_its_own_sandboxes_and_no_others() {
    let daemon = Daemon::start(BARE).await;
    let bystander = daemon.new_sandbox().await;
    let mut load = daemon.kindling(&["bench", "load", "--burst", "2", "--command", "sleep 1000"]);
    let mut load = load.stdout(Stdio::null()).spawn().unwrap();
    eventually(3, async || daemon.sandboxes(&[]).await.unwrap().len()).await;
    host::signal(load.id(), Signal::INT);
    assert_eq!(load.wait().unwrap().code(), Some(130));
    let left = daemon.sandboxes(&[]).await.unwrap();
    assert_eq!(left.into_iter().map(|sandbox| sandbox.id).collect::<Vec<_>>(), [bystander]);
}

#[test]
fn no_count_has_grown_past_its_bound() {
    let daemon = Daemon::stopped();
    let (out, vmm) = (daemon.state().join("out"), setting("KINDLING_TEST_VMM"));
    let mut bench = daemon.kindling(&["bench", "--only", "counts", "--check", "--vmm", &vmm]);
    let (status, output, errors) = outcome(bench.arg("--out").arg(&out));
    assert_eq!(status, 0, "{}{errors}", String::from_utf8_lossy(&output));
    let report: Value =
        serde_json::from_slice(&fs::read(out.join("report.json")).unwrap()).unwrap();
    let verdicts = report["verdicts"].as_array().unwrap();
    let bounds = if vmm == "qemu" { 20 } else { 40 };
    assert_eq!(verdicts.len(), bounds, "some were not counted: {}", report["method"]);
}

#[tokio::test]
async fn tune_writes_settings_that_a_daemon_then_has() {
    let mut daemon = Daemon::stopped();
    let (file, vmm) = (daemon.state().join("tuned.toml"), setting("KINDLING_TEST_VMM"));
    fs::write(&file, "# Ours\nidle_timeout_s = 77\n").unwrap();
    let tune = ["tune", "--quick", "--rate", "0.1", "--burst", "5", "--vmm", &vmm, "--write"];
    assert!(printed(daemon.kindling(&tune).arg(&file)).contains("a refill takes"));
    let settings = fs::read_to_string(file).unwrap();
    assert!(settings.starts_with("# Ours\nidle_timeout_s = 77\n"), "{settings}");

    daemon.serve(&format!("{settings}memory_overcommit = 50")).await;
    // A fleet's nodes take a moment to hear of each other, and to divide the pool.
    eventually(Some(5), async || {
        let pool = daemon.pool_details().await.unwrap().remove(0);
        pool.max_size.map(|most| most - pool.size)
    })
    .await;
}

#[tokio::test]
async fn a_load_on_forkds_api_sends_a_burst_as_one_request_and_deletes_it() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (url, (seen, requests)) = (format!("http://{}", listener.local_addr().unwrap()), channel());
    std::thread::spawn(move || {
        for (stream, seen) in listener.incoming().zip(std::iter::repeat(seen)) {
            std::thread::spawn(move || mock_forkd(stream.unwrap(), &seen));
        }
    });
    let load = ["bench", "load", "--forkd", &url, "--burst", "2", "--template", "py"];
    assert!(printed(Command::new(Daemon::PROGRAM).args(load)).contains("Errors: 0"));
    let mut requests: Vec<_> = requests.try_iter().collect();
    requests.sort();
    let expected = "DELETE /v1/sandboxes/a, DELETE /v1/sandboxes/b, GET /version, \
        POST /v1/sandboxes 2 \"py\", POST /v1/sandboxes/a/exec, POST /v1/sandboxes/b/exec";
    assert_eq!(requests.join(", "), expected);
}

fn mock_forkd(stream: TcpStream, seen: &Sender<String>) -> Option<()> {
    let mut reader = BufReader::new(&stream);
    loop {
        let lines = (&mut reader).lines().map_while(Result::ok);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let mut request = head.first()?.trim_end_matches(" HTTP/1.1").to_owned();
        let len = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
        let mut body = vec![0; len.unwrap_or(0)];
        reader.read_exact(&mut body).ok()?;
        let body: Value = serde_json::from_slice(&body).unwrap_or_default();
        let reply = if request == "POST /v1/sandboxes" {
            request += &format!(" {} {}", body["n"], body["snapshot_tag"]);
            json!([{"id": "a"}, {"id": "b"}])
        } else {
            json!({"version": "0.5.3", "exit_code": 0, "stdout": body["args"][1]})
        };
        seen.send(request).ok()?;
        let (reply, len) = (reply.to_string(), reply.to_string().len());
        write!(&stream, "HTTP/1.1 200 OK\r\ncontent-length: {len}\r\n\r\n{reply}").ok()?;
    }
}
