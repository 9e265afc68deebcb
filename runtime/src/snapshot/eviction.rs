//! Removes uploaded snapshots from the store, least recently used first. Every call blocks.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use anyhow::Result;

use super::{SnapshotHandle, SnapshotStore};

/// Besides its reserve, the store keeps this part of its size free if evictions allow.
const FREE_PART: u64 = 10;

/// Returns false if the snapshot is in use, or not uploaded as it needs to be.
pub fn evict(snapshot: &SnapshotHandle) -> Result<bool> {
    let Ok(_turn) = snapshot.cache_turn.try_lock() else { return Ok(false) };
    if !can_evict(snapshot) {
        return Ok(false);
    }
    snapshot.snapshots.remove_directory(&snapshot.directory())?;
    snapshot.is_local.store(false, SeqCst);
    snapshot.partial.lock().take().inspect(|partial| partial.cancel());
    snapshot.snapshots.evictions.fetch_add(1, Relaxed);
    Ok(true)
}

/// Fails unless `bytes` then fit above the store's reserve.
pub fn make_room(snapshots: &SnapshotStore, bytes: u64) -> Result<()> {
    if snapshots.space.check_room(bytes).is_err() {
        evict_until_free(snapshots, bytes)?;
        snapshots.space.check_room(bytes)?;
    }
    Ok(())
}

/// Evicts what is beyond `artifacts.cache_mib`, and what keeps the store from having room to spare.
pub fn trim_cache(snapshots: &SnapshotStore) -> Result<()> {
    if let Some(most_mib) = snapshots.artifacts.settings.as_ref().and_then(|it| it.cache_mib) {
        let mut bytes = 0;
        for snapshot in evictable(snapshots).iter().rev() {
            bytes += snapshot.bytes().max(1);
            if bytes > u64::from(most_mib) << 20 {
                evict(snapshot)?;
            }
        }
    }
    evict_until_free(snapshots, snapshots.space.size_bytes() / FREE_PART)
}

fn evict_until_free(snapshots: &SnapshotStore, bytes: u64) -> Result<()> {
    let space = &snapshots.space;
    let lacking =
        || anyhow::Ok((bytes + (space.reserve_mib << 20)).saturating_sub(space.measure()? << 20));
    if lacking()? == 0 {
        return Ok(());
    }
    let mut oldest = evictable(snapshots).into_iter().peekable();
    // A snapshot shares blocks with others, so it may free far less than its size.
    while let (mut left @ 1.., Some(_)) = (lacking()?, oldest.peek()) {
        while let Some(snapshot) = oldest.next_if(|_| left > 0) {
            left = left.saturating_sub(snapshot.bytes());
            evict(&snapshot)?;
        }
        snapshots.store.reclaim()?;
    }
    Ok(())
}

fn can_evict(snapshot: &SnapshotHandle) -> bool {
    snapshot.is_local()
        && snapshot.users.load(SeqCst) == 0
        && snapshot.is_uploaded()
        && !snapshot.needs_upload()
}

/// Least recently used first.
fn evictable(snapshots: &SnapshotStore) -> Vec<Arc<SnapshotHandle>> {
    let mut all = snapshots.all();
    all.retain(|snapshot| can_evict(snapshot));
    all.sort_by_cached_key(|snapshot| *snapshot.used_at.lock());
    all
}
