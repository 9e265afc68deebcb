//! `kindling control`: serves a fleet's API until a signal comes.

use anyhow::{Context, Result};
use kindling_api::{Listeners, Server, Tls, Traces};
use kindling_control::{Control, ControlOptions};
use kindling_runtime::Shards;

use crate::fleet_args::ControlArgs;
use crate::shared_args::HostArgs;
use crate::signals::Stop;
use crate::{config, log, member};

const CONNECTIONS: usize = 8;

pub async fn run(args: ControlArgs) -> Result<()> {
    let mut config = config::load(&HostArgs { vmm: None, config: args.config })?;
    config.listen = args.listen.unwrap_or(config.listen);
    let tls = args.tls.files().or(config.tls.take()).as_ref().map(Tls::load).transpose()?;
    let (id, admin_key) = (member::id(args.id)?, member::admin_key()?);
    let (store, credential) = (member::metastore(CONNECTIONS, &config)?, member::credential()?);
    let (_log, _traces) = (log::start(&config), Traces::start("kindling-control", &id)?);
    kindling_runtime::raise_file_limit()?;

    let control =
        Control::new(ControlOptions { id, lease: config.fleet.lease(), store, credential });
    let shards = Shards::start(config.shards)?;
    let listeners = Listeners::bind(&config.listen, &shards)
        .with_context(|| crate::cannot_listen(&config.listen))?;
    let mut stop = Stop::listen()?;
    log::listening(listeners.address(), tls.is_some());
    let server =
        Server::for_control(listeners, &shards, control.clone(), admin_key, &config.limits, tls)?;
    let _ = sd_notify::notify(false, &[sd_notify::NotifyState::Ready]);
    let outcome = tokio::select! {
        outcome = control.run() => outcome,
        () = stop.requested() => Ok(()),
    };
    server.stop(control.announce_stop()).await;
    Ok(outcome?)
}
