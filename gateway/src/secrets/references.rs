//! A header rule's text, in which `${e2b.secrets.NAME}` stands for one of the tenant's stored values.

use std::sync::Arc;

use hyper::header::HeaderValue;

use super::{Scope, Secret, Vault};

const OPENING: &str = "${e2b.secrets.";

impl Vault {
    /// What a secret's header is set to, and the stored values that went into it.
    pub(crate) fn header_value(
        &self,
        secret: &Secret,
    ) -> Result<(HeaderValue, Vec<Arc<Secret>>), String> {
        let Some(tenant) = secret.tenant.clone().filter(|_| secret.is_header_rule()) else {
            return Ok((secret.header.1.clone(), Vec::new()));
        };
        let (scope, mut used) = (Scope::Tenant(tenant), Vec::new());
        let text = expand(&secret.value, |name| {
            // A rule must not send a secret that has hosts to another host.
            let stored = self.get(&scope, &name.to_lowercase()).filter(|it| it.is_stored_value());
            let missing = || format!("its rule needs the secret {name:?}, which does not exist");
            stored.ok_or_else(missing).map(|it| used.push_mut(it).value.clone())
        })?;
        let mut value = HeaderValue::try_from(text).map_err(|error| error.to_string())?;
        value.set_sensitive(true);
        Ok((value, used))
    }
}

/// Replaces each reference with what `value_of` gives for its name. Values are not searched again.
pub fn expand<E>(
    text: &str,
    mut value_of: impl FnMut(&str) -> Result<String, E>,
) -> Result<String, E> {
    let (mut expanded, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once(OPENING)
        && let Some((name, after)) = after.split_once('}')
    {
        expanded = expanded + before + &value_of(name)?;
        rest = after;
    }
    Ok(expanded + rest)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn only_the_rules_own_references_are_replaced(before in "[a ${}.]*", name in "[a-z]+", after in "[a ${}.]*") {
            let (text, value) = (format!("{before}{OPENING}{name}}}{after}"), format!("{OPENING}other}}"));
            let expanded = expand(&text, |own| if own == name { Ok(value.clone()) } else { Err(()) });
            prop_assert_eq!(expanded, Ok(format!("{before}{value}{after}")));
            let unclosed = format!("{before}{OPENING}{name}");
            prop_assert_eq!(expand(&unclosed, |_| Err(())), Ok(unclosed));
        }
    }
}
