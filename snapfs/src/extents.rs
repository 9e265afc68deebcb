//! Which parts of a file have data, and which it shares with another.

use std::fs::File;
use std::io;
use std::ops::Range;

use fiemap::{Fiemap, FiemapExtent, FiemapExtentFlags as Flags};
use rustix::fs::{FallocateFlags, SeekFrom};
use rustix::io::Errno;

/// The parts of a file that are not holes, in order.
pub fn data_extents(file: &File) -> io::Result<Vec<Range<u64>>> {
    let (mut extents, mut end) = (Vec::new(), 0);
    loop {
        let start = match rustix::fs::seek(file, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => return Ok(extents),
            result => result?,
        };
        end = rustix::fs::seek(file, SeekFrom::Hole(start))?;
        extents.push(start..end);
    }
}

/// The parts in which two files have the same blocks of the disk, in order. Both must be on
/// one file system, and not be changing. If that cannot tell, there are none.
pub fn shared_extents(one: &File, other: &File) -> Vec<Range<u64>> {
    let (ones, others, mut shared) = (placed(one), placed(other), Vec::new());
    let range = |it: &FiemapExtent| it.fe_logical..it.fe_logical + it.fe_length;
    let shift = |it: &FiemapExtent| it.fe_physical.wrapping_sub(it.fe_logical);
    for extent in &ones {
        let same = overlapping(&others, &range(extent), range)
            .iter()
            .filter(|it| shift(it) == shift(extent));
        shared.extend(
            same.map(|it| {
                it.fe_logical.max(extent.fe_logical)..range(it).end.min(range(extent).end)
            }),
        );
    }
    shared
}

/// The extents whose address says what they hold. That of a compressed one does not.
fn placed(file: &File) -> Vec<FiemapExtent> {
    // Data that is only in the page cache has the address of what it replaces.
    if file.sync_data().is_err() {
        return Vec::new();
    }
    let is_plain =
        |it: &FiemapExtent| it.fe_flags.difference(Flags::LAST).bits() == Flags::SHARED.bits();
    Fiemap::new(file).map_while(Result::ok).filter(is_plain).collect()
}

/// Frees a part of a file, which then reads as zeros.
pub fn punch_hole(file: &File, range: Range<u64>) -> io::Result<()> {
    let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    Ok(rustix::fs::fallocate(file, flags, range.start, range.end - range.start)?)
}

/// Those of `all`, which are in order and disjoint, that overlap `wanted`.
pub fn overlapping<'a, T>(
    all: &'a [T],
    wanted: &Range<u64>,
    range: impl Fn(&T) -> Range<u64>,
) -> &'a [T] {
    let rest = &all[all.partition_point(|it| range(it).end <= wanted.start)..];
    &rest[..rest.partition_point(|it| range(it).start < wanted.end)]
}

/// The parts of `whole` that none of `parts`, which are in order, covers.
pub fn gaps(whole: Range<u64>, parts: impl IntoIterator<Item = Range<u64>>) -> Vec<Range<u64>> {
    let (mut gaps, mut start) = (Vec::new(), whole.start);
    for part in parts.into_iter().chain(std::iter::once(whole.end..whole.end)) {
        gaps.extend(Some(start..part.start.min(whole.end)).filter(|gap| !gap.is_empty()));
        start = start.max(part.end);
    }
    gaps
}
