//! One unit of load: create a sandbox, have it print a token, check that, and delete it.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use kindling_client::model::{
    CreateSandbox, DEFAULT_TEMPLATE, Event, RunCommand, SandboxSpec, VolumeMount,
};
use kindling_client::{Client, Error};
use tokio::time::timeout;

use crate::created::{Created, MARK};
use crate::{E2b, Forkd, Sample};

/// The longest that a request may take before it counts as an error.
const TIMEOUT: Duration = Duration::from_secs(300);

/// The sandboxes' TTL, so that they are deleted even if the generator is killed.
const TTL_S: u64 = 3600;

/// What runs in each sandbox. It must print its token, and exit with 0.
#[derive(Clone)]
pub enum Probe {
    Echo,
    /// A program, which gets the token as its last argument.
    Argv(Vec<String>),
    /// A script, after which the token is printed if it succeeds.
    Shell(String),
}

/// A random string to search for in output that arrives in chunks.
pub struct Token {
    pub text: String,
    tail: Vec<u8>,
}

impl Default for Token {
    fn default() -> Self {
        Self { text: format!("{:016x}", fastrand::u64(..)), tail: Vec::new() }
    }
}

impl Token {
    pub fn is_in(&mut self, piece: &[u8]) -> bool {
        self.tail.drain(..self.tail.len().saturating_sub(self.text.len() - 1));
        self.tail.extend(piece);
        self.tail.windows(self.text.len()).any(|window| window == self.text.as_bytes())
    }
}

/// The server under test, and which of its APIs is used.
#[derive(Clone)]
pub enum Server {
    Native(Client),
    E2b(E2b),
    Forkd(Forkd),
}

#[derive(Clone)]
pub struct Workload {
    pub server: Server,
    /// Template names, each with its weight in the mix.
    pub templates: Vec<(String, u32)>,
    pub probe: Probe,
    /// The other fields of each create request.
    pub base: CreateSandbox,
    /// For a native server.
    pub volumes: Option<Vec<VolumeMount>>,
    mark: String,
}

impl Workload {
    pub fn new(client: Client) -> Self {
        Self::on(Server::Native(client))
    }

    pub fn on(server: Server) -> Self {
        let (templates, mark) = (vec![(DEFAULT_TEMPLATE.into(), 1)], Token::default().text);
        Self {
            server,
            templates,
            probe: Probe::Echo,
            base: CreateSandbox::default(),
            volumes: None,
            mark,
        }
    }

    /// Runs one unit. Its times count from `due`, however late it was sent.
    pub async fn once(&self, due: Instant) -> Result<Sample> {
        let (id, sample) = self.hold(due).await?;
        self.delete(&id).await.map(|()| sample)
    }

    pub async fn delete(&self, id: &str) -> Result<()> {
        let deleted = timeout(TIMEOUT, self.delete_if_there(id)).await;
        let was_there = deleted.context("a delete got no reply")?.context("a delete failed")?;
        ensure!(was_there, "a sandbox was gone before its delete");
        Ok(())
    }

    async fn delete_if_there(&self, id: &str) -> Result<bool> {
        match &self.server {
            Server::Native(client) => match client.delete(id).await {
                Err(Error::Refused { status: 404, .. }) => Ok(false),
                result => Ok(result.map(|()| true)?),
            },
            Server::E2b(server) => server.delete(id).await,
            Server::Forkd(server) => server.delete(id).await.map(|()| true),
        }
    }

    async fn create(&self, request: &CreateSandbox) -> Result<Created> {
        match &self.server {
            Server::Native(client) => {
                let (sandbox, phases) = client
                    .create_timed_with(&SandboxSpec {
                        volumes: self.volumes.clone(),
                        ..request.clone().into()
                    })
                    .await?;
                Ok(Created { id: sandbox.id, token: String::new(), source: sandbox.source, phases })
            }
            Server::E2b(server) => server.create(request).await,
            Server::Forkd(server) => {
                let tag = request.template.as_deref().unwrap_or(DEFAULT_TEMPLATE);
                server.create(tag).await.map(Created::with_id)
            }
        }
    }

    /// Like [`Self::once`], but a sandbox that has answered is kept, and its id returned.
    pub async fn hold(&self, due: Instant) -> Result<(String, Sample)> {
        self.start(due).await.map(|(sandbox, sample)| (sandbox.id, sample))
    }

    /// Like [`Self::hold`], for a caller that will run [`Self::probe_in`] through any API.
    pub async fn start(&self, due: Instant) -> Result<(Created, Sample)> {
        let request = self.request();
        let created = timeout(TIMEOUT, self.create(&request)).await;
        let (sandbox, create) = (created.context("a create got no reply")??, due.elapsed());
        match self.probe_in(&sandbox, due).await {
            Ok(first_output) => {
                let (source, phases) = (sandbox.source, sandbox.phases.clone());
                Ok((sandbox, Sample { source, create, first_output, phases }))
            }
            Err(error) => {
                // If this fails too, `clean_up` tries again.
                let _ = self.delete(&sandbox.id).await;
                Err(error)
            }
        }
    }

    /// A create request, marked so that [`Self::clean_up`] will find its sandbox.
    pub fn request(&self) -> CreateSandbox {
        let total: u64 = self.templates.iter().map(|(_, weight)| u64::from(*weight)).sum();
        let mut draw = fastrand::u64(..total.max(1)) as i64;
        let chosen = self.templates.iter().find(|(_, weight)| {
            draw -= i64::from(*weight);
            draw < 0
        });
        CreateSandbox {
            template: chosen.map(|(name, _)| name.clone()),
            metadata: Some([(MARK.into(), self.mark.clone())].into()),
            ttl_s: Some(TTL_S),
            ..self.base.clone()
        }
    }

    /// Runs the probe to its end in a sandbox that needs no token, and returns the time from `since`
    /// until its token was read.
    pub async fn run_probe(&self, id: &str, since: Instant) -> Result<Duration> {
        self.probe_in(&Created::with_id(id.into()), since).await
    }

    pub async fn probe_in(&self, sandbox: &Created, since: Instant) -> Result<Duration> {
        let (mut token, mut time) = (Token::default(), None);
        let command = match &self.probe {
            Probe::Echo => RunCommand::argv(["/bin/echo", &token.text]),
            Probe::Argv(argv) => RunCommand::argv(argv.iter().chain([&token.text])),
            Probe::Shell(script) => {
                RunCommand::shell(format!("(\n{script}\n) && echo {}", token.text))
            }
        };
        let stdout = |bytes: &[u8]| {
            if time.is_none() && token.is_in(bytes) {
                time = Some(since.elapsed());
            }
        };
        timeout(TIMEOUT, self.run(sandbox, command, stdout))
            .await
            .context("a command did not end")??;
        time.context("the command did not print its token")
    }

    async fn run(
        &self,
        sandbox: &Created,
        command: RunCommand,
        mut stdout: impl FnMut(&[u8]),
    ) -> Result<()> {
        let mut events = match &self.server {
            Server::Native(client) => client.stream(&sandbox.id, &command).await?,
            Server::E2b(server) => {
                let shell =
                    ["/bin/bash", "-l", "-c"].map(String::from).into_iter().chain(command.shell);
                let argv = command.argv.unwrap_or_else(|| shell.collect());
                return server.run(sandbox, &argv, stdout).await;
            }
            Server::Forkd(server) => {
                let shell = ["/bin/bash", "-c"].map(String::from).into_iter().chain(command.shell);
                let argv = command.argv.unwrap_or_else(|| shell.collect());
                return server.run(&sandbox.id, &argv).await.map(|text| stdout(text.as_bytes()));
            }
        };
        while let Some(event) = events.next().await? {
            match event {
                Event::Stdout(bytes) => stdout(&bytes),
                Event::Exit(exit) => {
                    ensure!(exit.exit_code == 0, "the command exited with {}", exit.exit_code);
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Deletes this workload's remaining sandboxes, and no others.
    pub async fn clean_up(&self) -> Result<()> {
        timeout(TIMEOUT, self.delete_marked()).await.context("the server does not answer")?
    }

    async fn delete_marked(&self) -> Result<()> {
        let filter = [(format!("metadata.{MARK}"), self.mark.clone())];
        // A create that was in flight when its request was dropped may finish a little later.
        for _ in 0..10 {
            tokio::time::sleep(Duration::from_millis(100)).await;
            let left = match &self.server {
                Server::Native(client) => {
                    client.sandboxes(&filter).await?.into_iter().map(|it| it.id).collect()
                }
                Server::E2b(server) => server.marked(&self.mark).await?,
                Server::Forkd(server) => server.made().await,
            };
            if left.is_empty() {
                return Ok(());
            }
            for id in left {
                self.delete_if_there(&id).await?;
            }
        }
        bail!("sandboxes with the metadata {MARK}={} are left", self.mark)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_is_found_across_any_split() {
        for step in 1..40 {
            let mut token = Token::default();
            let output = format!("noise before {} and after", token.text);
            let found = output.as_bytes().chunks(step).filter(|piece| token.is_in(piece)).count();
            assert_eq!(found, 1);
        }
    }

    #[test]
    fn templates_are_drawn_by_weight() {
        fastrand::seed(1);
        let mut workload = Workload::new(Client::new("http://localhost", "key").unwrap());
        workload.templates = vec![("a".into(), 3), ("never".into(), 0), ("b".into(), 1)];
        let drawn: Vec<_> = (0..4000).filter_map(|_| workload.request().template).collect();
        let count = |name: &str| drawn.iter().filter(|drawn| *drawn == name).count();
        assert!((2900..3100).contains(&count("a")) && count("a") + count("b") == 4000);
    }
}
