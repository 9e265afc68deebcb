//! The command line. The comments here are its help.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, value_parser};
use kindling_client::model::VolumeMount;
use kindling_snapfs::pages::PageServer;

use crate::bench_args::{BenchArgs, TuneArgs};
use crate::egress_args::{
    AuditArgs, KeyAction, NetworkAction, PolicyArgs, SecretAction, TenantAction,
};
use crate::fleet_args::{ControlArgs, DoctorArgs, NodeAction, NodeArgs};
use crate::lifecycle_args::{Lifecycle, StoreAction, TimerArgs};
use crate::shared_args::{HostArgs, TlsArgs, pair};
use crate::storage_args::{BackupArgs, RestoreArgs, VolumeAction, mount};
use crate::template_args::TemplateAction;
use crate::workspace_args::{CommandAction, CopyArgs, FileAction, ForwardArgs, SshArgs};

/// A microVM for each AI-agent task
#[derive(Parser)]
#[command(version, after_help = "Clients also read KINDLING_URL and KINDLING_API_KEY.")]
pub struct Cli {
    /// The directory for the store, the journal and the API key
    #[arg(long, global = true, value_name = "DIR", display_order = 100)]
    #[arg(env = "KINDLING_STATE_DIR", default_value = "/var/lib/kindling")]
    pub state_dir: PathBuf,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Prepare the store, the VMM, the guest kernel and the `base` template; safe to repeat
    Setup(Box<SetupArgs>),
    /// Check that this host can run sandboxes
    Doctor(DoctorArgs),
    /// Run the daemon
    Serve(ServeArgs),
    /// Serve a fleet's API, and pass each request to a node
    Control(ControlArgs),
    /// Run this host's sandboxes as a node of a fleet
    Node(NodeArgs),
    #[command(flatten)]
    Remote(Box<Remote>),
    /// Show what fills the store, free some of it, or grow it
    Store {
        #[command(subcommand)]
        action: Option<StoreAction>,
        /// Print JSON
        #[arg(long, global = true)]
        json: bool,
    },
    /// Copy this host's state to a bucket or a folder, while it runs; a repeat copies only changes
    Backup(BackupArgs),
    /// Give an empty host the state of a backup, before its daemon starts
    Restore(RestoreArgs),
    /// Measure this host's latency on private daemons, against a baseline and lower bounds
    Bench(Box<BenchArgs>),
    /// Measure this host, and advise its settings
    Tune(TuneArgs),
    #[command(name = kindling_builder::UNPACK_SUBCOMMAND, hide = true)]
    UnpackLayer { root: PathBuf, max_bytes: u64 },
    #[command(name = PageServer::SUBCOMMAND, hide = true)]
    PageServer,
    #[command(name = kindling_bench::lab::bare::SUBCOMMAND, hide = true)]
    BareServer,
}

#[derive(Subcommand)]
pub enum Remote {
    /// Run a command in a new sandbox, delete the sandbox, and exit with the command's status
    Run {
        #[command(flatten)]
        sandbox: SandboxArgs,
        #[command(flatten)]
        command: CommandArgs,
    },
    /// Create a sandbox and print its id
    Create {
        #[command(flatten)]
        sandbox: SandboxArgs,
        /// Print the whole sandbox, as JSON
        #[arg(long)]
        json: bool,
    },
    /// List sandboxes
    Ls {
        /// Only those in this state: running, paused, suspended or failed
        #[arg(long)]
        state: Option<String>,
        /// Only this tenant's
        #[arg(long, value_name = "NAME")]
        tenant: Option<String>,
        /// Only those with this label
        #[arg(long, value_name = "KEY=VALUE", value_parser = pair)]
        metadata: Vec<(String, String)>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Run a command in a sandbox, and exit with its status
    Exec {
        /// The sandbox
        id: String,
        /// Set a variable for this command
        #[arg(long, short, value_name = "NAME=VALUE", value_parser = pair)]
        env: Vec<(String, String)>,
        /// Print the command's id and do not wait; use `kindling command` to attach later
        #[arg(long)]
        background: bool,
        #[command(flatten)]
        command: CommandArgs,
    },
    /// Open an interactive shell in a sandbox
    Shell {
        /// The sandbox
        id: String,
        /// The account to run as [default: the template's, or root]
        #[arg(long, short)]
        user: Option<String>,
        /// The directory to start in
        #[arg(long, value_name = "DIR")]
        cwd: Option<String>,
    },
    /// Reach a sandbox as with ssh; as ssh's ProxyCommand, it lets scp, rsync and editors in
    Ssh(SshArgs),
    /// Serve the Model Context Protocol on standard input and output
    Mcp,
    /// Print a sandbox's lifecycle events and what its kernel said, even after it is deleted
    Logs {
        /// The sandbox
        id: String,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// List a sandbox's commands, attach to one, or signal it
    Command {
        #[command(subcommand)]
        action: CommandAction,
        /// Print JSON
        #[arg(long, global = true)]
        json: bool,
    },
    /// Copy a file or a directory into a sandbox or a volume, or out of one
    Cp(CopyArgs),
    /// List, move, remove and watch the files of a sandbox, or of volume:NAME
    File {
        #[command(subcommand)]
        action: FileAction,
        /// The account to act as [default: the template's, or root]
        #[arg(long, short, global = true)]
        user: Option<String>,
        /// Print JSON
        #[arg(long, global = true)]
        json: bool,
    },
    /// Create, clone, grow, list and delete volumes; `cp` and `file` reach one as volume:NAME
    Volume {
        #[command(subcommand)]
        action: Option<VolumeAction>,
        /// Print JSON
        #[arg(long, global = true)]
        json: bool,
    },
    /// Forward local ports to a sandbox's ports
    Forward(ForwardArgs),
    /// Print a link that opens a sandbox's port in a browser
    Preview {
        /// The sandbox
        id: String,
        port: u16,
        /// How long the link works [default: 3600]
        #[arg(long, value_name = "SECONDS")]
        ttl_s: Option<u64>,
    },
    #[command(flatten)]
    Lifecycle(Lifecycle),
    /// Delete sandboxes
    Rm {
        #[arg(required = true)]
        ids: Vec<String>,
    },
    /// Show or replace what a sandbox may reach
    Network {
        #[command(subcommand)]
        action: NetworkAction,
        /// Print JSON
        #[arg(long, global = true)]
        json: bool,
    },
    /// Store, list and revoke the credentials that the gateway adds to requests
    Secret {
        #[command(subcommand)]
        action: Option<SecretAction>,
        /// Print JSON
        #[arg(long, global = true)]
        json: bool,
    },
    /// List the gateway's decisions, newest first
    Audit(AuditArgs),
    /// Issue, list and revoke tenants' API keys, or replace the admin key
    Key {
        #[command(subcommand)]
        action: Option<KeyAction>,
        /// Print JSON
        #[arg(long, global = true)]
        json: bool,
    },
    /// List and delete tenants, or set a tenant's quota, ceiling or own key
    Tenant {
        #[command(subcommand)]
        action: Option<TenantAction>,
        /// Print JSON
        #[arg(long, global = true)]
        json: bool,
    },
    /// Build, list and delete templates
    Template {
        #[command(subcommand)]
        action: Option<TemplateAction>,
        /// Print JSON
        #[arg(long, global = true)]
        json: bool,
    },
    /// List the warm pools, or set the size of one
    Pool {
        #[command(subcommand)]
        action: Option<PoolAction>,
        /// Print JSON
        #[arg(long, global = true)]
        json: bool,
    },
    /// List a fleet's nodes, or drain one
    Nodes {
        #[command(subcommand)]
        action: Option<NodeAction>,
        /// Print JSON
        #[arg(long, global = true)]
        json: bool,
    },
    /// Show the VMM and the host's capacity
    Status {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

#[derive(Subcommand)]
pub enum PoolAction {
    /// List the pools
    Ls,
    /// Set how many VMs a template's pool keeps, for the template's VM size or another
    Set {
        template: String,
        size: usize,
        /// Let it grow to this many when creates miss it [default: SIZE]
        #[arg(long, value_name = "N")]
        max_size: Option<usize>,
        #[command(flatten)]
        sandbox: SizeArgs,
    },
}

#[derive(Args)]
pub struct SizeArgs {
    /// Virtual CPUs [default: the template's]
    #[arg(long, value_name = "N")]
    pub vcpus: Option<u8>,
    /// Memory [default: the template's]
    #[arg(long, value_name = "MIB")]
    pub memory_mib: Option<u32>,
    /// Disk, which cannot be less than the template's [default: the template's]
    #[arg(long, value_name = "MIB")]
    pub disk_mib: Option<u32>,
}

#[derive(Args)]
pub struct ServeArgs {
    #[command(flatten)]
    pub host: HostArgs,
    /// Where to listen [default: 127.0.0.1:7070]
    #[arg(long, value_name = "ADDRESS")]
    pub listen: Option<String>,
    /// The size of the `base` template's pool [default: the last one set, or 4 to 16]
    #[arg(long, value_name = "N")]
    pub pool: Option<usize>,
    /// For the benchmark lab: a pool refills only after its size is set
    #[arg(long, hide = true)]
    pub refill_on_resize: bool,
    #[command(flatten)]
    pub tls: TlsArgs,
}

#[derive(Args)]
#[command(after_help = "A setting of `base` that is not given stays as it is.")]
pub struct SetupArgs {
    #[command(flatten)]
    pub host: HostArgs,
    /// Virtual CPUs for each sandbox [default: 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..=32))]
    pub vcpus: Option<u8>,
    /// Memory for each sandbox [default: 512]
    #[arg(long, value_name = "MIB", value_parser = value_parser!(u32).range(128..=1 << 20))]
    pub memory_mib: Option<u32>,
    /// Disk for each sandbox [default: 4096]
    #[arg(long, value_name = "MIB", value_parser = value_parser!(u32).range(768..=1 << 22))]
    pub disk_mib: Option<u32>,
    /// A shell command that each pooled VM runs to warm up; may be repeated [default: "ls /"]
    #[arg(long, value_name = "COMMAND")]
    pub warm_up: Option<Vec<String>>,
    /// Fetch the guest kernel and Debian again, with their updates
    #[arg(long)]
    pub rebuild: bool,
    /// The Debian mirror [default: the one in this host's apt sources]
    #[arg(long, value_name = "URL")]
    pub mirror: Option<String>,
    /// Debian's security archive [default: this host's, or the one beside the mirror]
    #[arg(long, value_name = "URL")]
    pub security_mirror: Option<String>,
    /// Use this Firecracker binary rather than fetch the pinned release
    #[arg(long, value_name = "FILE")]
    pub firecracker: Option<PathBuf>,
    /// The jailer for --firecracker [default: the one beside that binary]
    #[arg(long, value_name = "FILE", requires = "firecracker")]
    pub jailer: Option<PathBuf>,
    /// Use this guest kernel, a bzImage or an ELF, rather than Debian's
    #[arg(long, value_name = "FILE")]
    pub kernel: Option<PathBuf>,
    /// The modules for --kernel, needed unless virtio, vsock and ext4 are built in
    #[arg(long, value_name = "DIR", requires = "kernel")]
    pub modules: Option<PathBuf>,
    /// The size of a new store's image, if the host is not on btrfs [default: 80% of the free
    /// space]
    #[arg(long, value_name = "GIB", value_parser = value_parser!(u32).range(3..))]
    pub store_gib: Option<u32>,
    /// List the host's missing packages rather than install them
    #[arg(long)]
    pub no_install: bool,
}

#[derive(Args)]
pub struct SandboxArgs {
    /// The template [default: base]
    #[arg(long, short)]
    pub template: Option<String>,
    /// Start from this checkpoint instead
    #[arg(long, value_name = "ID", conflicts_with = "template")]
    pub checkpoint: Option<String>,
    /// Boot from the checkpoint's disk, without its processes
    #[arg(long, requires = "checkpoint")]
    pub disk_only: bool,
    #[command(flatten)]
    pub size: SizeArgs,
    /// Set a variable for every command
    #[arg(long, short, value_name = "NAME=VALUE", value_parser = pair)]
    pub env: Vec<(String, String)>,
    /// Add a label
    #[arg(long, value_name = "KEY=VALUE", value_parser = pair)]
    pub metadata: Vec<(String, String)>,
    /// Delete the sandbox after this long
    #[arg(long, value_name = "SECONDS")]
    pub ttl_s: Option<u64>,
    #[command(flatten)]
    pub timers: TimerArgs,
    #[command(flatten)]
    pub policy: PolicyArgs,
    /// Have the gateway add this secret to requests for its hosts, which must be allowed too
    #[arg(long = "secret", value_name = "NAME", value_delimiter = ',')]
    pub secrets: Vec<String>,
    /// Mount a volume, for reading only with :ro
    #[arg(long = "volume", value_name = "NAME:PATH[:ro]", value_parser = mount)]
    pub volumes: Vec<VolumeMount>,
}

#[derive(Args)]
pub struct CommandArgs {
    /// The directory to run in [default: the template's WORKDIR, or the user's home]
    #[arg(long, value_name = "DIR")]
    pub cwd: Option<String>,
    /// The account to run as [default: the template's, or root]
    #[arg(long, short)]
    pub user: Option<String>,
    /// Kill the command after this long
    #[arg(long, value_name = "MS")]
    pub timeout_ms: Option<u64>,
    /// Pass standard input to the command
    #[arg(long)]
    pub stdin: bool,
    /// Run the command on a terminal, connected to this one
    #[arg(long)]
    pub tty: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    pub argv: Vec<String>,
}
