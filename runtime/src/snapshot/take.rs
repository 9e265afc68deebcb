//! Takes a snapshot of a live sandbox, top to bottom. It is not to be cancelled.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kindling_vmm::Capture;
use kindling_wire::ToGuest;
use tokio::time::timeout;

use super::Saved;
use super::manifest::Manifest;
use crate::sandbox::Live;
use crate::{Error, Result, Runtime};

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
        let (source, to, memory_mib) =
            (berth.clone(), saved.clone(), blueprint.recipe.shape.memory_mib);
        // Room comes first: a guest that synced into a full store would see its disk fail.
        let prepare = move || {
            to.workshop.check_room(source.vm.snapshot_bytes(memory_mib))?;
            to.workshop.store.make_snapshot_dir(&to.id)?;
            source.vm.prepare_capture()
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
        instance.tell(ToGuest::Sync);
        match timeout(self.workshop.agent_timeout(), instance.ping()).await {
            Ok(synced) => synced?,
            Err(_) => tracing::warn!(sandbox = instance.id, "its disk was not synced in time"),
        }

        let _turn = self.snapshot_turns.acquire().await;
        let began = Instant::now();
        instance.set_paused(true).await?;
        let write = async {
            let written = instance.while_alive(berth.vm.capture(capture)).await;
            instance.note_snapshot();
            written.map_err(name_a_full_store)?;
            let (berth, saved) = (berth.clone(), saved.clone());
            self.workshop.workers.call(move || berth.vm.export_disk(&saved.files.disk)).await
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
