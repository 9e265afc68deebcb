//! Lists a disk's free blocks, which the host then frees in its store. Firecracker's drives have no
//! discard.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;

use kindling_wire::disks::{BLOCK_BYTES, FreeBlocks, MAX_FREE_RUNS};

use crate::disks::Frozen;
use crate::sys;

const FS_IOC_GETFSMAP: libc::c_ulong = 0xc0c0_583b;
const FMR_OF_SPECIAL_OWNER: u32 = 0x10;
const FMR_OF_LAST: u32 = 0x20;
const FMR_OWN_FREE: u64 = 1;
const RECORDS_PER_CALL: usize = 256;

/// The kernel's `struct fsmap`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Record {
    device: u32,
    flags: u32,
    physical: u64,
    owner: u64,
    offset: u64,
    length: u64,
    reserved: [u64; 3],
}

/// The kernel's `struct fsmap_head`, with its records.
#[repr(C)]
struct Query {
    flags: [u32; 2],
    capacity: u32,
    count: u32,
    reserved: [u64; 6],
    bounds: [Record; 2],
    records: [Record; RECORDS_PER_CALL],
}

/// The runs stay free for as long as the file system stays frozen.
pub fn list(root: &File, max_used_bytes: u64) -> io::Result<(FreeBlocks, Option<Frozen>)> {
    let stats = rustix::fs::fstatvfs(root)?;
    let used_bytes = (stats.f_blocks - stats.f_bfree) * stats.f_frsize;
    if used_bytes > max_used_bytes {
        return Ok((FreeBlocks { used_bytes, runs: Vec::new() }, None));
    }
    let frozen = Frozen::new(root)?;
    Ok((FreeBlocks { used_bytes, runs: longest_free_runs(root)? }, Some(frozen)))
}

fn longest_free_runs(root: &File) -> io::Result<Vec<(u32, u32)>> {
    let (empty, (device, flags), most) = (Record::default(), (u32::MAX, u32::MAX), u64::MAX);
    let mut query = Query {
        flags: [0; 2],
        capacity: RECORDS_PER_CALL as u32,
        count: 0,
        reserved: [0; 6],
        bounds: [
            empty,
            Record { device, flags, physical: most, owner: most, offset: most, ..empty },
        ],
        records: [empty; RECORDS_PER_CALL],
    };
    let mut longest = BinaryHeap::new();
    loop {
        // SAFETY: the query has room for as many records as it says.
        unsafe { sys::ioctl(root.as_fd(), FS_IOC_GETFSMAP, &mut query) }?;
        let records = &query.records[..query.count as usize];
        let is_free =
            |it: &&Record| it.flags & FMR_OF_SPECIAL_OWNER != 0 && it.owner == FMR_OWN_FREE;
        for Record { physical, length, .. } in records.iter().filter(is_free) {
            let (first, end) = (physical.div_ceil(BLOCK_BYTES), (physical + length) / BLOCK_BYTES);
            longest.push(Reverse((end.saturating_sub(first) as u32, first as u32)));
            if longest.len() > MAX_FREE_RUNS {
                longest.pop();
            }
        }
        match records.last() {
            Some(last) if last.flags & FMR_OF_LAST == 0 => query.bounds[0] = *last,
            _ => {
                return Ok(longest.into_iter().map(|Reverse((len, first))| (first, len)).collect());
            }
        }
    }
}
