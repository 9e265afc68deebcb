//! Thin wrappers for the system calls that `rustix` lacks.

use std::ffi::c_void;
use std::io;
use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::path::PathBuf;

use rustix::net::{AddressFamily, SocketFlags, SocketType};

fn check(result: libc::c_int) -> io::Result<libc::c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// # Safety
/// `T` must be the type that `operation` takes.
pub unsafe fn ioctl<T>(fd: BorrowedFd, operation: libc::c_ulong, value: &mut T) -> io::Result<()> {
    // SAFETY: the caller vouches for the type, and the reference is valid for the call.
    check(unsafe { libc::ioctl(fd.as_raw_fd(), operation, value as *mut T) }).map(drop)
}

/// A path to the file that `fd` refers to, valid while `fd` is open.
pub fn fd_path(fd: &impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd()).into()
}

pub fn vsock_listener(port: u32) -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(AddressFamily::VSOCK, SocketType::STREAM, flags, None)?;
    let address = libc::sockaddr_vm {
        svm_family: libc::AF_VSOCK as libc::sa_family_t,
        svm_reserved1: 0,
        svm_port: port,
        svm_cid: libc::VMADDR_CID_ANY,
        svm_zero: [0; 4],
    };
    let len = size_of_val(&address) as libc::socklen_t;
    // SAFETY: the pointer and length describe `address`, which outlives the call.
    check(unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), len) })?;
    rustix::net::listen(&socket, 4)?;
    Ok(socket)
}

/// Blocks each `execve` of a file on one file system until [`Fanotify::allow`] is called.
pub struct Fanotify(OwnedFd);

impl Fanotify {
    pub fn block_programs_on(file_system: BorrowedFd) -> io::Result<Self> {
        let flags = libc::FAN_CLASS_CONTENT | libc::FAN_CLOEXEC | libc::FAN_UNLIMITED_MARKS;
        let opened_as = (libc::O_RDONLY | libc::O_CLOEXEC) as libc::c_uint;
        // SAFETY: the call takes only flags, and the descriptor is new.
        let this =
            Self(unsafe { OwnedFd::from_raw_fd(check(libc::fanotify_init(flags, opened_as))?) });
        this.mark(libc::FAN_MARK_FILESYSTEM, 0, file_system).map(|()| this)
    }

    /// Stops blocking `file`, until it is changed or leaves the kernel's cache.
    pub fn ignore(&self, file: BorrowedFd) -> io::Result<()> {
        self.mark(libc::FAN_MARK_IGNORED_MASK | libc::FAN_MARK_EVICTABLE, 0, file)
    }

    pub fn ignore_children(&self, folder: BorrowedFd) -> io::Result<()> {
        self.mark(libc::FAN_MARK_IGNORE_SURV, libc::FAN_EVENT_ON_CHILD, folder)
    }

    fn mark(&self, flags: libc::c_uint, events: u64, file: BorrowedFd) -> io::Result<()> {
        let (flags, events) = (libc::FAN_MARK_ADD | flags, libc::FAN_OPEN_EXEC_PERM | events);
        let (own, file) = (self.0.as_raw_fd(), file.as_raw_fd());
        // SAFETY: with a null path, the call marks the file that the descriptor is for.
        check(unsafe { libc::fanotify_mark(own, flags, events, file, std::ptr::null()) }).map(drop)
    }

    /// Waits for a blocked `execve`, and returns the program's file.
    pub fn next_program(&self) -> io::Result<OwnedFd> {
        use libc::fanotify_event_metadata as Event;
        let mut event = [0; size_of::<Event>()];
        rustix::io::retry_on_intr(|| rustix::io::read(&self.0, &mut event))?;
        let fd = event[offset_of!(Event, fd)..].first_chunk().map(|fd| i32::from_ne_bytes(*fd));
        let fd = fd.filter(|fd| *fd >= 0).ok_or(io::ErrorKind::InvalidData)?;
        // SAFETY: the kernel opened this descriptor for the reader of the event.
        Ok(unsafe { OwnedFd::from_raw_fd(fd) })
    }

    pub fn allow(&self, program: BorrowedFd) -> io::Result<()> {
        let response = [program.as_raw_fd().to_ne_bytes(), libc::FAN_ALLOW.to_ne_bytes()].concat();
        Ok(rustix::io::write(&self.0, &response).map(drop)?)
    }
}

/// Turns SIGCHLD into a readable descriptor.
pub fn child_signals() -> io::Result<OwnedFd> {
    // SAFETY: an all-zero set is empty, the calls get valid pointers, and the descriptor is new.
    unsafe {
        // Rust ignores SIGPIPE, which commands would inherit. PID 1 is immune to it anyway.
        libc::signal(libc::SIGPIPE, libc::SIG_DFL);
        let mut set = std::mem::zeroed();
        libc::sigaddset(&mut set, libc::SIGCHLD);
        check(libc::sigprocmask(libc::SIG_BLOCK, &set, std::ptr::null_mut()))?;
        let fd = check(libc::signalfd(-1, &set, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK))?;
        Ok(OwnedFd::from_raw_fd(fd))
    }
}

pub fn unblock_signals() {
    // SAFETY: an all-zero set is empty, and the old mask may be null.
    unsafe { libc::sigprocmask(libc::SIG_SETMASK, &std::mem::zeroed(), std::ptr::null_mut()) };
}

/// Keeps freed memory for the next allocation. A transfer would otherwise return its buffers to the
/// kernel after each chunk, and fault them in again.
pub fn keep_freed_memory() {
    // SAFETY: the call takes only numbers.
    unsafe { libc::mallopt(libc::M_TRIM_THRESHOLD, 4 << 20) };
    // SAFETY: as above.
    unsafe { libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20) };
}

/// Raises the agent's priority, so it answers however busy the commands are. Children do not
/// inherit the priority.
pub fn raise_priority() -> io::Result<()> {
    let policy = libc::SCHED_OTHER | libc::SCHED_RESET_ON_FORK;
    // SAFETY: the parameter is valid for the call.
    check(unsafe {
        libc::sched_setscheduler(0, policy, &libc::sched_param { sched_priority: 0 })
    })?;
    Ok(rustix::process::setpriority_process(None, -20)?)
}

/// Runs `child` in a new process inside `cgroup`, and returns its pid once it has exec'd or exited.
///
/// This is `vfork` with `CLONE_INTO_CGROUP`, which no library offers. It copies no page tables,
/// and avoids moving a process between cgroups, which waits for an RCU grace period.
///
/// # Safety
/// `child` shares this process's memory. It may only make system calls, must end in `execve` or
/// `_exit`, and must need less than 64 KiB of stack.
pub unsafe fn vfork_into<F: FnMut()>(cgroup: BorrowedFd, mut child: F) -> io::Result<u32> {
    const CLONE_INTO_CGROUP: u64 = 1 << 33;
    #[repr(align(16))]
    struct Stack(#[expect(dead_code)] [u8; 64 * 1024]);

    extern "C" fn enter<F: FnMut()>(child: *mut c_void) {
        // SAFETY: this is the pointer to `child` made below, whose owner is suspended.
        unsafe { (*child.cast::<F>())() }
    }

    let mut stack = std::mem::MaybeUninit::<Stack>::uninit();
    // SAFETY: `clone_args` holds only integers.
    let mut args: libc::clone_args = unsafe { std::mem::zeroed() };
    args.flags = (libc::CLONE_VM | libc::CLONE_VFORK) as u64 | CLONE_INTO_CGROUP;
    args.exit_signal = libc::SIGCHLD as u64;
    args.stack = stack.as_mut_ptr() as u64;
    args.stack_size = size_of::<Stack>() as u64;
    args.cgroup = cgroup.as_raw_fd() as u64;
    let result: i64;
    // SAFETY: the child starts on its own aligned stack and never leaves this block. The parent
    // is suspended until the child is done with that stack and with `child`.
    unsafe {
        std::arch::asm!(
            "syscall",
            "test rax, rax",
            "jnz 2f",
            "mov rdi, r12",
            "call r13",
            "ud2",
            "2:",
            inlateout("rax") libc::SYS_clone3 => result,
            in("rdi") &raw const args,
            in("rsi") size_of::<libc::clone_args>(),
            in("r12") &raw mut child,
            in("r13") enter::<F> as extern "C" fn(*mut c_void),
            out("rcx") _,
            out("r11") _,
        );
    }
    u32::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result as i32))
}
