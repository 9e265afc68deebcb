//! A guest is an ordinary Linux machine, from any template.

use kindling_client::model::RunCommand;

use crate::harness::{BARE, Daemon};

const WATCH_12000_FOLDERS: &str = r#"python3 -c '
import ctypes, os
libc = ctypes.CDLL(None)
watcher = libc.inotify_init()
def watch(path):
    os.mkdir(path)
    return libc.inotify_add_watch(watcher, path, 0x100)
print(sum(watch(b"/dev/shm/%d" % n) > 0 for n in range(12000)))'"#;

#[tokio::test]
async fn base_has_the_tools_devices_and_limits_that_programs_expect() {
    let daemon = Daemon::start(BARE).await;
    let id = daemon.new_sandbox().await;
    daemon.sh(&id, "type mount adduser patch unzip wget jq less ssh").await;
    // A create has loaded no module but the drivers.
    let modules =
        "echo $(grep -owE '^(tun|overlay|bridge|nf_tables|fuse|loop)' /proc/modules | sort)";
    assert_eq!(daemon.sh(&id, modules).await, "");

    let as_user = "set -e; : <> /dev/net/tun; : <> /dev/fuse; ping -c 1 localhost > /dev/null
        ping -c 1 $(hostname) > /dev/null; echo ordinary | tee /dev/stderr > /dev/shm/file";
    let request = RunCommand { user: Some("user".into()), ..RunCommand::shell(as_user) };
    let result = daemon.exec(&id, &request).await.unwrap();
    assert_eq!((result.exit.exit_code, &*result.stderr), (0, "ordinary\n"));

    let as_root = "set -e; mkdir /{lower,upper,work,both}; ip link add br0 type bridge
        mount -t overlay -o lowerdir=/lower,upperdir=/upper,workdir=/work overlay /both
        truncate -s 1M /disk; losetup --find --show /disk; modprobe nf_tables
        grep -c ' /both overlay ' /etc/mtab; stat -c '%a %G' /dev/{tty,loop-control}";
    assert_eq!(daemon.sh(&id, as_root).await, "/dev/loop0\n1\n666 tty\n660 disk");
    assert!(daemon.sh(&id, modules).await.ends_with("loop nf_tables overlay tun"));
    assert_eq!(daemon.sh(&id, WATCH_12000_FOLDERS).await, "12000");
}

#[tokio::test]
async fn an_image_with_no_modprobe_loads_modules_before_and_after_a_suspend() {
    let daemon = Daemon::start(BARE).await;
    daemon.build_busybox().await;
    let id = daemon.sandbox_of("busybox").await;
    daemon.sh(&id, ": <> /dev/net/tun && test -L /etc/mtab").await;
    daemon.suspend(&id).await.unwrap();
    // A sandbox needs nothing of its template, and that goes for the modules too.
    daemon.delete_template("busybox").await.unwrap();
    let script = "busybox ip link add br0 type bridge && grep -cE '^(tun|bridge) ' /proc/modules";
    assert_eq!(daemon.sh(&id, script).await, "2");
}
