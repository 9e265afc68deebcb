//! Debian 13's archives: where they are, and how a package is fetched from them.
//!
//! Only Debian's own keyring is trusted, whatever keys and sources the host has for itself.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use kindling_snapfs::{entries, run_tool};

use super::apt::{self, DEBIAN_KEYRING};

const SUITE: &str = "trixie";

pub const FETCH_FAILED: &str = "cannot fetch from Debian (--mirror picks another mirror, and a \
    signature that cannot be verified may need a newer debian-archive-keyring)";

pub struct Archives {
    main: String,
    security: Option<String>,
}

impl Archives {
    /// Picks each archive: the one given, else the host's, else Debian's own. Calls `warn` if there
    /// is no security archive.
    pub fn find(
        mirror: Option<&str>,
        security: Option<&str>,
        scratch: &Path,
        warn: impl Fn(&str),
    ) -> Result<Self> {
        let of_host = |label| mirror.is_none().then(|| apt::mirror(label)).flatten();
        let main = match mirror.map(Into::into).or_else(|| of_host("Debian")) {
            Some(main) => main,
            None => {
                default_mirror(scratch).context("cannot find a Debian mirror; give --mirror")?
            }
        };
        let main = main.trim_end_matches('/').to_owned();
        // Debian and most mirrors serve the security archive beside the main one.
        let beside = || Some(format!("{main}-security")).filter(|url| has_security_suite(url));
        let security =
            security.map(Into::into).or_else(|| of_host("Debian-Security")).or_else(beside);
        if security.is_none() {
            warn(
                "guests will lack Debian's security updates; --security-mirror names their archive",
            );
        }
        Ok(Self { main, security })
    }

    /// The archives as lines of a `sources.list`.
    pub fn sources(&self) -> Vec<String> {
        let line =
            |url, suffix| format!("deb [signed-by={DEBIAN_KEYRING}] {url} {SUITE}{suffix} main");
        let security = self.security.iter().map(|url| line(url, "-security"));
        std::iter::once(line(&self.main, "")).chain(security).collect()
    }

    /// Unpacks the newest package that `metapackage` depends on, and returns the directory. apt
    /// checks the index's signature, and the package against the index.
    pub fn unpack_package(&self, metapackage: &str, scratch: &Path) -> Result<PathBuf> {
        let (root, tree) = (scratch.join("apt"), scratch.join("package"));
        for folder in
            ["etc/apt/apt.conf.d", "etc/apt/preferences.d", "var/cache/apt", "var/lib/apt"]
        {
            fs::create_dir_all(root.join(folder))?;
        }
        fs::write(root.join("etc/apt/sources.list"), self.sources().join("\n") + "\n")?;
        fs::write(root.join("apt.conf"), format!("Dir \"{}/\";\n{APT_SETTINGS}", root.display()))?;
        let apt = |program, arguments: &[&str]| {
            let mut command = Command::new(program);
            command.current_dir(&root).env("APT_CONFIG", "apt.conf").env("LC_ALL", "C");
            run_tool(command.args(arguments))
        };
        apt("apt-get", &["update", "--error-on=any"])?;
        let depends = String::from_utf8(apt("apt-cache", &["depends", metapackage])?)?;
        let package = depends.lines().find_map(|line| line.trim().strip_prefix("Depends: "));
        apt("apt-get", &["download", package.context("the archive has no such package")?])?;
        let file = entries(&root).find(|file| file.extension().is_some_and(|it| it == "deb"));
        let file = file.context("apt downloaded nothing")?;
        run_tool(Command::new("dpkg-deb").arg("--extract").arg(file).arg(&tree)).map(|_| tree)
    }
}

/// With a `Dir` of its own, these keep apt away from the host's settings, lists and packages.
const APT_SETTINGS: &str = r#"Dir::State::status "/dev/null";
APT::Architecture "amd64";
APT::Architectures { "amd64"; };
APT::Sandbox::User "root";
Acquire::Languages "none";
Acquire::http::Timeout "30";
"#;

/// The mirror that mmdebstrap picks by default.
fn default_mirror(scratch: &Path) -> Result<String> {
    let tree = scratch.join("default");
    run_tool(mmdebstrap("extract", &tree).arg("--skip=update"))?;
    let sources = fs::read_to_string(tree.join("etc/apt/sources.list"))?;
    let url = sources.split_whitespace().find(|word| word.starts_with("http"));
    url.map(Into::into).context("mmdebstrap names none")
}

fn has_security_suite(url: &str) -> bool {
    let mut curl = Command::new("curl");
    curl.args(["--fail", "--silent", "--location", "--max-time", "30", "--output", "/dev/null"]);
    run_tool(curl.arg("--url").arg(format!("{url}/dists/{SUITE}-security/InRelease"))).is_ok()
}

/// mmdebstrap runs in its own mount namespace, so however it ends, no `/proc` or `/dev` stays
/// mounted in a tree that is about to be removed.
pub fn mmdebstrap(variant: &str, tree: &Path) -> Command {
    let mut command = Command::new("unshare");
    command.args(["--mount", "--", "sh", "-c", r#"umask 022 && exec "$0" "$@""#, "mmdebstrap"]);
    command.args(["--mode=root", "--format=directory", "--architectures=amd64"]);
    command.args(["--keyring", DEBIAN_KEYRING, "--variant", variant, SUITE]).arg(tree);
    command
}
