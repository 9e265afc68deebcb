//! Dockerfiles with several stages, and the rest of BuildKit's syntax.

use std::fs;

use serde_json::json;

use super::images::{Image, Tar, digest};
use super::registry::{BY_PASSWORD, LOGIN, Registry};
use crate::harness::internet::{Internet, shell};
use crate::harness::program::{assert_fails, printed};
use crate::harness::{BARE, Daemon, assert_refused};

const DOCKERFILE: &str = r#"# syntax=docker/dockerfile:1
ARG VERSION=1.22.3
FROM --platform=$BUILDPLATFORM busybox AS build
ARG VERSION TARGETOS TARGETARCH
SHELL ["/bin/sh", "-eu", "-c"]
WORKDIR /out
RUN n=3; echo $((1 <<n)) > shifted
RUN <<END
echo $TARGETOS/$TARGETARCH > platform
END
COPY <<END /out/version
${VERSION%.*} ${VERSION#*.} ${VERSION/22/x} ${UNSET:-default} ${VERSION:+set}
END

FROM busybox AS unneeded
RUN exit 1

FROM scratch AS files
COPY --parents --exclude=**/*.md src/./lib/ /kept/
COPY . /context/

FROM --platform=linux/x86_64 build AS app
COPY --from=files --chown=app / /copied/
COPY --from=127.0.0.1:5001/team/app:one /from-image /out/
COPY --chmod=+x src/tool /out/
COPY --from=build /out/[ps]* last
COPY --chmod=777 src/lib shared
ADD --checksum=CHECKSUM https://allowed.test/files/fetched /out/

FROM unneeded
"#;

const CONTEXT: &str = "mkdir -p src/lib; touch src/lib/a.py src/lib/b.md secrets.env; echo 'echo tool' > src/tool
echo src > .dockerignore; printf 'secrets.env\\r\\nDockerfile*\\r\\n.*ignore\\r\\n' > Dockerfile.dockerignore";

#[tokio::test]
async fn a_target_gets_what_it_copies_and_other_stages_are_not_run() {
    let (internet, registry) = (Internet::start(), Registry::start().await);
    let daemon = internet.daemon("").await;
    daemon.build_busybox().await;
    registry
        .push(&Image::new("amd64", &[Tar::new().file("from-image", "image\n").finish()]), "one");
    let (name, password) = LOGIN.split_once(':').unwrap();
    let logins = json!({"auths": {BY_PASSWORD: {"username": name, "password": password}}});
    fs::write(registry.folder.path().join("config.json"), logins.to_string()).unwrap();
    fs::write(internet.folder().join("files/fetched"), "fetched\n").unwrap();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("Dockerfile");
    shell(CONTEXT, folder.path());
    fs::write(&path, DOCKERFILE.replace("CHECKSUM", &digest(b"fetched\n"))).unwrap();
    let build = |more: &[&str]| {
        let mut command = daemon.kindling(&["template", "build", "app", "--dockerfile"]);
        command.arg(&path).args(more).env("DOCKER_CONFIG", registry.folder.path());
        command
    };

    assert_fails(&mut build(&["--target", "absent"]), 1, "absent");
    assert_fails(&mut build(&["--target", "app", "--allow", "other.test"]), 1, "no rule allows");
    assert_eq!(internet.requests(), [""; 0]);
    printed(&mut build(&["--target", "app", "--allow", "allowed.test"]));
    let survey = "cat shifted platform version from-image fetched last; ./tool; stat -c %a shared
        cd /copied; echo $(find . -type f -user app | sort)";
    let expected = "8\nlinux/amd64\n1.22 22.3 1.x.3 default set\nimage\nfetched\n8\ntool\n777
./context/src/lib/a.py ./context/src/lib/b.md ./context/src/tool ./kept/lib/a.py";
    assert_eq!(daemon.sh(&daemon.sandbox_of("app").await, survey).await, expected);
    assert_fails(&mut build(&[]), 1, "line 16: RUN: it exited with 1");
}

#[tokio::test]
async fn onbuild_runs_in_the_next_build_with_its_context() {
    let (daemon, folder) = (Daemon::start(BARE).await, tempfile::tempdir().unwrap());
    daemon.build_busybox().await;
    let parent = "FROM busybox\nONBUILD COPY given /\nONBUILD RUN cat /given /given > /twice";
    daemon.built(json!({"name": "parent", "dockerfile": parent})).await;
    shell("echo FROM parent > Dockerfile; printf ab > given", folder.path());
    let build = ["template", "build", "child", "--dockerfile", "Dockerfile"];
    printed(daemon.kindling(&build).current_dir(folder.path()));
    assert_eq!(daemon.sh(&daemon.sandbox_of("child").await, "cat /twice").await, "abab");
}

#[tokio::test]
async fn what_is_not_supported_is_refused_by_line_before_the_queue() {
    let daemon = Daemon::start(BARE).await;
    for (line, words) in [
        ("ADD git@git.test:team/app.git /app", "line 2: ADD"),
        ("RUN --mount=type=ssh,required true", "line 2: RUN"),
        ("RUN --mount=type=secret,id=token,required true", "line 2: RUN"),
        ("RUN <<END\nnever closed", "line 2"),
        ("COPY --chmod=u=q a b", "line 2: COPY"),
        ("ENV A=${B!}", "line 2: ENV"),
        ("FROM --platform=linux/arm64 base", "line 2: FROM"),
    ] {
        let request = json!({"name": "app", "dockerfile": format!("FROM base\n{line}")});
        let request = serde_json::from_value(request).unwrap();
        assert_refused(daemon.build_template_with(&request).await, 400, words);
    }
    assert!(daemon.builds().await.unwrap().is_empty());
}
