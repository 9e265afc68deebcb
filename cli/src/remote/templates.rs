//! `kindling template`. It reads the user's files and credentials, and the daemon does the rest.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use docker_credential::{CredentialRetrievalError as Failure, DockerCredential};
use kindling_archive::Choice;
use kindling_client::Client;
use kindling_client::model::{Build, BuildTemplate, RegistryAuth, SecretValue, Template};
use kindling_image::{Dockerfile, Ignore, Reference, text_of};

use super::show::{either, table};
use super::{command, pieces, presets};
use crate::progress::bytes_bar;
use crate::template_args::{BuildArgs, TemplateAction};

/// Returns what to print, and the exit status.
pub async fn run(
    client: &Client,
    action: Option<TemplateAction>,
    json: bool,
) -> Result<(String, u8)> {
    let follow = async |id: &str| {
        Ok((String::new(), command::print(&mut client.build_log(id).await?).await?))
    };
    let text = match action.unwrap_or(TemplateAction::Ls) {
        TemplateAction::Ls => either(json, &client.templates().await?[..], show_templates)?,
        TemplateAction::Builds => either(json, &client.builds().await?[..], show_builds)?,
        TemplateAction::Rm { name } => {
            client.delete_template(&name).await.map(|()| String::new())?
        }
        TemplateAction::Cancel { build } => {
            client.cancel_build(&build).await.map(|()| String::new())?
        }
        TemplateAction::Log { build } => return follow(&build).await,
        TemplateAction::Build(args) => {
            let detach = args.detach;
            let build = client.build_template(&describe(client, *args).await?).await?;
            if !detach {
                eprintln!("Queued as {}, which goes on if you leave.", build.id);
                return follow(&build.id).await;
            }
            either(json, &build, |build| build.id.clone())?
        }
    };
    Ok((text, 0))
}

async fn describe(client: &Client, args: BuildArgs) -> Result<BuildTemplate> {
    let build_args = args.build_arg.into_iter().collect();
    let (mut image, mut dockerfile, mut context) = (args.image.clone(), None, None);
    if let Some(path) = &args.dockerfile {
        let cannot = || format!("cannot use {}", path.display());
        let text = fs::read(path)
            .map_err(Into::into)
            .and_then(|bytes| text_of(&bytes))
            .with_context(cannot)?;
        let parsed = Dockerfile::parse(&text, &build_args).with_context(cannot)?;
        if parsed.copies() {
            let folder = args.context.unwrap_or(std::path::absolute(path)?.with_file_name(""));
            context = Some(upload_context(client, folder).await?);
        }
        let is_template = |it: &Template| it.name == parsed.base && it.name != args.name;
        image = (!client.templates().await?.iter().any(is_template)).then(|| parsed.base.clone());
        dockerfile = Some(text);
    }
    let reference = image.filter(|name| name != "scratch").and_then(|name| name.parse().ok());
    let tar = match args.tar {
        Some(path) => Some(upload_archive(client, path).await?),
        None => None,
    };
    let request = BuildTemplate {
        registry_auth: reference.map(credentials).transpose()?.flatten(),
        name: args.name,
        image: args.image,
        plain_http: args.plain_http,
        network: args.policy.into(),
        secrets: args.secrets,
        no_cache: args.no_cache,
        timeout_s: args.timeout_s,
        vcpus: args.vcpus,
        memory_mib: args.memory_mib,
        disk_mib: args.disk_mib,
        warm_up: args.warm_up,
        start: args.start,
        ready: args.ready,
        ready_timeout_s: args.ready_timeout_s,
        pool_size: args.pool,
        tar,
        dockerfile,
        context,
        build_args,
    };
    if !args.preset {
        return Ok(request);
    }
    let (request, files) = presets::complete(request)?;
    let context = upload(client, None, move |out| Ok(out.write_all(&files)?)).await?;
    Ok(BuildTemplate { context: Some(context), ..request })
}

async fn upload_context(client: &Client, folder: PathBuf) -> Result<String> {
    let ignore = read_if_there(&folder.join(Ignore::FILE))?;
    let ignore = ignore.map(|bytes| Ignore::parse(&bytes)).transpose()?.unwrap_or_default();
    upload(client, None, move |out| {
        kindling_archive::pack(&folder, out, |path| ignore.choose(path))
    })
    .await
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

fn read_if_there(path: &Path) -> Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some).with_context(|| format!("cannot read {}", path.display())),
    }
}

/// What `docker login` stored for the image's registry, in its file or with a helper.
fn credentials(reference: Reference) -> Result<Option<RegistryAuth>> {
    let home = || std::env::home_dir().unwrap_or_default().join(".docker");
    let path =
        std::env::var_os("DOCKER_CONFIG").map_or_else(home, PathBuf::from).join("config.json");
    let Some(bytes) = read_if_there(&path)? else { return Ok(None) };
    let text = text_of(&bytes).with_context(|| format!("cannot use {}", path.display()))?;
    let (hidden, none) = (|text| Some(SecretValue(text)), RegistryAuth::default());
    match docker_credential::get_credential_from_reader(text.as_bytes(), &reference.login()) {
        Ok(DockerCredential::IdentityToken(token)) => {
            Ok(Some(RegistryAuth { identity_token: hidden(token), ..none }))
        }
        Ok(DockerCredential::UsernamePassword(name, password)) => {
            Ok(Some(RegistryAuth { username: Some(name), password: hidden(password), ..none }))
        }
        // A helper fails when it has nothing for the registry.
        Err(Failure::NoCredentialConfigured | Failure::HelperFailure { .. }) => Ok(None),
        Err(Failure::ConfigReadError) if text.trim().is_empty() => Ok(None),
        Err(Failure::ConfigReadError) => {
            bail!("{} is not JSON, as Docker writes it", path.display())
        }
        Err(error) => {
            eprintln!("kindling: pulling without credentials: {error}");
            Ok(None)
        }
    }
}

fn show_templates(templates: &[Template]) -> String {
    let rows = templates.iter().map(|it| {
        let [version, vcpus, memory, disk] =
            [it.version, it.vcpus.into(), it.memory_mib.into(), it.disk_mib.into()]
                .map(|n| n.to_string());
        [it.name.clone(), version, vcpus, memory, disk, it.error.clone().unwrap_or_default()]
    });
    table(["NAME", "VERSION", "VCPUS", "MEMORY_MIB", "DISK_MIB", "ERROR"], rows)
}

fn show_builds(builds: &[Build]) -> String {
    let rows = builds.iter().map(|it| {
        let (state, created) =
            (format!("{:?}", it.state).to_lowercase(), format!("{:.0}", it.created_at));
        [it.id.clone(), it.template.clone(), state, created, it.error.clone().unwrap_or_default()]
    });
    table(["ID", "TEMPLATE", "STATE", "CREATED", "ERROR"], rows)
}
