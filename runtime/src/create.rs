//! The create path. A hit makes no process, file or rule, and does not wait for the guest.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kindling_client::model::{CreateSandbox, Sandbox, Source, State};
use kindling_gateway::Owner;
use kindling_pool::Hurry;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;

use crate::directory::Live;
use crate::journal::{Change, Journal};
use crate::request::{self, Order};
use crate::supply::Supply;
use crate::vm::Instance;
use crate::{Caller, Error, Result, Runtime, shard};

/// The longest that a create waits in the queue, and then for memory.
const MAX_WAIT: Duration = Duration::from_secs(120);

/// How long an evicted VM is given to free its memory before another follows.
const EVICTION_GAP: Duration = Duration::from_millis(100);

impl Runtime {
    /// Cancelling it at any point leaves nothing behind.
    pub async fn create(
        self: &Arc<Self>,
        caller: &Caller,
        request: CreateSandbox,
    ) -> Result<(Sandbox, Phases)> {
        let created = self.try_create(caller, request).await;
        let (this, outcome) = (self.clone(), created.as_ref().map_err(Error::code));
        let outcome = outcome.map(|(new, phases)| (new.id.clone(), new.source, phases.clone()));
        // A task runs after this one has written its reply.
        tokio::spawn(async move { this.workshop.metrics.note_create(outcome) });
        created
    }

    async fn try_create(
        self: &Arc<Self>,
        caller: &Caller,
        request: CreateSandbox,
    ) -> Result<(Sandbox, Phases)> {
        let mut phases = Phases::new();
        let mut order = request::order(request, &self.config().limits)?;
        let supply = self.supply(caller, &order.template)?;
        self.workshop.check_store()?;
        self.check_secrets(caller, &order.secrets)?;
        let memory_mib = supply.recipe.shape.memory_mib;
        let ticket =
            self.admission.admit(caller.admit(memory_mib, supply.disk_mib)?, memory_mib)?;
        phases.end("admit");

        let (instance, source) = match supply.take() {
            Some(instance) => (instance, Source::Pool),
            None => (self.miss(&supply, &mut phases).await?, Source::Restore),
        };
        phases.end(if source == Source::Pool { "take" } else { "agent" });

        let (env, policy) = (std::mem::take(&mut order.env), std::mem::take(&mut order.policy));
        let sandbox = describe(&instance, source, caller, order);
        write_down(&self.journal, &sandbox).await?;
        phases.end("journal");

        if let Some(egress) = &instance.egress {
            egress.claim(owner(&sandbox), policy);
        }
        let variables = env.iter().map(|(name, _)| name.clone()).collect();
        instance.claim(env);
        self.enter(
            sandbox.clone(),
            Some(Live { instance, ticket: Some(ticket).into(), variables, supply }),
        );
        phases.end("claim");
        Ok((sandbox, phases))
    }

    async fn miss(&self, supply: &Supply, phases: &mut Phases) -> Result<Instance> {
        let late = |_| Error::Busy(format!("no VM came free in {} s", MAX_WAIT.as_secs()));
        let _turn = timeout(MAX_WAIT, self.admission.turn()).await.map_err(late)??;
        phases.end("queue");
        if let Some(instance) = supply.take() {
            return Ok(instance);
        }
        if let Some(instance) = supply.vms.intercept(shard::current()).await {
            return Ok(instance);
        }
        let memory = self.memory(supply.recipe.shape.memory_mib);
        let memory = timeout(MAX_WAIT, memory).await.map_err(late)?;
        let berth = supply.berth(&Hurry::now()).await?;
        phases.end("berth");
        let instance = supply.restore(berth, memory).await?;
        phases.end("restore");
        instance.await_agent().await.map(|()| instance)
    }

    /// Pools give way: pooled VMs are evicted until the memory is there.
    pub(crate) async fn memory(&self, mib: u32) -> OwnedSemaphorePermit {
        let mut memory = std::pin::pin!(self.admission.memory(mib));
        loop {
            if let Ok(permit) = timeout(EVICTION_GAP, &mut memory).await {
                return permit;
            }
            drop(self.catalog.supplies().iter().find_map(|supply| supply.take()));
        }
    }
}

fn describe(instance: &Instance, source: Source, caller: &Caller, order: Order) -> Sandbox {
    let created_at = crate::now();
    Sandbox {
        id: instance.id.clone(),
        state: State::Running,
        template: order.template,
        source,
        metadata: order.metadata,
        created_at,
        expires_at: order.ttl.and_then(|ttl| created_at.checked_add(ttl).ok()),
        parent_id: None,
        failure: None,
        tenant: caller.tenant().into(),
        network: order.network,
        secrets: order.secrets,
    }
}

fn owner(Sandbox { id, tenant, secrets, .. }: &Sandbox) -> Owner {
    Owner { tenant: tenant.clone(), sandbox: id.clone(), secrets: secrets.clone() }
}

/// Records the sandbox, and takes that back if the caller stops waiting.
async fn write_down(journal: &Journal, sandbox: &Sandbox) -> Result<()> {
    struct Undo<'a>(&'a Journal, &'a str);
    impl Drop for Undo<'_> {
        fn drop(&mut self) {
            self.0.note(Change::Deleted { id: self.1.into() });
        }
    }
    let undo = Undo(journal, &sandbox.id);
    journal.record(Change::Created(sandbox.clone().into())).await?;
    std::mem::forget(undo);
    Ok(())
}

/// How long each step of a create took.
#[derive(Clone)]
pub struct Phases {
    last: Instant,
    ended: Vec<(&'static str, Duration)>,
}

impl Phases {
    fn new() -> Self {
        Self { last: Instant::now(), ended: Vec::with_capacity(7) }
    }

    fn end(&mut self, name: &'static str) {
        let began = std::mem::replace(&mut self.last, Instant::now());
        self.ended.push((name, self.last - began));
    }

    pub fn iter(&self) -> impl Iterator<Item = (&'static str, Duration)> {
        self.ended.iter().copied()
    }
}
