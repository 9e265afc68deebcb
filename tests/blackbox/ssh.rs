//! `kindling ssh`, by itself and under OpenSSH's clients and rsync.

use std::fs;
use std::process::Command;

use crate::harness::program::printed;
use crate::harness::{BARE, Daemon, is_in_the_rig};

const CONFIG: &str = "ProxyCommand kindling ssh %h
StrictHostKeyChecking no
UserKnownHostsFile /dev/null
LogLevel error
User nobody-here";

const SCRIPT: &str = r#"
ssh="ssh -F config"
$ssh $ID.kindling 'echo $WHO $(id -un) $PWD'
$ssh user@$ID id -un
kindling ssh $ID echo '$WHO' directly </dev/null
$ssh $ID 'echo problem >&2; exit 3' 2>&1 || echo $?
$ssh -tt $ID 'test -t 0 && echo on a terminal' </dev/null | tr -d '\r'

mkdir -p tree/deep && head -c 6000000 /dev/urandom > tree/big && echo text > 'tree/deep/a b' && : > tree/empty
chmod 750 tree/big && touch -d 2020-01-01 tree/big
$ssh $ID cat < tree/big | cmp - tree/big
scp -F config -qrp tree $ID:copied && scp -F config -qrp $ID:copied by-scp
rsync -a -e "$ssh" tree/ $ID:synced && rsync -a -e 'kindling ssh' $ID:synced/ by-rsync
for copy in by-scp by-rsync; do diff -r tree $copy && stat -c '%a %y' $copy/big | cut -c1-14; done
scp -F config -q $ID:absent . 2>/dev/null || echo absent

$ssh $ID 'cd copied/deep; nohup python3 -m http.server 8000 >/dev/null 2>&1 &
    until curl -so /dev/null localhost:8000; do sleep 0.2; done'
printf 'GET /a%%20b HTTP/1.0\r\n\r\n' | $ssh -W localhost:8000 $ID | tail -1
"#;

#[tokio::test]
async fn openssh_scp_and_rsync_work() {
    if is_in_the_rig("it has no OpenSSH client") {
        return;
    }
    let (daemon, folder) = (Daemon::start(BARE).await, tempfile::tempdir().unwrap());
    let id = printed(&mut daemon.kindling(&["create", "--env", "WHO=world"]));
    fs::write(folder.path().join("config"), CONFIG).unwrap();
    let mut script = Command::new("timeout");
    script.args(["300", "bash", "-euo", "pipefail", "-c", SCRIPT]).current_dir(folder.path());
    let output = printed(script.env("ID", id).env("KINDLING_STATE_DIR", daemon.state()));
    let expected = [
        "world root /root",
        "user",
        "world directly",
        "problem",
        "3",
        "on a terminal",
        "750 2020-01-01",
        "750 2020-01-01",
        "absent",
        "text",
    ];
    assert_eq!(output.lines().collect::<Vec<_>>(), expected);
}
