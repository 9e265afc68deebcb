//! What all the nodes of a fleet have a copy of. A part that changes one of these stores it here
//! first, and `fleet/settings.rs` applies it on every node.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use anyhow::Context;
use kindling_metastore::{Metastore, SettingRow};
use kindling_peer::protocol::Call;
use kindling_peer::{Credential, Peers};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::Result;

/// A node that takes longer gets a change with its next heartbeat.
const ANNOUNCE_TIMEOUT: Duration = Duration::from_secs(12);

/// In the order in which they are applied, since each may refer to those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SettingKind {
    /// What a node needs before it starts, such as the gateway's CA.
    Fleet,
    Tenant,
    Key,
    Note,
    CustomerKey,
    Secret,
    Pool,
    Template,
}

pub struct SharedSettings {
    store: Metastore,
    credential: Arc<Credential>,
    peers: Peers,
    node: String,
    changes: AtomicU64,
}

/// A setting as it was read.
#[derive(Clone)]
pub struct Setting {
    pub kind: SettingKind,
    pub name: String,
    /// `None` if it is deleted.
    pub json: Option<Vec<u8>>,
    pub manifest: Option<String>,
}

const KINDS: [(SettingKind, &str); 8] = [
    (SettingKind::Fleet, "fleet"),
    (SettingKind::Tenant, "tenant"),
    (SettingKind::Key, "key"),
    (SettingKind::Note, "note"),
    (SettingKind::CustomerKey, "customer key"),
    (SettingKind::Secret, "secret"),
    (SettingKind::Pool, "pool"),
    (SettingKind::Template, "template"),
];

impl SettingKind {
    /// As it is stored.
    pub fn name(self) -> &'static str {
        KINDS.iter().find(|(kind, _)| *kind == self).expect("all are listed").1
    }
}

impl Setting {
    pub fn deleted(kind: SettingKind, name: String) -> Self {
        Self { kind, name, json: None, manifest: None }
    }

    pub fn value<T: DeserializeOwned>(&self) -> anyhow::Result<Option<T>> {
        // The parser's message could quote a secret.
        let parse = |json| serde_json::from_slice(json).ok().context("it needs a newer kindling");
        self.json.as_deref().map(parse).transpose()
    }
}

impl SharedSettings {
    pub fn new(
        store: Metastore,
        credential: Arc<Credential>,
        peers: Peers,
        node: String,
    ) -> Arc<Self> {
        Arc::new(Self { store, credential, peers, node, changes: 0.into() })
    }

    /// `None` deletes it.
    pub async fn put(
        &self,
        kind: SettingKind,
        name: &str,
        value: Option<&impl Serialize>,
    ) -> Result<()> {
        self.store_row(self.row(kind, name, value)?, false).await.map(drop)
    }

    pub async fn delete(&self, kind: SettingKind, name: &str) -> Result<()> {
        self.put(kind, name, None::<&()>).await
    }

    /// Returns false, and changes nothing, if the fleet has this setting.
    pub async fn add(&self, kind: SettingKind, name: &str, value: &impl Serialize) -> Result<bool> {
        self.store_row(self.row(kind, name, Some(value))?, true).await
    }

    pub fn row(
        &self,
        kind: SettingKind,
        name: &str,
        value: Option<&impl Serialize>,
    ) -> Result<SettingRow> {
        let (kind, name) = (kind.name().to_owned(), name.to_owned());
        let seal = |value| {
            let json = serde_json::to_vec(value).expect("a setting is plain data");
            self.credential.sealing().seal(&json, format!("{kind} {name}").as_bytes())
        };
        Ok(SettingRow { sealed: value.map(seal).transpose()?, manifest: None, kind, name })
    }

    pub async fn store_row(&self, row: SettingRow, must_be_new: bool) -> Result<bool> {
        let is_stored = self.store.put_setting(&row, must_be_new).await?;
        self.changes.fetch_add(is_stored.into(), SeqCst);
        Ok(is_stored)
    }

    /// How many changes this node has made.
    pub fn changes(&self) -> u64 {
        self.changes.load(SeqCst)
    }

    /// Returns once the other nodes that answer have applied all changes so far.
    pub async fn announce(&self) {
        let nodes = self.store.nodes().await.unwrap_or_default();
        let others = nodes.iter().filter(|it| it.id != self.node);
        self.peers.tell_all(others, &Call::ApplySettings, ANNOUNCE_TIMEOUT).await;
    }

    pub async fn get<T: DeserializeOwned>(
        &self,
        kind: SettingKind,
        name: &str,
    ) -> Result<Option<T>> {
        let setting = self.store.setting(kind.name(), name).await?.and_then(|row| self.open(row));
        Ok(setting.map(|it| it.value()).transpose()?.flatten())
    }

    /// Also returns the fleet's revision.
    pub async fn since(&self, revision: i64) -> Result<(i64, Vec<Setting>)> {
        let (latest, rows) = self.store.settings_since(revision).await?;
        Ok((latest, rows.into_iter().filter_map(|row| self.open(row)).collect()))
    }

    /// `None` for a kind that only a later release knows.
    fn open(&self, SettingRow { kind, name, sealed, manifest }: SettingRow) -> Option<Setting> {
        let (label, kind) = (format!("{kind} {name}"), KINDS.iter().find(|it| it.1 == kind)?.0);
        let json =
            sealed.map(|it| self.credential.sealing().unseal(&it, label.as_bytes())).transpose();
        let json =
            json.inspect_err(|error| tracing::warn!("the fleet's {label} is ignored: {error}"));
        Some(Setting { kind, name, json: json.ok()?, manifest })
    }
}
