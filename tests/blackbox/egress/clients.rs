//! The tools that agents use work with no set-up, and never hold the token.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use crate::harness::internet::{Internet, shell};
use crate::harness::{host, is_in_the_rig, scan, setting};

#[tokio::test]
async fn curl_pip_and_git_work_and_the_token_is_never_in_the_guest() {
    let internet = Internet::start();
    let daemon = internet.daemon("").await;
    let [token, canary] =
        ["token", "canary"].map(|kind| format!("{kind}-{:032x}", fastrand::u128(..)));
    let encoded = BASE64_STANDARD.encode(format!("git:{token}"));
    fs::write(internet.folder().join("git-credentials"), format!("Basic {encoded}")).unwrap();
    fs::write(internet.folder().join("files/canary"), &canary).unwrap();
    let secret = json!({
        "value": token, "hosts": ["allowed.test"], "basic_user": "git", "placeholder_env": "GIT_TOKEN",
    });
    daemon.store_secret("git", secret).await;
    let allow = ["allowed.test", "other.test", "six.test", "*.wild.test"];
    let id = daemon.sandbox_with(json!({"allow": allow}), &["git"]).await;

    let curl = "head -c 3000000 /dev/urandom > big
        curl -sS http://other.test/ https://other.test/ https://other.test:8443/ https://six.test/ \
            --next --http1.1 https://a.wild.test/ https://a.wild.test/ \
            --next --data-binary @big https://other.test/ \
            --next --http2-prior-knowledge http://six.test/";
    let expected = "other.test got 0 bytes by HTTP/1.1
other.test got 0 bytes by HTTP/2.0
other.test:8443 got 0 bytes by HTTP/1.1
six.test got 0 bytes by HTTP/2.0
a.wild.test got 0 bytes by HTTP/1.1
a.wild.test got 0 bytes by HTTP/1.1
other.test got 3000000 bytes by HTTP/2.0
six.test got 0 bytes by HTTP/2.0";
    assert_eq!(daemon.sh(&id, curl).await, expected);

    let pip = "pip install -q --disable-pip-version-check -i https://other.test/files/simple demo
        python3 -c 'import demo; print(demo.ANSWER)'";
    assert_eq!(daemon.sh(&id, pip).await, "42");

    // A push of over 1 MB is sent in chunks.
    let git =
        "set -e; git clone -q https://allowed.test/repo.git; cd repo; mv ../big .; git add big
        git -c user.name=agent -c user.email=agent@test commit -qm second
        git push -q; git rev-parse HEAD";
    assert_eq!(
        daemon.sh(&id, git).await,
        shell("git -C repo.git rev-parse main", internet.folder())
    );

    let echoes = "echo $GIT_TOKEN; curl -sSi https://allowed.test/echo | grep -i 'echo\\|sent' | tee echo; echo
        curl -sSN wss://allowed.test/socket -o socket & until test -s socket; do sleep 1; done; cat socket
        curl -sS https://allowed.test/files/canary > canary; sync";
    let masked = format!("Basic {}", "*".repeat(encoded.len()));
    let expected =
        format!("kindling-placeholder\nx-echo: {masked}\r\nyou sent {masked}.\n\nhi {masked}");
    assert_eq!(daemon.sh(&id, echoes).await, expected);
    for request in internet.requests() {
        assert_eq!(request.ends_with(&encoded), request.contains(" allowed.test/"), "{request}");
    }

    // The canary came the same way as the echoes, and shows that the scans see.
    let (needles, state) = ([&*canary, &token, &encoded], daemon.state());
    assert_eq!(scan::memory(host::vmms(state)[0], needles), [true, false, false]);
    assert_eq!(
        scan::file(&host::jails(state)[0].join("root/disk.ext4"), needles),
        [true, false, false]
    );
    let files = host::states(state).into_iter().flat_map(|state| fs::read_dir(state).unwrap());
    let files = files.map(|entry| entry.unwrap().path());
    for file in files.filter(|file| file.is_file()).chain([internet.folder().join("daemon.log")]) {
        assert_eq!(scan::file(&file, needles), [false; 3], "{}", file.display());
    }
    let replies = format!("{:?}{:?}", daemon.secrets().await.unwrap(), daemon.records(&[]).await);
    assert!(replies.contains("/repo.git/git-receive-pack") && !replies.contains(&token));
}

/// They are not in `base`, so the guest fetches Debian's from the mock, as one archive.
#[tokio::test]
async fn node_and_chromium_trust_the_gateway() {
    let archive = setting("KINDLING_TEST_BROWSERS");
    if is_in_the_rig("it would take an hour") {
        return;
    }
    let internet = Internet::start();
    let daemon = internet.daemon("").await;
    std::os::unix::fs::symlink(archive, internet.folder().join("files/browsers.tar")).unwrap();
    let id = daemon.sandbox_with(json!({"allow": ["allowed.test"]}), &[]).await;
    daemon
        .sh(&id, "curl -sS http://allowed.test/files/browsers.tar | tar -x --skip-old-files -C /")
        .await;

    let node = "node -e 'fetch(\"https://allowed.test/\").then(r => r.text()).then(console.log)'";
    assert_eq!(daemon.sh(&id, node).await, "allowed.test got 0 bytes by HTTP/1.1");
    let page = "<script>const ask = new XMLHttpRequest(); ask.open('GET', '/', false); ask.send();
        document.write(ask.responseText)</script>";
    fs::write(internet.folder().join("files/page"), page).unwrap();
    // The browser is given no NSS database, so it shows that the policy file is enough.
    for browser in ["HOME=/tmp ./chromium --headless", "./chromium-headless-shell"] {
        let script = format!(
            "cd /usr/lib/chromium; timeout 600 env {browser} --no-sandbox --disable-gpu --no-first-run \
             --disable-background-networking --disable-component-update \
             --dump-dom https://allowed.test/files/page"
        );
        let page = daemon.sh(&id, &script).await;
        assert!(page.contains("allowed.test got 0 bytes by HTTP/2.0"), "{browser}: {page}");
    }
}
