//! `kindling setup`. Each step is atomic, and is skipped if its result exists.

mod apt;
mod archive;
mod debian;
mod firecracker;

use std::fs::File;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
pub use apt::missing_packages;
use kindling_model::{DEFAULT_TEMPLATE, TemplateKey};
use kindling_runtime::Host;
use kindling_runtime::template::{self, Kernel, Recipe};
use kindling_snapfs::{StateDir, Store, TemplateFile};
use kindling_vmm::{Kind, Program, VmmChoice};

use self::archive::Archives;
use crate::args::SetupArgs;
use crate::progress::{Step, step};
use crate::signals::Stop;
use crate::{AGENT, config, require_root};

pub async fn run(state: &StateDir, args: SetupArgs) -> Result<()> {
    let config = config::load(&args.host)?;
    require_root("setup")?;
    let choice = VmmChoice::new(config.vmm.kind());
    eprintln!("Setting up for {}, because {}.", choice.kind.name(), choice.reason);
    let lock = state.lock()?;
    apt::install_missing(state, choice.kind, args.no_install)?;
    let image_bytes = args.store_gib.map(|gib| u64::from(gib) << 30);
    let store = Store::create(lock, image_bytes, |warning| eprintln!("Warning: {warning}"))?;
    install_firecracker(&store, choice.kind, &args)?;
    install_kernel(&store, &args)?;

    // While this is held, no new VM gets the uid of a sandbox that is still running.
    let (host, _recovered) = Host::open(store, config, AGENT)?;
    if let Some(warning) = host.program().warning() {
        eprintln!("Note: {warning}.");
    }
    let result = match host.store.archived_template(DEFAULT_TEMPLATE) {
        Some(_) if !args.rebuild => keep_restored_base(&args),
        _ => build_base(&host, &args).await,
    };
    host.close().await;
    result.inspect(|()| eprintln!("Ready. Start the daemon with `kindling serve`."))
}

fn install_firecracker(store: &Store, vmm: Kind, args: &SetupArgs) -> Result<()> {
    match &args.firecracker {
        Some(binary) => step("Installing Firecracker", || {
            firecracker::install_local(store, binary, args.jailer.as_deref())
        }),
        None if vmm == Kind::Firecracker && Program::find(vmm, &store.vmm_dir()).is_err() => {
            step("Fetching Firecracker", || firecracker::fetch(store))
        }
        None => Ok(()),
    }
}

fn install_kernel(store: &Store, args: &SetupArgs) -> Result<()> {
    match &args.kernel {
        Some(image) => step("Installing the guest kernel", || {
            Kernel::install(store, image, args.modules.as_deref())
        }),
        None if args.rebuild
            || Kernel::of(store).digest().is_err()
            || debian::kernel_is_outdated(store) =>
        {
            step("Fetching the guest kernel", || {
                debian::fetch_kernel(store, &archives(store, args)?)
            })
        }
        None => Ok(()),
    }
}

fn archives(store: &Store, args: &SetupArgs) -> Result<Archives> {
    let (main, security) = (args.mirror.as_deref(), args.security_mirror.as_deref());
    let warn = |warning: &str| eprintln!("Warning: {warning}.");
    Archives::find(main, security, store.scratch("mirror")?.path(), warn)
}

/// Fetches the kernel's modules if the store lacks them, so that an upgrade needs no `setup`. It
/// tries only once, so that a host with no network is delayed at one start only.
pub fn complete_kernel(store: &Store) {
    if !debian::kernel_is_outdated(store) {
        return;
    }
    let fetch = || {
        let missing = missing_packages().join(", ");
        ensure!(missing.is_empty(), "this host needs the packages {missing}");
        File::create_new(store.kernel_dir().join("fetch-tried")).context("a fetch has failed")?;
        tracing::info!("fetching the guest kernel again, with all of its modules");
        let warn = |warning: &str| tracing::warn!("{warning}");
        debian::fetch_kernel(
            store,
            &Archives::find(None, None, store.scratch("mirror")?.path(), warn)?,
        )
    };
    if let Err(error) = fetch() {
        tracing::warn!("guests load no kernel modules until you run `kindling setup`: {error:#}");
    }
}

/// After a restore, `base` is an artifact until the daemon has started.
fn keep_restored_base(args: &SetupArgs) -> Result<()> {
    let SetupArgs { vcpus, memory_mib, disk_mib, warm_up, .. } = args;
    ensure!(
        vcpus.is_none() && memory_mib.is_none() && disk_mib.is_none() && warm_up.is_none(),
        "`base` is restored from the backup when the daemon first starts; change it after that"
    );
    eprintln!("Keeping the backup's `base`.");
    Ok(())
}

async fn build_base(host: &Arc<Host>, args: &SetupArgs) -> Result<()> {
    let (store, existing) = (&host.store, host.store.template(DEFAULT_TEMPLATE));
    let (key, name) = (TemplateKey::default_template(), TemplateKey::default_template().into());
    let old_recipe = existing.as_ref().map(Recipe::of).transpose()?;
    let mut recipe = old_recipe.clone().unwrap_or_else(debian::recipe);
    recipe.shape.vcpus = args.vcpus.unwrap_or(recipe.shape.vcpus);
    recipe.shape.memory_mib = args.memory_mib.unwrap_or(recipe.shape.memory_mib);
    recipe.warm_up = args.warm_up.clone().unwrap_or(recipe.warm_up);

    let old_root = existing.as_ref().map(|version| version.file(TemplateFile::Root));
    let old_mib = old_root.as_ref().and_then(|root| Some(root.metadata().ok()?.len() >> 20));
    let disk_mib = args.disk_mib.map(u64::from).or(old_mib).unwrap_or(debian::DEFAULT_DISK_MIB);
    let keeps_root = !args.rebuild && old_mib == Some(disk_mib);
    let scratch = store.scratch("root")?;
    let root = match old_root.filter(|_| keeps_root) {
        Some(root) => root,
        None => step("Building Debian 13", || {
            debian::build_root(scratch.path(), disk_mib, &archives(store, args)?)
        })?,
    };

    let mut stop = Stop::listen()?;
    let is_current = existing.is_some_and(|old| template::is_current(host, &old).unwrap_or(false));
    if !(keeps_root && is_current && old_recipe.as_ref() == Some(&recipe)) {
        let step = Step::begin("Booting it and taking its snapshot");
        let build = template::build(host, &name, &root, recipe);
        step.end(stop.run_until_stopped(build).await).context("cannot build the template")?;
        store.remove_old_versions()?;
    }
    let step = Step::begin("Restoring a VM and running a command");
    step.end(stop.run_until_stopped(template::self_test(host, &key)).await)
}
