//! The memory of a guest that maps its snapshot's file, as the VMM's page tables show it.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use kindling_snapfs::pages::{PAGE_BYTES, WorkingSet};
use procfs::process::{MMapPath, MemoryPageFlags, PageInfo, Process};

use crate::jail::kept;
use crate::{Vm, names};

/// Bounds the buffer that a run is copied through.
const MAX_COPY_BYTES: u64 = 1 << 20;

/// A part of the memory file, and where the VMM has mapped it.
struct Mapping {
    offsets: Range<u64>,
    address: u64,
}

impl Vm {
    /// The pages that the guest has touched, with some near them, and those that it has written.
    /// This blocks.
    pub fn mapped_working_set(&self) -> Result<WorkingSet> {
        let process = Process::new(self.process.pid() as i32)?;
        let (mut table, mut touched, mut written) = (process.pagemap()?, Vec::new(), Vec::new());
        for Mapping { offsets, address } in mappings(&process)? {
            let pages = (address / PAGE_BYTES) as usize..;
            for (offset, page) in offsets.step_by(PAGE_BYTES as usize).zip(pages) {
                let PageInfo::MemoryPage(flags) = table.get_info(page)? else { continue };
                if flags.contains(MemoryPageFlags::PRESENT) {
                    touched.push(offset);
                    written.extend((!flags.contains(MemoryPageFlags::FILE)).then_some(offset));
                }
            }
        }
        Ok(WorkingSet::new(touched, written))
    }

    /// Maps the working set into the VMM, and copies the pages that the guest will write. The guest
    /// must not have run yet. It does nothing if the file is not mapped. This blocks.
    ///
    /// A page that the guest reads and then writes costs it two VM exits, and after this only one.
    pub fn fault_in_working_set(&self) -> Result<()> {
        let (pid, path) = (self.process.pid(), self.jail.kept(kept::WORKING_SET));
        let Ok(file) = File::open(self.jail.root().join(names::MEMORY)) else { return Ok(()) };
        let set = WorkingSet::read(&path, &file)?;
        let memory = File::options().read(true).write(true).open(format!("/proc/{pid}/mem"))?;
        let mut buffer = vec![0; MAX_COPY_BYTES as usize];
        for Mapping { offsets, address } in mappings(&Process::new(pid as i32)?)? {
            let runs = set.written.iter().map(|run| (run, true));
            for (run, is_written) in runs.chain(set.runs.iter().map(|run| (run, false))) {
                let (start, end) = (run.start.max(offsets.start), run.end.min(offsets.end));
                for offset in (start..end).step_by(MAX_COPY_BYTES as usize) {
                    let bytes = &mut buffer[..MAX_COPY_BYTES.min(end - offset) as usize];
                    let address = address + (offset - offsets.start);
                    memory.read_exact_at(bytes, address).context("cannot map a page")?;
                    if is_written {
                        memory.write_all_at(bytes, address).context("cannot copy a page")?;
                    }
                }
            }
        }
        Ok(())
    }
}

fn mappings(process: &Process) -> Result<Vec<Mapping>> {
    let all = process.maps().context("cannot read the VMM's mappings")?.into_iter();
    let of_memory = all
        .filter(|it| matches!(&it.pathname, MMapPath::Path(path) if path.ends_with(names::MEMORY)));
    let describe = |map: procfs::process::MemoryMap| Mapping {
        offsets: map.offset..map.offset + (map.address.1 - map.address.0),
        address: map.address.0,
    };
    Ok(of_memory.map(describe).collect())
}
