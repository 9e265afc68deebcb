//! Device nodes, with the groups and modes that udev gives them on Debian.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;

use anyhow::{Context, Result};
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};

use crate::account::Account;
use crate::modules;

/// Each device's name, mode and group. The group applies only if the image has it.
const PERMISSIONS: [(&str, u32, &str); 17] = [
    ("autofs", 0o644, "root"),
    ("fuse", 0o666, "root"),
    ("loop-control", 0o660, "disk"),
    ("mem", 0o640, "kmem"),
    ("net/tun", 0o666, "root"),
    ("ptmx", 0o666, "tty"),
    ("tty", 0o666, "tty"),
    ("ttyS0", 0o660, "dialout"),
    ("udmabuf", 0o660, "kvm"),
    ("vda", 0o660, "disk"),
    ("vdb", 0o660, "disk"),
    ("vdc", 0o660, "disk"),
    ("vdd", 0o660, "disk"),
    ("vde", 0o660, "disk"),
    ("vfio/vfio", 0o666, "root"),
    ("vhost-net", 0o660, "kvm"),
    ("vhost-vsock", 0o660, "kvm"),
];

pub fn prepare() -> Result<()> {
    // Opening one of these nodes is what loads its module.
    let listed = fs::read_to_string(modules::folder().join("modules.devname")).unwrap_or_default();
    for (name, kind, device) in listed.lines().filter_map(parse_node) {
        let path = Path::new("/dev").join(name);
        if !path.exists() {
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            mknodat(CWD, &path, kind, Mode::from(0o600), device)
                .with_context(|| format!("cannot make {}", path.display()))?;
        }
    }
    for (name, mode, group) in PERMISSIONS {
        let path = Path::new("/dev").join(name);
        if path.exists() {
            chown(&path, None, Account::find(&format!("0:{group}")).map(|account| account.gid))?;
            fs::set_permissions(&path, Permissions::from_mode(mode))?;
        }
    }
    Ok(())
}

/// Parses a line such as `tun net/tun c10:200`.
fn parse_node(line: &str) -> Option<(&str, FileType, u64)> {
    let mut words = line.split_whitespace().skip(1);
    let (name, numbers) = (words.next()?, words.next()?);
    let (kind, numbers) = match numbers.split_at_checked(1)? {
        ("c", numbers) => (FileType::CharacterDevice, numbers),
        ("b", numbers) => (FileType::BlockDevice, numbers),
        _ => return None,
    };
    let (major, minor) = numbers.split_once(':')?;
    Some((name, kind, makedev(major.parse().ok()?, minor.parse().ok()?)))
}
