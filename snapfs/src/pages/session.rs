//! Serves one VM: Firecracker's handshake, the prefetch, then faults until the VMM ends.

use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};

use anyhow::{Context, Result, bail, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use serde::Deserialize;
use userfaultfd::{Error, Event, EventBuffer, Uffd};

use super::PAGE_BYTES;
use super::counters::Counters;
use super::descriptors::receive;
use super::download::Fetcher;
use super::image::Image;
use super::removed::Removed;

/// A fault loads its whole aligned block, since a round trip to this process costs more than the
/// copy.
const BLOCK_BYTES: u64 = 16 * PAGE_BYTES;

/// While each fault follows the last one's block, the blocks double up to this size.
const MAX_BLOCK_BYTES: u64 = 2 << 20;

/// Events are read in batches. The kernel lists faults first, and none can be served while a
/// removal is unread.
const EVENTS_PER_READ: usize = 64;

const MAX_HANDSHAKE_BYTES: usize = 64 * 1024;

/// A part of the guest's memory, as Firecracker describes it.
#[derive(Deserialize)]
struct Region {
    base_host_virt_addr: u64,
    size: u64,
    offset: u64,
}

impl Region {
    fn address_of(&self, offset: u64) -> usize {
        (self.base_host_virt_addr + (offset - self.offset)) as usize
    }
}

pub enum Extra {
    None,
    /// Each fault loads a single page, and is recorded in this file.
    Log(File),
    Fetcher(Fetcher),
}

struct Session<'a> {
    image: &'a Image,
    uffd: Uffd,
    regions: Vec<Region>,
    extra: Extra,
    vmm: &'a OwnedFd,
    removed: Removed,
    last_block: Range<u64>,
}

/// Serves one VM.
pub fn run(
    image: &Image,
    counters: &Counters,
    listener: UnixListener,
    vmm: OwnedFd,
    fifo: &File,
    extra: Extra,
) -> Result<()> {
    // Until the VMM connects, the daemon may cancel the session by closing the FIFO.
    let mut fds = [
        PollFd::new(&listener, PollFlags::IN),
        PollFd::new(&vmm, PollFlags::IN),
        PollFd::new(fifo, PollFlags::empty()),
    ];
    retry_on_intr(|| poll(&mut fds, None))?;
    if fds[1..].iter().any(|fd| !fd.revents().is_empty()) {
        return Ok(());
    }
    let (stream, _) = listener.accept()?;
    drop(listener);
    let Some((regions, uffd)) = handshake(&stream, &vmm)? else { return Ok(()) };
    for region in &regions {
        let fits = region.offset.checked_add(region.size).is_some_and(|end| end <= image.len());
        let fits = fits && region.base_host_virt_addr.checked_add(region.size).is_some();
        ensure!(fits, "the snapshot's memory file is shorter than the guest's memory");
    }
    // SAFETY: the descriptor is ours alone, and each ioctl fails cleanly if it is no userfaultfd.
    let uffd = unsafe { Uffd::from_raw_fd(uffd.into_raw_fd()) };
    let (removed, last_block) = Default::default();
    let mut session = Session { image, uffd, regions, extra, vmm: &vmm, removed, last_block };
    session.prefetch()?;
    counters.prefetched(image.working_set().map(|(_, bytes)| bytes.len() as u64).sum());
    let mut buffer = EventBuffer::new(EVENTS_PER_READ);
    while wait_for(session.uffd.as_fd(), &vmm)? {
        let mut faults = Vec::new();
        for event in session.uffd.read_events(&mut buffer)?.collect::<Vec<_>>() {
            match event? {
                Event::Pagefault { addr, .. } => faults.push(addr as u64),
                Event::Remove { start, end } => session.note_removal(start as u64..end as u64),
                event => bail!("unexpected event {event:?}"),
            }
        }
        for address in faults {
            session.serve_fault(address)?;
            counters.faulted();
        }
    }
    Ok(())
}

/// Waits until `fd` is readable. Returns false if the VMM ends first.
fn wait_for(fd: BorrowedFd, vmm: &OwnedFd) -> Result<bool> {
    let mut fds = [PollFd::new(&fd, PollFlags::IN), PollFd::new(vmm, PollFlags::IN)];
    retry_on_intr(|| poll(&mut fds, None))?;
    Ok(fds[1].revents().is_empty())
}

/// Reads Firecracker's handshake: one unframed JSON array, after which it sends nothing.
fn handshake(stream: &UnixStream, vmm: &OwnedFd) -> Result<Option<(Vec<Region>, OwnedFd)>> {
    let (mut text, mut fds, mut buffer) = (Vec::new(), Vec::new(), [0; 4096]);
    while wait_for(stream.as_fd(), vmm)? {
        let len = receive(stream.as_fd(), &mut buffer, &mut fds)?;
        text.extend(&buffer[..len]);
        fds.truncate(1);
        match serde_json::from_slice(&text) {
            Err(error) if error.is_eof() && len > 0 && text.len() < MAX_HANDSHAKE_BYTES => {}
            regions => {
                let regions = regions.context("the VMM's handshake is not understood")?;
                return Ok(Some((regions, fds.pop().context("the VMM sent no userfaultfd")?)));
            }
        }
    }
    Ok(None)
}

impl Extra {
    fn fetch(&mut self, range: &Range<u64>, vmm: &OwnedFd) -> Result<()> {
        if let Self::Fetcher(fetcher) = self { fetcher.fetch(range, vmm) } else { Ok(()) }
    }
}

impl Session<'_> {
    /// Loads the working set while faults wait. Most faults are for these pages, and copying a
    /// whole run is cheaper than serving each.
    fn prefetch(&mut self) -> Result<()> {
        for (offset, bytes) in self.image.working_set() {
            self.extra.fetch(&(offset..offset + bytes.len() as u64), self.vmm)?;
            for region in &self.regions {
                let start = offset.max(region.offset);
                let end = (offset + bytes.len() as u64).min(region.offset + region.size);
                if start < end {
                    let part = &bytes[(start - offset) as usize..(end - offset) as usize];
                    self.fill(region, start..end, Some(part))?;
                }
            }
        }
        self.regions.iter().try_for_each(|it| self.wake(it, it.offset..it.offset + it.size))
    }

    fn note_removal(&mut self, addresses: Range<u64>) {
        for Region { base_host_virt_addr: base, size, offset, .. } in &self.regions {
            let to_offset = |address: u64| offset + address.saturating_sub(*base).min(*size);
            self.removed.add(to_offset(addresses.start)..to_offset(addresses.end));
        }
    }

    fn serve_fault(&mut self, address: u64) -> Result<()> {
        let holds = |r: &&Region| address.wrapping_sub(r.base_host_virt_addr) < r.size;
        let region = self.regions.iter().find(holds).context("a fault lies outside the guest")?;
        let page = region.offset + (address - region.base_host_virt_addr) / PAGE_BYTES * PAGE_BYTES;
        let block = match &mut self.extra {
            Extra::Log(log) => {
                log.write_all(&page.to_le_bytes()).context("cannot record a fault")?;
                page..page + PAGE_BYTES
            }
            _ => block_for(page, &self.last_block),
        };
        let block = block.start.max(region.offset)..block.end.min(region.offset + region.size);
        let block = self.removed.uniform_part(block, page);
        let bytes = match self.removed.has(page) {
            true => None,
            false => self.extra.fetch(&block, self.vmm).map(|()| self.image.data(block.clone()))?,
        };
        self.fill(region, block.clone(), bytes)?;
        self.last_block = block.clone();
        self.wake(region, block)
    }

    /// A thread whose page is still missing faults again.
    fn wake(&self, region: &Region, range: Range<u64>) -> Result<()> {
        let (address, len) = (region.address_of(range.start), (range.end - range.start) as usize);
        self.uffd.wake(address as *mut _, len).context("cannot wake the guest")
    }

    /// Copies `bytes`, or zeros, into the guest pages for `range` of the file. Pages that are
    /// already present are left unchanged. It stops early if a removal is under way.
    fn fill(&self, region: &Region, range: Range<u64>, bytes: Option<&[u8]>) -> Result<()> {
        let address = region.address_of(range.start);
        let (len, page) = ((range.end - range.start) as usize, PAGE_BYTES as usize);
        let mut done = 0;
        while done < len {
            let (to, left) = ((address + done) as *mut _, len - done);
            // SAFETY: `bytes` covers the range, and the kernel writes only to missing pages of
            // another process.
            let result = unsafe {
                match bytes {
                    Some(bytes) => self.uffd.copy(bytes[done..].as_ptr().cast(), to, left, false),
                    None => self.uffd.zeropage(to, left, false),
                }
            };
            done += match result {
                Ok(filled) => filled,
                Err(Error::PartiallyCopied(filled)) if (1..=left).contains(&filled) => filled,
                Err(Error::PartiallyCopied(_)) => return Ok(()),
                Err(Error::CopyFailed(errno) | Error::ZeropageFailed(errno)) => {
                    match Errno::from_raw_os_error(errno as i32) {
                        // `AGAIN` is a partial zero fill, which did fill the first page, or a removal.
                        Errno::EXIST | Errno::AGAIN => page,
                        // The VMM is ending.
                        Errno::SRCH | Errno::NOENT => return Ok(()),
                        errno => return Err(errno).context("cannot fill the guest's memory"),
                    }
                }
                Err(error) => return Err(error).context("cannot fill the guest's memory"),
            };
        }
        Ok(())
    }
}

/// The part of the file to load for a fault on `page`.
fn block_for(page: u64, last: &Range<u64>) -> Range<u64> {
    if page == last.end {
        return page..page + (2 * (last.end - last.start)).clamp(BLOCK_BYTES, MAX_BLOCK_BYTES);
    }
    let start = page / BLOCK_BYTES * BLOCK_BYTES;
    start..start + BLOCK_BYTES
}
