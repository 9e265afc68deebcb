//! The command line for templates. The comments here are its help.

use std::path::PathBuf;

use clap::{ArgGroup, Args, Subcommand};

use crate::egress_args::PolicyArgs;
use crate::shared_args::pair;

#[derive(Subcommand)]
pub enum TemplateAction {
    /// List the templates
    Ls,
    /// Build a template, or replace one, and follow the build's log
    Build(Box<BuildArgs>),
    /// Delete a template; its sandboxes keep running
    Rm { name: String },
    /// List the latest builds
    Builds,
    /// Follow a build's log, and exit with 1 if it failed
    Log { build: String },
    /// Cancel a build
    Cancel { build: String },
}

#[derive(Args)]
#[command(group(ArgGroup::new("source").required(true).args(["image", "tar", "dockerfile", "preset"])))]
#[command(group(ArgGroup::new("recipe").args(["dockerfile", "preset"])))]
pub struct BuildArgs {
    /// The template's name: lowercase letters, digits, "-", "_" and "."
    pub name: String,
    /// From an image in a registry, with Docker's stored credentials
    #[arg(long, value_name = "REF")]
    pub image: Option<String>,
    /// From a `docker save` archive, an OCI layout or a root file system, as a file or a directory
    #[arg(long, value_name = "FILE")]
    pub tar: Option<PathBuf>,
    /// From a Dockerfile
    #[arg(long, value_name = "FILE")]
    pub dockerfile: Option<PathBuf>,
    /// From Kindling's own recipe of this name: coding, docker or code-interpreter-v1
    #[arg(long, conflicts_with_all = ["start", "ready"])]
    pub preset: bool,
    /// The directory that the Dockerfile copies from [default: the Dockerfile's directory]
    #[arg(long, value_name = "DIR", requires = "dockerfile")]
    pub context: Option<PathBuf>,
    /// The stage to build [default: the last]
    #[arg(long, value_name = "STAGE", requires = "dockerfile")]
    pub target: Option<String>,
    /// A secret for `RUN --mount=type=secret`: id=ID,src=FILE or id=ID,env=VARIABLE
    #[arg(long, value_name = "SECRET", value_parser = build_secret, requires = "dockerfile")]
    pub build_secret: Vec<(String, SecretSource)>,
    /// Set one of the Dockerfile's ARGs
    #[arg(long, value_name = "NAME=VALUE", value_parser = pair, requires = "recipe")]
    pub build_arg: Vec<(String, String)>,
    #[command(flatten)]
    pub policy: PolicyArgs,
    /// Have the gateway add this secret to the requests of RUN and ADD
    #[arg(long = "secret", value_name = "NAME", value_delimiter = ',')]
    pub secrets: Vec<String>,
    /// Use plain HTTP for a registry that has no TLS
    #[arg(long)]
    pub plain_http: bool,
    /// Run every step again
    #[arg(long)]
    pub no_cache: bool,
    /// Give up after this long [default: 3600]
    #[arg(long, value_name = "SECONDS")]
    pub timeout_s: Option<u32>,
    /// Virtual CPUs for each sandbox [default: the parent template's, or 1]
    #[arg(long, value_name = "N")]
    pub vcpus: Option<u8>,
    /// Memory for each sandbox [default: the parent template's, or 512]
    #[arg(long, value_name = "MIB")]
    pub memory_mib: Option<u32>,
    /// Disk for each sandbox [default: the parent template's, or 4096 and more for a large image]
    #[arg(long, value_name = "MIB")]
    pub disk_mib: Option<u32>,
    /// A shell command that each pooled VM runs to warm up; may be repeated
    #[arg(long, value_name = "COMMAND")]
    pub warm_up: Vec<String>,
    /// A shell command that is already running in each sandbox
    #[arg(long, value_name = "COMMAND")]
    pub start: Option<String>,
    /// A shell command that is retried until it succeeds, before the snapshot is taken
    #[arg(long, value_name = "COMMAND")]
    pub ready: Option<String>,
    /// How long to retry --ready [default: 120]
    #[arg(long, value_name = "SECONDS", requires = "ready")]
    pub ready_timeout_s: Option<u32>,
    /// Warm VMs to keep [default: the pool's current size, or 0]
    #[arg(long, value_name = "N")]
    pub pool: Option<usize>,
    /// Print the build's id, and do not wait
    #[arg(long)]
    pub detach: bool,
}

#[derive(Clone)]
pub enum SecretSource {
    File(PathBuf),
    Variable(String),
}

/// Parses the syntax of `docker build --secret`. An id alone names an environment variable.
fn build_secret(text: &str) -> Result<(String, SecretSource), &'static str> {
    const FORM: &str = "it must be id=ID,src=FILE or id=ID,env=VARIABLE";
    let (mut id, mut source, mut is_variable) = (None, None, false);
    for field in text.split(',') {
        match field.split_once('=').ok_or(FORM)? {
            ("id", value) => id = Some(value),
            ("src" | "source", value) => source = Some(value),
            ("env", value) => (source, is_variable) = (Some(value), true),
            ("type", "env") => is_variable = true,
            ("type", "file") => {}
            _ => return Err(FORM),
        }
    }
    let id = id.ok_or(FORM)?;
    Ok(match source {
        Some(path) if !is_variable => (id.into(), SecretSource::File(path.into())),
        name => (id.into(), SecretSource::Variable(name.unwrap_or(id).into())),
    })
}
