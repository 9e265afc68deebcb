//! Templates, and their builds.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Network, Pairs, SecretValue, extensible};

/// A build's log ends with this exit code if its base's `ONBUILD` reads a context, and none was sent.
pub const BUILD_NEEDS_CONTEXT: u8 = 3;

/// What each sandbox made from it gets, and what that takes of a quota.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Template {
    /// To the admin key, a tenant's own is `NAME@TENANT`.
    pub name: String,
    pub vcpus: u8,
    pub memory_mib: u32,
    pub disk_mib: u32,
    /// A shared template has none.
    #[serde(default)]
    pub tenant: Option<String>,
    /// Each build raises it.
    #[serde(default)]
    pub version: u64,
    /// Why no sandbox can be made from it just now.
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
        /// For the registry of `image`, or of the target stage's base. It is not stored.
        pub registry_auth: Option<RegistryAuth>,
        /// A registry that has no TLS is reached without it.
        pub plain_http: bool,
        /// What `RUN` steps and `ADD` may reach. Without it, nothing.
        pub network: Network,
        /// The secrets that the gateway may add to their requests.
        pub secrets: Vec<String>,
        /// Run every step again.
        pub no_cache: bool,
        /// An hour unless given.
        pub timeout_s: Option<u32>,
        /// These three are the parent template's unless given, or else 1, 512, and 4096 or more.
        pub vcpus: Option<u8>,
        pub memory_mib: Option<u32>,
        pub disk_mib: Option<u32>,
        /// Shell commands that each pooled VM runs before it is offered.
        pub warm_up: Vec<String>,
        /// A shell command that is already running in each sandbox.
        pub start: Option<String>,
        /// A shell command that is repeated until it succeeds, before the snapshot is taken.
        pub ready: Option<String>,
        /// 120 unless given.
        pub ready_timeout_s: Option<u32>,
        /// Only for the admin key. A new template has 0, and a rebuilt one keeps its size.
        pub pool_size: Option<usize>,
    }
    pub struct BuildSpec {
        /// The Dockerfile's stage to build: its last unless given.
        pub target: Option<String>,
        /// Patterns to leave out of the context, in place of its own ignore file.
        pub dockerignore: Option<String>,
        /// By id, for `RUN --mount=type=secret`. They are not stored.
        pub build_secrets: Option<BTreeMap<String, SecretValue>>,
        /// By registry, as an image's name has it. They win over `registry_auth`, and are not stored.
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
    /// Why it failed.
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
