//! Work inside a sandbox: its commands, files and ports. Any of it wakes the sandbox.

mod commands;
mod file_requests;
mod files;

use std::sync::Arc;

use kindling_model::{CommandInfo, RunCommand, SandboxId};
use kindling_wire::tool::Tool;

pub use self::file_requests::{Described, FileRequests, FolderEvent, FolderWatcher, Listings};
pub use self::files::{Files, Watch};
use crate::activity::ActivityGuard;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::history::Process;
use crate::lifecycle::{Access, Directory, Phase, States};
use crate::log::Reader;
use crate::microvms::MicroVms;
use crate::request;
use crate::store::StoreSpace;
use crate::tenants::Caller;
use crate::vm::ToolRun;

pub struct Guests {
    pub(crate) directory: Arc<Directory<MicroVms>>,
    pub(crate) states: Arc<States<MicroVms>>,
    pub(crate) space: Arc<StoreSpace>,
    pub(crate) config: Arc<Config>,
}

impl Guests {
    /// Refuses a command that no sandbox could run.
    pub fn check_command(&self, request: &RunCommand) -> Result<()> {
        request::spawn(request.clone(), &self.config.limits).map(drop)
    }

    /// The reader gets all of the output.
    pub async fn spawn(
        &self,
        caller: &Caller,
        id: SandboxId,
        request: RunCommand,
    ) -> Result<(Arc<Process>, Reader)> {
        let (entry, is_background) =
            (self.directory.find(caller, id)?, request.background == Some(true));
        let (spawn, mode) = request::spawn(request, &self.config.limits)?;
        commands::start(self.states.access(&entry).await?, spawn, mode, is_background).await
    }

    /// Oldest first.
    pub async fn commands(&self, caller: &Caller, id: SandboxId) -> Result<Vec<CommandInfo>> {
        Ok(self.processes(caller, id).await?.0.iter().map(|it| it.describe()).collect())
    }

    /// Its log may need [`Process::fetch_output`].
    pub async fn command(
        &self,
        caller: &Caller,
        id: SandboxId,
        command: &str,
    ) -> Result<(Arc<Process>, ActivityGuard)> {
        let (all, active) = self.processes(caller, id).await?;
        let found = all.into_iter().find(|it| it.start.id == command).map(|it| (it, active));
        found.ok_or_else(|| Error::NotFound(format!("the sandbox has no command {command:?}")))
    }

    /// Like [`Self::command`], by the command's pid.
    pub async fn running_command(
        &self,
        caller: &Caller,
        id: SandboxId,
        pid: u32,
    ) -> Result<(Arc<Process>, ActivityGuard)> {
        let (all, active) = self.processes(caller, id).await?;
        let found = all.into_iter().find(|it| it.start.pid == pid && it.describe().running);
        Ok((found.ok_or_else(|| no_command_with(pid))?, active))
    }

    /// Like [`Self::running_command`], and also finds the last command with this pid if it began before the
    /// daemon connected to the guest, since no client can have followed it to its end.
    pub async fn attachable_command(
        &self,
        caller: &Caller,
        id: SandboxId,
        pid: u32,
    ) -> Result<(Arc<Process>, ActivityGuard)> {
        let (all, active) = self.processes(caller, id).await?;
        let found = all
            .into_iter()
            .rfind(|it| it.start.pid == pid)
            .filter(|it| it.describe().running || it.is_recalled());
        Ok((found.ok_or_else(|| no_command_with(pid))?, active))
    }

    /// The files as `user` sees them, or else as the template's user does.
    pub async fn files(
        &self,
        caller: &Caller,
        id: SandboxId,
        user: Option<String>,
    ) -> Result<Files> {
        let (access, user) = self.access_as(caller, id, user).await?;
        Ok(Files {
            vm: access.vm,
            held: Arc::new(access.active),
            root: None,
            user,
            space: self.space.clone(),
        })
    }

    /// The requests are for `user`, or else the template's user, or else `fallback`.
    pub async fn file_requests(
        &self,
        caller: &Caller,
        id: SandboxId,
        user: Option<String>,
        fallback: &str,
    ) -> Result<FileRequests> {
        let (access, user) = self.access_as(caller, id, user).await?;
        let user = user.unwrap_or_else(|| fallback.into());
        Ok(FileRequests { access, user, space: self.space.clone() })
    }

    /// A TCP connection to a server in the sandbox.
    pub async fn connect(&self, caller: &Caller, id: SandboxId, port: u16) -> Result<ToolRun> {
        let Access { vm, active } = self.states.access(&self.directory.find(caller, id)?).await?;
        let mut tool = vm.instance.tool(&Tool::Connect { port }, None).await?;
        tool.held = Some(Box::new(active));
        tool.ready().await.map(|_| tool)
    }

    async fn access_as(
        &self,
        caller: &Caller,
        id: SandboxId,
        user: Option<String>,
    ) -> Result<(Access<MicroVms>, Option<String>)> {
        let entry = self.directory.find(caller, id)?;
        user.as_deref().map_or(Ok(()), |user| files::check("user", user))?;
        let access = self.states.access(&entry).await?;
        let user = user.or_else(|| access.vm.spec.recipe.defaults.user.clone());
        Ok((access, user))
    }

    /// A sandbox that has failed under this daemon still has its commands.
    async fn processes(
        &self,
        caller: &Caller,
        id: SandboxId,
    ) -> Result<(Vec<Arc<Process>>, ActivityGuard)> {
        let entry = self.directory.find(caller, id)?;
        let (vm, active) = match entry.phase() {
            Phase::Failed(_, vm) => (vm, entry.activity.enter()),
            _ => self.states.access(&entry).await.map(|it| (Some(it.vm), it.active))?,
        };
        let Some(vm) = vm else { return Ok((Vec::new(), active)) };
        Ok((vm.history.all().await, active))
    }
}

fn no_command_with(pid: u32) -> Error {
    Error::NotFound(format!("no command runs with the pid {pid}"))
}
