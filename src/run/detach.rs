//! A process on the side, which the program cannot wait for and which holds none of its files.
//!
//! Two forks would be a tenth of a launch, so until it calls `exec` the process shares the
//! launcher's memory, thread-local storage included. It makes bare system calls, and touches only
//! what is leaked for it here and, should a call fail, `errno`.

use std::ffi::{CString, c_char, c_int, c_void};
use std::mem::MaybeUninit;

use nix::libc;
use nix::sys::prctl::get_child_subreaper;
use nix::sys::signal::{SIGCHLD, SigSet};
use nix::sys::wait::waitpid;
use nix::unistd::Pid;

use super::confinement;

/// A run that ends sooner than this would gain nothing from work on the side.
const LONG_RUN_MILLISECONDS: c_int = 200;
const CLONE_FLAGS: c_int = libc::CLONE_VM | libc::SIGCHLD;
const STACK_BYTES: usize = 16 << 10;

struct Errand {
    /// Ends in a null.
    arguments: Vec<*const c_char>,
    program: u32,
    ended: libc::pollfd,
    stack: *mut c_void,
}

/// The child that starts the process and ends, while the launcher goes on. Dropping this reaps it.
pub struct Starter(Pid);

impl Drop for Starter {
    fn drop(&mut self) {
        let _ = waitpid(self.0, None);
    }
}

/// Runs ptrpress with these `arguments`, at the lowest priority, if this process lives long enough.
pub fn when_the_run_is_long(arguments: impl IntoIterator<Item = CString>) -> Option<Starter> {
    let program = std::process::id();
    // Orphans would come back to this very process, and its SIGCHLD could be left pending.
    let child_signal_blocked = SigSet::thread_get_mask().is_ok_and(|mask| mask.contains(SIGCHLD));
    if confinement::is_filtered()
        || program == 1
        || get_child_subreaper() != Ok(false)
        || child_signal_blocked
    {
        return None;
    }
    let errand = Box::into_raw(Box::new(Errand {
        arguments: (arguments.into_iter())
            .map(|argument| argument.into_raw().cast_const())
            .chain([std::ptr::null()])
            .collect(),
        program,
        ended: libc::pollfd {
            fd: -1,
            events: libc::POLLIN,
            revents: 0,
        },
        stack: new_stack(),
    }));
    // SAFETY: the child has a stack of its own, and the launcher is done with `errand`.
    let child = unsafe { libc::clone(leave_orphan, new_stack(), CLONE_FLAGS, errand.cast()) };
    (child > 0).then(|| Starter(Pid::from_raw(child)))
}

/// The top of a stack that is never freed.
fn new_stack() -> *mut c_void {
    let stack: &mut [MaybeUninit<u128>] = Box::leak(Box::new_uninit_slice(STACK_BYTES / 16));
    stack.as_mut_ptr_range().end.cast()
}

extern "C" fn leave_orphan(errand: *mut c_void) -> c_int {
    // SAFETY: `errand` is ours until the clone, and the descriptors are this process's copies.
    unsafe {
        let fields = &mut *errand.cast::<Errand>();
        if libc::syscall(libc::SYS_close_range, 0, u32::MAX, 0) == 0 {
            libc::setsid();
            libc::chdir(c"/".as_ptr());
            fields.ended.fd = libc::syscall(libc::SYS_pidfd_open, fields.program, 0) as c_int;
        }
        if fields.ended.fd >= 0 {
            libc::clone(wait_and_run, fields.stack, CLONE_FLAGS, errand);
        }
    }
    0
}

extern "C" fn wait_and_run(errand: *mut c_void) -> c_int {
    // SAFETY: `errand` is ours alone, and the launcher never changes `environ`.
    unsafe {
        let errand = &mut *errand.cast::<Errand>();
        // First, so that waking at the program's end does not delay whoever waits for that.
        let lowest = libc::sched_param { sched_priority: 0 };
        libc::sched_setscheduler(0, libc::SCHED_IDLE, &lowest);
        let ended = &raw mut errand.ended;
        if libc::syscall(libc::SYS_poll, ended, 1, LONG_RUN_MILLISECONDS) == 0 {
            libc::execv(c"/proc/self/exe".as_ptr(), errand.arguments.as_ptr());
        }
    }
    0
}
