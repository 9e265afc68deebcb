//! Gets a create its VM: from the warm pool on a hit, and by a restore on a miss.

use kindling_model::Source;

use crate::capacity::{Capacity, with_max_wait};
use crate::catalog::{Pools, TemplatePool};
use crate::error::Result;
use crate::metrics::Phases;
use crate::shard;
use crate::vm::Instance;

pub async fn start(
    pool: &TemplatePool,
    capacity: &Capacity,
    pools: &Pools,
    phases: &mut Phases,
) -> Result<(Instance, Source)> {
    if let Some(instance) = pool.take() {
        phases.end("take");
        return Ok((instance, Source::Pool));
    }
    pool.vms.note_miss();
    let instance = Box::pin(miss(pool, capacity, pools, phases)).await?;
    phases.end("agent");
    Ok((instance, Source::Restore))
}

async fn miss(
    pool: &TemplatePool,
    capacity: &Capacity,
    pools: &Pools,
    phases: &mut Phases,
) -> Result<Instance> {
    let _turn = capacity.restore_turn().await?;
    phases.end("queue");
    if let Some(instance) = pool.take() {
        return Ok(instance);
    }
    if let Some(instance) = pool.vms.take_in_progress(shard::current()).await {
        return Ok(instance);
    }
    let memory = with_max_wait(pools.free_memory(pool.size.memory_mib)).await?;
    let berth = pool.berths.take_for_miss().await?;
    phases.end("berth");
    let instance = pool.restore(berth, memory).await?;
    phases.end("restore");
    instance.await_agent().await.map(|()| instance)
}
