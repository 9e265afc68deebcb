//! The pages that a guest is expected to touch soon after its restore.

use std::fs::{self, File};
use std::io::Read;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use memmap2::Mmap;
use rustix::fs::Advice;
use serde::{Deserialize, Serialize};

use super::PAGE_BYTES;
use crate::Snapshot;

const VERSION: u32 = 1;

/// A guest that has used more memory than this since its last snapshot has mostly moved data, and
/// will not need it again at once.
const MAX_USED_BYTES: u64 = 32 << 20;

/// Runs this close together are read from the disk as one.
const READ_GAP_BYTES: u64 = 8 * PAGE_BYTES;

/// When a request waits for the prefetch, runs at most this far apart are copied as one: a few
/// unused pages cost less than another call.
pub(super) const MAX_GAP_BYTES: u64 = 2 * PAGE_BYTES;

/// Byte ranges of a memory file, in order.
pub type Runs = Vec<Range<u64>>;

#[derive(Debug, Serialize, Deserialize)]
pub struct WorkingSet {
    version: u32,
    pub runs: Runs,
    /// The pages that a template's guest writes.
    #[serde(default)]
    pub written: Runs,
    /// In a sandbox's set, the runs of the template that it began from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    template: Option<Runs>,
}

/// Sorts runs, and joins those that are at most `gap` bytes apart.
pub(super) fn join(runs: impl IntoIterator<Item = Range<u64>>, gap: u64) -> Runs {
    let mut runs: Runs = runs.into_iter().collect();
    runs.sort_unstable_by_key(|run| run.start);
    runs.dedup_by(|next, run| {
        let is_close = next.start <= run.end + gap;
        if is_close {
            run.end = run.end.max(next.end);
        }
        is_close
    });
    runs
}

fn runs_of(pages: impl IntoIterator<Item = u64>) -> Runs {
    join(pages.into_iter().map(|page| page..page + PAGE_BYTES), 0)
}

impl WorkingSet {
    /// Takes the file offsets of pages.
    pub fn new(touched: Vec<u64>, written: Vec<u64>) -> Self {
        Self { version: VERSION, runs: runs_of(touched), written: runs_of(written), template: None }
    }

    /// Reads a session's log, which is the file offset of each fault as eight bytes.
    pub fn from_log(log: &[u8]) -> Self {
        Self::new(log.as_chunks().0.iter().map(|it| u64::from_le_bytes(*it)).collect(), Vec::new())
    }

    /// The set for a sandbox's next snapshot: its template's, and the pages that it has used.
    ///
    /// `diff` is a new reflink, into which a VMM has just written a diff snapshot. So exactly the
    /// pages of that diff are in the page cache.
    pub fn after_diff(self, diff: &File) -> Result<Self> {
        let template = self.template.unwrap_or(self.runs);
        let used = cached_pages(diff).context("cannot find the pages of the diff")?;
        let runs = join(runs_of(used.unwrap_or_default()).into_iter().chain(template.clone()), 0);
        Ok(Self { version: VERSION, runs, written: Vec::new(), template: Some(template) })
    }

    /// `None` if the snapshot has no set that can be read.
    pub fn of(snapshot: &Snapshot) -> Option<Self> {
        Self::read(&snapshot.working_set, &File::open(&snapshot.memory).ok()?).ok()
    }

    /// Starts to read a snapshot's set into the page cache, if it has one.
    pub fn read_ahead(snapshot: &Snapshot) {
        let (Some(set), Ok(memory)) = (Self::of(snapshot), File::open(&snapshot.memory)) else {
            return;
        };
        for run in join(set.runs, READ_GAP_BYTES) {
            let len = (run.end - run.start).try_into().ok();
            let _ = rustix::fs::fadvise(&memory, run.start, len, Advice::WillNeed);
        }
    }

    /// What the page server reads of a sandbox's snapshot before the guest's first fault.
    pub fn prefetched(self) -> Runs {
        join(self.runs, MAX_GAP_BYTES)
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        fs::write(path, serde_json::to_vec(self)?).context("cannot write the working set")
    }

    /// Reads the set of the memory file `memory`.
    pub fn read(path: &Path, memory: &File) -> Result<Self> {
        let read = || Self::load(File::open(path)?, memory.metadata()?.len());
        read().context("cannot read the working set")
    }

    pub(super) fn load(mut file: impl Read, memory_bytes: u64) -> Result<Self> {
        let mut text = Vec::new();
        file.read_to_end(&mut text)?;
        let set: Self = serde_json::from_slice(&text)?;
        ensure!(set.version == VERSION, "it has version {}", set.version);
        for runs in [&set.runs, &set.written].into_iter().chain(&set.template) {
            let mut end = 0;
            for run in runs {
                let aligned = (run.start | run.end).is_multiple_of(PAGE_BYTES);
                let placed = end <= run.start && run.start < run.end && run.end <= memory_bytes;
                ensure!(aligned && placed, "the run {run:?} is out of place");
                end = run.end;
            }
        }
        Ok(set)
    }
}

/// The offsets of a file's pages that are in the page cache, or `None` if there are too many.
fn cached_pages(file: &File) -> std::io::Result<Option<Vec<u64>>> {
    const CHUNK_BYTES: usize = 256 << 20;
    // SAFETY: the mapping is never read, so it does not matter if the file changes.
    let mapping = unsafe { Mmap::map(file) }?;
    let (mut pages, mut flags) = (Vec::new(), vec![0; CHUNK_BYTES / PAGE_BYTES as usize]);
    for start in (0..mapping.len()).step_by(CHUNK_BYTES) {
        let len = CHUNK_BYTES.min(mapping.len() - start);
        let address = mapping.as_ptr().wrapping_add(start).cast_mut().cast();
        // SAFETY: the range is mapped, and `flags` has a byte for each of its pages.
        if unsafe { libc::mincore(address, len, flags.as_mut_ptr()) } != 0 {
            return Err(std::io::Error::last_os_error());
        }
        let offsets = (start as u64..(start + len) as u64).step_by(PAGE_BYTES as usize);
        pages.extend(offsets.zip(&flags).filter(|(_, flag)| *flag & 1 != 0).map(|it| it.0));
        if pages.len() as u64 * PAGE_BYTES > MAX_USED_BYTES {
            return Ok(None);
        }
    }
    Ok(Some(pages))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_snapshots_set_is_its_templates_and_its_own_last_diff() {
        let diff_at = |page: u64, len: u64| {
            let file = tempfile::tempfile().unwrap();
            file.set_len(64 << 20).unwrap();
            file.write_all_at(&vec![1; len as usize], page * PAGE_BYTES).unwrap();
            file
        };
        let pages = |set: &WorkingSet| -> Vec<_> {
            set.runs.iter().map(|run| (run.start / PAGE_BYTES, run.end / PAGE_BYTES)).collect()
        };
        let template = WorkingSet::new(vec![0, PAGE_BYTES], Vec::new());
        let first = template.after_diff(&diff_at(1000, PAGE_BYTES)).unwrap();
        assert_eq!(pages(&first), [(0, 2), (1000, 1001)]);
        let second = first.after_diff(&diff_at(2, PAGE_BYTES)).unwrap();
        assert_eq!(pages(&second), [(0, 3)]);
        let large = second.after_diff(&diff_at(9, MAX_USED_BYTES + 1)).unwrap();
        assert_eq!(pages(&large), [(0, 2)]);
    }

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
