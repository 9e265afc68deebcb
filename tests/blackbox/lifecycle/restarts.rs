//! Daemons that stop, die or are upgraded, and hosts that go down.

use std::fs;
use std::path::Path;
use std::process::Command;

use kindling_client::model::{CreatePreview, CreateSandbox, Event, RunCommand, RunOnce, State};
use rustix::process::Signal;

use super::{Counter, is_firecracker};
use crate::harness::program::{outcome, printed};
use crate::harness::volume::Volume;
use crate::harness::{
    BARE, Daemon, assert_refused, drain, eventually, host, is_in_the_rig, setting,
};

#[tokio::test]
async fn a_new_daemon_adopts_vms_with_their_commands_output_and_exits() {
    let mut daemon = Daemon::start("pools.base = 1\nberths = 1").await;
    let mut counters = Vec::new();
    for _ in 0..3 {
        counters.push(Counter::start(&daemon, &daemon.new_sandbox().await).await);
    }
    let [running, paused, suspended] = [0, 1, 2].map(|at| counters[at].sandbox.clone());
    let link =
        daemon.preview(&running, &CreatePreview { port: 80, ttl_s: None }).await.unwrap().url;
    let old_port = daemon.url().rsplit(':').next().unwrap().to_owned();
    let past = daemon.exec(&running, &RunCommand::shell("seq 250000; exit 4")).await.unwrap();

    for (signal, count) in [(Signal::TERM, 1), (Signal::KILL, 2)] {
        daemon.pause(&paused).await.unwrap();
        daemon.suspend(&suspended).await.unwrap();
        let run = RunOnce::join(CreateSandbox::default(), RunCommand::shell("sleep 1000"));
        let _run = daemon.run(&run).await.unwrap();
        // The first half of a character is read before the restart, and the rest comes during it.
        let script = r"printf 'before \xc3'; sleep 8; printf '\xa9'; echo oh >&2; exit 7";
        let mut events = daemon.stream(&running, &RunCommand::shell(script)).await.unwrap();
        let Some(Event::Start(start)) = events.next().await.unwrap() else { panic!("no start") };
        assert!(matches!(events.next().await.unwrap(), Some(Event::Stdout(_))));
        let before = daemon.commands(&running).await.unwrap();
        daemon.end(signal);
        assert!(drain(&mut events).await.is_err());
        if signal == Signal::TERM {
            assert_eq!(host::vmms(daemon.state()).len(), 2);
            // As an upgrade may.
            printed(&mut daemon.kindling(&["setup", "--vmm", &setting("KINDLING_TEST_VMM")]));
        }

        daemon.serve(BARE).await;
        let states = daemon.sandboxes(&[]).await.unwrap().into_iter().map(|it| it.state);
        assert!(states.eq([State::Running, State::Paused, State::Suspended]));
        daemon.await_vms(2).await;
        assert_eq!(daemon.status().await.unwrap().capacity.memory_mib, 1024);
        let mut rest = daemon.attach(&running, &start.id, events.last_id().min(2)).await.unwrap();
        let (stdout, stderr, exit) = drain(&mut rest).await.unwrap();
        assert_eq!((&*stdout, &*stderr, exit.exit_code), ("é".as_bytes(), &b"oh\n"[..], 7));
        let after = daemon.commands(&running).await.unwrap();
        assert!(
            before
                .iter()
                .map(|it| (&it.id, &it.command))
                .eq(after.iter().map(|it| (&it.id, &it.command)))
        );
        assert_eq!((after[0].running, after[1].exit), (true, Some(past.exit)));
        for counter in &mut counters {
            assert_eq!(counter.next(&daemon).await, count);
            daemon.assert_clock(&counter.sandbox).await;
        }
    }
    let kept = daemon.command(&running, &past.id).await.unwrap();
    assert!(kept.truncated && kept.stdout.len() > 900_000 && past.stdout.ends_with(&kept.stdout));
    let link = link.replace(
        &format!(":{old_port}/"),
        &format!(":{}/", daemon.url().rsplit(':').next().unwrap()),
    );
    assert!(
        printed(Command::new("curl").args(["-s", "--noproxy", "*", &link])).contains("guest_error")
    );

    // An adopted VM is watched, and saved, as any other.
    let child = daemon.children(&running, 1).await.remove(0);
    assert_eq!(counters[0].within(&child).next(&daemon).await, 3);
    let adopted = host::vmms(daemon.state())
        .into_iter()
        .filter(|it| !host::children(daemon.pid()).contains(it));
    adopted.for_each(|vmm| host::signal(vmm, Signal::KILL));
    assert!(daemon.await_failure(&running).await.contains("VMM ended"));
}

#[tokio::test]
async fn a_drained_host_and_a_checkpoint_survive_the_end_of_every_vm() {
    let mut daemon = Daemon::start(BARE).await;
    let mut drained = Counter::start(&daemon, &daemon.new_sandbox().await).await;
    assert_eq!(printed(&mut daemon.kindling(&["drain"])), "Suspended: 1. Left: 0.");
    assert_refused(daemon.create(&CreateSandbox::default()).await, 503, "drained");
    assert_refused(daemon.commands(&drained.sandbox).await, 503, "drained");
    assert_eq!(host::jails(daemon.state()).len(), 0);
    printed(&mut daemon.kindling(&["drain", "--undo"]));

    let (id, unsaved) = (daemon.new_sandbox().await, daemon.new_sandbox().await);
    let mut counter = Counter::start(&daemon, &id).await;
    let checkpoint = daemon.saved(&id).await;
    assert_eq!(counter.clone().next(&daemon).await, 1);
    daemon.crash_host().await;

    daemon.serve(BARE).await;
    daemon.await_vms(0).await;
    assert!(daemon.await_failure(&id).await.contains(&checkpoint));
    assert_refused(daemon.exec(&id, &RunCommand::shell("true")).await, 409, &checkpoint);
    assert!(outcome(&mut daemon.kindling(&["wake", &id])).2.contains(&checkpoint));
    assert_eq!((counter.next(&daemon).await, drained.next(&daemon).await), (1, 1));
    assert!(outcome(&mut daemon.kindling(&["wake", &unsaved])).2.contains("host goes down"));
}

#[tokio::test]
async fn what_was_acknowledged_is_on_the_disk_when_the_power_fails() {
    if is_in_the_rig("copying a store takes minutes there") {
        return;
    }
    let volume = Volume::new();
    let mut daemon = Daemon::stopped_on(volume.path());
    // This syncs the copy of the store, as `setup` does its own.
    host::free_mib(volume.path());
    daemon.serve(BARE).await;
    let mut counter = Counter::start(&daemon, &daemon.new_sandbox().await).await;
    let id = counter.sandbox.clone();
    for count in 1..=2 {
        daemon.sh(&id, &format!("echo {count} > /file")).await;
        assert_eq!(counter.next(&daemon).await, count);
        match count {
            1 => drop(daemon.suspend(&id).await.unwrap()),
            _ => drop(daemon.saved(&id).await),
        }
        let written = volume.as_written();
        daemon.crash_host().await;
        volume.go_back_to(written);
        daemon.serve(BARE).await;
        assert_eq!(
            daemon.state_of(&id).await,
            [State::Suspended, State::Failed][count as usize - 1]
        );
        daemon.woken(&id).await;
        let read = "echo 3 > /proc/sys/vm/drop_caches; cat /file";
        assert_eq!(daemon.sh(&id, read).await, count.to_string());
    }
    assert_eq!(counter.next(&daemon).await, 3);
}

#[tokio::test]
async fn a_snapshot_keeps_its_firecracker_through_an_upgrade() {
    let mut daemon = Daemon::start(BARE).await;
    let mut counter = Counter::start(&daemon, &daemon.new_sandbox().await).await;
    let (id, old) = (counter.sandbox.clone(), daemon.status().await.unwrap().vmm_version);
    daemon.suspend(&id).await.unwrap();
    let vmms = daemon.state().join("store/vmm");
    if !is_firecracker() {
        // QEMU is the host's own package, so there is nothing to keep.
        return assert_eq!(fs::read_dir(vmms).unwrap().count(), 0);
    }
    daemon.end(Signal::TERM);
    // The new release is the old one under another number.
    let new = format!("{}9", &old[..old.len() - 1]);
    let renumber = format!(
        "for name in firecracker jailer; do LC_ALL=C sed 's/{}/{new}/g' \"$0/$name\" > $name; done",
        old.replace('.', "[.]")
    );
    let mut shell = Command::new("sh");
    printed(
        shell.current_dir(daemon.state()).args(["-c", &renumber]).arg(vmms.join("firecracker")),
    );
    let mut setup = daemon.kindling(&["setup", "--vmm", "firecracker", "--firecracker"]);
    printed(setup.arg(daemon.state().join("firecracker")));

    daemon.serve(BARE).await;
    assert_eq!(daemon.status().await.unwrap().vmm_version, new);
    let kept = vmms.join(format!("firecracker-{old}"));
    for count in 1..=2 {
        daemon.prune_store().await.unwrap();
        assert_eq!(counter.next(&daemon).await, count);
        let running = format!("/proc/{}/exe", host::vmms(daemon.state())[0]);
        assert!(
            fs::read(Path::new(&running)).unwrap() == fs::read(kept.join("firecracker")).unwrap()
        );
        daemon.suspend(&id).await.unwrap();
    }
    daemon.delete(&id).await.unwrap();
    daemon.await_snapshots(0).await;
    daemon.prune_store().await.unwrap();
    eventually(false, async || kept.exists()).await;
}
