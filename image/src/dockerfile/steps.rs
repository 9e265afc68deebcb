//! The plan for a Dockerfile: the stages that its target needs, each a list of steps.

use serde::Serialize;

use crate::{Defaults, Digest, ImageConfig};

pub struct Plan {
    /// Each stage comes after those that it uses, so the target is last.
    pub stages: Vec<Stage>,
    /// The images and templates whose configuration has not been read yet. Only the first is
    /// certain to be needed, since the other names may depend on variables that it sets.
    pub unknown: Vec<String>,
    pub reads_context: bool,
}

/// An image that is only copied from is a stage with no steps.
pub struct Stage {
    pub base: Base,
    /// The environment, working directory and user inherited from the base.
    pub before: Defaults,
    pub steps: Vec<Step>,
    pub after: ImageConfig,
}

pub enum Base {
    Stage(StageRef),
    /// An image, a template or `scratch`.
    Named(String),
}

/// A position in [`Plan::stages`]. The position is left out of a step's cache key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct StageRef {
    #[serde(skip)]
    pub index: usize,
}

pub struct Step {
    /// The line's number and instruction, for errors.
    pub location: String,
    pub title: String,
    /// Whether the step comes from the base's `ONBUILD`.
    pub is_onbuild: bool,
    pub action: Action,
}

/// All that a step's result depends on, besides the disk before it and the files that it reads.
#[derive(Debug, PartialEq, Serialize)]
pub enum Action {
    Run(Run),
    Copy(CopyFiles),
    MakeFolder { path: String, owner: Option<String> },
}

#[derive(Debug, PartialEq, Serialize)]
pub struct Run {
    pub argv: Vec<String>,
    pub within: Defaults,
    /// Sorted so that a nested mount comes after its parent.
    pub mounts: Vec<Mount>,
    /// Secrets passed as environment variables, each with the variable's name.
    pub secret_variables: Vec<(String, Secret)>,
    pub has_network: bool,
}

#[derive(Debug, PartialEq, Serialize)]
pub struct Mount {
    pub target: String,
    pub is_read_only: bool,
    pub kind: MountKind,
}

#[derive(Debug, PartialEq, Serialize)]
pub enum MountKind {
    /// If the stage is `None`, the path is in the build context.
    Bind(Option<StageRef>, String),
    Cache {
        id: String,
        seed: Option<(StageRef, String)>,
        permissions: Permissions,
    },
    Secret(Secret, Permissions),
    /// A here-document that is run as a program.
    Script(String),
    Tmpfs {
        max_bytes: Option<u64>,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Secret {
    pub id: String,
    pub is_required: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Permissions {
    pub uid: u32,
    pub gid: u32,
    pub mode: u32,
}

#[derive(Debug, Default, PartialEq, Serialize)]
pub struct CopyFiles {
    /// If `None`, the paths are in the build context.
    pub from: Option<StageRef>,
    pub sources: Vec<Source>,
    /// The destination. Ends in a slash if it is known to be a directory.
    pub to: String,
    pub owner: Option<String>,
    /// In `chmod` syntax.
    pub mode: Option<String>,
    pub keeps_parents: bool,
    pub excludes: Vec<String>,
}

/// If `unpacks` is set, a tar archive is extracted instead of copied.
#[derive(Debug, PartialEq, Serialize)]
pub enum Source {
    Path { path: String, unpacks: bool },
    Url { url: String, checksum: Option<Digest>, unpacks: bool },
    Text { name: String, text: String },
}

impl Plan {
    /// The image or template that the stage at `index` ultimately derives from, and the index of
    /// the ancestor stage that starts directly from it.
    pub fn root(&self, mut index: usize) -> (&str, usize) {
        loop {
            match &self.stages[index].base {
                Base::Stage(parent) => index = parent.index,
                Base::Named(name) => return (name, index),
            }
        }
    }

    pub fn target(&self) -> usize {
        self.stages.len() - 1
    }

    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        self.stages.iter().flat_map(|stage| &stage.steps)
    }
}

impl Action {
    /// The other stages whose files it reads.
    pub fn stages(&self) -> Vec<StageRef> {
        match self {
            Self::Run(run) => run.mounts.iter().filter_map(|mount| mount.kind.stage()).collect(),
            Self::Copy(copy) => copy.from.into_iter().collect(),
            Self::MakeFolder { .. } => Vec::new(),
        }
    }

    pub fn reads_context(&self) -> bool {
        match self {
            Self::Run(run) => {
                run.mounts.iter().any(|it| matches!(it.kind, MountKind::Bind(None, _)))
            }
            Self::Copy(CopyFiles { from: None, sources, .. }) => {
                sources.iter().any(|source| matches!(source, Source::Path { .. }))
            }
            _ => false,
        }
    }

    pub fn secrets(&self) -> Vec<&Secret> {
        let Self::Run(run) = self else { return Vec::new() };
        let files = run.mounts.iter().filter_map(|mount| match &mount.kind {
            MountKind::Secret(secret, _) => Some(secret),
            _ => None,
        });
        files.chain(run.secret_variables.iter().map(|(_, secret)| secret)).collect()
    }
}

impl MountKind {
    pub fn stage(&self) -> Option<StageRef> {
        match self {
            Self::Bind(stage, _) => *stage,
            Self::Cache { seed, .. } => seed.as_ref().map(|(stage, _)| *stage),
            _ => None,
        }
    }
}

/// Returns the stage that a `--from` names.
pub type FindStage<'a> = &'a mut dyn FnMut(&str) -> anyhow::Result<StageRef>;
