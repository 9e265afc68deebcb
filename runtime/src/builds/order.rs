//! Checks a build's request, so that all that can be refused at once is.

use std::fmt::Display;
use std::ops::RangeInclusive;

use kindling_image::dockerfile::{Dockerfile, Plan};
use kindling_image::{Blob, Digest, Reference, ignore};
use kindling_model::BuildSpec;

use super::inputs;
use crate::catalog::key_of;
use crate::request::{self, require};
use crate::sizes::SizeRequest;
use crate::{Caller, Error, Result, Runtime};

const MAX_NAME_LEN: usize = 64;

/// Each holds a file open for as long as the build runs.
const MAX_URLS: usize = 128;

pub struct Order {
    pub key: String,
    pub source: Source,
    pub request: BuildSpec,
}

/// An upload is held open, so it stays whatever becomes of the cache.
pub enum Source {
    Image(Reference),
    Tar(Blob, Digest),
    Dockerfile(Box<Dockerfile>, ContextSource),
}

pub enum ContextSource {
    None,
    Archive(Blob),
    /// Each is one of the context's folders.
    Parts(Vec<Blob>),
}

/// This blocks.
pub fn check(
    runtime: &Runtime,
    caller: &Caller,
    request: BuildSpec,
    parts: &[String],
) -> Result<Order> {
    let (limits, invalid) =
        (&runtime.config().limits, |error| Error::Invalid(format!("{error:#}")));
    let name = &request.name;
    check_template_name(name)?;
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
    runtime.check_pool_size(request.pool_size.unwrap_or(0))?;
    request::policy(&request.network, limits)?;
    runtime.check_secrets(caller, &request.secrets)?;
    runtime.workshop.check_store()?;
    check_count(runtime, caller, name)?;

    let upload = |id: &String| {
        let digest = Digest::try_from(id.clone())
            .map_err(|error| invalid(error.context("the upload's id")))?;
        let file = runtime.workshop.store.cache(caller.tenant()).open(digest.hex());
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
    Ok(Order { key: key_of(caller, name), source, request })
}

/// What a Dockerfile needs of its request.
pub fn check_plan(plan: &Plan, request: &BuildSpec) -> anyhow::Result<()> {
    let is_given = |id| request.build_secrets.as_ref().is_some_and(|given| given.contains_key(id));
    for step in plan.steps() {
        for secret in step.action.secrets() {
            let (place, id) = (&step.place, &secret.id);
            anyhow::ensure!(
                !secret.is_required || is_given(id),
                "{place}: it requires the secret {id:?}, which --build-secret gives"
            );
        }
    }
    let count = inputs::urls(plan).count();
    anyhow::ensure!(count <= MAX_URLS, "it adds {count} URLs, and the most is {MAX_URLS}");
    Ok(())
}

pub fn check_template_name(name: &str) -> Result<()> {
    const RULE: &str =
        r#"name must be a small letter or a digit, and up to 63 more of these, "-", "_" or ".""#;
    let is_plain = |byte: u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_' | b'.');
    let begins_well = name.starts_with(char::is_alphanumeric);
    require(name.len() <= MAX_NAME_LEN && name.bytes().all(is_plain) && begins_well, || RULE.into())
}

pub fn check_count(runtime: &Runtime, caller: &Caller, name: &str) -> Result<()> {
    let (all, most) = (runtime.templates(caller), runtime.config().limits.templates);
    if all.iter().filter(|it| it.tenant.as_deref() == caller.horizon() && it.name != name).count()
        >= most
    {
        return Err(Error::Limit(format!(
            "{} has {most} templates, which is limits.templates",
            caller.tenant()
        )));
    }
    Ok(())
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
