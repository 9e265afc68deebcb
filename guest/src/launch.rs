//! Starts one process: its user, directory, environment and standard streams.

use std::collections::BTreeMap;
use std::ffi::{CString, c_char};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use kindling_wire::{Mode, Program, Spawn, path};
use rustix::io::Errno;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Gid, Uid, chdir, ioctl_tiocsctty, setsid};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use crate::account::Account;
use crate::{profile, sys, terminal, tools, trust};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const SHELLS: [&str; 4] = ["/bin/bash", "/usr/bin/bash", "/usr/local/bin/bash", "/bin/sh"];

/// A started process, and the agent's non-blocking ends of its pipes.
pub struct Process {
    pub pid: u32,
    pub stdin: Option<OwnedFd>,
    pub stdout: OwnedFd,
    pub stderr: Option<OwnedFd>,
    pub terminal: Option<OwnedFd>,
}

#[derive(Clone, Copy)]
enum Step {
    Prepare,
    EnterFolder,
    Execute,
}

/// Everything the child needs, allocated beforehand, since the child may not allocate.
struct ExecPlan {
    /// Files to try, in order, as `execvp` does.
    candidates: Vec<CString>,
    argv: Vec<CString>,
    env: Vec<CString>,
    cwd: CString,
    cwd_is_required: bool,
    has_terminal: bool,
    ids: Option<(Uid, Gid, Vec<Gid>)>,
}

pub fn start(
    spawn: &Spawn,
    mode: Mode,
    sandbox_env: &[(String, String)],
    cgroup: BorrowedFd,
    null: BorrowedFd,
) -> Result<Process> {
    let plan = ExecPlan::new(spawn, mode, sandbox_env)?;
    let set_nonblocking = |fd: OwnedFd| rustix::io::ioctl_fionbio(&fd, true).map(|()| fd);
    if let Some(size) = mode.terminal {
        let (ours, theirs) = terminal::open(size).context("cannot open a terminal")?;
        let (ours, theirs) = (set_nonblocking(ours)?, plan.chown_to_user(theirs)?);
        let (stdin, stdout) = (Some(ours.try_clone()?), ours.try_clone()?);
        let pid = execute(&plan, cgroup, [theirs.as_fd(); 3])?;
        return Ok(Process { pid, stdin, stdout, stderr: None, terminal: Some(ours) });
    }
    let has_input = mode.is_interactive || !spawn.stdin.is_empty();
    let stdin = has_input.then(|| plan.pipe()).transpose()?;
    let (stdout, stderr) = (plan.pipe()?, plan.pipe()?);
    let input = stdin.as_ref().map_or(null, |pipe| pipe.0.as_fd());
    let pid = execute(&plan, cgroup, [input, stdout.1.as_fd(), stderr.1.as_fd()])?;
    let stdin = stdin.map(|pipe| set_nonblocking(pipe.1)).transpose()?;
    Ok(Process {
        pid,
        stdin,
        stdout: set_nonblocking(stdout.0)?,
        stderr: Some(set_nonblocking(stderr.0)?),
        terminal: None,
    })
}

fn execute(plan: &ExecPlan, cgroup: BorrowedFd, streams: [BorrowedFd; 3]) -> Result<u32> {
    let (argv, env) = (pointers(&plan.argv), pointers(&plan.env));

    let mut failure = None;
    let child = || {
        failure = Some(plan.exec_program(streams, &argv, &env));
        // SAFETY: `_exit` runs no destructors, so the shared memory stays intact.
        unsafe { libc::_exit(127) }
    };
    // SAFETY: the child makes only system calls, on little stack, and then execs or exits.
    let pid = unsafe { sys::vfork_into(cgroup, child) }.context("cannot make a process")?;
    if let Some((step, errno)) = failure {
        let error = io::Error::from(errno);
        return Err(match step {
            Step::Prepare => anyhow!("cannot prepare the process: {error}"),
            Step::EnterFolder => anyhow!("cannot enter {:?}: {error}", plan.cwd.to_string_lossy()),
            Step::Execute => anyhow!("cannot run {:?}: {error}", plan.argv[0].to_string_lossy()),
        });
    }
    Ok(pid)
}

impl ExecPlan {
    fn new(spawn: &Spawn, mode: Mode, sandbox_env: &[(String, String)]) -> Result<Self> {
        let account = match &spawn.user {
            Some(user) => Account::find(user)
                .with_context(|| format!("there is no user or group {user:?}"))?,
            None => Account::root(),
        };
        let mut env = BTreeMap::from([
            ("HOME", &*account.home),
            ("LANG", "C.UTF-8"),
            ("LOGNAME", &account.name),
            ("PATH", DEFAULT_PATH),
            ("USER", &account.name),
        ]);
        env.extend(trust::VARIABLES);
        env.extend(mode.terminal.map(|_| ("TERM", "xterm-256color")));
        env.extend(sandbox_env.iter().chain(&spawn.env).map(|(name, value)| (&**name, &**value)));
        if env["PATH"] != DEFAULT_PATH {
            env.insert(profile::SAVED_PATH, env["PATH"]);
        }
        let argv = match &spawn.program {
            Program::Argv(argv) => argv.iter().map(String::as_str).collect(),
            Program::Shell(script) => {
                let shell = SHELLS.into_iter().find(|shell| Path::new(shell).exists());
                vec![shell.context("the image has neither bash nor sh")?, "-c", "--", script]
            }
            Program::Tool => {
                // The image's variables are meant for its own C library, and could break the
                // agent's.
                env = BTreeMap::from([("HOME", &*account.home)]);
                vec![tools::NAME]
            }
        };
        let program = *argv.first().context("argv is empty")?;
        let candidates = if spawn.program == Program::Tool {
            c_strings(["/proc/self/exe"])
        } else if program.contains('/') || program.is_empty() {
            c_strings([program])
        } else {
            c_strings(
                env["PATH"]
                    .split(':')
                    .map(|dir| Path::new(dir).join(program).display().to_string()),
            )
        };
        let home = Path::new(&account.home);
        let cwd = spawn.cwd.as_ref().map_or(home.to_owned(), |cwd| home.join(path::from_text(cwd)));
        let groups = account.groups.iter().map(|&gid| Gid::from_raw(gid)).collect();
        let ids = (Uid::from_raw(account.uid), Gid::from_raw(account.gid), groups);
        Ok(Self {
            candidates: candidates?,
            argv: c_strings(argv)?,
            env: c_strings(env.iter().map(|(name, value)| format!("{name}={value}")))?,
            cwd: CString::new(cwd.into_os_string().into_encoded_bytes())?,
            cwd_is_required: spawn.cwd.is_some(),
            has_terminal: mode.terminal.is_some(),
            ids: spawn.user.is_some().then_some(ids),
        })
    }

    fn pipe(&self) -> Result<(OwnedFd, OwnedFd)> {
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC).context("cannot make a pipe")?;
        Ok((self.chown_to_user(reader)?, writer))
    }

    /// Makes the user the stream's owner, or opening `/dev/stdout` would be refused.
    fn chown_to_user(&self, stream: OwnedFd) -> Result<OwnedFd> {
        if let Some((uid, ..)) = self.ids {
            rustix::fs::fchown(&stream, Some(uid), None)?;
        }
        Ok(stream)
    }

    /// Runs in the child, and returns only on failure.
    fn exec_program(
        &self,
        streams: [BorrowedFd; 3],
        argv: &[*const c_char],
        env: &[*const c_char],
    ) -> (Step, Errno) {
        if let Err(errno) = self.prepare(streams) {
            return (Step::Prepare, errno);
        }
        if let Err(errno) = chdir(&*self.cwd)
            && self.cwd_is_required
        {
            return (Step::EnterFolder, errno);
        }
        let mut worst = Errno::NOENT;
        for path in &self.candidates {
            // SAFETY: both arrays end in null, and point into strings that `self` owns.
            unsafe { libc::execve(path.as_ptr(), argv.as_ptr(), env.as_ptr()) };
            match Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::INVAL) {
                Errno::NOENT | Errno::NOTDIR => {}
                Errno::ACCESS => worst = Errno::ACCESS,
                errno => return (Step::Execute, errno),
            }
        }
        (Step::Execute, worst)
    }

    fn prepare(&self, [stdin, stdout, stderr]: [BorrowedFd; 3]) -> Result<(), Errno> {
        sys::unblock_signals();
        setsid()?;
        if self.has_terminal {
            ioctl_tiocsctty(stdin)?;
        }
        dup2_stdin(stdin)?;
        dup2_stdout(stdout)?;
        dup2_stderr(stderr)?;
        if let Some((uid, gid, groups)) = &self.ids {
            set_thread_groups(groups)?;
            set_thread_res_gid(*gid, *gid, *gid)?;
            set_thread_res_uid(*uid, *uid, *uid)?;
        }
        Ok(())
    }
}

fn c_strings(texts: impl IntoIterator<Item: Into<Vec<u8>>>) -> Result<Vec<CString>> {
    Ok(texts.into_iter().map(CString::new).collect::<Result<_, _>>()?)
}

fn pointers(strings: &[CString]) -> Vec<*const c_char> {
    strings.iter().map(|string| string.as_ptr()).chain([std::ptr::null()]).collect()
}
