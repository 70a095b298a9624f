//! DS Graphs of programs that have run before, as plans, by the content of the file.
//!
//! A launch never waits for an analysis. It uses what is there; otherwise it leaves a detached
//! process behind, which analyses the program only if the run turns out to be a long one.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use analysis::plan::{Module, Plan};
use nix::libc;
use nix::sys::wait::waitpid;
use nix::unistd::{self, ForkResult};

/// A run that ends sooner than this would gain nothing from the graph.
const LONG_RUN_MILLISECONDS: i32 = 200;
/// Larger files are not worth hashing at every launch, or analysing behind the user's back.
const LARGEST_FILE: u64 = 2 << 20;

/// Where the plan for this file is, or would be.
fn entry(name: &str, file: &[u8]) -> Option<PathBuf> {
    let home = || Some(Path::new(&std::env::var_os("HOME")?).join(".cache"));
    let root = std::env::var_os("XDG_CACHE_HOME")
        .filter(|root| !root.is_empty())
        .map(PathBuf::from)
        .or_else(home)
        .filter(|root| root.is_absolute())?;
    // Another build of ptrpress may analyse better, whatever its version says. Sizes tell them apart.
    let build = fs::metadata("/proc/self/exe").ok()?.size();
    Some(
        root.join("ptrpress")
            .join(format!("{build}-{}.json", Module::of(name, file).sha256)),
    )
}

/// A plan names its module, so a renamed copy of a program does not find the original's.
fn load(entry: &Path, name: &str) -> Option<Plan> {
    Plan::parse(&fs::read(entry).ok()?)
        .ok()
        .filter(|plan| plan.modules.iter().any(|module| module.name == name))
}

/// The file's plan, from the cache or from an analysis that is then cached if it can be.
pub fn plan(name: &str, file: &[u8]) -> Result<Plan, lifter::Error> {
    let entry = entry(name, file);
    if let Some(plan) = entry.as_ref().and_then(|entry| load(entry, name)) {
        return Ok(plan);
    }
    let plan = Plan::for_file(name, file)?;
    if let Some(entry) = entry.filter(|entry| {
        entry
            .parent()
            .is_some_and(|folder| fs::create_dir_all(folder).is_ok())
    }) {
        let _ = crate::atomic::write(&entry, plan.to_json().as_bytes(), None);
    }
    Ok(plan)
}

/// The file's plan if it is cached. If not, it may be by the next launch.
pub fn plan_without_waiting(name: &str, path: &Path) -> Option<Plan> {
    fs::metadata(path)
        .ok()
        .filter(|file| file.size() <= LARGEST_FILE)?;
    let file = fs::read(path).ok()?;
    let cached = load(&entry(name, &file)?, name);
    if cached.is_none() {
        when_the_run_is_long(|| _ = plan(name, &file));
    }
    cached
}

/// Runs `work` in a process that the program cannot wait for, and that holds none of its files.
fn when_the_run_is_long(work: impl FnOnce()) {
    // Orphans would come back to this very process, and its SIGCHLD could be left pending.
    let child_signal_blocked = nix::sys::signal::SigSet::thread_get_mask()
        .is_ok_and(|mask| mask.contains(nix::sys::signal::SIGCHLD));
    if std::process::id() == 1
        || nix::sys::prctl::get_child_subreaper() != Ok(false)
        || child_signal_blocked
    {
        return;
    }
    let program = std::process::id();
    // SAFETY: the launcher has one thread. The children leave by `_exit`, and close only their own
    // copies of the descriptors.
    unsafe {
        match unistd::fork() {
            Ok(ForkResult::Parent { child }) => _ = waitpid(child, None),
            Ok(ForkResult::Child) => {
                libc::syscall(libc::SYS_close_range, 0, u32::MAX, 0);
                let _ = (unistd::setsid(), unistd::chdir("/"));
                if let Ok(ForkResult::Child) = unistd::fork() {
                    let fd = libc::syscall(libc::SYS_pidfd_open, program, 0) as i32;
                    let mut ended = libc::pollfd {
                        fd,
                        events: libc::POLLIN,
                        revents: 0,
                    };
                    if fd >= 0 && libc::poll(&raw mut ended, 1, LONG_RUN_MILLISECONDS) == 0 {
                        libc::nice(19);
                        work();
                    }
                }
                libc::_exit(0);
            }
            Err(_) => {}
        }
    }
}
