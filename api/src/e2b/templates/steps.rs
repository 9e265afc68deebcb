//! Translates a build's steps to a Dockerfile. Arguments are quoted, so they cannot inject syntax.

use kindling_model::Pairs;
use serde::Deserialize;
use serde_json::json;

use crate::e2b::envd::DEFAULT_USER;
use crate::e2b::errors::unsupported;
use crate::error::{ApiError, Result};

/// Each copy step holds a file open while its build is queued.
const MAX_COPIES: usize = 128;

/// Adds what E2B's programs expect of an image: the account `user`, with sudo if it is available.
const PROVISION: &str = r#"
if ! grep -q '^user:' /etc/passwd; then
    id=1000
    while cut -d: -f3 /etc/passwd /etc/group | grep -qx $id; do id=$((id + 1)); done
    echo "user:x:$id:$id::/home/user:/bin/bash" >>/etc/passwd
    grep -q '^user:' /etc/group || echo "user:x:$id:" >>/etc/group
    [ ! -e /etc/shadow ] || echo 'user:*:1:0:99999:7:::' >>/etc/shadow
    mkdir -p /home/user && chown $id:$id /home/user
fi
command -v sudo >/dev/null || (apt-get update -qq && apt-get install -qq sudo) >/dev/null 2>&1 ||
    echo 'The image has no sudo, and it could not be installed.'
mkdir -p /etc/sudoers.d && echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user
"#;

/// A Dockerfile line cannot contain line breaks, so they are passed as build arguments.
const LINE_ENDS: [(char, &str); 2] = [('\n', "KINDLING_LF"), ('\r', "KINDLING_CR")];

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Step {
    #[serde(rename = "type")]
    kind: String,
    args: Vec<String>,
    files_hash: Option<String>,
    pub force: bool,
    /// Ignored, since the SDK has uploaded the files again.
    force_upload: Option<bool>,
    /// Ignored, since the SDK has applied it to the upload.
    resolve_symlinks: Option<bool>,
}

#[derive(Default)]
pub struct Plan {
    pub dockerfile: String,
    pub arguments: Pairs,
    /// The names of the files that the steps copy, in order.
    pub uploads: Vec<String>,
}

/// `user` is the base's user. `None` means that the base still has to be provisioned.
pub fn translate(base: &str, user: Option<String>, steps: &[Step]) -> Result<Plan> {
    let (mut plan, mut lines) = (Plan::default(), Vec::new());
    let from = format!("FROM {}", plan.word(base, false));
    if user.is_none() {
        let provision = format!("RUN {}", json!(["/bin/sh", "-ec", PROVISION]));
        lines
            .extend(["USER root", &provision, "USER user", "WORKDIR /home/user"].map(String::from));
    }
    let mut user = user.unwrap_or_else(|| DEFAULT_USER.into());
    for Step { kind, args, files_hash, .. } in steps {
        let run = |script| format!("RUN {}", json!(["/bin/bash", "-l", "-c", script]));
        match (&**kind, &args[..]) {
            ("RUN", [script]) => lines.push(run(script)),
            ("RUN", [script, other]) => {
                let [other, own] =
                    [other, &user].map(|name| format!("USER {}", plan.word(name, false)));
                lines.extend([other, run(script), own]);
            }
            ("USER", [name]) => {
                user = name.clone();
                lines.push(format!("USER {}", plan.word(name, false)));
            }
            ("WORKDIR", [path]) => lines.push(format!("WORKDIR {}", plan.word(path, false))),
            ("ENV", pairs) if !pairs.is_empty() && pairs.len().is_multiple_of(2) => {
                for pair in pairs.chunks(2) {
                    let (name, value) = (plan.word(&pair[0], false), plan.word(&pair[1], true));
                    lines.push(format!("ENV {name}={value}"));
                }
            }
            ("COPY", [from, to, rest @ ..]) if rest.len() <= 2 => {
                let given = |at: usize| rest.get(at).filter(|it| !it.is_empty());
                let files = files_hash
                    .clone()
                    .ok_or_else(|| ApiError::invalid("a COPY has no filesHash"))?;
                lines.push(plan.copy(files, from, to, given(0).unwrap_or(&user), given(1))?);
            }
            _ => {
                return Err(unsupported(format!(
                    "the step {kind:?} with {} arguments",
                    args.len()
                )));
            }
        }
    }
    let declared = plan.arguments.keys().map(|name| format!("ARG {name}"));
    plan.dockerfile =
        [from].into_iter().chain(declared).chain(lines).collect::<Vec<_>>().join("\n");
    Ok(plan)
}

impl Plan {
    /// The upload holds only the files that the pattern matched, so the pattern's parent folder is
    /// copied whole.
    fn copy(
        &mut self,
        files: String,
        from: &str,
        to: &str,
        owner: &str,
        mode: Option<&String>,
    ) -> Result<String> {
        let is_plain =
            |text: &str| text.chars().all(|it| it.is_alphanumeric() || "_-.:".contains(it));
        if !is_plain(owner) || mode.is_some_and(|mode| !is_plain(mode)) {
            return Err(ApiError::invalid("a COPY's user or mode is not valid"));
        }
        if self.uploads.len() == MAX_COPIES {
            return Err(ApiError::invalid(format!(
                "a build may copy {MAX_COPIES} times; copy a folder"
            )));
        }
        let fixed: Vec<_> =
            from.split('/').take_while(|name| !name.contains(['*', '?', '[', '{'])).collect();
        let from = format!("{}/{}", self.uploads.len(), fixed.join("/"));
        self.uploads.push(files);
        let mode = mode.map(|mode| format!(" --chmod={mode}")).unwrap_or_default();
        let words = [self.word(&from, false), self.word(to, false)];
        Ok(format!("COPY --chown={owner}{mode} {}", json!(words)))
    }

    /// Quotes `text` as one word. Variables in it are expanded only if `expands`.
    fn word(&mut self, text: &str, expands: bool) -> String {
        let mut word = String::from('"');
        for it in text.chars() {
            if let Some((_, name)) = LINE_ENDS.iter().find(|(end, _)| *end == it) {
                self.arguments.insert((*name).into(), it.into());
                word += &format!("${{{name}}}");
                continue;
            }
            word.extend((matches!(it, '"' | '\\') || it == '$' && !expands).then_some('\\'));
            word.push(it);
        }
        word + "\""
    }
}

#[cfg(test)]
mod tests {
    use kindling_image::Defaults;
    use kindling_image::dockerfile::{Action, Dockerfile, Source};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn planned(steps: &[(&str, &[&str])]) -> (Vec<Action>, Defaults) {
        let step = |(kind, args): &(&str, &[&str])| Step {
            kind: (*kind).into(),
            args: args.iter().map(|it| (*it).into()).collect(),
            files_hash: Some("hash".into()),
            ..Step::default()
        };
        let steps: Vec<_> = steps.iter().map(step).collect();
        let plan = translate("base", Some("user".into()), &steps).unwrap();
        let parsed = Dockerfile::parse(&plan.dockerfile, &plan.arguments, None).unwrap();
        let stage = parsed.plan(|_| Some(Default::default())).unwrap().stages.remove(0);
        (stage.steps.into_iter().map(|step| step.action).collect(), stage.after.defaults)
    }

    #[test]
    fn a_step_as_another_user_leaves_the_user_as_it_was() {
        let (actions, defaults) = planned(&[("RUN", &["id", "root"]), ("ENV", &["A", "$PATH:/x"])]);
        assert!(
            matches!(&actions[0], Action::Run(run) if run.within.user.as_deref() == Some("root"))
        );
        assert_eq!(defaults.user.as_deref(), Some("user"));
        assert!(defaults.env[0].1.ends_with("/bin:/x"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_text_stays_one_word(text in "x[a-c \"'\\\\$#<=\r\n\té`]{0,20}") {
            let (path, value) = (format!("/{text}"), text.replace('$', ""));
            let (actions, defaults) =
                planned(&[("RUN", &[&text]), ("COPY", &[&text, &path]), ("ENV", &["A", &value]), ("WORKDIR", &[&path])]);
            let [Action::Run(run), Action::Copy(copy), _] = &actions[..] else {
                panic!("{actions:?}");
            };
            let source = Source::Path { path: format!("0/{text}"), unpacks: false };
            prop_assert_eq!((&run.argv[3], &copy.sources[0], &copy.to), (&text, &source, &path));
            prop_assert_eq!((defaults.workdir, &defaults.env[0].1), (Some(path.clone()), &value));
        }
    }
}
