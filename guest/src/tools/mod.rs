//! The agent's program as a tool: a process that does one job for the host, as the job's user.

mod build;
mod files;
mod for_user;
mod listing;
mod metadata;
mod port;
mod watch;
mod write;

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use flate2::bufread::MultiGzDecoder;
use kindling_archive::{AttributePolicy, Choice, Unpacker};
use kindling_wire::path;
use kindling_wire::tool::{self, Reply, Tool, Unpacking};
use rustix::io::Errno;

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
    let tool = tool::read_request(&mut input)?;
    // With a whole window in the pipe, the agent and the tool switch a quarter as often.
    for pipe in [&input, &*out] {
        let _ = rustix::pipe::fcntl_setpipe_size(pipe, kindling_wire::WINDOW_BYTES as usize);
    }
    match tool {
        Tool::Read { path } => files::read(&locate(&path), out).with_context(cannot("read", &path)),
        Tool::Write { path, mode } => {
            write::run(&locate(&path), mode, input, out).with_context(cannot("write", &path))
        }
        Tool::Stat { path, follow } => {
            files::stat(&locate(&path), follow, out).with_context(cannot("find", &path))
        }
        Tool::List { path, after, limit } => {
            files::list(&locate(&path), &after, limit, out).with_context(cannot("list", &path))
        }
        Tool::MakeFolder { path, .. } => {
            Unpacker::new(Path::new("/"), &locate(&path), AttributePolicy::Exact)?;
            files::stat(&locate(&path), true, out)
        }
        Tool::Move { from, to } => files::rename(&locate(&from), &locate(&to), out)
            .with_context(|| format!("cannot move {from:?} to {to:?}")),
        Tool::Remove { path, recursive } => {
            // Checked first, since joined to the home directory the path would have a file name.
            ensure!(Path::new(&path).file_name().is_some(), "give the folder by its name");
            files::remove(&locate(&path), recursive).with_context(cannot("remove", &path))
        }
        Tool::Watch { path, recursive } => watch::run(&locate(&path), recursive, None, None, out)
            .with_context(cannot("watch", &path)),
        Tool::Pack { path } => {
            std::fs::read_dir(locate(&path)).with_context(cannot("pack", &path))?;
            reply(out, &READY)?;
            let out = BufWriter::with_capacity(BUFFER_BYTES, out);
            kindling_archive::pack(&locate(&path), out, |_| Choice::Take)
        }
        Tool::Unpack { path, how: Unpacking::Plain } => {
            let policy = AttributePolicy::Plain { umask: 0 };
            unpack(Unpacker::new(Path::new("/"), &locate(&path), policy)?, input)
        }
        Tool::Unpack { path, how: Unpacking::Layer } => {
            unpack(Unpacker::for_layer(path.as_ref())?, input)
        }
        Tool::SetAttributes { path, uid, gid, mode } => {
            files::set_attributes(&locate(&path), (uid, gid), mode, out)
                .with_context(cannot("change", &path))
        }
        Tool::Connect { port } => port::run(port, input, output),
        Tool::UserFileOp { user, path, op } => for_user::run(&user, &path, op, input, out),
        Tool::Build(tool) => build::run(tool, input, out),
    }
}

/// A relative path starts at the user's home, even if that does not exist yet.
fn locate(text: &str) -> PathBuf {
    let home = std::env::var_os("HOME").unwrap_or_default();
    Path::new("/").join(home).join(path::from_text(text))
}

fn cannot(verb: &str, path: &str) -> impl FnOnce() -> String {
    move || format!("cannot {verb} {path:?}")
}

fn reply(out: &mut impl Write, reply: &Reply) -> Result<()> {
    Ok(out.write_all(&tool::encode(reply))?)
}

fn unpack(unpacker: Unpacker, input: File) -> Result<()> {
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
