//! Lists the sandboxes, checkpoints and volumes of the whole fleet, from PostgreSQL.

use std::sync::Arc;

use kindling_metastore::{Kind, Listing, Metastore, Record};
use kindling_model::{self as model, List, State};

use super::items::{Item, label, state_name};
use crate::age_index::Page;
use crate::error::Result;
use crate::lifecycle::{
    CheckpointFilter, SandboxDetails, SandboxFilter, explain_failure, recovery_point,
};
use crate::tenants::{Caller, Tenants};

pub struct Pages {
    pub store: Metastore,
    pub tenants: Arc<Tenants>,
}

impl Pages {
    pub async fn sandboxes(
        &self,
        caller: &Caller,
        filter: &SandboxFilter,
        page: &Page,
    ) -> Result<List<SandboxDetails>> {
        let labels = filter.metadata.iter().map(|(key, value)| label(key, value)).collect();
        let listing = Listing {
            kind: Kind::Sandbox,
            state: filter.state.map(state_name),
            tenant: filter.tenant.as_ref().map(ToString::to_string),
            labels,
            ..Listing::default()
        };
        let List { data: rows, next_cursor } = self.page(caller, listing, page).await?;
        let failed = rows.iter().filter(|it| it.state == Some(state_name(State::Failed)));
        let failed: Vec<_> = failed.map(|it| it.id.clone()).collect();
        let related =
            if failed.is_empty() { Vec::new() } else { self.store.units(&failed).await? };
        let related: Vec<_> = related.iter().map(Item::of).collect::<Result<_>>()?;
        let mut data = Vec::new();
        for row in rows {
            let Item::Sandbox(record) = Item::of(&row)? else { continue };
            let mut sandbox = record.describe();
            sandbox.failure = sandbox.failure.map(|reason| {
                let own = related.iter().filter_map(|item| match item {
                    Item::Checkpoint(it) if it.sandbox_id == record.id => Some(&**it),
                    _ => None,
                });
                let own: Vec<_> = own.collect();
                let point = recovery_point(&record.status, &own).map(|at| own[at]);
                explain_failure(reason, record.status.disk.is_some(), point)
            });
            let owner = self.tenants.owner(&record.tenant);
            data.push(SandboxDetails {
                node: Some(row.node),
                ..SandboxDetails::new(*record, sandbox, &owner)
            });
        }
        Ok(List { data, next_cursor })
    }

    pub async fn checkpoints(
        &self,
        caller: &Caller,
        filter: &CheckpointFilter,
        page: &Page,
    ) -> Result<List<model::Checkpoint>> {
        let labels = filter.metadata.iter().map(|(key, value)| label(key, value)).collect();
        let unit = filter.sandbox.map(|id| id.to_string());
        let listing = Listing { kind: Kind::Checkpoint, unit, labels, ..Listing::default() };
        describe(self.page(caller, listing, page).await?, |item, _| match item {
            Item::Checkpoint(it) => Some(it.describe()),
            _ => None,
        })
    }

    pub async fn volumes(&self, caller: &Caller, page: &Page) -> Result<List<model::Volume>> {
        let listing = Listing { kind: Kind::Volume, ..Listing::default() };
        describe(self.page(caller, listing, page).await?, |item, row| match item {
            Item::Volume(it) => {
                Some(it.describe(caller, Some(row.unit.clone()).filter(|unit| *unit != row.id)))
            }
            _ => None,
        })
    }

    async fn page(&self, caller: &Caller, listing: Listing, page: &Page) -> Result<List<Record>> {
        let own = caller.visible_tenant().map(ToString::to_string);
        if own.is_some() && listing.tenant.is_some() && own != listing.tenant {
            return Ok(Vec::new().into());
        }
        let listing = Listing {
            tenant: own.or(listing.tenant),
            after: page.cursor.clone(),
            is_newest_first: page.is_newest_first,
            limit: page.limit + 1,
            ..listing
        };
        let mut data = self.store.list(&listing).await?;
        let has_more = data.len() > page.limit;
        data.truncate(page.limit);
        Ok(List { next_cursor: data.last().filter(|_| has_more).map(|it| it.cursor.clone()), data })
    }
}

fn describe<T>(
    rows: List<Record>,
    describe: impl Fn(Item, &Record) -> Option<T>,
) -> Result<List<T>> {
    let data =
        rows.data.iter().filter_map(|row| Item::of(row).map(|it| describe(it, row)).transpose());
    Ok(List { data: data.collect::<Result<_>>()?, next_cursor: rows.next_cursor })
}
