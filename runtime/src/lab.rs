//! The parts that the benchmark lab drives directly.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use kindling_model::TemplateKey;
use kindling_netfast::{Slot, Slots};
use kindling_snapfs::Snapshot;
use kindling_vmm::{Memory, Origin, Priority, Purpose, Shape};
use kindling_wire::bare_channel;
use tokio::net::UnixStream;
use tokio::time::{sleep, timeout};

use crate::host::Host;
use crate::machine::Machine;
use crate::template::{self, BootSpec, Kernel};
use crate::vm::Instance;

const REDIAL_DELAY: Duration = Duration::from_millis(200);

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

/// Boots a guest that speaks only [`bare_channel`]. Returns the VM, and the channel to it.
pub async fn boot_bare_channel(
    host: &Arc<Host>,
    (shape, snapshot): (Shape, Arc<Snapshot>),
) -> Result<(impl Sized + use<>, UnixStream)> {
    let (disk, purpose) = (&snapshot.disk, Purpose::Build);
    let spec = BootSpec { disk, purpose, defaults: None, extra_disks: Vec::new() };
    let (files, _scratch) = template::boot_files(host, spec)?;
    let folders =
        [("/modules", Kernel::of(&host.store).drivers()?), (bare_channel::FOLDER, vec![])];
    template::initramfs::write(&files.initramfs, host.agent, &folders)?;
    let berth = host.prepare(shape, Origin::Boot(files)).await?;
    let (mut stream, mut dialer) = (berth.vm.start().await?, berth.vm.dialer());
    let began = Instant::now();
    loop {
        if let Some(stream) = stream {
            return Ok((berth, stream));
        }
        ensure!(began.elapsed() < template::BOOT_TIMEOUT, "the guest does not listen");
        sleep(REDIAL_DELAY).await;
        stream = timeout(10 * REDIAL_DELAY, dialer.dial()).await.ok().and_then(Result::ok);
    }
}
