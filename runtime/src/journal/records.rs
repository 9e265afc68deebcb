//! What the journal holds, and its SQL.

use anyhow::Result;
use jiff::Timestamp;
use kindling_model::{Checkpoint, Sandbox, Source, State, Usage};
use rusqlite::{Connection, Row, params};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Lease;

pub const MIGRATIONS: [&str; 3] = [SCHEMA, TENANTS, LIFECYCLE];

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

#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub sandbox: Sandbox,
    pub details: Details,
}

/// What the API does not show.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Details {
    pub env: Vec<(String, String)>,
    pub size: Size,
    pub is_disposable: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lease: Option<Lease>,
    /// Where its VM is, or its snapshot while it is suspended. They have columns of their own.
    #[serde(skip)]
    pub jail: Option<String>,
    #[serde(skip)]
    pub snapshot: Option<String>,
    /// When it last went back to a checkpoint.
    #[serde(skip)]
    pub rewound_at: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Size {
    pub vcpus: u8,
    pub memory_mib: u32,
    pub disk_mib: u32,
}

/// All that a change of phase changes.
#[derive(Clone)]
pub struct Standing {
    pub state: State,
    pub jail: Option<String>,
    pub snapshot: Option<String>,
    pub failure: Option<String>,
    pub checkpoint: Option<String>,
    pub rewound_at: Option<Timestamp>,
}

pub enum Change {
    /// All or none.
    Created(Vec<Record>),
    /// Its labels, its timers and its policy.
    Amended(Box<Sandbox>),
    Detailed(String, Details),
    Moved {
        id: String,
        standing: Standing,
    },
    Deleted {
        id: String,
    },
    Checkpointed(Box<Checkpoint>, Details),
    CheckpointDeleted {
        id: String,
    },
    Resized {
        template: String,
        size: usize,
    },
    /// It only waits for those before it.
    Nothing,
}

/// What the journal held when it was opened.
#[derive(Debug, Default, PartialEq)]
pub struct Contents {
    pub sandboxes: Vec<Record>,
    pub checkpoints: Vec<(Checkpoint, Details)>,
    pub pools: Vec<(String, usize)>,
}

impl Record {
    pub fn stand(&mut self, standing: Standing) {
        let Standing { state, jail, snapshot, failure, checkpoint, rewound_at } = standing;
        let Self { sandbox, details } = self;
        (sandbox.state, sandbox.failure, sandbox.checkpoint) = (state, failure, checkpoint);
        (details.jail, details.snapshot, details.rewound_at) = (jail, snapshot, rewound_at);
    }
}

impl Size {
    /// What a sandbox takes of a quota even while it is suspended.
    pub fn at_rest(self) -> Usage {
        Usage { sandboxes: 1, memory_mib: 0, disk_mib: self.disk_mib.into() }
    }

    /// What a checkpoint takes of a quota.
    pub fn saved(self) -> Usage {
        Usage {
            disk_mib: u64::from(self.disk_mib) + u64::from(self.memory_mib),
            ..Usage::default()
        }
    }
}

pub fn read(db: &Connection) -> Result<Contents> {
    fn all<T>(db: &Connection, table: &str, read: fn(&Row) -> Result<T>) -> Result<Vec<T>> {
        db.prepare(&format!("SELECT * FROM {table}"))?.query_and_then([], read)?.collect()
    }
    Ok(Contents {
        sandboxes: all(db, "sandboxes", record)?,
        checkpoints: all(db, "checkpoints", |row| {
            Ok((parse(row, "about_json")?, parse(row, "details_json")?))
        })?,
        pools: all(db, "pools", |row| Ok((row.get(0)?, row.get::<_, u32>(1)? as usize)))?,
    })
}

fn parse<T: DeserializeOwned>(row: &Row, column: &str) -> Result<T> {
    Ok(serde_json::from_str(&row.get::<_, String>(column)?)?)
}

fn record(row: &Row) -> Result<Record> {
    let (jail, snapshot) = (row.get("jail")?, row.get("snapshot")?);
    let time = |column| -> Result<_> {
        Ok(row.get::<_, Option<i64>>(column)?.map(Timestamp::from_microsecond).transpose()?)
    };
    let details = Details {
        jail,
        snapshot,
        rewound_at: time("rewound_at_us")?,
        ..parse(row, "details_json")?
    };
    let failure: Option<String> = row.get("failure")?;
    let sandbox = Sandbox {
        id: row.get("id")?,
        state: match (&failure, &details.snapshot, row.get("is_paused")?) {
            (Some(_), ..) => State::Failed,
            (_, Some(_), _) => State::Suspended,
            (.., true) => State::Paused,
            (.., false) => State::Running,
        },
        template: row.get("template")?,
        source: if row.get("from_pool")? { Source::Pool } else { Source::Restore },
        metadata: parse(row, "metadata_json")?,
        created_at: Timestamp::from_microsecond(row.get("created_at_us")?)?,
        expires_at: time("expires_at_us")?,
        parent_id: row.get("parent_id")?,
        failure,
        tenant: row.get("tenant")?,
        network: parse(row, "network_json")?,
        secrets: parse(row, "secrets_json")?,
        idle_timeout_s: row.get::<_, i64>("idle_timeout_s")? as u64,
        checkpoint_every_s: row.get::<_, Option<i64>>("checkpoint_every_s")?.map(|s| s as u64),
        checkpoint: row.get("checkpoint")?,
    };
    Ok(Record { sandbox, details })
}

pub fn apply(db: &Connection, change: &Change) -> rusqlite::Result<()> {
    let run =
        |sql, values: &[&dyn rusqlite::ToSql]| db.prepare_cached(sql)?.execute(values).map(drop);
    match change {
        Change::Created(records) => records.iter().try_for_each(|Record { sandbox, details }| {
            run(
                "INSERT INTO sandboxes
                    VALUES (?, ?, ?, ?, ?, ?, NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, NULL, 0, NULL)",
                params![
                    sandbox.id,
                    sandbox.template,
                    sandbox.source == Source::Pool,
                    text(&sandbox.metadata),
                    sandbox.created_at.as_microsecond(),
                    sandbox.expires_at.map(Timestamp::as_microsecond),
                    sandbox.tenant,
                    text(&sandbox.network),
                    text(&sandbox.secrets),
                    sandbox.parent_id,
                    sandbox.idle_timeout_s as i64,
                    sandbox.checkpoint_every_s.map(|s| s as i64),
                    sandbox.checkpoint,
                    text(details),
                    details.jail,
                ],
            )
        }),
        Change::Amended(sandbox) => run(
            "UPDATE sandboxes SET metadata_json = ?, network_json = ?, expires_at_us = ?,
                idle_timeout_s = ?, checkpoint_every_s = ? WHERE id = ?",
            params![
                text(&sandbox.metadata),
                text(&sandbox.network),
                sandbox.expires_at.map(Timestamp::as_microsecond),
                sandbox.idle_timeout_s as i64,
                sandbox.checkpoint_every_s.map(|s| s as i64),
                sandbox.id,
            ],
        ),
        Change::Moved { id, standing } => run(
            "UPDATE sandboxes SET is_paused = ?, jail = ?, snapshot = ?, failure = ?,
                checkpoint = ?, rewound_at_us = ? WHERE id = ?",
            params![
                standing.state == State::Paused,
                standing.jail,
                standing.snapshot,
                standing.failure,
                standing.checkpoint,
                standing.rewound_at.map(Timestamp::as_microsecond),
                id,
            ],
        ),
        Change::Detailed(id, details) => {
            run("UPDATE sandboxes SET details_json = ? WHERE id = ?", params![text(details), id])
        }
        Change::Deleted { id } => run("DELETE FROM sandboxes WHERE id = ?", params![id]),
        Change::Checkpointed(about, details) => run(
            "INSERT INTO checkpoints VALUES (?, ?, ?)",
            params![about.id, text(about), text(details)],
        ),
        Change::CheckpointDeleted { id } => {
            run("DELETE FROM checkpoints WHERE id = ?", params![id])
        }
        Change::Resized { template, size } => {
            run("REPLACE INTO pools VALUES (?, ?)", params![template, *size as i64])
        }
        Change::Nothing => Ok(()),
    }
}

fn text(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("records are plain data")
}
