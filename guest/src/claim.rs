//! Gives a clone its own time, randomness and names.

use std::fs::{self, File, Metadata};
use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};
use kindling_wire::Claim;
use rustix::time::{ClockId, Timespec, clock_settime};

use crate::sys::ioctl;

const RNDADDENTROPY: libc::c_ulong = 0x4008_5203;
const RNDRESEEDCRNG: libc::c_ulong = 0x5207;

const IPV6_HOSTS: &str =
    "::1 localhost ip6-localhost ip6-loopback\nff02::1 ip6-allnodes\nff02::2 ip6-allrouters\n";

#[repr(C)]
struct Entropy {
    bits: libc::c_int,
    len: libc::c_int,
    bytes: [u8; 32],
}

/// What the last claim set.
pub struct Identity {
    random: File,
    hostname: String,
    machine_id: String,
    pub env: Vec<(String, String)>,
}

impl Identity {
    pub fn new() -> Result<Self> {
        let random = File::open("/dev/urandom").context("cannot open /dev/urandom")?;
        Ok(Self { random, hostname: String::new(), machine_id: String::new(), env: Vec::new() })
    }

    /// Applies a claim. A pooled guest gets its hostname and machine id during warm-up, so the
    /// claim on the create path skips writing them.
    pub fn apply(&mut self, claim: Claim) -> Result<()> {
        let tv_sec = (claim.unix_time_ns / 1_000_000_000) as i64;
        let tv_nsec = (claim.unix_time_ns % 1_000_000_000) as i64;
        clock_settime(ClockId::Realtime, Timespec { tv_sec, tv_nsec })
            .context("cannot set the clock")?;
        self.reseed(claim.entropy).context("cannot reseed the kernel")?;
        if claim.hostname != self.hostname {
            let name = &claim.hostname;
            rustix::system::sethostname(name.as_bytes()).context("cannot set the hostname")?;
            replace_file("/etc/hostname", &format!("{name}\n"))?;
            let hosts = format!("127.0.0.1 localhost\n127.0.1.1 {name}\n{IPV6_HOSTS}");
            replace_file("/etc/hosts", &hosts)?;
        }
        if claim.machine_id != self.machine_id {
            replace_file("/etc/machine-id", &format!("{}\n", claim.machine_id))?;
        }
        (self.hostname, self.machine_id, self.env) = (claim.hostname, claim.machine_id, claim.env);
        Ok(())
    }

    /// Adding entropy alone would leave all clones with the same random stream until the next
    /// reseed.
    fn reseed(&self, bytes: [u8; 32]) -> std::io::Result<()> {
        let mut entropy = Entropy { bits: 256, len: 32, bytes };
        // SAFETY: `Entropy` is the kernel's `rand_pool_info`, and reseeding ignores its argument.
        unsafe {
            ioctl(self.random.as_fd(), RNDADDENTROPY, &mut entropy)?;
            ioctl(self.random.as_fd(), RNDRESEEDCRNG, &mut 0)
        }
    }
}

/// Writes a regular file, replacing any link that the image has at `path`.
pub fn replace_file(path: &str, text: &str) -> Result<()> {
    // The snapshot's files have contents of the same length. Overwriting them in place avoids the
    // file system's allocators, whose pages a restored guest would have to fault in.
    let fits = |old: Metadata| old.is_file() && old.nlink() == 1 && old.len() == text.len() as u64;
    if !fs::symlink_metadata(path).is_ok_and(fits) {
        let _ = fs::remove_file(path);
    }
    let file = File::options().write(true).create(true).truncate(false).open(path);
    file.and_then(|mut file| file.write_all(text.as_bytes()))
        .with_context(|| format!("cannot write {path}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_replaced_whole_and_never_through_a_link() {
        let folder = tempfile::tempdir().unwrap();
        let [plain, soft, hard] = ["plain", "soft", "hard"].map(|name| folder.path().join(name));
        for text in ["a long one", "short", "other"] {
            replace_file(plain.to_str().unwrap(), text).unwrap();
            assert_eq!(fs::read_to_string(&plain).unwrap(), text);
        }
        std::os::unix::fs::symlink("plain", &soft).unwrap();
        fs::hard_link(&plain, &hard).unwrap();
        for link in [soft, hard] {
            replace_file(link.to_str().unwrap(), "fresh").unwrap();
            assert_eq!(fs::read_to_string(link).unwrap(), "fresh");
            assert_eq!(fs::read_to_string(&plain).unwrap(), "other");
        }
    }
}
