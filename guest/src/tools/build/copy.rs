//! `COPY --from`: copies from another stage's disk, with owners, links and extended attributes.

use std::fs;
use std::io::{self, BufReader, BufWriter, PipeWriter};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use kindling_archive::{
    AttributePolicy, Choice, CopySource, ModeChange, Packer, Pattern, Unpacker, has_wildcards,
};
use kindling_wire::build::CopyRequest;

use super::Disk;
use super::staging::resolve;
use crate::tools::BUFFER_BYTES;

type PipePacker = Packer<BufWriter<PipeWriter>>;

pub fn run(stage: &Path, disk: &Disk, request: &CopyRequest) -> Result<()> {
    let (to, mode) = (Path::new(&request.to), request.mode.as_deref().map(str::parse).transpose()?);
    let missing =
        |path: &Path| format!("{path:?} is not in the stage or image that it copies from");
    for text in &request.sources {
        let source = CopySource::new(text, request.keeps_parents, &request.excludes)?;
        if let Some(required) = &source.required {
            resolve(stage, required.as_ref()).with_context(|| missing(required.as_ref()))?;
        }
        let paths = expand(stage, &source.path)?;
        for path in &paths {
            let real = resolve(stage, path).with_context(|| missing(path))?;
            let (found, exists) = (fs::metadata(&real)?, disk.is_folder(to));
            let copy_entry = |folder: &Path, name: &Path| {
                let unpacker = disk.unpacker(folder, &request.owner, &request.mode)?;
                pipe(unpacker, mode.clone(), |packer| Ok(packer.add(&real, name, &found)?))
            };
            let (parent, new_name) =
                (to.parent().unwrap_or(to), to.file_name().unwrap_or_default());
            let name = Path::new(path.file_name().unwrap_or_default());
            if found.is_dir() {
                pipe(disk.unpacker(to, &request.owner, &request.mode)?, mode.clone(), |packer| {
                    packer.add_contents(&real, |path| source.choose(path))
                })?;
            } else if source.choose(name) != Choice::Take {
                continue;
            } else if exists || request.to.ends_with('/') {
                copy_entry(to, name)?;
            } else {
                // Of several files that are copied to one name, the last wins.
                copy_entry(parent, new_name.as_ref())?;
            }
        }
    }
    Ok(())
}

/// Makes `to`, whose parent exists, a copy of the file or directory `from`.
pub fn duplicate(from: &Path, to: &Path) -> Result<()> {
    let (parent, name) = to.parent().zip(to.file_name()).context("it has no name")?;
    let (found, unpacker) =
        (fs::metadata(from)?, |at| Unpacker::new(at, "".as_ref(), AttributePolicy::Exact));
    pipe(unpacker(parent)?, None, |packer| Ok(packer.add(from, name.as_ref(), &found)?))?;
    if found.is_dir() {
        pipe(unpacker(to)?, None, |packer| packer.add_contents(from, |_| Choice::Take))?;
    }
    Ok(())
}

/// The paths in `stage` that a pattern matches, possibly none. A plain path is returned as is.
fn expand(stage: &Path, pattern: &str) -> Result<Vec<PathBuf>> {
    if !has_wildcards(pattern) || resolve(stage, pattern.as_ref()).is_ok() {
        return Ok(vec![pattern.into()]);
    }
    let mut paths = vec![PathBuf::new()];
    for part in pattern.split('/') {
        let (part, mut matches) = (Pattern::parse(&part.replace("**", "*"))?, Vec::new());
        for folder in &paths {
            let entries = resolve(stage, folder).and_then(fs::read_dir).into_iter().flatten();
            let names = entries.flatten().map(|entry| entry.file_name());
            matches.extend(names.filter(|it| part.matches(it.as_ref())).map(|it| folder.join(it)));
        }
        paths = matches;
    }
    // Dangling symlinks are skipped.
    paths.retain(|path| resolve(stage, path).is_ok());
    paths.sort();
    Ok(paths)
}

fn pipe(
    unpacker: Unpacker,
    mode: Option<ModeChange>,
    pack: impl FnOnce(&mut PipePacker) -> Result<()> + Send,
) -> Result<()> {
    let (reader, writer) = io::pipe()?;
    std::thread::scope(|scope| {
        let packing = scope.spawn(move || {
            let mut packer = Packer::exact(BufWriter::with_capacity(BUFFER_BYTES, writer), mode);
            pack(&mut packer).and_then(|()| packer.finish())
        });
        let mut reader = BufReader::with_capacity(BUFFER_BYTES, reader);
        let unpacked = unpacker.unpack(&mut reader);
        io::copy(&mut reader, &mut io::sink())?;
        packing.join().expect("a panic aborts").and(unpacked)
    })
}
