//! `RUN --mount`: what a step sees, and what is left of it afterwards.

use std::fs;
use std::process::Command;

use crate::harness::program::printed;
use crate::harness::{BARE, Daemon, scan};

const DOCKERFILE: &str = r#"FROM busybox AS other
RUN echo stage > /made

FROM busybox
ARG ROUND
RUN --mount=type=cache,target=/m/cache \
    --mount=type=bind,source=given,target=/m/context \
    --mount=type=bind,from=other,source=/made,target=/m/stage,rw \
    --mount=type=tmpfs,target=/m/tmp \
    --mount=type=secret,id=token \
    --mount=type=secret,id=token,env=TOKEN \
    --mount=type=secret,id=canary,env=CANARY \
    echo $ROUND >> /m/cache/rounds && echo changed >> /m/stage && echo $TOKEN > /m/tmp/copy \
    && cmp /m/tmp/copy /run/secrets/token -n 32 && echo $CANARY > /canary \
    && cat /m/cache/rounds /m/context /m/stage > /seen && stat -c %s:%a /run/secrets/token >> /seen
COPY --from=other /made /
"#;

#[tokio::test]
async fn a_cache_lasts_between_builds_and_a_secret_is_stored_nowhere() {
    let (daemon, folder) = (Daemon::start(BARE).await, tempfile::tempdir().unwrap());
    daemon.build_busybox().await;
    fs::write(folder.path().join("Dockerfile"), DOCKERFILE).unwrap();
    fs::write(folder.path().join("given"), "context\n").unwrap();
    let [token, canary] = [(); 2].map(|()| format!("{:032x}", fastrand::u128(..)));
    let build = |round: u32| {
        let mut command = daemon.kindling(&["template", "build", "app", "--dockerfile=Dockerfile"]);
        command.args(["--build-secret=id=token,env=TOKEN", "--build-secret=id=canary,env=CANARY"]);
        command.arg(format!("--build-arg=ROUND={round}")).current_dir(folder.path());
        printed(command.env("TOKEN", &token).env("CANARY", &canary))
    };
    build(1);
    build(2);
    let id = daemon.sandbox_of("app").await;
    let seen = daemon.sh(&id, "cat /seen /made; test ! -e /m && test ! -e /run/secrets").await;
    assert_eq!(seen, "1\n2\ncontext\nstage\nchanged\n32:400\nstage");

    // The canary was written to the disk on purpose, and shows that the search sees.
    let mut find = Command::new("find");
    find.arg(daemon.state()).args(["-type", "f", "!", "-path", "*/templates/base/*"]);
    let files = printed(&mut find);
    let found: Vec<_> =
        files.lines().map(|it| scan::file(it.as_ref(), [&token, &canary])).collect();
    assert_eq!([0, 1].map(|at| found.iter().any(|file| file[at])), [false, true]);
}
