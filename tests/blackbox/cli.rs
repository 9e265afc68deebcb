//! The command line, against a running daemon.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::Value;

use crate::harness::internet::Internet;
use crate::harness::program::{assert_fails, outcome, printed};
use crate::harness::{BARE, Daemon, setting};

#[tokio::test]
async fn the_commands_do_a_users_work() {
    let daemon = Daemon::start(BARE).await;
    let text = |arguments: &[&str]| printed(&mut daemon.kindling(arguments));
    let script = r"printf '%s\xff' $WORD; echo oops >&2; exit 5";
    let mut run = daemon.kindling(&["run", "--env", "WORD=a=b", "--", "bash", "-c", script]);
    assert_eq!(outcome(&mut run), (5, b"a=b\xff".to_vec(), "oops\n".into()));

    let id = text(&["create", "--metadata", "job=7"]);
    assert_eq!(text(&["exec", &id, "--user", "user", "--", "id", "-un"]), "user");
    assert_fails(&mut daemon.kindling(&["exec", &id, "absent"]), 127, "absent");
    assert!(text(&["ls"]).lines().any(|line| line.starts_with(&id) && line.ends_with("job=7")));
    let listed: Value = serde_json::from_str(&text(&["ls", "--json"])).unwrap();
    assert_eq!(listed[0]["id"], id);
    assert_fails(&mut daemon.kindling(&["rm", "sb-none", &id]), 1, "sb-none");
    assert_eq!(text(&["ls", "--json"]), "[]");

    text(&["pool", "set", "base", "1"]);
    assert_eq!(serde_json::from_str::<Value>(&text(&["pool", "--json"])).unwrap()[0]["size"], 1);
    assert!(text(&["status"]).contains(&setting("KINDLING_TEST_VMM")));
    assert!(text(&["doctor", "--vmm", &setting("KINDLING_TEST_VMM")]).contains("btrfs"));
    assert_fails(daemon.kindling(&["ls"]).env("KINDLING_API_KEY", "wrong"), 1, "key is wrong");
    // A fleet's key is in no state folder.
    if daemon.controls == 0 {
        let key = fs::metadata(daemon.state().join("api-key")).unwrap();
        assert_eq!(key.permissions().mode() & 0o777, 0o600);
    }
}

#[tokio::test]
async fn the_commands_manage_keys_policy_and_secrets() {
    let internet = Internet::start();
    let daemon = internet.daemon("").await;
    let key = printed(&mut daemon.kindling(&["key", "issue", "acme", "--name", "ci"]));
    for (tenant, said) in
        [("acme", ""), ("acne", "There was no tenant acne, so it has been created.\n")]
    {
        let (status, _, errors) =
            outcome(&mut daemon.kindling(&["tenant", "quota", tenant, "--sandboxes", "3"]));
        assert_eq!((status, &*errors), (0, said));
    }
    let as_tenant = |line: &str| {
        let mut command = daemon.kindling(&line.split(' ').collect::<Vec<_>>());
        command.env("KINDLING_API_KEY", &key);
        command
    };
    let text = |line: &str| printed(&mut as_tenant(line));
    let token = internet.folder().join("token");
    fs::write(&token, "\u{feff}hunter2\r\n\r\n").unwrap();
    printed(as_tenant("secret set api --host allowed.test").stdin(fs::File::open(&token).unwrap()));
    assert!(text("secret ls").contains("tenant:acme  allowed.test"));
    let fetch =
        "run --allow allowed.test,other.test --secret api -- curl -sS https://allowed.test/";
    assert_eq!(text(fetch), "allowed.test got 0 bytes by HTTP/2.0");
    assert_eq!(internet.requests(), ["GET allowed.test/ Bearer hunter2"]);
    let audit = text("audit --secret api --since 1h");
    assert!(audit.contains("allowed.test:443  allowed.test  200"), "{audit}");
    assert!(audit.ends_with("GET / +api"), "{audit}");

    let id = text("create");
    text(&format!("network set {id} --allow * --deny a.test"));
    assert_eq!(text(&format!("network show {id}")), "LIST   RULE\nallow  *\ndeny   a.test");
    let admins = |line: &str| printed(&mut daemon.kindling(&line.split(' ').collect::<Vec<_>>()));
    assert!(admins("ls --tenant acme").contains(&id) && text("ls --tenant acme").contains(&id));
    assert_eq!([admins("ls --tenant acne --json"), text("ls --tenant admin --json")], ["[]", "[]"]);

    let e2bs = id.replace('-', "");
    assert_fails(&mut as_tenant(&format!("exec {e2bs} -- curl -sSf http://a.test/")), 22, "403");
    assert!(text(&format!("audit --sandbox {e2bs}")).contains("a.test"));
    assert_eq!(text(&format!("cp {e2bs}:/proc/sys/kernel/hostname -")), id);
    text(&format!(
        "secret set own --scope sandbox:{e2bs} --host b.test --from-file {}",
        token.display()
    ));
    assert!(text("secret ls").contains(&id));
    let mut events = daemon
        .send("GET", &format!("/v1/events?sandbox={e2bs}"), &[("last-event-id", "0")], "")
        .await
        .unwrap();
    let first = events.piece().await.unwrap().unwrap();
    assert!(str::from_utf8(&first).unwrap().contains("event: created"), "{first:?}");

    assert_fails(&mut as_tenant("exec"), 2, "Usage: kindling exec <ID>");
    assert!(text("tenant").contains("1 of 3") && text("template ls").contains("base"));
    assert_fails(&mut as_tenant("create --allow https://a.test"), 1, "no URL");
    assert_fails(&mut as_tenant("key ls"), 1, "admin key");
    text("secret rm api");
    let keys: Value =
        serde_json::from_str(&printed(&mut daemon.kindling(&["key", "--json"]))).unwrap();
    printed(&mut daemon.kindling(&["key", "revoke", keys[0]["id"].as_str().unwrap()]));
    assert_fails(&mut as_tenant("ls"), 1, "revoked");
}

#[tokio::test]
async fn a_second_daemon_gets_neither_the_state_folder_nor_the_port() {
    let (daemon, other) = (Daemon::start(BARE).await, Daemon::stopped());
    let address = daemon.url().replace("http://", "");
    assert_fails(
        &mut daemon.kindling(&["serve", "--listen", "127.0.0.1:0"]),
        1,
        "another kindling",
    );
    assert_fails(&mut daemon.kindling(&["setup"]), 1, "another kindling");
    assert_fails(&mut other.kindling(&["serve", "--listen", &address]), 1, "already in use");
    let empty = tempfile::tempdir().unwrap();
    assert_fails(other.kindling(&["serve", "--state-dir"]).arg(empty.path()), 1, "kindling setup");
    daemon.health().await.unwrap();
}

#[tokio::test]
async fn the_audit_log_names_the_rule_that_would_allow_ssh() {
    let internet = Internet::start();
    let daemon = internet.daemon("").await;
    let ssh = "run --allow allowed.test -- ssh -o BatchMode=yes git@allowed.test";
    assert_fails(&mut daemon.kindling(&ssh.split(' ').collect::<Vec<_>>()), 255, "reset");
    let audit = printed(&mut daemon.kindling(&["audit"]));
    assert!(audit.contains("add \"allowed.test:22\" to allow it"), "{audit}");
}
