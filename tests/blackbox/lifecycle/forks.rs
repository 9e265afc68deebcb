//! Forks: what children inherit, and what is their own.

use std::collections::BTreeSet;
use std::process::Command;
use std::time::Duration;

use kindling_client::model::{
    CreatePreview, CreateSandbox, Event, Fork, List, RunCommand, Sandbox, State,
};
use rustix::process::Signal;
use serde_json::json;

use super::Counter;
use crate::harness::program::printed;
use crate::harness::{BARE, Daemon, assert_refused, host, repeats};

#[tokio::test]
async fn twenty_children_have_their_own_entropy_names_disks_and_tokens() {
    let daemon = Daemon::start(BARE).await;
    let request = json!({"env": {"WORD": "kept"}, "metadata": {"a": "1", "b": "1"}, "ttl_s": 9999});
    let parent = daemon.create(&serde_json::from_value(request).unwrap()).await.unwrap();
    let mut counter = Counter::start(&daemon, &parent.id).await;
    assert_eq!(counter.next(&daemon).await, 1);
    let preview = CreatePreview { port: 80, ttl_s: None };
    let parents_link = daemon.preview(&parent.id, &preview).await.unwrap().url;
    daemon.pause(&parent.id).await.unwrap();
    tokio::time::sleep(Duration::from_secs(3)).await;

    let count = repeats(20);
    let fork = ["fork", &parent.id, "--count", &count.to_string(), "--metadata", "b=2", "--json"];
    let children: Vec<Sandbox> =
        serde_json::from_str(&printed(&mut daemon.kindling(&fork))).unwrap();
    assert_eq!(daemon.state_of(&parent.id).await, State::Paused);
    let mut draws = BTreeSet::new();
    for child in &children {
        let script = "read -rN 9 -d '' draw < /dev/urandom; printf '%q\\n' \"$draw\"
            echo $(< /etc/machine-id); echo $HOSTNAME $WORD; echo $HOSTNAME > /mine";
        let said = daemon.sh(&child.id, script).await;
        let lines: Vec<_> = said.lines().map(str::to_owned).collect();
        assert_eq!(lines[2], format!("{} kept", child.id));
        draws.extend(lines.into_iter().take(2));
        assert_eq!(
            (child.parent_id.as_ref(), child.expires_at),
            (Some(&parent.id), parent.expires_at)
        );
        assert_eq!(child.metadata.values().collect::<Vec<_>>(), ["1", "2"]);
    }
    assert_eq!(draws.len(), 2 * count);
    let shares_memory = |vmm: &u32| {
        let maps = std::fs::read_to_string(format!("/proc/{vmm}/maps")).unwrap();
        maps.lines()
            .find(|line| line.contains("/memory"))?
            .split_whitespace()
            .nth(4)
            .map(String::from)
    };
    let files: Vec<_> = host::vmms(daemon.state()).iter().filter_map(shares_memory).collect();
    assert!(files.iter().any(|one| files.iter().filter(|it| *it == one).count() == count));
    for Sandbox { id, .. } in &children[..3] {
        assert_eq!(counter.within(id).next(&daemon).await, 2);
        assert_eq!(daemon.sh(id, "sync; echo 3 > /proc/sys/vm/drop_caches; cat /mine").await, *id);
        daemon.assert_clock(id).await;
    }
    assert_eq!(counter.next(&daemon).await, 2);
    daemon.sh(&parent.id, "! test -e /mine").await;

    let (first, second) = (&children[0].id, &children[1].id);
    let link = daemon.preview(first, &preview).await.unwrap().url;
    let open = |link: &str| printed(Command::new("curl").args(["-s", "--noproxy", "*", link]));
    assert!(open(&link).contains("guest_error"));
    for borrowed in [link.replace(first, second), parents_link.replace(&parent.id, second)] {
        assert!(open(&borrowed).contains("unauthorized"));
    }
}

#[tokio::test]
async fn a_fork_makes_all_or_none_and_its_parent_carries_on() {
    let daemon = Daemon::start(&format!("{BARE}limits.sandboxes = 3")).await;
    let id = daemon.new_sandbox().await;
    let mut counter = Counter::start(&daemon, &id).await;
    let fork = async |count| daemon.fork(&id, &Fork { count: Some(count), metadata: None }).await;
    assert_refused(fork(0).await, 400, "limits.fork_count");
    assert_refused(fork(101).await, 400, "limits.fork_count");
    assert_refused(fork(3).await, 429, "limits.sandboxes");

    // One child's VMM is killed as it starts.
    let parents = host::vmms(daemon.state());
    let kill = async {
        loop {
            let vmms = host::vmms(daemon.state());
            if let Some(child) = vmms.into_iter().find(|vmm| !parents.contains(vmm)) {
                return host::signal(child, Signal::KILL);
            }
            tokio::task::yield_now().await;
        }
    };
    assert!(tokio::join!(fork(2), kill).0.is_err());
    assert_eq!(daemon.sandboxes(&[]).await.unwrap().len(), 1);
    daemon.await_vms(1).await;
    assert_eq!(counter.next(&daemon).await, 1);

    // From a suspended parent, twice with one key.
    daemon.suspend(&id).await.unwrap();
    let retry = async || -> Vec<Sandbox> {
        let (path, key) = (format!("/v1/sandboxes/{id}/fork"), [("idempotency-key", "once")]);
        let reply = daemon.send("POST", &path, &key, r#"{"count": 2}"#).await.unwrap();
        reply.success().await.unwrap().json::<List<_>>().await.unwrap().data
    };
    let children = retry().await;
    assert_eq!((retry().await, daemon.state_of(&id).await), (children.clone(), State::Suspended));
    daemon.delete(&id).await.unwrap();
    daemon.await_only_parent_snapshots(1).await;
    assert_eq!(counter.within(&children[1].id).next(&daemon).await, 2);
}

/// Draws random numbers until its guest is renamed. The claim that reseeds a clone also renames it.
const DRAWER: &str = "import os, socket, time
log = os.open('/dev/shm/draws', os.O_WRONLY | os.O_CREAT)
parent = socket.gethostname()
print(flush=True)
while socket.gethostname() == parent:
    os.write(log, os.urandom(8).hex().encode() + b'\\n')
    time.sleep(0.0005)";

async fn assert_none_drew_again(daemon: &Daemon, clones: &[String]) {
    let mut counts = BTreeSet::new();
    for clone in clones {
        counts.insert(daemon.sh(clone, "wc -l < /dev/shm/draws").await);
    }
    assert_eq!(counts.len(), 1, "{counts:?}");
}

#[tokio::test]
async fn no_process_of_a_child_runs_before_its_kernel_is_reseeded() {
    let daemon = Daemon::start(BARE).await;
    let id = daemon.new_sandbox().await;
    let mut drawer =
        daemon.stream(&id, &RunCommand::argv(["python3", "-c", DRAWER])).await.unwrap();
    while !matches!(drawer.next().await.unwrap(), Some(Event::Stdout(_))) {}
    assert_none_drew_again(&daemon, &daemon.children(&id, 4).await).await;
}

#[tokio::test]
async fn a_templates_server_does_not_run_before_its_kernel_is_reseeded() {
    let (daemon, mut clones) = (Daemon::start(BARE).await, Vec::new());
    let (start, ready) = (format!("python3 -c \"{DRAWER}\""), "test -s /dev/shm/draws");
    let request = json!({"name": "app", "dockerfile": "FROM base", "start": start, "ready": ready});
    daemon.built(request).await;
    let create = CreateSandbox { template: Some("app".into()), ..CreateSandbox::default() };
    for _ in 0..4 {
        clones.push(daemon.create(&create).await.unwrap().id);
    }
    assert_none_drew_again(&daemon, &clones).await;
}
