//! Private copies of a state directory, which may be in use meanwhile.

use std::cell::Cell;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use kindling_client::model::DEFAULT_TEMPLATE;
use kindling_snapfs::{StateDir, StateLock, Store, remove_tree, run_tool};

/// The length of the uid range that each copy's daemon gets, above the configured range.
const UIDS: u32 = 1 << 16;

/// Owns the copies, and removes them when dropped.
pub struct Workspace {
    /// Copies' state directories are in the real state directory, and their stores in the real
    /// store, so each uses the same file system as the original.
    states: PathBuf,
    stores: PathBuf,
    source: StateDir,
    made: Cell<u32>,
    _lock: StateLock,
}

impl Workspace {
    pub fn new(state: &StateDir) -> Result<Self> {
        if state.is_unmounted() {
            Store::open(state.lock()?)?;
        }
        let shown = state.path().display();
        ensure!(
            state.has_template(DEFAULT_TEMPLATE),
            "{shown} holds no template; run `kindling setup`"
        );
        let lock = StateDir::new(&state.path().join("bench"))?.lock();
        let lock = lock.context("another benchmark is running")?;
        let (states, stores) = (lock.dir().path().join("copies"), state.store().join("bench"));
        let this = Self { states, stores, source: state.clone(), made: Cell::new(0), _lock: lock };
        this.clear().context("cannot clear away an earlier benchmark")?;
        Ok(this)
    }

    /// Returns a new copy, and the offset of its uids from the configured ones. The first is copied
    /// from the real store and the rest from the first, so a snapshot is rebuilt only once.
    pub fn copy(&self) -> Result<(StateDir, u32)> {
        self.copy_with(DEFAULT_TEMPLATE)
    }

    pub fn has_template(&self, name: &str) -> bool {
        self.source.has_template(name)
    }

    /// Like [`Self::copy`], with this template in place of the default one.
    pub fn copy_with(&self, template: &str) -> Result<(StateDir, u32)> {
        let number = self.made.replace(self.made.get() + 1);
        let source = if number == 0 { self.source.store() } else { self.stores.join("0") };
        let [state, store] = [&self.states, &self.stores].map(|all| all.join(number.to_string()));
        [&state, &store].into_iter().try_for_each(fs::create_dir_all)?;
        let parts = ["format", "kernel", "vmm"].map(|name| source.join(name));
        let authority = Some(source.join("authority.json")).filter(|file| file.exists());
        let copy = || {
            let mut copy = Command::new("cp");
            copy.args(["-a", "--reflink=auto"]);
            copy
        };
        run_tool(copy().args(parts).args(authority).arg(&store))?;
        // Only one template is copied, since any other would get berths too.
        fs::create_dir(store.join("templates"))?;
        let owner = if template == DEFAULT_TEMPLATE { source } else { self.source.store() };
        let to = store.join("templates").join(DEFAULT_TEMPLATE);
        run_tool(copy().arg(owner.join("templates").join(template)).arg(to))?;
        symlink(store, state.join("store"))?;
        Ok((StateDir::new(&state)?, (number + 1) * UIDS))
    }

    fn clear(&self) -> Result<()> {
        for store in fs::read_dir(&self.stores).into_iter().flatten().flatten() {
            kindling_vmm::sweep(&store.path().join("jails"))?;
        }
        // A template that was rebuilt is a read-only subvolume, which only the store can remove.
        for state in fs::read_dir(&self.states).into_iter().flatten().flatten() {
            if let Ok(store) = Store::open(StateDir::new(&state.path())?.lock()?) {
                store.remove_templates()?;
            }
        }
        remove_tree(&self.stores).and_then(|()| remove_tree(&self.states))
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        // The next benchmark tries again, and reports a failure.
        let _ = self.clear();
    }
}
