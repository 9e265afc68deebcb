//! `RUN`, and its mounts.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use kindling_archive::absolute;

use super::lines::Line;
use super::scope::Scope;
use super::steps::{FindStage, Mount, MountKind, Permissions, Run, Secret};
use super::{heredoc, syntax};

/// Each cache, and each stage that one step mounts, is a disk of the step's guest.
pub const MAX_MOUNTED_DISKS: usize = 11;
const MAX_MOUNTS: usize = 64;

/// Where Docker puts a here-document that is run as a program.
const SCRIPT_FOLDER: &str = "/dev/pipes";

pub fn plan(line: &Line, scope: &Scope, find_stage: FindStage) -> Result<Run> {
    let (flags, command) = line.flags();
    ensure!(flags.len() <= MAX_MOUNTS, "it has over {MAX_MOUNTS} mounts");
    let (argv, mounts, secret_variables) = Default::default();
    let mut run =
        Run { argv, within: scope.for_command(), mounts, secret_variables, has_network: true };
    for (name, value) in flags {
        match (name, &*scope.expand(line, value.unwrap_or_default())?) {
            ("--mount", options) => {
                add_mount(&mut run, options, scope, find_stage).context("--mount")?
            }
            ("--network", "none") => run.has_network = false,
            // A step is root in a VM of its own, and its only network is the gateway.
            ("--network", "default" | "host") | ("--security", "sandbox" | "insecure") => {}
            (_, value) => bail!("{name} cannot be {value:?}"),
        }
    }
    let in_shell = |script: String| {
        let shell = scope.config.for_builds.shell.clone();
        [shell.unwrap_or_else(|| vec!["/bin/sh".into(), "-c".into()]), vec![script]].concat()
    };
    let is_whole = heredoc::openings(command).first().is_some_and(|it| it.0 == (0..command.len()));
    run.argv = match &line.heredocs[..] {
        [only] if is_whole && only.contents().starts_with("#!") => {
            let target = format!("{SCRIPT_FOLDER}/{}", only.name.replace('/', "_"));
            let kind = MountKind::Script(only.contents());
            run.mounts.push(Mount { target: target.clone(), is_read_only: true, kind });
            vec![target]
        }
        [only] if is_whole => in_shell(only.contents()),
        [] => serde_json::from_str(command).unwrap_or_else(|_| in_shell(command.into())),
        _ => in_shell(line.with_heredocs(command)),
    };
    ensure!(!run.argv.is_empty(), "it names no program");
    run.mounts.sort_by(|one, other| one.target.cmp(&other.target));
    let caches = run.mounts.iter().filter(|it| matches!(it.kind, MountKind::Cache { .. })).count();
    let mut stages: Vec<_> =
        run.mounts.iter().filter_map(|it| Some(it.kind.stage()?.index)).collect();
    stages.sort();
    stages.dedup();
    ensure!(
        caches + stages.len() <= MAX_MOUNTED_DISKS,
        "it mounts over {MAX_MOUNTED_DISKS} caches and stages"
    );
    Ok(run)
}

fn add_mount(run: &mut Run, text: &str, scope: &Scope, find_stage: FindStage) -> Result<()> {
    let mut options = Options::parse(text);
    let kind = options.take("type").unwrap_or("bind").to_lowercase();
    let (mut target, source) = (options.take("target").map(String::from), options.take("source"));
    let writable = options.switch("readwrite")?.or(options.switch("readonly")?.map(|it| !it));
    let is_read_only = !writable.unwrap_or(matches!(&*kind, "cache" | "tmpfs"));
    let path = absolute("/", source.unwrap_or_default());
    let kind = match &*kind {
        "bind" => {
            Some(MountKind::Bind(options.take("from").map(&mut *find_stage).transpose()?, path))
        }
        "cache" => {
            // Two builds never use a cache's disk at the same time, which satisfies every sharing
            // mode.
            let sharing = options.take("sharing").unwrap_or("shared").to_lowercase();
            ensure!(
                matches!(&*sharing, "shared" | "private" | "locked"),
                "sharing cannot be {sharing:?}"
            );
            let id = options
                .take("id")
                .map(Into::into)
                .or(target.as_deref().map(|it| absolute("/", it)));
            let seed =
                options.take("from").map(&mut *find_stage).transpose()?.map(|stage| (stage, path));
            let (id, permissions) = (id.unwrap_or_default(), options.permissions(0o755)?);
            Some(MountKind::Cache { id, seed, permissions })
        }
        "tmpfs" => {
            let size = |text| parse_size(text).context("size must be a number, with k, m or g");
            Some(MountKind::Tmpfs { max_bytes: options.take("size").map(size).transpose()? })
        }
        "secret" => {
            let name_of = |path: &str| path.rsplit('/').next().unwrap_or(path).to_owned();
            let id =
                options.take("id").or(source).map(String::from).or(target.as_deref().map(name_of));
            let (id, is_required) =
                (id.context("a secret needs an id")?, options.switch("required")?);
            let secret = Secret { id, is_required: is_required == Some(true) };
            match options.take("env") {
                Some(name) => run.secret_variables.push((name.into(), secret.clone())),
                None => target = target.or(Some(format!("/run/secrets/{}", name_of(&secret.id)))),
            }
            let permissions = options.permissions(0o400)?;
            target.is_some().then_some(MountKind::Secret(secret, permissions))
        }
        // As in Docker without `--ssh`, the step runs without an SSH agent.
        "ssh" if options.switch("required")? != Some(true) => return Ok(()),
        "ssh" => bail!("an SSH agent is not supported; mount a key as a secret"),
        _ => bail!("there is no type {kind:?}"),
    };
    if let Some(name) = options.0.keys().min() {
        bail!("this type has no option {name:?}");
    }
    if let Some(kind) = kind {
        let target = scope.absolute(&target.context("it needs a target")?);
        ensure!(target != "/", "its target cannot be the root");
        run.mounts.push(Mount { target, is_read_only, kind });
    }
    Ok(())
}

/// A mount's options that have not been consumed yet, keyed by their long names.
struct Options<'a>(HashMap<String, Option<&'a str>>);

impl<'a> Options<'a> {
    fn parse(text: &'a str) -> Self {
        let option = |field: &'a str| {
            let (name, value) = field.split_once('=').map_or((field, None), |(a, b)| (a, Some(b)));
            let name = match &*name.to_lowercase() {
                "dst" | "destination" => "target",
                "ro" => "readonly",
                "rw" => "readwrite",
                "src" => "source",
                name => name,
            }
            .to_owned();
            (name, value)
        };
        Self(text.split(',').filter(|field| !field.is_empty()).map(option).collect())
    }

    fn take(&mut self, name: &str) -> Option<&'a str> {
        self.0.remove(name).flatten().filter(|value| !value.is_empty())
    }

    fn switch(&mut self, name: &str) -> Result<Option<bool>> {
        self.0.remove(name).map(|value| syntax::switch((name, value))).transpose()
    }

    fn permissions(&mut self, default_mode: u32) -> Result<Permissions> {
        let mut number = |name, radix| {
            let parse = |text| {
                u32::from_str_radix(text, radix)
                    .with_context(|| format!("{name} cannot be {text:?}"))
            };
            self.take(name).map(parse).transpose()
        };
        let (uid, gid) = (number("uid", 10)?.unwrap_or(0), number("gid", 10)?.unwrap_or(0));
        Ok(Permissions { uid, gid, mode: number("mode", 8)?.unwrap_or(default_mode) & 0o7777 })
    }
}

/// Parses a size such as `64m`, `1.5GiB` or `4096`. As in Docker, every unit is a power of 1024.
fn parse_size(text: &str) -> Option<u64> {
    let text = text.to_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = unit.trim_end_matches('b').trim_end_matches('i');
    let power = ["", "k", "m", "g", "t"].iter().position(|known| *known == unit)?;
    let number = number.trim().parse::<f64>().ok().filter(|number| *number >= 0.0)?;
    Some((number * 1024f64.powi(power as i32)) as u64)
}
