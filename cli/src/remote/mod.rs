//! The commands that talk to a daemon.

mod build;
mod command;
mod copy;
mod credentials;
mod customer_keys;
mod egress;
mod files;
mod follower;
mod forward;
mod lifecycle;
mod nodes;
mod pieces;
mod presets;
mod secret_changes;
pub mod show;
mod ssh;
mod templates;
mod tenants;
mod terminal;
mod usage;
mod volumes;

use std::io::{self, Write};
use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use kindling_client::Client;
use kindling_client::model::{CreatePreview, Network, PoolDetails, PoolSpec, RunSpec, SandboxSpec};
use kindling_client::tls::Trust;
use kindling_runtime::Config;
use kindling_snapfs::StateDir;

use self::command::InputSource;
use crate::args::{PoolAction, Remote, SandboxArgs, SizeArgs};
use crate::key;
use crate::workspace_args::CommandAction;

/// Returns the exit status.
pub async fn run(state: &StateDir, remote: Remote) -> Result<u8> {
    let client = connect(state, None)?;
    let text = match remote {
        Remote::Run { sandbox, command } => {
            let (command, feed) = command::describe(command, Vec::new());
            let request = RunSpec::join(describe(sandbox), command);
            return command::relay(&client, client.run_with(&request).await, feed).await;
        }
        Remote::Exec { id, env, background, command } => match command::describe(command, env) {
            (command, _) if background => client.start(&id, &command).await?.id,
            (command, feed) => {
                return command::relay(&client, client.stream(&id, &command).await, feed).await;
            }
        },
        Remote::Shell { id, user, cwd } => {
            let started = client.stream(&id, &command::shell(user, cwd)).await;
            return command::relay(&client, started, InputSource::Terminal).await;
        }
        Remote::Ssh(args) => return ssh::run(client, args).await,
        Remote::Mcp => return kindling_mcp::serve_stdio(client).await.map(|()| 0),
        Remote::Logs { id, json } => lifecycle::logs(&client, &id, json).await?,
        Remote::Command { action, json } => match action {
            CommandAction::Ls { id } => {
                show::json_or_text(json, &client.commands(&id).await?[..], command::show)?
            }
            CommandAction::Kill { id, command, signal } => {
                return Ok(client.signal(&id, &command, &signal).await.map(|()| 0)?);
            }
            CommandAction::Attach { id, command, stdin, tty } => {
                let attached = client.attach(&id, &command, 0).await;
                return command::relay(&client, attached, InputSource::new(stdin, tty)).await;
            }
        },
        Remote::Cp(args) => return copy::run(&client, &args).await.map(|()| 0),
        Remote::File { action, user, json } => {
            files::run(&client, action, user.as_deref(), json).await?
        }
        Remote::Forward(args) => return forward::run(&client, args).await.map(|()| 0),
        Remote::Preview { id, port, ttl_s } => {
            client.preview(&id, &CreatePreview { port, ttl_s }).await?.url
        }
        Remote::Rm { ids } => return Ok(each(&ids, async |id| client.delete(id).await).await),
        Remote::Lifecycle(command) => {
            let (text, status) = lifecycle::run(&client, command).await?;
            return print(&text).map(|()| status);
        }
        Remote::Volume { action, json } => {
            let (text, status) = volumes::run(&client, action, json).await?;
            return print(&text).map(|()| status);
        }
        Remote::Nodes { action, json } => {
            let (text, status) = nodes::run(&client, action, json).await?;
            return print(&text).map(|()| status);
        }
        Remote::Create { sandbox, json } => {
            show::json_or_text(json, &client.create_with(&describe(sandbox)).await?, |new| {
                new.id.clone()
            })?
        }
        Remote::Ls { state, tenant, metadata, json } => {
            let labels =
                metadata.into_iter().map(|(key, value)| (format!("metadata.{key}"), value));
            let given = [("state", state), ("tenant", tenant)].into_iter();
            let given = given.filter_map(|(name, value)| Some((name.into(), value?)));
            let filters: Vec<_> = labels.chain(given).collect();
            show::json_or_text(
                json,
                &client.placed_sandboxes(&filters).await?[..],
                show::sandboxes,
            )?
        }
        Remote::Network { action, json } => egress::network(&client, action, json).await?,
        Remote::Secret { action, json } => egress::secret(&client, action, json).await?,
        Remote::Audit(args) => egress::audit(&client, args).await?,
        Remote::Key { action, json } => tenants::key(&client, action, json).await?,
        Remote::Tenant { action, json } => tenants::tenant(&client, action, json).await?,
        Remote::Template { action, json } => match templates::run(&client, action, json).await? {
            (text, 0) => text,
            (_, status) => return Ok(status),
        },
        Remote::Pool { action, json } => {
            let pools = match action {
                Some(PoolAction::Set { template, size, max_size, sandbox }) => {
                    let SizeArgs { vcpus, memory_mib, disk_mib } = sandbox;
                    let request = PoolSpec { size, max_size, vcpus, memory_mib, disk_mib };
                    let pool = client.resize_pool_with(&template, &request).await?;
                    let (min_size, max_size) = (Some(size), max_size.or(Some(size)));
                    vec![PoolDetails { min_size, max_size, ..pool.into() }]
                }
                Some(PoolAction::Ls) | None => client.pool_details().await?,
            };
            show::json_or_text(json, &pools[..], show::pools)?
        }
        Remote::Status { json } => show::json_or_text(json, &client.status().await?, show::status)?,
    };
    print(&text).map(|()| 0)
}

fn print(text: &str) -> Result<()> {
    if !text.is_empty() {
        writeln!(io::stdout(), "{text}")?;
    }
    Ok(())
}

pub fn connect(state: &StateDir, url: Option<String>) -> Result<Client> {
    let local = std::fs::read_to_string(state.url());
    let local = local.unwrap_or_else(|_| format!("http://{}", Config::default().listen));
    let url = url.or(std::env::var("KINDLING_URL").ok()).filter(|url| !url.is_empty());
    let url = url.unwrap_or_else(|| local.clone());
    let is_own = url.trim_end_matches('/') == local;
    let key = match key::from_env()? {
        Some(key) => key,
        None => {
            // Never send this host's key to another host.
            ensure!(is_own || is_loopback(&url), "set KINDLING_API_KEY to the key of {url}");
            key::from_file(state).context(
                "there is no API key; start `kindling serve`, use sudo, or set KINDLING_API_KEY",
            )?
        }
    };
    // The daemon's certificate is for its public name, and not for the address used here.
    let trust = || match std::fs::read(state.listener_certificate()) {
        Ok(certificate) if is_own => Trust::in_one_server(certificate.into()),
        _ => Trust::of_host(),
    };
    Ok(Client::trusting(&url, &key, trust)?)
}

fn is_loopback(url: &str) -> bool {
    let authority =
        url.split_once("://").map_or(url, |(_, rest)| rest).split('/').next().unwrap_or_default();
    let port = authority.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok());
    let host = port.map_or(authority, |(host, _)| host).trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

fn describe(args: SandboxArgs) -> SandboxSpec {
    SandboxSpec {
        template: args.template,
        vcpus: args.size.vcpus,
        memory_mib: args.size.memory_mib,
        disk_mib: args.size.disk_mib,
        env: Some(args.env.into_iter().collect()),
        metadata: Some(args.metadata.into_iter().collect()),
        ttl_s: args.ttl_s,
        checkpoint: args.checkpoint,
        disk_only: args.disk_only.then_some(true),
        idle_timeout_s: args.timers.idle_timeout_s,
        checkpoint_every_s: args.timers.checkpoint_every_s,
        network: Some(args.policy.into()).filter(|network| *network != Network::default()),
        secrets: Some(args.secrets).filter(|secrets| !secrets.is_empty()),
        volumes: Some(args.volumes).filter(|volumes| !volumes.is_empty()),
    }
}

/// Runs `act` for each id, continuing after a failure. Returns the exit status.
async fn each<T>(ids: &[String], act: impl AsyncFn(&str) -> kindling_client::Result<T>) -> u8 {
    let mut status = 0;
    for id in ids {
        if let Err(error) = act(id).await {
            eprintln!("kindling: {error}");
            status = 1;
        }
    }
    status
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_this_host_counts_as_loopback() {
        for url in ["http://localhost", "http://127.0.0.1:7070/", "https://[::1]:1"] {
            assert!(is_loopback(url), "{url}");
        }
        for url in ["http://localhost.example", "http://localhost:1@example.com", "http://10.0.0.1"]
        {
            assert!(!is_loopback(url), "{url}");
        }
    }
}
