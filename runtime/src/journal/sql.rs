//! The journal's tables, and how records are read from and written to them.

use std::str::FromStr;

use anyhow::Result;
use jiff::Timestamp;
use kindling_model::{LifeEventKind, Pairs, State};
use kindling_pool::Bounds;
use rusqlite::{Connection, Row, params};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::records::*;

/// The journal's format is the number of these that have been applied.
pub const MIGRATIONS: [&str; 6] =
    [SCHEMA, TENANTS, LIFECYCLE, REPLIES_AND_EVENTS, POOL_BOUNDS, DISKS];

const SCHEMA: &str = "
    CREATE TABLE sandboxes (
        id TEXT PRIMARY KEY,
        template TEXT NOT NULL,
        from_pool INTEGER NOT NULL,
        metadata_json TEXT NOT NULL,
        created_at_us INTEGER NOT NULL,
        expires_at_us INTEGER,
        failure TEXT
    ) STRICT, WITHOUT ROWID;
    CREATE TABLE pools (template TEXT PRIMARY KEY, size INTEGER NOT NULL) STRICT, WITHOUT ROWID";

const TENANTS: &str = "
    ALTER TABLE sandboxes ADD tenant TEXT NOT NULL DEFAULT 'admin';
    ALTER TABLE sandboxes ADD network_json TEXT NOT NULL DEFAULT '{}';
    ALTER TABLE sandboxes ADD secrets_json TEXT NOT NULL DEFAULT '[]'";

const LIFECYCLE: &str = "
    ALTER TABLE sandboxes ADD parent_id TEXT;
    ALTER TABLE sandboxes ADD idle_timeout_s INTEGER NOT NULL DEFAULT 21600;
    ALTER TABLE sandboxes ADD checkpoint_every_s INTEGER;
    ALTER TABLE sandboxes ADD checkpoint TEXT;
    ALTER TABLE sandboxes ADD details_json TEXT NOT NULL DEFAULT '{}';
    ALTER TABLE sandboxes ADD jail TEXT;
    ALTER TABLE sandboxes ADD snapshot TEXT;
    ALTER TABLE sandboxes ADD is_paused INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE sandboxes ADD rewound_at_us INTEGER;
    CREATE TABLE checkpoints (
        id TEXT PRIMARY KEY,
        about_json TEXT NOT NULL,
        details_json TEXT NOT NULL
    ) STRICT, WITHOUT ROWID";

const REPLIES_AND_EVENTS: &str = "
    CREATE TABLE replies (
        tenant TEXT NOT NULL,
        key_sha256 BLOB NOT NULL,
        request_sha256 BLOB NOT NULL,
        reply_json TEXT NOT NULL,
        UNIQUE (tenant, key_sha256)
    ) STRICT;
    CREATE TABLE events (id INTEGER PRIMARY KEY, event_json TEXT NOT NULL) STRICT;
    CREATE TABLE clean_stop (next_event_id INTEGER) STRICT;
    INSERT INTO clean_stop VALUES (NULL)";

const POOL_BOUNDS: &str = "
    ALTER TABLE pools ADD max_size INTEGER NOT NULL DEFAULT 0;
    UPDATE pools SET max_size = size";

/// From this format on, `details_json` can also have volumes, and an `env` that is sealed.
const DISKS: &str = "ALTER TABLE sandboxes ADD disk TEXT";

/// The column `checkpoints.about_json`.
#[derive(Serialize, Deserialize)]
struct CheckpointJson {
    id: String,
    sandbox_id: String,
    tenant: String,
    template: String,
    rolling: bool,
    metadata: Pairs,
    created_at: Timestamp,
    expires_at: Option<Timestamp>,
    paused_us: u64,
}

/// The column `events.event_json`.
#[derive(Serialize, Deserialize)]
struct EventJson {
    kind: LifeEventKind,
    sandbox_id: String,
    tenant: String,
    state: Option<State>,
    checkpoint: Option<String>,
    message: Option<String>,
    at: Timestamp,
}

pub fn read(db: &Connection) -> Result<Contents> {
    fn all<T>(db: &Connection, table: &str, read: fn(&Row) -> Result<T>) -> Result<Vec<T>> {
        db.prepare(&format!("SELECT * FROM {table}"))?.query_and_then([], read)?.collect()
    }
    let next_event_id: Option<i64> =
        db.query_row("SELECT * FROM clean_stop", [], |row| row.get(0))?;
    // A pool whose name does not parse can never have had a template.
    let pools = all(db, "pools", |row| {
        let (min, max): (u32, u32) = (row.get("size")?, row.get("max_size")?);
        Ok((row.get::<_, String>(0)?, Bounds { min: min as usize, max: max as usize }))
    })?;
    let pools = pools.into_iter().filter_map(|(name, bounds)| Some((name.parse().ok()?, bounds)));
    Ok(Contents {
        sandboxes: all(db, "sandboxes", read_sandbox)?,
        checkpoints: all(db, "checkpoints", read_checkpoint)?,
        pools: pools.collect(),
        replies: all(db, "replies ORDER BY rowid", read_reply)?,
        events: all(db, "events ORDER BY id", read_event)?,
        next_event_id: next_event_id.map(|id| id as u64),
    })
}

fn read_sandbox(row: &Row) -> Result<SandboxRecord> {
    let time = |column| -> Result<_> {
        Ok(row.get::<_, Option<i64>>(column)?.map(Timestamp::from_microsecond).transpose()?)
    };
    let state = match (row.get("failure")?, parse_optional(row.get("snapshot")?)?) {
        (Some(reason), _) => StoredState::Failed(reason),
        (None, Some(snapshot)) => StoredState::Suspended(snapshot),
        (None, None) => {
            StoredState::HasVm { jail: row.get("jail")?, is_paused: row.get("is_paused")? }
        }
    };
    Ok(SandboxRecord {
        id: row.get::<_, String>("id")?.parse()?,
        tenant: row.get::<_, String>("tenant")?.parse()?,
        template: row.get("template")?,
        is_from_pool: row.get("from_pool")?,
        created_at: Timestamp::from_microsecond(row.get("created_at_us")?)?,
        parent_id: parse_optional(row.get("parent_id")?)?,
        secrets: from_json(row, "secrets_json")?,
        settings: Settings {
            metadata: from_json(row, "metadata_json")?,
            network: from_json(row, "network_json")?,
            expires_at: time("expires_at_us")?,
            idle_timeout_s: row.get::<_, i64>("idle_timeout_s")? as u64,
            checkpoint_every_s: row.get::<_, Option<i64>>("checkpoint_every_s")?.map(|s| s as u64),
        },
        details: from_json(row, "details_json")?,
        status: Status {
            state,
            checkpoint: parse_optional(row.get("checkpoint")?)?,
            rolled_back_at: time("rewound_at_us")?,
            disk: parse_optional(row.get("disk")?)?,
        },
    })
}

fn read_checkpoint(row: &Row) -> Result<CheckpointRecord> {
    let about: CheckpointJson = from_json(row, "about_json")?;
    let Details { env, size, volumes, .. } = from_json(row, "details_json")?;
    Ok(CheckpointRecord {
        id: about.id.parse()?,
        sandbox_id: about.sandbox_id.parse()?,
        tenant: about.tenant.parse()?,
        template: about.template,
        is_rolling: about.rolling,
        metadata: about.metadata,
        created_at: about.created_at,
        expires_at: about.expires_at,
        paused_us: about.paused_us,
        env,
        size,
        volumes,
    })
}

fn read_reply(row: &Row) -> Result<ReplyRecord> {
    let (tenant, key_sha256, request_sha256, json): (String, _, _, _) = row.try_into()?;
    Ok(ReplyRecord { tenant: tenant.parse()?, key_sha256, request_sha256, json })
}

fn read_event(row: &Row) -> Result<(u64, EventRecord)> {
    let EventJson { kind, sandbox_id, tenant, state, checkpoint, message, at } =
        from_json(row, "event_json")?;
    let (sandbox_id, tenant) = (sandbox_id.parse()?, tenant.parse()?);
    let checkpoint = parse_optional(checkpoint)?;
    let event = EventRecord { kind, sandbox_id, tenant, state, checkpoint, message, at };
    Ok((row.get::<_, i64>("id")? as u64, event))
}

fn parse_optional<T: FromStr>(text: Option<String>) -> Result<Option<T>, T::Err> {
    text.map(|text| text.parse()).transpose()
}

fn from_json<T: DeserializeOwned>(row: &Row, column: &str) -> Result<T> {
    Ok(serde_json::from_str(&row.get::<_, String>(column)?)?)
}

/// Each change but `EventsSaved` is one statement.
pub fn apply(db: &Connection, change: &Change) -> rusqlite::Result<()> {
    let run =
        |sql, values: &[&dyn rusqlite::ToSql]| db.prepare_cached(sql)?.execute(values).map(drop);
    match change {
        Change::SandboxCreated(record) => run(
            "INSERT INTO sandboxes
                VALUES (?, ?, ?, ?, ?, ?, NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, NULL, 0, NULL, NULL)",
            params![
                record.id.to_string(),
                record.template,
                record.is_from_pool,
                to_json(&record.settings.metadata),
                record.created_at.as_microsecond(),
                record.settings.expires_at.map(Timestamp::as_microsecond),
                record.tenant.as_str(),
                to_json(&record.settings.network),
                to_json(&record.secrets),
                to_text(record.parent_id),
                record.settings.idle_timeout_s as i64,
                record.settings.checkpoint_every_s.map(|s| s as i64),
                to_text(record.status.checkpoint),
                to_json(&record.details),
                record.status.state.jail(),
            ],
        ),
        Change::SettingsChanged(id, settings) => run(
            "UPDATE sandboxes SET metadata_json = ?, network_json = ?, expires_at_us = ?,
                idle_timeout_s = ?, checkpoint_every_s = ? WHERE id = ?",
            params![
                to_json(&settings.metadata),
                to_json(&settings.network),
                settings.expires_at.map(Timestamp::as_microsecond),
                settings.idle_timeout_s as i64,
                settings.checkpoint_every_s.map(|s| s as i64),
                id.to_string(),
            ],
        ),
        Change::SecretsChanged(id, names) => run(
            "UPDATE sandboxes SET secrets_json = ? WHERE id = ?",
            params![to_json(names), id.to_string()],
        ),
        Change::DetailsChanged(id, details) => run(
            "UPDATE sandboxes SET details_json = ? WHERE id = ?",
            params![to_json(details), id.to_string()],
        ),
        Change::StatusChanged(id, Status { state, checkpoint, rolled_back_at, disk }) => run(
            "UPDATE sandboxes SET is_paused = ?, jail = ?, snapshot = ?, failure = ?,
                checkpoint = ?, rewound_at_us = ?, disk = ? WHERE id = ?",
            params![
                state.state() == State::Paused,
                state.jail(),
                to_text(state.snapshot()),
                state.failure(),
                to_text(*checkpoint),
                rolled_back_at.map(Timestamp::as_microsecond),
                to_text(*disk),
                id.to_string(),
            ],
        ),
        Change::VolumesDetached(id) => run(
            r#"UPDATE sandboxes SET details_json = json_replace(details_json, '$.volumes',
                json(replace(details_json -> '$.volumes', '"access":"writer"', '"access":"private"')))
                WHERE id = ?"#,
            params![id.to_string()],
        ),
        Change::SandboxDeleted(id) => {
            run("DELETE FROM sandboxes WHERE id = ?", params![id.to_string()])
        }
        Change::CheckpointCreated(record) => {
            let values =
                params![record.id.to_string(), checkpoint_json(record), details_json(record)];
            run("INSERT INTO checkpoints VALUES (?, ?, ?)", values)
        }
        Change::CheckpointChanged(record) => run(
            "UPDATE checkpoints SET details_json = ? WHERE id = ?",
            params![details_json(record), record.id.to_string()],
        ),
        Change::CheckpointDeleted(id) => {
            run("DELETE FROM checkpoints WHERE id = ?", params![id.to_string()])
        }
        Change::PoolResized(name, Bounds { min, max }) => run(
            "REPLACE INTO pools VALUES (?, ?, ?)",
            params![name.to_string(), *min as i64, *max as i64],
        ),
        Change::ReplySaved(ReplyRecord { tenant, key_sha256, request_sha256, json }) => run(
            "REPLACE INTO replies VALUES (?, ?, ?, ?)",
            params![tenant.as_str(), key_sha256, request_sha256, json],
        ),
        Change::ReplyForgotten(tenant, key_sha256) => run(
            "DELETE FROM replies WHERE tenant = ? AND key_sha256 = ?",
            params![tenant.as_str(), key_sha256],
        ),
        Change::EventsSaved { events, first_kept } => {
            for (id, event) in events {
                run("REPLACE INTO events VALUES (?, ?)", params![*id as i64, event_json(event)])?;
            }
            run("DELETE FROM events WHERE id < ?", params![*first_kept as i64])
        }
        Change::EventsForgotten(tenant) => {
            run("DELETE FROM events WHERE event_json ->> 'tenant' = ?", params![tenant.as_str()])
        }
        Change::EventsClosed(next_id) => {
            run("UPDATE clean_stop SET next_event_id = ?", params![next_id.map(|id| id as i64)])
        }
    }
}

fn checkpoint_json(record: &CheckpointRecord) -> String {
    to_json(&CheckpointJson {
        id: record.id.to_string(),
        sandbox_id: record.sandbox_id.to_string(),
        tenant: record.tenant.to_string(),
        template: record.template.clone(),
        rolling: record.is_rolling,
        metadata: record.metadata.clone(),
        created_at: record.created_at,
        expires_at: record.expires_at,
        paused_us: record.paused_us,
    })
}

fn details_json(record: &CheckpointRecord) -> String {
    let CheckpointRecord { env, size, volumes, .. } = record.clone();
    to_json(&Details { env, size, volumes, ..Details::default() })
}

fn event_json(event: &EventRecord) -> String {
    let EventRecord { kind, sandbox_id, tenant, state, checkpoint, message, at } = event.clone();
    let (sandbox_id, tenant) = (sandbox_id.to_string(), tenant.to_string());
    let checkpoint = to_text(checkpoint);
    to_json(&EventJson { kind, sandbox_id, tenant, state, checkpoint, message, at })
}

fn to_text(id: Option<impl ToString>) -> Option<String> {
    id.map(|id| id.to_string())
}

fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("records are plain data")
}
