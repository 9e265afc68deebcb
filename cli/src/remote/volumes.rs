//! `kindling volume`. It returns its output and exit status.

use anyhow::Result;
use kindling_client::Client;
use kindling_client::model::{CreateVolume, UpdateVolume, Volume};

use super::each;
use super::show::{json_or_text, table};
use crate::storage_args::VolumeAction;

pub async fn run(
    client: &Client,
    action: Option<VolumeAction>,
    json: bool,
) -> Result<(String, u8)> {
    let volume = match action.unwrap_or(VolumeAction::Ls) {
        VolumeAction::Ls => {
            return Ok((json_or_text(json, &client.volumes().await?[..], show)?, 0));
        }
        VolumeAction::Rm { names } => {
            return Ok((
                String::new(),
                each(&names, async |name| client.delete_volume(name).await).await,
            ));
        }
        VolumeAction::Create { name, size_mib, from } => {
            client.create_volume(&CreateVolume { name, size_mib, from }).await?
        }
        VolumeAction::Grow { name, size_mib } => {
            client.update_volume(&name, &UpdateVolume { size_mib: Some(size_mib) }).await?
        }
    };
    Ok((json_or_text(json, &volume, |it| show(std::slice::from_ref(it)))?, 0))
}

fn show(volumes: &[Volume]) -> String {
    let rows = volumes.iter().map(|it| {
        [
            it.name.clone(),
            it.tenant.clone(),
            format!("{} of {}", it.used_mib, it.size_mib),
            format!("{:.0}", it.created_at),
            it.attached_to.clone().unwrap_or("-".into()),
        ]
    });
    table(["NAME", "TENANT", "MIB", "CREATED", "WRITER"], rows)
}
