//! TLS settings for all of Kindling: the cryptography provider, and which servers are trusted.

use std::sync::{Arc, LazyLock};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{Resumption, WebPkiServerVerifier, verify_server_name};
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::{ParsedCertificate, WantsServerCert};
use rustls::{
    CertificateError, ClientConfig, ConfigBuilder, DigitallySignedStruct, RootCertStore,
    ServerConfig, WantsVerifier,
};

use crate::{Error, Result};

static PROVIDER: LazyLock<Arc<CryptoProvider>> =
    LazyLock::new(|| aws_lc_rs::default_provider().into());

/// A builder for a server's configuration.
pub fn server() -> ConfigBuilder<ServerConfig, WantsServerCert> {
    let builder = ServerConfig::builder_with_provider(PROVIDER.clone());
    builder
        .with_safe_default_protocol_versions()
        .expect("the provider has them")
        .with_no_client_auth()
}

/// A configuration that trusts no server, for a client that requires one even for plain HTTP.
pub fn trusting_nobody() -> ClientConfig {
    client().with_root_certificates(RootCertStore::empty()).with_no_client_auth()
}

fn client() -> ConfigBuilder<ClientConfig, WantsVerifier> {
    let builder = ClientConfig::builder_with_provider(PROVIDER.clone());
    builder.with_safe_default_protocol_versions().expect("the provider has them")
}

#[derive(Debug)]
pub struct Trust {
    roots: Vec<CertificateDer<'static>>,
    chains: Arc<WebPkiServerVerifier>,
    is_pinned: bool,
}

impl Trust {
    /// The host's trust store, or what `SSL_CERT_FILE` and `SSL_CERT_DIR` name. This blocks.
    pub fn of_host() -> Result<Self> {
        let found = rustls_native_certs::load_native_certs();
        Self::in_roots(found.certs).map_err(|_| {
            let cause = found.errors.first().map(|error| format!(" ({error})"));
            Error::Settings(format!(
                "the trust store holds no certificate{}; install ca-certificates, or correct \
                 SSL_CERT_FILE",
                cause.unwrap_or_default()
            ))
        })
    }

    pub fn in_roots(roots: Vec<CertificateDer<'static>>) -> Result<Self> {
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(roots.iter().cloned());
        let chains =
            WebPkiServerVerifier::builder_with_provider(store.into(), PROVIDER.clone()).build();
        let chains = chains.map_err(|error| Error::Settings(error.to_string()))?;
        Ok(Self { roots, chains, is_pinned: false })
    }

    /// Pins one certificate: trusts only the server that presents it, under any host name.
    pub fn in_one_server(certificate: CertificateDer<'static>) -> Result<Self> {
        Ok(Self { is_pinned: true, ..Self::in_roots(vec![certificate])? })
    }

    /// TLS session resumption is off, so a server cannot use it to link one connection to another.
    pub fn into_config(self) -> ClientConfig {
        let builder = client().dangerous();
        let mut config =
            builder.with_custom_certificate_verifier(Arc::new(self)).with_no_client_auth();
        config.resumption = Resumption::disabled();
        config
    }
}

type TlsResult<T> = std::result::Result<T, rustls::Error>;

impl ServerCertVerifier for Trust {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> TlsResult<ServerCertVerified> {
        let is_root = || self.roots.iter().any(|root| root == leaf);
        if self.is_pinned {
            let stranger = || CertificateError::UnknownIssuer.into();
            return is_root().then(ServerCertVerified::assertion).ok_or_else(stranger);
        }
        match self.chains.verify_server_cert(leaf, chain, name, ocsp, now) {
            // `openssl req -x509` marks a self-signed certificate as a CA, which webpki refuses
            // from a server. webpki has already checked the dates when it returns this error.
            Err(rustls::Error::InvalidCertificate(CertificateError::Other(_))) if is_root() => {
                verify_server_name(&ParsedCertificate::try_from(leaf)?, name)?;
                Ok(ServerCertVerified::assertion())
            }
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> TlsResult<HandshakeSignatureValid> {
        self.chains.verify_tls12_signature(message, leaf, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> TlsResult<HandshakeSignatureValid> {
        self.chains.verify_tls13_signature(message, leaf, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<rustls::SignatureScheme> {
        self.chains.supported_verify_schemes()
    }
}

#[cfg(test)]
mod tests {
    use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair, date_time_ymd};

    use super::*;

    fn self_signed(last_year: i32) -> CertificateDer<'static> {
        let mut params = CertificateParams::new(["site.test".to_owned()]).unwrap();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.not_after = date_time_ymd(last_year, 1, 1);
        params.self_signed(&KeyPair::generate().unwrap()).unwrap().der().clone()
    }

    fn trusts(trust: &Trust, leaf: &CertificateDer, name: &str) -> bool {
        let name = name.try_into().unwrap();
        trust.verify_server_cert(leaf, &[], &name, &[], UnixTime::now()).is_ok()
    }

    #[test]
    fn a_self_signed_server_must_be_trusted_current_and_rightly_named() {
        let [good, expired, stranger] = [3000, 2001, 3000].map(self_signed);
        let trust = Trust::in_roots(vec![good.clone(), expired.clone()]).unwrap();
        assert!(trusts(&trust, &good, "site.test"));
        assert!(!trusts(&trust, &good, "other.test"));
        assert!(!trusts(&trust, &expired, "site.test"));
        assert!(!trusts(&trust, &stranger, "site.test"));

        let pinned = Trust::in_one_server(good.clone()).unwrap();
        assert!(trusts(&pinned, &good, "127.0.0.1") && !trusts(&pinned, &stranger, "site.test"));
    }
}
