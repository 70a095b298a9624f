//! Measures one run, from a process of its own: the hidden command `ptrpress monitor`.
//!
//! A child's peak RSS starts from its parent's private memory (see [`super::spawn`]). A fresh
//! monitor keeps that below any dynamically linked program's, however large `compare` grows.
//!
//! The two share a scratch directory, which holds the job, its outcome and any stats. The monitor
//! has its own session and gets SIGTERM when `compare` dies, of whatever cause; it then kills the
//! program's process group, or stops all of a driven run, and removes the directory.

mod child;
mod drive;
mod family;
mod timeline;

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use nix::libc;
use nix::sys::signal::{SigSet, SigmaskHow, Signal, killpg};
use nix::sys::{prctl, stat};
use nix::unistd::{self, Pid};
use serde::{Deserialize, Serialize};

use super::spawn::Program;
use crate::process;
use child::{reap, sleep};
pub use drive::{LIVE_STATS, LOG};
pub use timeline::Sample;
use timeline::Timeline;

/// Output goes to temporary files, so a program that never stops printing must be stopped.
pub const MOST_OUTPUT_BYTES: u64 = 8 << 30;

#[derive(Serialize, Deserialize)]
pub struct Job {
    pub command: Vec<OsString>,
    pub environment: Vec<(OsString, OsString)>,
    pub timeout: Option<Duration>,
    /// A shell command to run against the program, which is then a server.
    pub drive: Option<OsString>,
}

impl Job {
    /// When the program was started and as which process, or why it was not.
    fn start(&self, mask: &SigSet) -> io::Result<Result<(Instant, Pid), Outcome>> {
        let program = Program::new(&self.command, &self.environment);
        let start = Instant::now();
        Ok(match program.and_then(|program| program.spawn(mask)) {
            Ok(child) => Ok((start, child)),
            Err(error) => Err(Outcome::NotStarted {
                errno: error.raw_os_error().ok_or(error)?,
            }),
        })
    }

    /// The limit that a run with these `outputs` has passed, if any.
    fn overrun(&self, elapsed: Duration, outputs: &[BorrowedFd]) -> nix::Result<Option<Outcome>> {
        if self.timeout.is_some_and(|timeout| elapsed > timeout) {
            return Ok(Some(Outcome::TimedOut));
        }
        let sizes = outputs.iter().map(|it| Ok(stat::fstat(it)?.st_size as u64));
        Ok(
            (sizes.sum::<nix::Result<u64>>()? > MOST_OUTPUT_BYTES)
                .then_some(Outcome::TooMuchOutput),
        )
    }
}

#[derive(Serialize, Deserialize)]
pub enum Outcome {
    Finished(Measurement),
    NotStarted {
        errno: i32,
    },
    /// Before its driver did.
    ServerEnded {
        wait_status: i32,
    },
    TimedOut,
    TooMuchOutput,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Measurement {
    pub wait_status: i32,
    pub wall_seconds: f64,
    pub cpu_seconds: f64,
    pub peak_rss_bytes: u64,
    pub steady_bytes: Option<u64>,
    pub cache_misses: Option<u64>,
    pub timeline: Vec<Sample>,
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
    let outcome = match &job.drive {
        Some(script) => drive::watch(job, script, scratch, inherited_mask)?,
        None => watch_to_its_end(job, inherited_mask)?,
    };
    match (outcome, sleep(Signal::SIGTERM, Duration::ZERO)) {
        (Some(outcome), None) => Ok(outcome),
        _ => {
            fs::remove_dir_all(scratch)?;
            bail!("terminated")
        }
    }
}

/// Has no outcome if the monitor was told to end.
fn watch_to_its_end(job: &Job, mask: SigSet) -> anyhow::Result<Option<Outcome>> {
    let counter = cache_miss_counter();
    let mut timeline = Timeline::new();
    let (start, child) = match job.start(&mask)? {
        Ok(started) => started,
        Err(outcome) => return Ok(Some(outcome)),
    };
    let outcome = loop {
        if sleep(Signal::SIGCHLD | Signal::SIGTERM, timeline.sleep()) == Some(Signal::SIGTERM) {
            break None;
        }
        let elapsed = start.elapsed();
        if let Some(ending) = reap(child, libc::WNOHANG)? {
            return Ok(Some(Outcome::Finished(Measurement {
                wait_status: ending.wait_status,
                wall_seconds: elapsed.as_secs_f64(),
                cpu_seconds: ending.cpu_seconds,
                peak_rss_bytes: ending.peak_rss_bytes,
                steady_bytes: None,
                cache_misses: counter.and_then(whole_count),
                timeline: timeline.samples,
            })));
        }
        if let Some(outcome) =
            job.overrun(elapsed, &[io::stdout().as_fd(), io::stderr().as_fd()])?
        {
            break Some(outcome);
        }
        timeline.sample(elapsed, || largest_resident_bytes(child));
    };
    killpg(child, Signal::SIGKILL)?;
    reap(child, 0)?;
    Ok(outcome)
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

/// Like the kernel's peak, this is of the largest process in the tree, so a wrapper script is no
/// obstacle.
fn largest_resident_bytes(child: Pid) -> u64 {
    let processes = process::with_descendants(vec![child]).into_iter();
    processes.map(process::resident_bytes).max().unwrap_or(0)
}
