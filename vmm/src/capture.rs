//! Takes snapshots of a VM that keeps running afterwards.
//!
//! Firecracker writes only the pages that changed since its last snapshot, even if that snapshot
//! failed. So the jail keeps a link to the last good memory file, the *base*, and removes the link
//! before each attempt. With no base, as after a failure or a crash, the next snapshot is a full
//! one.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use kindling_snapfs::pages::WorkingSet;
use kindling_snapfs::{Snapshot, clone_file, open_regular_file};
use parking_lot::Mutex;

use crate::jail::kept;
use crate::program::Release;
use crate::vm::PacketsAtSnapshot;
use crate::{Kind, Vm, firecracker, names, qemu};

/// A snapshot in progress. The [`Vm`] methods below are its steps, in order. Those that are not
/// `async` block, and so does dropping a `Capture`.
pub struct Capture {
    memory_bytes: u64,
    has_base: bool,
    diffs_miss_packets: bool,
    /// How many packets the guest had received at the last [`Vm::measure_capture`].
    packets: Mutex<Option<u64>>,
    root: std::path::PathBuf,
}

impl Vm {
    /// Plans a snapshot, without changing the VM or its files.
    pub fn plan_capture(&self, memory_mib: u32, vmm_version: &str) -> Capture {
        let release = Release::parse(vmm_version).unwrap_or_default();
        Capture {
            memory_bytes: u64::from(memory_mib) << 20,
            has_base: self.kind == Kind::Firecracker
                && !release.corrupts_diffs(memory_mib)
                && self.jail.kept(kept::BASE).exists(),
            diffs_miss_packets: release.diffs_miss_packets(),
            packets: Mutex::default(),
            root: self.jail.root(),
        }
    }

    /// Returns the most bytes that the snapshot can add to the store. The number can grow while the
    /// guest runs, so call this again between the pause and [`Self::capture`].
    pub fn measure_capture(&self, capture: &Capture) -> u64 {
        let packets = self.process.packets_received();
        *capture.packets.lock() = packets;
        match self.diff_suffices(capture, packets) {
            true => capture.memory_bytes.min(self.process.resident_bytes()),
            false => capture.memory_bytes,
        }
    }

    fn diff_suffices(&self, capture: &Capture, packets: Option<u64>) -> bool {
        let none_missed = match *self.received.lock() {
            PacketsAtSnapshot::NoSnapshotYet => true,
            PacketsAtSnapshot::Packets(then) => packets == Some(then),
            PacketsAtSnapshot::Unknown => false,
        };
        capture.has_base && (none_missed || !capture.diffs_miss_packets)
    }

    /// Whether a snapshot, even a failed one, breaks the stream to the agent.
    pub fn snapshot_breaks_stream(&self) -> bool {
        self.kind == Kind::Firecracker
    }

    /// Does the part of the work that is possible while the guest still runs.
    pub fn prepare_capture(&self, capture: &Capture) -> Result<()> {
        remove_partial_snapshot(&capture.root);
        if capture.has_base {
            let base = self.jail.kept(kept::BASE);
            // Firecracker syncs this file while the guest is paused. Syncing the reflink here keeps
            // that cost out of the pause.
            self.jail.copy_in(&base, names::NEXT_MEMORY)?.sync_all()?;
        }
        Ok(())
    }

    /// Removes the link to the base. Call it last before the pause, so that a snapshot that is
    /// refused for lack of disk space keeps the base.
    pub fn unlink_base(&self) -> Result<()> {
        let base = self.jail.kept(kept::BASE);
        if base.try_exists()? {
            fs::remove_file(base)?;
        }
        Ok(())
    }

    /// Has the VMM write the snapshot into its jail. The guest must be paused.
    pub async fn capture(&self, capture: &Capture) -> Result<()> {
        let (memory, state) = (names::NEXT_MEMORY, names::NEXT_VM_STATE);
        let write = async {
            match self.kind {
                Kind::Firecracker => {
                    let _deflated = self.deflate_balloon().await;
                    let packets = *capture.packets.lock();
                    let is_diff = self.diff_suffices(capture, packets);
                    *self.received.lock() =
                        packets.map_or(PacketsAtSnapshot::Unknown, PacketsAtSnapshot::Packets);
                    firecracker::snapshot(&self.root, is_diff, memory, state).await
                }
                Kind::Qemu => qemu::snapshot(&self.root, state).await,
            }
        };
        self.with_long_timeout(write).await.context("cannot take a snapshot")
    }

    /// Copies the memory and the VM state to `to`. The guest may already be running again. The
    /// files are copied, not linked, because the VMM could keep writing to its own.
    pub fn finish_capture(&self, capture: &Capture, to: &Snapshot) -> Result<()> {
        let take = |name, to: &Path| -> Result<File> {
            let file = clone_file(&capture.root.join(name), to)?;
            Ok(file.set_permissions(Permissions::from_mode(0o444)).map(|()| file)?)
        };
        take(names::NEXT_VM_STATE, &to.vm_state)?;
        if self.kind == Kind::Firecracker {
            take(names::NEXT_MEMORY, &to.memory)?;
            self.jail.keep_link(&to.memory, kept::BASE)?;
            let inherited = self.jail.kept(kept::WORKING_SET);
            let diff = open_regular_file(&capture.root.join(names::NEXT_MEMORY))?;
            // A snapshot with no working set is only slower to load.
            if let Ok(set) = WorkingSet::read(&inherited, &diff).and_then(|it| it.after_diff(&diff))
            {
                set.save(&to.working_set)?;
            }
        }
        self.export_modules(&to.modules)
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        remove_partial_snapshot(&self.root);
    }
}

pub fn remove_partial_snapshot(root: &Path) {
    for name in [names::NEXT_MEMORY, names::NEXT_VM_STATE] {
        let _ = fs::remove_file(root.join(name));
    }
}
