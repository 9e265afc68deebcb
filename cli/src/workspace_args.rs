//! The command line for work inside a sandbox. The comments here are its help.

use std::net::IpAddr;

use clap::{Args, Subcommand};

#[derive(Args)]
#[command(
    after_help = "It works as `cp -r` does. A source that ends in /. stands for the folder's \
    contents, and - for standard input or output."
)]
pub struct CopyArgs {
    /// A local path, ID:PATH or volume:NAME:PATH
    pub from: String,
    /// ID:PATH, volume:NAME:PATH or a local path
    pub to: String,
    /// The account to act as in the sandbox [default: the template's, or root]
    #[arg(long, short)]
    pub user: Option<String>,
}

#[derive(Args)]
#[command(
    after_help = "With no command, and no terminal as its input, it speaks the SSH protocol:\n  ssh -o ProxyCommand='kindling ssh %h' ID"
)]
pub struct SshArgs {
    /// The account to act as [default: the SSH client's if the sandbox has it, or else the template's, or root]
    #[arg(long, short = 'l', short_alias = 'u')]
    pub user: Option<String>,
    /// The sandbox; a domain after it is ignored
    pub id: String,
    /// A shell command [default: an interactive shell]
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    pub command: Vec<String>,
}

#[derive(Subcommand)]
pub enum FileAction {
    /// List a directory
    Ls {
        id: String,
        #[arg(default_value = ".")]
        path: String,
    },
    /// Describe a file, a link or a directory
    Stat { id: String, path: String },
    /// Make a directory, with its parents
    Mkdir { id: String, path: String },
    /// Move or rename
    Mv { id: String, from: String, to: String },
    /// Remove a file, a link or a directory
    Rm {
        id: String,
        path: String,
        /// Remove a directory's contents too
        #[arg(long, short)]
        recursive: bool,
    },
    /// Print the changes in a directory, as they happen
    Watch {
        id: String,
        path: String,
        /// Watch subdirectories too
        #[arg(long, short)]
        recursive: bool,
    },
}

#[derive(Subcommand)]
pub enum CommandAction {
    /// List a sandbox's latest commands
    Ls { id: String },
    /// Print a command's output so far, follow it, and exit with its status
    Attach {
        id: String,
        command: String,
        /// Pass standard input to the command
        #[arg(long)]
        stdin: bool,
        /// Connect this terminal to the command's terminal
        #[arg(long)]
        tty: bool,
    },
    /// Send a command a signal; KILL also ends every process that it started
    Kill {
        id: String,
        command: String,
        #[arg(long, short, default_value = "KILL")]
        signal: String,
    },
}

#[derive(Args)]
pub struct ForwardArgs {
    /// The sandbox
    pub id: String,
    /// The sandbox's port, after the local port if that differs; a local 0 picks a free port
    #[arg(required = true, value_name = "[LOCAL:]PORT", value_parser = ports)]
    pub ports: Vec<(u16, u16)>,
    /// The address to listen on; anyone who can connect to it reaches the sandbox's port
    #[arg(long, default_value = "127.0.0.1")]
    pub address: IpAddr,
}

fn ports(text: &str) -> Result<(u16, u16), &'static str> {
    let (local, remote) = text.split_once(':').unwrap_or((text, text));
    let ports = local.parse().ok().zip(remote.parse().ok()).filter(|(_, remote)| *remote > 0);
    ports.ok_or("a port is 1 to 65535")
}
