//! Upgrades from a released program: what it stored still works, and all that it offered is there.
//!
//! `live` runs the released program, so it needs `make test-upgrade`. `recorded` needs only the
//! fixtures in `tests/releases`.

mod fixtures;
mod live;
mod populate;
mod recorded;
mod replies;
mod surface;

use std::path::Path;

use kindling_client::Client;
use serde_json::Value;

use crate::harness::{Daemon, eventually, setting};

/// The released program, on a copy of the state folder that its own `setup` made.
fn released_daemon() -> Daemon {
    let mut daemon = Daemon::stopped_from(Path::new(&setting("KINDLING_TEST_RELEASE_STATE")));
    daemon.program = setting("KINDLING_TEST_RELEASE_PROGRAM");
    daemon
}

/// A request that must succeed. It is plain JSON, so a change to the client's types hides nothing.
async fn call(client: &Client, route: &str, headers: &[(&str, &str)], body: Value) -> Value {
    let (method, path) = route.split_once(' ').unwrap();
    let body = if body.is_null() { String::new() } else { body.to_string() };
    let reply = client.send(method, path, headers, body).await.unwrap().success().await;
    let reply = reply.unwrap_or_else(|error| panic!("{route}: {error:?}"));
    reply.json().await.unwrap_or_default()
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_else(|| panic!("{value} is not a string")).into()
}

impl Daemon {
    /// The port changes with each start, so a client lasts only as long as one daemon.
    /// A restart changes the daemon's address, so a client lasts only until then.
    pub fn client_with(&self, key: &str) -> Client {
        Client::new(&self.url(), key).unwrap()
    }

    fn keyless_client(&self) -> Client {
        Client::keyless(&self.url()).unwrap()
    }

    /// A new program makes each template's snapshot again, in the background.
    async fn await_templates(&self) {
        eventually(Vec::new(), async || {
            self.templates().await.unwrap().into_iter().filter_map(|it| it.error).collect()
        })
        .await;
    }
}
