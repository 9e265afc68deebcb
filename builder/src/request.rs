//! Validates a build's request, so that most mistakes are refused before the build is queued.

use std::fmt::Display;
use std::ops::RangeInclusive;

use kindling_image::dockerfile::{self, Action, Dockerfile, Plan, Step};
use kindling_image::{Blob, Digest, Reference, ignore};
use kindling_model::BuildSpec;

use kindling_model::TemplateKey;
use kindling_runtime::catalog::Catalog;
use kindling_runtime::request::{self, SizeRequest};
use kindling_runtime::{Caller, Error, Host, Result, require};

/// Each URL holds a file open for as long as the build runs.
const MAX_URLS: usize = 128;

pub struct BuildRequest {
    pub key: TemplateKey,
    pub source: Source,
    pub spec: BuildSpec,
}

/// Uploads are held open, so trimming the cache does not affect the build.
pub enum Source {
    Image(Reference),
    Tar(Blob, Digest),
    Dockerfile(Box<Dockerfile>, ContextSource),
}

pub enum ContextSource {
    None,
    Archive(Blob),
    /// Each upload becomes one folder of the context.
    Parts(Vec<Blob>),
}

/// This blocks.
pub fn check(
    host: &Host,
    catalog: &Catalog,
    caller: &Caller,
    request: BuildSpec,
    parts: &[String],
) -> Result<BuildRequest> {
    let (limits, invalid) = (&host.config.limits, |error| Error::Invalid(format!("{error:#}")));
    let key = caller.template_key(request.name.parse()?);
    let BuildSpec { vcpus, memory_mib, disk_mib, .. } = request;
    SizeRequest { vcpus, memory_mib, disk_mib }.check(limits)?;
    within("timeout_s", request.timeout_s, 1..=6 * 3600)?;
    within("ready_timeout_s", request.ready_timeout_s, 1..=3600)?;
    within("the count of warm_up", Some(request.warm_up.len()), 0..=16)?;
    within("the count of secrets", Some(request.secrets.len()), 0..=limits.entries)?;
    let scripts = request.warm_up.iter().chain(&request.start).chain(&request.ready);
    scripts.into_iter().try_for_each(|script| request::c_string("a command", script))?;
    if request.pool_size.is_some() && !caller.is_admin() {
        return Err(Error::admin_only("pools"));
    }
    catalog.check_pool_size(request.pool_size.unwrap_or(0))?;
    request::policy(&request.network, limits)?;
    request::check_secrets(host.gateway.vault(), caller, &request.secrets)?;
    host.space.check()?;
    check_count(host, catalog, caller, &key)?;

    let upload = |id: &String| {
        let digest = Digest::try_from(id.clone())
            .map_err(|error| invalid(error.context("the upload's id")))?;
        let file = host.store.cache(caller.tenant().as_str()).open(digest.hex());
        let blob = file.and_then(|file| Blob::new(file).ok());
        Ok((
            blob.ok_or_else(|| Error::NotFound(format!("there is no upload {id}; send it again")))?,
            digest,
        ))
    };
    let BuildSpec { context, target, dockerignore, .. } = &request;
    let has_extras = [context, target, dockerignore].iter().any(|field| field.is_some())
        || !request.build_args.is_empty()
        || request.build_secrets.as_ref().is_some_and(|secrets| !secrets.is_empty());
    require(request.dockerfile.is_some() || !has_extras, || {
        "context, target, dockerignore, build_args and build_secrets are for a dockerfile".into()
    })?;
    let source = match (&request.image, &request.tar, &request.dockerfile) {
        (Some(image), None, None) => Source::Image(image.parse().map_err(invalid)?),
        (None, Some(id), None) => upload(id).map(|(blob, digest)| Source::Tar(blob, digest))?,
        (None, None, Some(text)) => {
            let parse = || {
                let dockerfile = Dockerfile::parse(text, &request.build_args, target.as_deref())?;
                check_plan(&dockerfile.plan(|_| None)?, &request).map(|()| dockerfile)
            };
            let dockerfile = parse().map_err(|error| invalid(error.context("the Dockerfile")))?;
            let ignored = dockerignore.as_deref().map(ignore::parse).transpose();
            ignored.map_err(|error| invalid(error.context("dockerignore")))?;
            let context: Result<_> = context.as_ref().map(upload).transpose();
            let parts: Vec<_> = parts.iter().map(|id| Ok(upload(id)?.0)).collect::<Result<_>>()?;
            let context = match context? {
                _ if !parts.is_empty() => ContextSource::Parts(parts),
                Some((blob, _)) => ContextSource::Archive(blob),
                None => ContextSource::None,
            };
            Source::Dockerfile(dockerfile.into(), context)
        }
        _ => return Err(Error::Invalid("give exactly one of image, tar and dockerfile".into())),
    };
    Ok(BuildRequest { key, source, spec: request })
}

/// Checks that the request provides what the Dockerfile needs.
pub fn check_plan(plan: &Plan, request: &BuildSpec) -> anyhow::Result<()> {
    let is_given = |id| request.build_secrets.as_ref().is_some_and(|given| given.contains_key(id));
    for step in plan.steps() {
        for secret in step.action.secrets() {
            let (location, id) = (&step.location, &secret.id);
            anyhow::ensure!(
                !secret.is_required || is_given(id),
                "{location}: it requires the secret {id:?}, which --build-secret gives"
            );
        }
    }
    let count = urls(plan).count();
    anyhow::ensure!(count <= MAX_URLS, "it adds {count} URLs, and the most is {MAX_URLS}");
    Ok(())
}

pub fn check_count(
    host: &Host,
    catalog: &Catalog,
    caller: &Caller,
    key: &TemplateKey,
) -> Result<()> {
    let most = host.config.limits.templates;
    let others = catalog.keys().into_iter().filter(|it| it.tenant == key.tenant && it != key);
    if others.count() >= most {
        let tenant = caller.tenant();
        return Err(Error::Limit(format!(
            "{tenant} has {most} templates, which is limits.templates"
        )));
    }
    Ok(())
}

/// The URLs that the plan downloads, each with its step and its expected checksum.
pub fn urls(plan: &Plan) -> impl Iterator<Item = (&Step, &String, Option<&Digest>)> {
    let copies = plan.steps().filter_map(|step| match &step.action {
        Action::Copy(copy) => Some(copy.sources.iter().map(move |source| (step, source))),
        _ => None,
    });
    copies.flatten().filter_map(|(step, source)| match source {
        dockerfile::Source::Url { url, checksum, .. } => Some((step, url, checksum.as_ref())),
        _ => None,
    })
}

fn within<T: PartialOrd + Display>(
    field: &str,
    value: Option<T>,
    range: RangeInclusive<T>,
) -> Result<()> {
    let (least, most) = (range.start(), range.end());
    require(value.is_none_or(|value| range.contains(&value)), || {
        format!("{field} must be {least} to {most}")
    })
}
