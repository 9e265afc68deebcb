//! `kindling cp`. No name that a sandbox gives decides where a download goes.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use kindling_archive::{AttributePolicy, Choice, TEMP_PREFIX, Unpacker};
use kindling_client::model::FileKind;
use kindling_client::{Client, Place};

use super::pieces;
use crate::progress::bytes_bar;
use crate::workspace_args::CopyArgs;

pub async fn run(client: &Client, CopyArgs { from, to, user }: &CopyArgs) -> Result<()> {
    let remote = |text| place_in(text).map(|place| Place { user: user.as_deref(), ..place });
    match (remote(from), remote(to)) {
        (None, Some(place)) => upload(client, from, place).await,
        (Some(place), None) => download(client, place, to).await,
        _ => bail!("exactly one of the two must be ID:PATH, or volume:NAME:PATH"),
    }
}

fn place_in(text: &str) -> Option<Place<'_>> {
    let sandbox = match text.split_once(':') {
        Some((id, _)) if kindling_model::SandboxId::from_either_form(id).is_ok() => "sb",
        _ => "sb-",
    };
    let start = [sandbox, "volume:"].into_iter().find(|start| text.starts_with(start))?.len();
    let end = start + text[start..].find(':')?;
    let (id, path) = Some((&text[..end], &text[end + 1..])).filter(|(id, _)| !id.contains('/'))?;
    Some(Place::new(id, if path.is_empty() { "." } else { path }))
}

/// The name that a source gets in a target directory. `None` for a path that ends in `.`, which
/// means its contents.
fn name_of(path: &str) -> Option<&str> {
    path.trim_end_matches('/')
        .rsplit('/')
        .next()
        .filter(|name| !matches!(*name, "" | "." | ".." | "-"))
}

async fn upload(client: &Client, from: &str, to: Place<'_>) -> Result<()> {
    if from == "-" {
        let write = |out: &mut dyn io::Write| Ok(io::copy(&mut io::stdin(), out).map(drop)?);
        let request = async |pieces| client.write_file(to, None, pieces).await.map(drop);
        return pieces::send(bytes_bar(to.path, None), write, request).await;
    }
    let file = File::open(from).with_context(|| format!("cannot read {from}"))?;
    let (found, there) = (file.metadata()?, client.stat(to, true).await.ok());
    let is_folder =
        to.path.ends_with('/') || there.is_some_and(|it| it.kind == FileKind::Directory);
    let path = match name_of(from).filter(|_| is_folder) {
        Some(name) => format!("{}/{name}", to.path.trim_end_matches('/')),
        None => to.path.into(),
    };
    let to = Place { path: &path, ..to };
    if found.is_dir() {
        let folder = PathBuf::from(from);
        let write =
            move |out: &mut dyn io::Write| kindling_archive::pack(&folder, out, |_| Choice::Take);
        return pieces::send(bytes_bar(from, None), write, async |pieces| {
            client.write_tar(to, pieces).await
        })
        .await;
    }
    let mode = found.is_file().then(|| found.permissions().mode() & 0o777);
    let write = move |out: &mut dyn io::Write| Ok(io::copy(&mut &file, out).map(drop)?);
    let request = async |pieces| client.write_file(to, mode, pieces).await.map(drop);
    pieces::send(bytes_bar(from, mode.map(|_| found.len())), write, request).await
}

async fn download(client: &Client, from: Place<'_>, to: &str) -> Result<()> {
    let found = client.stat(from, true).await?;
    let is_folder = to.ends_with('/') || Path::new(to).is_dir();
    let name = name_of(from.path).filter(|_| is_folder);
    let target = name.map_or(to.into(), |name| Path::new(to).join(name));
    // An earlier download from a sandbox may have planted a symlink there.
    for path in [Path::new(to), &target].map(|path| path.components().collect::<PathBuf>()) {
        ensure!(
            !path.is_symlink(),
            "{} is a link; give the place that it leads to",
            path.display()
        );
    }
    let umask = rustix::process::umask(0.into());
    rustix::process::umask(umask);
    if found.kind == FileKind::Directory {
        ensure!(to != "-", "{:?} is a folder", from.path);
        let reply = client.read_tar(from).await?;
        fs::create_dir_all(&target).with_context(|| format!("cannot make {}", target.display()))?;
        let unpacker =
            Unpacker::new(&target, Path::new(""), AttributePolicy::Plain { umask: umask.bits() })?;
        return pieces::receive(bytes_bar(from.path, None), reply, |tar| {
            unpacker.unpack(io::BufReader::new(tar))
        })
        .await;
    }
    let (reply, bar) =
        (client.read_file(from).await?, bytes_bar(from.path, Some(found.size_bytes)));
    if to == "-" {
        return pieces::receive(bar, reply, |bytes| copy(bytes, io::stdout())).await;
    }
    let cannot = || format!("cannot write {}", target.display());
    // The target is a device or a pipe, such as /dev/null.
    if !is_folder && target.metadata().is_ok_and(|it| !it.is_file()) {
        let device = File::options().write(true).open(&target).with_context(cannot)?;
        return pieces::receive(bar, reply, move |bytes| copy(bytes, device)).await;
    }
    let folder = std::path::absolute(&target)?.with_file_name("");
    fs::create_dir_all(&folder).with_context(cannot)?;
    let draft =
        tempfile::Builder::new().prefix(TEMP_PREFIX).tempfile_in(folder).with_context(cannot)?;
    let draft =
        pieces::receive(bar, reply, |bytes| copy(bytes, draft.as_file()).map(|()| draft)).await?;
    let mode = u32::from_str_radix(&found.mode, 8).unwrap_or(0o666) & 0o777 & !umask.bits();
    draft.as_file().set_permissions(Permissions::from_mode(mode))?;
    draft.persist(&target).map(drop).with_context(cannot)
}

fn copy(from: &mut dyn Read, mut to: impl io::Write) -> Result<()> {
    Ok(io::copy(from, &mut to).and_then(|_| to.flush())?)
}
