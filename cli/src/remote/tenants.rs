//! `key` and `tenant`. Each returns what to print.

use anyhow::Result;
use kindling_client::Client;
use kindling_client::model::{IssueKey, Key, Quota, Tenant};

use super::customer_keys;
use super::show::{json_or_text, table};
use crate::egress_args::{KeyAction, TenantAction};

pub async fn key(client: &Client, action: Option<KeyAction>, json: bool) -> Result<String> {
    Ok(match action.unwrap_or(KeyAction::Ls) {
        KeyAction::Ls => json_or_text(json, &client.keys().await?[..], show_keys)?,
        KeyAction::Issue { tenant, name } => {
            let issued = client.issue_key(&IssueKey { tenant, name }).await?;
            json_or_text(json, &issued, |issued| issued.key.clone().unwrap_or_default())?
        }
        KeyAction::Revoke { id } => client.revoke_key(&id).await.map(|()| String::new())?,
    })
}

pub async fn tenant(client: &Client, action: Option<TenantAction>, json: bool) -> Result<String> {
    let tenants = match action.unwrap_or(TenantAction::Ls) {
        TenantAction::Ls => client.tenants().await?,
        TenantAction::Key { action } => return customer_keys::run(client, action, json).await,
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

fn show_keys(keys: &[Key]) -> String {
    let rows = keys.iter().map(|Key { id, tenant, name, created_at, .. }| {
        [id.clone(), tenant.clone(), format!("{created_at:.0}"), name.clone().unwrap_or_default()]
    });
    table(["ID", "TENANT", "CREATED", "NAME"], rows)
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
