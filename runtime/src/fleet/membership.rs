//! What a node does before it opens its host: it registers, and drops what is no longer its own.
//!
//! A local record counts only if PostgreSQL gives it to this node. So the host ends a stale VM, as it
//! ends any that the journal lacks, before that VM has a network again.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use kindling_artifacts::FleetIndex;
use kindling_keys::random_hex;
use kindling_metastore::{Metastore, Ownership, Session};
use kindling_peer::{Credential, Peers};
use kindling_snapfs::{Store, write_private};
use serde::{Deserialize, Serialize};

use super::joining;
use super::lease::Lease;
use crate::config::Config;
use crate::journal::{Change, Journal, SqliteJournal};
use crate::shared_settings::{SettingKind, SharedSettings};
use crate::tenants::Ledger;
use crate::volume_store::VolumeStore;

const FORMAT: u32 = 1;
pub const FIRST_NODE: &str = "first node";
const RETRY: Duration = Duration::from_secs(1);

pub struct NodeOptions {
    pub id: String,
    /// Where controls and other nodes reach it.
    pub address: String,
    /// Whether a host that has data of its own is to bring that into the fleet.
    pub joins: bool,
    pub store: Metastore,
    pub credential: Arc<Credential>,
}

/// A node's ties to its fleet.
pub struct Membership {
    pub(crate) fleet_id: String,
    pub(crate) session: Arc<Session>,
    pub(crate) lease: Arc<Lease>,
    pub(crate) peers: Peers,
    pub(crate) settings: Arc<SharedSettings>,
    pub(crate) ledger: Arc<Ledger>,
    pub(crate) index: Arc<FleetIndex>,
    /// By id: what the node had at its start, and may keep.
    pub(super) owned: HashMap<String, Ownership>,
    pub(super) stored: Stored,
}

/// The file `fleet.json`.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Stored {
    format: u32,
    fleet_id: String,
    node: String,
    state_id: String,
    /// Set until the fleet has all that the host had.
    pub is_joining: bool,
}

impl Stored {
    fn read(path: &Path) -> Result<Option<Self>> {
        if !path.try_exists()? {
            return Ok(None);
        }
        let stored = serde_json::from_slice(&std::fs::read(path)?)
            .ok()
            .filter(|it: &Self| it.format == FORMAT);
        stored
            .map(Some)
            .with_context(|| format!("{} is damaged, or needs a newer kindling", path.display()))
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        write_private(path, &serde_json::to_string(self)?)
    }
}

impl Membership {
    /// It waits for as long as PostgreSQL is down. It blocks at times.
    pub async fn open(store: &Store, config: &Config, options: NodeOptions) -> Result<Self> {
        let NodeOptions { id, address, joins, store: metastore, credential } = options;
        let url = config
            .artifacts
            .as_ref()
            .context("a node needs a bucket; set artifacts.url")?
            .url
            .to_string();
        let (path, peers) = (store.state().membership(), Peers::new(&credential));
        let fleet_id = kindling_peer::enter_fleet(&metastore, &credential).await?;
        let settings =
            SharedSettings::new(metastore.clone(), credential, peers.clone(), id.clone());
        let bucket = agree(&settings, "bucket", url.clone()).await?;
        ensure!(bucket == url, "artifacts.url is {url}, and this fleet's is {bucket}");

        let mut stored = match Stored::read(&path)? {
            Some(stored) => stored,
            None => {
                let is_joining = joining::check(store, &metastore, &settings, joins).await?;
                Stored {
                    format: FORMAT,
                    fleet_id: fleet_id.clone(),
                    node: id.clone(),
                    state_id: random_hex::<8>(),
                    is_joining,
                }
            }
        };
        let shown = store.state().path().display();
        ensure!(
            stored.fleet_id == fleet_id,
            "{shown} belongs to another fleet than this database's"
        );
        ensure!(stored.node == id, "{shown} is that of the node {0}; pass --id {0}", stored.node);
        // A node that registers must be able to prove later that it was this one.
        stored.write(&path)?;
        let session =
            Arc::new(register(&metastore, &stored, &address, config.fleet.lease()).await?);
        // It may have stopped just as its join ended.
        if std::mem::replace(&mut stored.is_joining, session.is_joining) != session.is_joining {
            stored.write(&path)?;
        }
        let lease = Lease::start(session.clone(), config.fleet.lease())?;

        agree(&settings, FIRST_NODE, id).await?;
        take_shared_files(store, &settings, stored.is_joining).await?;
        let owned = drop_stale_records(store, &session, stored.is_joining).await?;
        let (ledger, index) = (Ledger::new(session.clone()), FleetIndex::new(session.clone()));
        Ok(Self { fleet_id, session, lease, peers, settings, ledger, index, owned, stored })
    }
}

/// A host that replaces another under its id must wait until that one is lost.
async fn register(
    store: &Metastore,
    stored: &Stored,
    address: &str,
    lease: Duration,
) -> Result<Session> {
    let (id, mut has_warned) = (&stored.node, false);
    loop {
        if let Some(session) =
            store.register(id, &stored.state_id, address, stored.is_joining).await?
        {
            return Ok(session);
        }
        let other = store.nodes().await?.into_iter().find(|it| it.id == *id);
        if has_warned && other.is_some_and(|it| it.silent_for < RETRY / 2) {
            bail!("another host is running as the node {id}; pass another --id");
        }
        if !std::mem::replace(&mut has_warned, true) {
            tracing::warn!("another host has been the node {id}; waiting until it is lost");
            tokio::time::sleep(lease).await;
        }
        tokio::time::sleep(RETRY).await;
    }
}

/// Returns the fleet's value, which is `own` if this node is the first to ask.
async fn agree(settings: &SharedSettings, name: &str, own: String) -> Result<String> {
    if let Some(value) = settings.get(SettingKind::Fleet, name).await? {
        return Ok(value);
    }
    settings.add(SettingKind::Fleet, name, &own).await?;
    settings
        .get(SettingKind::Fleet, name)
        .await?
        .with_context(|| format!("the fleet has no {name}"))
}

/// All nodes have one CA, so that a guest trusts any gateway, and one key for previews and tokens.
async fn take_shared_files(
    store: &Store,
    settings: &SharedSettings,
    is_joining: bool,
) -> Result<()> {
    let state = store.state();
    kindling_keys::signing_key(&state.preview_key())?;
    kindling_gateway::ensure_authority(&state.authority())?;
    for (name, path) in [("authority", state.authority()), ("preview key", state.preview_key())] {
        let own = std::fs::read_to_string(&path)?;
        let shared = agree(settings, name, own.clone()).await?;
        if shared != own {
            if is_joining {
                tracing::warn!(
                    "the fleet's {name} takes the place of this host's, which stays as *.before-join"
                );
                write_private(&path.with_extension("before-join"), &own)?;
            }
            write_private(&path, &shared)?;
        }
    }
    Ok(())
}

async fn drop_stale_records(
    store: &Store,
    session: &Session,
    is_joining: bool,
) -> Result<HashMap<String, Ownership>> {
    let all = session.store.owned_by(&session.node).await?.into_iter();
    let mut owned: HashMap<_, _> =
        all.filter(|it| !it.is_pending).map(|it| (it.id.clone(), it)).collect();
    let (journal, contents) = SqliteJournal::open(&store.state().journal())?;
    let volumes = VolumeStore::records_in(&store.state().volumes())?;
    let mut kept = HashMap::new();
    // Nothing is taken from a host that joins, so all that it has is still its own.
    let mut is_stale = |id: &dyn ToString| match owned.remove_entry(&id.to_string()) {
        Some((id, row)) => {
            kept.insert(id, row);
            false
        }
        None => !is_joining,
    };
    let mut changes = Vec::new();
    for id in contents.sandboxes.iter().map(|it| it.id).filter(|id| is_stale(id)) {
        tracing::info!(sandbox = %id, "it is no longer this node's");
        changes.push(Change::SandboxDeleted(id));
    }
    let checkpoints = contents.checkpoints.iter().map(|it| it.id).filter(|id| is_stale(id));
    changes.extend(checkpoints.map(Change::CheckpointDeleted));
    let volumes: Vec<_> = volumes.iter().map(|it| it.id).filter(|id| is_stale(id)).collect();
    <dyn Journal>::commit(&journal, changes).await?;
    journal.sync().await?;
    VolumeStore::delete_in(&store.state().volumes(), &volumes)?;
    session.mark_pending(&owned.into_keys().collect::<Vec<_>>()).await?;
    Ok(kept)
}
