//! Fork: one snapshot of the parent, and then all of its children or none.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use kindling_gateway::Scope;
use kindling_model::{Fork, Sandbox, Source, State};

use super::Newborn;
use super::entry::Turn;
use crate::admission::Ticket;
use crate::journal::{Details, Record};
use crate::snapshot::Loadable;
use crate::tenants::Share;
use crate::vm::new_sandbox_id;
use crate::{Caller, Error, Lease, Result, Runtime, request};

/// A child that has been admitted.
type Embryo = (Record, Share, Ticket);

impl Runtime {
    /// The parent stays in the state that it is in, and the children run. They get `lease`, or
    /// else one like the parent's.
    pub async fn fork(
        self: &Arc<Self>,
        caller: &Caller,
        id: &str,
        fork: Fork,
        lease: Option<Lease>,
    ) -> Result<Vec<Sandbox>> {
        let entry = self.entry(caller, id)?;
        let (_presence, turn, this) = (entry.activity.enter(), entry.turn().await?, self.clone());
        let parent = entry.record();
        let (count, metadata) = request::fork(fork, &parent.sandbox, &self.config().limits)?;
        self.check_secrets_fit(&parent.sandbox, count)?;
        let conceive = |_| {
            let (share, ticket) = self.admit(&entry.owner, parent.details.size, count)?;
            let sandbox = Sandbox {
                id: new_sandbox_id(),
                state: State::Running,
                source: Source::Restore,
                metadata: metadata.clone(),
                created_at: crate::now(),
                parent_id: Some(id.into()),
                checkpoint: None,
                ..parent.sandbox.clone()
            };
            let Details { env, size, lease: inherited, .. } = parent.details.clone();
            let lease = lease.clone().or(inherited);
            Ok((
                Record { sandbox, details: Details { env, size, lease, ..Details::default() } },
                share,
                ticket,
            ))
        };
        let embryos: Vec<Embryo> = (0..count).map(conceive).collect::<Result<_>>()?;
        let scopes: Vec<_> =
            embryos.iter().map(|it| Scope::Sandbox(it.0.sandbox.id.clone())).collect();
        self.operate("fork", async move {
            let outcome = this.fork_now(turn, embryos).await;
            for scope in scopes.into_iter().filter(|scope| this.vault().has(scope, None)) {
                let _ = this.drop_if_orphaned(scope).await;
            }
            outcome
        })
        .await
    }

    async fn fork_now(self: &Arc<Self>, turn: Turn, embryos: Vec<Embryo>) -> Result<Vec<Sandbox>> {
        let (parent, (saved, _)) = (turn.entry.clone(), self.snapshot_of(&turn).await?);
        drop(turn);
        let from = self.inspect(&saved, false).await?;
        let births: Vec<_> =
            embryos.into_iter().map(|it| self.bear(&from, &parent.id, it)).collect();
        let mut children: Vec<_> =
            stream::iter(births).buffered(self.admission.turn_count).try_collect().await?;
        self.write_down(&mut children).await?;
        Ok(children.into_iter().map(|child| self.announce(&parent.owner, child)).collect())
    }

    async fn bear(&self, from: &Loadable, parent: &str, embryo: Embryo) -> Result<Newborn> {
        let (record, share, ticket) = embryo;
        let own = Scope::Sandbox(record.sandbox.id.clone());
        self.vault().copy(&Scope::Sandbox(parent.into()), &own).await?;
        let live = self.revive(from, &record, false).await?;
        *live.ticket.lock() = Some(ticket);
        Ok(Newborn { record, live, share })
    }

    fn check_secrets_fit(&self, Sandbox { id, tenant, .. }: &Sandbox, count: usize) -> Result<()> {
        let more = count * self.vault().count(&Scope::Sandbox(id.clone()));
        let most = self.config().limits.secrets;
        if more > 0 && self.vault().list(Some(tenant)).len() + more > most {
            return Err(Error::Limit(format!(
                "the children need {more} more secrets, and limits.secrets is {most}"
            )));
        }
        Ok(())
    }
}
