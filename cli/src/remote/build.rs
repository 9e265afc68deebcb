//! The request for `kindling template build`. It reads the user's files and credentials, and the
//! daemon does the rest.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use kindling_archive::{Choice, Exclusions};
use kindling_client::Client;
use kindling_client::model::{BuildSpec, SecretValue};
use kindling_image::dockerfile::Dockerfile;
use kindling_image::{Reference, ignore, text_of};

use super::credentials::{self, read_if_there};
use super::{pieces, presets};
use crate::progress::bytes_bar;
use crate::template_args::{BuildArgs, SecretSource};

pub async fn describe(client: &Client, args: &BuildArgs) -> Result<BuildSpec> {
    let secrets = args.build_secret.iter().map(|(id, source)| {
        let value = read_secret(source).with_context(|| format!("cannot read the secret {id}"))?;
        Ok((id.clone(), SecretValue(value)))
    });
    let secrets: BTreeMap<_, _> = secrets.collect::<Result<_>>()?;
    let mut request = BuildSpec {
        name: args.name.clone(),
        image: args.image.clone(),
        target: args.target.clone(),
        build_args: args.build_arg.iter().cloned().collect(),
        build_secrets: Some(secrets).filter(|secrets| !secrets.is_empty()),
        plain_http: args.plain_http,
        network: args.policy.clone().into(),
        secrets: args.secrets.clone(),
        no_cache: args.no_cache,
        timeout_s: args.timeout_s,
        vcpus: args.vcpus,
        memory_mib: args.memory_mib,
        disk_mib: args.disk_mib,
        warm_up: args.warm_up.clone(),
        start: args.start.clone(),
        ready: args.ready.clone(),
        ready_timeout_s: args.ready_timeout_s,
        pool_size: args.pool,
        ..BuildSpec::default()
    };
    let mut images = Vec::from_iter(args.image.clone());
    if let Some(path) = &args.dockerfile {
        let read = || {
            let text = text_of(&fs::read(path)?)?;
            let parsed = Dockerfile::parse(&text, &request.build_args, args.target.as_deref())?;
            parsed.plan(|_| None).map(|plan| (text, plan))
        };
        let (text, plan) = read().with_context(|| format!("cannot use {}", path.display()))?;
        if plan.reads_context || args.context.is_some() {
            add_context(client, args, &mut request).await?;
        }
        let templates = client.templates().await?;
        let is_template =
            |name: &String| *name != args.name && templates.iter().any(|it| it.name == *name);
        images.extend(plan.unknown.into_iter().filter(|name| !is_template(name)));
        request.dockerfile = Some(text);
    }
    for reference in images.iter().flat_map(|name| name.parse::<Reference>()) {
        if let Some(login) = credentials::find(&reference)? {
            request.registry_auths.get_or_insert_default().insert(reference.registry, login);
        }
    }
    if let Some(path) = &args.tar {
        request.tar = Some(upload_archive(client, path.clone()).await?);
    }
    if args.preset {
        let files = presets::complete(&mut request)?;
        request.context = Some(upload(client, None, move |out| Ok(out.write_all(&files)?)).await?);
    }
    Ok(request)
}

/// Reads a build secret without trimming it, since a step may need a file's exact bytes.
fn read_secret(source: &SecretSource) -> Result<String> {
    match source {
        SecretSource::File(path) => {
            let bytes = fs::read(path).with_context(|| path.display().to_string())?;
            String::from_utf8(bytes).map_err(|_| anyhow!("it is not UTF-8; give it in base64"))
        }
        SecretSource::Variable(name) => std::env::var(name).with_context(|| name.clone()),
    }
}

/// Uploads the Dockerfile's context, without what its ignore file leaves out.
pub async fn add_context(client: &Client, args: &BuildArgs, request: &mut BuildSpec) -> Result<()> {
    let dockerfile =
        std::path::absolute(args.dockerfile.as_ref().context("no Dockerfile is named")?)?;
    let folder = args.context.clone().unwrap_or_else(|| dockerfile.with_file_name(""));
    let mut own = dockerfile.into_os_string();
    own.push(ignore::FILE);
    let exclusions = match read_exclusions(own.as_ref())? {
        Some(exclusions) => exclusions,
        None => read_exclusions(&folder.join(ignore::FILE))?.unwrap_or_default(),
    };
    let pack = move |out: &mut dyn Write| {
        kindling_archive::pack(&folder, out, |path| exclusions.choose(path))
    };
    request.context = Some(upload(client, None, pack).await?);
    // An empty list keeps the daemon from applying another ignore file found in the context.
    request.dockerignore = Some(String::new());
    Ok(())
}

fn read_exclusions(path: &Path) -> Result<Option<Exclusions>> {
    let parsed = read_if_there(path)?.map(|bytes| ignore::parse(&text_of(&bytes)?)).transpose();
    parsed.with_context(|| format!("cannot use {}", path.display()))
}

async fn upload_archive(client: &Client, path: PathBuf) -> Result<String> {
    let file = File::open(&path).with_context(|| format!("cannot read {}", path.display()))?;
    let found = file.metadata()?;
    let write = move |out: &mut dyn Write| match file.metadata()?.is_dir() {
        true => kindling_archive::pack(&path, out, |_| Choice::Take),
        false => Ok(io::copy(&mut &file, out).map(drop)?),
    };
    upload(client, found.is_file().then_some(found.len()), write).await
}

async fn upload(
    client: &Client,
    len: Option<u64>,
    write: impl FnOnce(&mut dyn Write) -> Result<()> + Send + 'static,
) -> Result<String> {
    Ok(pieces::send(bytes_bar("Uploading", len), write, async |pieces| client.upload(pieces).await)
        .await?
        .id)
}
