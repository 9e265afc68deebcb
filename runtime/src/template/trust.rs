//! The files from which a guest learns to trust the gateway's certificate authority.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use kindling_snapfs::run_tool;

/// Writes the certificate into `folder`, as PEM and as an NSS database, and lists the files.
pub fn write(folder: &Path, certificate: &str) -> Result<Vec<PathBuf>> {
    let mut files = vec![folder.join("authority.pem")];
    fs::write(&files[0], certificate).context("cannot write the CA's certificate")?;
    match make_nss_database(folder) {
        Ok(()) => files.extend(["cert9.db", "key4.db"].map(|name| folder.join(name))),
        Err(error) => tracing::warn!(
            "Chromium's headless shell will not trust the gateway in this template: {error:#}"
        ),
    }
    Ok(files)
}

fn make_nss_database(folder: &Path) -> Result<()> {
    let certutil = |arguments: &[&str]| {
        run_tool(Command::new("certutil").current_dir(folder).args(["-d", "sql:."]).args(arguments))
    };
    certutil(&["-N", "--empty-password"])?;
    certutil(&["-A", "-t", "C,,", "-n", "Kindling", "-i", "authority.pem"]).map(drop)
}
