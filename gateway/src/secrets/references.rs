//! A header rule's text, in which `${e2b.secrets.NAME}` stands for one of the tenant's stored values.

const OPENING: &str = "${e2b.secrets.";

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
