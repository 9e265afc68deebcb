//! Gives a clone its own time, randomness and names.

use std::fs::File;
use std::os::fd::AsFd;

use anyhow::{Context, Result};
use kindling_wire::Claim;
use rustix::time::{ClockId, Timespec, clock_settime};

use crate::name_files;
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
            name_files::write("hostname", &format!("{name}\n"))?;
            let hosts = format!("127.0.0.1 localhost\n127.0.1.1 {name}\n{IPV6_HOSTS}");
            name_files::write("hosts", &hosts)?;
        }
        if claim.machine_id != self.machine_id {
            name_files::write("machine-id", &format!("{}\n", claim.machine_id))?;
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
