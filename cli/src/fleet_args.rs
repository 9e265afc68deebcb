//! The command line of a fleet's two roles.

use std::path::PathBuf;

use clap::{Args, Subcommand, ValueEnum};

use crate::shared_args::{HostArgs, TlsArgs};

pub const VARIABLES: &str = "It reads KINDLING_DATABASE_URL, KINDLING_FLEET_KEY and KINDLING_API_KEY, \
    which must be the same on all controls and nodes.";

#[derive(Args)]
#[command(after_help = VARIABLES)]
pub struct ControlArgs {
    /// Where to listen for clients [default: 127.0.0.1:7070]
    #[arg(long, value_name = "ADDRESS")]
    pub listen: Option<String>,
    /// A name that no other control has [default: the host's name]
    #[arg(long, value_name = "NAME")]
    pub id: Option<String>,
    /// Settings in TOML; flags take precedence
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    #[command(flatten)]
    pub tls: TlsArgs,
}

#[derive(Args)]
#[command(after_help = VARIABLES)]
pub struct NodeArgs {
    #[command(flatten)]
    pub host: HostArgs,
    /// The address at which controls and other nodes reach this one
    #[arg(long, value_name = "HOST:PORT", value_parser = address)]
    pub advertise: String,
    /// Where to listen for them
    #[arg(long, value_name = "ADDRESS", default_value = "0.0.0.0:7071")]
    pub listen: String,
    /// A name that no other node has, and that stays the same [default: the host's name]
    #[arg(long, value_name = "NAME")]
    pub id: Option<String>,
    /// Bring into the fleet all that `kindling serve` has stored on this host
    #[arg(long)]
    pub join: bool,
    /// Move the sandboxes to other nodes before stopping, as SIGUSR1 always does
    #[arg(long)]
    pub drain_on_stop: bool,
    /// For the benchmark lab: a pool refills only after its size is set
    #[arg(long, hide = true)]
    pub refill_on_resize: bool,
}

#[derive(Subcommand)]
pub enum NodeAction {
    /// List the nodes
    Ls,
    /// Move a node's sandboxes to other nodes, and give it no new ones
    Drain {
        /// The node
        id: String,
        /// Let it take work again
        #[arg(long)]
        undo: bool,
    },
}

#[derive(Args)]
pub struct DoctorArgs {
    #[command(flatten)]
    pub host: HostArgs,
    /// Check it as a part of a fleet, with the variables that the role reads
    #[arg(long)]
    pub role: Option<Role>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Role {
    Control,
    Node,
}

fn address(text: &str) -> Result<String, &'static str> {
    let is_valid = |(host, port): (&str, &str)| {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-._:[]".contains(c);
        let is_host = !["", "0.0.0.0", "[::]"].contains(&host) && host.chars().all(is_allowed);
        is_host && port.parse::<u16>().is_ok_and(|port| port > 0)
    };
    let found = text.rsplit_once(':').is_some_and(is_valid);
    found
        .then(|| text.into())
        .ok_or("it must be like 10.0.0.5:7071, and reach this host from the others")
}
