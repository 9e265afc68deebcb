//! Starts a command in a running sandbox.

use std::sync::Arc;

use kindling_wire::{Mode, Spawn};

use crate::clock::now;
use crate::error::{Error, Result};
use crate::history::Process;
use crate::lifecycle::Access;
use crate::log::Reader;
use crate::microvms::MicroVms;

/// Fills in the template's defaults first. A background command does not keep its sandbox active.
pub async fn start(
    Access { vm, active }: Access<MicroVms>,
    mut spawn: Spawn,
    mode: Mode,
    is_background: bool,
) -> Result<(Arc<Process>, Reader)> {
    let placeholders = vm.instance.egress.iter().flat_map(|egress| egress.placeholders());
    let defaults = &vm.spec.recipe.defaults;
    let env = vm.env()?;
    let is_unset = |(name, _): &(String, _)| env.iter().all(|(own, _)| own != name);
    spawn.env.splice(..0, defaults.env.iter().cloned().chain(placeholders).filter(is_unset));
    // The guest's last claim may have been sent while the key was not available.
    if vm.has_sealed_env() {
        spawn.env.splice(..0, env);
    }
    spawn.cwd = spawn.cwd.map(|cwd| vm.resolve_path(&cwd)).or_else(|| defaults.workdir.clone());
    vm.instance.check_path(spawn.cwd.as_deref().unwrap_or_default()).await?;
    spawn.user = spawn.user.or_else(|| defaults.user.clone());
    let (summary, started_at) = (spawn.program.summary(), now());
    let (started, outcome) = tokio::sync::oneshot::channel();
    let command = vm.instance.start_command(spawn, mode)?;
    // In a task of its own, so that the command is listed even if its client has disconnected.
    tokio::spawn(async move {
        let command = match command.await {
            Ok(command) => command,
            Err(error) => return drop(started.send(Err(error))),
        };
        let process = vm.history.add(vm.instance.id, &command, summary, started_at);
        let _active = Some(active).filter(|_| !is_background);
        drop((vm, started.send(Ok((process.clone(), process.log.reader(0))))));
        process.follow(command).await;
    });
    outcome.await.map_err(|_| Error::stopping())?
}
