//! MCP, through the official Rust SDK's client.

use std::process::Stdio;

use kindling_client::Client;
use rmcp::model::CallToolRequestParams;
use rmcp::service::RunningService;
use rmcp::transport::StreamableHttpClientTransport;
use rmcp::transport::streamable_http_client::StreamableHttpClientTransportConfig;
use rmcp::{RoleClient, ServiceExt};
use serde_json::{Value, json};
use tokio::net::unix::pipe;

use crate::harness::program::Running;
use crate::harness::{BARE, Daemon, eventually, host};
use crate::tenants::tenant;

struct Agent {
    client: RunningService<RoleClient, ()>,
    _server: Option<Running>,
}

impl Agent {
    async fn over_http(daemon: &Daemon, key: &str) -> Self {
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        let config = StreamableHttpClientTransportConfig::with_uri(format!("{}/mcp", daemon.url()))
            .auth_header(key);
        Self {
            client: ().serve(StreamableHttpClientTransport::from_config(config)).await.unwrap(),
            _server: None,
        }
    }

    async fn over_stdio(daemon: &Daemon, key: &str) -> Self {
        let mut server = daemon
            .kindling(&["mcp"])
            .env("KINDLING_API_KEY", key)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let input = pipe::Sender::from_owned_fd(server.stdin.take().unwrap().into()).unwrap();
        let output = pipe::Receiver::from_owned_fd(server.stdout.take().unwrap().into()).unwrap();
        let _server = Some(Running(server));
        Self { client: ().serve((output, input)).await.unwrap(), _server }
    }

    async fn try_call(&self, tool: &'static str, arguments: Value) -> Result<Value, String> {
        let request =
            CallToolRequestParams::new(tool).with_arguments(arguments.as_object().unwrap().clone());
        let result = self.client.call_tool(request).await.map_err(|error| error.to_string())?;
        let text = json!(result.content)[0]["text"].as_str().unwrap().to_owned();
        if result.is_error == Some(true) {
            Err(text)
        } else {
            Ok(result.structured_content.unwrap_or(text.into()))
        }
    }

    async fn call(&self, tool: &'static str, arguments: Value) -> Value {
        self.try_call(tool, arguments).await.unwrap()
    }

    async fn run(&self, id: &Value, command: &str) -> Value {
        self.call("run_command", json!({"sandbox_id": id, "command": command, "wait_s": 600})).await
    }
}

#[tokio::test]
async fn an_agent_does_a_job_over_http_and_stdio() {
    let daemon = Daemon::start(BARE).await;
    let key = tenant(&daemon, "acme").await.1.key.unwrap();
    let (http, stdio) =
        (Agent::over_http(&daemon, &key).await, Agent::over_stdio(&daemon, &key).await);
    let rival = Agent::over_http(&daemon, &tenant(&daemon, "rival").await.1.key.unwrap()).await;
    for agent in [http, stdio] {
        assert_eq!(agent.client.list_all_tools().await.unwrap().len(), 13);
        let id =
            &agent.call("create_sandbox", json!({"env": {"WHO": "world"}})).await["sandbox_id"];
        let file = json!({"sandbox_id": id, "path": "app/greet.sh"});
        agent.call("write_file", json!({"sandbox_id": id, "path": "app/greet.sh", "content": "echo héllo $WHO; exit 3"})).await;
        let failed = agent.run(id, "sh app/greet.sh").await;
        assert_eq!((&failed["stdout"], &failed["exit_code"]), (&json!("héllo world\n"), &json!(3)));

        let checkpoint = agent.call("create_checkpoint", json!({"sandbox_id": id})).await;
        agent.run(id, "sed -i 's/; exit 3//' app/greet.sh").await;
        let fork = &agent.call("fork_sandbox", json!({"sandbox_id": id})).await["sandboxes"][0]["sandbox_id"];
        agent.call("restore_checkpoint", checkpoint.clone()).await;
        agent
            .call("delete_checkpoint", json!({"checkpoint_id": checkpoint["checkpoint_id"]}))
            .await;
        eventually(0, async || daemon.checkpoints(None).await.unwrap().len()).await;
        assert_eq!(
            agent.call("read_file", file.clone()).await["content"],
            "echo héllo $WHO; exit 3"
        );
        assert_eq!(agent.run(fork, "sh app/greet.sh").await["exit_code"], 0);
        let link = agent.call("expose_port", json!({"sandbox_id": id, "port": 8000})).await;
        assert!(link["url"].as_str().unwrap().contains("8000"));

        assert!(
            rival.try_call("read_file", file).await.unwrap_err().contains("there is no sandbox")
        );
        assert_eq!(rival.call("list_sandboxes", json!({})).await["sandboxes"], json!([]));
        assert!(
            agent
                .try_call("run_command", json!({"sandbox_id": id, "comand": "ls"}))
                .await
                .unwrap_err()
                .contains("comand")
        );
        for id in [id, fork] {
            agent.call("delete_sandbox", json!({"sandbox_id": id})).await;
        }
        assert_eq!(agent.call("list_sandboxes", json!({})).await["sandboxes"], json!([]));
    }
    for stranger in [Client::keyless(&daemon.url()), Client::new(&daemon.url(), "wrong")] {
        assert_eq!(stranger.unwrap().send("POST", "/mcp", &[], "{}").await.unwrap().status, 401);
    }
}

#[tokio::test]
async fn a_call_returns_in_time_and_says_what_it_has_cut() {
    let daemon = Daemon::start(BARE).await;
    let agent = Agent::over_http(&daemon, &daemon.key()).await;
    let id = &agent.call("create_sandbox", json!({})).await["sandbox_id"];

    let script = "echo early; until test -e go; do sleep 0.1; done; echo late; sleep 9999";
    let mut last =
        agent.call("run_command", json!({"sandbox_id": id, "command": script, "wait_s": 1})).await;
    assert!(
        last["running"] == true && last["notes"][0].as_str().unwrap().contains("read_output"),
        "{last}"
    );
    let (mut output, command) =
        (last["stdout"].as_str().unwrap().to_owned(), last["command_id"].clone());
    for expected in ["early\n", "early\nlate\n"] {
        let read_on = async || {
            last = agent.call("read_output", json!({"sandbox_id": id, "command_id": command, "cursor": last["cursor"], "wait_s": 0})).await;
            output += last["stdout"].as_str().unwrap();
            output.clone()
        };
        eventually(expected.to_owned(), read_on).await;
        agent.run(id, "touch go").await;
    }
    agent.call("kill_command", json!({"sandbox_id": id, "command_id": command})).await;
    let end = agent
        .call("read_output", json!({"sandbox_id": id, "command_id": command, "wait_s": 600}))
        .await;
    assert_eq!(
        (&end["exit_code"], &end["notes"]),
        (&json!(137), &json!(["The command was killed by signal 9."]))
    );

    let before = host::resident_mib(daemon.pid());
    let flood = agent.run(id, "echo first; yes 0123456789012345678901234567890123456789 | head -c 100000000; echo last").await;
    let text = flood["stdout"].as_str().unwrap();
    assert!(text.starts_with("first\n") && text.ends_with("last\n") && flood["truncated"] == true);
    assert!(
        text.contains(&format!("[... {} bytes were cut here ...]", 100_000_011 - (16 << 10)))
            && text.len() < 17 << 10
    );

    agent
        .run(id, "yes é | head -c 90000 > big; truncate -s 1G big; printf '\\377end' >> big")
        .await;
    let start =
        agent.call("read_file", json!({"sandbox_id": id, "path": "big", "max_bytes": 1000})).await;
    assert_eq!(
        (&start["content"], &start["next_offset"]),
        (&json!("é\n".repeat(333)), &json!(999))
    );
    assert!(
        start["note"].as_str().unwrap().contains("cut") && start["size_bytes"] == (1 << 30) + 4
    );
    let end =
        agent.call("read_file", json!({"sandbox_id": id, "path": "big", "offset": 1 << 30})).await;
    assert_eq!(
        (&end["content"], &end["encoding"], &end["truncated"]),
        (&json!("/2VuZA=="), &json!("base64"), &json!(false))
    );
    let grown = host::resident_mib(daemon.pid()).saturating_sub(before);
    assert!(grown < 32, "the daemon has grown by {grown} MiB");
}
