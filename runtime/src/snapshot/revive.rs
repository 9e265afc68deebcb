//! Starts a VM from a sandbox's snapshot: for a wake, a rollback, a fork or a create.

use std::sync::Arc;
use std::time::Duration;

use kindling_model::Sandbox;
use kindling_pool::PromotionSignal;
use kindling_snapfs::pages::Paging;
use kindling_vmm::{Kind, Memory, Origin, Priority, Program, Purpose};
use tokio::time::timeout;

use super::manifest::{Manifest, Needs};
use super::{Blueprint, Saved};
use crate::journal::Record;
use crate::sandbox::Live;
use crate::template::{BOOT_TIMEOUT, BootSpec, boot_files};
use crate::vm::Instance;
use crate::workshop::Berth;
use crate::{Error, Result, Runtime};

const DISK_REMEDY: &str = "`disk_only` boots from its disk, without its processes";

/// The guest is a tenant's, and may never answer. It holds up other restores only for this long.
const TURN_TO_ANSWER: Duration = Duration::from_secs(5);

/// A snapshot that is whole, and that this host has what it takes to start from.
pub struct Loadable {
    saved: Arc<Saved>,
    blueprint: Arc<Blueprint>,
    /// None, if only its disk is to be used.
    program: Option<Program>,
    has_working_set: bool,
}

impl Runtime {
    /// Whatever it finds, it changes nothing.
    pub(crate) async fn inspect(&self, saved: &Arc<Saved>, disk_only: bool) -> Result<Loadable> {
        let (saved, cpu) = (saved.clone(), self.cpu.clone());
        let inspect = move || {
            let (own, files) = (saved.workshop.program(), &saved.files);
            let unusable = |words| Error::Unusable(format!("the snapshot {} {words}", saved.id));
            let manifest = Manifest::read(files)
                .map_err(|error| unusable(format!("cannot be used: {error:#}")))?;
            let mut blueprint = manifest.blueprint.clone();
            let program = if disk_only {
                blueprint.platform = Needs::of(own, &cpu);
                None
            } else {
                let found = manifest.check_memory(files).and_then(|()| {
                    blueprint.platform.program(own, &cpu, &saved.workshop.store.vmm_dir())
                });
                let explain = |e| unusable(format!("cannot be loaded: {e:#}; {DISK_REMEDY}"));
                Some(found.map_err(explain)?)
            };
            let has_working_set = files.working_set.exists();
            Ok(Loadable { saved, blueprint: blueprint.into(), program, has_working_set })
        };
        self.workshop.workers.call(inspect).await
    }

    /// Returns once the guest has answered as the sandbox of `record`. It has no ticket yet. With
    /// `has_memory` it is to be given another VM's share of the host's.
    pub(crate) async fn revive(
        &self,
        from: &Loadable,
        record: &Record,
        has_memory: bool,
    ) -> Result<Arc<Live>> {
        let (Sandbox { id, .. }, recipe) = (&record.sandbox, &from.blueprint.recipe);
        let turn = self.turn_to_restore().await?;
        let memory = match has_memory {
            true => None,
            false => Some(self.await_memory(recipe.shape.memory_mib).await?),
        };
        let (berth, patience) = match &from.program {
            Some(program) => (self.berth_for(from, program).await?, self.workshop.agent_timeout()),
            None => (self.berth_to_boot(from).await?, BOOT_TIMEOUT),
        };
        *berth.memory.lock() = memory;
        let stream = berth.vm.start().await.map_err(|error| match from.program {
            Some(_) if !is_shortage(&error) => Error::Unusable(format!("{error:#}; {DISK_REMEDY}")),
            _ => error.into(),
        })?;
        let instance = Instance::attach(&self.workshop, berth.into(), id.clone(), stream, patience);
        let live = Live::inherit(instance, from.blueprint.clone(), record);
        live.open_network(&record.sandbox);
        let mut answer = std::pin::pin!(live.clone().catch_up());
        let prompt = timeout(TURN_TO_ANSWER, &mut answer).await;
        drop(turn);
        let answered = match prompt {
            Ok(answered) => answered,
            Err(_) => answer.await,
        };
        answered.map_err(Error::at_start)?;
        if let Some(script) = recipe.service.start.as_ref().filter(|_| from.program.is_none()) {
            // Its files are what matters, so a server that no longer starts fails nothing.
            drop(live.instance.start_command(recipe.spawn(script), Default::default()));
        }
        Ok(live)
    }

    /// A Firecracker that waits for a template can as well load this, which saves its start.
    async fn berth_for(&self, from: &Loadable, program: &Program) -> Result<Berth> {
        let (workshop, shape) = (self.workshop.clone(), from.blueprint.recipe.shape);
        let memory = match workshop.is_paged() && from.has_working_set {
            true => Memory::Userfaultfd(Paging::PrefetchOnce),
            false => Memory::File,
        };
        let origin = Origin::Restore(from.saved.files.clone(), memory);
        let suits =
            program.kind == Kind::Firecracker && program.version == workshop.program().version;
        let supplies = self.catalog.supplies().into_iter();
        let mut supplies = supplies.filter(|supply| suits && supply.recipe.shape == shape);
        let Some(mut berth) = supplies.find_map(|supply| supply.ready_berth()) else {
            return Ok(workshop
                .prepare_with(program.clone(), shape, origin, PromotionSignal::raised())
                .await?);
        };
        let refit = move || {
            workshop.check_store()?;
            berth.vm.set_priority(Priority::Normal);
            workshop.hypervisor.refit(&mut berth.vm, &origin).map(|()| berth)
        };
        self.workshop.workers.call(refit).await
    }

    async fn berth_to_boot(&self, from: &Loadable) -> Result<Berth> {
        let (saved, blueprint) = (from.saved.clone(), from.blueprint.clone());
        let gather = move || {
            let spec = BootSpec {
                disk: &saved.files.disk,
                purpose: Purpose::Sandbox(serde_json::to_string(&*blueprint)?),
                defaults: Some(&blueprint.recipe.defaults),
                extra_disks: Vec::new(),
            };
            boot_files(&saved.workshop, spec)
        };
        let gathered = self.workshop.workers.run(Priority::Normal, gather).await?;
        let (shape, files) = (from.blueprint.recipe.shape, gathered.0.clone());
        Ok(self.workshop.prepare(shape, Origin::Boot(files), PromotionSignal::raised()).await?)
    }
}

/// Then the host is at fault, and not the snapshot. A VMM tells of its errors only in words.
fn is_shortage(error: &anyhow::Error) -> bool {
    const SIGNS: [&str; 5] =
        ["Too many open files", "allocate memory", "out of memory", "No space left", "no answer"];
    let words = format!("{error:#}");
    SIGNS.iter().any(|sign| words.contains(sign))
}
