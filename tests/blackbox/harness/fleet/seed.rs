//! A fleet's first start uploads `base`, which takes longer than most tests do. So one fleet is
//! started and stopped, and tests begin on a copy of its database, its bucket and its nodes' folders.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::Signal;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use super::{CONTROLS, Fleet, NODES};
use crate::harness::program::printed;
use crate::harness::{daemon, setting};

/// Returns a folder with `postgres`, `bucket`, and a folder for each node. It is kept for as long as
/// the program, the VMM and the state folder's templates stay the same.
pub async fn seed() -> PathBuf {
    let original = PathBuf::from(setting("KINDLING_STATE_DIR"));
    let inputs =
        r#"stat -Lc '%s %y' "$(command -v kindling)"; cat "$0"/store/templates/*/*/manifest.json"#;
    let inputs = printed(Command::new("sh").args(["-c", inputs]).arg(&original));
    let name = hex::encode(&Sha256::digest(inputs + &setting("KINDLING_TEST_VMM"))[..8]);
    let seeds = original.with_file_name("fleet-seeds");
    fs::create_dir_all(&seeds).unwrap();
    let (lock, seed) = (File::open(&seeds).unwrap(), seeds.join(name));
    lock.lock().unwrap();
    if !seed.exists() {
        fs::read_dir(&seeds)
            .unwrap()
            .for_each(|old| fs::remove_dir_all(old.unwrap().path()).unwrap());
        let draft = TempDir::new_in(&seeds).unwrap();
        make(&original, draft.path()).await;
        fs::rename(draft.keep(), &seed).unwrap();
    }
    seed
}

async fn make(original: &Path, seed: &Path) {
    let folder = TempDir::with_prefix_in("test-", original.parent().unwrap()).unwrap();
    daemon::copy_store(original, folder.path());
    let mut fleet = Fleet::new(folder.path(), CONTROLS.len(), None).await;
    fleet.start_all().await;
    fleet.await_base().await;
    assert!(fleet.end_all(Signal::TERM));
    fleet.postgres.stop(Signal::INT);
    fleet.minio.kill();
    copy(fleet.postgres.data(), seed.join("postgres"));
    copy(fleet.minio.data(), seed.join("bucket"));
    NODES.iter().for_each(|node| copy(fleet.state(node), seed.join(node)));
    // The fleet's last check needs it.
    fleet.postgres.start_again().await;
}

pub fn copy(from: impl AsRef<Path>, to: impl AsRef<Path>) {
    printed(Command::new("cp").args(["-aT", "--reflink=auto"]).args([from.as_ref(), to.as_ref()]));
}
