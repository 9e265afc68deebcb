//! The parts that the benchmark lab drives directly.

use std::sync::Arc;

use anyhow::Result;
use kindling_model::TemplateKey;
use kindling_netfast::{Slot, Slots};
use kindling_snapfs::Snapshot;
use kindling_vmm::{Memory, Origin, Priority, Shape};

use crate::host::Host;
use crate::machine::Machine;
use crate::template;
use crate::vm::Instance;

/// Readies the default template for restores.
pub async fn load(host: &Arc<Host>) -> Result<(Shape, Arc<Snapshot>)> {
    let loaded = template::load(host, &TemplateKey::default_template()).await?;
    Ok((loaded.recipe.shape, loaded.snapshot.into()))
}

/// Restores a file-mapped VM with nothing made beforehand, on the slot that `wire` makes. It
/// returns before the agent has answered.
pub async fn restore_on_demand(
    host: &Arc<Host>,
    (shape, snapshot): (Shape, Arc<Snapshot>),
    wire: impl FnOnce(&Slots) -> Result<Slot> + Send + 'static,
) -> Result<Instance> {
    let (this, origin) = (host.clone(), Origin::Restore(snapshot, Memory::File));
    let prepare = move || {
        let slot = wire(&this.slots)?;
        this.hypervisor.prepare(this.program(), slot, shape, &origin, &|| true).map(Machine::new)
    };
    let berth = host.workers.run(Priority::Normal, prepare).await?;
    Ok(Instance::launch(host, berth.into(), host.agent_timeout()).await?)
}

/// How many VMs exist, counting those that are being torn down.
pub fn vms(host: &Host) -> usize {
    host.slots.counts().in_use
}
