//! Freezes every process but the agent, from just before a snapshot until the next claim.

use std::fs;
use std::path::PathBuf;

/// The `cgroup.freeze` files that the agent has set.
#[derive(Default)]
pub struct Freezer(Vec<PathBuf>);

impl Freezer {
    /// Freezes every top-level cgroup, since container engines create their own. A cgroup that the
    /// user had already frozen stays frozen after [`Self::thaw`].
    pub fn freeze(&mut self) {
        for group in fs::read_dir("/sys/fs/cgroup").into_iter().flatten().flatten() {
            let switch = group.path().join("cgroup.freeze");
            if fs::read(&switch).is_ok_and(|it| it == b"0\n") && fs::write(&switch, "1").is_ok() {
                self.0.push(switch);
            }
        }
    }

    pub fn thaw(&mut self) {
        for switch in self.0.drain(..) {
            let _ = fs::write(switch, "0");
        }
    }
}
