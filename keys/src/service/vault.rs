//! The transit engine of Vault and OpenBao. The token needs `update` on `encrypt` and `decrypt`.

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use kindling_client::model::VaultKey;
use reqwest::header::HeaderValue;
use serde_json::{Value, json};
use url::Url;

use super::parse_url;
use super::reply::{self, ServiceError};
use crate::{Connector, hide};

pub struct Transit {
    /// Ends with the engine's mount.
    engine: Url,
    key: String,
    token: HeaderValue,
    /// Only a derived key uses it.
    context: String,
    http: Connector,
}

impl Transit {
    pub fn new(settings: &VaultKey, tenant: &str, http: Connector) -> Result<Self> {
        let (mut engine, key) = (parse_url("vault.url", &settings.url)?, settings.key.clone());
        let mount: Vec<_> =
            settings.mount.as_deref().unwrap_or("transit").trim_matches('/').split('/').collect();
        let is_name = |text: &str| !["", ".", ".."].contains(&text) && !text.contains('/');
        ensure!(mount.iter().copied().all(is_name), "vault.mount is not the path of an engine");
        ensure!(is_name(&key), "vault.key is missing, or is not the name of a key");
        engine.path_segments_mut().expect("it is http").pop_if_empty().push("v1").extend(mount);
        let token = HeaderValue::try_from(settings.token.0.trim()).ok().filter(|it| !it.is_empty());
        let mut token = token.context("vault.token is missing, or holds a control character")?;
        token.set_sensitive(true);
        let context = BASE64_STANDARD.encode(format!("kindling:{tenant}"));
        Ok(Self { engine, key, token, context, http })
    }

    /// `encrypt` creates a key that is missing, if the token may. A mistyped name would then give a
    /// key that the customer does not know of, so this first checks that the key exists.
    pub async fn encrypt(&self, plaintext: &str) -> Result<String, ServiceError> {
        match self.decrypt("vault:v1:").await {
            Err(ServiceError::Refused(why)) if !why.contains("key not found") => {}
            probe => drop(probe?),
        }
        reply::text(&self.call("encrypt", "plaintext", plaintext).await?["ciphertext"])
    }

    pub async fn decrypt(&self, ciphertext: &str) -> Result<String, ServiceError> {
        reply::text(&self.call("decrypt", "ciphertext", ciphertext).await?["plaintext"])
    }

    async fn call(&self, verb: &str, field: &str, value: &str) -> Result<Value, ServiceError> {
        let mut url = self.engine.clone();
        url.path_segments_mut().expect("it is http").extend([verb, &self.key]);
        let body = json!({field: value, "context": self.context}).to_string();
        let request = self.http.0.post(url).header("x-vault-token", self.token.clone()).body(body);
        let sent = request.send().await.map_err(|error| ServiceError::no_answer(&error))?;
        let (status, mut body) = reply::read(hyper::Response::from(sent)).await?;
        match status {
            200 => Ok(body["data"].take()),
            _ => Err(classify(status, &body, self.token.to_str().unwrap_or_default())),
        }
    }
}

/// A deleted key gives 400, a revoked token 403, and a removed engine 404. A reply with no list of
/// errors is not Vault's, but that of something in front of it.
fn classify(status: u16, body: &Value, token: &str) -> ServiceError {
    let why =
        hide(&format!("{status} {}", body["errors"][0].as_str().unwrap_or_default()), [token]);
    match status {
        400 | 403 | 404 if body["errors"].is_array() => ServiceError::Refused(why),
        _ => ServiceError::Unreachable(why),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_vaults_own_no_is_a_refusal() {
        let said = json!({"errors": ["bad token hvs.x"]});
        let refused = ServiceError::Refused("403 bad token (hidden)".into());
        assert_eq!(classify(403, &said, "hvs.x"), refused);
        for (status, body) in [(503, &said), (429, &said), (404, &Value::Null)] {
            assert!(matches!(classify(status, body, "hvs.x"), ServiceError::Unreachable(_)));
        }
    }
}
