//! The size that a request asks for, and the name under which a template is kept at that size.

use crate::journal::Size;
use crate::request::require;
use crate::{Limits, Result};

const MIN_MEMORY_MIB: u32 = 128;
const MIN_DISK_MIB: u32 = 64;

/// What is not given is the template's.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct SizeRequest {
    pub vcpus: Option<u8>,
    pub memory_mib: Option<u32>,
    pub disk_mib: Option<u32>,
}

impl SizeRequest {
    pub fn check(self, limits: &Limits) -> Result<Self> {
        let fields = [
            ("vcpus", self.vcpus.map(u32::from), 1, limits.sandbox_vcpus.into()),
            ("memory_mib", self.memory_mib, MIN_MEMORY_MIB, limits.sandbox_memory_mib),
            ("disk_mib", self.disk_mib, MIN_DISK_MIB, limits.sandbox_disk_mib),
        ];
        for (field, value, least, most) in fields {
            require(value.is_none_or(|value| (least..=most).contains(&value)), || {
                format!("{field} must be {least} to {most}, which is limits.sandbox_{field}")
            })?;
        }
        Ok(self)
    }

    pub fn apply_to(self, size: Size) -> Size {
        Size {
            vcpus: self.vcpus.unwrap_or(size.vcpus),
            memory_mib: self.memory_mib.unwrap_or(size.memory_mib),
            disk_mib: self.disk_mib.unwrap_or(size.disk_mib),
        }
    }
}

/// No template's name has a `+`.
pub fn sized_name(template: &str, Size { vcpus, memory_mib, disk_mib }: Size) -> String {
    format!("{template}+{vcpus}x{memory_mib}x{disk_mib}")
}

/// The template and the size in such a name. Any other name is a template's own.
pub fn split_name(name: &str) -> (&str, Option<SizeRequest>) {
    let sized = name.split_once('+').and_then(|(template, size)| {
        let [vcpus, memory, disk] = size.split('x').collect::<Vec<_>>()[..] else { return None };
        let (vcpus, memory_mib, disk_mib) =
            (vcpus.parse().ok()?, memory.parse().ok()?, disk.parse().ok()?);
        let is_exact = sized_name(template, Size { vcpus, memory_mib, disk_mib }) == name;
        let (vcpus, memory_mib, disk_mib) = (Some(vcpus), Some(memory_mib), Some(disk_mib));
        is_exact.then_some((template, Some(SizeRequest { vcpus, memory_mib, disk_mib })))
    });
    sized.unwrap_or((name, None))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_name_gives_its_size_back_and_has_one_spelling(vcpus: u8, memory_mib: u32, disk_mib: u32) {
            let size = Size { vcpus, memory_mib, disk_mib };
            let name = sized_name("app@acme", size);
            let (template, found) = split_name(&name);
            prop_assert_eq!((template, found.unwrap().apply_to(Size::default())), ("app@acme", size));
            for other in [name.replace('+', "+0"), name.replace('+', "++"), name + "x1"] {
                prop_assert!(split_name(&other) == (&other, None));
            }
        }
    }
}
