//! The agent's program as a tool: a process that does one job for the host, as the job's user.

mod errand;
mod files;
mod port;
mod watch;

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use flate2::bufread::MultiGzDecoder;
use kindling_archive::{Choice, Fidelity, Unpacker};
use kindling_wire::tool::{self, Reply, Tool, Unpacking};
use rustix::io::Errno;

use crate::account::Account;

/// What a tool has as `argv[0]`.
pub const NAME: &str = "kindling-tool";

const BUFFER_BYTES: usize = 64 * 1024;
const READY: Reply = Reply::Ready { len: None };

pub fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    eprint!("{error:#}");
    let errno = error.chain().find_map(|cause| {
        let of_io = || Errno::from_io_error(cause.downcast_ref()?);
        cause.downcast_ref().copied().or_else(of_io)
    });
    ExitCode::from(errno.unwrap_or(Errno::INVAL).raw_os_error() as u8)
}

fn run() -> Result<()> {
    // The standard library's own handles would add a buffer, and flush it at each line.
    let mut input = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let out = &mut output;
    match read_request(&mut input)? {
        Tool::Read { path } => files::read(path.as_ref(), out).with_context(cannot("read", &path)),
        Tool::Write { path, mode } => {
            files::write(&path, mode, input, out).with_context(cannot("write", &path))
        }
        Tool::Stat { path, follow } => {
            files::stat(path.as_ref(), follow, out).with_context(cannot("find", &path))
        }
        Tool::List { path, after, limit } => {
            files::list(&path, &after, limit, out).with_context(cannot("list", &path))
        }
        Tool::MakeFolder { path, owner } => {
            let fidelity = owner.map_or(Ok(Fidelity::Exact), |owner| owned_by(&owner))?;
            unpacker(&path, fidelity)?;
            files::stat(path.as_ref(), true, out)
        }
        Tool::Move { from, to } => files::rename(from.as_ref(), to.as_ref(), out)
            .with_context(|| format!("cannot move {from:?} to {to:?}")),
        Tool::Remove { path, recursive } => {
            files::remove(path.as_ref(), recursive).with_context(cannot("remove", &path))
        }
        Tool::Watch { path, recursive } => {
            watch::run(path.as_ref(), recursive, None, out).with_context(cannot("watch", &path))
        }
        Tool::Pack { path } => {
            std::fs::read_dir(&path).with_context(cannot("pack", &path))?;
            reply(out, &READY)?;
            let out = BufWriter::with_capacity(BUFFER_BYTES, out);
            kindling_archive::pack(path.as_ref(), out, |_| Choice::Take)
        }
        Tool::Unpack { path, how } => unpack(&path, how, input),
        Tool::Connect { port } => port::run(port, input, output),
        Tool::Errand { user, path, errand } => errand::run(&user, &path, errand, input, out),
    }
}

fn cannot(verb: &str, path: &str) -> impl FnOnce() -> String {
    move || format!("cannot {verb} {path:?}")
}

fn read_request(input: &mut File) -> Result<Tool> {
    let mut len = [0; 4];
    input.read_exact(&mut len)?;
    let mut record = len.to_vec();
    input.take(u32::from_le_bytes(len).into()).read_to_end(&mut record)?;
    tool::take(&mut &record[..])?.context("the request is cut short")
}

fn reply(out: &mut impl Write, reply: &Reply) -> Result<()> {
    Ok(out.write_all(&tool::encode(reply))?)
}

/// As in a Dockerfile's `--chown`, a number alone is the group's too.
fn owned_by(owner: &str) -> Result<Fidelity> {
    let found = || Account::find(owner).map(|account| (account.uid, account.gid));
    let ids = owner.parse().ok().map(|id| (id, id)).or_else(found);
    let (uid, gid) = ids.with_context(|| format!("there is no user or group {owner:?}"))?;
    Ok(Fidelity::OwnedBy(uid, gid))
}

fn unpacker(path: &str, fidelity: Fidelity) -> Result<Unpacker> {
    Unpacker::new(Path::new("/"), &std::path::absolute(path)?, fidelity)
}

fn unpack(path: &str, how: Unpacking, input: File) -> Result<()> {
    let unpacker = match how {
        Unpacking::Plain => unpacker(path, Fidelity::Plain { umask: 0 })?,
        Unpacking::Exact(None) => unpacker(path, Fidelity::Exact)?,
        Unpacking::Exact(Some(owner)) => unpacker(path, owned_by(&owner)?)?,
        Unpacking::Layer => Unpacker::for_layer(path.as_ref())?,
    };
    let mut start = Vec::new();
    (&input).take(2).read_to_end(&mut start)?;
    let mut input = BufReader::with_capacity(BUFFER_BYTES, start.as_slice().chain(input));
    let mut archive: Box<dyn Read> = match input.fill_buf()? {
        [0x1f, 0x8b] => Box::new(MultiGzDecoder::new(input)),
        _ => Box::new(input),
    };
    unpacker.unpack(&mut archive)?;
    // A checksum follows the end of the archive.
    io::copy(&mut archive, &mut io::sink()).map(drop).context("the archive is damaged")
}

/// `io::copy` would splice, which holds the pipe's lock while it waits for the other side, and so
/// would block the agent at the pipe's other end.
fn relay(mut from: impl Read, mut to: impl Write) -> io::Result<()> {
    let mut buffer = vec![0; BUFFER_BYTES];
    loop {
        match from.read(&mut buffer)? {
            0 => return Ok(()),
            len => to.write_all(&buffer[..len])?,
        }
    }
}
