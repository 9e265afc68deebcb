//! Reading the records of sandboxes, checkpoints and volumes.

use serde::{Deserialize, Serialize};
use tokio_postgres::Row;
use tokio_postgres::types::{Json, ToSql};

use crate::connections::LONG_TIMEOUT;
use crate::{Metastore, Result};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    #[default]
    Sandbox,
    Checkpoint,
    Volume,
}

/// A row of `records`, whose columns `migrations/1.sql` explains.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Record {
    pub id: String,
    pub kind: Kind,
    pub tenant: String,
    pub node: String,
    pub epoch: i64,
    pub is_pending: bool,
    pub unit: String,
    pub cursor: String,
    /// A volume's.
    pub name: Option<String>,
    /// A sandbox's, or `rolling` for such a checkpoint.
    pub state: Option<String>,
    /// A hash of each entry of its metadata.
    pub labels: Vec<String>,
    pub platform: String,
    pub sandboxes: u64,
    pub disk_mib: u64,
    /// `NAME.DIGEST` for each of its snapshots that is in the bucket.
    pub manifests: Vec<String>,
    /// The runtime's own record, as JSON.
    pub body: String,
}

pub struct Ownership {
    pub id: String,
    pub node: String,
    pub epoch: i64,
    pub is_pending: bool,
    pub unit: String,
    pub platform: String,
}

#[derive(Default)]
pub struct Listing {
    pub kind: Kind,
    pub tenant: Option<String>,
    pub state: Option<String>,
    pub unit: Option<String>,
    pub labels: Vec<String>,
    pub after: Option<String>,
    pub is_newest_first: bool,
    pub limit: usize,
}

const OWNERSHIP: &str = "SELECT id, node, epoch, is_pending, unit, platform FROM records";
const WHOLE: &str = "SELECT to_json(records) FROM records";

/// A label that fewer records have than one in this many is looked up in its index.
const ROWS_PER_MATCH: usize = 10;

impl Kind {
    fn as_str(self) -> &'static str {
        match self {
            Self::Sandbox => "sandbox",
            Self::Checkpoint => "checkpoint",
            Self::Volume => "volume",
        }
    }
}

impl Metastore {
    pub async fn owner(&self, id: &str) -> Result<Option<Ownership>> {
        Ok(self.query(&format!("{OWNERSHIP} WHERE id = $1"), &[&id]).await?.first().map(ownership))
    }

    /// Names that no volume of the tenant's has are left out.
    pub async fn volume_owners(&self, tenant: &str, names: &[String]) -> Result<Vec<Ownership>> {
        let sql = format!("{OWNERSHIP} WHERE tenant = $1 AND name = ANY($2) ORDER BY name");
        Ok(self.query(&sql, &[&tenant, &names]).await?.iter().map(ownership).collect())
    }

    pub async fn owned_by(&self, node: &str) -> Result<Vec<Ownership>> {
        let sql = format!("{OWNERSHIP} WHERE node = $1");
        Ok(self.query_within(LONG_TIMEOUT, &sql, &[&node]).await?.iter().map(ownership).collect())
    }

    /// How many volumes, or checkpoints that are not rolling, a tenant has on other nodes.
    pub async fn count_elsewhere(&self, node: &str, tenant: &str, kind: Kind) -> Result<usize> {
        let sql = "SELECT count(*) FROM records
            WHERE tenant = $2 AND kind = $3 AND state IS NULL AND (node <> $1 OR is_pending)";
        Ok(self.query(sql, &[&node, &tenant, &kind.as_str()]).await?[0].get::<_, i64>(0) as usize)
    }

    pub async fn pending_units(&self, node: &str) -> Result<Vec<String>> {
        let sql = "SELECT DISTINCT unit FROM records WHERE node = $1 AND is_pending";
        Ok(self.query(sql, &[&node]).await?.iter().map(|row| row.get(0)).collect())
    }

    pub async fn record(&self, id: &str) -> Result<Option<Record>> {
        Ok(whole(self.query(&format!("{WHOLE} WHERE id = $1"), &[&id]).await?)?.pop())
    }

    pub async fn units(&self, units: &[String]) -> Result<Vec<Record>> {
        let sql = format!("{WHOLE} WHERE unit = ANY($1) ORDER BY cursor");
        whole(self.query(&sql, &[&units]).await?)
    }

    pub async fn list(&self, listing: &Listing) -> Result<Vec<Record>> {
        let Listing { kind, tenant, state, unit, labels, after, is_newest_first, limit } = listing;
        let (order, follows) =
            if *is_newest_first { ("DESC", "cursor <") } else { ("", "cursor >") };
        let (mut sql, limit) =
            (format!("SELECT * FROM records WHERE kind = '{}'", kind.as_str()), *limit as i64);
        let mut values: Vec<&(dyn ToSql + Sync)> = vec![&limit];
        // No stored text has a NUL, which PostgreSQL would refuse.
        let after = after.as_ref().map(|text| text.replace('\0', ""));
        for (test, value) in
            [("tenant =", tenant), ("state =", state), ("unit =", unit), (follows, &after)]
        {
            if let Some(value) = value {
                values.push(value);
                sql += &format!(" AND {test} ${}", values.len());
            }
        }
        // These conditions add nothing, and let the partial indexes be used.
        if state.as_ref().is_some_and(|state| state != "running") {
            sql += " AND state <> 'running'";
        }
        // The page is chosen first, so that only its rows are made into JSON.
        let page = |rows: &str, key: &str| {
            format!("SELECT to_json(page) FROM ({rows} ORDER BY {key} {order} LIMIT $1) page")
        };
        if labels.is_empty() {
            return whole(self.query(&page(&sql, "cursor"), &values).await?);
        }
        values.push(labels);
        let has_labels = format!("labels <> '{{}}' AND labels @> ${}", values.len());
        // The planner takes a rare label for a common one, and would read a large table in order to
        // find it. So only a few rows are read in order. Then `|| ''` leaves it the labels' index.
        let next = format!("{sql} ORDER BY cursor {order} LIMIT $1::bigint * {ROWS_PER_MATCH}");
        let common = page(&format!("SELECT * FROM ({next}) next WHERE {has_labels}"), "cursor");
        let rows = self.query(&common, &values).await?;
        if rows.len() as i64 == limit {
            return whole(rows);
        }
        whole(self.query(&page(&format!("{sql} AND {has_labels}"), "cursor || ''"), &values).await?)
    }
}

fn ownership(row: &Row) -> Ownership {
    Ownership {
        id: row.get(0),
        node: row.get(1),
        epoch: row.get(2),
        is_pending: row.get(3),
        unit: row.get(4),
        platform: row.get(5),
    }
}

fn whole(rows: Vec<Row>) -> Result<Vec<Record>> {
    rows.iter().map(|row| Ok(row.try_get::<_, Json<Record>>(0)?.0)).collect()
}
