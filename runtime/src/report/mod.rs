//! What the process tells its user: `-v`, `--stats`, `--save-plan`, and listings of emitted code.

mod advice;
mod dump;
mod history;
mod memory;
mod peaks;
mod profile;
mod summary;

use std::ffi::{CStr, CString};

use crate::alloc::sites::Sites;
use crate::config::Config;
use crate::jit::Jit;
use crate::os::file::{self, File};
use crate::os::sys::{self, Errno};
use crate::plan::Planned;
use crate::policy::Policy;
use crate::program;
use crate::stats::{Advice, Exec};
pub use advice::advice;
pub use history::History;

/// With fewer, the program may miss the one that `-v` would keep.
const PLENTY_OF_DESCRIPTORS: u64 = 64;

/// All that a report tells of.
pub struct Run<'a> {
    pub policy: &'a Policy,
    pub jit: &'a Jit,
    pub plan: &'a Planned,
    pub sites: &'a Sites,
    pub history: &'a History,
}

pub struct Reporter {
    /// The process that the runtime started in, as opposed to its forks.
    process: u64,
    /// A copy of standard error, which many programs close before they exit, and its identity.
    diagnostics: Option<(u64, (u64, u64))>,
    summary_due: bool,
    /// The files that the user has been told could not be written.
    unwritten: Vec<CString>,
    pub advice: Vec<&'static Advice>,
    /// The `exec` that the next report comes before, and whether `-v` should speak then.
    native_exec: Option<(Exec, bool)>,
    failed_exec: Option<Exec>,
}

fn exec(program: &CStr, cause: String) -> Exec {
    let program = program.to_string_lossy().into();
    Exec { program, cause }
}

fn identity(descriptor: u64) -> Option<(u64, u64)> {
    file::status(descriptor).map(|status| (status.st_dev, status.st_ino))
}

impl Reporter {
    pub fn new(config: &Config) -> Self {
        let keeps = config.verbose && sys::soft_limit(libc::RLIMIT_NOFILE) >= PLENTY_OF_DESCRIPTORS;
        let copy = keeps
            .then(|| program::move_high(2, libc::F_DUPFD_CLOEXEC))
            .flatten();
        Self {
            process: sys::process_id(),
            diagnostics: copy.zip(copy.and_then(identity)),
            summary_due: config.verbose,
            unwritten: Vec::new(),
            advice: Vec::new(),
            native_exec: None,
            failed_exec: None,
        }
    }

    /// A child of `vfork` shares this reporter with its parent.
    fn is_own(&self) -> bool {
        sys::process_id() == self.process
    }

    pub fn expect_native_exec(&mut self, program: &CStr, cause: String, is_last: bool) {
        if self.is_own() {
            self.native_exec = Some((exec(program, cause), is_last));
            self.failed_exec = None;
        }
    }

    /// Neither its program nor its result will be known.
    pub fn expect_unseen_exec(&mut self) {
        self.expect_native_exec(c"", "ptrpress has stepped aside".into(), true);
    }

    pub fn exec_failed(&mut self, program: &CStr, error: libc::c_int) {
        // A search of PATH goes on past the file that was meant.
        if !self.is_own() || error == libc::ENOENT && self.failed_exec.is_some() {
            return;
        }
        // `strerror` is libc's, and may allocate.
        let cause = match error {
            libc::ENOENT => "it was not found".into(),
            libc::EACCES | libc::EPERM => "permission was denied".into(),
            libc::ENOEXEC => "the kernel does not know its format".into(),
            libc::E2BIG => "its arguments and environment are too long".into(),
            _ => format!("error {error}"),
        };
        self.failed_exec = Some(exec(program, cause));
    }

    fn say(&self, text: &str) {
        let kept = self
            .diagnostics
            .filter(|kept| identity(kept.0) == Some(kept.1));
        _ = file::write_all(kept.map_or(2, |kept| kept.0), text.as_bytes());
    }

    /// May run more than once, as when an `exec` fails: the last stats stand.
    pub fn report(&mut self, config: &Config, run: &Run) {
        let process = sys::process_id();
        if process != self.process {
            return;
        }
        let (mut stats, launched) = (history::stats(run), process == config.process);
        let is_last = self.native_exec.as_ref().is_none_or(|exec| exec.1);
        stats.memory = memory::survey(&stats.pools);
        stats.advice = self.advice.clone();
        stats.native_exec = self.native_exec.take().map(|exec| exec.0);
        stats.failed_exec = self.failed_exec.clone();
        if let Some(path) = &config.stats {
            let suffix = if launched {
                String::new()
            } else {
                format!(".{process}")
            };
            let json = serde_json::to_string(&stats).expect("stats are plain data") + "\n";
            self.save(&with_suffix(path, &suffix), json.as_bytes());
        }
        if let Some(path) = config.save_plan.as_ref().filter(|_| launched) {
            self.save(path, profile::plan(run).to_json().as_bytes());
        }
        if self.summary_due && is_last {
            self.say(&summary::summary(&stats, config));
            // If that `exec` fails, there is more to tell. Unseen ones may be a search of PATH.
            self.summary_due = (stats.native_exec).is_some_and(|exec| !exec.program.is_empty());
        }
    }

    fn save(&mut self, path: &CStr, bytes: &[u8]) {
        let is_saved = file::with_descriptor(|| replace(path, bytes)).is_ok();
        if !is_saved && !self.unwritten.iter().any(|other| **other == *path) {
            self.unwritten.push(path.into());
            self.say(&format!("ptrpress: cannot write {path:?}\n"));
        }
    }
}

fn with_suffix(path: &CStr, suffix: &str) -> CString {
    CString::new([path.to_bytes(), suffix.as_bytes()].concat()).expect("a suffix has no NUL")
}

fn write(path: &CStr, flags: libc::c_int, bytes: &[u8]) -> Result<(), Errno> {
    file::write_all(
        File::open(path, libc::O_WRONLY | libc::O_CREAT | flags)?.0,
        bytes,
    )
}

/// Replaces a regular file whole. Anything else, such as a pipe or a link to one, is written to.
fn replace(path: &CStr, bytes: &[u8]) -> Result<(), Errno> {
    let existing = file::status_of(path, libc::AT_SYMLINK_NOFOLLOW);
    if existing.is_some_and(|status| status.st_mode & libc::S_IFMT != libc::S_IFREG) {
        return write(path, libc::O_TRUNC, bytes);
    }
    let partial = with_suffix(path, &format!(".{}.partial", sys::process_id()));
    let paths = [sys::address_of(partial.as_ptr()), sys::address_of(path)];
    // SAFETY: both paths are terminated.
    let renamed = write(&partial, libc::O_TRUNC, bytes)
        .and_then(|()| unsafe { sys::attempt(libc::SYS_rename, paths) });
    // SAFETY: as above.
    unsafe { sys::call(libc::SYS_unlink, paths) };
    renamed.map(drop)
}
