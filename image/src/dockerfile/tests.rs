use proptest::prelude::*;

use super::*;
use crate::{BuildSettings, Defaults};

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

fn parse(text: &str, target: Option<&str>) -> Result<Dockerfile> {
    Dockerfile::parse(text, &[("GIVEN".into(), "given".into())].into(), target)
}

fn plan(text: &str) -> Result<Plan> {
    parse(text, None)?.plan(|_| Some(ImageConfig::default()))
}

/// The target stage's steps, and its final defaults.
fn actions(text: &str) -> (Vec<Action>, Defaults) {
    let stage = plan(text).unwrap().stages.pop().unwrap();
    (stage.steps.into_iter().map(|step| step.action).collect(), stage.after.defaults)
}

fn run(lines: &str) -> Run {
    match actions(&format!("FROM a\n{lines}")).0.pop() {
        Some(Action::Run(run)) => run,
        other => panic!("{other:?}"),
    }
}

fn copy(lines: &str) -> CopyFiles {
    match actions(&format!("FROM a\n{lines}")).0.pop() {
        Some(Action::Copy(copy)) => copy,
        other => panic!("{other:?}"),
    }
}

fn path(path: &str, unpacks: bool) -> Source {
    Source::Path { path: path.into(), unpacks }
}

#[test]
fn a_short_file_that_stands_for_a_huge_one_is_refused() {
    let start = format!("FROM a\nARG A={} P={}\n", "a".repeat(100_000), "?".repeat(1000));
    for lines in [
        format!("COPY {}/x/\n{}", "<<a ".repeat(1000), "$A\na\n".repeat(1000)),
        format!("COPY {}/x/\n{}", "<<a ".repeat(2000), "a\n".repeat(2000)),
        format!("COPY {}/x/", "$P ".repeat(1000)),
        "WORKDIR $P\n".repeat(1000),
        "RUN true\n".repeat(1000),
    ] {
        let error = format!("{:#}", plan(&format!("{start}{lines}")).err().unwrap());
        assert!(error.contains("too long") || error.contains("over 1024"), "{error}");
    }
}

#[test]
fn a_here_documents_name_opens_no_other() {
    assert_eq!(copy("COPY << 111<<b x\ntext\n111").sources.len(), 2);
}

#[test]
fn git_is_refused_only_in_a_stage_that_is_needed() {
    let git = "FROM a\nADD --keep-git-dir=true https://git.test/a.git /a";
    assert!(plan(git).is_err() && plan(&format!("{git}\nFROM b")).is_ok());
}

#[test]
fn variables_folders_and_users_are_followed_as_docker_does() {
    assert_eq!(plan(CLEAN).unwrap().root(0).0, "example.com/app:1");
    let (actions, defaults) = actions(CLEAN);
    let env: Pairs = defaults.env.into_iter().collect();
    let values = ["A", "B", "C", "OLD", "WAS"].map(|name| &*env[name]);
    assert_eq!(values, ["new", "$A", "$A", "two words and more}!", "two words"]);
    assert!(env["PATH"].starts_with("/opt/bin:/usr/local/sbin:") && !env.contains_key("GIVEN"));
    let [_, _, Action::Copy(copy), Action::Copy(add), Action::Run(run)] = &actions[..] else {
        panic!("{actions:?}")
    };
    let expected = CopyFiles {
        sources: vec![path("a", false), path("b c", false)],
        to: "/app/1/".into(),
        owner: Some("1:2".into()),
        mode: Some("640".into()),
        ..CopyFiles::default()
    };
    assert_eq!(*copy, expected);
    assert_eq!((&add.sources[..], &*add.to), (&[path("x.tar", true)][..], "/opt"));
    assert_eq!(run.argv, ["/bin/sh", "-c", "echo $GIVEN   && echo '#1'"]);
    assert!(run.within.env.contains(&("GIVEN".into(), "given".into())));
    assert_eq!(
        (run.within.workdir.as_deref(), run.within.user.as_deref()),
        (Some("/app/1"), Some("user:staff"))
    );
}

#[test]
fn every_modifier_gives_what_the_reference_says() {
    for (word, expected) in [
        ("${S#f*b}", "arbaz"),
        ("${S##f*b}", "az"),
        ("${S%b*}", "foobar"),
        ("${S%%b*}", "foo"),
        ("${S/ba/fo}", "fooforbaz"),
        ("${S//ba/fo}", "fooforfoz"),
        ("${S#x}${S%?}", "foobarbazfoobarba"),
        ("${V%.*} ${V//./_} ${V#*.}", "1.2 1_2_3 2.3"),
        (r"${P//\//-} ${P%\*}", "a-b* a/b"),
        ("${E-x}|${E:-x}|${E+x}|${E:+x}|${U-x}|${U+x}|${E?}", "|x|x||x||"),
    ] {
        let text = format!("FROM a\nARG S=foobarbaz V=1.2.3 P=a/b* E=\nENV OUT {word}");
        assert_eq!(actions(&text).1.env[0].1, expected, "{word}");
    }
}

#[test]
fn only_the_stages_that_the_target_needs_are_planned() {
    let text = "ARG FLAVOUR=b\nFROM --platform=linux/x86_64 one AS A\nARG KEPT=1\nARG TARGETARCH
        FROM --platform=linux/arm64 two AS unused\nRUN false
        FROM a AS flavour-b\nRUN echo
        FROM three AS last\nCOPY --from=flavour-$FLAVOUR x y\nARG FLAVOUR
        FROM scratch\nARG FLAVOUR\nCOPY --from=flavour-$FLAVOUR x y\nRUN --mount=from=0,dst=/m --mount=from=four,dst=/n x";
    let plan = plan(text).unwrap();
    let roots: Vec<_> = (0..plan.stages.len()).map(|index| plan.root(index).0).collect();
    assert_eq!(roots, ["one", "one", "four", "scratch"]);
    let used = plan.stages[3].steps.iter().flat_map(|step| step.action.stages());
    assert_eq!(used.map(|stage| stage.index).collect::<Vec<_>>(), [1, 0, 2]);
    let Action::Run(inherited) = &plan.stages[1].steps[0].action else { panic!() };
    assert_eq!(
        inherited.within.env,
        [("KEPT", "1"), ("TARGETARCH", "amd64")].map(|(a, b)| (a.into(), b.into()))
    );
    assert!(!plan.reads_context);

    let named = |target| parse(text, Some(target))?.plan(|_| None).map(|plan| plan.unknown);
    assert_eq!(named("Flavour-B").unwrap(), ["one"]);
    assert!(named("unused").unwrap_err().to_string().starts_with("line 5: FROM"));
    assert!(named("none").unwrap_err().to_string().contains("a, unused, flavour-b, last"));
}

#[test]
fn here_documents_are_scripts_programs_and_files() {
    assert_eq!(run("RUN <<EOF\n# kept\n\necho $A \\\nEOF").argv[2], "# kept\n\necho $A \\\n");
    assert_eq!(
        run("SHELL [\"bash\", \"-ec\"]\nRUN <<-'X'\n\techo\n\tX").argv,
        ["bash", "-ec", "echo\n"]
    );
    let two = "cat <<A >a && cat << \"B\" >b\n1\nA\n2\nB";
    assert_eq!(run(&format!("RUN {two}")).argv[2], two);
    let program = run("RUN <<EOF\n#!/usr/bin/python3\nEOF");
    assert_eq!(program.argv, ["/dev/pipes/EOF"]);
    assert_eq!(program.mounts[0].kind, MountKind::Script("#!/usr/bin/python3\n".into()));
    for script in ["echo $((1 <<n))", "((a = (1) << 2))", "cat <<<word", "echo '<<A' \"<<B\" a<<C"]
    {
        assert_eq!(run(&format!("RUN {script}\nLABEL a=b")).argv[2], script);
    }
    let files = copy("ARG V=1\nCOPY a <<one <<'two' /etc/\n'$V' \\$V\none\n$V\ntwo").sources;
    let text = |name: &str, text: &str| Source::Text { name: name.into(), text: text.into() };
    assert_eq!(files, [path("a", false), text("one", "'1' $V\n"), text("two", "$V\n")]);
}

#[test]
fn mounts_have_dockers_defaults() {
    let run =
        run("WORKDIR /w\nRUN --mount=type=cache,target=c,uid=7 --mount=target=. --network=none \\
        --mount=type=tmpfs,dst=/t,size=1.5k --mount=type=secret,id=a/b --mount=type=ssh \\
        --mount=type=secret,id=c,env=C,required --mount=type=bind,src=x,target=\"/x y\",rw true");
    let secret = |id: &str, is_required| Secret { id: id.into(), is_required };
    let permissions = |uid, mode| Permissions { uid, gid: 0, mode };
    let cache =
        MountKind::Cache { id: "/c".into(), seed: None, permissions: permissions(7, 0o755) };
    let expected = [
        ("/run/secrets/b", true, MountKind::Secret(secret("a/b", false), permissions(0, 0o400))),
        ("/t", false, MountKind::Tmpfs { max_bytes: Some(1536) }),
        ("/w", true, MountKind::Bind(None, "/".into())),
        ("/w/c", false, cache),
        ("/x y", false, MountKind::Bind(None, "/x".into())),
    ];
    let expected =
        expected.map(|(at, is_read_only, kind)| Mount { target: at.into(), is_read_only, kind });
    assert_eq!(run.mounts, expected);
    assert_eq!(
        (run.secret_variables, run.has_network),
        (vec![("C".into(), secret("c", true))], false)
    );
}

#[test]
fn onbuild_runs_in_the_child_and_not_in_the_grandchild() {
    let on_build = vec!["RUN from the image".into()];
    let image =
        ImageConfig { for_builds: BuildSettings { shell: None, on_build }, ..Default::default() };
    let text = "FROM a AS b\nONBUILD COPY <<X /x\n1\nX\nFROM b AS c\nFROM c\nONBUILD RUN later";
    let plan = parse(text, None).unwrap().plan(|_| Some(image.clone())).unwrap();
    let titles: Vec<_> = plan.steps().map(|step| &step.title).collect();
    assert_eq!(titles, ["line 1: ONBUILD RUN from the image", "line 5: ONBUILD COPY <<X /x"]);
    assert_eq!(plan.stages[2].after.for_builds.on_build, ["RUN later"]);
}

#[test]
fn what_is_not_supported_is_refused_by_name_and_line_before_any_base_is_known() {
    let many_caches: String = (0..12).map(|n| format!("--mount=type=cache,dst=/{n} ")).collect();
    for (line, words) in [
        ("include other", "line 3: INCLUDE: there is no such instruction"),
        ("ONBUILD FROM x", "line 3: ONBUILD: FROM cannot follow"),
        ("SHELL bash", "line 3: SHELL: it takes a JSON list"),
        ("FROM --platform=linux/arm64 b", "line 3: FROM: the only platform"),
        ("FROM B", "line 3: FROM: \"B\" is not an image's name"),
        (
            "COPY --from=b x y\nFROM a AS b\nCOPY --from=0 x y",
            "line 3: COPY: the stage \"b\" must come",
        ),
        ("COPY --chmod=rw x y", "line 3: COPY: --chmod: \"rw\" is not a mode"),
        ("COPY --exclude=[ x y", "line 3: COPY: --exclude"),
        ("COPY https://example.com/a /", "line 3: COPY: \"https://example.com/a\" is a URL"),
        ("ADD https://example.com/a.git#main /", "line 3: ADD: a git repository"),
        ("ADD --checksum=md5:0 https://example.com/a /", "line 3: ADD: --checksum"),
        ("RUN --device=gpu x", "line 3: RUN: --device is not supported"),
        ("RUN --mount=type=ssh,required x", "line 3: RUN: --mount: an SSH agent"),
        ("RUN --mount=type=tmpfs,dst=/a,uid=1 x", "line 3: RUN: --mount: this type has no option"),
        (&format!("RUN {many_caches} x"), "line 3: RUN: it mounts over 11"),
        ("RUN cat <<EOF\nhello", "line 3: RUN: no line ends the here-document"),
        ("ENV A=\"$HOME", "line 3: ENV: a \" is missing"),
        ("ENV A=${B:1:2}", "line 3: ENV: ${B:1...} is not a modifier"),
        (&format!("ENV A=x\n{}", "ENV A=xx$A$A\n".repeat(40)), "bytes"),
    ] {
        let planned = parse(&format!("FROM a\n\n{line}"), None).and_then(|it| it.plan(|_| None));
        let error = format!("{:#}", planned.err().expect(line));
        assert!(error.starts_with("line ") && error.contains(words), "{error}");
    }
    let from_the_base = parse("FROM a\nENV M=$MODE\nCOPY --chmod=u$M x ${TO:?}", None).unwrap();
    assert!(from_the_base.plan(|_| None).unwrap().reads_context);
    assert_eq!(run("RUN a\\\\\nLABEL b").argv[2], "a\\\\");
    let backtick = actions("# escape=`\nFROM a\nRUN a\\ `\nb").0;
    assert!(matches!(&backtick[..], [Action::Run(run)] if run.argv[2] == "a\\ b"));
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
        prop_assert_eq!(actions(&saved), actions(CLEAN));
    }

    #[test]
    fn any_instruction_is_planned_or_refused_by_its_line(
        line in "(ENV|ARG|COPY|ADD|RUN|USER|WORKDIR|ONBUILD RUN) (--(chmod|chown|from|mount|exclude)=)?\
            (<<|[a1 é=$'\"{}:#%/*,()\\[\\]\\\\+-]){0,16}",
    ) {
        if let Err(error) = plan(&format!("FROM a\n{line}\na\né")) {
            prop_assert!(error.to_string().starts_with("line "), "{error:#}");
        }
    }

    #[test]
    fn a_modifier_gives_what_bash_gives(
        value in "[ab.]{0,6}", modifier in "(#|##|%|%%)[ab.*?]{1,3}|//?[ab.][ab.*?]{0,2}/x?",
    ) {
        let script = format!("V={value}; printf %s \"${{V{modifier}}}\"");
        let expected = std::process::Command::new("bash").args(["-c", &script]).output().unwrap();
        let env = actions(&format!("FROM a\nARG V={value}\nENV OUT=${{V{modifier}}}")).1.env;
        prop_assert_eq!(env[0].1.as_bytes(), expected.stdout);
    }
}
