//! An agent's job, from end to end.

use std::fs;
use std::process::Command;

use kindling_client::model::RunCommand;

use crate::harness::internet::shell;
use crate::harness::program::printed;
use crate::harness::{BARE, Daemon, eventually, is_in_the_rig};

const PROJECT: [(&str, &str); 3] = [
    ("total.py", "def total(prices):\n    return sum(prices[1:])\n"),
    (
        "test_total.py",
        "import unittest, total\nclass Test(unittest.TestCase):\n    def test(self): self.assertEqual(total.total([40, 2]), 42)\n",
    ),
    (
        "serve.py",
        "import total\nfrom wsgiref.simple_server import make_server\n\
      def app(_, start): start('200 OK', []); return [b'%d' % total.total([1, 2, 3])]\n\
      make_server('127.0.0.1', 8000, app).serve_forever()\n",
    ),
];

#[tokio::test]
async fn an_agent_fixes_commits_serves_and_hands_back_a_project() {
    let daemon = Daemon::start(BARE).await;
    let (id, folder) = (daemon.new_sandbox().await, tempfile::tempdir().unwrap());
    PROJECT.into_iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
    let (here, there) = (folder.path().to_str().unwrap(), format!("{id}:/app"));
    printed(&mut daemon.kindling(&["cp", here, &there]));
    let within = |script| RunCommand { cwd: Some("/app".into()), ..RunCommand::shell(script) };
    let failed = daemon.exec(&id, &within("python3 -B -m unittest")).await.unwrap();
    assert!(failed.exit.exit_code == 1 && failed.stderr.contains("2 != 42"), "{failed:?}");

    let source = String::from_utf8(daemon.fetch(&id, "/app/total.py").await).unwrap();
    daemon.put(&id, "/app/total.py", source.replace("[1:]", "")).await;
    let commit = "cd /app && python3 -B -m unittest && git init -q -b main && git add . && \
                  git -c user.name=agent -c user.email=agent@test commit -qm 'Count the first price'";
    daemon.sh(&id, commit).await;
    daemon.start(&id, &within("python3 -B serve.py")).await.unwrap();
    let path = format!("/v1/sandboxes/{id}/ports/8000/");
    let page = async || daemon.send("GET", &path, &[], "").await.unwrap().bytes().await.unwrap();
    eventually(b"6".to_vec(), page).await;

    printed(&mut daemon.kindling(&["cp", &there, &format!("{here}/result")]));
    let check =
        "cd result && git fsck && git status --short && git log --format=%s && tail -1 total.py";
    assert_eq!(shell(check, folder.path()), "Count the first price\n    return sum(prices)");
}

#[tokio::test]
async fn the_example_program_runs() {
    if is_in_the_rig("it has no Python outside the guests") {
        return;
    }
    let daemon = Daemon::start(BARE).await;
    let mut python = Command::new("python3");
    python.args(["-c", include_str!("../../../examples/agent.py")]);
    python.envs([
        ("KINDLING_URL", daemon.url()),
        ("KINDLING_API_KEY", daemon.key()),
        ("no_proxy", "*".into()),
    ]);
    assert_eq!(printed(&mut python), "exit code: 0\nfile: <h1>42</h1>\nserved: <h1>42</h1>");
}
