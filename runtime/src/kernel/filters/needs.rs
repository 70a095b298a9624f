//! The system calls that the runtime makes for itself. `docs/hardening.md` has the same lists.

use libc::*;

use super::bpf::Question;
use crate::host::dispatch::PR_SET_SYSCALL_USER_DISPATCH;
use crate::os::file::OWN_THREAD;

macro_rules! calls {
    ($($name:ident $(($($argument:expr),*))?),* $(,)?) => {
        &[$(Need {
            #[cfg(test)]
            name: stringify!($name),
            question: Question { number: $name, arguments: &[$($($argument),*)?] },
        }),*]
    };
}

pub struct Need {
    #[cfg(test)]
    name: &'static str,
    pub question: Question<'static>,
}

const ANY: Option<u64> = None;

const fn just(value: c_int) -> Option<u64> {
    Some(value as u64)
}

/// To keep pools compressed. Arguments are given where filters are known to tell them apart.
#[rustfmt::skip]
pub const RUNNING: &[Need] = calls![
    SYS_brk, SYS_madvise, SYS_membarrier, SYS_mlock2, SYS_mmap, SYS_mprotect, SYS_mremap, SYS_msync,
    SYS_munlock, SYS_munmap, SYS_prlimit64(just(0)),
    SYS_clone(just(OWN_THREAD)), SYS_exit, SYS_futex, SYS_get_robust_list, SYS_getpid, SYS_gettid,
    SYS_prctl(just(PR_SET_SYSCALL_USER_DISPATCH)), SYS_rt_sigaction, SYS_rt_sigpending,
    SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_rt_tgsigqueueinfo, SYS_sigaltstack, SYS_tgkill,
    SYS_clock_gettime, SYS_close, SYS_newfstatat, SYS_pread64, SYS_write,
    SYS_openat(ANY, ANY, just(O_CLOEXEC | O_RDONLY)),
    SYS_openat(ANY, ANY, just(O_CLOEXEC | O_RDONLY | O_NONBLOCK)),
    SYS_openat(ANY, ANY, just(O_CLOEXEC | O_PATH)),
];

/// To write what the user has asked for.
pub const REPORTING: &[Need] = calls![SYS_getrusage, SYS_openat, SYS_rename, SYS_unlink];

/// To hand the runtime on at an `exec`, and for it to start there.
#[rustfmt::skip]
pub const HANDING_ON: &[Need] = calls![
    SYS_execve, SYS_fcntl, SYS_fgetxattr, SYS_getcwd, SYS_getegid, SYS_geteuid, SYS_getgid, SYS_getrandom,
    SYS_getuid, SYS_memfd_create, SYS_prctl,
];

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::fs;
    use std::path::Path;

    use super::*;

    fn names(needs: &[Need]) -> BTreeSet<&'static str> {
        needs.iter().map(|it| &it.name["SYS_".len()..]).collect()
    }

    #[test]
    fn the_manual_has_the_same_lists() {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/hardening.md");
        let manual = fs::read_to_string(path).unwrap();
        for (purpose, needs) in [
            ("| Running", RUNNING),
            ("| Reporting", REPORTING),
            ("| Handing on", HANDING_ON),
        ] {
            let rows = manual.lines().filter(|row| row.starts_with(purpose));
            let cells = rows.filter_map(|row| row.split('|').nth(2));
            let listed = cells.flat_map(|it| it.split('`').skip(1).step_by(2));
            assert_eq!(listed.collect::<BTreeSet<_>>(), names(needs));
        }
    }

    fn calls_made_in(path: &Path) -> Vec<String> {
        if path.is_dir() {
            let entries = fs::read_dir(path).unwrap();
            return (entries.flat_map(|it| calls_made_in(&it.unwrap().path()))).collect();
        }
        let text = fs::read_to_string(path).unwrap();
        let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
        let code: String = code.replace("libc::", "").split_whitespace().collect();
        let rests = ["call(SYS_", "attempt(SYS_"].map(|it| code.split(it).skip(1));
        let names = rests
            .into_iter()
            .flatten()
            .flat_map(|it| it.split(',').next());
        let is_test = path.ends_with("tests.rs");
        names.filter(|_| !is_test).map(String::from).collect()
    }

    /// A call that is missing would get a program killed by its own filter.
    #[test]
    fn every_call_in_the_source_is_listed() {
        let mut listed = BTreeSet::from_iter(
            [RUNNING, REPORTING, HANDING_ON]
                .map(names)
                .into_iter()
                .flatten(),
        );
        // These are made only in the program's place.
        listed.extend(["chroot", "exit_group", "mlockall"]);
        let mut made = calls_made_in(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"));
        assert!(made.len() > 30);
        made.retain(|name| !listed.contains(name.as_str()));
        assert_eq!(made, [""; 0]);
    }
}
