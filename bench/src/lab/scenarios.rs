//! The kinds of single request that each round samples.

use std::rc::Rc;
use std::time::Instant;

use anyhow::{Result, ensure};
use kindling_client::model::{Network, Source};
use kindling_loadgen::{Created, Latencies, Probe, Sample, Server, Tally, Workload};
use kindling_vmm::Kind;

use super::baseline::Baseline;
use super::daemon::{Daemon, Setup};
use super::{Lab, POOL, gateway};
use crate::report::Report;

/// Hits and the cheap reference measurements are sampled this many times in a round.
pub const REPEATS: usize = 2;

/// Slow scenarios run once in this many rounds.
pub const SELDOM: usize = 3;

const CODING_PRESET: &str = "coding";

/// Each prints its last argument.
const UNWARMED: [&str; 1] = ["/usr/bin/basename"];
const PYTHON: [&str; 3] = ["python3", "-c", "import sys; print(sys.argv[1], flush=True)"];
const NODE: [&str; 3] = ["node", "-e", "console.log(process.argv[1])"];

pub struct Scenario {
    name: String,
    request: Request,
    every: usize,
    repeats: usize,
    tally: Tally,
    /// The times of a [`Request::Floor`].
    times: Latencies,
}

enum Request {
    Create(Workload, Source),
    /// Empties the pool by one hit after another. The first follows a pause, and so is not counted.
    BackToBack(Workload),
    /// The command alone, in a sandbox that has run it before.
    Floor(Workload, Created),
    Baseline,
}

impl Scenario {
    fn new(name: &str, request: Request) -> Self {
        let (tally, times) = Default::default();
        Self { name: name.into(), request, every: 1, repeats: 1, tally, times }
    }

    fn hit(name: &str, workload: Workload) -> Self {
        Self::new(name, Request::Create(workload, Source::Pool))
    }

    /// `hit_NAME`, and `floor_NAME` with the same command.
    async fn hit_and_floor(name: &str, workload: Workload) -> Result<[Self; 2]> {
        let (running, _) = workload.start(Instant::now()).await?;
        let floor = Self::new(&format!("floor_{name}"), Request::Floor(workload.clone(), running));
        Ok([Self::hit(&format!("hit_{name}"), workload), floor])
    }

    fn repeated(self) -> Self {
        Self { repeats: REPEATS, ..self }
    }

    fn seldom(self) -> Self {
        Self { every: SELDOM, ..self }
    }

    pub async fn sample(&mut self, lab: &Lab<'_>, baseline: &Baseline, round: usize) -> Result<()> {
        for _ in (0..self.repeats).filter(|_| round.is_multiple_of(self.every)) {
            lab.wait_for_quiet().await?;
            let now = Instant::now();
            match &self.request {
                Request::Create(workload, source) => {
                    self.tally.record(create(workload, *source).await);
                }
                Request::BackToBack(workload) => {
                    create(workload, Source::Pool).await?;
                    for _ in 1..POOL {
                        self.tally.record(create(workload, Source::Pool).await);
                    }
                }
                Request::Floor(workload, running) => {
                    self.times.record(workload.probe_in(running, now).await?);
                }
                Request::Baseline => self.tally.record(baseline.hold(now).await.map(|it| it.1)),
            }
        }
        Ok(())
    }

    pub fn add_to(&self, report: &mut Report) {
        report.add_series(&self.name, &self.times);
        report.add_times(&self.name, &self.tally.hits);
        report.add_times(&self.name, &self.tally.misses);
        report.add_errors(&self.name, &self.tally);
    }

    pub async fn clean_up(&self) -> Result<()> {
        match &self.request {
            Request::Floor(workload, running) => workload.delete(&running.id).await,
            _ => Ok(()),
        }
    }
}

pub async fn create(workload: &Workload, source: Source) -> Result<Sample> {
    let sample = workload.once(Instant::now()).await?;
    ensure!(sample.source == source, "the sandbox came from {:?}", sample.source);
    Ok(sample)
}

/// Also returns the daemons that it has started for them.
pub async fn all(lab: &Lab<'_>, pooled: &Daemon) -> Result<(Vec<Scenario>, Vec<Rc<Daemon>>)> {
    let (native, e2b) = (&pooled.workload, Workload::on(Server::E2b(pooled.e2b.clone())));
    let mut login_shell = e2b.clone();
    login_shell.probe = Probe::Argv(words(&["/bin/bash", "-l", "-c", "echo \"$0\""]));
    let mut all = vec![
        Scenario::hit("hit", native.clone()).repeated(),
        Scenario::hit("hit_policy", with_policy(pooled).await?).repeated(),
        Scenario::hit("hit_e2b", e2b).repeated(),
        Scenario::new("hit_no_pause", Request::BackToBack(native.clone())).seldom(),
        Scenario::hit("python", running(native, &PYTHON)).seldom(),
    ];
    all.extend(Scenario::hit_and_floor("unwarmed", running(native, &UNWARMED)).await?);
    all.extend(Scenario::hit_and_floor("e2b_login", login_shell).await?.map(Scenario::seldom));

    let mut others = vec![("miss", Setup::default())];
    if lab.vmm == Kind::Firecracker {
        others.push(("miss_file", Setup { maps_file: true, ..Setup::default() }));
        others.push(("miss_no_prefetch", Setup { skips_prefetch: true, ..Setup::default() }));
        others.push(("hit_file", Setup { pool: 2, maps_file: true, ..Setup::default() }));
    }
    let mut daemons = Vec::new();
    for (name, setup) in others {
        let source = if setup.pool > 0 { Source::Pool } else { Source::Restore };
        let daemon = lab.start(setup).await?;
        all.push(Scenario::new(name, Request::Create(daemon.workload.clone(), source)));
        daemons.push(daemon);
    }
    all.push(Scenario::new("baseline", Request::Baseline));

    let warmed = Setup { pool: 1, warm_up: Some("python3 -c pass"), ..Setup::default() };
    let warmed = lab.start(warmed).await?;
    all.push(Scenario::hit("python_warmed", running(&warmed.workload, &PYTHON)).seldom());
    daemons.push(warmed);
    if lab.workspace.has_template(CODING_PRESET) {
        let coding = Setup { template: Some(CODING_PRESET), pool: 1, ..Setup::default() };
        let coding = lab.start(coding).await?;
        for (name, argv) in [("coding_python", PYTHON), ("coding_node", NODE)] {
            // A refill that has to share an emulated CPU with a miss can time out.
            coding.wait_until_idle().await?;
            let pair = Scenario::hit_and_floor(name, running(&coding.workload, &argv)).await?;
            all.extend(pair.map(Scenario::seldom));
        }
        daemons.push(coding);
    }
    Ok((all, daemons))
}

fn words(argv: &[&str]) -> Vec<String> {
    argv.iter().map(|word| (*word).into()).collect()
}

fn running(workload: &Workload, argv: &[&str]) -> Workload {
    let mut workload = workload.clone();
    workload.probe = Probe::Argv(words(argv));
    workload
}

/// A workload whose creates have ten rules and two secrets, as a coding agent's might.
async fn with_policy(daemon: &Daemon) -> Result<Workload> {
    let (mut workload, secrets) = (daemon.workload.clone(), ["git", "model"]);
    for name in secrets {
        daemon
            .client
            .put_secret(name, &gateway::secret_for(&format!("{name}.example.com")))
            .await?;
    }
    let sites = ["git", "model", "docs", "*.packages", "*.files", "*.mirror", "search"];
    let allow = sites
        .iter()
        .map(|site| format!("{site}.example.com"))
        .chain(["db.example.com:5432".into()]);
    let deny = ["upload.files.example.com", "203.0.113.0/24"].map(Into::into).into();
    workload.base.network = Some(Network { allow: allow.collect(), deny, passthrough: Vec::new() });
    workload.base.secrets = Some(secrets.map(Into::into).into());
    Ok(workload)
}
