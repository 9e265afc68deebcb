//! Which builds of E2B's API a template is the result of. Any other build clears the note.

use jiff::Timestamp;
use kindling_model::TemplateKey;
use serde::{Deserialize, Serialize};

use super::locks::Subject;
use super::{Catalog, archive};
use crate::clock::now;
use crate::error::{Error, Result};
use crate::template;
use crate::tenants::Caller;

const MAX_IDS: usize = 256;

#[derive(Clone, Serialize, Deserialize)]
pub struct BuildNote {
    /// Builds that have the same fingerprint were asked for the same thing.
    pub fingerprint: String,
    /// Oldest first.
    pub ids: Vec<String>,
    pub built_at: Timestamp,
}

fn note_name(key: &TemplateKey) -> String {
    format!("template {}", key.name)
}

impl Catalog {
    pub fn build_note(&self, key: &TemplateKey) -> Option<BuildNote> {
        self.tenants.notes.get(self.owner_of(key).tenant(), &note_name(key))
    }

    pub(super) async fn edit_build_note(
        &self,
        key: &TemplateKey,
        edit: impl FnOnce(Option<BuildNote>) -> Option<BuildNote> + Send + 'static,
    ) -> Result<()> {
        self.tenants.notes.update(self.owner_of(key).tenant(), &note_name(key), edit).await
    }

    /// Lets the template stand for one more build, if it still has this fingerprint. In a fleet, the nodes
    /// that answer know of it when this returns.
    pub async fn add_build_id(
        &self,
        key: &TemplateKey,
        fingerprint: String,
        id: String,
    ) -> Result<()> {
        let add = move |mut note: Option<BuildNote>| {
            if let Some(note) =
                note.as_mut().filter(|it| it.fingerprint == fingerprint && !it.ids.contains(&id))
            {
                note.add_ids([id]);
            }
            note
        };
        self.edit_build_note(key, add).await?;
        if let Some(shared) = &self.shared {
            shared.announce().await;
        }
        Ok(())
    }

    /// Makes `to` a template with the contents of `from`, and replaces any of that name.
    pub async fn copy(
        self: &std::sync::Arc<Self>,
        caller: &Caller,
        from: &str,
        to: TemplateKey,
    ) -> Result<()> {
        caller.check_key()?;
        let original = archive::open_pool(self, caller, from).await?;
        if original.name.template == to {
            return Ok(());
        }
        if to.is_default() {
            return Err(Error::Conflict(format!("{to} is the default template")));
        }
        self.host.space.check()?;
        let replaced_mib = self.listings.read().0.get(&to).map_or(0, |it| it.size.disk_mib);
        let more =
            crate::tenants::disk_usage(original.size.disk_mib.saturating_sub(replaced_mib).into());
        let quota = caller.within_quota(|| caller.reserve(more)).await?;
        let lock = self.locks.of(Subject::Snapshot(to.clone().into())).lock_owned().await;
        // Its note is what makes the copy one of E2B's tags.
        let blank = || BuildNote { fingerprint: String::new(), ids: Vec::new(), built_at: now() };
        let note = Some(self.build_note(&original.name.template).unwrap_or_else(blank));
        let this = self.clone();
        let copy = move || {
            let _held = (lock, quota);
            let version = template::copy(&this.host, &to.clone().into(), &original.version)?;
            this.install_built(&to, version, None, note)
        };
        self.host.workers.call(copy).await
    }
}

impl BuildNote {
    /// The same steps have been built again, so the earlier builds' ids lead to the new result.
    pub(super) fn replacing(self, old: Option<Self>) -> Self {
        let Some(mut old) = old.filter(|old| old.fingerprint == self.fingerprint) else {
            return self;
        };
        old.ids.retain(|id| !self.ids.contains(id));
        old.add_ids(self.ids);
        Self { built_at: self.built_at, ..old }
    }

    fn add_ids(&mut self, ids: impl IntoIterator<Item = String>) {
        self.ids.extend(ids);
        // The first is the build that made the template, and the one that users are likeliest to keep.
        if let Some(excess) = self.ids.len().checked_sub(MAX_IDS) {
            self.ids.drain(1..1 + excess);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_id_and_the_latest_are_kept() {
        let mut note = BuildNote { fingerprint: String::new(), ids: Vec::new(), built_at: now() };
        (0..1000).for_each(|id| note.add_ids([id.to_string()]));
        assert_eq!((note.ids.len(), &*note.ids[0], &*note.ids[MAX_IDS - 1]), (MAX_IDS, "0", "999"));
    }
}
