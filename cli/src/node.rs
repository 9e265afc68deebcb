//! `kindling node`: runs a host as a part of a fleet, until a signal comes.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use kindling_api::{Listeners, Server, Traces};
use kindling_runtime::Shards;
use kindling_runtime::fleet::{Membership, Node, NodeOptions};
use kindling_snapfs::{StateDir, Store};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::task::AbortOnDropHandle;

use crate::fleet_args::NodeArgs;
use crate::signals::Stop;
use crate::{config, daemon, log, member, require_root, setup};

const CONNECTIONS: usize = 4;
const DRAIN_RETRY: Duration = Duration::from_secs(5);

pub async fn run(state: &StateDir, args: NodeArgs) -> Result<()> {
    let program = std::env::current_exe()?;
    if run_until_lost(state, args).await? {
        // Starting over is what ends the VMs that are no longer this node's.
        return Err(Command::new(program).args(std::env::args_os().skip(1)).exec())
            .context("cannot restart");
    }
    Ok(())
}

/// Returns false after a signal.
async fn run_until_lost(state: &StateDir, args: NodeArgs) -> Result<bool> {
    let mut config = config::load(&args.host)?;
    config.refills_on_resize = args.refill_on_resize;
    config.preview_url.get_or_insert_with(|| "http://localhost:7070".into());
    let (id, admin_key) = (member::id(args.id)?, member::admin_key()?);
    let (metastore, credential) = (member::metastore(CONNECTIONS, &config)?, member::credential()?);
    require_root("node")?;
    let (_log, _traces) = (log::start(&config), Traces::start("kindling-node", &id)?);

    let store = Store::open(state.lock()?)?;
    setup::complete_kernel(&store);
    let shards = Shards::start(config.shards)?;
    // A port that is taken is found before the fleet hears of the node. Until the node serves, its
    // port stays closed, so that a control knows at once that nothing has been sent.
    let listen = || {
        Listeners::bind(&args.listen, &shards).with_context(|| crate::cannot_listen(&args.listen))
    };
    drop(listen()?);
    let (mut stop, mut drain) = (Stop::listen()?, signal(SignalKind::user_defined1())?);
    let options = NodeOptions {
        id,
        address: args.advertise,
        joins: args.join,
        store: metastore,
        credential: credential.clone(),
    };
    let membership = stop.run_until_stopped(Membership::open(&store, &config, options)).await?;
    let (runtime, builder) =
        daemon::start(store, config, Some(membership), &shards, &mut stop).await?;
    let node = runtime.node.clone().expect("it has a membership");
    let stop_all = async { _ = tokio::join!(builder.stop(), runtime.stop()) };
    let serve = || {
        let listeners = listen()?;
        log::listening(listeners.address(), true);
        Server::for_node(
            listeners,
            &shards,
            (runtime.clone(), builder.clone()),
            admin_key,
            &credential,
        )
    };
    let server = match serve() {
        Ok(server) => server,
        Err(error) => {
            stop_all.await;
            return Err(error);
        }
    };
    node.announce_ready().await;
    let _ = sd_notify::notify(false, &[sd_notify::NotifyState::Ready]);

    let (is_lost, drains) = tokio::select! {
        () = stop.requested() => (false, args.drain_on_stop),
        _ = drain.recv() => (false, true),
        () = node.lost() => (true, false),
    };
    if drains {
        tracing::info!("moving the sandboxes away; another signal stops the node at once");
        let drain = AbortOnDropHandle::new(shards.handles()[0].spawn(drain_all_vms(node)));
        let _ = stop.run_until_stopped(async { Ok(drain.await?) }).await;
    }
    match is_lost {
        true => tracing::warn!("the fleet has given this node up for lost; starting over"),
        false => tracing::info!("stopping; any sandboxes go on, for the next daemon to adopt"),
    }
    server.stop(stop_all).await;
    Ok(is_lost)
}

/// The VMs end with the pod or the machine, so this keeps trying through an outage.
async fn drain_all_vms(node: Arc<Node>) {
    while let Ok(drained) = node.drain().await {
        drained.failures.iter().for_each(|(id, why)| tracing::warn!("{id} stays for now: {why}"));
        if !node.has_vms() {
            return;
        }
        tokio::select! {
            () = tokio::time::sleep(DRAIN_RETRY) => {}
            () = node.lost() => return,
        }
    }
}
