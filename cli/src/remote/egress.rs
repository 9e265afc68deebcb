//! `network`, `secret` and `audit`. Each returns what to print.

use std::fs::File;
use std::io::{self, BufRead, IsTerminal, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use kindling_client::Client;
use kindling_client::model::{AuditDetails, Network, PutSecret, Secret, SecretValue};
use rustix::termios::{self, LocalModes, OptionalActions};

use super::secret_changes::widenings;
use super::show::{json_or_text, table};
use crate::egress_args::{AuditArgs, NetworkAction, SecretAction, SecretArgs};

/// Well over the server's limit, so that the server's error can name that limit.
const MAX_READ_BYTES: u64 = 64 * 1024;

pub async fn network(client: &Client, action: NetworkAction, json: bool) -> Result<String> {
    let network = match action {
        NetworkAction::Show { id } => client.sandbox(&id).await?.network,
        NetworkAction::Set { id, policy } => client.set_network(&id, &policy.into()).await?,
    };
    Ok(json_or_text(json, &network, show_network)?)
}

pub async fn secret(client: &Client, action: Option<SecretAction>, json: bool) -> Result<String> {
    match action.unwrap_or(SecretAction::Ls) {
        SecretAction::Ls => {
            return Ok(json_or_text(json, &client.secrets().await?[..], show_secrets)?);
        }
        SecretAction::Rm { name, scope } => client.delete_secret(&name, scope.as_deref()).await?,
        SecretAction::Attach { id, names } => drop(
            client.set_secrets(&id, [client.sandbox(&id).await?.secrets, names].concat()).await?,
        ),
        SecretAction::Detach { id, names } => {
            let mut own = client.sandbox(&id).await?.secrets;
            names.iter().try_for_each(|name| {
                ensure!(own.contains(name), "{id} has no secret {name:?}");
                Ok(())
            })?;
            own.retain(|name| !names.contains(name));
            client.set_secrets(&id, own).await?;
        }
        SecretAction::Set(args) => set_secret(client, *args).await?,
        SecretAction::Rotate { name, from_file, scope } => {
            client.rotate_secret(&name, read_value(from_file.as_deref())?, scope.as_deref()).await?
        }
    }
    Ok(String::new())
}

/// Warns if the new secret has lost a setting or a limit of the one that it replaces.
async fn set_secret(client: &Client, args: SecretArgs) -> Result<()> {
    let (name, request) = (args.name.clone(), describe(args)?);
    let before = client.secrets().await?;
    client.put_secret(&name, &request).await?;
    for new in client.secrets().await?.iter().filter(|new| new.name == name) {
        let old = before.iter().find(|old| old.name == name && old.scope == new.scope);
        let changes = old.map(|old| widenings(old, new)).unwrap_or_default();
        if !changes.is_empty() {
            eprintln!(
                "Warning: this widens the secret {name}: {}. `kindling secret rotate` changes only \
                 the value.",
                changes.join("; ")
            );
        }
    }
    Ok(())
}

pub async fn audit(client: &Client, args: AuditArgs) -> Result<String> {
    let filters = [
        ("sandbox", args.sandbox),
        ("tenant", args.tenant),
        ("host", args.host),
        ("decision", args.decision),
        ("secret", args.secret),
        ("since", args.since),
    ];
    let filters = filters.into_iter().filter_map(|(name, text)| Some((name.into(), text?)));
    let records = client.audit_details(&filters.collect::<Vec<_>>(), args.limit).await?;
    Ok(json_or_text(args.json, &records[..], show_audit)?)
}

fn describe(args: SecretArgs) -> Result<PutSecret> {
    Ok(PutSecret {
        value: read_value(args.from_file.as_deref())?,
        hosts: args.hosts,
        header: args.header,
        format: args.format,
        basic_user: args.basic_user,
        placeholder_env: args.placeholder_env,
        methods: args.methods,
        path_prefix: args.path_prefix,
        rate_per_min: args.rate_per_min,
        scope: args.scope,
    })
}

/// Reads a secret's value. It is never an argument, which other users and the shell's history would
/// see.
pub fn read_value(file: Option<&Path>) -> Result<SecretValue> {
    let mut bytes = Vec::new();
    match file {
        Some(path) => File::open(path)
            .and_then(|file| file.take(MAX_READ_BYTES).read_to_end(&mut bytes))
            .with_context(|| format!("cannot read {}", path.display()))?,
        None if io::stdin().is_terminal() => prompt_without_echo(&mut bytes)?,
        None => io::stdin().take(MAX_READ_BYTES).read_to_end(&mut bytes)?,
    };
    let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.ok_or_else(|| anyhow!("the value is not UTF-8; save it as UTF-8"))?;
    let value = text.trim_start_matches('\u{feff}').trim();
    ensure!(!value.contains(['\r', '\n']), "the value has several lines, and must have one");
    Ok(SecretValue(value.into()))
}

fn prompt_without_echo(line: &mut Vec<u8>) -> io::Result<usize> {
    let usual = termios::tcgetattr(io::stdin())?;
    let mut hidden = usual.clone();
    hidden.local_modes = hidden.local_modes.difference(LocalModes::ECHO) | LocalModes::ECHONL;
    termios::tcsetattr(io::stdin(), OptionalActions::Now, &hidden)?;
    eprint!("Value: ");
    let read = io::stdin().lock().read_until(b'\n', line);
    termios::tcsetattr(io::stdin(), OptionalActions::Now, &usual)?;
    read
}

pub fn show_network(Network { allow, deny, passthrough }: &Network) -> String {
    let lists = [("allow", allow), ("passthrough", passthrough), ("deny", deny)].into_iter();
    let rows =
        lists.flat_map(|(list, rules)| rules.iter().map(move |rule| [list.into(), rule.clone()]));
    table(["LIST", "RULE"], rows)
}

fn show_secrets(secrets: &[Secret]) -> String {
    let rows = secrets.iter().map(|secret| {
        let bounds = [
            secret.methods.as_ref().map(|methods| methods.join(",")),
            secret.path_prefix.clone(),
            secret.rate_per_min.map(|most| format!("{most}/min")),
        ];
        [
            secret.name.clone(),
            secret.scope.clone(),
            secret.hosts.join(","),
            secret.header.clone(),
            format!("{:.0}", secret.updated_at),
            bounds.into_iter().flatten().collect::<Vec<_>>().join(" "),
        ]
    });
    table(["NAME", "SCOPE", "HOSTS", "HEADER", "UPDATED", "ONLY"], rows)
}

fn show_audit(records: &[AuditDetails]) -> String {
    let rows = records.iter().map(
        |AuditDetails { record, status, sent_bytes, received_bytes, .. }| {
            let port = record.port.map(|port| format!(":{port}")).unwrap_or_default();
            let secrets = record.secrets.iter().map(|name| format!("+{name}"));
            let notes =
                [&record.method, &record.path].into_iter().flatten().cloned().chain(secrets);
            let reason = record.reason.as_ref().map(|reason| format!("({reason})"));
            [
                format!("{:.0}", record.time),
                record.sandbox.clone(),
                format!("{:?}", record.decision).to_lowercase(),
                record.protocol.clone(),
                format!("{}{port}", record.host),
                record.rule.clone().unwrap_or("-".into()),
                status.map_or("-".into(), |it| it.to_string()),
                sent_bytes
                    .zip(*received_bytes)
                    .map_or("-".into(), |(sent, received)| format!("{sent}/{received}")),
                notes.chain(reason).collect::<Vec<_>>().join(" "),
            ]
        },
    );
    table(
        [
            "TIME",
            "SANDBOX",
            "DECISION",
            "PROTOCOL",
            "DESTINATION",
            "RULE",
            "STATUS",
            "SENT/RECEIVED",
            "NOTES",
        ],
        rows,
    )
}
