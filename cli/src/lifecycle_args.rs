//! The command line for pausing, suspending, forking and checkpointing, and for `store`.

use clap::{Args, Subcommand, value_parser};

use crate::shared_args::{pair, time_or_age};

#[derive(Subcommand)]
pub enum Lifecycle {
    /// Stop sandboxes' vCPUs, and keep their memory resident
    Pause {
        #[arg(required = true)]
        ids: Vec<String>,
    },
    /// Save sandboxes in the store, and end their VMs
    Suspend {
        #[arg(required = true)]
        ids: Vec<String>,
    },
    /// Wake sandboxes; a failed one goes back to its last checkpoint
    Wake {
        #[arg(required = true)]
        ids: Vec<String>,
        /// Boot from the sandbox's disk, without its processes; a failed one keeps what it had synced
        #[arg(long)]
        disk_only: bool,
    },
    /// Make live copies of a sandbox, and print their ids
    Fork {
        /// The sandbox
        id: String,
        #[arg(long, short = 'n', value_name = "N", default_value_t = 1)]
        count: usize,
        /// Add a label to the children
        #[arg(long, value_name = "KEY=VALUE", value_parser = pair)]
        metadata: Vec<(String, String)>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Make, list and delete checkpoints, or roll back to one
    Checkpoint {
        #[command(subcommand)]
        action: Option<CheckpointAction>,
        /// Print JSON
        #[arg(long, global = true)]
        json: bool,
    },
    /// Change a sandbox's timers or labels
    Update {
        /// The sandbox
        id: String,
        /// Delete the sandbox this long from now; 0 is never
        #[arg(long, value_name = "SECONDS")]
        ttl_s: Option<u64>,
        #[command(flatten)]
        timers: TimerArgs,
        /// Replace all of its labels
        #[arg(long, value_name = "KEY=VALUE", value_parser = pair)]
        metadata: Vec<(String, String)>,
    },
    /// Show what sandboxes cost the host now, or with a range or groups, what they have used over time
    Usage(UsageArgs),
    /// Print sandboxes' lifecycle events as they happen
    Events {
        /// Only this sandbox's events
        id: Option<String>,
        /// Print a line of JSON for each
        #[arg(long)]
        json: bool,
    },
    /// Suspend every sandbox, as before a reboot, and refuse new ones until the daemon restarts
    Drain {
        /// Accept requests again
        #[arg(long)]
        undo: bool,
    },
}

#[derive(Args)]
pub struct UsageArgs {
    /// The sandboxes [default: all]
    pub ids: Vec<String>,
    /// The range's start, such as 2030-01-31T09:00:00Z or 2030-01-31, or 1h for an hour ago
    #[arg(long, value_name = "TIME", value_parser = time_or_age)]
    pub from: Option<String>,
    /// The range's end [default: now]
    #[arg(long, value_name = "TIME", value_parser = time_or_age)]
    pub to: Option<String>,
    /// Sum by tenant, metadata or metadata.KEY
    #[arg(long, value_name = "FIELD", value_delimiter = ',', conflicts_with = "ids")]
    pub group_by: Vec<String>,
    /// Only this tenant's
    #[arg(long, value_name = "NAME")]
    pub tenant: Option<String>,
    /// Only those with this label
    #[arg(long, value_name = "KEY=VALUE", value_parser = pair)]
    pub metadata: Vec<(String, String)>,
    /// Print CSV
    #[arg(long, conflicts_with = "json")]
    pub csv: bool,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct TimerArgs {
    /// Suspend the sandbox after this long without activity; 0 is never
    #[arg(long, value_name = "SECONDS")]
    pub idle_timeout_s: Option<u64>,
    /// Take a rolling checkpoint this often: 60 or more, or 0 for none
    #[arg(long, value_name = "SECONDS")]
    pub checkpoint_every_s: Option<u64>,
}

#[derive(Subcommand)]
pub enum CheckpointAction {
    /// Save a sandbox's memory and disk, and print the checkpoint's id
    Create {
        /// The sandbox
        id: String,
        /// Delete the checkpoint after this long
        #[arg(long, value_name = "SECONDS")]
        ttl_s: Option<u64>,
        /// Add a label
        #[arg(long, value_name = "KEY=VALUE", value_parser = pair)]
        metadata: Vec<(String, String)>,
    },
    /// List checkpoints, oldest first
    Ls {
        /// Only this sandbox's checkpoints
        id: Option<String>,
    },
    /// Take a sandbox back to one of its checkpoints
    Rollback {
        /// The sandbox
        id: String,
        checkpoint: String,
        /// Boot from the checkpoint's disk, without its processes
        #[arg(long)]
        disk_only: bool,
    },
    /// Delete checkpoints
    Rm {
        #[arg(required = true)]
        checkpoints: Vec<String>,
    },
}

#[derive(Subcommand)]
pub enum StoreAction {
    /// Show what fills the store
    Df,
    /// Remove the build cache, unused VMMs, local copies of what is in the bucket, and all but each
    /// sandbox's last rolling checkpoint
    Prune,
    /// Grow the store's image; run it on the store's host, with or without the daemon
    Grow {
        /// The new size
        #[arg(value_name = "GIB", value_parser = value_parser!(u32).range(1..))]
        gib: u32,
    },
}
