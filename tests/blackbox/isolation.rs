//! What keeps sandboxes apart from each other and from the host.

use std::collections::HashSet;
use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use futures_util::future::join_all;
use kindling_client::model::Source;

use crate::harness::{Daemon, eventually, host, repeats, setting};

async fn assert_right_time(daemon: &Daemon, id: &str) {
    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    let before = now();
    let guest: f64 = daemon.sh(id, "echo $EPOCHREALTIME").await.parse().unwrap();
    assert!(before - 1.0 < guest && guest < now() + 1.0, "{guest} is not near {before}");
}

#[tokio::test]
async fn twenty_sandboxes_share_nothing_and_know_the_time() {
    // One pooled VM, and the template with it, grows old meanwhile.
    let aging = Daemon::start("berths = 0\npools.base = 1\nfirst_uid = 1950000000").await;
    aging.await_ready(1, 0).await;
    let pooled_at = Instant::now();

    let daemon = Daemon::start("pools.base = 4").await;
    daemon.await_ready(4, 2).await;
    let (mut ids, mut values) = (Vec::new(), HashSet::new());
    for _ in 0..repeats(20) {
        let id = daemon.new_sandbox().await;
        assert_right_time(&daemon, &id).await;
        let script = "od -An -N16 -tx8 /dev/urandom; echo $HOSTNAME; echo $(< /etc/machine-id); \
                      test ! -e /mine && echo $HOSTNAME > /mine && sync";
        let facts = daemon.sh(&id, script).await;
        assert_eq!(facts.lines().nth(1), Some(&*id));
        values.extend(facts.lines().map(String::from));
        ids.push(id);
    }
    assert_eq!(values.len(), ids.len() * 3);
    let read_back = "dd if=/mine iflag=direct bs=4096 status=none";
    assert_eq!(join_all(ids.iter().map(|id| daemon.sh(id, read_back))).await, ids);
    drop(daemon);

    tokio::time::sleep_until((pooled_at + Duration::from_secs(60)).into()).await;
    let old = aging.create(&Default::default()).await.unwrap();
    assert_eq!(old.source, Source::Pool);
    assert_right_time(&aging, &old.id).await;
    // The kernel has not taken the template's age for a hang.
    let complaints = "dmesg | grep -E 'detected stall|kthread starved|soft lockup' || true";
    assert_eq!(aging.sh(&aging.new_sandbox().await, complaints).await, "");
}

#[tokio::test]
async fn each_vmm_is_confined() {
    let daemon = Daemon::start("berths = 0\npools.base = 2").await;
    daemon.await_ready(2, 0).await;
    let (vmms, me) = (host::vmms(daemon.state()), std::process::id());
    let all = [me, vmms[0], vmms[1]];
    assert_eq!(HashSet::from(all.map(|pid| host::status(pid, "Uid"))).len(), 3);
    for kind in ["net", "pid", "ipc"] {
        let namespace = |pid| fs::read_link(format!("/proc/{pid}/ns/{kind}")).unwrap();
        assert_eq!(HashSet::from(all.map(namespace)).len(), 3, "{kind}");
    }
    for vmm in vmms {
        assert_eq!(host::status(vmm, "Seccomp"), "2");
        assert_eq!(host::status(vmm, "CapEff"), "0000000000000000");
        assert!(!host::status(vmm, "Groups").split(' ').any(|group| group == "0"));
        assert_eq!(host::status(vmm, "Cpus_allowed"), host::status(me, "Cpus_allowed"));
    }
    if setting("KINDLING_TEST_VMM") == "firecracker" {
        // KVM's timer thread, which a guest can keep busy, is under each VM's limits.
        let timers = |jail: &PathBuf| {
            let group = host::cgroup_parents(daemon.state())[0].join(jail.file_name().unwrap());
            let members = fs::read_to_string(group.join("cgroup.procs")).unwrap();
            let names = members.lines().map(|pid| host::status(pid.parse().unwrap(), "Name"));
            names.filter(|name| name.starts_with("kvm-pit")).count()
        };
        eventually(vec![1, 1], async || host::jails(daemon.state()).iter().map(timers).collect())
            .await;
    }
    let [cpu, memory, pids] = &host::cgroup_parents(daemon.state())[..] else { panic!() };
    for jail in host::jails(daemon.state()) {
        let read = |parent: &std::path::Path, files: &[&str]| {
            let group = parent.join(jail.file_name().unwrap());
            let text = files.iter().find_map(|file| fs::read_to_string(group.join(file)).ok());
            text.unwrap().split_whitespace().next().unwrap().parse::<u64>().unwrap()
        };
        assert_eq!(read(cpu, &["cpu.max", "cpu.cfs_quota_us"]), 150_000);
        assert_eq!(read(cpu, &["cpu.idle"]), 0, "a pooled VM is promoted");
        assert!(read(memory, &["memory.max", "memory.limit_in_bytes"]) < 1 << 30);
        assert!(read(pids, &["pids.current"]) > 0 && read(pids, &["pids.max"]) == 128);
    }
    if setting("KINDLING_TEST_VMM") == "firecracker" {
        // Upstream advises the first for every release, and the second for the one under test.
        let arguments = daemon.sh(&daemon.new_sandbox().await, "cat /proc/cmdline").await;
        assert!(arguments.contains("no-kvmapf") && arguments.contains("noxsaves"), "{arguments}");
    }
}
