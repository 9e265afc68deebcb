//! A customer's key service, which wraps a data key with a key that Kindling never sees.

mod kms;
mod reply;
mod vault;

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use kindling_client::model::SetCustomerKey;
use zeroize::Zeroizing;

use self::kms::Kms;
pub use self::reply::ServiceError;
use self::vault::Transit;
use crate::{Connector, DataKey};

const TIMEOUT: Duration = Duration::from_secs(10);

pub struct KeyService(Provider);

enum Provider {
    Vault(Transit),
    Kms(Kms),
}

impl KeyService {
    /// Sends no request. A key that it wraps unwraps only for the same `tenant`. This blocks.
    pub fn new(settings: &SetCustomerKey, tenant: &str) -> Result<Self> {
        let http = Connector::new(TIMEOUT)?;
        Ok(Self(match (&settings.vault, &settings.aws_kms) {
            (Some(vault), None) => Provider::Vault(Transit::new(vault, tenant, http)?),
            (None, Some(kms)) => Provider::Kms(Kms::new(kms, tenant, http)?),
            _ => bail!("give exactly one of vault and aws_kms"),
        }))
    }

    /// Also proves that the service gives the key back.
    pub async fn wrap(&self, key: &DataKey) -> Result<String, ServiceError> {
        let plaintext = Zeroizing::new(BASE64_STANDARD.encode(key.secret()));
        let wrapped = match &self.0 {
            Provider::Vault(vault) => vault.encrypt(&plaintext).await?,
            Provider::Kms(kms) => kms.encrypt(&plaintext).await?,
        };
        let is_same = self.unwrap(&wrapped).await?.secret() == key.secret();
        is_same.then_some(wrapped).ok_or_else(ServiceError::not_understood)
    }

    pub async fn unwrap(&self, wrapped: &str) -> Result<DataKey, ServiceError> {
        let plaintext = Zeroizing::new(match &self.0 {
            Provider::Vault(vault) => vault.decrypt(wrapped).await?,
            Provider::Kms(kms) => kms.decrypt(wrapped).await?,
        });
        let bytes = Zeroizing::new(BASE64_STANDARD.decode(&*plaintext).unwrap_or_default());
        let secret =
            <[u8; 32]>::try_from(&bytes[..]).map_err(|_| ServiceError::not_understood())?;
        Ok(DataKey::new(secret.into()))
    }
}

/// No error quotes the URL, which may hold a credential by mistake.
fn parse_url(field: &str, text: &str) -> Result<url::Url> {
    let url = text.parse::<url::Url>().ok().filter(|it| ["http", "https"].contains(&it.scheme()));
    let Some(url) = url else { bail!("{field} must be an http or https URL") };
    let is_plain = url.username().is_empty() && url.password().is_none() && url.query().is_none();
    ensure!(is_plain, "{field} must have no login and no query");
    Ok(url)
}
