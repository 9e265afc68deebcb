//! Finds the ways in which a secret is less restricted than the one that it replaced.

use kindling_client::model::Secret;

/// Returns one phrase for each loosened or dropped setting.
pub fn widenings(old: &Secret, new: &Secret) -> Vec<String> {
    let added = |old: &[String], new: &[String]| -> Vec<String> {
        new.iter().filter(|it| !old.contains(it)).map(|it| format!("{it:?}")).collect()
    };
    let mut found: Vec<_> =
        added(&old.hosts, &new.hosts).iter().map(|host| format!("it now goes to {host}")).collect();
    if let (Some(old), Some(new)) = (&old.methods, &new.methods) {
        found.extend(added(old, new).iter().map(|method| format!("it now covers {method}")));
    }
    if let (Some(old), Some(new)) = (&old.path_prefix, &new.path_prefix)
        && !format!("{new}/").starts_with(&format!("{}/", old.trim_end_matches('/')))
    {
        found.push(format!("--path-prefix was {old:?}, and is now {new:?}"));
    }
    if let Some((old, new)) = old.rate_per_min.zip(new.rate_per_min).filter(|(old, new)| new > old)
    {
        found.push(format!("--rate-per-min rose from {old} to {new}"));
    }
    for ((flag, before), (_, after)) in
        optional_settings(old).into_iter().zip(optional_settings(new))
    {
        found.extend(before.filter(|_| after.is_none()).map(|it| format!("{flag} {it:?} is gone")));
    }
    found
}

fn optional_settings(secret: &Secret) -> [(&'static str, Option<String>); 5] {
    [
        ("--path-prefix", secret.path_prefix.clone()),
        ("--method", secret.methods.as_ref().map(|methods| methods.join(","))),
        ("--rate-per-min", secret.rate_per_min.map(|most| most.to_string())),
        ("--basic-user", secret.basic_user.clone()),
        ("--placeholder-env", secret.placeholder_env.clone()),
    ]
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn secret(changes: Value) -> Secret {
        let mut fields = json!({
            "name": "s", "scope": "installation", "header": "Authorization", "basic_user": "git",
            "hosts": ["a.test", "b.test"], "methods": ["GET", "HEAD"], "path_prefix": "/org/repo",
            "rate_per_min": 10, "updated_at": "2030-01-01T00:00:00Z",
        });
        fields.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        serde_json::from_value(fields).unwrap()
    }

    #[test]
    fn each_widening_is_named_and_no_narrowing_is() {
        let found = |changes| widenings(&secret(json!({})), &secret(changes)).join("; ");
        for (changes, words) in [
            (json!({"hosts": ["c.test"]}), "c.test"),
            (json!({"methods": ["POST"]}), "POST"),
            (json!({"methods": null}), "--method"),
            (json!({"path_prefix": "/org/repo2"}), "--path-prefix"),
            (json!({"path_prefix": null}), "--path-prefix"),
            (json!({"rate_per_min": 11}), "--rate-per-min"),
            (json!({"basic_user": null}), "--basic-user"),
        ] {
            assert!(found(changes).contains(words), "{words}");
        }
        let narrower = json!({
            "hosts": ["a.test"], "methods": ["GET"], "path_prefix": "/org/repo/x", "rate_per_min": 9,
        });
        assert_eq!(found(narrower), "");
    }
}
