//! The command line of `kindling bench` and `kindling tune`. The comments here are its help.

use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Subcommand, value_parser};
use kindling_bench::lab::Stage;

use crate::shared_args::HostArgs;

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct BenchArgs {
    #[command(subcommand)]
    pub action: Option<BenchAction>,
    #[command(flatten)]
    pub lab: LabArgs,
}

#[derive(Subcommand)]
pub enum BenchAction {
    /// Put load on a running server, local or remote
    Load(LoadArgs),
    /// Show the figures that differ between two reports by more than their noise
    Compare {
        #[arg(value_name = "A.json")]
        a: PathBuf,
        #[arg(value_name = "B.json")]
        b: PathBuf,
    },
}

#[derive(Args)]
pub struct LabArgs {
    #[command(flatten)]
    pub host: HostArgs,
    /// Take few samples, in a few minutes
    #[arg(long)]
    pub quick: bool,
    /// Run only these stages, separated by commas
    #[arg(long, value_name = "STAGE", value_delimiter = ',', value_parser = stage())]
    pub only: Vec<Stage>,
    /// Also take turns with the forkd on this host, which needs a snapshot with the tag `base`
    #[arg(long, value_name = "URL")]
    pub forkd: Option<String>,
    /// Also measure artifacts in this bucket, where the templates' objects then stay
    #[arg(long, value_name = "URL")]
    pub bucket: Option<String>,
    /// Also measure customer keys, with VAULT_TOKEN and this Vault's transit key `kindling-bench`
    #[arg(long, value_name = "URL")]
    pub vault: Option<String>,
    /// Also measure a fleet, in databases that the lab makes on this PostgreSQL, with any PGPASSWORD
    #[arg(long, value_name = "URL", requires = "bucket")]
    pub postgres: Option<String>,
    /// Print only the main figures; the report has the rest
    #[arg(long)]
    pub summary: bool,
    /// Exit with 1 if a target is missed; an error always exits with 1
    #[arg(long)]
    pub check: bool,
    /// Your own targets, in TOML
    #[arg(long, value_name = "FILE")]
    pub targets: Option<PathBuf>,
    /// The directory for the JSON, the HTML page and the plots
    #[arg(long, value_name = "DIR", default_value = "kindling-bench")]
    pub out: PathBuf,
}

#[derive(Args)]
#[command(after_help = "With none of --burst, --rate and --ramp-p90-ms, it sends one at a time.")]
pub struct LoadArgs {
    /// The server [default: KINDLING_URL, or the local daemon]
    #[arg(long)]
    pub url: Option<String>,
    /// Use E2B's API, on the server that E2B_API_URL, E2B_SANDBOX_URL and E2B_API_KEY name
    #[arg(long, conflicts_with = "url")]
    pub e2b: bool,
    /// Use forkd's API at this URL, with any token from FORKD_TOKEN; a template is a snapshot's tag
    #[arg(long, value_name = "URL", conflicts_with_all = ["url", "e2b"])]
    pub forkd: Option<String>,
    /// Send this many at once
    #[arg(long, value_name = "N", conflicts_with = "open", value_parser = value_parser!(u16).range(1..=2048))]
    pub burst: Option<u16>,
    /// Send this many each second, whatever the server does; with a ramp, the first rate to try
    #[arg(long, value_name = "PER_S", group = "open", value_parser = positive)]
    pub rate: Option<f64>,
    /// Find the highest rate at which first output's p90 stays within this
    #[arg(long, value_name = "MS", conflicts_with = "burst", value_parser = positive)]
    pub ramp_p90_ms: Option<f64>,
    /// Space an open loop's requests at random, as independent clients do
    #[arg(long, conflicts_with = "burst")]
    pub poisson: bool,
    /// The pause after each request or burst
    #[arg(long, value_name = "MS", default_value_t = 0, conflicts_with_all = ["rate", "ramp_p90_ms"])]
    pub pause_ms: u32,
    /// Stop after this many [default: 100, or one burst]
    #[arg(long, value_name = "N", conflicts_with = "duration_s", value_parser = value_parser!(u64).range(1..))]
    pub count: Option<u64>,
    /// Stop after this long, as for a soak; with a ramp, each step's length [default there: 20]
    #[arg(long, value_name = "SECONDS", value_parser = value_parser!(u32).range(1..))]
    pub duration_s: Option<u32>,
    /// A shell command to time to its end, in place of `/bin/echo`; it must succeed
    #[arg(long, value_name = "SCRIPT")]
    pub command: Option<String>,
    /// A template, and its share of the mix; may be repeated [default: base]
    #[arg(long, value_name = "NAME[=WEIGHT]", value_parser = weighted)]
    pub template: Vec<(String, u32)>,
    /// A directory for the JSON, the HTML page and the plots
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
}

#[derive(Args)]
pub struct TuneArgs {
    #[command(flatten)]
    pub host: HostArgs,
    /// The most creates that you expect in a second
    #[arg(long, value_name = "PER_S", default_value_t = 1.0, value_parser = positive)]
    pub rate: f64,
    /// The most creates that you expect at once
    #[arg(long, value_name = "N", default_value_t = 16)]
    pub burst: u16,
    /// Allow a memory backend with which guests share pages [default: if it is configured]
    #[arg(long)]
    pub share_memory: bool,
    /// Take few samples
    #[arg(long)]
    pub quick: bool,
    /// Put the settings in this configuration file, and keep all else that it has
    #[arg(long, value_name = "FILE")]
    pub write: Option<PathBuf>,
}

fn stage() -> impl TypedValueParser<Value = Stage> {
    let find = |name: String| Stage::ALL.into_iter().find(|stage| stage.name() == name);
    PossibleValuesParser::new(Stage::ALL.map(Stage::name))
        .map(move |name| find(name).expect("the parser has checked it"))
}

fn positive(text: &str) -> Result<f64, &'static str> {
    let number = text.parse().ok().filter(|number| (0.001..=1e6).contains(number));
    number.ok_or("it must be a number from 0.001 to 1000000")
}

fn weighted(text: &str) -> Result<(String, u32), &'static str> {
    let (name, weight) = text.split_once('=').unwrap_or((text, "1"));
    let weight = weight.parse().ok().filter(|weight| *weight > 0);
    Ok((name.into(), weight.ok_or("a weight is a whole number above 0")?))
}
