//! `kindling ssh`. As a `ProxyCommand` it is an SSH server on its own input and output, which turns each
//! channel into calls of the API. So a guest needs no sshd, and no port is opened anywhere.

mod session;
mod sftp;

use std::io::IsTerminal;
use std::sync::Arc;

use anyhow::Result;
use kindling_client::model::RunCommand;
use kindling_client::{Client, Place};
use russh::keys::PrivateKey;
use russh::keys::ssh_key::private::Ed25519Keypair;
use russh::server::{Auth, ChannelOpenHandle, Config, Handler, Msg, Session};
use russh::{Channel, ChannelId, ChannelOpenFailure};
use tokio_util::task::TaskTracker;

use super::command::{self, InputSource};
use crate::workspace_args::SshArgs;

/// The SSH connection ends in this process, and the API's key and TLS protect the rest of the way. The host
/// key therefore proves nothing, and is fixed so that no client warns of a change.
const HOST_KEY_SEED: [u8; 32] = *b"kindling ssh needs no secret key";

/// How long commands get to hear of a client that has left.
const HANGUP_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(5);

/// A sandbox, and the account that acts in it.
#[derive(Clone)]
struct Guest {
    client: Client,
    id: String,
    user: Option<String>,
}

impl Guest {
    fn place<'a>(&'a self, path: &'a str) -> Place<'a> {
        Place { sandbox: &self.id, path, user: self.user.as_deref() }
    }
}

pub async fn run(client: Client, SshArgs { user, id, command: words }: SshArgs) -> Result<u8> {
    let id = id.split('.').next().unwrap_or_default();
    let (command, feed) = match (&words[..], std::io::stdin().is_terminal()) {
        ([], true) => (command::shell(user, None), InputSource::Terminal),
        ([], false) => {
            let id = client.sandbox(id).await?.id;
            return serve(Guest { client, id, user }).await.map(|()| 0);
        }
        _ => (
            RunCommand { user, interactive: Some(true), ..RunCommand::shell(words.join(" ")) },
            InputSource::Stdin,
        ),
    };
    command::relay(&client, client.stream(id, &command).await, feed).await
}

async fn serve(guest: Guest) -> Result<()> {
    command::make_streams_blocking();
    let mut config = Config::default();
    config.keys = vec![PrivateKey::from(Ed25519Keypair::from_seed(&HOST_KEY_SEED))];
    config.inactivity_timeout = None;
    let (config, sessions) = (Arc::new(config), TaskTracker::new());
    let (stream, mut stop) =
        (tokio::io::join(tokio::io::stdin(), tokio::io::stdout()), crate::signals::Stop::listen()?);
    let connection =
        russh::server::run_stream(config, stream, Server { guest, sessions: sessions.clone() })
            .await?;
    let handle = connection.handle();
    tokio::select! {
        // A client may just close its end, which is no error.
        _ = connection => {}
        () = stop.requested() => drop(handle.disconnect(russh::Disconnect::ByApplication, String::new(), String::new()).await),
    }
    sessions.close();
    let _ = tokio::time::timeout(HANGUP_TIMEOUT, sessions.wait()).await;
    Ok(())
}

struct Server {
    guest: Guest,
    sessions: TaskTracker,
}

impl Handler for Server {
    type Error = russh::Error;

    /// A client sends its local user's name unless it is told another, and the guest may lack that one.
    async fn auth_none(&mut self, user: &str) -> Result<Auth, russh::Error> {
        let Guest { client, id, user: chosen } = &mut self.guest;
        if chosen.is_none()
            && client.stat(Place { sandbox: id, path: "/", user: Some(user) }, false).await.is_ok()
        {
            *chosen = Some(user.into());
        }
        Ok(Auth::Accept)
    }

    async fn channel_open_session(
        &mut self,
        channel: Channel<Msg>,
        reply: ChannelOpenHandle,
        _: &mut Session,
    ) -> Result<(), russh::Error> {
        reply.accept().await;
        self.sessions.spawn(session::run(self.guest.clone(), channel));
        Ok(())
    }

    async fn channel_open_direct_tcpip(
        &mut self,
        channel: Channel<Msg>,
        host: &str,
        port: u32,
        _: &str,
        _: u32,
        reply: ChannelOpenHandle,
        _: &mut Session,
    ) -> Result<(), russh::Error> {
        let Guest { client, id, .. } = self.guest.clone();
        let port =
            u16::try_from(port).ok().filter(|_| ["localhost", "127.0.0.1", "::1"].contains(&host));
        tokio::spawn(async move {
            let Some(port) = port else {
                return reply.reject(ChannelOpenFailure::AdministrativelyProhibited).await;
            };
            let Ok(mut tunnel) = client.tunnel(&id, port).await else {
                return reply.reject(ChannelOpenFailure::ConnectFailed).await;
            };
            reply.accept().await;
            let _ = tokio::io::copy_bidirectional(&mut tunnel, &mut channel.into_stream()).await;
        });
        Ok(())
    }

    // The session's task gets these requests too, and does the work.

    async fn pty_request(
        &mut self,
        channel: ChannelId,
        _: &str,
        _: u32,
        _: u32,
        _: u32,
        _: u32,
        _: &[(russh::Pty, u32)],
        session: &mut Session,
    ) -> Result<(), russh::Error> {
        session.channel_success(channel)
    }

    async fn env_request(
        &mut self,
        channel: ChannelId,
        _: &str,
        _: &str,
        session: &mut Session,
    ) -> Result<(), russh::Error> {
        session.channel_success(channel)
    }

    async fn shell_request(
        &mut self,
        channel: ChannelId,
        session: &mut Session,
    ) -> Result<(), russh::Error> {
        session.channel_success(channel)
    }

    async fn exec_request(
        &mut self,
        channel: ChannelId,
        _: &[u8],
        session: &mut Session,
    ) -> Result<(), russh::Error> {
        session.channel_success(channel)
    }

    async fn subsystem_request(
        &mut self,
        channel: ChannelId,
        name: &str,
        session: &mut Session,
    ) -> Result<(), russh::Error> {
        if name == session::SFTP {
            session.channel_success(channel)
        } else {
            session.channel_failure(channel)
        }
    }
}
