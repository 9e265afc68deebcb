//! A private control: the real program, with new keys.

use std::fs::{self, File};
use std::net::TcpListener;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use kindling_client::Client;
use kindling_client::model::NodeState;
use kindling_loadgen::Token;
use tempfile::TempDir;

use crate::lab::daemon::POLL;
use crate::lab::process::ChildProcess;

/// The longest that there is, so that simulated nodes which sit out a round are not lost. Heartbeats
/// are as frequent as with the default.
pub const LEASE: Duration = Duration::from_secs(600);

const START_TIMEOUT: Duration = Duration::from_secs(120);

pub struct Control {
    pub client: Client,
    pub url: String,
    pub admin_key: String,
    pub fleet_key: String,
    database_url: String,
    child: ChildProcess,
    _folder: TempDir,
}

impl Control {
    pub async fn start(program: &Path, database_url: String) -> Result<Self> {
        let (folder, address) = (TempDir::new()?, Self::free_address()?);
        let (config, log) = (folder.path().join("config.toml"), folder.path().join("log"));
        fs::write(&config, format!("fleet.lease_s = {}\n", LEASE.as_secs()))?;
        let [admin_key, fleet_key] = [(); 2].map(|()| Token::default().text.repeat(2));
        let log_file = File::create(&log)?;
        let mut child = ChildProcess::spawn(program, |command| {
            command.args(["control", "--id", "control", "--listen", &address, "--config"]);
            command.arg(config).envs(variables(&database_url, &fleet_key, &admin_key));
            command.stderr(log_file);
        })?;
        let (url, began) = (format!("http://{address}"), Instant::now());
        let client = Client::new(&url, &admin_key)?;
        let is_ready = async || client.send("GET", "/readyz", &[], "").await?.success().await;
        while is_ready().await.is_err() {
            ensure!(
                child.0.try_wait()?.is_none() && began.elapsed() < START_TIMEOUT,
                "a control did not start: {}",
                fs::read_to_string(&log).unwrap_or_default().trim()
            );
            tokio::time::sleep(POLL).await;
        }
        Ok(Self { client, url, admin_key, fleet_key, database_url, child, _folder: folder })
    }

    pub fn free_address() -> Result<String> {
        Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?.to_string())
    }

    /// What a node of its fleet needs.
    pub fn variables(&self) -> [(&str, &str); 3] {
        variables(&self.database_url, &self.fleet_key, &self.admin_key)
    }

    pub fn pid(&self) -> u32 {
        self.child.0.id()
    }

    /// Whether the control relays requests to a node.
    pub async fn has_ready_node(&self) -> Result<bool> {
        let is_listed = self.client.nodes().await?.iter().any(|it| it.state == NodeState::Ready);
        Ok(is_listed && self.client.status().await.is_ok())
    }
}

fn variables<'a>(url: &'a str, fleet_key: &'a str, key: &'a str) -> [(&'a str, &'a str); 3] {
    [("KINDLING_DATABASE_URL", url), ("KINDLING_FLEET_KEY", fleet_key), ("KINDLING_API_KEY", key)]
}
