//! A driven run: the program is a server, and a shell command, the *driver*, is its client.
//!
//! The driver has the run's standard streams, and its end is the run's end.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::Context;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{self, Pid};

use super::child::sleep;
use super::family::Family;
use super::timeline::Timeline;
use super::{Job, Measurement, Outcome};
use crate::live;

/// In the scratch directory: all that the server has printed, and what its stats were when the driver ended.
pub const LOG: &str = "log";
pub const LIVE_STATS: &str = "live";

/// Has no outcome if the monitor was told to end. No process is left in any case.
pub fn watch(
    job: &Job,
    script: &OsStr,
    scratch: &Path,
    mask: SigSet,
) -> anyhow::Result<Option<Outcome>> {
    let mut family = Family::new()?;
    let outcome = drive(job, script, scratch, mask, &mut family);
    family.stop()?;
    Ok(match outcome? {
        Some(Outcome::Finished(run)) => Some(Outcome::Finished(Measurement {
            cpu_seconds: family.cpu_seconds,
            // Samples can miss a peak, which the kernel knows at least of each process.
            peak_rss_bytes: run.peak_rss_bytes.max(family.peak_rss_bytes),
            ..run
        })),
        other => other,
    })
}

fn drive(
    job: &Job,
    script: &OsStr,
    scratch: &Path,
    mask: SigSet,
    family: &mut Family,
) -> anyhow::Result<Option<Outcome>> {
    let [stdin, stdout, stderr] = [
        io::stdin().as_fd(),
        io::stdout().as_fd(),
        io::stderr().as_fd(),
    ]
    .map(|stream| stream.try_clone_to_owned().map(File::from));
    let (stdout, stderr, log) = (stdout?, stderr?, File::create(scratch.join(LOG))?);
    unistd::dup2_stdin(File::open("/dev/null")?)?;
    unistd::dup2_stdout(&log)?;
    unistd::dup2_stderr(&log)?;

    let (start, server) = match job.start(&mask)? {
        Ok(started) => started,
        Err(outcome) => return Ok(Some(outcome)),
    };
    let mut driver = Command::new("/bin/sh");
    driver.arg("-c").arg(script).stdin(stdin?);
    driver
        .stdout(stdout.try_clone()?)
        .stderr(stderr.try_clone()?);
    driver.env("PTRPRESS_PID", server.to_string());
    // SAFETY: both are bare system calls, which are safe between fork and exec.
    unsafe { driver.pre_exec(move || Ok(unistd::setsid().and(mask.thread_set_mask())?)) };
    let driver = driver.spawn().context("cannot start /bin/sh")?.id();
    family.driver = Some(Pid::from_raw(driver as i32));

    let mut timeline = Timeline::new();
    while sleep(Signal::SIGCHLD | Signal::SIGTERM, timeline.sleep()) != Some(Signal::SIGTERM) {
        let elapsed = start.elapsed();
        family.reap()?;
        let steady_bytes = family.driver_status.map(|_| family.server_bytes());
        if !family.has_server() {
            let wait_status = family.server_status;
            return Ok(Some(Outcome::ServerEnded { wait_status }));
        }
        // A server that has no memory is ending, and will be reaped in a moment.
        if let (Some(wait_status), Some(steady @ 1..)) = (family.driver_status, steady_bytes) {
            save_live_stats(family, scratch)?;
            return Ok(Some(Outcome::Finished(Measurement {
                wait_status,
                wall_seconds: elapsed.as_secs_f64(),
                cpu_seconds: 0.0,
                peak_rss_bytes: timeline.peak_bytes.max(steady),
                steady_bytes,
                cache_misses: None,
                timeline: timeline.samples,
            })));
        }
        if let Some(outcome) =
            job.overrun(elapsed, &[stdout.as_fd(), stderr.as_fd(), log.as_fd()])?
        {
            return Ok(Some(outcome));
        }
        timeline.sample(elapsed, || family.server_bytes());
    }
    Ok(None)
}

/// Those of the process that has pooled the most. Its own file may be old, or tell of its shutdown.
fn save_live_stats(family: &Family, scratch: &Path) -> anyhow::Result<()> {
    let all = (family.server().into_iter()).filter_map(|process| live::stats(process).ok());
    if let Some((_, stats)) = all.max_by_key(|(_, stats)| stats.memory.pooled_bytes) {
        fs::write(scratch.join(LIVE_STATS), serde_json::to_vec(&stats)?)?;
    }
    Ok(())
}
