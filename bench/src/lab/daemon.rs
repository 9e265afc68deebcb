//! A private daemon: the real program, on a copy of the state directory.

use std::fs::{self, File};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use kindling_client::Client;
use kindling_client::model::{DEFAULT_TEMPLATE, IssueKey, Pool, SetCustomerKey};
use kindling_loadgen::{E2b, Token, Workload};
use kindling_runtime::Config;
use kindling_snapfs::pages::WorkingSet;
use kindling_snapfs::{StateDir, Store, TemplateFile, entries};
use kindling_vmm::VmmChoice;

use super::Workspace;
use super::fleet::Control;
use super::process::{self, ChildProcess};

pub const POLL: Duration = Duration::from_millis(25);
const SETTLE_TIMEOUT: Duration = Duration::from_secs(600);

/// How a daemon differs from the configured one.
#[derive(Default)]
pub struct Setup {
    /// The template to use as `base`.
    pub template: Option<&'static str>,
    pub pool: usize,
    /// Lets the pool follow demand up to this size.
    pub max_pool: usize,
    /// Nothing that a request takes is replaced until [`Daemon::wait_until_idle`] is called.
    pub refills_on_request: bool,
    pub berths: Option<usize>,
    pub shards: Option<NonZeroUsize>,
    pub restores: Option<NonZeroUsize>,
    pub maps_file: bool,
    pub skips_prefetch: bool,
    pub warm_up: Option<&'static str>,
    pub memory_mib: Option<u32>,
    /// The URL for `[artifacts]`.
    pub bucket: Option<String>,
    /// Makes the daemon the only node of this control, which then gets all requests.
    pub control: Option<Rc<Control>>,
}

pub struct Daemon {
    pub client: Client,
    pub workload: Workload,
    pub e2b: E2b,
    url: String,
    berths: usize,
    refills_on_request: bool,
    store: PathBuf,
    child: ChildProcess,
    /// Declared after `child`, so that it is dropped after the daemon has ended.
    jails: Jails,
    _control: Option<Rc<Control>>,
}

/// Sandboxes outlive their daemon, so dropping this ends them.
struct Jails(PathBuf);

impl Drop for Jails {
    fn drop(&mut self) {
        let _ = kindling_vmm::sweep(&self.0);
    }
}

impl Daemon {
    pub async fn start(
        workspace: &Workspace,
        program: &Path,
        base: &Config,
        setup: Setup,
    ) -> Result<Self> {
        let (state, uid_offset) =
            workspace.copy_with(setup.template.unwrap_or(DEFAULT_TEMPLATE))?;
        alter_template(&state, &setup)?;
        let (config, log) = (state.path().join("config.toml"), state.path().join("log"));
        fs::write(&config, settings(base, &setup, uid_offset))?;
        let key = match &setup.control {
            Some(control) => control.admin_key.clone(),
            None => Token::default().text + &Token::default().text,
        };
        let (log_file, address) = (File::create(&log)?, Control::free_address()?);
        let mut child = ChildProcess::spawn(program, |command| {
            match &setup.control {
                Some(control) => command
                    .args(["node", "--id", "node", "--listen", &address, "--advertise", &address])
                    .envs(control.variables()),
                None => command.arg("serve"),
            };
            command.arg("--state-dir").arg(state.path()).arg("--config").arg(config);
            command.args(setup.refills_on_request.then_some("--refill-on-resize"));
            command.env("KINDLING_API_KEY", &key).stderr(log_file);
        })?;
        let url = loop {
            let url = match &setup.control {
                Some(control) => control.has_ready_node().await?.then(|| control.url.clone()),
                None => fs::read_to_string(state.url()).ok().filter(|url| !url.is_empty()),
            };
            if let Some(url) = url {
                break url;
            }
            let log_text = || fs::read_to_string(&log).unwrap_or_default();
            ensure!(child.0.try_wait()?.is_none(), "a daemon did not start: {}", log_text().trim());
            tokio::time::sleep(POLL).await;
        };
        let client = Client::new(&url, &key)?;
        let (workload, berths) =
            (Workload::new(client.clone()), setup.berths.unwrap_or(base.berths));
        let (e2b, jails) = (E2b::new(&url, &url, &key)?, Jails(state.store().join("jails")));
        let (refills_on_request, store) = (setup.refills_on_request, state.store());
        Ok(Self {
            client,
            workload,
            e2b,
            url,
            berths,
            refills_on_request,
            store,
            child,
            jails,
            _control: setup.control,
        })
    }

    /// A new tenant, which has this key of its own if there is one.
    pub async fn tenant(&self, name: &str, own_key: Option<&SetCustomerKey>) -> Result<Client> {
        let issued = self.client.issue_key(&IssueKey { tenant: name.into(), name: None }).await?;
        if let Some(key) = own_key {
            self.client.set_customer_key(name, key).await?;
        }
        Ok(Client::new(&self.url, &issued.key.unwrap_or_default())?)
    }

    pub fn pid(&self) -> u32 {
        self.child.0.id()
    }

    /// Deletes each Firecracker's base, as a failed snapshot does, so its next snapshot is full.
    pub fn forget_last_snapshots(&self) -> Result<()> {
        let bases = entries(&self.jails.0.join("firecracker")).map(|jail| jail.join("base"));
        Ok(bases.filter(|base| base.exists()).try_for_each(fs::remove_file)?)
    }

    pub fn has_local_snapshots(&self) -> bool {
        entries(&self.store.join("snapshots")).next().is_some()
    }

    /// Drops the snapshots' memory files from the page cache, as time would.
    pub fn evict_snapshots(&self) -> Result<()> {
        for folder in entries(&self.store.join("snapshots")) {
            for file in [TemplateFile::Memory, TemplateFile::VmState] {
                if let Ok(file) = File::open(folder.join(file.name())) {
                    rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed)?;
                }
            }
        }
        Ok(())
    }

    /// The process ids of the VMMs, berths included.
    pub fn vmms(&self) -> Vec<u32> {
        let page_server = process::page_server(self.pid());
        process::children(self.pid()).into_iter().filter(|pid| Some(*pid) != page_server).collect()
    }

    /// The process ids of the VMMs whose guests have run. They have used more CPU time than berths.
    pub fn running_vmms(&self) -> Vec<u32> {
        let mut all = self.vmms();
        all.sort_by_cached_key(|pid| process::cpu_time(*pid));
        all.split_off(self.berths.min(all.len()))
    }

    /// The sum of the series in `/metrics` that have each of these names.
    pub async fn metrics<const N: usize>(&self, names: [&str; N]) -> Result<[f64; N]> {
        let text = self.client.send("GET", "/metrics", &[], "").await?.bytes().await?;
        let text = String::from_utf8(text)?;
        let value = |name| {
            let lines =
                text.lines().filter_map(|it| it.strip_prefix("kindling_")?.rsplit_once(' '));
            let own = lines.filter(|(series, _)| series.split('{').next() == Some(name));
            own.filter_map(|(_, value)| value.parse::<f64>().ok()).sum()
        };
        Ok(names.map(value))
    }

    pub async fn resize(&self, size: usize) -> Result<()> {
        self.client.resize_pool(DEFAULT_TEMPLATE, size).await?;
        self.wait_until_idle().await
    }

    /// Waits until the pool holds a VM.
    pub async fn await_ready(&self) -> Result<()> {
        let began = Instant::now();
        loop {
            let pool = self.pool().await?;
            if pool.ready > 0 {
                return Ok(());
            }
            check_refill(pool, began)?;
            tokio::time::sleep(POLL / 2).await;
        }
    }

    pub async fn delete_all(&self, ids: Vec<String>) -> Result<()> {
        for id in ids {
            self.workload.delete(&id).await?;
        }
        Ok(())
    }

    /// Waits until the pools are full and every deleted VM is gone.
    pub async fn wait_until_idle(&self) -> Result<()> {
        let began = Instant::now();
        loop {
            let (pool, status) = (self.pool().await?, self.client.status().await?);
            let vms = pool.size + self.berths + status.capacity.sandboxes;
            if (pool.ready, pool.berths_ready, status.slots.in_use) == (pool.size, self.berths, vms)
            {
                return Ok(());
            }
            if self.refills_on_request {
                self.client.resize_pool(DEFAULT_TEMPLATE, pool.size).await?;
            }
            check_refill(pool, began)?;
            tokio::time::sleep(POLL + began.elapsed() / 10).await;
        }
    }

    async fn pool(&self) -> Result<Pool> {
        let pools = self.client.pools().await?;
        pools.into_iter().find(|pool| pool.template == DEFAULT_TEMPLATE).context("no base pool")
    }
}

fn check_refill(pool: Pool, since: Instant) -> Result<()> {
    ensure!(pool.error.is_none(), "a refill failed: {}", pool.error.unwrap_or_default());
    ensure!(since.elapsed() < SETTLE_TIMEOUT, "the pool does not fill; is the store full?");
    Ok(())
}

fn settings(config: &Config, setup: &Setup, uid_offset: u32) -> String {
    let optional = [
        ("shards", setup.shards.or(config.shards)),
        ("limits.restores", setup.restores.or(config.limits.restores)),
    ];
    let optional = optional.iter().filter_map(|(name, n)| Some(format!("{name} = {}\n", (*n)?)));
    let bucket =
        setup.bucket.iter().map(|url| format!("artifacts.url = {}\n", toml::Value::from(&**url)));
    // Overcommit is safe: the lab's guests touch little memory, and the lab checks the host's.
    format!(
        "listen = '127.0.0.1:0'\nvmm = '{}'\nmemory = '{}'\nberths = {}\nspare_slots = {}\n\
         first_uid = {}\npools.{DEFAULT_TEMPLATE} = {{ size = {}, max_size = {} }}\n\
         limits.memory_overcommit = 100\n{}",
        VmmChoice::new(config.vmm.kind()).kind.name(),
        if setup.maps_file { "file" } else { "uffd" },
        setup.berths.unwrap_or(config.berths),
        config.spare_slots,
        config.first_uid.get() + uid_offset,
        setup.pool,
        setup.pool.max(setup.max_pool),
        optional.chain(bucket).collect::<String>(),
    )
}

fn alter_template(state: &StateDir, setup: &Setup) -> Result<()> {
    let store = Store::open(state.lock()?)?;
    let template = store.template(DEFAULT_TEMPLATE).context("the copy has no template")?;
    if setup.skips_prefetch {
        WorkingSet::from_log(&[]).save(&template.file(TemplateFile::WorkingSet))?;
    }
    let path = template.file(TemplateFile::Manifest);
    let mut manifest: serde_json::Value = serde_json::from_slice(&fs::read(&path)?)?;
    if let Some(command) = setup.warm_up {
        manifest["recipe"]["warm_up"] = serde_json::json!([command]);
    }
    if let Some(mib) =
        setup.memory_mib.filter(|mib| manifest["recipe"]["shape"]["memory_mib"] != *mib)
    {
        manifest["recipe"]["shape"]["memory_mib"] = mib.into();
        // A CPU mismatch makes the daemon rebuild the snapshot.
        manifest["platform"]["cpu"] = "".into();
    }
    fs::write(path, manifest.to_string())?;
    Ok(())
}
