//! What every node keeps a copy of, such as tenants, keys, secrets and templates.
//!
//! Changes are committed in the order of their revisions, so a reader that has one has all before it.

use crate::connections::LONG_TIMEOUT;
use crate::{Metastore, Result};

#[derive(Clone)]
pub struct SettingRow {
    pub kind: String,
    pub name: String,
    /// `None` if it has been deleted.
    pub sealed: Option<Vec<u8>>,
    /// `NAME.DIGEST` of an artifact that must stay in the bucket for as long as this value.
    pub manifest: Option<String>,
}

impl Metastore {
    /// Returns false, and changes nothing, if `must_be_new` and there is a value.
    pub async fn put_setting(&self, row: &SettingRow, must_be_new: bool) -> Result<bool> {
        let sql = "WITH next AS (UPDATE fleet SET revision = revision + 1 RETURNING revision)
            INSERT INTO settings SELECT $1, $2, $3, $4, revision FROM next
            ON CONFLICT (kind, name) DO UPDATE SET
                sealed = $3, manifest = $4, revision = excluded.revision, changed_at = now()
            WHERE NOT $5 OR settings.sealed IS NULL
            RETURNING 1";
        let SettingRow { kind, name, sealed, manifest } = row;
        Ok(!self.query(sql, &[kind, name, sealed, manifest, &must_be_new]).await?.is_empty())
    }

    pub async fn setting(&self, kind: &str, name: &str) -> Result<Option<SettingRow>> {
        let sql = "SELECT kind, name, sealed, manifest FROM settings WHERE kind = $1 AND name = $2";
        Ok(self.query(sql, &[&kind, &name]).await?.first().and_then(read))
    }

    /// The fleet's revision, and the rows that have changed since `revision`.
    pub async fn settings_since(&self, revision: i64) -> Result<(i64, Vec<SettingRow>)> {
        let sql = "SELECT kind, name, sealed, manifest, fleet.revision
            FROM fleet LEFT JOIN settings ON settings.revision > $1";
        let rows = match revision {
            0 => self.query_within(LONG_TIMEOUT, sql, &[&revision]).await?,
            _ => self.query(sql, &[&revision]).await?,
        };
        Ok((
            rows.first().map_or(revision, |row| row.get(4)),
            rows.iter().filter_map(read).collect(),
        ))
    }
}

fn read(row: &tokio_postgres::Row) -> Option<SettingRow> {
    let kind = row.get::<_, Option<_>>(0)?;
    Some(SettingRow { kind, name: row.get(1), sealed: row.get(2), manifest: row.get(3) })
}
