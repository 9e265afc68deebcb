//! The create path. A pool hit makes no process, file or rule, and does not wait for the guest.

use std::sync::Arc;

use kindling_model::{Sandbox, SandboxId, SandboxSpec, SnapshotId, Source, VolumeMount};
use serde::{Deserialize, Serialize};

use super::checkpoints::Checkpoints;
use super::other_nodes::OtherNodesSlot;
use super::registrar::{PendingSandbox, Registrar};
use super::vms::{RestoreKind, StartedVm, Vm, Vms};
use super::volume_saver::VolumeSaver;
use crate::config::Config;
use crate::error::{Error, Result, require};
use crate::ids::new_sandbox_id;
use crate::journal::SandboxRecord;
use crate::metrics::{Metrics, Phases};
use crate::replies::{IdempotencyKey, Replies, ReplySlot};
use crate::request::{self, CreateSpec, Lifetime, SizeRequest};
use crate::tenants::Caller;
use crate::volume_claims::VolumeClaims;

pub struct Creator<V: Vms> {
    pub(super) registrar: Arc<Registrar<V>>,
    pub(super) checkpoints: Arc<Checkpoints<V>>,
    pub(super) volumes: Arc<VolumeSaver<V>>,
    pub(super) vms: Arc<V>,
    pub(super) replies: Arc<Replies>,
    pub(super) metrics: Arc<Metrics>,
    pub(super) config: Arc<Config>,
    pub(super) other_nodes: OtherNodesSlot<V>,
}

/// It is saved for a retry as a list of one sandbox, without the phases.
#[derive(Serialize, Deserialize)]
#[serde(transparent)]
struct Created {
    sandbox: [Sandbox; 1],
    #[serde(skip)]
    phases: Phases,
}

impl<V: Vms> Creator<V> {
    /// Without a key, cancelling it at any point leaves nothing behind.
    pub async fn create(
        self: &Arc<Self>,
        caller: &Caller,
        request: SandboxSpec,
        lifetime: Lifetime,
        key: Option<IdempotencyKey>,
    ) -> Result<(Sandbox, Phases)> {
        let (this, owner) = (self.clone(), caller.clone());
        let create = move |slot| async move {
            let outcome = this.run_steps(&owner, request, lifetime, slot).await;
            let noted = outcome.as_ref().map_err(Error::code);
            let noted = noted.map(|(id, it)| (*id, it.sandbox[0].source, it.phases.clone()));
            // The new task runs only after this one has written its reply.
            tokio::spawn(async move { this.metrics.note_create(noted) });
            outcome.map(|(_, created)| created)
        };
        let Created { sandbox: [sandbox], phases } = self.replies.once(caller, key, create).await?;
        Ok((sandbox, phases))
    }

    async fn run_steps(
        &self,
        caller: &Caller,
        request: SandboxSpec,
        lifetime: Lifetime,
        slot: ReplySlot,
    ) -> Result<(SandboxId, Created)> {
        tracing::debug!("create began");
        let mut phases = Phases::default();
        let mut spec = request::create(request, lifetime, &self.config)?;
        let (policy, mounts) =
            (std::mem::take(&mut spec.policy), std::mem::take(&mut spec.volumes));
        if !mounts.is_empty() {
            Box::pin(self.prepare_volumes(caller, &mounts)).await?;
        }
        let mut new = [match spec.checkpoint {
            None => self.start_from_template(caller, spec, &mut phases).await?,
            Some(id) => Box::pin(self.start_from_checkpoint(caller, id, spec, &mut phases)).await?,
        }];
        if let ([PendingSandbox { record, vm, volumes, .. }], [_, ..]) = (&mut new, &mounts[..]) {
            volumes.writers = self.vms.attach_volumes(vm, record, &mounts).await?;
            phases.end("volumes");
        }
        self.registrar.commit_to_journal(&mut new, &slot, &[]).await?;
        phases.end("journal");

        let [new] = new;
        new.vm.open_network(&new.record, policy);
        new.vm.claim();
        let (id, sandbox) = (new.record.id, [self.registrar.publish(caller, new)]);
        phases.end("claim");
        Ok((id, Created { sandbox, phases }))
    }

    /// Refuses volumes that cannot be attached, and brings up to date those that are to be read.
    async fn prepare_volumes(&self, caller: &Caller, mounts: &[VolumeMount]) -> Result<()> {
        caller.check_key()?;
        for writer in self.vms.check_volumes(caller, mounts)? {
            self.volumes.save_latest(writer).await?;
        }
        Ok(())
    }

    async fn start_from_template(
        &self,
        caller: &Caller,
        spec: CreateSpec,
        phases: &mut Phases,
    ) -> Result<PendingSandbox<V>> {
        self.vms.check_secrets(caller, &spec.secrets)?;
        let (template, size) = self.vms.find_template(caller, &spec.template, spec.size).await?;
        if spec.size != SizeRequest::default() {
            phases.end("size");
        }
        let reservations = caller.within_quota(|| self.registrar.admit(caller, size, 1)).await?;
        phases.end("admit");

        let StartedVm { id, source, vm } =
            self.vms.start(&template, caller, spec.env.clone(), phases).await?;
        let is_from_pool = source == Source::Pool;
        let record = SandboxRecord { is_from_pool, ..spec.into_record(id, caller, size)? };
        Ok(PendingSandbox { record, vm, reservations, volumes: VolumeClaims::default() })
    }

    /// The checkpoint gives the template, the size, defaults for the variables, and private copies
    /// of its volumes. All else comes from the request alone.
    async fn start_from_checkpoint(
        &self,
        caller: &Caller,
        id: SnapshotId,
        mut spec: CreateSpec,
        phases: &mut Phases,
    ) -> Result<PendingSandbox<V>> {
        let (checkpoint, owner, snapshot) =
            match (self.checkpoints.find(caller, id), self.other_nodes.get()) {
                (Err(_), Some(other_nodes)) => other_nodes.borrow_checkpoint(caller, id).await?,
                (own, _) => {
                    own.map(|it| (it.record.clone(), it.owner.clone(), it.snapshot.clone()))?
                }
            };
        self.vms.check_secrets(caller, &spec.secrets)?;
        let size = checkpoint.size;
        require(spec.size.apply_to(size) == size, || {
            "a sandbox from a checkpoint has that checkpoint's size".into()
        })?;
        spec.template = checkpoint.template.clone();
        owner.check_key()?;
        spec.env =
            request::merge_env(&checkpoint.env.open(&owner)?, spec.env, &self.config.limits)?;
        let admit = || {
            Ok((
                self.registrar.admit(caller, size, 1)?,
                VolumeClaims::for_copies(caller, &checkpoint.volumes)?,
            ))
        };
        let (reservations, volumes) = caller.within_quota(admit).await?;
        phases.end("admit");

        let kind = RestoreKind::of_one(spec.disk_only);
        let from = self.vms.inspect(&snapshot, kind, &spec.template, size).await?;
        let mut record = spec.into_record(new_sandbox_id(), caller, size)?;
        record.details.volumes = checkpoint.volumes.clone();
        let vm = self.vms.restore(&from, &record, None).await?;
        phases.end("restore");
        Ok(PendingSandbox { record, vm, reservations, volumes })
    }
}
