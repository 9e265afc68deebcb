//! The names of tenants, templates and pools. Only this module reads or writes `NAME@TENANT+SIZE`.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::api::DEFAULT_TEMPLATE;

const MAX_LEN: usize = 64;
const ADMIN: &str = "admin";

#[derive(Debug, thiserror::Error)]
pub enum InvalidName {
    #[error(r#"a tenant's name is 1 to {MAX_LEN} small letters, digits, "-" or "_""#)]
    Tenant,
    #[error(
        r#"name must be a small letter or a digit, and up to 63 more of these, "-", "_" or ".""#
    )]
    Template,
    #[error("a size is written VCPUSxMEMORY_MIBxDISK_MIB")]
    Size,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TenantName(Arc<str>);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TemplateName(Arc<str>);

/// Identifies a template on a host: `NAME` for a shared one, and `NAME@TENANT` for a tenant's own.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TemplateKey {
    pub name: TemplateName,
    pub tenant: Option<TenantName>,
}

/// Identifies a pool, and its snapshot in the store: a template's key, followed by `+SIZE` if the
/// size is not the template's own.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PoolName {
    pub template: TemplateKey,
    pub size: Option<Size>,
}

/// A sandbox's vCPUs, memory and disk. The journal stores it with these field names.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Size {
    pub vcpus: u8,
    pub memory_mib: u32,
    pub disk_mib: u32,
}

impl TenantName {
    /// The tenant of the admin key.
    pub fn admin() -> Self {
        Self(ADMIN.into())
    }

    pub fn is_admin(&self) -> bool {
        self.as_str() == ADMIN
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TemplateKey {
    /// The template that `kindling setup` builds.
    pub fn default_template() -> Self {
        Self { name: TemplateName(DEFAULT_TEMPLATE.into()), tenant: None }
    }

    pub fn is_default(&self) -> bool {
        self.tenant.is_none() && &*self.name.0 == DEFAULT_TEMPLATE
    }
}

impl From<TemplateKey> for PoolName {
    fn from(template: TemplateKey) -> Self {
        Self { template, size: None }
    }
}

fn is_name(text: &str, punctuation: &[u8]) -> bool {
    let is_allowed = |byte: u8| {
        byte.is_ascii_lowercase() || byte.is_ascii_digit() || punctuation.contains(&byte)
    };
    (1..=MAX_LEN).contains(&text.len()) && text.bytes().all(is_allowed)
}

impl FromStr for TenantName {
    type Err = InvalidName;

    fn from_str(text: &str) -> Result<Self, InvalidName> {
        is_name(text, b"-_").then(|| Self(text.into())).ok_or(InvalidName::Tenant)
    }
}

impl FromStr for TemplateName {
    type Err = InvalidName;

    fn from_str(text: &str) -> Result<Self, InvalidName> {
        let is_valid = is_name(text, b"-_.") && text.starts_with(char::is_alphanumeric);
        is_valid.then(|| Self(text.into())).ok_or(InvalidName::Template)
    }
}

impl FromStr for TemplateKey {
    type Err = InvalidName;

    fn from_str(text: &str) -> Result<Self, InvalidName> {
        let (name, tenant) = split_suffix(text, '@')?;
        Ok(Self { name, tenant })
    }
}

impl FromStr for PoolName {
    type Err = InvalidName;

    fn from_str(text: &str) -> Result<Self, InvalidName> {
        let (template, size) = split_suffix(text, '+')?;
        Ok(Self { template, size })
    }
}

fn split_suffix<A, B>(text: &str, separator: char) -> Result<(A, Option<B>), InvalidName>
where
    A: FromStr<Err = InvalidName>,
    B: FromStr<Err = InvalidName>,
{
    match text.split_once(separator) {
        Some((start, suffix)) => Ok((start.parse()?, Some(suffix.parse()?))),
        None => Ok((text.parse()?, None)),
    }
}

impl FromStr for Size {
    type Err = InvalidName;

    fn from_str(text: &str) -> Result<Self, InvalidName> {
        let parse = || {
            let (vcpus, rest) = text.split_once('x')?;
            let (memory_mib, disk_mib) = rest.split_once('x')?;
            Some(Self {
                vcpus: vcpus.parse().ok()?,
                memory_mib: memory_mib.parse().ok()?,
                disk_mib: disk_mib.parse().ok()?,
            })
        };
        // A size is part of a directory's name, so it has one spelling.
        parse().filter(|size| size.to_string() == text).ok_or(InvalidName::Size)
    }
}

impl Serialize for TenantName {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for TenantName {
    fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        String::deserialize(from)?.parse().map_err(serde::de::Error::custom)
    }
}

impl fmt::Display for TenantName {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.0)
    }
}

impl fmt::Display for TemplateName {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.0)
    }
}

impl fmt::Display for TemplateKey {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}", self.name)?;
        self.tenant.iter().try_for_each(|tenant| write!(out, "@{tenant}"))
    }
}

impl fmt::Display for PoolName {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}", self.template)?;
        self.size.iter().try_for_each(|size| write!(out, "+{size}"))
    }
}

impl fmt::Display for Size {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}x{}x{}", self.vcpus, self.memory_mib, self.disk_mib)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn no_name_can_leave_its_directory() {
        for text in ["", ".", "..", "../base", "a/b", ".1", "a@", "@a", "a@b@c", "a@..", "a+"] {
            assert!(text.parse::<PoolName>().is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_pools_name_gives_its_parts_back(vcpus: u8, memory_mib: u32, disk_mib: u32) {
            let size = Size { vcpus, memory_mib, disk_mib };
            let PoolName { template, size: found } = format!("app@acme+{size}").parse().unwrap();
            prop_assert_eq!((template.name.to_string(), found), ("app".into(), Some(size)));
            prop_assert_eq!(template.tenant, "acme".parse().ok());
        }

        #[test]
        fn a_name_has_one_spelling(text in "[a.A]{0,2}(@[a_]{0,2})?(\\+[+0]?[0-9]x[0-9]{1,2}x1(x1)?)?") {
            if let Ok(name) = text.parse::<PoolName>() {
                prop_assert_eq!(name.to_string(), text);
            }
        }
    }
}
