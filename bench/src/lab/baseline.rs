//! The baseline: the same VMM, template and agent, with every step taken on demand.
//!
//! It is written to be fast. It never sleeps, batches its `ip` commands, and pays for no HTTP and
//! no journal.

use std::fs::File;
use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use kindling_client::model::Source;
use kindling_loadgen::{Sample, Token};
use kindling_netfast::{Slots, TAP_NAME, rules_json};
use kindling_runtime::vm::{Instance, Output};
use kindling_runtime::{Host, MemoryBackend, lab};
use kindling_snapfs::{Snapshot, Store, run_tool};
use kindling_vmm::Shape;
use kindling_wire::net::{GATEWAY_ADDRESS, GATEWAY_MAC, PREFIX_LEN};
use kindling_wire::{Program, Spawn};
use tokio::net::UnixStream;

use super::Lab;

pub struct Baseline {
    host: Arc<Host>,
    template: (Shape, Arc<Snapshot>),
}

impl Baseline {
    pub async fn new(lab: &Lab<'_>) -> Result<Self> {
        let ((state, uid_offset), mut config) = (lab.workspace.copy()?, lab.plan.config.clone());
        config.first_uid = config.first_uid.saturating_add(uid_offset);
        // If the snapshot is rebuilt here, the daemons that copy it will want its working set.
        config.memory = MemoryBackend::Uffd;
        let (host, _) = Host::open(Store::open(state.lock()?)?, config, lab.plan.agent)?;
        lab.host.replace(Some(host.clone()));
        Ok(Self { template: lab::load(&host).await?, host })
    }

    /// Starts a VM and has it print a token. The VM ends when it is dropped.
    pub async fn hold(&self, due: Instant) -> Result<(impl Sized + use<>, Sample)> {
        let (instance, name) = self.launch().await?;
        let (mut token, mut first_output) = (Token::default(), None);
        let echo = Program::Argv(vec!["/bin/echo".into(), token.text.clone()]);
        // The command is sent right after the claim, without waiting for an answer.
        let answered = async { instance.await_agent().await.map(|()| due.elapsed()) };
        let (create, mut command) = tokio::try_join!(answered, instance.spawn(Spawn::new(echo)))?;
        while let Output::Bytes(_, bytes) = command.next().await? {
            first_output = first_output.or_else(|| token.is_in(&bytes).then(|| due.elapsed()));
        }
        let first_output = first_output.context("the command did not print its token")?;
        let sample = Sample { source: Source::Restore, create, first_output, phases: Vec::new() };
        Ok(((instance, name), sample))
    }

    /// Times a create without a command, since a command would delay the agent's answer.
    pub async fn create_alone(&self) -> Result<Duration> {
        let began = Instant::now();
        let (instance, _name) = self.launch().await?;
        instance.await_agent().await?;
        Ok(began.elapsed())
    }

    /// A guest with no agent, and the channel to it. The VM ends when the first is dropped.
    pub async fn bare_channel(&self) -> Result<(impl Sized + use<>, UnixStream)> {
        lab::boot_bare_channel(&self.host, self.template.clone()).await
    }

    async fn launch(&self) -> Result<(Instance, Arc<NamespaceName>)> {
        let name = Arc::new(NamespaceName(format!("kindling-bench-{}", Token::default().text)));
        let shared = name.clone();
        let wire = move |slots: &Slots| slots.take_wired_by(|uid| wire(&shared.0, uid));
        let instance = lab::restore_on_demand(&self.host, self.template.clone(), wire).await?;
        Ok((instance, name))
    }
}

/// Kept until its VM ends, since removing the name is teardown and must not be timed.
struct NamespaceName(String);

impl Drop for NamespaceName {
    fn drop(&mut self) {
        let _ = run_tool(Command::new("ip").args(["netns", "delete", &self.0]));
    }
}

fn wire(name: &str, uid: u32) -> Result<File> {
    run_tool(Command::new("ip").args(["netns", "add", name]))?;
    let mac = GATEWAY_MAC.map(|byte| format!("{byte:02x}")).join(":");
    let links = format!(
        "tuntap add dev {TAP_NAME} mode tap user {uid} vnet_hdr\n\
         address add {GATEWAY_ADDRESS}/{PREFIX_LEN} dev {TAP_NAME}\n\
         link set {TAP_NAME} address {mac} up\n"
    );
    feed(&["-netns", name, "-batch", "-"], &links)?;
    feed(&["netns", "exec", name, "nft", "--json", "--file", "-"], &rules_json())?;
    Ok(File::open(format!("/run/netns/{name}"))?)
}

fn feed(arguments: &[&str], input: &str) -> Result<()> {
    let mut ip =
        Command::new("ip").args(arguments).stdin(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let _ = ip.stdin.take().context("it has a pipe")?.write_all(input.as_bytes());
    let output = ip.wait_with_output()?;
    ensure!(
        output.status.success(),
        "ip failed: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(())
}
