//! A real project, MarkupSafe, is compiled in one stage, installed in another, and tested.

use serde_json::json;

use super::{build_preset, fetched, stocked_daemon};
use crate::harness::internet::{Internet, shell};
use crate::harness::program::printed;

/// pytest needs `packaging`, and pip installs a newer one than Debian's own in `base`.
const DOCKERFILE: &str = r#"FROM coding AS build
ENV PIP_NO_INDEX=1 PIP_FIND_LINKS=https://allowed.test/files/links PIP_NO_COMPILE=1
ADD --unpack https://allowed.test/files/markupsafe-3.0.2.tar.gz /src
RUN --mount=type=cache,target=/root/.cache/pip \
    pip wheel --wheel-dir /wheels /src/markupsafe-3.0.2 pytest

FROM base
RUN --mount=from=build,source=/wheels,target=/wheels pip install --no-compile --no-index /wheels/*
COPY --from=build --chown=user /src/*/tests /app/tests
USER user
WORKDIR /app
"#;

#[tokio::test]
async fn a_projects_tests_pass_in_a_multi_stage_template_at_another_size() {
    let internet = Internet::start();
    let list = format!(
        r#"cp '{}'/* .; for file in *.whl; do echo "<a href='$file'>$file</a>"; done > links"#,
        fetched("files").display()
    );
    shell(&list, &internet.folder().join("files"));
    let daemon = stocked_daemon(&internet).await;
    build_preset(&daemon, "coding");
    let tools =
        "node -p '6 * 7'; type gcc g++ make npm > /dev/null; python3 -m venv --without-pip v";
    assert_eq!(
        printed(&mut daemon.kindling(&["run", "-t", "coding", "--", "sh", "-ec", tools])),
        "42"
    );

    let network = json!({"allow": ["allowed.test"]});
    daemon.built(json!({"name": "app", "dockerfile": DOCKERFILE, "network": network})).await;
    let test = "! type gcc && python3 -c 'import markupsafe._speedups' && free -m && pytest -q";
    let run = ["run", "-t", "app", "--memory-mib=768", "--disk-mib=8192", "--", "sh", "-c", test];
    let output = printed(&mut daemon.kindling(&run));
    let memory_mib = output.split("Mem:").nth(1).unwrap().split_whitespace().next().unwrap();
    assert!((640..768).contains(&memory_mib.parse().unwrap()), "{output}");
    assert!(output.lines().last().unwrap().starts_with("78 passed in"), "{output}");
}
