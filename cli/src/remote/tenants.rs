//! `key` and `tenant`. Each returns what to print.

use anyhow::Result;
use kindling_client::Client;
use kindling_client::model::{KeyDetails, KeySpec, Quota, Tenant};

use super::customer_keys;
use super::egress::show_network;
use super::show::{json_or_text, table};
use crate::egress_args::{CeilingAction, KeyAction, TenantAction};

pub async fn key(client: &Client, action: Option<KeyAction>, json: bool) -> Result<String> {
    Ok(match action.unwrap_or(KeyAction::Ls) {
        KeyAction::Ls => json_or_text(json, &client.key_details().await?[..], show_keys)?,
        KeyAction::RotateAdmin => {
            let key = client.rotate_admin_key().await?;
            eprintln!(
                "Keep the old key for any backup that was made without a passphrase: it opens only with that key."
            );
            json_or_text(json, &serde_json::json!({"key": key}), |_| key.clone())?
        }
        KeyAction::Issue { tenant, name, ttl_s } => {
            let issued = client.issue_key_with(&KeySpec { tenant, name, ttl_s }).await?;
            json_or_text(json, &issued, |issued| issued.key.clone().unwrap_or_default())?
        }
        KeyAction::Revoke { id } => client.revoke_key(&id).await.map(|()| String::new())?,
    })
}

pub async fn tenant(client: &Client, action: Option<TenantAction>, json: bool) -> Result<String> {
    let tenants = match action.unwrap_or(TenantAction::Ls) {
        TenantAction::Ls => client.tenants().await?,
        TenantAction::Key { action } => return customer_keys::run(client, action, json).await,
        TenantAction::Rm { tenant } => {
            return Ok(client.delete_tenant(&tenant).await.map(|()| String::new())?);
        }
        TenantAction::Network { action } => {
            let ceiling = match action {
                CeilingAction::Show { tenant } => client.ceiling(&tenant).await?,
                CeilingAction::Set { tenant, policy } => {
                    client.set_ceiling(&tenant, &policy.into()).await?
                }
                CeilingAction::Rm { tenant } => {
                    return Ok(client.remove_ceiling(&tenant).await.map(|()| String::new())?);
                }
            };
            return Ok(json_or_text(json, &ceiling, show_network)?);
        }
        TenantAction::Quota { tenant, sandboxes, memory_mib, disk_mib } => {
            let is_new = !client.tenants().await?.iter().any(|it| it.name == tenant);
            let changed =
                client.set_quota(&tenant, &Quota { sandboxes, memory_mib, disk_mib }).await?;
            if is_new {
                eprintln!("There was no tenant {tenant}, so it has been created.");
            }
            vec![changed]
        }
    };
    Ok(json_or_text(json, &tenants[..], show_tenants)?)
}

fn show_keys(keys: &[KeyDetails]) -> String {
    let time =
        |time: Option<jiff::Timestamp>| time.map_or("never".into(), |time| format!("{time:.0}"));
    let rows = keys.iter().map(|key| {
        [
            key.id.clone(),
            key.tenant.clone(),
            time(Some(key.created_at)),
            time(key.expires_at),
            time(key.last_used_at),
            key.name.clone().unwrap_or_default(),
        ]
    });
    table(["ID", "TENANT", "CREATED", "EXPIRES", "LAST USED", "NAME"], rows)
}

fn show_tenants(tenants: &[Tenant]) -> String {
    let of = |used: u64, most: Option<u32>| {
        most.map_or(used.to_string(), |most| format!("{used} of {most}"))
    };
    let rows = tenants.iter().map(|Tenant { name, quota, usage }| {
        [
            name.clone(),
            of(usage.sandboxes, quota.sandboxes),
            of(usage.memory_mib, quota.memory_mib),
            of(usage.disk_mib, quota.disk_mib),
        ]
    });
    table(["NAME", "SANDBOXES", "MEMORY_MIB", "DISK_MIB"], rows)
}
