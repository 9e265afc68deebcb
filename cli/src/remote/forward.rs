//! `kindling forward`: forwards local ports to a sandbox's ports until it is stopped.

use std::io::{self, Write};

use anyhow::{Context, Result};
use kindling_client::{Client, Error};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use crate::workspace_args::ForwardArgs;

pub async fn run(client: &Client, ForwardArgs { id, ports, address }: ForwardArgs) -> Result<()> {
    client.sandbox(&id).await?;
    let mut listeners = JoinSet::new();
    for (local, port) in ports {
        let listener = TcpListener::bind((address, local)).await;
        let listener = listener.with_context(|| format!("cannot listen on port {local}"))?;
        writeln!(io::stdout(), "{} -> {id}:{port}", listener.local_addr()?)?;
        listeners.spawn(accept(client.clone(), id.clone(), port, listener));
    }
    listeners.join_next().await.context("no port was given")??
}

/// Returns once the sandbox is gone.
async fn accept(client: Client, id: String, port: u16, listener: TcpListener) -> Result<()> {
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            accepted = listener.accept() => {
                connections.spawn(relay(client.clone(), id.clone(), port, accepted?.0));
            }
            Some(ended) = connections.join_next() => match ended? {
                Err(error @ Error::Refused { status: 401 | 404 | 409, .. }) => {
                    return Err(error.into());
                }
                Err(error) => eprintln!("kindling: {error}"),
                Ok(()) => {}
            },
        }
    }
}

async fn relay(
    client: Client,
    id: String,
    port: u16,
    mut local: TcpStream,
) -> kindling_client::Result<()> {
    let (mut remote, _) = (client.tunnel(&id, port).await?, local.set_nodelay(true));
    tokio::io::copy_bidirectional(&mut local, &mut remote).await.map(drop).or(Ok(()))
}
