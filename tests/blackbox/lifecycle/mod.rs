//! Sandboxes that last and branch.

mod checkpoints;
mod damage;
mod durability;
mod faults;
mod forks;
mod full_store;
mod restarts;
mod sleep;

use std::path::PathBuf;
use std::time::SystemTime;

use kindling_client::model::{
    CreateCheckpoint, Event, Fork, LifeEventKind, Rollback, RunCommand, State, Wake,
};
use kindling_client::{Client, LifeEvents, Reply};

use crate::harness::{Daemon, eventually, host, setting};

/// A command whose count is only in its memory.
#[derive(Clone)]
pub struct Counter {
    pub sandbox: String,
    command: String,
    last_event: u64,
}

impl Counter {
    pub async fn start(client: &Client, sandbox: &str) -> Self {
        let script = RunCommand::shell("n=0; while read -r _; do echo $((++n)); done");
        let request = RunCommand { interactive: Some(true), ..script };
        let command = client.start(sandbox, &request).await.unwrap().id;
        Self { sandbox: sandbox.into(), command, last_event: 0 }
    }

    /// Each call attaches anew, behind what the last one read.
    pub async fn next(&mut self, client: &Client) -> u32 {
        client.send_input(&self.sandbox, &self.command, b"\n", false).await.unwrap();
        let mut events =
            client.attach(&self.sandbox, &self.command, self.last_event).await.unwrap();
        loop {
            match events.next().await.unwrap().unwrap() {
                Event::Start(_) => {}
                Event::Stdout(line) => {
                    self.last_event = events.last_id();
                    return String::from_utf8(line).unwrap().trim().parse().unwrap();
                }
                event => panic!("{event:?}"),
            }
        }
    }

    /// The same command, as a copy of its sandbox has it.
    pub fn within(&self, sandbox: &str) -> Self {
        Self { sandbox: sandbox.into(), ..self.clone() }
    }
}

pub fn is_firecracker() -> bool {
    setting("KINDLING_TEST_VMM") == "firecracker"
}

pub fn to(checkpoint: &str) -> Rollback {
    Rollback { checkpoint: checkpoint.into(), disk_only: None }
}

pub async fn next_event_id(events: &mut Reply) -> String {
    let mut text = String::new();
    loop {
        text += str::from_utf8(&events.piece().await.unwrap().unwrap()).unwrap();
        if let Some(id) = text.lines().find_map(|line| line.strip_prefix("id: ")) {
            return id.into();
        }
    }
}

pub async fn kinds(events: &mut LifeEvents, count: usize) -> Vec<LifeEventKind> {
    let mut kinds = Vec::new();
    while kinds.len() < count {
        kinds.push(events.next().await.unwrap().unwrap().kind);
    }
    kinds
}

impl Daemon {
    pub async fn state_of(&self, id: &str) -> State {
        self.sandbox(id).await.unwrap().state
    }

    pub async fn woken(&self, id: &str) {
        assert_eq!(self.wake(id, &Wake::default()).await.unwrap().state, State::Running);
    }

    pub async fn children(&self, id: &str, count: usize) -> Vec<String> {
        let children = self.fork(id, &Fork { count: Some(count), metadata: None }).await.unwrap();
        children.into_iter().map(|child| child.id).collect()
    }

    pub async fn saved(&self, id: &str) -> String {
        self.checkpoint(id, &CreateCheckpoint::default()).await.unwrap().id
    }

    /// The guest's time must lie within a second of some moment of the command that reads it.
    pub async fn assert_clock(&self, id: &str) {
        let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
        let before = now();
        let guest: f64 = self.sh(id, "echo $EPOCHREALTIME").await.parse().unwrap();
        assert!((before - 1.0..now() + 1.0).contains(&guest), "it is {} s off", guest - before);
    }

    pub fn snapshots(&self) -> Vec<PathBuf> {
        host::snapshots(self.state())
    }

    pub async fn await_snapshots(&self, count: usize) {
        eventually(count, async || self.snapshots().len()).await;
    }

    /// For when nothing but running VMs is left. In a fleet those keep the `parents` snapshots that
    /// their next uploads build on.
    pub async fn await_only_parent_snapshots(&self, parents: usize) {
        self.await_snapshots(if self.controls > 0 { parents } else { 0 }).await;
    }
}
