//! `kindling tenant key`. It returns what to print.

use anyhow::{Context, Result};
use kindling_client::Client;
use kindling_client::model::{CustomerKey, KmsKey, SecretValue, SetCustomerKey, VaultKey};

use super::egress::read_value;
use super::show::{json_or_text, table};
use crate::storage_args::{CustomerKeyAction, LeaseArgs};

pub async fn run(client: &Client, action: CustomerKeyAction, json: bool) -> Result<String> {
    let settings =
        |LeaseArgs { lease_s, grace_s }| SetCustomerKey { lease_s, grace_s, ..Default::default() };
    let key = match action {
        CustomerKeyAction::Show { tenant } => client.customer_key(&tenant).await?,
        CustomerKeyAction::Rotate { tenant } => client.rotate_customer_key(&tenant).await?,
        CustomerKeyAction::Vault { tenant, url, key, mount, from_file, lease } => {
            let vault =
                Some(VaultKey { url, mount, key, token: read_value(from_file.as_deref())? });
            client.set_customer_key(&tenant, &SetCustomerKey { vault, ..settings(lease) }).await?
        }
        CustomerKeyAction::AwsKms { tenant, key_id, region, endpoint, send_credentials, lease } => {
            let mut key = KmsKey { key_id, region, endpoint, ..KmsKey::default() };
            if send_credentials {
                let read = |name: &'static str| std::env::var(name).map(SecretValue).context(name);
                key.access_key_id = Some(read("AWS_ACCESS_KEY_ID")?);
                key.secret_access_key = Some(read("AWS_SECRET_ACCESS_KEY")?);
                key.session_token = read("AWS_SESSION_TOKEN").ok();
            }
            client
                .set_customer_key(
                    &tenant,
                    &SetCustomerKey { aws_kms: Some(key), ..settings(lease) },
                )
                .await?
        }
    };
    Ok(json_or_text(json, &key, show)?)
}

fn show(key: &CustomerKey) -> String {
    let notes = key.sealed.then(|| "sealed".to_owned()).into_iter().chain(key.reason.clone());
    let row = [
        key.tenant.clone(),
        format!("{:?}", key.state).to_lowercase(),
        key.provider.clone(),
        key.key.clone(),
        format!("{:.0}", key.wrapped_at),
        notes.collect::<Vec<_>>().join(", "),
    ];
    table(["TENANT", "STATE", "PROVIDER", "KEY", "WRAPPED", "NOTES"], [row].into_iter())
}
