//! The listener's certificate.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use kindling_runtime::TlsFiles;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::TlsAcceptor;

pub struct Tls {
    pub(crate) acceptor: TlsAcceptor,
    /// The server's own certificate, without its chain.
    pub certificate: CertificateDer<'static>,
}

impl Tls {
    pub fn load(files: &TlsFiles) -> Result<Self> {
        let chain = read(&files.certificate, "certificate", |bytes| {
            let chain = CertificateDer::pem_slice_iter(bytes).collect::<Result<Vec<_>, _>>()?;
            if chain.is_empty() { Err(pem::Error::NoItemsFound) } else { Ok(chain) }
        })?;
        let key =
            read(&files.key, "private key without a passphrase", PrivateKeyDer::from_pem_slice)?;
        let certificate = chain[0].clone();
        let config =
            kindling_client::tls::server().with_single_cert(chain, key).with_context(|| {
                format!("cannot serve {} with {}", files.certificate.display(), files.key.display())
            })?;
        Ok(Self { acceptor: Arc::new(config).into(), certificate })
    }
}

fn read<T>(path: &Path, what: &str, parse: impl Fn(&[u8]) -> Result<T, pem::Error>) -> Result<T> {
    let read = || {
        let text = fs::read(path)?;
        ensure!(!text.contains(&0), "it is not in PEM, saved as plain text");
        // The file may be a concatenation of several, each with a byte order mark.
        let text = String::from_utf8_lossy(&text).replace('\u{feff}', "");
        let lines = text.split(['\r', '\n']).map(|line| format!("{}\n", line.trim()));
        // The parser's error message is left out, since it may quote the private key.
        parse(lines.collect::<String>().as_bytes())
            .map_err(|_| anyhow!("it holds no {what}, in PEM"))
    };
    read().with_context(|| format!("cannot use {}", path.display()))
}
