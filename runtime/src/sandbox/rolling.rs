//! Rolling checkpoints, which thin with age.

use std::sync::Arc;
use std::time::Duration;

use super::checkpoints::disk_for_checkpoint;
use super::entry::Turn;
use super::shelf::Checkpoint;
use crate::{Result, Runtime};

/// So many of the newest are never thinned.
const RECENT: usize = 4;

impl Runtime {
    pub(super) async fn roll_checkpoints(&self, turn: Turn, every: Duration) -> Result<()> {
        let entry = turn.entry.clone();
        // In a full quota old ones give way, but never the one that a failure would go back to.
        let share = loop {
            let needed = self.last_checkpoint(&entry).map(|it| it.about.id.clone());
            let is_spare = |it: &Arc<Checkpoint>| Some(&it.about.id) != needed.as_ref();
            match (disk_for_checkpoint(&entry), self.rolling(&entry.id).into_iter().find(is_spare))
            {
                (Err(_), Some(oldest)) => self.discard_checkpoint(&oldest),
                (share, _) => break share?,
            }
        };
        let now = self.checkpoint_now(turn, share, None).await?.created_at;
        let all = self.rolling(&entry.id);
        let age = |it: &Arc<Checkpoint>| now.duration_since(it.about.created_at).unsigned_abs();
        for at in surplus(&all.iter().map(age).collect::<Vec<_>>(), every) {
            self.discard_checkpoint(&all[at]);
        }
        Ok(())
    }

    /// Oldest first.
    pub(crate) fn rolling(&self, sandbox: &str) -> Vec<Arc<Checkpoint>> {
        self.shelf.of(sandbox).into_iter().filter(|it| it.about.rolling).collect()
    }
}

/// Takes ages, oldest first. Behind the recent ones, one stays for each doubling of age. That is
/// the oldest of its span, or none would live to reach the next.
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
