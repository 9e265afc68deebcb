//! Builds the disk of each stage that the target needs and that is not cached.
//!
//! A stage that reads from another gets a copy of that stage's disk attached to its guest, so the
//! host never reads a guest's file system.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use kindling_image::Digest;
use kindling_image::dockerfile::{self, Action, Plan, SCRATCH, Step};
use kindling_model::Usage;
use kindling_snapfs::{TemplateFile, allocated_bytes, clone_file, make_disk};
use kindling_vmm::{MAX_EXTRA_DISKS, Purpose, Shape};

use crate::context::BuildContext;
use crate::guest::{BuildGuest, ExtraDisk};
use crate::host_unpack;
use crate::inputs::Inputs;
use crate::progress::Progress;
use crate::source::{Base, Bases, fetch_layers};
use crate::steps::run_step;
use kindling_runtime::QuotaReservation;
use kindling_runtime::template::{BootSpec, Booted};
use kindling_wire::disks::Disk;

// One step's disks, and a scratch disk, fit one guest.
const _: () = assert!(dockerfile::MAX_MOUNTED_DISKS < MAX_EXTRA_DISKS);

pub struct Stages<'a> {
    job: &'a BuildContext,
    plan: &'a Plan,
    inputs: &'a Inputs,
    shape: Shape,
    scratch: &'a Path,
    /// In the plan's order.
    all: Vec<StageDisk>,
    /// The cache mounts that `no_cache` has emptied already.
    emptied: RefCell<HashSet<String>>,
}

struct StageDisk {
    path: PathBuf,
    mib: u32,
    /// The disk's cache key before the first step, and after each step.
    keys: Vec<Digest>,
}

impl StageDisk {
    fn last_key(&self) -> &Digest {
        self.keys.last().expect("it has its base's")
    }
}

impl<'a> Stages<'a> {
    /// The shape and the disk's size are the template's. A stage on another base has at least the
    /// disk that this base would get by default.
    pub fn new(
        job: &'a BuildContext,
        plan: &'a Plan,
        inputs: &'a Inputs,
        bases: &Bases,
        (shape, disk_mib): (Shape, u32),
        scratch: &'a Path,
    ) -> Result<Self> {
        let (mut all, mut progress) = (Vec::<StageDisk>::new(), Progress::new(job.build.clone()));
        for (index, stage) in plan.stages.iter().enumerate() {
            let (mut key, mib) = match &stage.base {
                dockerfile::Base::Stage(parent) => {
                    (all[parent.index].last_key().clone(), all[parent.index].mib)
                }
                dockerfile::Base::Named(name) => {
                    let (base, is_targets) = (&bases[name], plan.root(plan.target()).1 == index);
                    let mib =
                        if is_targets { disk_mib } else { disk_mib.max(base.default_disk_mib()) };
                    (Digest::of(format!("{} {mib}", base.identity)), mib)
                }
            };
            let mut keys = vec![key.clone()];
            for Step { action, location, .. } in &stage.steps {
                progress.add(0)?;
                let sources: Vec<_> =
                    action.stages().iter().map(|it| all[it.index].last_key()).collect();
                key = Digest::of(serde_json::to_vec(&(&key, action, sources))?);
                key = inputs.extend_key(key, action, &mut progress).context(location.clone())?;
                keys.push(key.clone());
            }
            all.push(StageDisk { path: scratch.join(format!("stage-{index}")), mib, keys });
        }
        Ok(Self { job, plan, inputs, shape, scratch, all, emptied: RefCell::default() })
    }

    /// Returns the target's disk.
    pub async fn build(self, bases: &mut Bases<'_>) -> Result<PathBuf> {
        let mut reservations = Vec::new();
        for (index, cached_steps) in self.find_cached() {
            let (stage, disk) = (&self.plan.stages[index], &self.all[index]);
            match (&stage.base, cached_steps) {
                (dockerfile::Base::Stage(parent), None) => {
                    clone_file(&self.all[parent.index].path, &disk.path)?;
                }
                (dockerfile::Base::Named(name), None) => {
                    self.make_base_disk(bases.get_mut(name).context("a base is missing")?, disk)
                        .await?;
                }
                (dockerfile::Base::Named(name), _) if !bases[name].layers.is_empty() => {
                    self.job.build.log_line("Its layers are cached");
                }
                _ => {}
            }
            let mut done = cached_steps.unwrap_or(0);
            stage.steps[..done]
                .iter()
                .for_each(|it| self.job.build.log_line(format!("Cached: {}", it.title)));
            while done < stage.steps.len() {
                done = self.run_in_one_guest(index, done).await?;
            }
            // The build's own reservation covers one disk. A finished stage's disk cannot grow, so
            // only its allocated size is reserved.
            if index != self.plan.target() {
                reservations.push(self.take_quota(allocated_bytes(&disk.path) >> 20).await?);
            }
        }
        Ok(self.all[self.plan.target()].path.clone())
    }

    /// Returns the stages to build, in order, each with its number of cached steps. That is `None`
    /// if not even the base is cached. Otherwise the cached disk has been put in place.
    fn find_cached(&self) -> Vec<(usize, Option<usize>)> {
        let (mut needed, mut found) = (HashSet::from([self.plan.target()]), Vec::new());
        for (index, (stage, disk)) in self.plan.stages.iter().zip(&self.all).enumerate().rev() {
            if !needed.contains(&index) {
                continue;
            }
            let is_cached = |key| {
                !self.job.request.spec.no_cache
                    && self.job.cache().copy_out(&disk_name(key), &disk.path)
            };
            let cached_steps = disk.keys.iter().rposition(is_cached);
            if let (dockerfile::Base::Stage(parent), None) = (&stage.base, cached_steps) {
                needed.insert(parent.index);
            }
            let to_run = &stage.steps[cached_steps.unwrap_or(0)..];
            needed.extend(to_run.iter().flat_map(|step| step.action.stages()).map(|it| it.index));
            found.insert(0, (index, cached_steps));
        }
        found
    }

    /// Makes the disk as it is before the first step.
    async fn make_base_disk(&self, base: &mut Base<'_>, disk: &StageDisk) -> Result<()> {
        let len = u64::from(disk.mib) << 20;
        if let Some(parent) = &base.parent {
            return Ok(
                clone_file(&parent.version.file(TemplateFile::Root), &disk.path)?.set_len(len)?
            );
        }
        if base.layers.is_empty() {
            return make_disk(&disk.path, len, None);
        }
        let blobs = fetch_layers(self.job, base).await?;
        if let Some(_room) = host_unpack::reserve(self.job, &base.layers, len) {
            host_unpack::make_disk_from_layers(self.job, &base.layers, blobs, (&disk.path, len))?;
            return self.add_to_cache(disk, 0, 0);
        }
        make_disk(&disk.path, len, None)?;
        let (guest, count) = (self.boot(disk, None, Vec::new()).await?, blobs.len());
        for ((layer, blob), number) in base.layers.iter().cloned().zip(blobs).zip(1..) {
            self.job.build.log_line(format!("Unpacking layer {number} of {count}"));
            guest.unpack_layer(layer, blob).await.with_context(|| format!("layer {number}"))?;
        }
        self.save_disk(&guest, disk, 0).await
    }

    /// Runs the stage's steps from `first` on, for as long as the disks that they need fit one
    /// guest. Returns the index of the first step that was not run.
    async fn run_in_one_guest(&self, index: usize, first: usize) -> Result<usize> {
        let (stage, disk) = (&self.plan.stages[index], &self.all[index]);
        let is_run = |step: &Step| matches!(step.action, Action::Run(_));
        // A guest configures itself from the files on its disk at boot, so an empty disk is filled
        // before the boot that runs commands.
        let fills_empty_disk = self.plan.root(index).0 == SCRATCH && !is_run(&stage.steps[first]);
        let (mut extra_disks, mut end) = (Vec::new(), first);
        for step in stage.steps[first..].iter().take_while(|it| !(fills_empty_disk && is_run(it))) {
            let mut more = ExtraDisk::needed_by(&step.action);
            more.retain(|disk| !extra_disks.contains(disk));
            if extra_disks.len() + more.len() > MAX_EXTRA_DISKS {
                break;
            }
            extra_disks.extend(more);
            end += 1;
        }
        let steps = &stage.steps[first..end];
        let guest =
            self.boot(disk, steps.iter().any(is_run).then_some(&stage.before), extra_disks).await?;
        for (step, done) in steps.iter().zip(first + 1..) {
            self.job.build.log_line(format!("Running {}", step.title));
            run_step(&guest, &step.action, self.inputs).await.context(step.location.clone())?;
            self.save_disk(&guest, disk, done).await?;
        }
        Ok(end)
    }

    async fn boot(
        &self,
        disk: &StageDisk,
        defaults: Option<&kindling_image::Defaults>,
        extra_disks: Vec<ExtraDisk>,
    ) -> Result<BuildGuest<'a>> {
        let writable = extra_disks.iter().filter(|it| !matches!(it, ExtraDisk::Stage(_))).count();
        let _quota = self.take_quota(writable as u64 * u64::from(disk.mib)).await?;
        let files = tempfile::tempdir_in(self.scratch)?;
        let prepare = |(number, extra): (usize, _)| {
            self.file_for(extra, files.path().join(number.to_string()), disk.mib)
        };
        let paths = extra_disks.iter().enumerate().map(prepare).collect::<Result<_>>()?;
        let spec =
            BootSpec { disk: &disk.path, purpose: Purpose::Build, defaults, extra_disks: paths };
        let booted = Booted::start(&self.job.host, self.shape, spec).await?;
        booted.instance.egress.iter().try_for_each(|egress| self.job.open_network(egress))?;
        Ok(BuildGuest { job: self.job, booted, extra_disks, _quota })
    }

    async fn take_quota(&self, disk_mib: u64) -> Result<QuotaReservation> {
        let caller = &self.job.caller;
        Ok(caller.within_quota(|| caller.reserve(Usage { disk_mib, ..Usage::default() })).await?)
    }

    /// Returns the file behind an extra disk. A new one is created at `new`, as large as the
    /// stage's disk.
    fn file_for(&self, extra: &ExtraDisk, new: PathBuf, mib: u32) -> Result<PathBuf> {
        let len = u64::from(mib) << 20;
        let is_cached = match extra {
            ExtraDisk::Stage(stage) => return Ok(self.all[stage.index].path.clone()),
            ExtraDisk::Scratch => false,
            ExtraDisk::Cache(name) => {
                let starts_empty = self.job.request.spec.no_cache
                    && self.emptied.borrow_mut().insert(name.clone());
                !starts_empty && self.job.cache().copy_out(name, &new)
            }
        };
        if !is_cached {
            make_disk(&new, len, None)?;
        } else if new.metadata()?.len() < len {
            fs::File::options().write(true).open(&new)?.set_len(len)?;
        }
        Ok(new)
    }

    /// Copies the guest's disk to the stage's, and caches it as the result of the first `done`
    /// steps.
    async fn save_disk(&self, guest: &BuildGuest<'_>, disk: &StageDisk, done: usize) -> Result<()> {
        guest.booted.sync().await?;
        let shared_bytes = disk.path.metadata()?.blocks() * 512;
        fs::remove_file(&disk.path)?;
        guest.booted.berth.vm.export_disk(Disk::Root, &disk.path)?;
        self.add_to_cache(disk, done, shared_bytes)
    }

    fn add_to_cache(&self, disk: &StageDisk, done: usize, shared_bytes: u64) -> Result<()> {
        let (path, draft) = (&disk.path, disk.path.with_extension("new"));
        self.job.add_to_cache(
            clone_file(path, &draft)?,
            &draft,
            &disk_name(&disk.keys[done]),
            shared_bytes,
        )?;
        Ok(self.job.host.space.check()?)
    }
}

fn disk_name(key: &Digest) -> String {
    format!("{}.ext4", key.hex())
}
