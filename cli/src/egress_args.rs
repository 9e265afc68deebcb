//! The command line for policy, secrets, the audit log and tenants. The comments are its help.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use kindling_client::model::Network;

use crate::shared_args::time_or_age;
use crate::storage_args::CustomerKeyAction;

#[derive(Clone, Args)]
pub struct PolicyArgs {
    /// Allow a name, *.suffix, address or CIDR, with an optional :port; * is the internet
    #[arg(long, value_name = "RULE", value_delimiter = ',')]
    pub allow: Vec<String>,
    /// Deny this destination, even if another rule allows it
    #[arg(long, value_name = "RULE", value_delimiter = ',')]
    pub deny: Vec<String>,
    /// Allow this destination without TLS interception, for clients that pin certificates
    #[arg(long, value_name = "RULE", value_delimiter = ',')]
    pub passthrough: Vec<String>,
}

impl From<PolicyArgs> for Network {
    fn from(PolicyArgs { allow, deny, passthrough }: PolicyArgs) -> Self {
        Self { allow, deny, passthrough }
    }
}

#[derive(Subcommand)]
pub enum NetworkAction {
    /// Show a sandbox's policy
    Show { id: String },
    /// Replace the whole policy, and close connections that it denies; no rules means no access
    Set {
        id: String,
        #[command(flatten)]
        policy: PolicyArgs,
    },
}

#[derive(Subcommand)]
pub enum SecretAction {
    /// List secrets, without their values
    Ls,
    /// Store a secret, fully replacing any of the same name; the value is read from standard input
    Set(Box<SecretArgs>),
    /// Change a secret's value and nothing else; the value is read from standard input
    Rotate {
        name: String,
        /// Read the value from this file
        #[arg(long, value_name = "FILE")]
        from_file: Option<PathBuf>,
        /// The scope that the secret was stored with [default: tenant]
        #[arg(long)]
        scope: Option<String>,
    },
    /// Give a sandbox more of the tenant's or the installation's secrets, while it runs
    Attach {
        /// The sandbox
        id: String,
        #[arg(required = true)]
        names: Vec<String>,
    },
    /// Take secrets away from a sandbox
    Detach {
        /// The sandbox
        id: String,
        #[arg(required = true)]
        names: Vec<String>,
    },
    /// Revoke a secret
    Rm {
        name: String,
        /// The scope that the secret was stored with [default: tenant]
        #[arg(long)]
        scope: Option<String>,
    },
}

#[derive(Args)]
pub struct SecretArgs {
    pub name: String,
    /// Where the secret may be sent: a name, *.suffix or address, with an optional :port
    #[arg(long = "host", value_name = "HOST", value_delimiter = ',', required = true)]
    pub hosts: Vec<String>,
    /// Read the value from this file
    #[arg(long, value_name = "FILE")]
    pub from_file: Option<PathBuf>,
    /// The header to send it in [default: Authorization]
    #[arg(long, value_name = "NAME")]
    pub header: Option<String>,
    /// The header's text, with {} for the value [default: "Bearer {}" in Authorization, else "{}"]
    #[arg(long, value_name = "TEXT")]
    pub format: Option<String>,
    /// Send it as this user's password, in Basic auth, as git wants
    #[arg(long, value_name = "USER", conflicts_with = "format")]
    pub basic_user: Option<String>,
    /// Give commands this variable with a dummy value, for tools that insist on a token
    #[arg(long, value_name = "NAME")]
    pub placeholder_env: Option<String>,
    /// Only for requests with this method
    #[arg(long = "method", value_name = "METHOD", value_delimiter = ',')]
    pub methods: Option<Vec<String>>,
    /// Only for paths that begin with these segments
    #[arg(long, value_name = "PATH")]
    pub path_prefix: Option<String>,
    /// The most uses in any minute
    #[arg(long, value_name = "N")]
    pub rate_per_min: Option<u32>,
    /// tenant, sandbox:ID, or with the admin key tenant:NAME or installation [default: tenant]
    #[arg(long)]
    pub scope: Option<String>,
}

#[derive(Args)]
pub struct AuditArgs {
    /// Only this sandbox's records
    #[arg(long, value_name = "ID")]
    pub sandbox: Option<String>,
    /// Only this tenant's records
    #[arg(long, value_name = "NAME")]
    pub tenant: Option<String>,
    /// Only those about this name or address
    #[arg(long)]
    pub host: Option<String>,
    /// Only those with this outcome
    #[arg(long, value_parser = ["allowed", "denied"])]
    pub decision: Option<String>,
    /// Only the uses of this secret
    #[arg(long, value_name = "NAME")]
    pub secret: Option<String>,
    /// Only those from this time on, such as 2030-01-31T09:00:00Z, or of the last 90s, 1h or 2d
    #[arg(long, value_name = "TIME", value_parser = time_or_age)]
    pub since: Option<String>,
    /// The most to list
    #[arg(long, value_name = "N", default_value_t = 100)]
    pub limit: usize,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum KeyAction {
    /// List the keys
    Ls,
    /// Issue a key and print it, only once; the tenant is created if it is new
    Issue {
        tenant: String,
        /// A label of your own
        #[arg(long)]
        name: Option<String>,
        /// Let the key expire after this long
        #[arg(long, value_name = "SECONDS")]
        ttl_s: Option<u64>,
    },
    /// Replace the admin key, and print the new one
    RotateAdmin,
    /// Revoke a key, by the id that `ls` shows
    Revoke { id: String },
}

#[derive(Subcommand)]
pub enum TenantAction {
    /// List tenants, with their usage and quotas
    Ls,
    /// Replace a tenant's quota; a limit that is not given comes from the configuration
    Quota {
        tenant: String,
        /// The most sandboxes
        #[arg(long, value_name = "N")]
        sandboxes: Option<u32>,
        /// The most memory over all of the tenant's sandboxes
        #[arg(long, value_name = "MIB")]
        memory_mib: Option<u32>,
        /// The most disk over all of the tenant's sandboxes and volumes
        #[arg(long, value_name = "MIB")]
        disk_mib: Option<u32>,
    },
    /// Show, set or remove the ceiling on what a tenant's sandboxes and builds may reach
    Network {
        #[command(subcommand)]
        action: CeilingAction,
    },
    /// Delete a tenant with its sandboxes, checkpoints, volumes, templates, secrets, keys and logs
    Rm { tenant: String },
    /// Seal a tenant's data under a key of its own, or show or rotate that key
    Key {
        #[command(subcommand)]
        action: CustomerKeyAction,
    },
}

#[derive(Subcommand)]
pub enum CeilingAction {
    /// Show the ceiling
    Show { tenant: String },
    /// Replace the ceiling, and close connections that it denies; no rules means no access
    Set {
        tenant: String,
        #[command(flatten)]
        policy: PolicyArgs,
    },
    /// Remove the ceiling
    Rm { tenant: String },
}
