//! `kindling tune`: measures the host, and prints or writes the settings that suit it.

use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::Path;

use anyhow::{Context, Result};
use kindling_bench::lab::{Advice, Goals, Lab, Plan};
use kindling_model::DEFAULT_TEMPLATE;
use kindling_runtime::MemoryBackend;
use kindling_snapfs::StateDir;
use toml_edit::{DocumentMut, InlineTable, Item, Value};

use crate::bench_args::TuneArgs;
use crate::progress::StatusLine;
use crate::signals::Stop;
use crate::{AGENT, config, require_root};

pub async fn run(state: &StateDir, args: TuneArgs) -> Result<()> {
    let config = config::load(&args.host)?;
    require_root("tune")?;
    // A file that cannot be used is refused before the measurements.
    let old = args.write.as_deref().map(read_settings).transpose()?.unwrap_or_default();
    let backends = [config.memory, config::parse(old.as_bytes())?.memory];
    let may_share_memory = args.share_memory || backends.contains(&MemoryBackend::File);
    let (status_line, mut stop) = (StatusLine::new(), Stop::listen()?);
    let (program, progress) = (&std::env::current_exe()?, &|text| status_line.show(text));
    let (quick, agent, (only, peer, command)) = (args.quick, AGENT, Default::default());
    let lab = Lab::new(Plan {
        state,
        config,
        quick,
        only,
        peer,
        services: Default::default(),
        program,
        agent,
        command,
        progress,
    })?;
    let goals = Goals { creates_per_s: args.rate, burst: args.burst.into(), may_share_memory };
    let advice = stop.run_until_stopped(lab.tune(goals)).await;
    status_line.show("Cleaning up".into());
    lab.close().await;
    drop(status_line);

    let (advice, rate, burst) = (advice?, args.rate, args.burst);
    let (findings, settings) = (advice.findings.join("\n"), with_advice("", &advice)?);
    let heading = format!("Advised for --rate {rate} and --burst {burst}:");
    write!(io::stdout(), "{findings}\n\n{heading}\n\n{settings}")?;
    if let Some(path) = &args.write {
        write_settings(path, &advice)?;
        eprintln!("\nWrote {}. They apply from the daemon's next start.", path.display());
    }
    Ok(())
}

/// A file that does not exist reads as an empty one.
fn read_settings(path: &Path) -> Result<String> {
    let read = || {
        let bytes = match std::fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            bytes => bytes?,
        };
        config::parse(&bytes)?;
        tempfile::tempfile_in(std::path::absolute(path)?.parent().unwrap_or(path))?;
        anyhow::Ok(String::from_utf8(bytes)?)
    };
    read().with_context(|| format!("cannot put settings in {}", path.display()))
}

/// Replaces the file in one step, and keeps its owner, its mode and any link to it.
fn write_settings(path: &Path, advice: &Advice) -> Result<()> {
    let text = with_advice(&read_settings(path)?, advice)?;
    let write = || {
        let file = std::fs::File::options().append(true).create(true).open(path)?;
        let target = path.canonicalize()?;
        let mut draft = tempfile::NamedTempFile::new_in(target.parent().unwrap_or(&target))?;
        draft.write_all(text.as_bytes())?;
        let old = file.metadata()?;
        fchown(&draft, Some(old.uid()), Some(old.gid()))?;
        draft.as_file().set_permissions(old.permissions())?;
        draft.as_file().sync_all()?;
        io::Result::Ok(draft.persist(target).map(drop)?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Returns the configuration `text` with the advised settings, and its comments and other settings.
fn with_advice(text: &str, advice: &Advice) -> Result<String> {
    let mut document: DocumentMut = text.trim_start_matches('\u{feff}').parse()?;
    let count = |count: usize| Value::from(count as i64);
    let pool = [("size", count(advice.pool_size)), ("max_size", count(advice.pool_max_size))];
    if let Some(memory) = advice.memory {
        set(&mut document["memory"], memory.into());
    }
    set(&mut document["shards"], count(advice.shards));
    set(&mut document["berths"], count(advice.berths));
    set(&mut document["spare_slots"], count(2 * advice.berths));
    let pools = document.entry("pools").or_insert(toml_edit::table());
    set(&mut pools[DEFAULT_TEMPLATE], InlineTable::from_iter(pool).into());
    let limits = document.entry("limits").or_insert(toml_edit::table());
    set(&mut limits["restores"], count(advice.restores));
    let text = document.to_string();
    config::parse(text.as_bytes()).map(|_| text)
}

/// Keeps the comment that follows the old value.
fn set(item: &mut Item, mut value: Value) {
    if let Some(old) = item.as_value() {
        *value.decor_mut() = old.decor().clone();
    }
    *item = value.into();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn advice_replaces_its_own_settings_in_any_form_and_keeps_the_rest() {
        let advice = Advice {
            findings: Vec::new(),
            memory: Some("file"),
            shards: 3,
            restores: 5,
            berths: 4,
            pool_size: 6,
            pool_max_size: 9,
        };
        let expected = "memory = 'file'\nshards = 3\nberths = 4\nspare_slots = 8\n\
            pools.base = { size = 6, max_size = 9 }\nlimits = { restores = 5, builds = 7 }";
        for old in [
            "\u{feff}berths = 1 # ours\r\n\r\n[limits]\r\nbuilds = 7\r\n[pools]\r\nbase = 2\r\n",
            "berths = 1 # ours\nlimits.builds = 7\npools.base.size = 1\npools.base.max_size = 2",
            "berths = 1 # ours\nlimits = { builds = 7 }\n[pools.base]\nsize = 1\nmax_size = 2",
        ] {
            let new = with_advice(old, &advice).unwrap();
            assert!(new.contains("berths = 4 # ours"), "{new}");
            let [new, expected] = [&new, expected].map(|it| config::parse(it.as_bytes()).unwrap());
            assert_eq!(new, expected);
        }
    }
}
