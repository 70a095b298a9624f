//! Every system call that the runtime knows: what it hands to the kernel, and what else it needs.
#![allow(non_upper_case_globals, reason = "libc spells the calls so")]

use libc::*;

use super::arguments::{self, Keep};
use super::call::Call;
use super::copies::{self, Copies};
use super::{exec, futex, locking, memory, restrictions, signals, tasks};

/// Returns the call's result, or `None` if emitted code is still to make it.
type Action = fn(&Call) -> Option<i64>;

#[derive(Default)]
pub struct Row {
    /// The arguments that lead to bytes which the kernel uses only during the call, and not for their address.
    buffers: &'static [u8],
    /// Copies what is more than one pointer away.
    structures: Option<fn(&mut Copies)>,
    /// How many registers may hold an address that no copy can stand in for, and what that needs. Those
    /// beyond have leftovers, often a node's address.
    addresses: Option<(usize, Keep)>,
    /// Deals with what those point to.
    contents: Option<fn(&Call)>,
    pub action: Option<Action>,
}

fn copied(buffers: &'static [u8]) -> Row {
    Row {
        buffers,
        ..Row::default()
    }
}

fn plain() -> Row {
    Row::default()
}

fn addresses(count: usize, keep: Keep) -> Row {
    Row {
        addresses: Some((count, keep)),
        ..Row::default()
    }
}

fn held(count: usize) -> Row {
    addresses(count, arguments::hold_during)
}

fn held_short(count: usize) -> Row {
    addresses(count, arguments::hold_short)
}

fn kept(count: usize) -> Row {
    addresses(count, arguments::hold_until_freed)
}

fn pinned(count: usize) -> Row {
    addresses(count, arguments::pin)
}

impl Row {
    fn and(mut self, structures: fn(&mut Copies)) -> Self {
        self.structures = Some(structures);
        self
    }

    fn with(mut self, contents: fn(&Call)) -> Self {
        self.contents = Some(contents);
        self
    }

    fn then(mut self, action: Action) -> Self {
        self.action = Some(action);
        self
    }

    pub fn look_at(&self, call: &Call) {
        if let Some((count, keep)) = self.addresses {
            call.arguments[..count]
                .iter()
                .for_each(|&it| keep(call, it));
        }
        self.contents.inspect(|contents| contents(call));
    }

    pub fn copy(&self, copies: &mut Copies) {
        for at in self.buffers.iter().map(|&at| usize::from(at)) {
            copies.arguments[at] = copies.buffer(copies.arguments[at], reach(copies.call, at));
        }
        self.structures.inspect(|structures| structures(copies));
    }
}

/// The most bytes that a call uses of the buffer in its argument `at`. An object's end is mostly nearer, but a block's is not.
#[rustfmt::skip]
fn reach(call: &Call, at: usize) -> u64 {
    let count = || call.arguments[at + 1];
    match (call.number, at) {
        (SYS_getrandom | SYS_init_module, 0)
        | (SYS_read | SYS_write | SYS_pread64 | SYS_pwrite64 | SYS_sendto | SYS_recvfrom | SYS_getdents
            | SYS_getdents64 | SYS_mq_timedsend | SYS_mq_timedreceive | SYS_syslog | SYS_readlink | SYS_listxattr
            | SYS_llistxattr | SYS_flistxattr, 1)
        | (SYS_readlinkat | SYS_getxattr | SYS_lgetxattr | SYS_fgetxattr | SYS_setxattr | SYS_lsetxattr
            | SYS_fsetxattr, 2)
        | (SYS_setsockopt, 3) => count(),
        (SYS_poll | SYS_ppoll, 0) => u64::from(count() as u32) * size_of::<pollfd>() as u64,
        (SYS_epoll_wait | SYS_epoll_pwait | SYS_epoll_pwait2, 1) => u64::from(count() as u32) * size_of::<epoll_event>() as u64,
        (SYS_select | SYS_pselect6, 1..=3) => u64::from(call.arguments[0] as u32) / 8 + 8,
        (SYS_getgroups | SYS_setgroups | SYS_msgrcv | SYS_msgsnd | SYS_semop | SYS_semtimedop | SYS_sched_getaffinity
            | SYS_sched_setaffinity | SYS_getsockopt | SYS_init_module | SYS_finit_module | SYS_set_mempolicy, _)
            => u64::MAX,
        // A path, or a structure.
        _ => PATH_MAX as u64,
    }
}

const ARCH_SET_FS: u64 = 0x1002;
/// The first call that is newer than this table.
const UNKNOWN: c_long = 453;

/// The positions are those of the kernel's `SYSCALL_DEFINE`s.
#[rustfmt::skip]
pub fn row(call: &Call) -> Row {
    let [first, second, third, fourth, ..] = call.arguments;
    // The kernel reads such a message's pages after the call, when a copy's would be in other use.
    let is_zero_copy = |flags: u64| flags as i32 & MSG_ZEROCOPY != 0;
    match call.number {
        SYS_alarm | SYS_close_range | SYS_dup | SYS_dup2 | SYS_dup3 | SYS_epoll_create | SYS_epoll_create1
        | SYS_eventfd | SYS_eventfd2 | SYS_fadvise64 | SYS_fallocate | SYS_fanotify_init | SYS_fchdir
        | SYS_fchmod | SYS_fchown | SYS_fdatasync | SYS_flock | SYS_fsync | SYS_ftruncate | SYS_getegid
        | SYS_geteuid | SYS_getgid | SYS_getpgid | SYS_getpgrp | SYS_getpid | SYS_getppid | SYS_getpriority
        | SYS_getsid | SYS_gettid | SYS_getuid | SYS_inotify_init | SYS_inotify_init1 | SYS_inotify_rm_watch
        | SYS_io_destroy | SYS_ioperm | SYS_iopl | SYS_ioprio_get | SYS_ioprio_set | SYS_kill | SYS_listen
        | SYS_lseek | SYS_membarrier | SYS_msgget | SYS_munlockall | SYS_pause | SYS_personality
        | SYS_pidfd_open | SYS_pkey_alloc | SYS_pkey_free | SYS_readahead | SYS_restart_syscall
        | SYS_sched_get_priority_max | SYS_sched_get_priority_min | SYS_sched_getscheduler | SYS_sched_yield
        | SYS_semget | SYS_setfsgid | SYS_setfsuid | SYS_setgid | SYS_setns | SYS_setpgid | SYS_setpriority
        | SYS_setregid | SYS_setresgid | SYS_setresuid | SYS_setreuid | SYS_setsid | SYS_setuid | SYS_shmdt
        | SYS_shmget | SYS_shutdown | SYS_socket | SYS_sync | SYS_sync_file_range | SYS_syncfs | SYS_tee
        | SYS_tgkill | SYS_timer_delete | SYS_timer_getoverrun | SYS_timerfd_create | SYS_tkill | SYS_umask
        | SYS_unshare | SYS_userfaultfd | SYS_vhangup => plain(),
        SYS_access | SYS_acct | SYS_adjtimex | SYS_chdir | SYS_chmod | SYS_chown | SYS_chroot | SYS_creat
        | SYS_delete_module | SYS_get_thread_area | SYS_getcwd | SYS_getrandom | SYS_lchown | SYS_memfd_create
        | SYS_mkdir | SYS_mknod | SYS_mq_unlink | SYS_open | SYS_pipe | SYS_pipe2 | SYS_poll | SYS_rmdir
        | SYS_set_thread_area | SYS_setdomainname | SYS_sethostname | SYS_swapoff | SYS_swapon | SYS_sysinfo
        | SYS_time | SYS_times | SYS_truncate | SYS_umount2 | SYS_uname | SYS_unlink => copied(&[0]),
        SYS_bind | SYS_clock_adjtime | SYS_clock_getres | SYS_clock_gettime | SYS_clock_settime | SYS_connect
        | SYS_epoll_wait | SYS_faccessat | SYS_faccessat2 | SYS_fchmodat | SYS_fchownat | SYS_finit_module
        | SYS_flistxattr | SYS_fremovexattr | SYS_fstat | SYS_fstatfs | SYS_getdents | SYS_getdents64
        | SYS_getgroups | SYS_getitimer | SYS_getrlimit | SYS_getrusage | SYS_inotify_add_watch | SYS_mkdirat
        | SYS_mknodat | SYS_msgrcv | SYS_msgsnd | SYS_open_by_handle_at | SYS_openat | SYS_pread64
        | SYS_pwrite64 | SYS_read | SYS_sched_getattr | SYS_sched_getparam | SYS_sched_rr_get_interval
        | SYS_sched_setattr | SYS_sched_setparam | SYS_semop | SYS_set_mempolicy | SYS_setgroups | SYS_signalfd
        | SYS_signalfd4 | SYS_syslog | SYS_timer_gettime | SYS_timerfd_gettime | SYS_unlinkat | SYS_ustat
        | SYS_write => copied(&[1]),
        SYS_msgctl | SYS_rt_sigqueueinfo | SYS_sched_getaffinity | SYS_sched_setaffinity
        | SYS_sched_setscheduler | SYS_sendfile | SYS_shmctl => copied(&[2]),
        SYS_epoll_ctl | SYS_rt_tgsigqueueinfo | SYS_socketpair => copied(&[3]),
        SYS_fanotify_mark => copied(&[4]),
        SYS_capget | SYS_capset | SYS_getcpu | SYS_gettimeofday | SYS_link | SYS_listxattr | SYS_llistxattr
        | SYS_lremovexattr | SYS_lstat | SYS_nanosleep | SYS_pivot_root | SYS_readlink | SYS_removexattr
        | SYS_rename | SYS_settimeofday | SYS_stat | SYS_statfs | SYS_symlink | SYS_utime | SYS_utimes
            => copied(&[0, 1]),
        SYS_init_module | SYS_symlinkat => copied(&[0, 2]),
        SYS_mq_open => copied(&[0, 3]),
        SYS_accept | SYS_accept4 | SYS_fgetxattr | SYS_fsetxattr | SYS_futimesat | SYS_get_robust_list
        | SYS_getpeername | SYS_getsockname | SYS_mq_getsetattr | SYS_newfstatat | SYS_openat2 | SYS_readlinkat
        | SYS_setitimer | SYS_timer_create | SYS_utimensat => copied(&[1, 2]),
        SYS_copy_file_range | SYS_linkat | SYS_renameat | SYS_renameat2 | SYS_semtimedop | SYS_splice
        | SYS_wait4 => copied(&[1, 3]),
        SYS_mq_timedsend | SYS_statx => copied(&[1, 4]),
        SYS_clock_nanosleep | SYS_timer_settime | SYS_timerfd_settime => copied(&[2, 3]),
        SYS_waitid => copied(&[2, 4]),
        SYS_getresgid | SYS_getresuid | SYS_getxattr | SYS_lgetxattr | SYS_lsetxattr | SYS_setxattr
            => copied(&[0, 1, 2]),
        SYS_name_to_handle_at => copied(&[1, 2, 3]),
        SYS_mq_timedreceive => copied(&[1, 3, 4]),
        SYS_recvfrom => copied(&[1, 4, 5]),
        SYS_select => copied(&[1, 2, 3, 4]),
        SYS_io_cancel | SYS_lookup_dcookie | SYS_modify_ldt | SYS_sysfs => held(3),
        SYS_kexec_load | SYS_migrate_pages | SYS_quotactl | SYS_reboot | SYS_request_key | SYS_semctl => held(4),
        SYS_add_key | SYS_get_mempolicy | SYS_io_getevents | SYS_kcmp | SYS_kexec_file_load | SYS_mount => held(5),
        SYS_rseq | SYS_set_robust_list | SYS_set_tid_address => kept(1),
        SYS_io_submit => kept(3),
        SYS_madvise | SYS_mbind | SYS_mlock | SYS_mlock2 | SYS_msync | SYS_munlock | SYS_remap_file_pages
            => pinned(1),
        SYS_mincore => pinned(3),

        // Only locks and owners are passed by address.
        SYS_fcntl if matches!(second as i32, F_GETLK..=F_SETLKW | 15..=17 | F_OFD_GETLK..=F_OFD_SETLKW | 1035..) => copied(&[2]),
        SYS_fcntl => plain(),
        SYS_futex => match futex::command(second) {
            FUTEX_WAKE | FUTEX_WAKE_BITSET => plain().and(futex::translate),
            FUTEX_WAIT | FUTEX_WAIT_BITSET => copied(&[3]).and(futex::translate),
            // These leave sleepers where the runtime cannot wake them.
            FUTEX_UNLOCK_PI | FUTEX_TRYLOCK_PI => kept(1),
            FUTEX_LOCK_PI | FUTEX_LOCK_PI2 => Row { buffers: &[3], ..kept(1) },
            _ => kept(5),
        },

        SYS_readv | SYS_writev | SYS_preadv | SYS_pwritev | SYS_preadv2 | SYS_pwritev2 => plain().and(copies::vectors),
        SYS_sendto if is_zero_copy(fourth) => held(5),
        SYS_sendmsg if is_zero_copy(third) => held(2).with(arguments::message),
        SYS_sendmmsg if is_zero_copy(fourth) => held(2).with(arguments::messages),
        SYS_sendto => copied(&[1, 4]),
        SYS_sendmsg | SYS_recvmsg => plain().and(copies::message),
        SYS_sendmmsg => plain().and(copies::messages),
        SYS_recvmmsg => copied(&[4]).and(copies::messages),
        SYS_vmsplice => plain().with(arguments::kept_vectors),
        SYS_process_madvise => plain().with(arguments::vectors_of_pages),
        SYS_process_vm_readv | SYS_process_vm_writev => plain().with(arguments::local_and_remote_vectors),
        SYS_futex_waitv => held(4).with(arguments::waiters),
        SYS_move_pages => held(5).with(arguments::pages),
        SYS_exit => plain().with(arguments::robust_list),
        // The terminal's requests, which include FIONREAD, hold no pointers.
        SYS_ioctl if second as u32 >> 8 == u32::from(b'T') => copied(&[2]),
        SYS_ioctl => plain().with(arguments::request),
        SYS_setsockopt => copied(&[3]).with(arguments::socket_option),
        SYS_getsockopt => copied(&[3, 4]).with(arguments::socket_option),
        SYS_bpf => held(2).with(arguments::attributes),
        SYS_mq_notify => held(2).with(arguments::unknown::<2>),
        SYS_ptrace => held(4).with(arguments::unknown::<4>),
        SYS_keyctl | SYS_perf_event_open => held(5).with(arguments::unknown::<5>),
        UNKNOWN.. => kept(6).with(arguments::unknown::<6>),

        SYS_rt_sigsuspend => copied(&[0]).with(signals::waits_with::<0>),
        SYS_ppoll => copied(&[0, 2, 3]).with(signals::waits_with::<3>),
        SYS_epoll_pwait => copied(&[1, 4]).with(signals::waits_with::<4>),
        SYS_epoll_pwait2 => copied(&[1, 3, 4]).with(signals::waits_with::<4>),
        SYS_pselect6 => copied(&[1, 2, 3, 4]).and(copies::mask_of_select).with(signals::selects),
        SYS_rt_sigaction => copied(&[1, 2]).then(signals::sigaction),
        SYS_rt_sigprocmask => copied(&[1, 2]).then(signals::sigprocmask),
        SYS_rt_sigpending => copied(&[0]).then(signals::sigpending),
        SYS_rt_sigtimedwait if call.thread.has_pending() => copied(&[0, 1, 2]).then(signals::sigtimedwait),
        SYS_rt_sigtimedwait => copied(&[0, 1, 2]),
        SYS_rt_sigreturn => plain().then(signals::sigreturn),
        SYS_sigaltstack => plain().then(signals::sigaltstack),

        SYS_fork | SYS_vfork => plain().then(tasks::start),
        SYS_clone => kept(5).then(tasks::start),
        SYS_clone3 => held(1).with(arguments::clone_arguments).then(tasks::start),
        SYS_execve => held(3).with(arguments::program::<1>).then(exec::exec),
        SYS_execveat => held(4).with(arguments::program::<2>).then(exec::exec),
        SYS_exit_group => plain().then(tasks::exit),
        SYS_arch_prctl if first == ARCH_SET_FS => plain().then(tasks::move_thread_pointer),
        SYS_arch_prctl => pinned(2),

        SYS_mmap => plain().then(memory::map),
        SYS_munmap => pinned(1).then(memory::unmap),
        SYS_mremap => pinned(1).then(memory::remap),
        SYS_mprotect | SYS_pkey_mprotect => pinned(1).then(memory::protect),
        SYS_brk => plain().then(memory::move_break),
        SYS_shmat => plain().then(memory::attach),
        SYS_close if memory::is_loading() => plain().then(memory::close),
        SYS_close => plain(),
        SYS_io_setup | SYS_io_uring_setup | SYS_io_uring_enter | SYS_io_uring_register => plain().then(memory::share_ring),

        SYS_setrlimit => copied(&[1]).then(restrictions::set_limit),
        SYS_prlimit64 => copied(&[2, 3]).then(restrictions::set_limit),
        SYS_mlockall => plain().then(|call| locking::lock_all(call.arguments[0])),
        SYS_seccomp => held_short(3).with(restrictions::rules).then(restrictions::restrict),
        SYS_prctl => held_short(5).with(restrictions::rules).then(restrictions::restrict),

        _ => held(6),
    }
}
