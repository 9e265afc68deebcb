//! Makes a disk from an image's layers with no guest: they are unpacked into a directory on the
//! host, and `mkfs.ext4` packs that. This is many times faster than streaming them into a guest.
//!
//! Only the admin key's builds do this, since the host parses the layers. A child process unpacks
//! each, so that no archive can exhaust the daemon's memory or stack.

use std::io::{self, BufReader, BufWriter, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{ChildStdin, Command, Stdio};

use anyhow::{Context, Result, anyhow, ensure};
use kindling_archive::Unpacker;
use kindling_image::{Blob, Layer};
use kindling_snapfs::{make_disk, run_tool};
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::context::BuildContext;
use crate::progress::Progress;

/// The argument with which this program must call [`unpack_standard_input`].
pub const UNPACK_SUBCOMMAND: &str = "unpack-layer";

const MAX_UNPACKER_BYTES: u64 = 2 << 30;
const BUFFER_BYTES: usize = 1 << 20;

/// The status of an unpacker that has run out of room.
const NO_ROOM: u8 = 2;

const REMEDY: &str = "give the template more disk_mib";

/// If this build may unpack on the host, reserves room in the store for both the directory and a
/// disk of at most `len` bytes.
pub fn reserve(job: &BuildContext, layers: &[Layer], len: u64) -> Option<impl Sized> {
    // Layers unpack to about three times their size, if they are compressed.
    let unpacked = |layer: &Layer| match &layer.blob {
        Some(blob) if !blob.is_compressed() => layer.len,
        _ => layer.len.saturating_mul(3),
    };
    let expected = layers.iter().map(unpacked).fold(0, u64::saturating_add).min(len);
    let is_trusted = job.caller.is_admin() && job.host.config.unpack_on_host;
    is_trusted.then(|| job.host.space.reserve(2 * expected).ok()).flatten()
}

/// This blocks.
pub fn make_disk_from_layers(
    job: &BuildContext,
    layers: &[Layer],
    blobs: Vec<Blob>,
    (disk, len): (&Path, u64),
) -> Result<()> {
    let scratch = job.host.store.scratch("layers")?;
    let tree = scratch.path().join("tree");
    std::fs::create_dir(&tree)?;
    let unpack_all = || {
        for ((layer, blob), number) in layers.iter().zip(blobs).zip(1..) {
            job.build.log_line(format!("Unpacking layer {number} of {}", layers.len()));
            unpack(job, layer, &blob, &tree, len).with_context(|| format!("layer {number}"))?;
        }
        job.build.log_line("Making its disk");
        make_disk(disk, len, Some(&tree)).map_err(|error| match job.host.space.check() {
            Err(full) => full.into(),
            Ok(()) => anyhow!("its files do not fit its disk ({error:#}); {REMEDY}"),
        })
    };
    // `rm` needs no stack or descriptor for each level of a deep tree.
    unpack_all().and(run_tool(Command::new("rm").arg("-rf").arg(&tree)).map(drop))
}

fn unpack(job: &BuildContext, layer: &Layer, blob: &Blob, tree: &Path, len: u64) -> Result<()> {
    // A sparse entry writes far more than it reads, so the checks on the input are not enough.
    let reserve_mib = job.host.config.limits.store_reserve_mib.into();
    let most = len.min(job.host.space.measure()?.saturating_sub(reserve_mib) << 20);
    let mut command = Command::new("/proc/self/exe");
    command.arg0("kindling").arg(UNPACK_SUBCOMMAND).arg(tree).arg(most.to_string()).env_clear();
    let mut child = command.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let pipe = child.stdin.take().context("it has a pipe")?;
    let _ = rustix::pipe::fcntl_setpipe_size(&pipe, BUFFER_BYTES);
    let mut feed = Feed { pipe, job, progress: Progress::new(job.build.clone()), is_closed: false };
    let mut out = BufWriter::with_capacity(BUFFER_BYTES, &mut feed);
    let fed = layer.write(blob, &mut out).and_then(|()| Ok(out.flush()?));
    drop(out.into_parts());
    // If the pipe broke, the unpacker's error is the cause.
    let fed = if feed.is_closed { Ok(()) } else { fed };
    drop(feed);
    let output = child.wait_with_output()?;
    fed?;
    job.host.space.check()?;
    let message = String::from_utf8_lossy(&output.stderr);
    let remedy = if most < len { "the store is full; see `kindling store`" } else { REMEDY };
    ensure!(output.status.code() != Some(NO_ROOM.into()), "{message}; {remedy}");
    ensure!(
        output.status.success() || !message.is_empty(),
        "the unpacker ended: {}",
        output.status
    );
    ensure!(output.status.success(), "{message}");
    Ok(())
}

/// The unpacker's input. Writing fails if the build is cancelled, or the store is full.
struct Feed<'a> {
    pipe: ChildStdin,
    job: &'a BuildContext,
    progress: Progress,
    is_closed: bool,
}

impl Write for Feed<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.progress.add(bytes.len())?;
        self.job.host.space.check().map_err(io::Error::other)?;
        self.pipe.write_all(bytes).map(|()| bytes.len()).inspect_err(|_| self.is_closed = true)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Unpacks one layer into `root`, and returns the process's exit status.
pub fn unpack_standard_input(root: &Path, max_bytes: u64) -> u8 {
    let run = || {
        let most = Some(MAX_UNPACKER_BYTES);
        setrlimit(Resource::Data, Rlimit { current: most, maximum: most })?;
        // Directories that a layer only implies get the same mode as in a guest.
        rustix::process::umask(0o022.into());
        let mut input = BufReader::with_capacity(BUFFER_BYTES, io::stdin().lock());
        Unpacker::for_layer(root)?.with_limit(max_bytes).unpack(&mut input)?;
        anyhow::Ok(io::copy(&mut input, &mut io::sink())?)
    };
    let Err(error) = run() else { return 0 };
    // The daemon reads this only after the exit, so it must fit a pipe.
    eprint!("{:.4000}", format!("{error:#}"));
    let is_full = |cause: &io::Error| cause.kind() == io::ErrorKind::StorageFull;
    if error.downcast_ref().is_some_and(is_full) { NO_ROOM } else { 1 }
}
