//! The fleet key, and all that derives from it: the CA of the connections between controls and nodes,
//! and the key that seals the settings in PostgreSQL.

use std::sync::Arc;

use anyhow::{Result, ensure};
use kindling_keys::{DataKey, SealingKey};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::pki_types::{PrivateKeyDer, PrivatePkcs8KeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};

const MIN_KEY_LEN: usize = 32;

/// Stored data depends on this, so never change it.
const SALT: &[u8] = b"kindling fleet key v1";

/// Every member's certificate has this name, whatever its address.
pub(crate) const SERVER_NAME: &str = "fleet.kindling.internal";

/// What comes before the seed in an Ed25519 key in PKCS #8, by RFC 8410.
const ED25519_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

pub struct Credential {
    key: DataKey,
    pub(crate) client: ClientConfig,
    server: Arc<ServerConfig>,
}

impl Credential {
    /// This takes a good part of a second.
    pub fn new(fleet_key: &str) -> Result<Self> {
        ensure!(
            fleet_key.len() >= MIN_KEY_LEN,
            "it must have at least {MIN_KEY_LEN} characters; `openssl rand -hex 32` makes one"
        );
        ensure!(
            !fleet_key.contains(char::is_whitespace),
            "it must be one word, with no comment after it"
        );
        let key = DataKey::from_passphrase(fleet_key, SALT);
        let seed = [ED25519_PREFIX, &key.hash(b"certificate authority")].concat();
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, "Kindling fleet CA");
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        let authority = CertifiedIssuer::self_signed(params, KeyPair::try_from(seed)?)?;
        let mut roots = RootCertStore::empty();
        roots.add(authority.der().clone())?;

        let own_key = KeyPair::generate()?;
        let own = CertificateParams::new([SERVER_NAME.into()])?.signed_by(&own_key, &authority)?;
        let chain = vec![own.der().clone()];
        let own_key = PrivateKeyDer::from(PrivatePkcs8KeyDer::from(own_key.serialize_der()));
        let (provider, roots) =
            (Arc::new(rustls::crypto::aws_lc_rs::default_provider()), Arc::new(roots));
        let versions = [&rustls::version::TLS13];
        let members = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone());
        let server = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&versions)?
            .with_client_cert_verifier(members.build()?)
            .with_single_cert(chain.clone(), own_key.clone_key())?;
        let client = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&versions)?
            .with_root_certificates(roots)
            .with_client_auth_cert(chain, own_key)?;
        Ok(Self { key, client, server: server.into() })
    }

    /// It accepts only clients that have the same fleet key.
    pub fn server(&self) -> Arc<ServerConfig> {
        self.server.clone()
    }

    /// The same for each holder of the fleet key, and it does not reveal that.
    pub fn check(&self) -> String {
        hex::encode(self.key.hash(b"check"))
    }

    pub fn sealing(&self) -> &SealingKey {
        self.key.sealing()
    }
}

#[cfg(test)]
mod tests {
    use tokio_rustls::{TlsAcceptor, TlsConnector};

    use super::*;

    async fn shake_hands(client: ClientConfig, server: &Credential) -> bool {
        let (near, far) = tokio::io::duplex(1 << 16);
        let connect =
            TlsConnector::from(Arc::new(client)).connect(SERVER_NAME.try_into().unwrap(), near);
        let (client, server) =
            tokio::join!(connect, TlsAcceptor::from(server.server()).accept(far));
        client.is_ok() && server.is_ok()
    }

    #[tokio::test]
    async fn only_holders_of_the_same_key_connect() {
        let [one, same, other] = ["a", "a", "b"].map(|it| Credential::new(&it.repeat(32)).unwrap());
        assert!(shake_hands(same.client.clone(), &one).await);
        assert!(!shake_hands(other.client.clone(), &one).await);
        // It trusts the server, and shows another fleet's certificate.
        let mut stranger = same.client.clone();
        stranger.client_auth_cert_resolver = other.client.client_auth_cert_resolver.clone();
        assert!(!shake_hands(stranger, &one).await);
        assert_eq!(one.check(), same.check());
        assert_ne!(one.check(), other.check());
        assert!(Credential::new("short").is_err());
        assert!(Credential::new(&format!("{} # the key", "a".repeat(32))).is_err());
    }
}
