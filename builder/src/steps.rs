//! Runs a Dockerfile's steps in the guest.

use anyhow::{Result, bail};
use kindling_archive::ModeChange;
use kindling_gateway::Policy;
use kindling_image::dockerfile::{Action, CopyFiles, Run, Source, StageRef};
use kindling_image::{Selection, decompress};
use kindling_model::Network;
use kindling_wire::build::{BuildTool, CopyRequest};
use kindling_wire::tool::Tool;
use kindling_wire::{Exit, Mode, Program, Spawn};

use crate::guest::{BuildGuest, ExtraDisk};
use crate::inputs::Inputs;
use crate::mounts::{mount, unmount};
use kindling_runtime::vm::Output;

pub async fn run_step(guest: &BuildGuest<'_>, action: &Action, inputs: &Inputs) -> Result<()> {
    match action {
        Action::MakeFolder { path, owner } => {
            guest.run_tool(BuildTool::MakeFolder { path: path.clone(), owner: owner.clone() }).await
        }
        Action::Copy(copy) => match copy.from {
            Some(stage) => copy_from_stage(guest, copy, stage).await,
            None => copy_in(guest, copy, inputs).await,
        },
        Action::Run(run) => {
            let mounts = mount(guest, &run.mounts, inputs).await?;
            let exit = run_command(guest, run).await?;
            // Cache mounts are saved even if the step failed.
            unmount(guest, mounts).await?;
            check_exit(guest, exit)
        }
    }
}

async fn copy_from_stage(guest: &BuildGuest<'_>, copy: &CopyFiles, stage: StageRef) -> Result<()> {
    let paths = copy.sources.iter().filter_map(|source| match source {
        Source::Path { path, .. } => Some(path.clone()),
        _ => None,
    });
    let request = CopyRequest {
        sources: paths.collect(),
        to: copy.to.clone(),
        owner: copy.owner.clone(),
        mode: copy.mode.clone(),
        keeps_parents: copy.keeps_parents,
        excludes: copy.excludes.clone(),
    };
    guest.run_tool(BuildTool::Copy(guest.drive(&ExtraDisk::Stage(stage))?, request)).await
}

async fn copy_in(guest: &BuildGuest<'_>, copy: &CopyFiles, inputs: &Inputs) -> Result<()> {
    for source in &copy.sources {
        let selections = inputs.select(copy, source)?;
        let unpacks = matches!(
            source,
            Source::Path { unpacks: true, .. } | Source::Url { unpacks: true, .. }
        );
        for selection in selections {
            match unpacks.then(|| selection.archive()).flatten() {
                Some(blob) => {
                    let tool = BuildTool::Unpack {
                        path: copy.to.clone(),
                        owner: copy.owner.clone(),
                        mode: None,
                    };
                    guest.unpack(Tool::Build(tool), move |out| decompress(&blob, out)).await?;
                }
                None => copy_selection(guest, copy, selection).await?,
            }
        }
    }
    Ok(())
}

async fn copy_selection(
    guest: &BuildGuest<'_>,
    copy: &CopyFiles,
    mut selection: Selection,
) -> Result<()> {
    let mut path = copy.to.clone();
    if selection.is_file && !path.ends_with('/') && !is_folder(guest, &path).await? {
        // Of several files that are copied to one name, the last wins.
        selection.rename(&path.split_off(path.rfind('/').map_or(0, |at| at + 1)));
    }
    let mode = copy.mode.as_deref().map(str::parse::<ModeChange>).transpose()?;
    let tool = BuildTool::Unpack { path, owner: copy.owner.clone(), mode: copy.mode.clone() };
    guest.unpack(Tool::Build(tool), move |out| selection.write(mode.as_ref(), out)).await
}

async fn is_folder(guest: &BuildGuest<'_>, path: &str) -> Result<bool> {
    Ok(guest.start_tool(BuildTool::IsFolder { path: path.into() }).await?.reply().await?.is_some())
}

async fn run_command(guest: &BuildGuest<'_>, run: &Run) -> Result<Exit> {
    let instance = &guest.booted.instance;
    let policy = if run.has_network { guest.job.policy()? } else { Policy::default() };
    let mut env = run.within.env.clone();
    if let Some(egress) = &instance.egress {
        egress.set_policy(policy);
        env.extend(egress.placeholders());
    }
    for (name, secret) in &run.secret_variables {
        env.extend(guest.secret(secret).map(|value| (name.clone(), value.into())));
    }
    let (cwd, user) = (run.within.workdir.clone(), run.within.user.clone());
    let spawn = Spawn { env, cwd, user, ..Spawn::new(Program::Argv(run.argv.clone())) };
    let mode = Mode { ends_leftovers: true, ..Mode::default() };
    let mut command = instance.start_command(spawn, mode)?.await?;
    loop {
        match command.next().await? {
            Output::Bytes(stream, bytes) => guest.job.build.log.write(stream, bytes),
            Output::Exit(exit) => return Ok(exit),
        }
    }
}

fn check_exit(guest: &BuildGuest<'_>, Exit { code, out_of_memory, .. }: Exit) -> Result<()> {
    match guest.job.request.spec.network == Network::default() {
        _ if code == 0 => Ok(()),
        _ if out_of_memory => bail!("it ran out of memory; give the template more memory_mib"),
        true => {
            bail!("it exited with {code}; if it needs the network, the build must allow that")
        }
        false => bail!("it exited with {code}"),
    }
}
