//! A sandbox's commands: starting them, and finding them again. Either wakes the sandbox.

use std::sync::Arc;

use kindling_model::{CommandInfo, RunCommand};

use crate::log::Reader;
use crate::sandbox::{Phase, Presence, Visit};
use crate::{Caller, Error, Process, Result, Runtime, request};

impl Runtime {
    /// Refuses a command that no sandbox could run.
    pub fn check_command(&self, request: &RunCommand) -> Result<()> {
        request::spawn(request.clone(), &self.config().limits).map(drop)
    }

    /// The reader gets all of the output.
    pub async fn spawn(
        self: &Arc<Self>,
        caller: &Caller,
        id: &str,
        request: RunCommand,
    ) -> Result<(Arc<Process>, Reader)> {
        let (entry, is_foreground) = (self.entry(caller, id)?, request.background != Some(true));
        let (mut spawn, mode) = request::spawn(request, &self.config().limits)?;
        let Visit { live, presence } = self.visit(&entry).await?;
        let placeholders = live.instance.egress.iter().flat_map(|egress| egress.placeholders());
        let defaults = &live.blueprint.recipe.defaults;
        let beneath = defaults.env.iter().cloned().chain(placeholders);
        let is_unset = |(name, _): &(String, _)| live.env.iter().all(|(own, _)| own != name);
        spawn.env.splice(..0, beneath.filter(is_unset));
        spawn.cwd = spawn.cwd.map(|cwd| live.locate(&cwd)).or_else(|| defaults.workdir.clone());
        live.instance.check_path(spawn.cwd.as_deref().unwrap_or_default()).await?;
        spawn.user = spawn.user.or_else(|| defaults.user.clone());
        let (summary, started_at) = (spawn.program.summary(), crate::now());
        // A task of its own, so that a command whose client has left is on the list all the same.
        let (started, outcome) = tokio::sync::oneshot::channel();
        let command = live.instance.start_command(spawn, mode)?;
        tokio::spawn(async move {
            let command = match command.await {
                Ok(command) => command,
                Err(error) => return drop(started.send(Err(error))),
            };
            let process = live.history.add(&entry.id, &command, summary, started_at);
            let _presence = Some(presence).filter(|_| is_foreground);
            drop((entry, live, started.send(Ok((process.clone(), process.log.reader(0))))));
            process.follow(command).await;
        });
        outcome.await.map_err(|_| Error::stopping())?
    }

    /// Oldest first.
    pub async fn commands(self: &Arc<Self>, caller: &Caller, id: &str) -> Result<Vec<CommandInfo>> {
        Ok(self.processes(caller, id).await?.0.iter().map(|it| it.describe()).collect())
    }

    /// Its log may need [`Process::fetch_output`].
    pub async fn command(
        self: &Arc<Self>,
        caller: &Caller,
        id: &str,
        command: &str,
    ) -> Result<(Arc<Process>, Presence)> {
        let (all, presence) = self.processes(caller, id).await?;
        let found = all.into_iter().find(|it| it.start.id == command).map(|it| (it, presence));
        found.ok_or_else(|| Error::NotFound(format!("the sandbox has no command {command:?}")))
    }

    /// The same, by its pid.
    pub async fn running_command(
        self: &Arc<Self>,
        caller: &Caller,
        id: &str,
        pid: u32,
    ) -> Result<(Arc<Process>, Presence)> {
        let (all, presence) = self.processes(caller, id).await?;
        let found = all.into_iter().find(|it| it.start.pid == pid && it.describe().running);
        let missing = || Error::NotFound(format!("no command runs with the pid {pid}"));
        found.map(|it| (it, presence)).ok_or_else(missing)
    }

    /// A sandbox that failed under this daemon still has them.
    async fn processes(
        self: &Arc<Self>,
        caller: &Caller,
        id: &str,
    ) -> Result<(Vec<Arc<Process>>, Presence)> {
        let entry = self.entry(caller, id)?;
        let (live, presence) = match entry.phase() {
            Phase::Failed(_, live) => (live, entry.activity.enter()),
            _ => self.visit(&entry).await.map(|it| (Some(it.live), it.presence))?,
        };
        let Some(live) = live else { return Ok((Vec::new(), presence)) };
        Ok((live.history.all().await, presence))
    }
}
