//! The records that this node owns, as its journal and its volumes have them, and which of them
//! PostgreSQL does not have yet. It does no I/O.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use kindling_metastore::{EVENT_GAP, Record, Reply};
use kindling_model::{SandboxId, TenantName};

use super::items::Item;
use crate::journal::{Change, EventRecord, MountAccess, ReplyRecord, SandboxRecord};

/// Older events are dropped while PostgreSQL is down.
const MAX_EVENTS: usize = 8192;

#[derive(Default)]
pub struct Holdings {
    /// That of this node.
    pub platform: String,
    pub held: HashMap<String, Held>,
    /// Another node's records that are being taken over. They are not written until that is done.
    pub arriving: HashSet<String>,
    /// By the id of the volume.
    writers: HashMap<String, SandboxId>,
    pub unwritten: Unwritten,
    events: Vec<EventRecord>,
    has_dropped_events: bool,
}

pub struct Held {
    pub item: Item,
    pub epoch: i64,
    /// That of the node on which its memory was saved.
    pub platform: String,
}

#[derive(Default)]
pub struct Unwritten {
    pub changed: BTreeSet<String>,
    /// With their epochs.
    pub deleted: BTreeMap<String, i64>,
    /// By tenant and key.
    pub replies: BTreeMap<(String, String), Reply>,
}

pub fn reply_row(ReplyRecord { tenant, key_sha256, request_sha256, json }: &ReplyRecord) -> Reply {
    Reply {
        tenant: tenant.to_string(),
        key_sha256: hex::encode(key_sha256),
        request_sha256: hex::encode(request_sha256),
        reply: Some(json.clone()),
    }
}

impl Unwritten {
    /// Takes back what a write that has failed was to store. Later changes stay.
    pub fn restore(&mut self, mut older: Self) {
        self.changed.append(&mut older.changed);
        self.deleted.append(&mut older.deleted);
        older.replies.append(&mut self.replies);
        self.replies = older.replies;
    }
}

impl Holdings {
    /// Takes a change that the journal has committed.
    pub fn apply(&mut self, change: Change) {
        match change {
            Change::SandboxCreated(record) => self.put(Item::Sandbox(record)),
            Change::SecretsChanged(id, names) => self.edit(id, |it| it.secrets = names),
            Change::SettingsChanged(id, settings) => self.edit(id, |it| it.settings = settings),
            Change::DetailsChanged(id, details) => self.edit(id, |it| it.details = details),
            Change::StatusChanged(id, status) => self.edit(id, |it| it.status = status),
            Change::VolumesDetached(id) => {
                self.edit(id, |it| it.details.volumes = it.details.private_volumes())
            }
            Change::SandboxDeleted(id) => self.delete(&id.to_string()),
            Change::CheckpointChanged(record)
                if !self.held.contains_key(&record.id.to_string()) => {}
            Change::CheckpointCreated(record) | Change::CheckpointChanged(record) => {
                self.put(Item::Checkpoint(record));
            }
            Change::CheckpointDeleted(id) => self.delete(&id.to_string()),
            Change::ReplySaved(record) => self.note_reply(reply_row(&record)),
            Change::ReplyForgotten(tenant, key) => self.forget_reply(tenant, key),
            Change::EventsSaved { events, .. } => {
                self.add_events(events.into_iter().map(|it| it.1))
            }
            Change::EventsForgotten(tenant) => self.events.retain(|it| it.tenant != tenant),
            Change::PoolResized(..) | Change::EventsClosed(_) => {}
        }
    }

    fn add_events(&mut self, events: impl IntoIterator<Item = EventRecord>) {
        self.events.extend(events);
        let excess = self.events.len().saturating_sub(MAX_EVENTS);
        self.events.drain(..excess);
        self.has_dropped_events |= excess > 0;
    }

    /// As PostgreSQL stores them.
    pub fn take_events(&mut self) -> Vec<String> {
        let gap = std::mem::take(&mut self.has_dropped_events).then(|| EVENT_GAP.into());
        let events = self.events.drain(..).map(|it| serde_json::json!(it).to_string());
        gap.into_iter().chain(events).collect()
    }

    pub fn put(&mut self, item: Item) {
        let (id, old) = (item.id(), self.take(&item.id()));
        let (epoch, mut platform) =
            old.map_or((1, self.platform.clone()), |it| (it.epoch, it.platform));
        if let Item::Sandbox(record) = &item {
            if record.status.state.jail().is_some() {
                platform = self.platform.clone();
            }
            for volume in written_volumes(record) {
                self.unwritten.changed.insert(volume.clone());
                self.writers.insert(volume, record.id);
            }
        }
        self.unwritten.changed.insert(id.clone());
        self.held.insert(id, Held { item, epoch, platform });
    }

    pub fn delete(&mut self, id: &str) {
        if let Some(old) = self.take(id) {
            self.unwritten.deleted.insert(id.into(), old.epoch);
        }
    }

    /// Forgets a record without deleting its row.
    pub fn take(&mut self, id: &str) -> Option<Held> {
        let old = self.held.remove(id)?;
        if let Item::Sandbox(record) = &old.item {
            for volume in written_volumes(record) {
                self.unwritten.changed.insert(volume.clone());
                self.writers.remove(&volume);
            }
        }
        Some(old)
    }

    /// Whether the node owns the record, and has all of it in place.
    pub fn has(&self, id: &str) -> Option<&Held> {
        self.held.get(id).filter(|_| !self.arriving.contains(id))
    }

    pub fn unit_of(&self, item: &Item) -> String {
        match item {
            Item::Sandbox(it) => it.id.to_string(),
            Item::Checkpoint(it) => it.sandbox_id.to_string(),
            Item::Volume(_) => {
                self.writers.get(&item.id()).map_or_else(|| item.id(), ToString::to_string)
            }
        }
    }

    /// Marks the records whose snapshots are among these artifacts.
    pub fn note_uploads(&mut self, artifacts: &[String]) {
        let ids: HashSet<kindling_model::SnapshotId> =
            artifacts.iter().flat_map(|name| name.parse()).collect();
        if !ids.is_empty() {
            let users = self
                .held
                .iter()
                .filter(|(_, it)| it.item.snapshots().iter().any(|id| ids.contains(id)));
            self.unwritten.changed.extend(users.map(|(id, _)| id.clone()));
        }
    }

    /// `manifest` names an artifact's manifest, if it has one.
    pub fn row(
        &self,
        Held { item, epoch, platform }: &Held,
        manifest: impl Fn(&str) -> Option<String>,
    ) -> Record {
        Record {
            epoch: *epoch,
            unit: self.unit_of(item),
            platform: platform.clone(),
            manifests: item.snapshots().iter().filter_map(|id| manifest(&id.to_string())).collect(),
            ..item.row()
        }
    }

    fn edit(&mut self, id: SandboxId, edit: impl FnOnce(&mut SandboxRecord)) {
        if let Some(Item::Sandbox(mut record)) =
            self.held.get(&id.to_string()).map(|it| it.item.clone())
        {
            edit(&mut record);
            self.put(Item::Sandbox(record));
        }
    }

    fn note_reply(&mut self, reply: Reply) {
        self.unwritten.replies.insert((reply.tenant.clone(), reply.key_sha256.clone()), reply);
    }

    fn forget_reply(&mut self, tenant: TenantName, key_sha256: [u8; 32]) {
        let record =
            ReplyRecord { tenant, key_sha256, request_sha256: [0; 32], json: String::new() };
        self.note_reply(Reply { reply: None, ..reply_row(&record) });
    }
}

fn written_volumes(record: &SandboxRecord) -> impl Iterator<Item = String> {
    let written = record.details.volumes.iter().filter(|it| it.access == MountAccess::Writer);
    written.map(|it| it.volume.to_string())
}

#[cfg(test)]
mod tests {
    use kindling_model::{SnapshotId, VolumeId};

    use super::*;
    use crate::journal::{Details, MountRecord, Status};
    use crate::volume_store::VolumeRecord;

    const SANDBOX: &str = "sb-0101010101010101";
    const VOLUME: &str = "vol-0202020202020202";

    /// A volume, and a sandbox that writes to it.
    fn holdings() -> Holdings {
        let (volume, created_at, name): (VolumeId, _, _) =
            (VOLUME.parse().unwrap(), jiff::Timestamp::UNIX_EPOCH, "v");
        let mount = MountRecord {
            volume,
            name: name.into(),
            path: "/v".into(),
            size_mib: 16,
            access: MountAccess::Writer,
        };
        let mut holdings = Holdings::default();
        holdings.put(Item::Volume(VolumeRecord {
            id: volume,
            tenant: TenantName::admin(),
            name: name.into(),
            size_mib: 16,
            used_mib: 1,
            snapshot: SnapshotId::from_bytes([3; 8]),
            saved_from: None,
            created_at,
        }));
        holdings.apply(Change::SandboxCreated(Box::new(SandboxRecord {
            id: SANDBOX.parse().unwrap(),
            tenant: TenantName::admin(),
            template: "base".into(),
            is_from_pool: true,
            parent_id: None,
            secrets: Vec::new(),
            settings: Default::default(),
            details: Details { volumes: vec![mount], ..Details::default() },
            status: Status::new(None),
            created_at,
        })));
        holdings.unwritten = Unwritten::default();
        holdings
    }

    fn row(holdings: &Holdings, id: &str) -> Record {
        holdings.row(&holdings.held[id], |name| Some(format!("{name}.digest")))
    }

    #[test]
    fn a_volume_moves_with_its_writer_and_only_while_that_writes() {
        let id = SANDBOX.parse().unwrap();
        for end in [Change::VolumesDetached(id), Change::SandboxDeleted(id)] {
            let mut holdings = holdings();
            assert_eq!(row(&holdings, VOLUME).unit, SANDBOX);
            holdings.apply(end);
            assert_eq!(row(&holdings, VOLUME).unit, VOLUME);
            assert!(holdings.unwritten.changed.contains(VOLUME));
        }
    }

    #[test]
    fn a_record_that_has_moved_away_is_neither_written_nor_deleted() {
        let (mut holdings, id) = (holdings(), SANDBOX.parse().unwrap());
        holdings.take(SANDBOX);
        holdings.apply(Change::StatusChanged(id, Status::new(None)));
        holdings.apply(Change::SandboxDeleted(id));
        assert!(holdings.has(SANDBOX).is_none() && holdings.unwritten.deleted.is_empty());
    }

    #[test]
    fn events_that_are_dropped_leave_a_gap() {
        let (mut holdings, kind) = (holdings(), kindling_model::LifeEventKind::Created);
        let event = EventRecord::new(kind, SANDBOX.parse().unwrap(), TenantName::admin());
        for (count, has_gap) in [(MAX_EVENTS + 1, true), (MAX_EVENTS, false)] {
            holdings.add_events(vec![event.clone(); count]);
            let taken = holdings.take_events();
            assert_eq!(taken[0] == EVENT_GAP, has_gap);
            assert_eq!(taken.len(), MAX_EVENTS + usize::from(has_gap));
        }
    }

    #[test]
    fn an_upload_has_its_record_written_again() {
        let mut holdings = holdings();
        holdings.note_uploads(&["template-base=1".into(), "cp-0303030303030303".into()]);
        assert_eq!(holdings.unwritten.changed, [VOLUME.into()].into());
        assert_eq!(row(&holdings, VOLUME).manifests, ["cp-0303030303030303.digest"]);
    }

    /// A fleet's database has rows like these.
    #[test]
    fn a_body_is_stored_as_it_always_has_been() {
        let sandbox = r#"{"sandbox":{"id":"sb-0101010101010101","tenant":"admin","template":"base",
            "is_from_pool":true,"created_at":"1970-01-01T00:00:00Z","parent_id":null,"secrets":[],
            "settings":{"metadata":{},"network":{"allow":[],"deny":[],"passthrough":[]},
            "expires_at":null,"idle_timeout_s":0,"checkpoint_every_s":null},
            "details":{"env":[],"size":{"vcpus":0,"memory_mib":0,"disk_mib":0},"volumes":[
            {"volume":"vol-0202020202020202","name":"v","path":"/v","size_mib":16,"access":"writer"}],
            "is_disposable":false},"status":{"state":{"has_vm":{"jail":null,"is_paused":false}},
            "checkpoint":null,"rolled_back_at":null,"disk":null}}}"#;
        let volume = r#"{"volume":{"id":"vol-0202020202020202","tenant":"admin","name":"v",
            "created_at":"1970-01-01T00:00:00Z","size_mib":16,"used_mib":1,
            "snapshot":"cp-0303030303030303","saved_from":null}}"#;
        for (id, body) in [(SANDBOX, sandbox), (VOLUME, volume)] {
            let stored = Record { body: body.into(), ..Record::default() };
            assert_eq!(Item::of(&stored).unwrap().row().body, row(&holdings(), id).body);
        }
    }
}
