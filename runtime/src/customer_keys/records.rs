//! Stores each tenant's wrapped data key, and how to reach the service that unwraps it.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use jiff::Timestamp;
use kindling_gateway::Gateway;
use kindling_model::{SetCustomerKey, TenantName};
use kindling_snapfs::{Database, open_database};
use rusqlite::{Connection, Row, params};
use serde::{Deserialize, Serialize};

/// `settings` is JSON with the service's credentials, sealed with the key in `secrets.key`.
const SCHEMA: &str = "
    CREATE TABLE customer_keys (
        tenant TEXT PRIMARY KEY,
        settings BLOB NOT NULL,
        wrapped TEXT NOT NULL,
        wrapped_at_us INTEGER NOT NULL
    ) STRICT";

#[derive(Clone, Serialize, Deserialize)]
pub struct KeyRecord {
    pub tenant: TenantName,
    pub settings: SetCustomerKey,
    pub wrapped: String,
    pub wrapped_at: Timestamp,
}

pub struct Records {
    db: Database,
    gateway: Arc<Gateway>,
}

impl Records {
    /// This blocks.
    pub fn open(path: &Path, gateway: Arc<Gateway>) -> Result<(Self, Vec<KeyRecord>)> {
        let db = open_database(path, &[SCHEMA])?;
        // A data key that is wrapped with a retired key must not stay in a free page.
        db.execute_batch("PRAGMA synchronous = FULL; PRAGMA secure_delete = ON")?;
        let read = |row: &Row| -> Result<_> {
            let (tenant, settings, wrapped, wrapped_at_us): (String, Vec<u8>, _, _) =
                row.try_into()?;
            let settings = serde_json::from_slice(
                &gateway.vault().host_key().unseal(&settings, tenant.as_bytes())?,
            )?;
            Ok(KeyRecord {
                tenant: tenant.parse()?,
                settings,
                wrapped,
                wrapped_at: Timestamp::from_microsecond(wrapped_at_us)?,
            })
        };
        let records = db
            .prepare("SELECT * FROM customer_keys")?
            .query_and_then([], read)?
            .collect::<Result<_>>();
        let records = records.with_context(|| {
            format!("cannot open {} with secrets.key; restore that file", path.display())
        })?;
        Ok((Self { db: Database::start("customer-keys", db)?, gateway }, records))
    }

    pub async fn delete(&self, tenant: TenantName) -> Result<()> {
        let delete = move |db: &Connection| {
            db.execute("DELETE FROM customer_keys WHERE tenant = ?", [tenant.as_str()])?;
            let _ = db.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)");
            Ok(())
        };
        self.db.run(delete).await.context("cannot delete the key")
    }

    pub async fn save(
        &self,
        KeyRecord { tenant, settings, wrapped, wrapped_at }: KeyRecord,
    ) -> Result<()> {
        let settings = self
            .gateway
            .vault()
            .host_key()
            .seal(&serde_json::to_vec(&settings)?, tenant.as_str().as_bytes())?;
        let save = move |db: &Connection| {
            let values = params![tenant.as_str(), settings, wrapped, wrapped_at.as_microsecond()];
            db.execute("REPLACE INTO customer_keys VALUES (?, ?, ?, ?)", values)?;
            let _ = db.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)");
            Ok(())
        };
        self.db.run(save).await.context("cannot save the key")
    }
}
