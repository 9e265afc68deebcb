//! What a control and a node both do to be a part of their fleet.

use std::time::Duration;

use kindling_metastore::{Error, Metastore, Result};

use crate::Credential;

const RETRY: Duration = Duration::from_millis(500);

pub fn heartbeat_period(lease: Duration) -> Duration {
    (lease / 10).min(Duration::from_secs(1))
}

/// Returns the fleet's id, and founds the fleet if the database is empty. It waits for as long as
/// PostgreSQL is down, and fails if a credential is wrong.
pub async fn enter_fleet(store: &Metastore, credential: &Credential) -> Result<String> {
    let mut last_error = None;
    loop {
        match store.prepare(&kindling_keys::random_hex::<8>(), &credential.check()).await {
            Err(Error::Unavailable(why)) => {
                if last_error.replace(why.clone()).as_ref() != Some(&why) {
                    tracing::warn!("waiting for PostgreSQL: {why}");
                }
                tokio::time::sleep(RETRY).await;
            }
            outcome => return outcome,
        }
    }
}
