//! The page server's main thread: it takes requests, and starts a thread for each.

use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Weak};

use anyhow::Result;
use parking_lot::Mutex;

use super::counters::Counters;
use super::descriptors::receive;
use super::download::{Fetcher, path_in};
use super::image::Image;
use super::session::{self, Extra};
use super::{DOWNLOADING, PREFETCH, RECORD, REQUEST_FDS};
use crate::TemplateFile;

/// Serves the requests on `control`. Returns once the daemon and the last VM are gone.
pub fn serve(control: BorrowedFd, counters: BorrowedFd) -> Result<()> {
    let counters = &Counters::map(counters)?;
    let images = &Images::default();
    std::thread::scope(|scope| {
        loop {
            let (mut mode, mut fds) = ([0], Vec::new());
            if receive(control, &mut mode, &mut fds)? == 0 {
                return Ok(());
            }
            // A request that cannot be served is dropped, which its sender sees as a closed FIFO.
            if let Ok(fds) = fds.try_into() {
                let serve = move || serve_one(images, counters, mode[0], fds);
                let _ = std::thread::Builder::new().spawn_scoped(scope, serve);
            }
        }
    })
}

fn serve_one(images: &Images, counters: &Counters, mode: u8, fds: [OwnedFd; REQUEST_FDS]) {
    let [fifo, listener, memory, pages, vmm] = fds;
    let (mut fifo, memory, pages) = (File::from(fifo), File::from(memory), File::from(pages));
    let open = || -> Result<_> {
        Ok(match mode {
            RECORD => (Image::load(&memory, None)?.into(), Extra::Log(pages)),
            PREFETCH => (images.get(memory, pages)?, Extra::None),
            DOWNLOADING => {
                let set = File::open(path_in(&pages, "..").join(TemplateFile::WorkingSet.name()))?;
                let fetcher = Fetcher::open(pages)?;
                (
                    Image::map(&memory, &set)?.expecting(&fetcher.missing).into(),
                    Extra::Fetcher(fetcher),
                )
            }
            _ => (Image::map(&memory, &pages)?.into(), Extra::None),
        })
    };
    let run = |(image, extra): (Arc<Image>, _)| {
        session::run(&image, counters, listener.into(), vmm, &fifo, extra)
    };
    if let Err(error) = open().and_then(run) {
        let _ = fifo.write_all(format!("{error:#}").as_bytes());
    }
}

/// The template images in use, by device and inode. Each is freed with its last session.
#[derive(Default)]
struct Images(Mutex<HashMap<(u64, u64), Weak<Image>>>);

impl Images {
    fn get(&self, memory: File, working_set: File) -> Result<Arc<Image>> {
        let metadata = memory.metadata()?;
        let key = (metadata.dev(), metadata.ino());
        let mut images = self.0.lock();
        if let Some(image) = images.get(&key).and_then(Weak::upgrade) {
            return Ok(image);
        }
        let image = Arc::new(Image::load(&memory, Some(&working_set))?);
        images.retain(|_, image| image.strong_count() > 0);
        images.insert(key, Arc::downgrade(&image));
        Ok(image)
    }
}
