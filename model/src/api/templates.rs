//! Templates, and their builds.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Network, Pairs, SecretValue, extensible};

/// A build's log ends with this exit code if its base's `ONBUILD` reads a context, and none was sent.
pub const BUILD_NEEDS_CONTEXT: u8 = 3;

/// A template, with the resources that each of its sandboxes gets and counts against a quota.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Template {
    /// With the admin key, a tenant's template is named `NAME@TENANT`.
    pub name: String,
    pub vcpus: u8,
    pub memory_mib: u32,
    pub disk_mib: u32,
    /// The owning tenant. A shared template has none.
    #[serde(default)]
    pub tenant: Option<String>,
    /// Increases with each build.
    #[serde(default)]
    pub version: u64,
    /// Why no sandbox can currently be created from the template.
    #[serde(default)]
    pub error: Option<String>,
}

extensible! {
    /// Give one of `image`, `tar` and `dockerfile`.
    #[serde(default, deny_unknown_fields)]
    pub struct BuildTemplate {
        /// A template of this name is replaced once the build succeeds.
        pub name: String,
        /// An image in a registry, such as `python:3.13`.
        pub image: Option<String>,
        /// An upload's id: a `docker save` archive, an OCI layout or a root file system.
        pub tar: Option<String>,
        /// A Dockerfile's text.
        pub dockerfile: Option<String>,
        /// An upload's id: the files that the Dockerfile may copy, as tar.
        pub context: Option<String>,
        #[schema(value_type = BTreeMap<String, String>)]
        pub build_args: Pairs,
        /// Credentials for the registry of `image`, or of the target stage's base. They are not
        /// stored.
        pub registry_auth: Option<RegistryAuth>,
        /// Use plain HTTP if the registry has no TLS.
        pub plain_http: bool,
        /// What `RUN` steps and `ADD` may reach. By default, nothing.
        pub network: Network,
        /// The secrets that the gateway may add to the build's requests.
        pub secrets: Vec<String>,
        /// Ignore the build cache, and run every step again.
        pub no_cache: bool,
        /// The build's timeout. Defaults to an hour.
        pub timeout_s: Option<u32>,
        /// CPUs, memory and disk default to the parent template's. Without a parent, the defaults
        /// are 1 CPU, 512 MiB of memory and at least 4096 MiB of disk.
        pub vcpus: Option<u8>,
        pub memory_mib: Option<u32>,
        pub disk_mib: Option<u32>,
        /// Shell commands that each pooled VM runs before it becomes available.
        pub warm_up: Vec<String>,
        /// A shell command that is already running in each sandbox.
        pub start: Option<String>,
        /// A shell command that is repeated until it succeeds, before the snapshot is taken.
        pub ready: Option<String>,
        /// How long to wait for `ready` to succeed. Defaults to 120.
        pub ready_timeout_s: Option<u32>,
        /// The warm pool's size, which only the admin key may set. Defaults to 0 for a new
        /// template; a rebuilt one keeps its size.
        pub pool_size: Option<usize>,
    }
    pub struct BuildSpec {
        /// The Dockerfile stage to build. Defaults to the last.
        pub target: Option<String>,
        /// Patterns to leave out of the context, in place of its own ignore file.
        pub dockerignore: Option<String>,
        /// Secrets for `RUN --mount=type=secret`, keyed by id. They are not stored.
        pub build_secrets: Option<BTreeMap<String, SecretValue>>,
        /// Credentials keyed by registry, as written in an image's name. They take precedence over
        /// `registry_auth`, and are not stored.
        pub registry_auths: Option<BTreeMap<String, RegistryAuth>>,
    }
}

/// A username and a password, or an identity token.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RegistryAuth {
    pub username: Option<String>,
    pub password: Option<SecretValue>,
    pub identity_token: Option<SecretValue>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Upload {
    pub id: String,
    pub size_bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Build {
    pub id: String,
    pub template: String,
    pub tenant: String,
    pub state: BuildState,
    /// Why the build failed.
    pub error: Option<String>,
    #[schema(value_type = String, format = DateTime)]
    pub created_at: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum BuildState {
    Queued,
    Building,
    Succeeded,
    Failed,
}
