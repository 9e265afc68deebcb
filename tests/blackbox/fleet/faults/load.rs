//! The clients that run during the faults. Each call goes to a control that is picked at random.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use kindling_client::model::{RunCommand, SandboxSpec, State};
use kindling_client::{Client, Error};
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::history::{Call, Entry, NO_REPLY, Outcome};
use crate::fleet::post_once;
use crate::fleet::witness::Witness;
use crate::harness::DEADLINE;
use crate::storage::mounting;

const PATIENCE: Duration = Duration::from_secs(60);

pub struct Load<'a> {
    pub controls: [Client; 2],
    pub witness: &'a Witness,
    pub entries: RefCell<Vec<Entry>>,
    /// Creates that the quota or the volume's writer kept out.
    pub refused_creates: Cell<usize>,
    pub is_over: Cell<bool>,
}

pub struct Worker<'a> {
    load: &'a Load<'a>,
    random: fastrand::Rng,
    sandbox: String,
    value: u64,
    /// The last one that was acknowledged.
    checkpoint: Option<String>,
}

impl<'a> Worker<'a> {
    pub fn new(load: &'a Load<'a>, seed: u64) -> Self {
        let random = fastrand::Rng::with_seed(seed);
        Self { load, random, sandbox: String::new(), value: 0, checkpoint: None }
    }

    /// Keeps one sandbox at a time, and takes it through writes, suspends and checkpoints.
    pub async fn keep_state(mut self) {
        while !self.load.is_over.get() {
            if self.create(self.load.witness.request()).await {
                let reporter = self.load.witness.reporter();
                self.send(async |client, id| client.start(id, &reporter).await).await.ok();
                let rounds = self.random.usize(10..40);
                for _ in 0..rounds {
                    if !self.recover().await || self.load.is_over.get() {
                        break;
                    }
                    self.step().await;
                }
                self.delete().await;
            }
        }
    }

    /// Competes for the last places in the quota, and for the volume.
    pub async fn contend(mut self) {
        while !self.load.is_over.get() {
            let request =
                if self.random.bool() { mounting("work", false) } else { Default::default() };
            if self.create(request).await {
                self.pause(4000).await;
                self.get().await;
                self.delete().await;
            }
            self.pause(2000).await;
        }
    }

    async fn step(&mut self) {
        self.read().await;
        self.write().await;
        match self.random.u8(..4) {
            0 => self.take_checkpoint().await,
            1 | 2 => {
                self.record(|_| Call::Suspend, async |client, id| client.suspend(id).await).await;
                self.pause(6000).await;
            }
            _ => {}
        }
        self.pause(3000).await;
    }

    /// Wakes the sandbox if it has failed. Returns false if it cannot be.
    async fn recover(&mut self) -> bool {
        let began = std::time::Instant::now();
        loop {
            assert!(began.elapsed() < DEADLINE, "{} stays out of reach", self.sandbox);
            match self.get().await {
                Some(State::Failed) => {
                    let request = Default::default();
                    self.record(|_| Call::Wake, async |client, id| client.wake(id, &request).await)
                        .await;
                }
                Some(_) => return true,
                None => {}
            }
            if matches!(self.last_outcome(), Outcome::Refused(..)) {
                return false;
            }
            self.pause(1000).await;
        }
    }

    /// Repeats the create, under one idempotency key, until its outcome is definite.
    async fn create(&mut self, request: SandboxSpec) -> bool {
        let (key, began) = (self.random.u128(..).to_string(), self.load.witness.began.elapsed());
        let (call, body) =
            (Call::Create { writes_volume: request.volumes.is_some() }, json!(request));
        loop {
            match self
                .send(async |client, _| post_once(client, "/v1/sandboxes", &key, &body).await)
                .await
            {
                Ok(created) => {
                    self.sandbox = created["id"].as_str().unwrap().into();
                    self.checkpoint = None;
                    self.note(began, call, Outcome::Done);
                    return true;
                }
                Err(Outcome::Refused(409 | 429, why)) if !why.contains("idempotency") => {
                    self.load.refused_creates.update(|count| count + 1);
                    self.pause(2000).await;
                    return false;
                }
                Err(Outcome::Unknown(why)) => {
                    assert!(
                        self.load.witness.began.elapsed() < began + DEADLINE,
                        "no create: {why}"
                    );
                    self.pause(1000).await;
                }
                Err(outcome) => panic!("a create got {outcome:?}"),
            }
        }
    }

    async fn get(&mut self) -> Option<State> {
        let get = async |client: &Client, id: &str| client.sandbox(id).await.map(|it| it.state);
        self.record(|state| Call::Get(state.copied()), get).await
    }

    async fn read(&mut self) {
        let script = "for file in /value /dev/shm/value; do n=0; read n < $file; echo $n; done";
        let read = async |client: &Client, id: &str| {
            let result = client.exec(id, &RunCommand::shell(script)).await?;
            let values = result.stdout.lines().map(|line| line.parse().unwrap_or(0));
            Ok(values.min().unwrap_or_else(|| panic!("{result:?}")))
        };
        self.record(|value| Call::Read(value.copied()), read).await;
    }

    /// A write that arrives late lowers nothing, and no file is ever empty.
    async fn write(&mut self) {
        self.value += 1;
        let value = self.value;
        let script = format!(
            "for file in /value /dev/shm/value; do
                n=0; read n < $file; ((n > {value})) || echo {value} 1<> $file
            done"
        );
        let write = async |client: &Client, id: &str| {
            let result = client.exec(id, &RunCommand::shell(&script)).await?;
            assert_eq!(result.exit.exit_code, 0, "{result:?}");
            Ok(())
        };
        self.record(|_| Call::Write(value), write).await;
    }

    /// Checks that the last one is still listed, takes a new one, and deletes those that were listed.
    async fn take_checkpoint(&mut self) {
        let last = self.checkpoint.clone();
        let list = async |client: &Client, id: &str| {
            let listed = client.checkpoints(Some(id)).await?;
            Ok(listed.into_iter().map(|it| it.id).collect::<Vec<_>>())
        };
        let has_last = |ids: &Vec<String>| last.iter().all(|last| ids.contains(last));
        let older = self.record(|ids| Call::ListCheckpoints(ids.is_some_and(has_last)), list).await;
        let take =
            async |client: &Client, id: &str| client.checkpoint(id, &Default::default()).await;
        let Some(new) = self.record(|_| Call::Checkpoint, take).await else { return };
        self.checkpoint = Some(new.id);
        for old in older.unwrap_or_default() {
            self.send(async |client, _| client.delete_checkpoint(&old).await).await.ok();
        }
    }

    /// Its checkpoints stay, for the end of the test to delete, only if the calls for them fail.
    async fn delete(&mut self) {
        let began = std::time::Instant::now();
        loop {
            self.record(|_| Call::Delete, async |client, id| client.delete(id).await).await;
            match self.last_outcome() {
                Outcome::Done | Outcome::Refused(404, _) => break,
                outcome => assert!(began.elapsed() < DEADLINE, "no delete: {outcome:?}"),
            }
            self.pause(1000).await;
        }
        let listed = self.send(async |client, id| client.checkpoints(Some(id)).await).await;
        for checkpoint in listed.unwrap_or_default() {
            self.send(async |client, _| client.delete_checkpoint(&checkpoint.id).await).await.ok();
        }
    }

    async fn pause(&mut self, most_ms: u64) {
        sleep(Duration::from_millis(self.random.u64(most_ms / 10..most_ms))).await;
    }

    async fn send<T>(
        &mut self,
        request: impl AsyncFnOnce(&Client, &str) -> Result<T, Error>,
    ) -> Result<T, Outcome> {
        let client = &self.load.controls[self.random.usize(..2)];
        match timeout(PATIENCE, request(client, &self.sandbox)).await {
            Ok(Ok(reply)) => Ok(reply),
            Ok(Err(Error::Refused { status, problem })) => {
                let why = format!("{}: {}", problem.code, problem.message);
                Err(if problem.retryable {
                    Outcome::Unknown(why)
                } else {
                    Outcome::Refused(status, why)
                })
            }
            Ok(Err(error)) => Err(Outcome::Unknown(error.to_string())),
            Err(_) => Err(Outcome::Unknown(NO_REPLY.into())),
        }
    }

    async fn record<T>(
        &mut self,
        call: impl FnOnce(Option<&T>) -> Call,
        request: impl AsyncFnOnce(&Client, &str) -> Result<T, Error>,
    ) -> Option<T> {
        let began = self.load.witness.began.elapsed();
        let result = self.send(request).await;
        let outcome = result.as_ref().err().cloned().unwrap_or(Outcome::Done);
        self.note(began, call(result.as_ref().ok()), outcome);
        result.ok()
    }

    fn note(&self, began: Duration, call: Call, outcome: Outcome) {
        let (time, sandbox) = (began..self.load.witness.began.elapsed(), self.sandbox.clone());
        // The test harness shows this only if the test fails.
        eprintln!("{time:.2?} {sandbox} {call:?} {outcome:?}");
        self.load.entries.borrow_mut().push(Entry { time, sandbox, call, outcome });
    }

    fn last_outcome(&self) -> Outcome {
        let entries = self.load.entries.borrow();
        entries.iter().rfind(|it| it.sandbox == self.sandbox).unwrap().outcome.clone()
    }
}
