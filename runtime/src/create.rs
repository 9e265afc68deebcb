//! The create path. A hit makes no process, file or rule, and does not wait for the guest.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kindling_model::{Sandbox, SandboxSpec, Source};
use kindling_pool::PromotionSignal;
use serde::Serialize;

use crate::request::{self, Order};
use crate::sandbox::{Live, Newborn};
use crate::sizes::SizeRequest;
use crate::supply::Supply;
use crate::vm::{Instance, new_sandbox_id};
use crate::{Caller, Error, Lease, Result, Runtime, shard};

/// Whether a sandbox outlives the daemon.
#[derive(PartialEq)]
pub enum Tenure {
    Lasting,
    /// It lasts too. The term begins when it exists.
    Leased(Lease),
    /// It is for one request, which deletes it.
    Disposable,
}

impl Runtime {
    /// Cancelling it at any point leaves nothing behind.
    pub async fn create(
        self: &Arc<Self>,
        caller: &Caller,
        request: SandboxSpec,
        tenure: Tenure,
    ) -> Result<(Sandbox, Phases)> {
        let created = self.try_create(caller, request, tenure).await;
        let (this, outcome) = (self.clone(), created.as_ref().map_err(Error::code));
        let outcome = outcome.map(|(new, phases)| (new.id.clone(), new.source, phases.clone()));
        // A task runs after this one has written its reply.
        tokio::spawn(async move { this.workshop.metrics.note_create(outcome) });
        created
    }

    async fn try_create(
        self: &Arc<Self>,
        caller: &Caller,
        request: SandboxSpec,
        tenure: Tenure,
    ) -> Result<(Sandbox, Phases)> {
        let mut phases = Phases::new();
        let mut order = request::order(request, tenure, self.config())?;
        let policy = std::mem::take(&mut order.policy);
        let mut new = [match order.checkpoint.clone() {
            None => self.draw(caller, order, &mut phases).await?,
            Some(id) => Box::pin(self.branch(caller, &id, order, &mut phases)).await?,
        }];
        self.write_down(&mut new).await?;
        phases.end("journal");

        let [new] = new;
        new.live.open_network_with(&new.record.sandbox, policy);
        new.live.instance.claim(new.live.env.clone());
        let sandbox = self.announce(caller, new);
        phases.end("claim");
        Ok((sandbox, phases))
    }

    /// From a template.
    async fn draw(
        self: &Arc<Self>,
        caller: &Caller,
        order: Order,
        phases: &mut Phases,
    ) -> Result<Newborn> {
        let mut supply = self.supply(caller, &order.template)?;
        self.check_secrets(caller, &order.secrets)?;
        if order.size != SizeRequest::default() {
            supply = Box::pin(self.supply_of_size(caller, supply, order.size)).await?;
            phases.end("size");
        }
        let (share, ticket) = self.admit(caller, supply.size, 1)?;
        phases.end("admit");

        let (instance, source) = match supply.take() {
            Some(instance) => (instance, Source::Pool),
            None => (self.miss(&supply, phases).await?, Source::Restore),
        };
        phases.end(if source == Source::Pool { "take" } else { "agent" });

        let record = order.record(instance.id.clone(), source, caller, supply.size);
        let live = Live::new(instance, supply.blueprint.clone(), &record);
        *live.ticket.lock() = Some(ticket);
        Ok(Newborn { record, live, share })
    }

    async fn miss(&self, supply: &Supply, phases: &mut Phases) -> Result<Instance> {
        let _turn = self.turn_to_restore().await?;
        phases.end("queue");
        if let Some(instance) = supply.take() {
            return Ok(instance);
        }
        if let Some(instance) = supply.vms.intercept(shard::current()).await {
            return Ok(instance);
        }
        let memory = self.await_memory(supply.size.memory_mib).await?;
        let berth = supply.berth(&PromotionSignal::raised()).await?;
        phases.end("berth");
        let instance = supply.restore(berth, memory).await?;
        phases.end("restore");
        instance.await_agent().await.map(|()| instance)
    }

    /// From a checkpoint, whose variables lie beneath the order's. All else is the order's alone.
    async fn branch(
        &self,
        caller: &Caller,
        id: &str,
        mut order: Order,
        phases: &mut Phases,
    ) -> Result<Newborn> {
        let checkpoint = self.shelf.find(caller, id)?;
        self.check_secrets(caller, &order.secrets)?;
        let size = checkpoint.details.size;
        request::require(order.size.apply_to(size) == size, || {
            "a sandbox from a checkpoint has that checkpoint's size".into()
        })?;
        order.template = checkpoint.about.template.clone();
        order.env = request::lay_over(&checkpoint.details.env, order.env, &self.config().limits)?;
        let (share, ticket) = self.admit(caller, size, 1)?;
        phases.end("admit");

        let from = self.inspect(&checkpoint.saved, order.disk_only).await?;
        let record = order.record(new_sandbox_id(), Source::Restore, caller, size);
        let live = self.revive(&from, &record, false).await?;
        phases.end("restore");
        *live.ticket.lock() = Some(ticket);
        Ok(Newborn { record, live, share })
    }
}

/// How long each step of a create took.
#[derive(Clone, Serialize)]
pub struct Phases {
    #[serde(skip)]
    last: Instant,
    ended: Vec<(&'static str, Duration)>,
}

impl Phases {
    fn new() -> Self {
        Self { last: Instant::now(), ended: Vec::with_capacity(8) }
    }

    fn end(&mut self, name: &'static str) {
        let began = std::mem::replace(&mut self.last, Instant::now());
        self.ended.push((name, self.last - began));
    }

    pub fn iter(&self) -> impl Iterator<Item = (&'static str, Duration)> {
        self.ended.iter().copied()
    }
}
