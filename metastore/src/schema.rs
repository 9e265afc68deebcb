//! Creates and migrates the tables. Any number of controls and nodes may do so at once.

use crate::connections::{LONG_TIMEOUT, Lock, query};
use crate::{Error, Metastore, Result};

/// Each comes with the oldest version whose programs can go on after it, so that one which only adds
/// to the tables lets controls and nodes be upgraded one at a time.
const MIGRATIONS: [(&str, i32); 2] =
    [(include_str!("../migrations/1.sql"), 1), (include_str!("../migrations/2.sql"), 1)];

const VERSIONS: &str = "CREATE TABLE IF NOT EXISTS migrations (
    version integer PRIMARY KEY, oldest_reader integer NOT NULL
)";

impl Metastore {
    /// Returns the fleet's id. The first caller founds the fleet, with `new_id` and its `key_check`.
    pub async fn prepare(&self, new_id: &str, key_check: &str) -> Result<String> {
        self.within(LONG_TIMEOUT, async {
            let db = self.lock(&Lock::Schema.exclusive(0)).await?;
            db.batch_execute(VERSIONS).await?;
            let sql =
                "SELECT coalesce(max(version), 0), coalesce(max(oldest_reader), 0) FROM migrations";
            let row = db.query_one(sql, &[]).await?;
            let (version, oldest_reader): (i32, i32) = (row.get(0), row.get(1));
            if oldest_reader > MIGRATIONS.len() as i32 {
                let message =
                    format!("the database has format {version}, and needs a newer kindling");
                return Err(Error::Refused(message));
            }
            for (next, (sql, oldest_reader)) in (1i32..).zip(MIGRATIONS).skip(version as usize) {
                db.batch_execute(sql).await?;
                db.execute("INSERT INTO migrations VALUES ($1, $2)", &[&next, &oldest_reader])
                    .await?;
            }
            let sql = "INSERT INTO fleet (id, key_check) VALUES ($1, $2) ON CONFLICT DO NOTHING";
            query(&db, sql, &[&new_id, &key_check]).await?;
            let fleet = db.query_one("SELECT id, key_check FROM fleet", &[]).await?;
            let id = check_key(&fleet, key_check)?;
            db.commit().await.map(|()| id)
        })
        .await
    }

    /// Like [`Self::prepare`], but it changes nothing. `None` if there is no fleet yet.
    pub async fn fleet_id(&self, key_check: &str) -> Result<Option<String>> {
        if self.query("SELECT WHERE to_regclass('fleet') IS NOT NULL", &[]).await?.is_empty() {
            return Ok(None);
        }
        let rows = self.query("SELECT id, key_check FROM fleet", &[]).await?;
        rows.first().map(|fleet| check_key(fleet, key_check)).transpose()
    }
}

/// Returns the fleet's id.
fn check_key(fleet: &tokio_postgres::Row, key_check: &str) -> Result<String> {
    match fleet.get::<_, &str>(1) == key_check {
        true => Ok(fleet.get(0)),
        false => Err(Error::Refused("KINDLING_FLEET_KEY is not this fleet's key".into())),
    }
}
