//! The list of tools. Their comments are the descriptions that a model reads.

use std::sync::LazyLock;

use kindling_client::Client;
use rmcp::handler::server::router::tool::ToolRouter;
use rmcp::handler::server::tool::ToolCallContext;
use rmcp::handler::server::wrapper::Parameters;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, Implementation, ServerCapabilities, ServerConfig,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, Json, RoleServer, ServerHandler, tool, tool_handler, tool_router};

use crate::{commands, files, sandboxes};

const INSTRUCTIONS: &str = "Each sandbox is a private Linux VM in which any code is safe to run. Call \
    create_sandbox once, pass its sandbox_id to the other tools, and call delete_sandbox at the end.";

static ROUTER: LazyLock<ToolRouter<Tools>> = LazyLock::new(Tools::tool_router);

#[derive(Clone)]
pub struct Tools(pub Client);

/// An error is a result too, so that the model reads it.
fn outcome<T>(result: anyhow::Result<T>) -> Result<Json<T>, String> {
    result.map(Json).map_err(explain)
}

fn explain(error: anyhow::Error) -> String {
    format!("{error:#}")
}

#[tool_router]
impl Tools {
    /// Create a sandbox: a Linux VM with its own files and processes. Returns its sandbox_id.
    #[tool(annotations(destructive_hint = false))]
    async fn create_sandbox(
        &self,
        Parameters(request): Parameters<sandboxes::Create>,
    ) -> Result<Json<sandboxes::Sandbox>, String> {
        outcome(sandboxes::create(&self.0, request).await)
    }

    /// List your sandboxes, oldest first.
    #[tool(annotations(read_only_hint = true))]
    async fn list_sandboxes(
        &self,
        Parameters(request): Parameters<sandboxes::Page>,
    ) -> Result<Json<sandboxes::Sandboxes>, String> {
        outcome(sandboxes::list(&self.0, request).await)
    }

    /// Delete a sandbox with its files and processes. Its checkpoints stay.
    #[tool]
    async fn delete_sandbox(
        &self,
        Parameters(request): Parameters<sandboxes::One>,
    ) -> Result<String, String> {
        sandboxes::delete(&self.0, request).await.map_err(explain)
    }

    /// Run a shell command in a sandbox. If it outlasts wait_s, it goes on, and the result has its output so far and a command_id for read_output. Long output is cut in the middle, with a mark.
    #[tool]
    async fn run_command(
        &self,
        Parameters(request): Parameters<commands::Run>,
    ) -> Result<Json<commands::Output>, String> {
        outcome(commands::run(&self.0, request).await)
    }

    /// Wait for a command that is still running, and get its further output and its exit code.
    #[tool(annotations(read_only_hint = true))]
    async fn read_output(
        &self,
        Parameters(request): Parameters<commands::Read>,
    ) -> Result<Json<commands::Output>, String> {
        outcome(commands::read(&self.0, request).await)
    }

    /// Stop a command that is still running.
    #[tool]
    async fn kill_command(
        &self,
        Parameters(request): Parameters<commands::Kill>,
    ) -> Result<String, String> {
        commands::kill(&self.0, request).await.map_err(explain)
    }

    /// Read a file in a sandbox. A long file comes in parts, and the result says where the next one begins.
    #[tool(annotations(read_only_hint = true))]
    async fn read_file(
        &self,
        Parameters(request): Parameters<files::Read>,
    ) -> Result<Json<files::Content>, String> {
        outcome(files::read(&self.0, request).await)
    }

    /// Create or replace a file in a sandbox. Missing directories are made.
    #[tool]
    async fn write_file(
        &self,
        Parameters(request): Parameters<files::Write>,
    ) -> Result<Json<files::Written>, String> {
        outcome(files::write(&self.0, request).await)
    }

    /// Get a URL that opens a web server in a sandbox, for anyone who has the URL.
    #[tool(annotations(destructive_hint = false))]
    async fn expose_port(
        &self,
        Parameters(request): Parameters<sandboxes::Expose>,
    ) -> Result<Json<sandboxes::Link>, String> {
        outcome(sandboxes::expose(&self.0, request).await)
    }

    /// Save a sandbox's files, memory and processes, such as before a risky step. The sandbox goes on.
    #[tool(annotations(destructive_hint = false))]
    async fn create_checkpoint(
        &self,
        Parameters(request): Parameters<sandboxes::One>,
    ) -> Result<Json<sandboxes::Checkpoint>, String> {
        outcome(sandboxes::checkpoint(&self.0, request).await)
    }

    /// Take a sandbox back to one of its checkpoints. All that it has done since is lost.
    #[tool]
    async fn restore_checkpoint(
        &self,
        Parameters(request): Parameters<sandboxes::Checkpoint>,
    ) -> Result<Json<sandboxes::Sandbox>, String> {
        outcome(sandboxes::restore(&self.0, request).await)
    }

    /// Delete a checkpoint that is no longer needed. Until then it takes disk space.
    #[tool]
    async fn delete_checkpoint(
        &self,
        Parameters(request): Parameters<sandboxes::OneCheckpoint>,
    ) -> Result<String, String> {
        sandboxes::delete_checkpoint(&self.0, request).await.map_err(explain)
    }

    /// Make independent copies of a sandbox, with its files and running processes, to try several things at once.
    #[tool(annotations(destructive_hint = false))]
    async fn fork_sandbox(
        &self,
        Parameters(request): Parameters<sandboxes::Fork>,
    ) -> Result<Json<sandboxes::Sandboxes>, String> {
        outcome(sandboxes::fork(&self.0, request).await)
    }
}

#[tool_handler]
impl ServerHandler for Tools {
    /// A call ends when its client cancels it or leaves. Its command goes on.
    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let cancelled = context.ct.clone();
        let outcome = cancelled
            .run_until_cancelled(ROUTER.call(ToolCallContext::new(self, request, context)))
            .await;
        outcome.unwrap_or_else(|| Err(ErrorData::internal_error("the call was cancelled", None)))
    }

    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("kindling", env!("CARGO_PKG_VERSION")))
            .with_instructions(INSTRUCTIONS)
    }
}
