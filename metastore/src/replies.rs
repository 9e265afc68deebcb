//! Makes a request with an `Idempotency-Key` run once in the whole fleet.

use serde::Serialize;

use crate::connections::NO_SYNC;
use crate::{Error, Result, Session};

/// The hashes are in hexadecimal.
#[derive(Clone, Debug, Serialize)]
pub struct Reply {
    pub tenant: String,
    pub key_sha256: String,
    pub request_sha256: String,
    pub reply: Option<String>,
}

pub enum Claim {
    /// This node may run the request.
    Granted,
    Answered(String),
    /// The key has answered a different request.
    Conflict,
    /// That node is running the request, or was the last to try.
    HeldBy(String),
}

impl Session {
    /// A claim that has no reply ends when its node forgets it, or is lost.
    pub async fn claim_key(&self, wanted: &Reply) -> Result<Claim> {
        let sql = format!(
            "INSERT INTO replies SELECT $1, $2, $3, $4 FROM {NO_SYNC}
            ON CONFLICT (tenant, key_sha256) DO UPDATE SET request_sha256 = CASE
                WHEN replies.reply IS NULL AND replies.node = $4 THEN $3
                ELSE replies.request_sha256 END
            RETURNING request_sha256 = $3, node, reply"
        );
        let Reply { tenant, key_sha256, request_sha256, .. } = wanted;
        let rows =
            self.store.query(&sql, &[tenant, key_sha256, request_sha256, &self.node]).await?;
        let row = rows.first().ok_or_else(|| Error::Unavailable("it returned no row".into()))?;
        Ok(match (row.get(0), row.get::<_, String>(1), row.get(2)) {
            (true, _, Some(reply)) => Claim::Answered(reply),
            (false, _, Some(_)) => Claim::Conflict,
            (_, node, None) if node == self.node => Claim::Granted,
            (_, node, None) => Claim::HeldBy(node),
        })
    }

    pub(crate) async fn forget_reply(
        &self,
        Reply { tenant, key_sha256, .. }: &Reply,
    ) -> Result<()> {
        let sql = "DELETE FROM replies WHERE tenant = $1 AND key_sha256 = $2 AND node = $3";
        self.store.query(sql, &[tenant, key_sha256, &self.node]).await.map(drop)
    }
}
