use proptest::prelude::*;

use super::*;

const CLEAN: &str = r#"ARG TAG=1
FROM --platform=$BUILDPLATFORM example.com/app:${TAG} AS only
ARG TAG
ARG GIVEN=default UNSET
ENV A="two words" B=\$A C='$A' PATH=/opt/bin:$PATH
ENV OLD $A and ${UNSET:-"more}"}${A:+!}
ENV A=new WAS=$A
LABEL a=b
WORKDIR /srv
WORKDIR ../app/$TAG
USER user:staff
COPY --chown=1:2 --chmod=640 a "b c" .
ADD ["x.tar", "/opt"]
RUN echo $GIVEN \
  && echo '#1'
CMD ["serve"]"#;

fn plan(text: &str) -> Result<(String, Vec<Action>, Defaults)> {
    let file = Dockerfile::parse(text, &[("GIVEN".into(), "given".into())].into())?;
    let base = file.base.clone();
    let (steps, defaults) = file.plan(Defaults::default())?;
    Ok((base, steps.into_iter().map(|step| step.action).collect(), defaults))
}

#[test]
fn variables_folders_and_users_are_followed_as_docker_does() {
    let (base, actions, defaults) = plan(CLEAN).unwrap();
    assert_eq!(base, "example.com/app:1");
    let env: Pairs = defaults.env.into_iter().collect();
    let values = ["A", "B", "C", "OLD", "WAS"].map(|name| &*env[name]);
    assert_eq!(values, ["new", "$A", "$A", "two words and more}!", "two words"]);
    assert!(env["PATH"].starts_with("/opt/bin:/usr/local/sbin:") && !env.contains_key("GIVEN"));
    let [_, _, copy, add, Action::Run { argv, within }] = &actions[..] else {
        panic!("{actions:?}")
    };
    let (sources, to, owner) =
        (vec!["a".into(), "b c".into()], "/app/1/".into(), Some("1:2".into()));
    assert_eq!(*copy, Action::Copy { sources, to, owner, mode: Some(0o640), unpacks: false });
    assert!(matches!(add, Action::Copy { to, unpacks: true, .. } if to == "/opt"));
    assert_eq!(argv, &["/bin/sh", "-c", "echo $GIVEN   && echo '#1'"]);
    assert!(within.env.contains(&("GIVEN".into(), "given".into())));
    assert_eq!(
        (within.workdir.as_deref(), within.user.as_deref()),
        (Some("/app/1"), Some("user:staff"))
    );
}

#[test]
fn what_is_not_supported_is_refused_by_name_and_line() {
    for (line, words) in [
        ("shell [\"bash\"]", "line 3: SHELL: this instruction is not supported"),
        ("ONBUILD RUN x", "line 3: ONBUILD"),
        ("FROM other", "line 3: FROM: a second stage"),
        ("COPY --from=a b c", "line 3: COPY: --from"),
        ("RUN --mount=type=cache x", "line 3: RUN: --mount"),
        ("RUN cat <<EOF\nhello\nEOF", "line 3: RUN: a here-document"),
        ("ADD https://example.com/a /", "line 3: ADD: \"https://example.com/a\" is not a local"),
        ("ENV A=\"open", "line 3: ENV: a \" is missing"),
        ("ENV A=${B%c}", "line 3: ENV: ${B%...} is not supported"),
        (&"ENV A=xx$A$A\n".repeat(40), "bytes"),
    ] {
        let error = format!("{:#}", plan(&format!("FROM a\n\n{line}")).unwrap_err());
        assert!(error.contains(words), "{error}");
    }
    let backtick = plan("# escape=`\nFROM a\nRUN a\\ `\nb").unwrap();
    assert!(matches!(&backtick.1[..], [Action::Run { argv, .. }] if argv[2] == "a\\ b"));
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_file_as_people_save_it_reads_like_a_clean_one(
        bom in "\u{feff}?",
        end in "[ \t]?(\r\n|\n|\r)( *(# a comment \\\\?)?\r?\n){0,2}",
        is_lower: bool,
    ) {
        let line = |line: &str| match line.split_once(' ') {
            Some((name, rest)) if is_lower => format!("{} {rest}{end}", name.to_lowercase()),
            _ => format!("{line}{end}"),
        };
        let saved = bom + &CLEAN.lines().map(line).collect::<String>();
        prop_assert_eq!(plan(&saved).unwrap(), plan(CLEAN).unwrap());
    }

    #[test]
    fn any_instruction_is_planned_or_refused_by_its_line(
        line in "(ENV|ARG|COPY|ADD|RUN|USER|WORKDIR) (--ch(mod|own)=)?[a é=$'\"{}:\\[\\]\\\\+-]{0,16}",
    ) {
        if let Err(error) = plan(&format!("FROM a\n{line}")) {
            prop_assert!(error.to_string().starts_with("line 2: "), "{error:#}");
        }
    }
}
