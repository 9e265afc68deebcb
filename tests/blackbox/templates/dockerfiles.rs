//! Dockerfiles, whose steps run in a guest behind the gateway.

use std::fs;

use serde_json::json;

use crate::harness::internet::{Internet, shell};
use crate::harness::program::{assert_fails, printed};

/// With a BOM and CRLF added, as a Windows editor saves it.
const DOCKERFILE: &str = r#"arg PARENT=base
from $PARENT
ARG SITE=none
ENV GREETING="hello there" \
    # a comment inside a continuation

    PATH=/app/bin:$PATH
label a=b
EXPOSE 80
run sleep 1000 & mkdir /run/app && curl -sS https://$SITE/ > /fetched \
    && curl -s https://denied.test/ >> /fetched
ADD bundle.tgz /opt
USER user
WORKDIR /app
COPY --chown=user src/ *.txt ./
COPY --chmod=755 tool bin/greet
COPY tool /opt
RUN ["sh", "-c", "greet > built; echo $SITE >> built; ! pgrep sleep"]
CMD ["greet"]
"#;

const CONTEXT: &str = r#"mkdir -p src/lib src/cache; echo 1 > src/lib/a.py; touch src/cache/x secret.txt notes.txt
printf '#!/bin/sh\necho $GREETING, $(id -un) in $PWD\n' > tool; tar czf bundle.tgz --owner 7 src/lib
printf '\357\273\277**/cache\r\n*.txt\r\n!notes.txt\r\n' > .dockerignore"#;

#[tokio::test]
async fn a_dockerfile_is_built_in_a_guest_and_only_changed_steps_run_again() {
    let internet = Internet::start();
    let daemon = internet.daemon("").await;
    daemon.store_secret("key", json!({"value": "hunter2", "hosts": ["allowed.test"]})).await;
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("Dockerfile");
    shell(CONTEXT, folder.path());
    fs::write(&path, format!("\u{feff}{}", DOCKERFILE.replace('\n', "\r\n"))).unwrap();
    let build = || {
        let mut command =
            daemon.kindling(&["template", "build", "app", "--disk-mib", "5120", "--dockerfile"]);
        command.arg(&path).args([
            "--build-arg",
            "SITE=allowed.test",
            "--allow",
            "allowed.test",
            "--secret",
            "key",
        ]);
        command
    };
    printed(&mut build());
    assert_eq!(internet.requests(), ["GET allowed.test/ Bearer hunter2"]);
    let id = daemon.sandbox_of("app").await;
    let survey = "greet; cat built; echo ${SITE:-no argument}; echo $(find . -type f -printf '%p:%u\\n' | sort)
        stat -c %u /opt/src/lib/a.py /opt/tool /run/app; grep -c 'allowed.test got\\|no rule allows' /fetched
        df -BG --output=size / | tail -1 | tr -d ' '";
    let expected = "hello there, user in /app\nhello there, user in /app\nallowed.test\nno argument
./bin/greet:root ./built:user ./lib/a.py:user ./notes.txt:user\n7\n0\n0\n2\n5G";
    assert_eq!(daemon.sh(&id, survey).await, expected);

    shell("touch src/lib/a.py; echo more > secret.txt; echo 'echo again' >> tool", folder.path());
    let log = printed(&mut build());
    let count = |word| log.lines().filter(|line| line.starts_with(word)).count();
    assert_eq!((count("Cached"), count("Running"), internet.requests().len()), (4, 3, 0), "{log}");
    assert!(daemon.sh(&daemon.sandbox_of("app").await, "cat built").await.contains("again"));

    for (line, words) in [
        ("run --device=gpu true", "line 20: RUN: --device"),
        ("COPY secret.txt /", "line 20: COPY: \"secret.txt\" is not in the build's context"),
        ("RUN exit 3", "line 20: RUN: it exited with 3"),
    ] {
        fs::write(&path, format!("{DOCKERFILE}{line}")).unwrap();
        assert_fails(&mut build(), 1, words);
    }
    assert_eq!(daemon.templates().await.unwrap()[0].version, 2);
}
