//! Runs code in another network namespace. Each call uses a new thread that exits afterwards, so no
//! other work can run in that namespace by mistake.

use std::fs::File;
use std::os::fd::BorrowedFd;

use anyhow::{Context, Result, anyhow};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};

/// Makes an empty namespace, which lasts for as long as the file or a socket in it.
pub fn new_namespace() -> Result<File> {
    on_own_thread(|| {
        // SAFETY: only unsharing the descriptor table can invalidate what other threads hold.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }
            .context("cannot make a namespace")?;
        Ok(File::open("/proc/thread-self/ns/net")?)
    })
}

/// The sockets, threads and processes that `job` makes belong to the namespace.
pub fn in_namespace<T: Send>(
    namespace: BorrowedFd,
    job: impl FnOnce() -> Result<T> + Send,
) -> Result<T> {
    on_own_thread(|| {
        move_into_link_name_space(namespace, Some(LinkNameSpaceType::Network))
            .context("cannot enter a namespace")?;
        job()
    })
}

fn on_own_thread<T: Send>(job: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, job);
        thread.context("cannot start a thread")?.join().map_err(|_| anyhow!("a thread panicked"))?
    })
}
