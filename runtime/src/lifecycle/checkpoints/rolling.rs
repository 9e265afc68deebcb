//! Rolling checkpoints: taken on a timer, and thinned out as they age.

use std::sync::Arc;
use std::time::Duration;

use kindling_model::State;
use tokio::time::Instant;

use super::super::entry::{Entry, Turn, wait_for_change};
use super::super::vms::Vms;
use super::{Checkpoints, usage_of_next};
use crate::clock::now;
use crate::error::{Error, Result};
use crate::replies::ReplySlot;

/// This many of the newest are never thinned out.
const RECENT: usize = 4;

/// Takes the sandbox's rolling checkpoints for as long as it exists.
pub async fn run_timer<V: Vms>(checkpoints: &Arc<Checkpoints<V>>, entry: &Arc<Entry<V>>) {
    let mut changes = entry.changed.subscribe();
    let period = || {
        let every_s = entry.current.lock().record.settings.checkpoint_every_s;
        every_s.filter(|_| entry.state() == State::Running).map(Duration::from_secs)
    };
    // How long it has run since its last checkpoint. A pause or a restart does not reset this.
    let created_at = entry.current.lock().record.created_at;
    let last = checkpoints.index.of(entry.id).pop().map_or(created_at, |it| it.record.created_at);
    let mut ran: Duration =
        period().and(now().duration_since(last).try_into().ok()).unwrap_or_default();
    loop {
        let Some(every) = period() else {
            wait_for_change(&mut changes, None).await;
            continue;
        };
        if ran < every {
            let began = Instant::now();
            wait_for_change(&mut changes, Some(every - ran)).await;
            ran += began.elapsed();
            continue;
        }
        let Ok(turn) = entry.turn_even_if_store_full().await else { return };
        if period().is_some() {
            ran = Duration::ZERO;
            let roll = take_and_thin(checkpoints.clone(), turn, every);
            if let Err(error) = checkpoints.operations.run("checkpoint", entry.id, roll).await {
                checkpoints
                    .events
                    .publish(entry.warning(format!("it has no new checkpoint: {error}")));
            }
        }
    }
}

async fn take_and_thin<V: Vms>(
    checkpoints: Arc<Checkpoints<V>>,
    turn: Turn<V>,
    every: Duration,
) -> Result<()> {
    let (entry, index) = (turn.entry.clone(), &checkpoints.index);
    // If the quota is full, old ones are deleted to make room, but never the recovery point.
    let quota = loop {
        let needed = checkpoints.recovery_point(&entry).map(|it| it.record.id);
        let spare = index.rolling_of(entry.id).into_iter().find(|id| Some(*id) != needed);
        match (entry.owner.within_quota(|| entry.owner.reserve(usage_of_next(&entry))).await, spare)
        {
            (Err(Error::Limit(_) | Error::QuotaFull(_)), Some(oldest)) => {
                ignore_absent(checkpoints.discard(oldest).await)?
            }
            (quota, _) => break quota?,
        }
    };
    let time = checkpoints.take(turn, quota, None, ReplySlot::default()).await?.created_at;
    let mut all = index.of(entry.id);
    all.retain(|it| it.record.is_rolling);
    let ages: Vec<_> =
        all.iter().map(|it| time.duration_since(it.record.created_at).unsigned_abs()).collect();
    for at in surplus(&ages, every) {
        ignore_absent(checkpoints.discard(all[at].record.id).await)?;
    }
    Ok(())
}

fn ignore_absent(outcome: Result<()>) -> Result<()> {
    if let Err(Error::NotFound(_)) = outcome { Ok(()) } else { outcome }
}

/// Takes ages, oldest first, and returns the positions to delete. Besides the recent ones, one stays
/// for each doubling of age. It is the oldest in its span, or none would live to reach the next span.
fn surplus(ages: &[Duration], every: Duration) -> Vec<usize> {
    let span = |at: usize| (ages[at].as_secs() / every.as_secs().max(1)).max(1).ilog2();
    (1..ages.len().saturating_sub(RECENT)).filter(|at| span(*at) == span(at - 1)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_week_of_one_a_minute_leaves_few_and_spread_out() {
        let (minute, mut ages) = (Duration::from_secs(60), Vec::new());
        for _ in 0..7 * 24 * 60 {
            ages.iter_mut().for_each(|age| *age += minute);
            ages.push(Duration::ZERO);
            surplus(&ages, minute).into_iter().rev().for_each(|at| _ = ages.remove(at));
            assert!(ages.len() <= RECENT + 12, "{ages:?}");
        }
        let minutes: Vec<_> = ages.iter().rev().map(|age| age.as_secs() / 60).collect();
        assert_eq!(minutes[..RECENT], [0, 1, 2, 3]);
        assert!(minutes[RECENT - 1..].windows(2).all(|it| it[1] <= 4 * it[0]), "{minutes:?}");
        assert_eq!(minutes.last(), Some(&(7 * 24 * 60 - 1)));
    }
}
