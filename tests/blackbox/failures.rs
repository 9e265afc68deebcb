//! A VM, an agent, a page server or a template that breaks harms nothing else.

use std::fs;
use std::time::Duration;

use kindling_client::Error;
use kindling_client::model::{CreateSandbox, RunCommand};
use rustix::process::Signal;

use crate::harness::{BARE, Daemon, assert_refused, drain, eventually, host, setting};

#[tokio::test]
async fn a_vm_that_dies_or_hangs_fails_with_its_reason() {
    let daemon = Daemon::start(&format!("{BARE}agent_timeout_s = 12")).await;
    for (signal, reason) in [(Signal::KILL, "killed by signal 9"), (Signal::STOP, "no answer")] {
        let id = daemon.new_sandbox().await;
        let mut events = daemon.stream(&id, &RunCommand::shell("sleep 1000")).await.unwrap();
        host::signal(host::vmms(daemon.state())[0], signal);
        // The disk's first trim falls within the agent's timeout, and must not extend it.
        let ended = tokio::time::timeout(Duration::from_secs(120), drain(&mut events)).await;
        let Ok(Err(Error::SandboxLost(problem))) = ended else { panic!("no error") };
        assert!(problem.message.contains(reason), "{problem:?}");
        assert!(daemon.await_failure(&id).await.contains(reason));
        assert_refused(daemon.exec(&id, &RunCommand::shell("true")).await, 409, reason);
        daemon.await_vms(0).await;
    }
    let id = daemon.new_sandbox().await;
    let crash = RunCommand::shell("echo c > /proc/sysrq-trigger");
    assert_refused(daemon.exec(&id, &crash).await, 409, "Kernel panic");
    daemon.await_vms(0).await;
    let capacity = daemon.status().await.unwrap().capacity;
    assert_eq!((capacity.sandboxes, capacity.memory_mib), (0, 0));
    daemon.delete(&id).await.unwrap();
}

#[tokio::test]
async fn dead_pooled_vms_and_berths_are_replaced() {
    let daemon = Daemon::start("pools.base = 1\nberths = 1").await;
    daemon.await_ready(1, 1).await;
    let victims = host::vmms(daemon.state());
    victims.iter().for_each(|vmm| host::signal(*vmm, Signal::KILL));
    eventually(false, async || victims.iter().any(|vmm| host::is_alive(*vmm))).await;
    assert_eq!(daemon.sh(&daemon.new_sandbox().await, "echo alive").await, "alive");
    daemon.await_ready(1, 1).await;
    daemon.await_vms(3).await;
}

#[tokio::test]
async fn an_agent_that_sends_garbage_fails_only_its_own_sandbox() {
    let daemon = Daemon::start(BARE).await;
    let bystander = daemon.new_sandbox().await;
    for (bytes, reason) in [("b'garbage\\0'", "corrupt"), ("b'x' * 4096", "larger than")] {
        // Root takes the agent's own descriptors, and writes on those that lead to the host.
        let script = format!(
            "import ctypes, os, time
time.sleep(1)
while True:
    for fd in os.listdir('/proc/1/fd'):
        if os.readlink('/proc/1/fd/' + fd).startswith(('socket:', '/dev/vport')):
            copy = ctypes.CDLL(None).syscall(438, os.pidfd_open(1), int(fd), 0)
            try:
                for _ in range(32): os.write(copy, {bytes})
            except OSError: pass"
        );
        let id = daemon.new_sandbox().await;
        let result = daemon.exec(&id, &RunCommand::argv(["python3", "-c", &script])).await;
        assert_refused(result, 409, reason);
        daemon.await_vms(1).await;
    }
    assert_eq!(daemon.sh(&bystander, "echo unharmed").await, "unharmed");
}

#[tokio::test]
async fn only_paged_guests_depend_on_the_page_server() {
    let daemon = Daemon::start("pools.base = 0\nberths = 1").await;
    let id = daemon.new_sandbox().await;
    let page_server = host::page_server(daemon.pid());
    assert_eq!(page_server.is_some(), setting("KINDLING_TEST_VMM") == "firecracker");
    let touch_new_memory = "dd if=/dev/zero of=/dev/null bs=16M count=1";
    if let Some(page_server) = page_server {
        host::signal(page_server, Signal::KILL);
        let result = daemon.exec(&id, &RunCommand::shell(touch_new_memory)).await;
        assert_refused(result, 409, "page server");
        assert!(daemon.await_failure(&id).await.contains("page server"));
        daemon.await_vms(1).await;
    }
    daemon.sh(&daemon.new_sandbox().await, touch_new_memory).await;
    drop(daemon);

    let mapped = Daemon::start(&format!("{BARE}memory = 'file'")).await;
    mapped.sh(&mapped.new_sandbox().await, touch_new_memory).await;
    assert_eq!(host::page_server(mapped.pid()), None);
}

#[tokio::test]
async fn a_broken_template_is_reported_and_one_from_another_host_is_rebuilt() {
    let mut daemon = Daemon::stopped();
    let versions = daemon.state().join("store/templates/base");
    let template = versions.read_dir().unwrap().next().unwrap().unwrap().path();
    fs::write(template.join("vmstate"), [7; 4096]).unwrap();
    daemon.serve("berths = 0\npools.base = 1").await;
    eventually(true, async || daemon.pool().await.error.is_some()).await;
    assert_refused(daemon.create(&CreateSandbox::default()).await, 500, "cannot start the VM");
    daemon.resize_pool("base", 0).await.unwrap();
    daemon.await_vms(0).await;
    assert!(daemon.end(Signal::TERM));

    let manifest = fs::read_to_string(template.join("manifest.json")).unwrap();
    let foreign = manifest.replace("\"cpu\": \"", "\"cpu\": \"Another ");
    fs::write(template.join("manifest.json"), foreign).unwrap();
    daemon.serve(BARE).await;
    assert_eq!(daemon.sh(&daemon.new_sandbox().await, "echo mended").await, "mended");
    assert!(!template.exists());
}
