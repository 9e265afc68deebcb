//! AWS KMS. The credentials need `kms:Encrypt` and `kms:Decrypt`.

use anyhow::{Context, Result, anyhow, ensure};
use kindling_client::model::KmsKey;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey, AwsAuthorizer, AwsCredentialProvider};
use object_store::client::{HttpClient, HttpRequest};
use serde_json::{Value, json};
use url::Url;

use super::parse_url;
use super::reply::{self, ServiceError};
use crate::{Connector, hide};

/// The errors by which KMS says that the key's owner does not allow its use.
const REFUSALS: [&str; 8] = [
    "AccessDeniedException",
    "DisabledException",
    "IncorrectKeyException",
    "InvalidCiphertextException",
    "InvalidKeyUsageException",
    "KMSInvalidStateException",
    "NotFoundException",
    "UnrecognizedClientException",
];

pub struct Kms {
    endpoint: Url,
    region: String,
    key_id: String,
    tenant: String,
    credentials: AwsCredentialProvider,
    http: HttpClient,
}

impl Kms {
    pub fn new(settings: &KmsKey, tenant: &str, http: Connector) -> Result<Self> {
        let KmsKey { key_id, access_key_id, secret_access_key, session_token, .. } = settings;
        ensure!(!key_id.is_empty(), "aws_kms.key_id is missing");
        let daemons = AmazonS3Builder::from_env();
        let of_arn = key_id.strip_prefix("arn:").and_then(|rest| rest.split(':').nth(2));
        let region = settings.region.clone().or(of_arn.map(Into::into));
        let region = region.or_else(|| daemons.get_config_value(&AmazonS3ConfigKey::Region));
        let is_region = |it: &String| it.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'-');
        let region = region.filter(is_region).context("aws_kms.region is missing, or not valid")?;
        let usual = || format!("https://kms.{region}.amazonaws.com");
        let endpoint =
            parse_url("aws_kms.endpoint", &settings.endpoint.clone().unwrap_or_else(usual))?;

        let given = [access_key_id, secret_access_key, session_token]
            .map(|it| it.as_ref().map(|it| it.0.trim()));
        let is_word = |text: &&str| text.bytes().all(|it| it.is_ascii_graphic());
        ensure!(
            given.iter().flatten().all(is_word),
            "a credential holds a space or a control character"
        );
        let source = match given {
            [None, None, None] => daemons,
            [Some(id), Some(secret), token] => {
                let own = AmazonS3Builder::new().with_access_key_id(id);
                token
                    .into_iter()
                    .fold(own.with_secret_access_key(secret), AmazonS3Builder::with_token)
            }
            _ => return Err(anyhow!("give both access_key_id and secret_access_key, or neither")),
        };
        // Only an S3 client exposes the chain of credential providers. It is never sent a request.
        let source = source.with_bucket_name("unused").with_http_connector(http.clone()).build();
        let credentials =
            source.ok().context("the daemon's AWS variables are not valid")?.credentials().clone();
        let (key_id, tenant, http) = (key_id.clone(), tenant.into(), HttpClient::new(http.0));
        Ok(Self { endpoint, region, key_id, tenant, credentials, http })
    }

    pub async fn encrypt(&self, plaintext: &str) -> Result<String, ServiceError> {
        reply::text(&self.call("Encrypt", "Plaintext", plaintext).await?["CiphertextBlob"])
    }

    pub async fn decrypt(&self, ciphertext: &str) -> Result<String, ServiceError> {
        reply::text(&self.call("Decrypt", "CiphertextBlob", ciphertext).await?["Plaintext"])
    }

    async fn call(&self, action: &str, field: &str, value: &str) -> Result<Value, ServiceError> {
        let unsigned = |_| ServiceError::Unreachable("the daemon has no AWS credentials".into());
        let credential = self.credentials.get_credential().await.map_err(unsigned)?;
        let context = json!({"kindling:tenant": self.tenant});
        let body = json!({"KeyId": self.key_id, "EncryptionContext": context, field: value});
        let mut request: HttpRequest = hyper::Request::post(self.endpoint.as_str())
            .header("content-type", "application/x-amz-json-1.1")
            .header("x-amz-target", format!("TrentService.{action}"))
            .body(body.to_string().into())
            .map_err(|error| ServiceError::no_answer(&error))?;
        let signer = AwsAuthorizer::new(&credential, "kms", &self.region);
        signer.try_authorize(&mut request, None).map_err(unsigned)?;
        let sent = self.http.execute(request).await.map_err(|it| ServiceError::no_answer(&it))?;
        match reply::read(sent).await? {
            (200, body) => Ok(body),
            (status, body) => Err(classify(status, &body)),
        }
    }
}

/// The error's message is left out, as it can quote the signed request.
fn classify(status: u16, body: &Value) -> ServiceError {
    let kind = body["__type"].as_str().and_then(|it| it.rsplit('#').next()).unwrap_or_default();
    let why = hide(&format!("{status} {kind}"), []);
    if REFUSALS.contains(&kind) {
        ServiceError::Refused(why)
    } else {
        ServiceError::Unreachable(why)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_disabled_key_is_a_refusal_and_throttling_is_not() {
        let of = |kind| classify(400, &json!({"__type": kind, "message": "AKIA"}));
        let refused = ServiceError::Refused("400 DisabledException".into());
        assert_eq!(of("com.amazonaws.kms#DisabledException"), refused);
        assert!(matches!(of("ThrottlingException"), ServiceError::Unreachable(_)));
    }
}
