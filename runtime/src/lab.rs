//! The parts that the benchmark lab drives directly. They are not a stable interface.

use std::sync::Arc;

use anyhow::Result;
use kindling_netfast::{Slot, Slots};
use kindling_snapfs::Snapshot;
use kindling_vmm::{Memory, Origin, Priority, Shape};

use crate::Workshop;
pub use crate::journal::{Change, Details, Journal, Record};
pub use crate::vm::Instance;
use crate::workshop::Machine;

/// Readies a template for restores.
pub async fn load(workshop: &Arc<Workshop>, name: &str) -> Result<(Shape, Arc<Snapshot>)> {
    let loaded = crate::template::load(workshop, name).await?;
    Ok((loaded.recipe.shape, loaded.snapshot.into()))
}

/// Restores a file-mapped VM with nothing made beforehand, on the slot that `wire` makes. It
/// returns before the agent has answered.
pub async fn restore_on_demand(
    workshop: &Arc<Workshop>,
    (shape, snapshot): (Shape, Arc<Snapshot>),
    wire: impl FnOnce(&Slots) -> Result<Slot> + Send + 'static,
) -> Result<Instance> {
    let (this, origin) = (workshop.clone(), Origin::Restore(snapshot, Memory::File));
    let prepare = move || {
        let vm =
            this.hypervisor
                .prepare(this.program(), wire(&this.slots)?, shape, &origin, &|| true)?;
        Ok(Machine::new(vm))
    };
    let berth = workshop.workers.run(Priority::Normal, prepare).await?;
    Ok(Instance::launch(workshop, berth.into(), workshop.agent_timeout()).await?)
}

/// How many VMs exist, counting those that are being torn down.
pub fn vms(workshop: &Workshop) -> usize {
    workshop.slots.counts().in_use
}
