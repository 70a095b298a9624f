//! Every system call that the runtime knows: what it hands to the kernel, and what else it needs.
#![allow(non_upper_case_globals, reason = "libc spells the calls so")]

use libc::*;

use super::call::Call;
use super::{arguments, exec, locking, memory, restrictions, signals, tasks};

/// Returns the call's result, or `None` if emitted code is still to make it.
type Action = fn(&Call) -> Option<i64>;

pub struct Row {
    /// How many registers may hold an address. Those beyond have leftovers, often a node's address.
    pub count: usize,
    /// Deals with what the arguments point to.
    pub contents: Option<fn(&Call)>,
    pub action: Option<Action>,
}

fn plain(count: usize) -> Row {
    Row {
        count,
        contents: None,
        action: None,
    }
}

impl Row {
    fn with(mut self, contents: fn(&Call)) -> Self {
        self.contents = Some(contents);
        self
    }

    fn then(mut self, action: Action) -> Self {
        self.action = Some(action);
        self
    }
}

const ARCH_SET_FS: u64 = 0x1002;
/// The first call that is newer than this table.
const UNKNOWN: c_long = 453;

/// The counts are those with which strace 6.1 decodes the calls.
#[rustfmt::skip]
pub fn row(call: &Call) -> Row {
    let [first, second, ..] = call.arguments;
    match call.number {
        SYS_getegid | SYS_geteuid | SYS_getgid | SYS_getpgrp | SYS_getpid | SYS_getppid | SYS_gettid
        | SYS_getuid | SYS_inotify_init | SYS_munlockall | SYS_pause | SYS_restart_syscall | SYS_sched_yield
        | SYS_setsid | SYS_sync | SYS_vhangup => plain(0),
        SYS_acct | SYS_adjtimex | SYS_alarm | SYS_chdir | SYS_chroot | SYS_close_range | SYS_dup
        | SYS_epoll_create | SYS_epoll_create1 | SYS_eventfd | SYS_fchdir | SYS_fdatasync | SYS_fsync
        | SYS_get_thread_area | SYS_getpgid | SYS_getsid | SYS_inotify_init1 | SYS_io_destroy | SYS_iopl
        | SYS_mq_unlink | SYS_personality | SYS_pidfd_open | SYS_pipe | SYS_pkey_free | SYS_rmdir
        | SYS_sched_get_priority_max | SYS_sched_get_priority_min | SYS_sched_getscheduler | SYS_set_thread_area
        | SYS_set_tid_address | SYS_setfsgid | SYS_setfsuid | SYS_setgid | SYS_setuid | SYS_shmdt | SYS_swapoff
        | SYS_syncfs | SYS_sysinfo | SYS_time | SYS_timer_delete | SYS_timer_getoverrun | SYS_times | SYS_umask
        | SYS_uname | SYS_unlink | SYS_unshare | SYS_userfaultfd => plain(1),
        SYS_access | SYS_capget | SYS_capset | SYS_chmod | SYS_clock_adjtime | SYS_clock_getres
        | SYS_clock_gettime | SYS_clock_settime | SYS_creat | SYS_delete_module | SYS_dup2 | SYS_eventfd2
        | SYS_fanotify_init | SYS_fchmod | SYS_flock | SYS_fremovexattr | SYS_fstat | SYS_fstatfs
        | SYS_ftruncate | SYS_getcwd | SYS_getgroups | SYS_getitimer | SYS_getpriority | SYS_getrlimit
        | SYS_getrusage | SYS_gettimeofday | SYS_inotify_rm_watch | SYS_ioprio_get | SYS_kill | SYS_link
        | SYS_listen | SYS_lremovexattr | SYS_lstat | SYS_memfd_create | SYS_mkdir | SYS_mlock | SYS_msgget
        | SYS_munlock | SYS_nanosleep | SYS_pipe2 | SYS_pivot_root | SYS_pkey_alloc | SYS_removexattr
        | SYS_rename | SYS_sched_getparam | SYS_sched_rr_get_interval | SYS_sched_setparam | SYS_set_robust_list
        | SYS_setdomainname | SYS_setgroups | SYS_sethostname | SYS_setns | SYS_setpgid | SYS_setregid
        | SYS_setreuid | SYS_settimeofday | SYS_shutdown | SYS_stat | SYS_statfs | SYS_swapon | SYS_symlink
        | SYS_timer_gettime | SYS_timerfd_create | SYS_timerfd_gettime | SYS_tkill | SYS_truncate | SYS_umount2
        | SYS_ustat | SYS_utime | SYS_utimes => plain(2),
        SYS_accept | SYS_bind | SYS_chown | SYS_connect | SYS_dup3 | SYS_faccessat | SYS_faccessat2
        | SYS_fchmodat | SYS_fchown | SYS_finit_module | SYS_flistxattr | SYS_futimesat | SYS_get_robust_list
        | SYS_getcpu | SYS_getdents | SYS_getdents64 | SYS_getpeername | SYS_getrandom | SYS_getresgid
        | SYS_getresuid | SYS_getsockname | SYS_init_module | SYS_inotify_add_watch | SYS_io_cancel
        | SYS_io_submit | SYS_ioperm | SYS_ioprio_set | SYS_lchown | SYS_listxattr | SYS_llistxattr
        | SYS_lookup_dcookie | SYS_lseek | SYS_madvise | SYS_membarrier | SYS_mincore | SYS_mkdirat | SYS_mknod
        | SYS_mlock2 | SYS_modify_ldt | SYS_mq_getsetattr | SYS_msgctl | SYS_msync | SYS_open
        | SYS_open_by_handle_at | SYS_openat2 | SYS_poll | SYS_read | SYS_readahead | SYS_readlink
        | SYS_rt_sigqueueinfo | SYS_sched_getaffinity | SYS_sched_setaffinity | SYS_sched_setattr
        | SYS_sched_setscheduler | SYS_semget | SYS_semop | SYS_set_mempolicy | SYS_setitimer | SYS_setpriority
        | SYS_setresgid | SYS_setresuid | SYS_shmctl | SYS_shmget | SYS_signalfd | SYS_socket | SYS_symlinkat
        | SYS_sysfs | SYS_syslog | SYS_tgkill | SYS_timer_create | SYS_unlinkat | SYS_write => plain(3),
        SYS_accept4 | SYS_clock_nanosleep | SYS_epoll_ctl | SYS_epoll_wait | SYS_fadvise64 | SYS_fallocate
        | SYS_fgetxattr | SYS_getxattr | SYS_kexec_load | SYS_lgetxattr | SYS_migrate_pages | SYS_mknodat
        | SYS_mq_open | SYS_msgsnd | SYS_newfstatat | SYS_openat | SYS_pread64 | SYS_pwrite64 | SYS_quotactl
        | SYS_readlinkat | SYS_reboot | SYS_renameat | SYS_request_key | SYS_rseq | SYS_rt_tgsigqueueinfo
        | SYS_sched_getattr | SYS_semctl | SYS_semtimedop | SYS_sendfile | SYS_signalfd4 | SYS_socketpair
        | SYS_sync_file_range | SYS_tee | SYS_timer_settime | SYS_timerfd_settime | SYS_utimensat | SYS_wait4 =>
        plain(4),
        SYS_add_key | SYS_fanotify_mark | SYS_fchownat | SYS_fsetxattr | SYS_get_mempolicy | SYS_io_getevents
        | SYS_kcmp | SYS_kexec_file_load | SYS_linkat | SYS_lsetxattr | SYS_mount | SYS_mq_timedreceive
        | SYS_mq_timedsend | SYS_msgrcv | SYS_name_to_handle_at | SYS_remap_file_pages | SYS_renameat2
        | SYS_select | SYS_setxattr | SYS_statx | SYS_waitid => plain(5),

        // Only locks and owners are passed by address.
        SYS_fcntl if matches!(second as i32, F_GETLK..=F_SETLKW | 15..=17 | F_OFD_GETLK..=F_OFD_SETLKW | 1035..) => plain(3),
        SYS_fcntl => plain(0),
        SYS_futex => plain(match second as i32 & 0x7f {
            FUTEX_WAKE | FUTEX_WAKE_BITSET | FUTEX_UNLOCK_PI | FUTEX_TRYLOCK_PI => 1,
            FUTEX_WAIT | FUTEX_WAIT_BITSET | FUTEX_LOCK_PI => 4,
            _ => 5,
        }),

        SYS_readv | SYS_writev => plain(3).with(arguments::vectors::<1>),
        SYS_preadv | SYS_pwritev | SYS_vmsplice => plain(4).with(arguments::vectors::<1>),
        SYS_preadv2 | SYS_pwritev2 | SYS_process_madvise => plain(6).with(arguments::vectors::<1>),
        SYS_process_vm_readv | SYS_process_vm_writev => plain(6).with(arguments::local_and_remote_vectors),
        SYS_sendmsg | SYS_recvmsg => plain(3).with(arguments::message),
        SYS_sendmmsg => plain(4).with(arguments::messages),
        SYS_recvmmsg => plain(5).with(arguments::messages),
        SYS_futex_waitv => plain(6).with(arguments::waiters),
        SYS_move_pages => plain(6).with(arguments::pages),
        SYS_exit => plain(1).with(arguments::robust_list),
        // The terminal's requests, which include FIONREAD, hold no pointers.
        SYS_ioctl if second as u32 >> 8 == u32::from(b'T') => plain(3),
        SYS_ioctl => plain(3).with(arguments::request),
        SYS_setsockopt | SYS_getsockopt => plain(5).with(arguments::socket_option),
        SYS_bpf => plain(3).with(arguments::attributes),
        SYS_mq_notify => plain(2).with(arguments::unknown::<2>),
        SYS_ptrace => plain(4).with(arguments::unknown::<4>),
        SYS_keyctl | SYS_perf_event_open => plain(5).with(arguments::unknown::<5>),
        UNKNOWN.. => plain(6).with(arguments::unknown::<6>),

        SYS_rt_sigsuspend => plain(2).with(signals::waits_with::<0>),
        SYS_ppoll => plain(5).with(signals::waits_with::<3>),
        SYS_epoll_pwait | SYS_epoll_pwait2 => plain(6).with(signals::waits_with::<4>),
        SYS_pselect6 => plain(6).with(signals::selects),
        SYS_rt_sigaction => plain(4).then(signals::sigaction),
        SYS_rt_sigprocmask => plain(4).then(signals::sigprocmask),
        SYS_rt_sigpending => plain(2).then(signals::sigpending),
        SYS_rt_sigtimedwait if call.thread.has_pending() => plain(4).then(signals::sigtimedwait),
        SYS_rt_sigtimedwait => plain(4),
        SYS_rt_sigreturn => plain(0).then(signals::sigreturn),
        SYS_sigaltstack => plain(2).then(signals::sigaltstack),

        SYS_fork | SYS_vfork => plain(0).then(tasks::start),
        SYS_clone => plain(5).then(tasks::start),
        SYS_clone3 => plain(1).with(arguments::clone_arguments).then(tasks::start),
        SYS_execve => plain(3).with(arguments::program::<1>).then(exec::exec),
        SYS_execveat => plain(5).with(arguments::program::<2>).then(exec::exec),
        SYS_exit_group => plain(1).then(tasks::exit),
        SYS_arch_prctl if first == ARCH_SET_FS => plain(2).then(tasks::move_thread_pointer),
        SYS_arch_prctl => plain(2),

        SYS_mmap => plain(0).then(memory::map),
        SYS_munmap => plain(2).then(memory::unmap),
        SYS_mremap => plain(1).then(memory::remap),
        SYS_mprotect => plain(3).then(memory::protect),
        SYS_pkey_mprotect => plain(4).then(memory::protect),
        SYS_brk => plain(1).then(memory::move_break),
        SYS_shmat => plain(3).then(memory::attach),
        SYS_close if memory::is_loading() => plain(1).then(memory::close),
        SYS_close => plain(1),
        SYS_io_setup => plain(2).then(memory::share_ring),
        SYS_io_uring_setup | SYS_io_uring_enter | SYS_io_uring_register => plain(6).then(memory::share_ring),

        SYS_setrlimit => plain(2).then(restrictions::set_limit),
        SYS_prlimit64 => plain(4).then(restrictions::set_limit),
        SYS_mlockall => plain(1).then(|call| locking::lock_all(call.arguments[0])),
        SYS_seccomp => plain(3).then(restrictions::restrict),
        SYS_prctl => plain(5).then(restrictions::restrict),

        _ => plain(6),
    }
}
