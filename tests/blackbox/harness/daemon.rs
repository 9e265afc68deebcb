//! A daemon of the test's own, on a copy of the state folder. With `KINDLING_TEST_FLEET=1` it
//! is a control with two nodes behind it, which stop and start together.

use std::fs;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use kindling_client::Client;
use kindling_client::model::{CreateSandbox, Pool, RunCommand, State};
use kindling_client::tls::Trust;
use rustix::process::Signal;
use tempfile::TempDir;

use super::fleet::seed::seed;
use super::fleet::{CONTROLS, Fleet, NODES};
use super::program::{outcome, printed};
use super::{DEADLINE, eventually, host, setting};

/// Dropping it deletes its sandboxes, checkpoints and volumes, stops it, and checks that nothing is left.
pub struct Daemon {
    /// A command that ends by becoming the daemon, which its further arguments start.
    pub wrapper: Vec<String>,
    /// What `serve` and the command line run.
    pub program: String,
    /// How many controls `serve` starts. With none, it starts one host.
    pub controls: usize,
    /// If not, a fleet starts on an empty database and an empty bucket.
    pub may_use_seed: bool,
    /// Whether `serve` listens where the last daemon did. A fleet always does.
    pub keeps_address: bool,
    /// A fleet holds its own processes.
    running: Option<(Option<Child>, Client)>,
    fleet: Option<Fleet>,
    state: TempDir,
}

impl Deref for Daemon {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.running.as_ref().expect("the daemon runs").1
    }
}

impl Daemon {
    /// The program under test, which is on the path.
    pub const PROGRAM: &str = "kindling";

    pub async fn start(settings: &str) -> Self {
        let mut daemon = Self::stopped();
        daemon.serve(settings).await;
        daemon
    }

    /// Two controls and two nodes, whatever the environment says.
    pub async fn start_fleet(settings: &str) -> Self {
        let mut daemon = Self::stopped();
        daemon.controls = CONTROLS.len();
        daemon.serve(settings).await;
        daemon
    }

    pub fn stopped() -> Self {
        Self::stopped_on(Path::new(&setting("KINDLING_STATE_DIR")).parent().unwrap())
    }

    /// On an empty state folder.
    pub fn not_set_up() -> Self {
        Self::empty_on(Path::new(&setting("KINDLING_STATE_DIR")).parent().unwrap())
    }

    fn empty_on(volume: &Path) -> Self {
        Self {
            wrapper: vec!["env".into()],
            program: Self::PROGRAM.into(),
            controls: std::env::var_os("KINDLING_TEST_FLEET").is_some_and(|it| it == "1").into(),
            may_use_seed: true,
            keeps_address: false,
            running: None,
            fleet: None,
            state: TempDir::with_prefix_in("test-", volume).unwrap(),
        }
    }

    pub fn stopped_on(volume: &Path) -> Self {
        Self::copy(Path::new(&setting("KINDLING_STATE_DIR")), volume)
    }

    /// On a copy of another state folder than the usual one.
    pub fn stopped_from(original: &Path) -> Self {
        Self::copy(original, original.parent().unwrap())
    }

    fn copy(original: &Path, volume: &Path) -> Self {
        let this = Self::empty_on(volume);
        copy_store(original, this.state());
        this
    }

    pub async fn serve(&mut self, settings: &str) {
        // The tests' guests touch little of their memory, so a small host can hold them all.
        let roomy =
            if settings.contains("overcommit") { "" } else { "limits.memory_overcommit = 50" };
        let settings = format!("{settings}\n{roomy}");
        match self.controls {
            0 => self.serve_one_host(&settings).await,
            _ => self.serve_fleet(settings).await,
        }
        assert_eq!(self.status().await.unwrap().vmm, setting("KINDLING_TEST_VMM"));
    }

    async fn serve_one_host(&mut self, settings: &str) {
        let (config, url) = (self.state().join("config.toml"), self.state().join("url"));
        fs::write(&config, settings).unwrap();
        let address = if self.keeps_address {
            self.url().replace("http://", "")
        } else {
            "127.0.0.1:0".into()
        };
        let _ = fs::remove_file(&url);
        let mut serve = Command::new(&self.wrapper[0]);
        serve.args(&self.wrapper[1..]).env("KINDLING_STATE_DIR", self.state());
        serve.args([&self.program, "serve", "--vmm", &setting("KINDLING_TEST_VMM")]);
        let mut child = serve.args(["--listen", &address, "--config"]).arg(config).spawn().unwrap();
        eventually(true, async || {
            assert_eq!(child.try_wait().unwrap(), None, "the daemon ended");
            url.metadata().is_ok_and(|file| file.len() > 0)
        })
        .await;
        let key = self.key();
        let trust =
            || Trust::in_one_server(fs::read(self.state().join("listener.der")).unwrap().into());
        self.running = Some((Some(child), Client::trusting(&self.url(), &key, trust).unwrap()));
    }

    async fn serve_fleet(&mut self, settings: String) {
        if self.fleet.is_none() {
            // The seed has neither a test's own bucket nor its own templates.
            let is_usual = !settings.contains("artifacts.url")
                && host::stored(self.state(), "templates").len() == 1;
            let seed = if is_usual && self.may_use_seed { Some(seed().await) } else { None };
            self.fleet = Some(Fleet::new(self.state(), self.controls, seed.as_deref()).await);
        }
        let fleet = self.fleet.as_mut().unwrap();
        (fleet.settings, fleet.wrapper) = (settings, self.wrapper.clone());
        fleet.start_all().await;
        // The command line finds a daemon by these.
        fs::write(self.state.path().join("url"), fleet.url(CONTROLS[0])).unwrap();
        fs::write(self.state.path().join("api-key"), Fleet::API_KEY).unwrap();
        self.running = Some((None, fleet.client(CONTROLS[0])));
    }

    pub fn fleet(&self) -> &Fleet {
        self.fleet.as_ref().expect("it is a fleet")
    }

    pub fn fleet_mut(&mut self) -> &mut Fleet {
        self.fleet.as_mut().expect("it is a fleet")
    }

    /// Signals the daemon, and waits for its end.
    pub fn end(&mut self, signal: Signal) -> bool {
        let (Some(mut child), _) = self.running.take().expect("the daemon runs") else {
            return self.fleet_mut().end_all(signal);
        };
        host::signal(child.id(), signal);
        if !host::ends_within(child.id(), DEADLINE) {
            child.kill().unwrap();
        }
        child.wait().unwrap().success()
    }

    /// Kills the daemon and all of its VMs.
    pub async fn crash_host(&mut self) {
        self.end(Signal::KILL);
        host::kill_vmms(self.state()).await;
    }

    fn delete_all(&self) {
        for (list, delete) in [
            (&["ls"][..], &["rm"][..]),
            (&["checkpoint", "ls"], &["checkpoint", "rm"]),
            (&["volume", "ls"], &["volume", "rm"]),
        ] {
            let table = printed(&mut self.kindling(list));
            let mut ids = table.lines().skip(1).filter_map(|row| row.split(' ').next()).peekable();
            if ids.peek().is_some() {
                // One may expire meanwhile.
                outcome(self.kindling(delete).args(ids));
            }
        }
    }

    pub fn kindling(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.program);
        command.env("KINDLING_STATE_DIR", self.state()).args(arguments);
        command
    }

    pub fn state(&self) -> &Path {
        self.state.path()
    }

    pub fn url(&self) -> String {
        fs::read_to_string(self.state().join("url")).unwrap()
    }

    pub fn key(&self) -> String {
        fs::read_to_string(self.state().join("api-key")).unwrap().trim().into()
    }

    /// In a fleet, that of the first control.
    pub fn pid(&self) -> u32 {
        let (child, _) = self.running.as_ref().expect("the daemon runs");
        child.as_ref().map_or_else(|| self.fleet().pid(CONTROLS[0]), Child::id)
    }

    pub async fn new_sandbox(&self) -> String {
        self.create(&CreateSandbox::default()).await.unwrap().id
    }

    /// Runs a script that must succeed, and returns its trimmed output.
    pub async fn sh(&self, id: &str, script: &str) -> String {
        let result = self.exec(id, &RunCommand::shell(script)).await.unwrap();
        assert_eq!(result.exit.exit_code, 0, "{script}: {result:?}");
        result.stdout.trim().into()
    }

    /// A fleet's has its nodes' too.
    pub async fn metrics_text(&self) -> String {
        let nodes = self.fleet.iter().flat_map(|_| NODES).map(|id| format!("/metrics?node={id}"));
        let mut text = Vec::new();
        for path in nodes.chain(["/metrics".into()]) {
            text.extend(self.send("GET", &path, &[], "").await.unwrap().bytes().await.unwrap());
        }
        String::from_utf8(text).unwrap()
    }

    /// The sum of the series that have this name, after `kindling_`.
    pub async fn metric(&self, name: &str) -> u64 {
        let (text, name) = (self.metrics_text().await, format!("kindling_{name}"));
        let series = text.lines().filter_map(|line| line.rsplit_once(' '));
        let values = series.filter(|(series, _)| series.split('{').next() == Some(&name));
        values
            .map(|(_, value)| value.parse::<f64>().unwrap() as u64)
            .reduce(|a, b| a + b)
            .expect(&name)
    }

    pub async fn pool(&self) -> Pool {
        self.pools().await.unwrap().remove(0)
    }

    pub async fn await_ready(&self, vms: usize, berths: usize) {
        let ready = |pool: Pool| (pool.ready, pool.berths_ready);
        eventually((vms, berths), async || ready(self.pool().await)).await;
        // A control places by what the nodes have reported.
        if self.fleet.is_some() {
            let reported = async || self.nodes().await.unwrap().into_iter().map(|it| it.ready_vms);
            eventually(true, async || reported().await.sum::<usize>() >= vms).await;
        }
    }

    /// Waits for a sandbox to fail, and returns the reason.
    pub async fn await_failure(&self, id: &str) -> String {
        eventually(State::Failed, async || self.sandbox(id).await.unwrap().state).await;
        self.sandbox(id).await.unwrap().failure.unwrap()
    }

    /// Waits until the host holds this many VMs, and nothing of any other.
    pub async fn await_vms(&self, count: usize) {
        eventually([count; 4], async || {
            let slots = self.status().await.unwrap().slots.in_use;
            let state = self.state();
            [slots, host::vmms(state).len(), host::jails(state).len(), host::cgroups(state)]
        })
        .await;
    }
}

pub(super) fn copy_store(from: &Path, to: &Path) {
    printed(Command::new("cp").args(["-a", "--reflink=auto"]).arg(from.join("store")).arg(to));
}

/// Removes what the state folder's own removal would leave: VMs, cgroups, and built templates,
/// which are read-only subvolumes.
pub(super) fn sweep(state: &Path) {
    let _ = kindling_vmm::sweep(&state.join("store/jails"));
    let delete =
        r#"btrfs subvolume delete "$0"/store/templates/*/* "$0"/store/templates/*/.[0-9]*"#;
    let _ = Command::new("sh").args(["-c", delete]).arg(state).output();
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let helpers =
            self.running.as_ref().and_then(|it| Some(host::children(it.0.as_ref()?.id())));
        if self.running.is_some() && !std::thread::panicking() {
            self.delete_all();
        }
        if self.fleet.is_some() {
            // It makes its own checks when it is dropped.
            return;
        }
        let stopped = self.running.is_none() || self.end(Signal::TERM);
        let (jails, groups) = (host::jails(self.state()), host::cgroup_parents(self.state()));
        let has_groups = groups.iter().any(|group| group.exists());
        sweep(self.state());
        if !std::thread::panicking() {
            assert!(stopped, "the daemon did not stop cleanly");
            assert_eq!(jails, [] as [PathBuf; 0]);
            assert!(!has_groups);
            assert_eq!(host::snapshots(self.state()), [] as [PathBuf; 0]);
            assert!(helpers.into_iter().flatten().all(|pid| !host::is_alive(pid)));
        }
    }
}
