//! Creates a TAP device, which Linux allows by ioctl only.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

/// Makes a TAP in this thread's namespace. It outlives the call, and `uid` may attach to it.
pub fn create(name: &str, uid: u32) -> io::Result<()> {
    let tun = File::options().read(true).write(true).open("/dev/net/tun")?;
    let flags = (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as libc::c_short;
    // SAFETY: `ifreq` is plain data, for which all zeros is a valid value.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_ifru.ifru_flags = flags;
    for (to, from) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(name.bytes()) {
        *to = from as libc::c_char;
    }
    let fd = tun.as_raw_fd();
    // SAFETY: the first call takes an `ifreq` that outlives it, and the others take numbers.
    let failed = unsafe {
        libc::ioctl(fd, libc::TUNSETIFF, &mut request) < 0
            || libc::ioctl(fd, libc::TUNSETOWNER, libc::c_ulong::from(uid)) < 0
            || libc::ioctl(fd, libc::TUNSETPERSIST, 1 as libc::c_ulong) < 0
    };
    if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
}
