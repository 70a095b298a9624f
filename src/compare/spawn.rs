//! Starts a program from a child that holds next to no memory.
//!
//! The kernel's peak RSS for a process includes what it held before `exec`: under `posix_spawn`
//! all of its parent's memory, and after `fork` the parent's private pages and 64 KiB around each
//! page of code that it runs. With the standard library's spawn that is more than `true` needs.
//! So everything is prepared here first, and the child makes nothing but bare system calls.

use std::collections::BTreeMap;
use std::env;
use std::ffi::{CString, OsStr, OsString, c_char};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::ptr::null;

use nix::errno::Errno;
use nix::libc;
use nix::sys::signal::SigSet;
use nix::unistd::Pid;

use crate::binary::{self, c_string};

/// The size of the kernel's signal set, which glibc's begins with.
const SIGNAL_SET_BYTES: usize = 8;

pub struct Program {
    path: CString,
    arguments: Vec<CString>,
    environment: Vec<CString>,
}

impl Program {
    /// `command` must not be empty. `variables` are added to our own environment.
    pub fn new(command: &[OsString], variables: &[(OsString, OsString)]) -> io::Result<Self> {
        let name = &command[0];
        let path = match binary::find(name) {
            Some(path) => path.into(),
            // `execve` will say what is wrong with it.
            None if name.as_bytes().contains(&b'/') => name.clone(),
            None => return Err(Errno::ENOENT.into()),
        };
        let environment: BTreeMap<_, _> = env::vars_os().chain(variables.iter().cloned()).collect();
        let assignments = environment
            .into_iter()
            .map(|(name, value)| [name, value].join(OsStr::new("=")));
        Ok(Self {
            path: c_string(path),
            arguments: command.iter().map(c_string).collect(),
            environment: assignments.map(c_string).collect(),
        })
    }

    /// Starts it in a process group of its own, with this signal mask.
    pub fn spawn(&self, mask: &SigSet) -> io::Result<Pid> {
        let pointers = |strings: &[CString]| -> Vec<*const c_char> {
            let pointers = strings.iter().map(|string| string.as_ptr());
            pointers.chain([null()]).collect()
        };
        let (arguments, environment) = (pointers(&self.arguments), pointers(&self.environment));
        let (path, argv, envp) = (self.path.as_ptr(), arguments.as_ptr(), environment.as_ptr());
        let mask: *const libc::sigset_t = mask.as_ref();
        // A successful exec closes this pipe; a failed one sends its errno down it.
        let (mut failure, failure_writer) = io::pipe()?;
        let failure_fd = failure_writer.as_raw_fd();

        // SAFETY: the child only makes system calls, on strings and null-ended arrays that were
        // complete before the fork, and never returns.
        let child = unsafe {
            let child = libc::syscall(libc::SYS_fork);
            if child == 0 {
                libc::syscall(libc::SYS_setpgid, 0, 0);
                libc::syscall(
                    libc::SYS_rt_sigprocmask,
                    libc::SIG_SETMASK,
                    mask,
                    null::<u8>(),
                    SIGNAL_SET_BYTES,
                );
                libc::syscall(libc::SYS_execve, path, argv, envp);
                let errno = libc::__errno_location();
                libc::write(failure_fd, errno.cast(), size_of::<i32>());
                libc::_exit(1);
            }
            Errno::result(child)?
        };
        drop(failure_writer);
        let mut errno = [0; size_of::<i32>()];
        match failure.read(&mut errno)? {
            0 => Ok(Pid::from_raw(child as i32)),
            _ => Err(io::Error::from_raw_os_error(i32::from_ne_bytes(errno))),
        }
    }
}
