//! The command line for volumes, customer keys and backups. The comments here are its help.

use std::path::PathBuf;

use clap::{Args, Subcommand, value_parser};
use kindling_client::model::VolumeMount;

#[derive(Subcommand)]
pub enum VolumeAction {
    /// List volumes, oldest first
    Ls,
    /// Create an empty volume, or clone one
    Create {
        name: String,
        /// Its size [default for a clone: the original's]
        #[arg(long, value_name = "MIB", required_unless_present = "from")]
        size_mib: Option<u32>,
        /// The volume to clone
        #[arg(long, value_name = "NAME")]
        from: Option<String>,
    },
    /// Make a volume larger; a sandbox that has it mounted keeps the old size
    Grow {
        name: String,
        #[arg(long, value_name = "MIB")]
        size_mib: u32,
    },
    /// Delete volumes
    Rm {
        #[arg(required = true)]
        names: Vec<String>,
    },
}

#[derive(Subcommand)]
pub enum CustomerKeyAction {
    /// Show whether the key is active, unreachable or revoked
    Show { tenant: String },
    /// Use a key in Vault's transit engine; the token is read from standard input
    Vault {
        tenant: String,
        /// Vault's address
        #[arg(long)]
        url: String,
        /// The key's name
        #[arg(long, value_name = "NAME")]
        key: String,
        /// Where the engine is mounted [default: transit]
        #[arg(long, value_name = "PATH")]
        mount: Option<String>,
        /// Read the token from this file
        #[arg(long, value_name = "FILE")]
        from_file: Option<PathBuf>,
        #[command(flatten)]
        lease: LeaseArgs,
    },
    /// Use a key in AWS KMS
    AwsKms {
        tenant: String,
        /// The key's id, alias or ARN
        #[arg(long, value_name = "ID")]
        key_id: String,
        /// [default: the ARN's, or the daemon's]
        #[arg(long)]
        region: Option<String>,
        /// [default: the region's public endpoint]
        #[arg(long, value_name = "URL")]
        endpoint: Option<String>,
        /// Use the credentials in this shell's AWS_* variables, and not the daemon's own
        #[arg(long)]
        send_credentials: bool,
        #[command(flatten)]
        lease: LeaseArgs,
    },
    /// Wrap the tenant's data key with the newest version of its key
    Rotate { tenant: String },
}

#[derive(Args)]
pub struct LeaseArgs {
    /// How long one answer of the key service is relied on [default: 300]
    #[arg(long, value_name = "SECONDS")]
    pub lease_s: Option<u32>,
    /// How long after that a service that does not answer counts as a revocation [default: 3600]
    #[arg(long, value_name = "SECONDS")]
    pub grace_s: Option<u32>,
}

#[derive(Args)]
#[command(after_help = "The host's secrets in the backup are sealed with KINDLING_BACKUP_KEY, or \
    else with the admin key. Keep that somewhere else: nothing can be restored without it. A \
    bucket is reached with this shell's AWS_* variables, or else the daemon's.")]
pub struct BackupArgs {
    /// s3://BUCKET/PREFIX, or file:///PATH on the daemon's host
    pub url: String,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
#[command(
    after_help = "KINDLING_BACKUP_KEY is what the backup was made with: its own key, or the \
    old host's admin key. A bucket is reached with the AWS_* variables."
)]
pub struct RestoreArgs {
    /// s3://BUCKET/PREFIX, or file:///PATH
    pub url: String,
    /// The settings that the daemon will run with
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// The size of a new store's image, if the host is not on btrfs [default: 80% of the free
    /// space]
    #[arg(long, value_name = "GIB", value_parser = value_parser!(u32).range(3..))]
    pub store_gib: Option<u32>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

pub fn mount(text: &str) -> Result<VolumeMount, &'static str> {
    let (name, rest) = text.split_once(':').ok_or("it must be NAME:PATH, or NAME:PATH:ro")?;
    let read_only = rest.strip_suffix(":ro");
    let path = read_only.or(rest.strip_suffix(":rw")).unwrap_or(rest);
    Ok(VolumeMount { name: name.into(), path: path.into(), read_only: read_only.is_some() })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_mount_keeps_its_parts(name in "[a-z.]{1,8}", path in "/[a-c :/]{0,8}", end in "(:ro|:rw)?") {
            let expected = VolumeMount { name: name.clone(), path: path.clone(), read_only: end == ":ro" };
            prop_assert_eq!(mount(&format!("{name}:{path}{end}")), Ok(expected));
        }
    }
}
