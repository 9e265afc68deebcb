//! E2B's names for templates. Each of a template's tags is a template of its own, named `NAME--TAG`.

use jiff::Timestamp;
use kindling_model::Template;
use kindling_runtime::catalog::BuildNote;
use kindling_runtime::{Caller, Error};
use sha2::{Digest, Sha256};
use uuid::Uuid;

use crate::App;
use crate::error::{ApiError, Result};

pub const DEFAULT_TAG: &str = "default";
const SEPARATOR: &str = "--";

/// One tag of a template.
pub struct Tagged {
    pub name: String,
    pub tag: String,
    pub template: Template,
    note: Option<BuildNote>,
}

/// The native name for `NAME` or `NAME:TAG`.
pub fn key(name: &str) -> String {
    match name.split_once(':') {
        Some((name, DEFAULT_TAG)) => name.into(),
        Some((name, tag)) => format!("{name}{SEPARATOR}{}", tag.to_lowercase()),
        None => name.into(),
    }
}

/// Like [`key`], for a control, which cannot look up a build's id. Most builds have the default tag.
pub fn likely_key(name: &str) -> String {
    key(name.split_once(':').filter(|(_, id)| is_build_id(id)).map_or(name, |(name, _)| name))
}

/// Like [`key`], and refuses what cannot be a new template's name.
pub fn new_key(name: &str, tag: &str) -> Result<String> {
    if name.contains(SEPARATOR) || name.ends_with('-') {
        return Err(ApiError::invalid(
            "a name cannot hold \"--\" or end in \"-\", since that sets off its tag",
        ));
    }
    if tag.is_empty() || is_build_id(tag) {
        return Err(ApiError::invalid("a tag cannot be empty, or look like a build's id"));
    }
    let key = key(&format!("{name}:{tag}"));
    Ok(key.parse::<kindling_model::TemplateName>().map(|_| key)?)
}

fn is_build_id(text: &str) -> bool {
    text.parse::<uuid::fmt::Hyphenated>().is_ok()
}

/// The name without its tag, in either form.
pub fn untagged(name: &str) -> &str {
    name.split(':').next().and_then(|it| it.split(SEPARATOR).next()).unwrap_or(name)
}

/// Turns `NAME:BUILD_ID` into the native name of a tag that has this build. Other text stays.
pub fn resolve(app: &App, caller: &Caller, text: &str) -> Result<String> {
    let Some((name, id)) = text.split_once(':').filter(|(_, id)| is_build_id(id)) else {
        return Ok(text.into());
    };
    let found = tags_of(app, caller, name).into_iter().find(|it| it.has_build(id) || it.tag == id);
    let missing = || {
        Error::NotFound(format!(
            "the build {id} of {name} does not exist: it is not ready, or no tag has it any more"
        ))
    };
    Ok(found.ok_or_else(missing)?.template.name)
}

/// All that the caller can use, in the order of their names.
pub fn all_tags(app: &App, caller: &Caller) -> Vec<Tagged> {
    select(app, caller, |_| true)
}

pub fn tags_of(app: &App, caller: &Caller, name: &str) -> Vec<Tagged> {
    select(app, caller, |own| own == untagged(name))
}

/// Like [`tags_of`], and fails if there is none.
pub fn require_tags_of(app: &App, caller: &Caller, name: &str) -> Result<Vec<Tagged>> {
    let tags = Some(tags_of(app, caller, name)).filter(|tags| !tags.is_empty());
    Ok(tags.ok_or_else(|| Error::NotFound(format!("there is no template {name:?}")))?)
}

fn select(app: &App, caller: &Caller, is_wanted: impl Fn(&str) -> bool) -> Vec<Tagged> {
    let catalog = &app.runtime.catalog;
    let describe = |template: Template| {
        let (name, tag) =
            template.name.split_once(SEPARATOR).unwrap_or((&template.name, DEFAULT_TAG));
        // That leaves out other tenants' templates, and a shared one that the caller's own hides.
        let key = (is_wanted(name) && !template.name.contains('@'))
            .then(|| catalog.resolve(caller, &template.name).ok())??;
        let (name, tag, note) = (name.into(), tag.into(), catalog.build_note(&key));
        (key.tenant.is_some() == template.tenant.is_some()).then_some(Tagged {
            name,
            tag,
            template,
            note,
        })
    };
    let mut all: Vec<_> = catalog.list(caller).into_iter().filter_map(describe).collect();
    all.sort_by(|one, other| one.name.cmp(&other.name));
    all
}

impl Tagged {
    pub fn build_id(&self) -> String {
        self.note
            .as_ref()
            .and_then(|it| it.ids.last().cloned())
            .unwrap_or_else(|| self.id_from_name())
    }

    /// For a template that has no note, as one that the native API has built. It stays valid.
    fn id_from_name(&self) -> String {
        Uuid::from_slice(&Sha256::digest(&self.template.name)[..16]).unwrap_or_default().to_string()
    }

    pub fn is_built_here(&self) -> bool {
        self.note.is_some()
    }

    /// That of a native build is not known.
    pub fn built_at(&self) -> Timestamp {
        self.note.as_ref().map_or(Timestamp::UNIX_EPOCH, |it| it.built_at)
    }

    pub fn has_build(&self, id: &str) -> bool {
        self.id_from_name() == id
            || self.note.as_ref().is_some_and(|it| it.ids.iter().any(|own| own == id))
    }
}
