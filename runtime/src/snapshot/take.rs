//! Takes a snapshot of a live sandbox, top to bottom. It is not to be cancelled.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kindling_vmm::Capture;

use super::Saved;
use super::manifest::Manifest;
use crate::sandbox::Live;
use crate::{Error, Result, Runtime};

/// A guest has so many times `agent_timeout_s` to sync its disk.
const SYNC_TIMEOUTS: u32 = 4;

impl Runtime {
    /// Also returns how long the guest stood still. Whatever happens, the guest runs afterwards if
    /// `runs_on`, and is otherwise paused or as it was. The snapshot is not synced.
    pub(crate) async fn take_snapshot(
        &self,
        live: &Arc<Live>,
        runs_on: bool,
    ) -> Result<(Arc<Saved>, Duration)> {
        let (workers, saved) = (&self.workshop.workers, Saved::new(&self.workshop));
        let (berth, blueprint) = (live.instance.berth()?, (*live.blueprint).clone());
        let (source, to, about) = (berth.clone(), saved.clone(), live.blueprint.clone());
        // Room comes first: a guest that synced into a full store would see its disk fail.
        let prepare = move || {
            let (memory_mib, version) =
                (about.recipe.shape.memory_mib, &about.platform.vmm_version);
            let capture = source.vm.plan_capture(memory_mib, version);
            to.workshop.check_room(source.vm.measure_capture(&capture))?;
            to.workshop.store.make_snapshot_dir(&to.id)?;
            source.vm.prepare_capture(&capture).map(|()| capture)
        };
        let capture = workers.call(prepare).await?;
        let paused = self.write_still(live, &capture, &saved, runs_on).await;
        let finish = move || {
            let paused = paused?;
            berth.vm.finish_capture(capture, &saved.files)?;
            Manifest::write(blueprint, &saved.files).map(|()| (saved, paused))
        };
        workers.call(finish).await
    }

    async fn write_still(
        &self,
        live: &Arc<Live>,
        capture: &Capture,
        saved: &Arc<Saved>,
        runs_on: bool,
    ) -> Result<Duration> {
        let (instance, berth) = (&live.instance, live.instance.berth()?);
        // The disk must be of use without the memory, so even a paused guest runs for this.
        instance.set_paused(false).await?;
        if !instance.sync_disk(SYNC_TIMEOUTS * self.workshop.agent_timeout()).await? {
            tracing::warn!(sandbox = instance.id, "its disk was not synced in time");
        }

        let _turn = self.snapshot_turns.acquire().await;
        let (workers, bytes) = (&self.workshop.workers, berth.vm.measure_capture(capture));
        let (workshop, source) = (self.workshop.clone(), berth.clone());
        let reserve = move || {
            let room = workshop.promise_room(bytes)?;
            source.vm.give_up_base().map(|()| room)
        };
        let room = workers.call(reserve).await;
        let began = Instant::now();
        instance.set_paused(true).await?;
        let write = async {
            let _room = room?;
            // A last packet can turn a diff into a full snapshot.
            let _more_room = match berth.vm.measure_capture(capture).saturating_sub(bytes) {
                0 => None,
                more => {
                    let workshop = self.workshop.clone();
                    Some(workers.call(move || Ok(workshop.promise_room(more)?)).await?)
                }
            };
            let written = instance.while_alive(berth.vm.capture(capture)).await;
            instance.note_snapshot();
            written.map_err(name_a_full_store)?;
            let (berth, saved) = (berth.clone(), saved.clone());
            workers.call(move || berth.vm.export_disk(&saved.files.disk)).await
        };
        let written = write.await;
        if runs_on {
            instance.set_paused(false).await?;
            tokio::spawn(live.clone().catch_up());
        }
        written.map(|()| began.elapsed())
    }
}

/// A VMM tells of its errors only in words.
fn name_a_full_store(error: Error) -> Error {
    match error {
        Error::Host(words) if words.contains("No space left") => {
            Error::StoreFull(format!("the store is full: {words}"))
        }
        error => error,
    }
}
