//! Checks a build's request, so that all that can be refused at once is.

use std::fmt::Display;
use std::ops::RangeInclusive;

use kindling_client::model::BuildTemplate;
use kindling_image::{Blob, Digest, Dockerfile, Reference};

use crate::catalog::key_of;
use crate::request::{self, require};
use crate::{Caller, Error, Result, Runtime};

const MAX_NAME_LEN: usize = 64;

pub struct Order {
    pub key: String,
    pub source: Source,
    pub request: BuildTemplate,
}

/// An upload is held open, so it stays whatever becomes of the cache.
pub enum Source {
    Image(Reference),
    Tar(Blob, Digest),
    Dockerfile(Option<Blob>),
    DockerfileWithParts(Vec<Blob>),
}

/// This blocks.
pub fn check(
    runtime: &Runtime,
    caller: &Caller,
    request: BuildTemplate,
    parts: &[String],
) -> Result<Order> {
    let (limits, invalid) =
        (&runtime.config().limits, |error| Error::Invalid(format!("{error:#}")));
    let name = &request.name;
    check_template_name(name)?;
    within("vcpus", request.vcpus, 1..=32)?;
    within("memory_mib", request.memory_mib, 128..=1 << 20)?;
    within("disk_mib", request.disk_mib, 64..=1 << 22)?;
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
    require(
        request.dockerfile.is_some() || request.context.is_none() && request.build_args.is_empty(),
        || "context and build_args are for a dockerfile".into(),
    )?;
    let source = match (&request.image, &request.tar, &request.dockerfile) {
        (Some(image), None, None) => Source::Image(image.parse().map_err(invalid)?),
        (None, Some(id), None) => upload(id).map(|(blob, digest)| Source::Tar(blob, digest))?,
        (None, None, Some(text)) => {
            Dockerfile::parse(text, &request.build_args)
                .map_err(|error| invalid(error.context("the Dockerfile")))?;
            let context: Result<_> = request.context.as_ref().map(upload).transpose();
            let parts: Vec<_> = parts.iter().map(|id| Ok(upload(id)?.0)).collect::<Result<_>>()?;
            match parts.is_empty() {
                true => Source::Dockerfile(context?.map(|(blob, _)| blob)),
                false => Source::DockerfileWithParts(parts),
            }
        }
        _ => return Err(Error::Invalid("give exactly one of image, tar and dockerfile".into())),
    };
    Ok(Order { key: key_of(caller, name), source, request })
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
