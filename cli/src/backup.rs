//! `kindling backup`, which asks the daemon, and `kindling restore`, which runs before there is one.

use std::io::{self, Write};

use anyhow::{Context, Result};
use kindling_client::model::{Backup, CreateBackup, SecretValue};
use kindling_runtime::backup;
use kindling_snapfs::{StateDir, Store};

use crate::remote::connect;
use crate::remote::show::json_or_text;
use crate::shared_args::HostArgs;
use crate::storage_args::{BackupArgs, RestoreArgs};
use crate::{config, require_root};

const KEY_VARIABLE: &str = "KINDLING_BACKUP_KEY";

pub async fn create(state: &StateDir, BackupArgs { url, json }: BackupArgs) -> Result<()> {
    let variables =
        backup::bucket_variables().into_iter().map(|(name, value)| (name, SecretValue(value)));
    let request = CreateBackup {
        url,
        passphrase: passphrase()?.map(SecretValue),
        variables: variables.collect(),
    };
    let made = connect(state, None)?.back_up(&request).await?;
    let mut text = format!("Backed up {}", describe(&made));
    if made.running_sandboxes > 0 {
        let count = made.running_sandboxes;
        text += &format!(
            "\nRunning or paused sandboxes, which are saved only as far as their checkpoints go: {count}."
        );
    }
    if request.passphrase.is_none() {
        text += "\nTo restore it you will need this host's admin key.";
    }
    Ok(writeln!(io::stdout(), "{}", json_or_text(json, &made, |_| text.clone())?)?)
}

pub fn restore(state: &StateDir, args: RestoreArgs) -> Result<()> {
    let config = config::load(&HostArgs { vmm: None, config: args.config })?;
    let passphrase = passphrase()?.with_context(|| {
        format!("set {KEY_VARIABLE} to the backup's key, or to the old host's admin key")
    })?;
    require_root("restore")?;
    let image_bytes = args.store_gib.map(|gib| u64::from(gib) << 30);
    let store =
        Store::create(state.lock()?, image_bytes, |warning| eprintln!("Warning: {warning}"))?;
    let restored = backup::restore(&store, &config, &args.url, &passphrase)?;
    let text =
        |it: &Backup| format!("Restored {}\nStart the daemon with `kindling serve`.", describe(it));
    Ok(writeln!(io::stdout(), "{}", json_or_text(args.json, &restored, text)?)?)
}

fn passphrase() -> Result<Option<String>> {
    let text = std::env::var_os(KEY_VARIABLE).filter(|text| !text.is_empty());
    let text = text.map(|text| {
        text.into_string().ok().with_context(|| format!("{KEY_VARIABLE} is not UTF-8"))
    });
    Ok(text.transpose()?.map(|text| text.trim_start_matches('\u{feff}').trim().into()))
}

fn describe(
    Backup { templates, volumes, checkpoints, sandboxes, copied_bytes, .. }: &Backup,
) -> String {
    format!(
        "templates: {templates}, volumes: {volumes}, checkpoints: {checkpoints}, sandboxes: \
         {sandboxes}. Copied {} MiB.",
        copied_bytes.div_ceil(1 << 20)
    )
}
