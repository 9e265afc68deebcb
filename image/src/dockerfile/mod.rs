//! A Dockerfile, as BuildKit reads it. What is not supported is refused before anything is built.

mod budget;
mod copy;
mod heredoc;
mod lines;
mod plan;
mod run;
mod scope;
mod steps;
mod syntax;
#[cfg(test)]
mod tests;
mod wildcard;
mod words;

use anyhow::{Context, Result, bail, ensure};
use kindling_model::Pairs;

use self::lines::Line;
pub use self::run::MAX_MOUNTED_DISKS;
pub use self::steps::*;
use crate::ImageConfig;

/// The base that has no files.
pub const SCRATCH: &str = "scratch";

const MAX_INSTRUCTIONS: usize = 1024;
const MAX_STAGES: usize = 128;
const MAX_PATH_BYTES: usize = 4095;

pub struct Dockerfile {
    /// The build arguments given by the caller.
    arguments: Pairs,
    /// The `ARG`s before the first `FROM`.
    global_arguments: Vec<Line>,
    stages: Vec<WrittenStage>,
    /// A position in `stages`.
    target: usize,
}

struct WrittenStage {
    from: Line,
    /// The base's name, with its variables not yet expanded.
    base: String,
    /// In lower case.
    name: Option<String>,
    lines: Vec<Line>,
}

impl Dockerfile {
    /// `target` is a stage's name. With none, the last stage is built.
    pub fn parse(text: &str, arguments: &Pairs, target: Option<&str>) -> Result<Self> {
        let lines = lines::split(text)?;
        ensure!(lines.len() <= MAX_INSTRUCTIONS, "it has over {MAX_INSTRUCTIONS} instructions");
        let (global_arguments, stages) = Default::default();
        let mut this = Self { arguments: arguments.clone(), global_arguments, stages, target: 0 };
        for line in lines {
            let location = line.location();
            this.add(line).context(location)?;
        }
        let count = this.stages.len();
        ensure!(count > 0, "it has no FROM");
        this.target = match target {
            Some(name) => this.position_of(name, count).with_context(|| {
                let names: Vec<_> =
                    this.stages.iter().filter_map(|it| it.name.as_deref()).collect();
                format!("it has no stage {name:?}; its named stages are: {}", names.join(", "))
            })?,
            None => count - 1,
        };
        Ok(this)
    }

    fn add(&mut self, line: Line) -> Result<()> {
        syntax::check(&line)?;
        match (&*line.name, self.stages.last_mut()) {
            ("FROM", _) => {
                ensure!(self.stages.len() < MAX_STAGES, "there are over {MAX_STAGES} stages");
                self.stages.push(WrittenStage::begin(line)?);
            }
            (_, Some(stage)) => stage.lines.push(line),
            ("ARG", None) => self.global_arguments.push(line),
            (_, None) => bail!("FROM must come first"),
        }
        Ok(())
    }

    /// The position of the last stage with this name before the position `before`.
    fn position_of(&self, name: &str, before: usize) -> Option<usize> {
        let name = Some(name.to_lowercase());
        self.stages[..before].iter().rposition(|stage| stage.name == name)
    }

    /// `known` returns the configuration of an image or template that has already been read. A plan
    /// with unknown bases cannot be run, but planning still reports every error that does not
    /// depend on a base.
    pub fn plan(&self, known: impl Fn(&str) -> Option<ImageConfig>) -> Result<Plan> {
        plan::plan(self, &known)
    }
}

impl WrittenStage {
    fn begin(from: Line) -> Result<Self> {
        let (base, name) = match words::split(from.flags().1, from.escape).collect::<Vec<_>>()[..] {
            [base] => (base.into(), None),
            [base, word, name] if word.eq_ignore_ascii_case("as") => {
                (base.into(), Some(name.to_lowercase()))
            }
            _ => bail!("it takes one image, template or stage, and an optional AS NAME"),
        };
        Ok(Self { from, base, name, lines: Vec::new() })
    }
}
