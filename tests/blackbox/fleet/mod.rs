//! What only a fleet does. Each test has two controls and two nodes, and the daemon that holds them
//! is the client of the first control.

mod credentials;
mod faults;
mod join;
mod losses;
mod moves;
mod operations;
mod outages;
mod placement;
mod shared;
mod witness;

use std::time::{Duration, Instant};

use kindling_client::model::{Drained, SandboxSpec};
use kindling_client::{Client, Error};
use serde_json::Value;

use crate::harness::fleet::{CONTROLS, NODES};
use crate::harness::{BARE, Daemon, eventually, host};

/// For tests that lose a node.
const LEASE: Duration = Duration::from_secs(6);

fn with_short_lease() -> String {
    format!("{BARE}fleet.lease_s = {}\n", LEASE.as_secs())
}

fn other(node: &str) -> &'static str {
    NODES.into_iter().find(|it| *it != node).unwrap()
}

/// The reply to a POST that carries an idempotency key.
async fn post_once(client: &Client, path: &str, key: &str, body: &Value) -> Result<Value, Error> {
    let reply = client.send("POST", path, &[("idempotency-key", key)], body.to_string()).await?;
    reply.success().await?.json().await
}

/// The bound only tells a refusal from a wait for the engine.
#[track_caller]
fn assert_retryable<T>(call: impl Future<Output = Result<T, Error>>) -> impl Future<Output = ()> {
    let (began, caller) = (Instant::now(), std::panic::Location::caller());
    async move {
        match call.await.map(drop) {
            Err(Error::Refused { status: 503, problem }) if problem.retryable => {}
            outcome => panic!("{caller}: not a retryable 503: {outcome:?}"),
        }
        assert!(began.elapsed().as_secs() < 60, "{caller}: it took {:?}", began.elapsed());
    }
}

/// Repeats a call for as long as it gets a retryable refusal.
async fn retried<T>(mut call: impl AsyncFnMut() -> Result<T, Error>) -> T {
    let mut result = None;
    eventually(None, async || match call().await {
        Err(Error::Refused { problem, .. }) if problem.retryable => Some(problem.message),
        outcome => {
            result = Some(outcome.unwrap());
            None
        }
    })
    .await;
    result.unwrap()
}

impl Daemon {
    fn second_control(&self) -> Client {
        self.fleet().client(CONTROLS[1])
    }

    /// A client of each control, with a new key of this tenant.
    async fn tenant_clients(&self, tenant: &str) -> [Client; 2] {
        let key = self.key_for(tenant).await;
        CONTROLS.map(|control| Client::new(&self.fleet().url(control), &key).unwrap())
    }

    async fn node_of(&self, id: &str) -> String {
        let reply = self.send("GET", &format!("/v1/sandboxes/{id}"), &[], "").await.unwrap();
        let sandbox: Value = reply.success().await.unwrap().json().await.unwrap();
        sandbox["node"].as_str().unwrap_or_else(|| panic!("no node in {sandbox}")).into()
    }

    /// Creates sandboxes until one lands on the node, and deletes the others.
    async fn sandbox_on(&self, node: &str, client: &Client, request: &SandboxSpec) -> String {
        let mut elsewhere = Vec::new();
        loop {
            let id = client.create_with(request).await.unwrap().id;
            if self.node_of(&id).await == node {
                for id in elsewhere {
                    self.delete(String::as_str(&id)).await.unwrap();
                }
                return id;
            }
            elsewhere.push(id);
            assert!(elsewhere.len() < 10, "no create is placed on {node}");
        }
    }

    async fn sandbox_on_each_node(&self, client: &Client, request: &SandboxSpec) -> [String; 2] {
        let first = self.sandbox_on(NODES[0], client, request).await;
        [first, self.sandbox_on(NODES[1], client, request).await]
    }

    /// Returns how many sandboxes it moved.
    async fn drain_whole(&self, node: &str) -> usize {
        let reply = self.send("POST", &format!("/v1/nodes/{node}/drain"), &[], "").await.unwrap();
        let drained: Drained = reply.success().await.unwrap().json().await.unwrap();
        assert!(drained.failures.is_empty(), "{drained:?}");
        drained.suspended
    }

    async fn undo_drain(&self, node: &str) {
        let reply = self.send("DELETE", &format!("/v1/nodes/{node}/drain"), &[], "").await;
        reply.unwrap().success().await.unwrap();
        self.fleet().await_state(node, "ready").await;
    }

    /// Cuts a node's power, and waits until the controls have noticed.
    async fn lose(&mut self, node: &str) {
        self.fleet_mut().power_off(node).await;
        self.fleet().await_state(node, "lost").await;
    }

    fn vms_on(&self, node: &str) -> usize {
        host::vmms(self.fleet().state(node)).len()
    }

    /// The objects in the bucket, once `base` is there and nothing has changed for two seconds.
    async fn settled_objects(&self) -> Vec<String> {
        let mut last = Vec::new();
        eventually(true, async || {
            tokio::time::sleep(Duration::from_secs(2)).await;
            let now = self.fleet().minio.names().await;
            std::mem::replace(&mut last, now) == last
                && last.iter().any(|it| it.contains("/manifests/"))
        })
        .await;
        last
    }

    /// Waits until the bucket has exactly these objects.
    async fn await_objects(&self, expected: &[String]) {
        eventually((0, None, None), async || {
            let names = self.fleet().minio.names().await;
            let extra: Vec<_> =
                names.iter().filter(|it| expected.binary_search(it).is_err()).collect();
            let missing = expected.iter().find(|it| names.binary_search(it).is_err());
            (extra.len(), extra.last().map(|it| it.to_string()), missing)
        })
        .await;
    }
}
