//! The pages that a guest touches between its restore and the end of its first commands.

use std::fs;
use std::io::Read;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::PAGE_BYTES;

const VERSION: u32 = 1;

/// Runs at most this far apart are merged: copying a few unused pages costs less than another call.
const MAX_GAP_BYTES: u64 = 2 * PAGE_BYTES;

#[derive(Debug, Serialize, Deserialize)]
pub struct WorkingSet {
    version: u32,
    /// Byte ranges of the memory file, in order.
    pub(super) runs: Vec<Range<u64>>,
}

impl WorkingSet {
    /// Reads a session's log, which is the file offset of each fault as eight bytes.
    pub fn from_log(log: &[u8]) -> Self {
        let mut pages: Vec<_> = log.as_chunks().0.iter().map(|b| u64::from_le_bytes(*b)).collect();
        pages.sort_unstable();
        let mut runs: Vec<Range<u64>> = Vec::new();
        for page in pages {
            match runs.last_mut() {
                Some(run) if page <= run.end + MAX_GAP_BYTES => run.end = page + PAGE_BYTES,
                _ => runs.push(page..page + PAGE_BYTES),
            }
        }
        Self { version: VERSION, runs }
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        fs::write(path, serde_json::to_vec(self)?).context("cannot write the working set")
    }

    pub(super) fn load(mut file: impl Read, memory_bytes: u64) -> Result<Self> {
        let mut text = Vec::new();
        file.read_to_end(&mut text)?;
        let set: Self = serde_json::from_slice(&text)?;
        ensure!(set.version == VERSION, "it has version {}", set.version);
        let mut end = 0;
        for run in &set.runs {
            let aligned = (run.start | run.end).is_multiple_of(PAGE_BYTES);
            let placed = end <= run.start && run.start < run.end && run.end <= memory_bytes;
            ensure!(aligned && placed, "the run {run:?} is out of place");
            end = run.end;
        }
        Ok(set)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_saved_set_covers_every_fault(pages in prop::collection::vec(0..500u64, 0..100)) {
            let log: Vec<u8> = pages.iter().flat_map(|p| (p * PAGE_BYTES).to_le_bytes()).collect();
            let text = serde_json::to_vec(&WorkingSet::from_log(&log)).unwrap();
            let set = WorkingSet::load(&text[..], 500 * PAGE_BYTES).unwrap();
            for page in pages {
                prop_assert!(set.runs.iter().any(|run| run.contains(&(page * PAGE_BYTES))));
            }
        }

        #[test]
        fn a_run_outside_the_memory_is_refused(start in 0..20u64, end in 11..20u64) {
            let (start, end) = (start * PAGE_BYTES, end * PAGE_BYTES);
            let text = format!(r#"{{"version":1,"runs":[{{"start":{start},"end":{end}}}]}}"#);
            prop_assert!(WorkingSet::load(text.as_bytes(), 10 * PAGE_BYTES).is_err());
        }
    }
}
