//! Ids: a prefix that tells the kind, and 16 hexadecimal digits.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Nothing has this id. Text that is not an id at all gives the same error.
#[derive(Debug, thiserror::Error)]
#[error("there is no {kind} {text:?}")]
pub struct UnknownId {
    kind: &'static str,
    text: String,
}

macro_rules! id {
    ($(#[$doc:meta])* $name:ident, $prefix:literal, $kind:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(u64);

        impl $name {
            pub fn from_bytes(bytes: [u8; 8]) -> Self {
                Self(u64::from_be_bytes(bytes))
            }

            pub fn unknown(self) -> UnknownId {
                UnknownId { kind: $kind, text: self.to_string() }
            }
        }

        impl FromStr for $name {
            type Err = UnknownId;

            fn from_str(text: &str) -> Result<Self, UnknownId> {
                let number = text.strip_prefix($prefix).and_then(parse_digits);
                number.map(Self).ok_or_else(|| UnknownId { kind: $kind, text: text.into() })
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
                write!(out, concat!($prefix, "{:016x}"), self.0)
            }
        }

        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
                to.collect_str(self)
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                String::deserialize(from)?.parse().map_err(serde::de::Error::custom)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
                fmt::Display::fmt(self, out)
            }
        }
    };
}

id!(SandboxId, "sb-", "sandbox");
id!(BuildId, "build-", "build");
id!(VolumeId, "vol-", "volume");
id!(
    /// Names a sandbox's snapshot in the store. A checkpoint's id is its snapshot's id.
    SnapshotId,
    "cp-",
    "checkpoint"
);

impl SandboxId {
    /// E2B's form has no hyphen, since in a host name one sets off the port.
    pub fn e2b_form(self) -> String {
        format!("sb{:016x}", self.0)
    }

    /// Takes the native form or E2B's.
    pub fn from_either_form(text: &str) -> Result<Self, UnknownId> {
        text.strip_prefix("sb").and_then(parse_digits).map(Self).map_or_else(|| text.parse(), Ok)
    }

    /// The native form of an id. Other text stays.
    pub fn to_native_form(text: &str) -> String {
        Self::from_either_form(text).map_or_else(|_| text.into(), |id| id.to_string())
    }
}

fn parse_digits(digits: &str) -> Option<u64> {
    let is_digit = |byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
    let is_well_formed = digits.len() == 16 && digits.bytes().all(is_digit);
    u64::from_str_radix(digits, 16).ok().filter(|_| is_well_formed)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn an_id_is_read_back(bytes: [u8; 8]) {
            let id = SandboxId::from_bytes(bytes);
            prop_assert_eq!(id.to_string().parse::<SandboxId>().unwrap(), id);
            prop_assert!(id.to_string().parse::<SnapshotId>().is_err());
            prop_assert_eq!(SandboxId::from_either_form(&id.e2b_form()).unwrap(), id);
            prop_assert_eq!(SandboxId::to_native_form(&id.e2b_form()), id.to_string());
        }

        #[test]
        fn an_id_has_one_spelling(text in "sb-[+0]?[0-9a-fA]{15,16}") {
            match text.parse::<SandboxId>() {
                Ok(id) => prop_assert_eq!(id.to_string(), text),
                Err(error) => prop_assert_eq!(error.to_string(), format!("there is no sandbox {text:?}")),
            }
        }
    }
}
