//! Searches a running guest's memory and disk, from outside it.

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::{SeekFrom, seek};

const PAGE: u64 = 4096;
const STEP: u64 = 4 << 20;

/// Returns whether each needle is in a page that the VMM has touched: the guest's, or its own.
pub fn memory<const N: usize>(vmm: u32, needles: [&str; N]) -> [bool; N] {
    let open = |name| File::open(format!("/proc/{vmm}/{name}")).unwrap();
    let (pagemap, mut present) = (open("pagemap"), Vec::<Range<u64>>::new());
    for line in fs::read_to_string(format!("/proc/{vmm}/maps")).unwrap().lines() {
        // Other mappings hold code, or belong to the kernel.
        let Some((range, _)) = line.split_once(" rw-").filter(|_| !line.contains("anon_inode"))
        else {
            continue;
        };
        let [start, end] =
            [0, 1].map(|at| u64::from_str_radix(range.split('-').nth(at).unwrap(), 16).unwrap());
        let mut entries = vec![0; ((end - start) / PAGE * 8) as usize];
        pagemap.read_exact_at(&mut entries, start / PAGE * 8).unwrap();
        // Bit 63 is set for a page in memory, and bit 62 for one in swap.
        let pages = entries.chunks(8).zip((start..).step_by(PAGE as usize));
        for (_, page) in pages.filter(|(entry, _)| entry[7] >> 6 != 0) {
            match present.last_mut() {
                Some(run) if run.end == page => run.end += PAGE,
                _ => present.push(page..page + PAGE),
            }
        }
    }
    search(&open("mem"), present, needles)
}

/// Returns whether the file contains each needle. One that has been deleted contains none.
pub fn file<const N: usize>(path: &Path, needles: [&str; N]) -> [bool; N] {
    let (file, mut end) = match File::open(path) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return [false; N],
        file => (file.unwrap(), 0),
    };
    let extents = std::iter::from_fn(|| {
        let start = seek(&file, SeekFrom::Data(end)).ok()?;
        end = seek(&file, SeekFrom::Hole(start)).unwrap();
        Some(start..end)
    });
    search(&file, extents, needles)
}

fn search<const N: usize>(
    file: &File,
    ranges: impl IntoIterator<Item = Range<u64>>,
    needles: [&str; N],
) -> [bool; N] {
    let (mut found, mut buffer) = ([false; N], vec![0; (STEP + PAGE) as usize]);
    for range in ranges {
        for start in range.clone().step_by(STEP as usize) {
            // The reads overlap, so that a needle on a boundary is still found.
            let bytes = &mut buffer[..(range.end - start).min(STEP + PAGE) as usize];
            file.read_exact_at(bytes, start).unwrap();
            for (found, needle) in found.iter_mut().zip(needles) {
                *found |= memchr::memmem::find(bytes, needle.as_bytes()).is_some();
            }
        }
    }
    found
}
