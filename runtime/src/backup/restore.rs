//! Gives an empty host the state of a backup. No daemon runs meanwhile.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use kindling_artifacts::{Bucket, Download, Location};
use kindling_model::{Backup, DEFAULT_TEMPLATE};
use kindling_snapfs::{StateDir, Store, remove_tree};
use rusqlite::{Connection, OpenFlags};

use super::files;
use super::index::{STATE, SYSTEM, Target};
use crate::artifacts::Artifacts;
use crate::config::Config;

/// The tables that an empty host has no rows in, by the database's place in [`files::databases`].
const TABLES: [&[&str]; 6] = [
    &["sandboxes", "checkpoints"],
    &["volumes"],
    &["secrets"],
    &["customer_keys"],
    &["tenants"],
    &[],
];

/// If it is interrupted, no daemon starts until it has been run again. It needs no customer's key.
/// This blocks.
pub fn restore(store: &Store, config: &Config, url: &str, passphrase: &str) -> Result<Backup> {
    let (url, state, scratch): (Location, _, _) =
        (url.parse()?, store.state(), store.scratch("restore")?);
    if !state.unfinished_restore().exists() {
        check_empty(store)?;
    }
    let (target, index) =
        Target::open(&url, &Bucket::own_variables(), passphrase, scratch.path().join("manifests"))?;
    let index = index.with_context(|| format!("there is no backup at {url}"))?;
    let (from, key) = (Arc::new(target.repository), Arc::new(target.key));
    index.artifacts.iter().try_for_each(|(name, digest)| from.import(name, *digest))?;
    let files = scratch.path().join("files");
    for name in [STATE, SYSTEM] {
        Download::begin(from.clone(), &from.load(name)?, Some(key.clone()), &files, |_| None)?
            .fetch_all()?;
    }

    File::create(state.unfinished_restore()).and_then(|_| File::open(state.path())?.sync_all())?;
    let own = Artifacts::open(state, config.artifacts.clone(), None)?.repository;
    own.survey()?;
    for name in index.artifacts.keys().filter(|name| ![STATE, SYSTEM].contains(&name.as_str())) {
        own.copy_from(&from, name, None)?;
    }
    store.remove_templates()?;
    index
        .templates
        .iter()
        .try_for_each(|(name, (number, note))| note.write(store, name, *number))?;
    for folder in [store.kernel_dir(), store.vmm_dir()] {
        let restored = files.join(files::name_of(&folder));
        remove_tree(&folder)?;
        fs::create_dir_all(&restored).and_then(|()| fs::rename(restored, folder))?;
    }
    fs::create_dir_all(store.kernel_dir().join("modules"))?;
    index
        .firecracker
        .iter()
        .try_for_each(|name| symlink(name, store.vmm_dir().join("firecracker")))?;
    install_state(state, &files)?;
    [state.path(), &state.store()]
        .into_iter()
        .try_for_each(|it| anyhow::Ok(rustix::fs::syncfs(File::open(it)?)?))?;
    fs::remove_file(state.unfinished_restore())?;
    File::open(state.path())?.sync_all()?;
    Ok(Backup { copied_bytes: from.bucket.traffic().downloaded_bytes, ..index.summary })
}

fn check_empty(store: &Store) -> Result<()> {
    let (path, remedy) = (store.state().path().display(), "restore into an empty state directory");
    ensure!(!store.state().membership().exists(), "{path} is a node's; {remedy}");
    stored_data(store)?.map_or(Ok(()), |what| bail!("{path} has {what} already; {remedy}"))
}

/// Names something that users have stored. What `kindling setup` has made does not count.
pub(crate) fn stored_data(store: &Store) -> Result<Option<String>> {
    for (path, tables) in
        files::databases(store.state()).iter().zip(TABLES).filter(|(path, _)| path.exists())
    {
        let db = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        for table in tables {
            let has_rows = db.table_exists(None, *table)?
                && db.prepare(&format!("SELECT 1 FROM {table}"))?.exists([])?;
            if has_rows {
                return Ok(Some(table.replace('_', " ")));
            }
        }
    }
    let is_base = |name: &String| name.split('+').next() == Some(DEFAULT_TEMPLATE);
    Ok((!store.template_names()?.iter().all(is_base)).then(|| "templates".into()))
}

fn install_state(state: &StateDir, from: &Path) -> Result<()> {
    for database in files::databases(state) {
        for log in ["db-wal", "db-shm"] {
            let _ = fs::remove_file(database.with_extension(log));
        }
    }
    for path in files::databases(state).iter().chain(&files::key_files(state)) {
        let restored = from.join(files::name_of(path));
        if restored.exists() {
            fs::set_permissions(&restored, Permissions::from_mode(0o600))?;
            fs::copy(restored, path).with_context(|| format!("cannot write {}", path.display()))?;
        }
    }
    Ok(())
}
