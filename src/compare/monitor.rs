//! Measures one run, from a process of its own: the hidden command `ptrpress monitor`.
//!
//! A child's peak RSS starts from its parent's private memory (see [`super::spawn`]). A fresh
//! monitor keeps that below any dynamically linked program's, however large `compare` grows.
//!
//! The two share a scratch directory, which holds the job, its outcome and any stats. The monitor
//! has its own session and gets SIGTERM when `compare` dies, of whatever cause; it then kills the
//! program's process group and removes the directory.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use nix::libc;
use nix::sys::signal::{SigSet, SigmaskHow, Signal, killpg};
use nix::sys::time::TimeSpec;
use nix::sys::{prctl, stat};
use nix::unistd::{self, Pid};
use serde::{Deserialize, Serialize};

use super::spawn::Program;

/// Output goes to temporary files, so a program that never stops printing must be stopped.
pub const MOST_OUTPUT_BYTES: u64 = 8 << 30;
const LONGEST_SLEEP: Duration = Duration::from_millis(200);
const PAGE_BYTES: u64 = 4096;
const MOST_SAMPLES: usize = 400;

#[derive(Serialize, Deserialize)]
pub struct Job {
    pub command: Vec<OsString>,
    pub environment: Vec<(OsString, OsString)>,
    pub timeout: Option<Duration>,
}

#[derive(Serialize, Deserialize)]
pub enum Outcome {
    Finished(Measurement),
    NotStarted { errno: i32 },
    TimedOut,
    TooMuchOutput,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Measurement {
    pub wait_status: i32,
    pub wall_seconds: f64,
    pub cpu_seconds: f64,
    pub peak_rss_bytes: u64,
    pub cache_misses: Option<u64>,
    pub timeline: Vec<Sample>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Sample {
    pub seconds: f64,
    pub rss_bytes: u64,
}

/// Has a new monitor run `job` with these as its standard input, output and error.
pub fn measure(
    job: &Job,
    scratch: &Path,
    [stdin, stdout, stderr]: [File; 3],
) -> anyhow::Result<Outcome> {
    fs::write(scratch.join("job"), serde_json::to_vec(job)?)?;
    let mut monitor = Command::new(std::env::current_exe()?);
    monitor.arg("monitor").arg(scratch);
    monitor.stdin(stdin).stdout(stdout).stderr(stderr);
    // SAFETY: both are bare system calls, which are safe between fork and exec.
    unsafe {
        monitor.pre_exec(|| {
            prctl::set_pdeathsig(Signal::SIGTERM)?;
            Ok(unistd::setsid().map(drop)?)
        })
    };
    let status = monitor
        .status()
        .context("cannot start the process that measures a run")?;
    ensure!(
        status.success(),
        "the process that measures a run ended with {status}"
    );
    let outcome: Result<Outcome, String> =
        serde_json::from_slice(&fs::read(scratch.join("outcome"))?)?;
    outcome.map_err(anyhow::Error::msg)
}

#[derive(clap::Args)]
pub struct Args {
    scratch: PathBuf,
}

pub fn main(Args { scratch }: Args) -> anyhow::Result<()> {
    let job: Job = serde_json::from_slice(&fs::read(scratch.join("job"))?)?;
    // Standard error is the program's, so errors travel in the outcome.
    let outcome = watch(&job, &scratch).map_err(|error| format!("{error:#}"));
    fs::write(scratch.join("outcome"), serde_json::to_vec(&outcome)?)?;
    Ok(())
}

fn watch(job: &Job, scratch: &Path) -> anyhow::Result<Outcome> {
    let wakeups = Signal::SIGCHLD | Signal::SIGTERM;
    let inherited_mask = wakeups.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let program = Program::new(&job.command, &job.environment);
    let counter = cache_miss_counter();
    let mut timeline = Timeline::new();

    let start = Instant::now();
    let child = match program.and_then(|program| program.spawn(&inherited_mask)) {
        Ok(child) => child,
        Err(error) => {
            let errno = error.raw_os_error().ok_or(error)?;
            return Ok(Outcome::NotStarted { errno });
        }
    };
    let kill = || {
        killpg(child, Signal::SIGKILL)?;
        reap(child, 0)
    };
    loop {
        if sleep(&wakeups, timeline.interval.min(LONGEST_SLEEP)) == Some(Signal::SIGTERM) {
            kill()?;
            fs::remove_dir_all(scratch)?;
            bail!("terminated");
        }
        let elapsed = start.elapsed();
        if let Some((wait_status, usage)) = reap(child, libc::WNOHANG)? {
            let seconds = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 / 1e6;
            return Ok(Outcome::Finished(Measurement {
                wait_status,
                wall_seconds: elapsed.as_secs_f64(),
                cpu_seconds: seconds(usage.ru_utime) + seconds(usage.ru_stime),
                peak_rss_bytes: usage.ru_maxrss as u64 * 1024,
                cache_misses: counter.and_then(whole_count),
                timeline: timeline.samples,
            }));
        }
        if job.timeout.is_some_and(|timeout| elapsed > timeout) {
            return kill().map(|_| Outcome::TimedOut);
        }
        if file_size(io::stdout())? + file_size(io::stderr())? > MOST_OUTPUT_BYTES {
            return kill().map(|_| Outcome::TooMuchOutput);
        }
        timeline.sample(child, elapsed);
    }
}

/// Returns early, with the signal, if one of the blocked `signals` arrives.
fn sleep(signals: &SigSet, time: Duration) -> Option<Signal> {
    let time = TimeSpec::from(time);
    // SAFETY: the set and the time outlive the call, and the place for details may be null.
    let signal =
        unsafe { libc::sigtimedwait(signals.as_ref(), std::ptr::null_mut(), time.as_ref()) };
    Signal::try_from(signal).ok()
}

/// The wait status of `child` if it has ended, and what it and the children it waited for used.
fn reap(child: Pid, flags: i32) -> anyhow::Result<Option<(i32, libc::rusage)>> {
    let mut status = 0;
    // SAFETY: rusage holds only integers, for which zero is a value.
    let mut usage = unsafe { std::mem::zeroed() };
    // SAFETY: both pointers are to locals of the types that wait4 writes.
    let reaped =
        nix::Error::result(unsafe { libc::wait4(child.as_raw(), &mut status, flags, &mut usage) })?;
    Ok((reaped != 0).then_some((status, usage)))
}

fn file_size(file: impl AsFd) -> nix::Result<u64> {
    Ok(stat::fstat(file)?.st_size as u64)
}

/// Counts in user space, in our descendants from their `exec` on. Most virtual machines and
/// containers have no such counter.
fn cache_miss_counter() -> Option<perf_event::Counter> {
    let mut builder = perf_event::Builder::new().kind(perf_event::events::Hardware::CACHE_MISSES);
    builder.inherit(true).enable_on_exec(true);
    builder.build().ok()
}

/// Scales up for the time that the kernel lent the hardware counter to others.
fn whole_count(mut counter: perf_event::Counter) -> Option<u64> {
    let read = counter.read_count_and_time().ok()?;
    let scaled = u128::from(read.count) * u128::from(read.time_enabled);
    u64::try_from(scaled.checked_div(read.time_running.into())?).ok()
}

/// RSS over time, in bounded space: when it fills, every other sample goes and the interval doubles.
struct Timeline {
    samples: Vec<Sample>,
    interval: Duration,
    due: Duration,
}

impl Timeline {
    fn new() -> Self {
        Self {
            samples: vec![Sample::default()],
            interval: Duration::from_millis(2),
            due: Duration::ZERO,
        }
    }

    fn sample(&mut self, child: Pid, elapsed: Duration) {
        if elapsed < self.due {
            return;
        }
        let rss_bytes = largest_resident_pages(&child.to_string()) * PAGE_BYTES;
        if rss_bytes == 0 {
            return; // it is exiting
        }
        let seconds = elapsed.as_secs_f64();
        self.samples.push(Sample { seconds, rss_bytes });
        if self.samples.len() == MOST_SAMPLES {
            self.samples = self.samples.iter().copied().step_by(2).collect();
            self.interval *= 2;
        }
        self.due = elapsed + self.interval;
    }
}

/// Like the kernel's peak, this is of the largest process in the tree, so a wrapper script is no
/// obstacle. One that has just ended counts as empty.
fn largest_resident_pages(pid: &str) -> u64 {
    let read = |file: &str| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
    let (sizes, children) = (read("statm"), read(&format!("task/{pid}/children")));
    let own = sizes.split(' ').nth(1).and_then(|pages| pages.parse().ok());
    let others = children.split_whitespace().map(largest_resident_pages);
    others.fold(own.unwrap_or(0), u64::max)
}
