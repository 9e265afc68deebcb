//! Makes the image's TLS clients trust the gateway's certificate authority.

mod java;
mod keystore;

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};

/// Made if the image lacks it, so that the variables below always name a file.
const BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";

/// Where other distributions keep their CA bundles.
const OTHER_BUNDLES: [&str; 3] =
    ["/etc/ssl/cert.pem", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem"];

/// `update-ca-certificates` rebuilds the bundle from this file's directory.
const CERTIFICATE: &str = "/usr/local/share/ca-certificates/kindling.crt";

/// `update-ca-trust` rebuilds the bundle from this directory, on images that have it.
const ANCHORS: &str = "/etc/pki/ca-trust/source/anchors";

const BROWSER_FOLDERS: [&str; 3] =
    ["/etc/chromium", "/etc/opt/chrome", "/etc/opt/chrome_for_testing"];

/// Environment variables for the clients that ship their own root certificates.
pub const VARIABLES: [(&str, &str); 10] = [
    ("AWS_CA_BUNDLE", BUNDLE),
    ("DENO_CERT", CERTIFICATE),
    ("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", BUNDLE),
    ("HEX_CACERTS_PATH", BUNDLE),
    ("HTTPLIB2_CA_CERTS", BUNDLE),
    ("NIX_SSL_CERT_FILE", BUNDLE),
    ("NODE_EXTRA_CA_CERTS", CERTIFICATE),
    ("PIP_CERT", BUNDLE),
    ("REQUESTS_CA_BUNDLE", BUNDLE),
    ("SSL_CERT_FILE", BUNDLE),
];

/// The gateway's CA, as the host put it in the initramfs.
pub struct Authority {
    pem: String,
    /// The files of an NSS database, which is all that Chromium's headless shell reads.
    database: Vec<(&'static str, Vec<u8>)>,
}

impl Authority {
    pub fn read() -> Option<Self> {
        let read = |name| Some((name, fs::read(Path::new("/trust").join(name)).ok()?));
        let database = ["cert9.db", "key4.db"].into_iter().filter_map(read).collect();
        Some(Self { pem: fs::read_to_string("/trust/authority.pem").ok()?, database })
    }

    pub fn install(&self) -> Result<()> {
        install_pem(&self.pem)?;
        let users = fs::read_dir("/home").into_iter().flatten().flatten().map(|home| home.path());
        let mut homes = ["/root", "/etc/skel"].map(PathBuf::from).into_iter().chain(users);
        homes.try_for_each(|home| {
            self.install_database(&home)
                .with_context(|| format!("cannot write to {}", home.display()))
        })
    }

    /// Leaves an NSS database that came with the image alone, and replaces one from an earlier
    /// boot.
    fn install_database(&self, home: &Path) -> Result<()> {
        let (parent, folder) = (home.join(".pki"), home.join(".pki/nssdb"));
        let mark = folder.join("from-kindling");
        if self.database.is_empty() || !home.is_dir() || folder.exists() && !mark.exists() {
            return Ok(());
        }
        let owner = home.metadata()?;
        let chown_to_owner = |path: &Path| chown(path, Some(owner.uid()), Some(owner.gid()));
        fs::create_dir_all(&folder)?;
        for (name, bytes) in &self.database {
            fs::write(folder.join(name), bytes)?;
            chown_to_owner(&folder.join(name))?;
        }
        fs::write(mark, "")?;
        chown_to_owner(&folder)?;
        Ok(chown_to_owner(&parent)?)
    }
}

/// Starts the thread that adds the CA to each JDK that is run.
pub fn watch_for_java(authority: Authority) -> Result<()> {
    java::watch(BASE64_STANDARD.decode(base64_in(&authority.pem))?)
}

fn base64_in(pem: &str) -> String {
    pem.lines().filter(|line| !line.starts_with('-')).collect()
}

fn install_pem(pem: &str) -> Result<()> {
    if !Path::new(BUNDLE).exists() {
        let roots = OTHER_BUNDLES.into_iter().find_map(|path| fs::read_to_string(path).ok());
        append(Path::new(BUNDLE), &roots.unwrap_or_default())?;
    }
    append(Path::new(BUNDLE), pem)?;
    for bundle in OTHER_BUNDLES.map(Path::new).into_iter().filter(|path| path.exists()) {
        append(bundle, pem)?;
    }
    append(Path::new(CERTIFICATE), pem)?;
    if Path::new(ANCHORS).is_dir() {
        append(&Path::new(ANCHORS).join("kindling.crt"), pem)?;
    }
    let policy = format!("{{\"CACertificates\": [\"{}\"]}}\n", base64_in(pem));
    BROWSER_FOLDERS.into_iter().try_for_each(|folder| {
        // A disk that was built under another CA has that CA's policy here.
        let path = Path::new(folder).join("policies/managed/kindling.json");
        let _ = fs::remove_file(&path);
        append(&path, &policy)
    })
}

/// Appends the lines unless the file already has them, as when two paths name one file.
fn append(path: &Path, lines: &str) -> Result<()> {
    let old = String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
    if old.contains(lines) {
        return Ok(());
    }
    let gap = if old.is_empty() || old.ends_with('\n') { "" } else { "\n" };
    path.parent()
        .map_or(Ok(()), fs::create_dir_all)
        .and_then(|()| File::options().append(true).create(true).open(path))
        .and_then(|mut file| write!(file, "{gap}{lines}"))
        .with_context(|| format!("cannot write {}", path.display()))
}
