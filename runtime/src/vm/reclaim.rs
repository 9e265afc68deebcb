//! Decides when to take back the memory that a guest has freed, on a Firecracker whose guests do
//! not report it by themselves.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use kindling_vmm::Priority;

use super::connection::ConnectionState;
use crate::host::Host;
use crate::machine::Berth;

const CHECK_INTERVAL: Duration = Duration::from_secs(10);

/// A guest that has used more CPU time than this in an interval will soon use its memory again.
const MAX_IDLE_CPU_TIME: Duration = Duration::from_secs(1);

/// Less than this is not worth an inflation, which itself costs the guest memory and time.
const MIN_BYTES: u64 = 64 << 20;

/// Returns if the guest needs no help.
pub async fn run(host: &Host, berth: &Arc<Berth>, connection: &ConnectionState) -> Result<()> {
    let measure = async || {
        let berth = berth.clone();
        let read = move || Ok(berth.vm.cpu_time_and_own_bytes());
        host.workers.run(Priority::Background, read).await.map(|usage| *usage)
    };
    let (vm, is_running) = (&berth.vm, || !*connection.is_paused.borrow());
    // The sum of what the VMM holds and what the guest has free grows by what the guest has used
    // and freed, and by nothing that it still uses.
    let (mut last_cpu_time, mut sum_after_reclaim) = (Duration::ZERO, 0u64);
    loop {
        tokio::time::sleep(CHECK_INTERVAL).await;
        let (cpu_time, held_bytes) = measure().await?;
        let busy_time = cpu_time.saturating_sub(std::mem::replace(&mut last_cpu_time, cpu_time));
        if held_bytes < MIN_BYTES || busy_time > MAX_IDLE_CPU_TIME || !is_running() {
            continue;
        }
        if !vm.needs_reclaims().await {
            return Ok(());
        }
        let memory = vm.guest_memory().await?;
        let sum = held_bytes.saturating_add(memory.free_bytes);
        if sum.saturating_sub(sum_after_reclaim) >= MIN_BYTES {
            vm.reclaim(memory, is_running).await?;
            let held_bytes;
            (last_cpu_time, held_bytes) = measure().await?;
            if is_running() {
                sum_after_reclaim = held_bytes.saturating_add(memory.free_bytes);
            }
        }
    }
}
