//! Building templates from registries, archives and Dockerfiles, and replacing them.

mod dockerfiles;
mod flaky_registry;
pub mod images;
mod mounts;
mod pulls;
mod registry;
mod stages;
mod versions;

use kindling_client::Client;
use kindling_client::model::{BuildState, CreateSandbox};
use serde_json::{Value, json};

use crate::harness::{Daemon, drain};

/// Returns the log, or the error.
pub async fn build(client: &Client, request: Value) -> Result<String, String> {
    let id =
        client.build_template_with(&serde_json::from_value(request).unwrap()).await.unwrap().id;
    let (log, _, exit) = drain(&mut client.build_log(&id).await.unwrap()).await.unwrap();
    let build = client.build(&id).await.unwrap();
    assert_eq!(build.state == BuildState::Succeeded, exit.exit_code == 0);
    let log = String::from_utf8(log).unwrap();
    // The harness shows this only if the test fails.
    eprintln!("{log}");
    build.error.map_or(Ok(log), Err)
}

impl Daemon {
    pub async fn built(&self, request: Value) -> String {
        build(self, request).await.unwrap()
    }

    async fn assert_build_fails(&self, request: Value, words: &str) {
        let error = build(self, request).await.unwrap_err();
        assert!(error.contains(words), "{error}");
    }

    /// Builds the template `busybox`, which has one program and no distribution.
    pub async fn build_busybox(&self) {
        let tar = self.upload_bytes(images::busybox_root()).await;
        self.built(json!({"name": "busybox", "tar": tar, "memory_mib": 256, "disk_mib": 256}))
            .await;
    }

    pub async fn upload_bytes(&self, bytes: Vec<u8>) -> String {
        let reply = self.send("POST", "/v1/uploads", &[], bytes).await.unwrap();
        reply.json::<Value>().await.unwrap()["id"].as_str().unwrap().into()
    }

    pub async fn sandbox_of(&self, template: &str) -> String {
        let request = CreateSandbox { template: Some(template.into()), ..CreateSandbox::default() };
        self.create(&request).await.unwrap().id
    }
}
