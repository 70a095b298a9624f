//! What the process tells its user: `-v`, `--stats`, `--save-plan`, the board that `status` reads, and
//! listings of emitted code.

mod advice;
pub mod board;
mod dump;
mod history;
pub mod memory;
mod output;
pub mod peaks;
mod poster;
mod profile;
mod schedule;
mod seat;
mod summary;

use std::ffi::{CStr, CString};

use analysis::reason::Reason;

use crate::alloc::sites::Sites;
use crate::config::Config;
use crate::jit::Jit;
use crate::os::file;
use crate::os::sys::{self, Errno};
use crate::plan::Planned;
use crate::policy::Policy;
use crate::stats::{Advice, Exec, Stats};
use crate::store::{Handle, Store, pooled_bytes};
pub use advice::advice;
pub use history::History;
use output::{Diagnostics, with_suffix};
use poster::Poster;
use schedule::{News, Schedule};
use seat::Seat;

/// All that a report tells of.
pub struct Run<'a> {
    pub config: &'a Config,
    pub policy: &'a Policy,
    pub store: &'a Store,
    pub jit: &'a Jit,
    pub plan: &'a Planned,
    pub sites: &'a Sites,
    pub history: &'a History,
}

impl Run<'_> {
    fn news(&self) -> News {
        (self.history.switches, self.policy.gave_up)
    }

    fn why_wide(&self, pool: Handle) -> Option<Reason> {
        (pool.generation().is_none()).then(|| self.policy.why_wide(pool.id))
    }
}

/// Processes are named by their ids here, because a child of `vfork` shares this with its parent.
pub struct Reporter {
    /// The process that the runtime started in, as opposed to its forks.
    process: u64,
    /// Only if a report is wanted.
    seat: Option<&'static Seat>,
    poster: Poster,
    schedule: Schedule,
    diagnostics: Diagnostics,
    /// The process whose report is final, and the one whose summary is.
    reported_by: Option<u64>,
    summarised_by: Option<u64>,
    /// Why the runtime has given up, once `-v` has said so.
    told: Option<Reason>,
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

impl Reporter {
    pub fn new(config: &Config, now: f64) -> Self {
        let (process, is_wanted) = (sys::process_id(), config.wants_report());
        let diagnostics = is_wanted.then(|| Diagnostics::new(config.verbose));
        Self {
            process,
            seat: is_wanted.then(|| Seat::shared(process)),
            poster: Poster::default(),
            schedule: Schedule::new(now),
            diagnostics: diagnostics.unwrap_or_default(),
            reported_by: None,
            summarised_by: None,
            told: None,
            unwritten: Vec::new(),
            advice: Vec::new(),
            native_exec: None,
            failed_exec: None,
        }
    }

    fn has_seat(&self) -> bool {
        self.seat.is_some_and(|it| it.is_held_by(sys::process_id()))
    }

    /// Says whether this process is the one to write a report, which may be its last.
    pub fn take_seat(&self, is_last: bool) -> bool {
        let process = sys::process_id();
        if let Some(seat) = self
            .seat
            .filter(|_| process == self.process && self.reported_by != Some(process))
        {
            seat.claim(process);
        }
        (is_last || self.reported_by != Some(process))
            && (self.seat).is_some_and(|seat| seat.take(process, pooled_bytes(), is_last))
    }

    /// The process is exiting.
    pub fn leave_seat(&self) {
        if let Some(seat) = self.seat.filter(|_| self.has_seat()) {
            seat.leave(pooled_bytes());
        }
    }

    /// A daemon need not wait for the period before it takes over.
    pub fn notice_vacancy(&mut self) {
        if self.seat.is_some_and(Seat::is_vacant) {
            self.schedule.hasten();
        }
    }

    pub fn expect_native_exec(&mut self, program: &CStr, cause: String, is_last: bool) {
        if self.has_seat() {
            self.native_exec = Some((exec(program, cause), is_last));
            self.failed_exec = None;
        }
    }

    /// Neither its program nor its result will be known.
    pub fn expect_unseen_exec(&mut self) {
        self.expect_native_exec(c"", "ptrpress has stepped aside".into(), true);
    }

    pub fn exec_failed(&mut self, program: &CStr, error: libc::c_int) {
        self.reported_by.take_if(|it| *it == sys::process_id());
        // A search of PATH goes on past the file that was meant.
        if !self.has_seat() || error == libc::ENOENT && self.failed_exec.is_some() {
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

    /// The lock has been held from `start` until `now`. Says whether the stats are due to be refreshed.
    pub fn keep_up(&mut self, run: &Run, start: f64, now: f64) -> bool {
        self.poster.keep_up(run, start, now);
        if run.config.verbose
            && let Some(reason) = run.policy.gave_up.filter(|_| self.told.is_none())
        {
            self.told = Some(reason);
            (self.diagnostics).say(&summary::giving_up(sys::process_id(), reason));
        }
        self.seat.is_some() && self.schedule.is_due(now, run.news())
    }

    fn stats(&self, run: &Run) -> Stats {
        let mut stats = history::stats(run);
        stats.memory = memory::survey(&stats.pools);
        stats.advice = self.advice.clone();
        stats.failed_exec = self.failed_exec.clone();
        stats
    }

    /// For the holder of the seat, while the program runs. A stream gets only the last stats.
    pub fn refresh(&mut self, run: &Run) {
        if let Some(path) = (self.stats_path(run.config)).filter(|path| !output::is_stream(path)) {
            // The program may be in a jail for now, and its standard error is its own.
            self.save_stats(&path, &self.stats(run), run.config.verbose);
        }
    }

    /// A refresh that was due at `start` has been made, or left to another process.
    pub fn reschedule(&mut self, run: &Run, start: f64, now: f64) {
        self.schedule.done(run.news(), start, now);
    }

    /// For the holder of the seat. May run more than once, as when an `exec` fails: the last stats stand.
    pub fn report(&mut self, run: &Run) {
        let (config, process) = (run.config, sys::process_id());
        let is_last = self.native_exec.as_ref().is_none_or(|exec| exec.1);
        let stats = Stats {
            running: false,
            native_exec: self.native_exec.take().map(|exec| exec.0),
            ..self.stats(run)
        };
        self.reported_by = Some(process);
        if let Some(path) = self.stats_path(config) {
            self.save_stats(&path, &stats, true);
        }
        if let Some(path) = (config.save_plan.as_ref()).filter(|_| self.process == config.process)
            && output::replace(path, profile::plan(run).to_json().as_bytes()).is_err()
        {
            self.complain(path, "");
        }
        if config.verbose && self.summarised_by != Some(process) && is_last {
            let children = file::read_text(c"/proc/thread-self/children").unwrap_or_default();
            let child = children.split_whitespace().next();
            (self.diagnostics).say(&summary::summary(&stats, config, child));
            self.told = stats.reason;
            // If that `exec` fails, there is more to tell. Unseen ones may be a search of PATH.
            if (stats.native_exec).is_none_or(|exec| exec.program.is_empty()) {
                self.summarised_by = Some(process);
            }
        }
    }

    fn stats_path(&self, config: &Config) -> Option<CString> {
        let path = config.stats.as_ref()?;
        Some(if self.process == config.process {
            path.clone()
        } else {
            with_suffix(path, &format!(".{}", self.process))
        })
    }

    fn save_stats(&mut self, path: &CStr, stats: &Stats, complains: bool) {
        let json = serde_json::to_string(stats).expect("stats are plain data") + "\n";
        let Err(error) = output::replace(path, json.as_bytes()) else {
            return;
        };
        // In a folder such as /tmp, a process that has changed its user cannot replace what it wrote before.
        let own = with_suffix(path, &format!(".{}", stats.process));
        let has_moved =
            error == Errno(libc::EPERM) && output::replace(&own, json.as_bytes()).is_ok();
        match has_moved {
            _ if !complains => {}
            true => self.complain(path, &format!(", so the stats go to {own:?}")),
            false => self.complain(path, ""),
        }
    }

    fn complain(&mut self, path: &CStr, instead: &str) {
        if !self.unwritten.iter().any(|other| **other == *path) {
            self.unwritten.push(path.into());
            let text = format!("ptrpress: cannot write {path:?}{instead}\n");
            self.diagnostics.say(&text);
        }
    }
}
