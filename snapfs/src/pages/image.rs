//! A snapshot's memory as the page server holds it, shared by all the VMs restored from it.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use io_uring::{IoUring, opcode, types};
use memmap2::{Advice, Mmap};

use super::WorkingSet;
use super::working_set::{MAX_GAP_BYTES, join};
use crate::extents::data_extents;

const RING_ENTRIES: usize = 128;

pub struct Image {
    mapping: Mmap,
    extents: Vec<Range<u64>>,
    runs: Vec<Range<u64>>,
    /// The bytes of `runs`, concatenated. Unlike the page cache, this copy cannot be evicted
    /// between restores.
    prefetched: Option<Vec<u8>>,
}

impl Image {
    pub fn load(memory: &File, working_set: Option<&File>) -> Result<Self> {
        let image = Self::open(memory, working_set)?;
        let prefetched = read_runs(memory, &image.runs).context("cannot read the working set")?;
        Ok(Self { prefetched: Some(prefetched), ..image })
    }

    /// Maps an uncached file that only one VM will read. Unlike [`Self::load`], it keeps no copy of
    /// the working set, and reads only what is requested.
    pub fn map(memory: &File, working_set: &File) -> Result<Self> {
        let mut image = Self::open(memory, Some(working_set))?;
        let _ = image.mapping.advise(Advice::Random);
        image.runs = join(image.runs, MAX_GAP_BYTES);
        image.runs.iter().for_each(|run| image.read_ahead(run));
        Ok(image)
    }

    /// These parts of the file are yet to be written, so a hole there is not zeros.
    pub fn expecting(self, missing: &[Range<u64>]) -> Self {
        Self { extents: join(self.extents.into_iter().chain(missing.iter().cloned()), 0), ..self }
    }

    fn open(memory: &File, working_set: Option<&File>) -> Result<Self> {
        // SAFETY: a snapshot's memory file keeps its length, and no part of it is read before it
        // has its final contents.
        let mapping = unsafe { Mmap::map(memory) }.context("cannot map the memory file")?;
        let set = working_set.map(|file| WorkingSet::load(file, mapping.len() as u64));
        let set = set.transpose().context("the working set is damaged")?;
        let runs = set.map_or_else(Vec::new, |set| set.runs);
        Ok(Self { mapping, extents: data_extents(memory)?, runs, prefetched: None })
    }

    fn read_ahead(&self, range: &Range<u64>) {
        let (start, len) = (range.start as usize, (range.end - range.start) as usize);
        let _ = self.mapping.advise_range(Advice::WillNeed, start, len);
    }

    pub fn len(&self) -> u64 {
        self.mapping.len() as u64
    }

    /// The working set, as pairs of a file offset and the bytes there.
    pub fn working_set(&self) -> impl Iterator<Item = (u64, &[u8])> {
        let mut rest = self.prefetched.as_deref();
        self.runs.iter().map(move |run| {
            let (start, end) = (run.start as usize, run.end as usize);
            let held = rest.as_mut().and_then(|rest| rest.split_off(..end - start));
            (run.start, held.unwrap_or(&self.mapping[start..end]))
        })
    }

    /// The bytes of `range`, or `None` if it lies in a hole, and so is zeros.
    pub fn data(&self, range: Range<u64>) -> Option<&[u8]> {
        let next = self.extents.partition_point(|extent| extent.end <= range.start);
        let has_data = self.extents.get(next).is_some_and(|extent| extent.start < range.end);
        if has_data && self.prefetched.is_none() {
            self.read_ahead(&range);
        }
        has_data.then(|| &self.mapping[range.start as usize..range.end as usize])
    }
}

/// Reads scattered runs in batches, so that a cold disk works on many at once.
fn read_runs(file: &File, runs: &[Range<u64>]) -> io::Result<Vec<u8>> {
    let lengths = || runs.iter().map(|run| (run.end - run.start) as usize);
    let mut buffer = vec![0; lengths().sum()];
    let mut rest = &mut buffer[..];
    let mut reads = Vec::new();
    for (run, len) in runs.iter().zip(lengths()) {
        let piece;
        (piece, rest) = rest.split_at_mut(len);
        reads.push((run.start, piece));
    }
    // Some hosts forbid io_uring. The plain reads that finish a short read then do all the work.
    let mut ring = IoUring::new(RING_ENTRIES as u32).ok();
    for batch in reads.chunks_mut(RING_ENTRIES) {
        let done = ring.as_mut().map_or([0; RING_ENTRIES], |ring| read_batch(ring, file, batch));
        for ((offset, piece), done) in batch.iter_mut().zip(done) {
            file.read_exact_at(&mut piece[done..], *offset + done as u64)?;
        }
    }
    Ok(buffer)
}

/// Returns how much of each piece was read.
fn read_batch(
    ring: &mut IoUring,
    file: &File,
    batch: &mut [(u64, &mut [u8])],
) -> [usize; RING_ENTRIES] {
    for (index, (offset, piece)) in batch.iter_mut().enumerate() {
        let len = u32::try_from(piece.len()).unwrap_or(u32::MAX);
        let read = opcode::Read::new(types::Fd(file.as_raw_fd()), piece.as_mut_ptr(), len);
        // SAFETY: the piece outlives the read, since this returns only once all have completed.
        unsafe { ring.submission().push(&read.offset(*offset).build().user_data(index as u64)) }
            .expect("a batch fits the ring");
    }
    let (mut done, mut pending) = ([0; RING_ENTRIES], batch.len());
    while pending > 0 {
        // With a valid ring this fails only for transient causes: a signal, or a lack of memory.
        let _ = ring.submit_and_wait(pending);
        for completion in ring.completion() {
            done[completion.user_data() as usize] = completion.result().max(0) as usize;
            pending -= 1;
        }
    }
    done
}

#[cfg(test)]
mod tests {
    use std::io::{Seek, Write};

    use super::*;

    #[test]
    fn an_image_gives_its_working_set_and_knows_its_holes() {
        let memory = tempfile::tempfile().unwrap();
        memory.set_len(64 << 20).unwrap();
        let offsets: Vec<u64> = (0..300).map(|n| n * 65_536).collect();
        for offset in &offsets {
            memory.write_all_at(&offset.to_le_bytes().repeat(512), *offset).unwrap();
        }
        let log: Vec<u8> = offsets.iter().flat_map(|offset| offset.to_le_bytes()).collect();
        let mut set = tempfile::tempfile().unwrap();
        set.write_all(&serde_json::to_vec(&WorkingSet::from_log(&log)).unwrap()).unwrap();
        set.rewind().unwrap();

        let mapped = Image::map(&memory, &set).unwrap();
        set.rewind().unwrap();
        let image = Image::load(&memory, Some(&set)).unwrap();
        assert!(mapped.working_set().eq(image.working_set()));
        assert_eq!(image.working_set().count(), 300);
        for (offset, bytes) in image.working_set() {
            assert_eq!(bytes, offset.to_le_bytes().repeat(512));
            assert_eq!(image.data(offset..offset + 4096), Some(bytes));
        }
        assert_eq!(image.data(32 << 20..33 << 20), None);
    }
}
