//! In a fleet: copies this node's builds to PostgreSQL, and reads those of other nodes from there.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Context;
use jiff::Timestamp;
use kindling_metastore::{BuildRow, Session};
use kindling_model::TenantName;
use kindling_runtime::{Caller, Error, Result};
use tokio_util::sync::CancellationToken;

use crate::build::{Build, BuildRecord, Outcome};

const ABANDONED: &str = "its node stopped, or was lost, before the build was finished";

pub struct SharedBuilds {
    pub session: Arc<Session>,
    /// How many are kept for each tenant.
    pub most: usize,
}

impl SharedBuilds {
    pub async fn put(&self, build: &Build, has_begun: bool) -> Result<()> {
        let (BuildRecord { id, template, tenant, created_at, alias }, outcome) =
            (&build.record, build.outcome.get());
        let row = BuildRow {
            id: id.to_string(),
            tenant: tenant.to_string(),
            template: template.to_string(),
            alias: alias.clone(),
            created_at_us: created_at.as_microsecond(),
            exit_code: outcome.map(|it| it.code.into()),
            error: outcome.and_then(|it| it.error.clone()),
            live_node: None,
            has_begun,
        };
        let log = if outcome.is_some() { build.chunks() } else { Vec::new() };
        Ok(self.session.put_build(&row, &log, self.most).await?)
    }

    /// For a node that starts: stores the outcomes that its last daemon could not, or all of a host
    /// that joins.
    pub async fn catch_up(&self, own: &[Build]) -> Result<()> {
        let rows =
            if own.is_empty() { Vec::new() } else { self.session.store.builds(None).await? };
        let unfinished: HashSet<_> =
            rows.into_iter().filter(|it| it.exit_code.is_none()).map(|it| it.id).collect();
        for build in own {
            if self.session.is_joining || unfinished.contains(&build.record.id.to_string()) {
                self.put(build, true).await?;
            }
        }
        Ok(())
    }

    /// Oldest first, and without their logs.
    pub async fn list(&self, caller: &Caller) -> Result<Vec<Build>> {
        let rows =
            self.session.store.builds(caller.visible_tenant().map(TenantName::as_str)).await?;
        rows.into_iter().map(|row| read(row, Vec::new())).collect()
    }

    /// By its id or its alias. It fails with [`Error::Elsewhere`] while another node runs the build.
    pub async fn find(&self, caller: &Caller, name: &str) -> Result<Option<Arc<Build>>> {
        let (store, tenant) =
            (&self.session.store, caller.visible_tenant().map(TenantName::as_str));
        let Some(row) = store.build(tenant, name).await? else { return Ok(None) };
        if let (None, Some(node)) = (row.exit_code, &row.live_node) {
            return Err(Error::Elsewhere(node.clone()));
        }
        let log = store.build_log(&row.id).await?;
        Ok(Some(read(row, log)?.into()))
    }
}

fn read(row: BuildRow, log: Vec<kindling_metastore::LogChunk>) -> Result<Build> {
    let record = BuildRecord {
        id: row.id.parse()?,
        template: row.template.parse()?,
        tenant: row.tenant.parse()?,
        created_at: Timestamp::from_microsecond(row.created_at_us)
            .context("a build's record is damaged")?,
        alias: row.alias,
    };
    let build = Build::new(record, CancellationToken::new());
    log.into_iter().for_each(|chunk| build.restore_chunk(chunk));
    match (row.exit_code, row.live_node) {
        (Some(code), _) => build.set_outcome(Outcome { code: code as u8, error: row.error }),
        (None, None) => build.end(Outcome::failure(ABANDONED, 1)),
        (None, Some(_)) if row.has_begun => drop(build.deadline.set(Instant::now())),
        (None, Some(_)) => {}
    }
    Ok(build)
}
