//! One fork with as many small children as fit, up to a hundred.

use std::time::Instant;

use anyhow::Result;
use kindling_loadgen::Latencies;

use super::daemon::Setup;
use super::lifecycle::fork_and_probe;
use super::{Lab, process};
use crate::report::Report;

const MAX_CHILDREN: usize = 100;
const MEMORY_MIB: u32 = 128;

pub async fn run(lab: &Lab<'_>, report: &mut Report) -> Result<()> {
    (lab.plan.progress)(format!("A guest of {MEMORY_MIB} MiB"));
    let daemon = lab.start(Setup { memory_mib: Some(MEMORY_MIB), ..Setup::default() }).await?;
    let (parent, _) = daemon.workload.hold(Instant::now()).await?;
    lab.wait_for_quiet().await?;
    let [parents_vmm] = daemon.running_vmms()[..] else { anyhow::bail!("it has several VMs") };
    let fit = process::available_mib() / (2.0 * process::private_mib(parents_vmm));
    let count = MAX_CHILDREN.min(fit as usize);

    (lab.plan.progress)(format!("A fork of {count}"));
    let (began, mut time) = (Instant::now(), Latencies::default());
    fork_and_probe(&daemon, &parent, count).await?;
    time.record(began.elapsed());
    lab.wait_for_quiet().await?;
    let mut children = daemon.running_vmms();
    children.retain(|pid| *pid != parents_vmm);
    let each = |read: fn(u32) -> f64| children.iter().copied().map(read).collect::<Vec<_>>();
    report.add_series("wide_fork.first_output", &time);
    report.add_value("wide_fork_children", &[count as f64]);
    report.add_value("wide_fork_child_private_mib", &each(process::private_mib));
    report.add_value("wide_fork_child_resident_mib", &each(process::resident_mib));
    report.method.push(format!(
        "Wide fork: one fork into {count} children of {MEMORY_MIB} MiB, until the last has printed."
    ));
    lab.stop(daemon);
    Ok(())
}
