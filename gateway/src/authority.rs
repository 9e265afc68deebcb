//! The installation's certificate authority, which guests trust and nothing else should.

use std::collections::HashMap;
use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use kindling_snapfs::write_private;
use parking_lot::Mutex;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyIdMethod, KeyPair, KeyUsagePurpose, SanType, SerialNumber,
};
use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs::sign::any_ecdsa_type;
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::server::NoServerSessionStorage;
use rustls::sign::{CertifiedKey, SigningKey, SingleCertAndKey};
use serde::{Deserialize, Serialize};

use crate::policy::Host;
use kindling_keys::{random, random_hex};

const FORMAT: u32 = 1;
const DAY: Duration = Duration::from_secs(24 * 3600);
const MAX_CACHED: usize = 2048;

#[derive(Serialize, Deserialize)]
struct Stored {
    format: u32,
    /// In hex. Used in the CA's name, and as its key identifier.
    id: String,
    certificate_pem: String,
    key_pem: String,
}

pub struct Authority {
    certificate_pem: String,
    issuer: Issuer<'static, KeyPair>,
    /// One key for all site certificates, generated at each daemon start.
    site_key: (KeyPair, Arc<dyn SigningKey>),
    /// Cached site certificates, each with its creation time.
    sites: Mutex<HashMap<Host, (Arc<CertifiedKey>, SystemTime)>>,
}

impl Authority {
    /// Loads the CA, creating it if the file does not exist.
    pub fn open(path: &Path) -> Result<Self> {
        let open = || -> Result<_> {
            if !path.try_exists()? {
                write_private(path, &serde_json::to_string_pretty(&generate()?)?)?;
            }
            let json: serde_json::Value = serde_json::from_slice(&fs::read(path)?)?;
            let format = &json["format"];
            ensure!(*format == FORMAT, "it has format {format}, and needs a newer kindling");
            let Stored { id, certificate_pem, key_pem, .. } = serde_json::from_value(json)?;
            let issuer = Issuer::new(own_params(&id)?, KeyPair::from_pem(&key_pem)?);
            let key = KeyPair::generate()?;
            let signer = any_ecdsa_type(&PrivatePkcs8KeyDer::from(key.serialize_der()).into())?;
            Ok(Self { certificate_pem, issuer, site_key: (key, signer), sites: Mutex::default() })
        };
        open().with_context(|| format!("cannot use the certificate authority {}", path.display()))
    }

    pub fn certificate(&self) -> &str {
        &self.certificate_pem
    }

    /// A TLS configuration for one handshake as `host`. Session resumption is off, so guests share
    /// no state through it.
    pub fn serving(&self, host: &Host, protocols: Vec<Vec<u8>>) -> Result<Arc<ServerConfig>> {
        let site = Arc::new(SingleCertAndKey::from(self.site(host)?));
        let mut config = kindling_client::tls::server().with_cert_resolver(site);
        config.session_storage = Arc::new(NoServerSessionStorage {});
        (config.send_tls13_tickets, config.alpn_protocols) = (0, protocols);
        Ok(config.into())
    }

    fn site(&self, host: &Host) -> Result<Arc<CertifiedKey>> {
        if let Some((site, made)) = self.sites.lock().get(host)
            && made.elapsed().is_ok_and(|age| age < DAY)
        {
            return Ok(site.clone());
        }
        let mut params = params("Kindling gateway", 30 * DAY);
        params.subject_alt_names = vec![match host {
            Host::Name(name) => SanType::DnsName(name.clone().try_into()?),
            Host::Address(address) => SanType::IpAddress(*address),
        }];
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // Python 3.13 and later require this extension.
        params.use_authority_key_identifier_extension = true;
        let certificate = params.signed_by(&self.site_key.0, &self.issuer)?;
        let site = Arc::new(CertifiedKey::new(vec![certificate.into()], self.site_key.1.clone()));
        let mut sites = self.sites.lock();
        if sites.len() >= MAX_CACHED {
            sites.clear();
        }
        sites.insert(host.clone(), (site.clone(), SystemTime::now()));
        Ok(site)
    }
}

fn generate() -> Result<Stored> {
    let (id, key) = (random_hex::<8>(), KeyPair::generate()?);
    let certificate_pem = own_params(&id)?.self_signed(&key)?.pem();
    Ok(Stored { format: FORMAT, id, certificate_pem, key_pem: key.serialize_pem() })
}

/// The CA's name and key identifier must match those in the stored certificate.
fn own_params(id: &str) -> Result<CertificateParams> {
    let mut params = params(&format!("Kindling egress CA {id}"), 30 * 365 * DAY);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params.key_identifier_method = KeyIdMethod::PreSpecified(hex::decode(id)?);
    Ok(params)
}

fn params(name: &str, lifetime: Duration) -> CertificateParams {
    let (mut params, now) = (CertificateParams::default(), SystemTime::now());
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    (params.not_before, params.not_after) = ((now - 2 * DAY).into(), (now + lifetime).into());
    // The default serial number is derived from the key, which all sites share, and browsers refuse
    // two certificates with the same serial number.
    params.serial_number = Some(SerialNumber::from_slice(&random::<16>()));
    params
}

#[cfg(test)]
mod tests {
    use kindling_client::tls::Trust;
    use rustls::client::danger::ServerCertVerifier;
    use rustls::pki_types::pem::PemObject;
    use rustls::pki_types::{CertificateDer, UnixTime};

    use super::*;

    #[test]
    fn what_a_later_daemon_signs_is_trusted_by_an_earlier_guest() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("authority.json");
        let root = CertificateDer::from_pem_slice(
            Authority::open(&path).unwrap().certificate().as_bytes(),
        );
        let trust = Trust::in_roots(vec![root.unwrap()]).unwrap();
        for name in ["a_b.site.test", "203.0.113.1"] {
            let site = Authority::open(&path).unwrap().site(&Host::parse(name).unwrap()).unwrap();
            let name = name.try_into().unwrap();
            trust.verify_server_cert(&site.cert[0], &[], &name, &[], UnixTime::now()).unwrap();
        }
    }
}
