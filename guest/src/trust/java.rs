//! Adds the gateway's CA to a JDK's own trust store, just before the JDK runs.
//!
//! A JDK ignores the system's roots, announces on stderr any variable that could change them, and
//! can be unpacked at any time. So fanotify blocks the first run of each program on the root disk
//! until this thread has looked for a trust store beside it. Later runs are not blocked. Nor are
//! programs in the system directories, where a new sandbox's first command usually is.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use kindling_archive::TEMP_PREFIX;

use super::keystore;
use crate::sys::{Fanotify, fd_path};

const SYSTEM_FOLDERS: [&str; 4] = ["/bin", "/sbin", "/usr/bin", "/usr/sbin"];

/// Relative to the parent of `bin`: in a JDK, a JDK before version 9, and a `jpackage` application.
const TRUST_STORES: [&str; 3] =
    ["lib/security/cacerts", "jre/lib/security/cacerts", "lib/runtime/lib/security/cacerts"];

const MAX_STORE_BYTES: u64 = 4 << 20;

/// `certificate` is in DER.
pub fn watch(certificate: Vec<u8>) -> Result<()> {
    let fanotify = Fanotify::block_programs_on(File::open("/")?.as_fd())?;
    for folder in SYSTEM_FOLDERS.into_iter().flat_map(File::open) {
        // Before Linux 6.0 this fails, and each of those programs is blocked once.
        let _ = fanotify.ignore_children(folder.as_fd());
    }
    // If the thread ends, its descriptor closes, and no program is blocked any more.
    let serve = move || -> std::io::Result<()> {
        // Commands wait for this thread, so it must run however busy the guest is.
        rustix::process::setpriority_process(None, -20)?;
        loop {
            let program = fanotify.next_program()?;
            let path = fs::read_link(fd_path(&program));
            match path.ok().as_deref().and_then(trust_store_of) {
                Some(store) => drop(add_to(&store, &certificate)),
                None => drop(fanotify.ignore(program.as_fd())),
            }
            // This fails if the program's process was killed meanwhile.
            let _ = fanotify.allow(program.as_fd());
        }
    };
    Ok(std::thread::Builder::new().name("java-trust".into()).spawn(serve).map(drop)?)
}

fn trust_store_of(program: &Path) -> Option<PathBuf> {
    let home = program.parent().filter(|folder| folder.ends_with("bin"))?.parent()?;
    TRUST_STORES.into_iter().find_map(|store| fs::canonicalize(home.join(store)).ok())
}

/// Replaces the store atomically, since another JDK process may be reading it.
fn add_to(store: &Path, certificate: &[u8]) -> Result<()> {
    // Opening a FIFO would wait for a writer.
    let old = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(store)?;
    let (found, mut bytes) = (old.metadata()?, Vec::new());
    ensure!(found.is_file() && found.len() <= MAX_STORE_BYTES, "it is no trust store");
    old.take(MAX_STORE_BYTES).read_to_end(&mut bytes)?;
    if memchr::memmem::find(&bytes, certificate).is_some() {
        return Ok(());
    }
    let bytes = keystore::with_certificate(&bytes, certificate).context("its format is unknown")?;
    let draft = store.with_file_name(format!("{TEMP_PREFIX}cacerts"));
    let _ = fs::remove_file(&draft);
    let mut new = File::create_new(&draft)?;
    let replaced = new
        .write_all(&bytes)
        .and_then(|()| fchown(&new, Some(found.uid()), Some(found.gid())))
        .and_then(|()| new.set_permissions(found.permissions()))
        .and_then(|()| fs::rename(&draft, store));
    Ok(replaced.inspect_err(|_| drop(fs::remove_file(&draft)))?)
}
