//! What a guest may cost its neighbours: memory that it has freed, writes, and disk bandwidth.

use std::time::{Duration, Instant};

use crate::harness::{BARE, Daemon, eventually, host, repeats, setting};

fn anonymous_mib(vmm: u32) -> u64 {
    host::status(vmm, "RssAnon").trim_end_matches("kB").trim().parse::<u64>().unwrap() >> 10
}

#[tokio::test]
async fn freed_memory_goes_back_to_the_host_and_can_be_used_again() {
    if setting("KINDLING_TEST_VMM") == "qemu" {
        return eprintln!("NOT RUN on QEMU, whose guests have no balloon.");
    }
    for backend in &["uffd", "file"][..repeats(2)] {
        let daemon = Daemon::start(&format!("{BARE}memory = '{backend}'")).await;
        let id = daemon.new_sandbox().await;
        let vmm = host::vmms(daemon.state())[0];
        let fill = "cd /dev/shm; head -c 1M /dev/urandom > kept; sha256sum kept > sum
            for _ in $(seq 12); do cat kept; done > part; cat part{,,,,,,,,} > freed";
        daemon.sh(&id, fill).await;
        assert!(anonymous_mib(vmm) > 120);
        daemon.sh(&id, "rm /dev/shm/{part,freed}").await;
        eventually(true, async || anonymous_mib(vmm) < 60).await;

        // This may come while the balloon is still inflated.
        daemon.suspend(&id).await.unwrap();
        let reuse = "cd /dev/shm; sha256sum -c sum; cat kept{,,,} > new; cat kept{,,,} | cmp - new
            until (($(awk '/MemFree/ { print $2 }' /proc/meminfo) > 150000)); do sleep 1; done";
        assert_eq!(daemon.sh(&id, reuse).await, "kept: OK");
    }
}

#[tokio::test]
async fn a_new_sandbox_has_nothing_to_write() {
    let daemon = Daemon::start("pools.base = 1\nberths = 0").await;
    daemon.await_ready(1, 0).await;
    let id = daemon.new_sandbox().await;
    let sectors_written = async |script: &str| {
        let count = "$(awk '{ print $7 }' /sys/block/vda/stat)";
        daemon.sh(&id, &format!("before={count}; {script}; sync; echo $(({count} - before))")).await
    };
    assert_eq!(sectors_written("grep -q $HOSTNAME /etc/hostname || exit").await, "0");
    let edit = "sed -i '1i 192.0.2.1 added' /etc/hosts; getent hosts added >&2 || exit";
    assert_ne!(sectors_written(edit).await, "0", "the count is blind");
    let child = &daemon.children(&id, 1).await[0];
    daemon.sh(child, "getent hosts $HOSTNAME").await;
}

/// The limit is a lower bound on the time, which holds on a host of any speed.
#[tokio::test]
async fn a_disk_is_no_faster_than_its_limit() {
    let daemon = Daemon::start(&format!("{BARE}limits.disk_mib_per_s = 1")).await;
    let id = daemon.new_sandbox().await;
    // A restored Firecracker gets the host's limits a moment after it starts.
    let write = "dd if=/dev/zero of=/large bs=256k count=48 oflag=direct 2>&1";
    eventually(true, async || {
        let began = Instant::now();
        daemon.sh(&id, write).await;
        began.elapsed() > Duration::from_secs(9)
    })
    .await;
}
