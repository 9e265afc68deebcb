//! Controls and nodes of the test's own, on a real PostgreSQL and a real MinIO. A [`Daemon`] holds
//! them, and is the client of the first control.
//!
//! [`Daemon`]: super::Daemon

mod network;
mod postgres;
pub mod seed;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use kindling_client::Client;
use rustix::process::Signal;
use serde_json::Value;

use self::network::{Namespace, Network};
pub use self::postgres::Postgres;
use super::engines::Minio;
use super::{DEADLINE, Daemon, daemon, eventually, eventually_within, host, setting};

pub const CONTROLS: [&str; 2] = ["control-1", "control-2"];
pub const NODES: [&str; 2] = ["node-1", "node-2"];
pub const NODE_PORT: u16 = 7071;
const CONTROL_PORT: u16 = 7070;

/// In the rig, all hosts and both engines share one emulated CPU.
const START_DEADLINE: Duration = Duration::from_secs(600);

/// What a host can be cut off from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Peer {
    Database,
    Bucket,
    /// All other controls and nodes.
    Hosts,
}

struct Host {
    namespace: Namespace,
    /// A control has none.
    state: Option<PathBuf>,
    process: Option<Child>,
}

/// Dropping it stops every host, and checks that those that ran have left nothing.
pub struct Fleet {
    /// What the next host to start is configured with.
    pub settings: String,
    /// As [`Daemon::wrapper`], for the nodes.
    pub wrapper: Vec<String>,
    pub postgres: Postgres,
    pub minio: Minio,
    hosts: BTreeMap<String, Host>,
    network: Network,
    folder: PathBuf,
}

impl Fleet {
    pub const API_KEY: &str = "the-admin-key-of-the-tests-own-fleet";
    pub const FLEET_KEY: &str = "the-key-that-the-tests-own-hosts-share";

    /// Starts the engines. With no seed, the first node gets a copy of the folder's store.
    pub(super) async fn new(folder: &Path, controls: usize, seed: Option<&Path>) -> Self {
        let (network, log) = (Network::new(), folder.join("postgres.log"));
        let [bucket, database] = ["bucket", "postgres"].map(|name| seed.map(|it| it.join(name)));
        let (minio, postgres) =
            tokio::join!(Minio::start_on_copy(bucket), Postgres::start(&log, database));
        let (settings, wrapper, hosts) = (String::new(), vec!["env".into()], BTreeMap::new());
        let mut this =
            Self { settings, wrapper, postgres, minio, hosts, network, folder: folder.into() };
        CONTROLS[..controls].iter().for_each(|id| this.add_control(id));
        for id in NODES {
            match seed {
                None => this.add_new_node(id),
                Some(seed) => {
                    seed::copy(seed.join(id), folder.join(id));
                    this.add_node(id, &folder.join(id));
                }
            }
        }
        this
    }

    pub fn add_control(&mut self, id: &str) {
        let namespace = self.network.add_host();
        self.network.publish(&namespace, CONTROL_PORT);
        self.hosts.insert(id.into(), Host { namespace, state: None, process: None });
    }

    pub fn add_new_node(&mut self, id: &str) {
        let state = self.folder.join(id);
        fs::create_dir(&state).unwrap();
        let usual = PathBuf::from(setting("KINDLING_STATE_DIR"));
        daemon::copy_store(if id == NODES[0] { &self.folder } else { &usual }, &state);
        self.add_node(id, &state);
    }

    pub fn add_node(&mut self, id: &str, state: &Path) {
        let (namespace, state) = (self.network.add_host(), Some(state.into()));
        self.hosts.insert(id.into(), Host { namespace, state, process: None });
    }

    pub fn address(&self, id: &str) -> Ipv4Addr {
        self.hosts[id].namespace.address
    }

    /// The address at which hosts and guests reach what listens on the test's loopback address.
    pub fn own_address(&self) -> Ipv4Addr {
        self.network.own_address()
    }

    pub fn state(&self, node: &str) -> &Path {
        self.hosts[node].state.as_ref().expect("it is a node")
    }

    pub fn url(&self, control: &str) -> String {
        format!("http://127.0.0.1:{}", self.hosts[control].namespace.published_port())
    }

    /// With the admin key.
    pub fn client(&self, control: &str) -> Client {
        Client::new(&self.url(control), Self::API_KEY).unwrap()
    }

    pub fn pid(&self, id: &str) -> u32 {
        self.hosts[id].process.as_ref().expect("the host runs").id()
    }

    pub fn log(&self, id: &str) -> String {
        let bytes = fs::read(self.folder.join(format!("{id}.log"))).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into()
    }

    /// The ids of the nodes or of the controls that run.
    fn running(&self, nodes: bool) -> Vec<String> {
        let is_wanted = |host: &Host| host.process.is_some() && host.state.is_some() == nodes;
        self.hosts.iter().filter(|(_, host)| is_wanted(host)).map(|(id, _)| id.clone()).collect()
    }

    /// Only the first node has berths and spare slots, so that the fleet's totals are one host's.
    fn configuration(&self, id: &str) -> String {
        let first_uid = 1_910_000_000 + u32::from(self.address(id).octets()[3]) * 65536;
        let port = self.hosts[CONTROLS[0]].namespace.published_port();
        let mut own = format!("first_uid = {first_uid}\npreview_url = 'http://localhost:{port}'\n");
        if id == NODES[1] {
            own += "berths = 0\nspare_slots = 0\n";
        }
        let name = |line: &str| line.split(" =").next().unwrap().to_owned();
        let is_kept = |line: &&str| !own.lines().any(|set| name(set) == name(line));
        let given = self.settings.lines().filter(is_kept).collect::<Vec<_>>().join("\n");
        let bucket = if given.contains("artifacts.url") { "" } else { Minio::SETTING };
        format!("{own}{bucket}\n{given}")
    }

    /// A node's environment.
    pub fn variables(&self) -> Vec<(&'static str, String)> {
        let own = [
            ("KINDLING_DATABASE_URL", self.postgres.url()),
            ("KINDLING_FLEET_KEY", Self::FLEET_KEY.into()),
            ("KINDLING_API_KEY", Self::API_KEY.into()),
        ];
        own.into_iter().chain(self.minio.variables()).collect()
    }

    /// The command that starts a host. A test may add to it, and then passes it to [`Self::spawn`].
    pub fn command(&self, id: &str) -> Command {
        let config = self.folder.join(format!("{id}.toml"));
        fs::write(&config, self.configuration(id)).unwrap();
        let mut command = Command::new("env");
        if let Some(state) = &self.hosts[id].state {
            command.args(&self.wrapper).envs(self.variables());
            command.args([Daemon::PROGRAM, "node", "--vmm", &setting("KINDLING_TEST_VMM")]);
            command.arg(format!("--advertise={}:{NODE_PORT}", self.address(id)));
            // A test may have put a template in that store.
            command.args((id == NODES[0]).then_some("--join")).env("KINDLING_STATE_DIR", state);
        } else {
            command.args([Daemon::PROGRAM, "control", &format!("--listen=0.0.0.0:{CONTROL_PORT}")]);
            let own = self.variables().into_iter().filter(|(name, _)| !name.starts_with("AWS_"));
            command.envs(own).env_remove("KINDLING_STATE_DIR");
        }
        command.args(["--id", id, "--config"]).arg(config);
        let log = self.folder.join(format!("{id}.log"));
        command.stderr(File::options().create(true).append(true).open(log).unwrap());
        command
    }

    pub fn spawn(&mut self, id: &str, command: &mut Command) {
        let host = self.hosts.get_mut(id).unwrap();
        assert!(host.process.is_none(), "{id} runs already");
        host.process = Some(host.namespace.spawn(command));
    }

    /// Starts a host, and waits until the whole fleet is ready.
    pub async fn start(&mut self, id: &str) {
        self.spawn(id, &mut self.command(id));
        self.await_ready().await;
    }

    /// They all start at once, so in a new fleet they race to make the schema.
    pub(super) async fn start_all(&mut self) {
        for id in self.hosts.keys().cloned().collect::<Vec<_>>() {
            self.spawn(&id, &mut self.command(&id));
        }
        self.await_ready().await;
    }

    /// Waits until every host that runs is serving, and every control lists those nodes as ready.
    pub async fn await_ready(&mut self) {
        let nodes = self.running(true);
        for id in nodes.iter().chain(&self.running(false)) {
            let (url, path) = match nodes.contains(id) {
                true => (format!("http://{}:{NODE_PORT}", self.address(id)), "/healthz"),
                false => (self.url(id), "/readyz"),
            };
            let client = Client::keyless(&url).unwrap();
            eventually_within(START_DEADLINE, (id, Some(200)), async || {
                let process = self.hosts.get_mut(id).unwrap().process.as_mut().unwrap();
                assert_eq!(process.try_wait().unwrap(), None, "{id} ended");
                (id, client.send("GET", path, &[], "").await.ok().map(|reply| reply.status))
            })
            .await;
        }
        for node in &nodes {
            self.await_state(node, "ready").await;
        }
    }

    /// Waits until a new fleet's first node has uploaded `base`.
    pub async fn await_base(&self) {
        let sql = "SELECT count(*) FROM settings WHERE name = 'base' AND manifest IS NOT NULL";
        eventually_within(START_DEADLINE, "1".into(), async || {
            // Each query starts two processes, which the rig would notice.
            tokio::time::sleep(Duration::from_secs(3)).await;
            self.postgres.query(sql)
        })
        .await;
    }

    /// Waits until every control that runs lists the node in this state.
    pub async fn await_state(&self, node: &str, state: &str) {
        for control in self.running(false) {
            let client = self.client(&control);
            eventually((&control, node, Some(state.into())), async || {
                let listed = nodes(&client).await.into_iter().find(|it| it["id"] == node);
                (&control, node, listed.map(|mut it| it["state"].take()))
            })
            .await;
        }
    }

    /// Waits for a host to end, and returns whether it did so cleanly.
    pub fn await_end(&mut self, id: &str) -> bool {
        let mut process = self.hosts.get_mut(id).unwrap().process.take().expect("the host runs");
        if process.try_wait().unwrap().is_none() && !host::ends_within(process.id(), DEADLINE) {
            process.kill().unwrap();
        }
        process.wait().unwrap().success()
    }

    /// Signals a host, and waits for its end. A node's VMs go on.
    pub fn end(&mut self, id: &str, signal: Signal) -> bool {
        host::signal_if_alive(self.pid(id), signal);
        self.await_end(id)
    }

    pub(super) fn end_all(&mut self, signal: Signal) -> bool {
        let hosts = [self.running(true), self.running(false)].concat();
        hosts.iter().filter(|id| !self.end(id, signal)).count() == 0
    }

    /// Kills a node and all of its VMs.
    pub async fn power_off(&mut self, node: &str) {
        self.end(node, Signal::KILL);
        host::kill_vmms(self.state(node)).await;
    }

    pub fn cut(&self, id: &str, peers: &[Peer]) {
        let namespace = &self.hosts[id].namespace;
        for peer in peers {
            match peer {
                Peer::Database => namespace.block(self.own_address(), Some(self.postgres.port)),
                Peer::Bucket => namespace.block(self.own_address(), Some(self.minio.port())),
                Peer::Hosts => {
                    let others = self.hosts.keys().filter(|other| *other != id);
                    others.for_each(|other| namespace.block(self.address(other), None));
                }
            }
        }
    }

    pub fn heal(&self, id: &str) {
        self.hosts[id].namespace.unblock_all();
    }

    /// What PostgreSQL and the running nodes have of sandboxes, checkpoints and volumes.
    pub fn leftovers(&self) -> Vec<String> {
        let records = self.postgres.query("SELECT kind, id, node, state FROM records");
        let nodes = self.running(true);
        let snapshots = nodes.iter().flat_map(|node| host::snapshots(self.state(node)));
        let snapshots = snapshots.map(|path| path.display().to_string());
        records.lines().map(String::from).chain(snapshots).collect()
    }

    /// Those that are still there after a minute.
    fn lasting_leftovers(&self) -> Vec<String> {
        let began = Instant::now();
        loop {
            let left = self.leftovers();
            if left.is_empty() || began.elapsed() > Duration::from_secs(60) {
                return left;
            }
            std::thread::sleep(Duration::from_millis(200));
        }
    }

    /// The logs of all hosts, in order of time.
    fn merged_log(&self) -> String {
        let mut lines = Vec::new();
        for id in self.hosts.keys().map(String::as_str).chain(["postgres"]) {
            let mut time = String::new();
            for line in self.log(id).lines() {
                if line.starts_with("20") {
                    time = line.chars().skip(11).take(15).collect();
                }
                lines.push((time.clone(), format!("{id:9} {line}\n")));
            }
        }
        lines.sort_by(|a, b| a.0.cmp(&b.0));
        lines.into_iter().map(|(_, line)| line).collect()
    }
}

impl Drop for Fleet {
    fn drop(&mut self) {
        // Whatever happens here, the hosts must still be stopped.
        let mut left = match std::thread::panicking() {
            true => Vec::new(),
            false => catch_unwind(AssertUnwindSafe(|| self.lasting_leftovers()))
                .unwrap_or_else(|_| vec!["PostgreSQL cannot be asked what is left".into()]),
        };
        let nodes = self.running(true);
        if !self.end_all(if std::thread::panicking() { Signal::KILL } else { Signal::TERM }) {
            left.push("a host did not stop cleanly".into());
        }
        for state in nodes.iter().map(|node| self.state(node)) {
            let groups = host::cgroup_parents(state).into_iter().filter(|group| group.exists());
            left.extend(groups.chain(host::jails(state)).map(|it| it.display().to_string()));
        }
        self.hosts.values().flat_map(|host| &host.state).for_each(|state| daemon::sweep(state));
        let log = self.merged_log();
        for secret in [Self::API_KEY, Self::FLEET_KEY, Postgres::PASSWORD, Minio::PASSWORD] {
            left.extend(log.contains(secret).then(|| format!("the log has {secret}")));
        }
        // The test harness shows this only if the test fails.
        eprintln!("{log}");
        assert!(std::thread::panicking() || left.is_empty(), "{left:#?}");
    }
}

/// The nodes that a control lists, or none if it cannot.
pub async fn nodes(client: &Client) -> Vec<Value> {
    let list = async { client.send("GET", "/v1/nodes", &[], "").await?.json::<Value>().await };
    list.await.unwrap_or_default()["data"].as_array().cloned().unwrap_or_default()
}
