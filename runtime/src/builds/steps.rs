//! A Dockerfile's steps: the key under which each is cached, and its work in the guest.

use anyhow::{Context as _, Result, bail, ensure};
use kindling_client::model::Network;
use kindling_image::{Action, Context, Defaults, Digest, Selection, Step, decompress};
use kindling_wire::tool::{Tool, Unpacking};
use kindling_wire::{Mode, Program, Spawn};
use rustix::fs::FileType;

use super::job::Job;
use super::source::Progress;
use crate::Output;
use crate::template::Booted;

pub struct Planned<'a> {
    /// Of the disk behind this step.
    pub key: Digest,
    step: Step,
    context: &'a Context,
}

impl<'a> Planned<'a> {
    pub fn all(
        steps: Vec<Step>,
        context: &'a Context,
        base: &Digest,
        progress: &mut Progress,
    ) -> Result<Vec<Self>> {
        let mut key = base.clone();
        let plan = |step: Step| {
            key = Digest::of(format!("{key} {}", serde_json::to_string(&step.action)?));
            if let Action::Copy { sources, .. } = &step.action {
                for source in sources {
                    progress.add(0)?;
                    for selection in context.select(source).with_context(|| step.place.clone())? {
                        key = Digest::of(format!("{key} {}", selection.digest(&mut *progress)?));
                    }
                }
            }
            Ok(Self { key: key.clone(), step, context })
        };
        steps.into_iter().map(plan).collect()
    }

    pub fn title(&self) -> &str {
        &self.step.title
    }
}

impl Job {
    pub(super) async fn take_step(
        &self,
        guest: &Booted,
        Planned { step, context, .. }: Planned<'_>,
    ) -> Result<()> {
        self.build.say(format!("Running {}", step.title));
        let take = async {
            match step.action {
                Action::Run { argv, within } => self.run_command(guest, argv, within).await,
                Action::MakeFolder { path, owner } => {
                    let make = guest.instance.tool(&Tool::MakeFolder { path, owner }, None).await?;
                    Ok(make.entry().await.map(drop)?)
                }
                Action::Copy { sources, to, owner, mode, unpacks } => {
                    let is_folder = to.ends_with('/') || is_folder(guest, &to).await;
                    for source in &sources {
                        let selections = context.select(source)?;
                        let is_alone = sources.len() == 1 && selections.len() <= 1;
                        ensure!(
                            is_folder || is_alone,
                            "for several sources, the destination must end in /"
                        );
                        for selection in selections {
                            match selection.archive().filter(|_| unpacks) {
                                Some(blob) => {
                                    let write =
                                        move |out: &mut dyn std::io::Write| decompress(&blob, out);
                                    self.unpack(guest, &to, Unpacking::Exact(owner.clone()), write)
                                        .await?;
                                }
                                None => {
                                    self.copy(guest, selection, (&to, is_folder), &owner, mode)
                                        .await?
                                }
                            }
                        }
                    }
                    Ok(())
                }
            }
        };
        take.await.context(step.place)
    }

    async fn copy(
        &self,
        guest: &Booted,
        mut selection: Selection,
        (mut to, is_folder): (&str, bool),
        owner: &Option<String>,
        mode: Option<u32>,
    ) -> Result<()> {
        if let Some((parent, name)) =
            to.rsplit_once('/').filter(|_| selection.is_file && !is_folder)
        {
            selection.rename(name);
            to = &to[..=parent.len()];
        }
        let how = Unpacking::Exact(Some(owner.clone().unwrap_or_else(|| "0".into())));
        self.unpack(guest, to, how, move |out| selection.write(mode, out)).await
    }

    async fn run_command(&self, guest: &Booted, argv: Vec<String>, within: Defaults) -> Result<()> {
        let placeholders = guest.instance.egress.iter().flat_map(|egress| egress.placeholders());
        let env = within.env.into_iter().chain(placeholders).collect();
        let spawn = Spawn {
            env,
            cwd: within.workdir,
            user: within.user,
            ..Spawn::new(Program::Argv(argv))
        };
        let mode = Mode { ends_leftovers: true, ..Mode::default() };
        let mut command = guest.instance.start_command(spawn, mode)?.await?;
        let exit = loop {
            match command.next().await? {
                Output::Bytes(stream, bytes) => self.build.log.write(stream, bytes),
                Output::Exit(exit) => break exit,
            }
        };
        let code = exit.code;
        match self.order.request.network == Network::default() {
            _ if code == 0 => Ok(()),
            _ if exit.out_of_memory => {
                bail!("it ran out of memory; give the template more memory_mib")
            }
            true => {
                bail!("it exited with {code}; if it needs the network, the build must allow that")
            }
            false => bail!("it exited with {code}"),
        }
    }
}

async fn is_folder(guest: &Booted, path: &str) -> bool {
    let stat = async {
        guest
            .instance
            .tool(&Tool::Stat { path: path.into(), follow: true }, None)
            .await?
            .entry()
            .await
    };
    stat.await.is_ok_and(|entry| FileType::from_raw_mode(entry.mode) == FileType::Directory)
}
