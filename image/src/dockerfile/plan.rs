//! Plans the target stage and every stage that it needs, instruction by instruction.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};

use super::budget::Budget;
use super::lines::Line;
use super::scope::Scope;
use super::steps::{Action, Base, Plan, Stage, StageRef, Step};
use super::words::SyntaxError;
use super::{Dockerfile, MAX_INSTRUCTIONS, MAX_PATH_BYTES, MAX_STAGES, SCRATCH, copy, run, syntax};
use crate::manifest::{PLATFORM, is_own_platform};
use crate::{ImageConfig, Reference};

/// The limit on instructions, including the bases' `ONBUILD` instructions.
const MAX_STEPS: usize = 2 * MAX_INSTRUCTIONS;

struct Planner<'a> {
    file: &'a Dockerfile,
    known: &'a dyn Fn(&str) -> Option<ImageConfig>,
    budget: &'a Budget,
    /// The arguments from before the first `FROM`.
    global: Scope<'a>,
    plan: Plan,
    step_count: usize,
    /// The planned stages by position in the file, each with its final scope.
    planned: HashMap<usize, (StageRef, Scope<'a>)>,
    images: HashMap<String, StageRef>,
}

pub fn plan(file: &Dockerfile, known: &dyn Fn(&str) -> Option<ImageConfig>) -> Result<Plan> {
    let budget = &Budget::default();
    let mut global = Scope::new(Some(ImageConfig::default()), &file.arguments, budget);
    let platform_arguments = [
        ("PLATFORM", PLATFORM),
        ("OS", "linux"),
        ("OSVERSION", ""),
        ("ARCH", "amd64"),
        ("VARIANT", ""),
    ];
    for (side, (name, value)) in
        platform_arguments.into_iter().flat_map(|it| [("BUILD", it), ("TARGET", it)])
    {
        global.set_argument(&format!("{side}{name}"), Some(value.into()));
    }
    let target_name = file.stages[file.target].name.as_deref().unwrap_or("default");
    global.set_argument("TARGETSTAGE", Some(target_name.into()));
    for line in &file.global_arguments {
        global.declare(line, None).with_context(|| line.location())?;
    }
    let plan = Plan { stages: Vec::new(), unknown: Vec::new(), reads_context: false };
    let (step_count, planned, images) = Default::default();
    let mut planner = Planner { file, known, budget, global, plan, step_count, planned, images };
    planner.stage(file.target).map(|_| planner.plan)
}

/// An error that already names its line, which is in a stage that the current one needs.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
struct LocatedError(anyhow::Error);

fn with_location(error: anyhow::Error, line: &Line) -> anyhow::Error {
    match error.downcast() {
        Ok(LocatedError(error)) => error,
        Err(error) => error.context(line.location()),
    }
}

impl<'a> Planner<'a> {
    /// Plans the stage at this position in the file, unless it is already planned.
    fn stage(&mut self, position: usize) -> Result<StageRef> {
        if let Some((stage, _)) = self.planned.get(&position) {
            return Ok(*stage);
        }
        let written = &self.file.stages[position];
        let begun = self.begin(position).and_then(|(base, mut scope)| {
            let triggers = std::mem::take(&mut scope.config.for_builds.on_build);
            ensure!(triggers.len() <= MAX_INSTRUCTIONS, "its base has too many of ONBUILD");
            let parse = |text: &String| {
                self.budget.spend(text.len())?;
                syntax::trigger(text, written.from.number)
            };
            let triggers: Result<Vec<_>> = triggers.iter().map(parse).collect();
            Ok((base, scope, triggers.context("its base's ONBUILD")?))
        });
        let (base, mut scope, triggers) =
            begun.map_err(|error| with_location(error, &written.from))?;
        let (before, mut steps) = (scope.config.defaults.clone(), Vec::new());
        for line in triggers.iter().chain(&written.lines) {
            scope.has_guessed.set(false);
            match self.plan_instruction(line, position, &mut scope) {
                Ok(None) => {}
                Ok(Some(action)) => {
                    let bytes = serde_json::to_vec(&action)?.len();
                    self.budget.spend(bytes).context(line.location())?;
                    self.plan.reads_context |= action.reads_context();
                    let (location, title, is_onbuild) =
                        (line.location(), line.title(), line.is_onbuild);
                    steps.push(Step { location, title, is_onbuild, action });
                }
                // The line is planned again once the base is known.
                Err(error)
                    if scope.has_guessed.get()
                        && !error.is::<SyntaxError>()
                        && !error.is::<LocatedError>() =>
                {
                    self.plan.reads_context |= matches!(&*line.name, "ADD" | "COPY" | "RUN");
                }
                Err(error) => return Err(with_location(error, line)),
            }
        }
        let stage = self.add(Stage { base, before, steps, after: scope.config.clone() })?;
        self.planned.insert(position, (stage, scope));
        Ok(stage)
    }

    /// Resolves a stage's `FROM`. An earlier stage wins over an image or template of the same name.
    fn begin(&mut self, position: usize) -> Result<(Base, Scope<'a>)> {
        let written = &self.file.stages[position];
        for (_, platform) in written.from.flags().0 {
            let platform = self.global.expand(&written.from, platform.unwrap_or_default())?;
            ensure!(
                is_own_platform(&platform),
                "the only platform is {PLATFORM}, not {platform:?}"
            );
        }
        let name = self.global.expand(&written.from, &written.base)?;
        ensure!(!name.is_empty(), "it names nothing");
        if let Some(parent) = self.file.position_of(&name, position) {
            let stage = self.stage(parent).map_err(LocatedError)?;
            return Ok((Base::Stage(stage), self.planned[&parent].1.clone()));
        }
        let scope = Scope::new(self.config_of(&name)?, &self.file.arguments, self.budget);
        Ok((Base::Named(name), scope))
    }

    fn config_of(&mut self, name: &str) -> Result<Option<ImageConfig>> {
        if name == SCRATCH {
            return Ok(Some(ImageConfig::default()));
        }
        let config = (self.known)(name);
        if config.is_none() && !self.plan.unknown.iter().any(|other| other == name) {
            // With the admin key, a tenant's template is named `NAME@TENANT`.
            name.split('@').next().unwrap_or(name).parse::<Reference>()?;
            self.plan.unknown.push(name.into());
        }
        Ok(config)
    }

    fn plan_instruction(
        &mut self,
        line: &Line,
        position: usize,
        scope: &mut Scope<'a>,
    ) -> Result<Option<Action>> {
        self.step_count += 1;
        ensure!(
            self.step_count <= MAX_STEPS,
            "with ONBUILD, there are over {MAX_STEPS} instructions"
        );
        let mut find_stage = |name: &str| self.source(name, position);
        match &*line.name {
            "ADD" | "COPY" => {
                return Ok(Some(Action::Copy(copy::plan(line, scope, &mut find_stage)?)));
            }
            "RUN" => return Ok(Some(Action::Run(run::plan(line, scope, &mut find_stage)?))),
            "WORKDIR" => {
                let path = scope.absolute(&scope.expand(line, &line.rest)?);
                ensure!(path.len() <= MAX_PATH_BYTES, "the path is too long");
                scope.config.defaults.workdir = Some(path.clone());
                return Ok(Some(Action::MakeFolder {
                    path,
                    owner: scope.config.defaults.user.clone(),
                }));
            }
            "ARG" => scope.declare(line, Some(&self.global))?,
            "ENV" => scope.set_variables(line)?,
            "ONBUILD" => scope.config.for_builds.on_build.push(line.with_heredocs(&line.rest)),
            "SHELL" => scope.set_shell(line)?,
            "USER" => scope.set_user(line)?,
            _ => {}
        }
        Ok(None)
    }

    /// Resolves a `--from` in the stage at `position`: a stage by name or number, or else an image
    /// or a template.
    fn source(&mut self, name: &str, position: usize) -> Result<StageRef> {
        let anywhere = || self.file.position_of(name, self.file.stages.len());
        match name.parse().ok().or_else(|| self.file.position_of(name, position)).or_else(anywhere)
        {
            Some(earlier) if earlier < position => {
                return Ok(self.stage(earlier).map_err(LocatedError)?);
            }
            Some(_) => bail!("the stage {name:?} must come before this one"),
            None => {}
        }
        if !self.images.contains_key(name) {
            let after = self.config_of(name)?.unwrap_or_default();
            let (base, before) = (Base::Named(name.into()), after.defaults.clone());
            let stage = self.add(Stage { base, before, steps: Vec::new(), after })?;
            self.images.insert(name.into(), stage);
        }
        Ok(self.images[name])
    }

    fn add(&mut self, stage: Stage) -> Result<StageRef> {
        let index = self.plan.stages.len();
        ensure!(index < MAX_STAGES, "it needs over {MAX_STAGES} stages and images");
        let ImageConfig { defaults, for_builds } = &stage.after;
        self.budget.spend(serde_json::to_vec(&(&stage.before, defaults, for_builds))?.len())?;
        self.plan.stages.push(stage);
        Ok(StageRef { index })
    }
}
