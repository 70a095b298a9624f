//! Runs the variants in turn, checking the output of every run against the first native one's.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;

use anyhow::{Context, bail, ensure};
use indicatif::ProgressBar;

use super::Args;
use super::input::Input;
use super::monitor::{self, Job, MOST_OUTPUT_BYTES, Measurement, Outcome};
use super::output::{self, Difference, Output, Part};
use super::report::{Comparison, Row};
use super::scan::Point;
use super::variant::{self, Kind, Variant};
use crate::exit::{CannotStart, CheckFailed};
use crate::stats::Stats;
use crate::units;

struct Run {
    measurement: Measurement,
    output: Output,
    notice: Option<String>,
    stats: Option<Stats>,
}

/// What the runs of one variant have shown so far.
#[derive(Default)]
struct Tally {
    measurements: Vec<Measurement>,
    /// The first difference seen in each part.
    differences: Vec<Difference>,
    /// Of the last run, whose timeline is the one that the report keeps.
    stats: Option<Stats>,
    notice: Option<String>,
}

impl Tally {
    fn check(&mut self, output: &Output, native: &Output, ignored: &[Part]) -> io::Result<()> {
        for difference in output.differences(native)? {
            if !ignored.contains(&difference.part) && !self.differs_in(difference.part) {
                self.differences.push(difference);
            }
        }
        Ok(())
    }

    fn differs_in(&self, part: Part) -> bool {
        self.differences.iter().any(|it| it.part == part)
    }
}

pub fn run(
    args: &Args,
    point: &Point,
    mut variants: Vec<Variant>,
    input: &Input,
    progress: &ProgressBar,
) -> anyhow::Result<Comparison> {
    let drive = args.drive.as_ref().map(|script| point.fill(script));
    let run_once = |variant: &Variant| {
        progress.set_message(units::printable(&variant.name));
        prepare(args, point)?;
        execute(args, variant, drive.clone(), input.open(args, point)?)
    };
    let mut tallies: Vec<Tally> = variants.iter().map(|_| Tally::default()).collect();
    let mut native = None;
    let rounds = args.warmup + args.runs;
    for round in 0..rounds {
        let mut position = 0;
        while let Some((variant, tally)) = variants.get(position).zip(tallies.get_mut(position)) {
            let run = run_once(variant)?;
            (tally.stats, tally.notice) = (run.stats, run.notice);
            if round >= args.warmup {
                if let Some(previous) = tally.measurements.last_mut() {
                    previous.timeline = Vec::new();
                }
                tally.measurements.push(run.measurement);
            }
            match &native {
                Some(native) => tally.check(&run.output, native, &args.ignore)?,
                None => native = Some(run.output),
            }
            progress.inc(1);
            if round == 0
                && variant.kind == Kind::Compressed
                && let Some(stats) = &tally.stats
                && let Some(advised) = variant.advised(&stats.known_advice())
            {
                variants.insert(position + 1, advised);
                tallies.insert(position + 1, Tally::default());
                progress.inc_length(rounds.into());
            }
            position += 1;
        }
    }
    let native = native.context("nothing was run")?;
    // Output that holds the date can change after the last native run. Ask once more before
    // laying a difference at another variant's door.
    if tallies.iter().any(|tally| !tally.differences.is_empty()) {
        tallies[0].check(&run_once(&variants[0])?.output, &native, &args.ignore)?;
    }

    let mut notes = Vec::new();
    let subject = drive.as_ref().map_or("program", |_| "--drive command");
    if !native.status.success() {
        let ending = ending(native.status, &output::first_line(&native.stderr)?);
        notes.push(format!("Natively, the {subject} ends with {ending}."));
    }
    // Many programs print their timings there, and their results can still be checked.
    if tallies[0].differs_in(Part::Stderr) {
        notes.push(format!(
            "The {subject}'s stderr differs between its own native runs, so it was not checked."
        ));
        for tally in &mut tallies {
            tally.differences.retain(|it| it.part != Part::Stderr);
        }
    }
    if args.peers {
        notes.extend(
            variant::missing_peers().map(|name| format!("The peer {name} is not installed.")),
        );
    }
    let baseline = tallies[0].measurements.clone();
    let rows = variants.iter().zip(tallies).map(|(variant, tally)| Row {
        differences: tally.differences,
        stats: tally.stats,
        notice: tally.notice,
        switches: variant.switches(),
        ..Row::new(&variant.name, variant.kind, &tally.measurements, &baseline)
    });
    let (command, parameter) = (&variants[0].command, point.0.clone());
    Ok(Comparison::new(
        command,
        drive,
        parameter,
        rows.collect(),
        notes,
    ))
}

fn ending(status: ExitStatus, complaint: &str) -> String {
    match complaint {
        "" => status.to_string(),
        line => format!("{status} ({line})"),
    }
}

fn prepare(args: &Args, point: &Point) -> anyhow::Result<()> {
    let Some(script) = &args.prepare else {
        return Ok(());
    };
    let command = vec!["/bin/sh".into(), "-c".into(), point.fill(script)];
    let variant = Variant::plain("--prepare", Kind::Also, command);
    let output = execute(args, &variant, None, File::open("/dev/null")?)?.output;
    ensure!(
        output.status.success(),
        "--prepare ended with {}",
        ending(output.status, &output::first_line(&output.stderr)?)
    );
    Ok(())
}

fn execute(
    args: &Args,
    variant: &Variant,
    drive: Option<OsString>,
    stdin: File,
) -> anyhow::Result<Run> {
    let scratch = tempfile::tempdir().context("cannot make a temporary directory")?;
    let (stdout, stderr) = (tempfile::tempfile()?, tempfile::tempfile()?);
    let stats_file = scratch.path().join("stats");
    let mut command: Vec<OsString> = Vec::new();
    if let Some(options) = &variant.run_options {
        command.extend([std::env::current_exe()?.into(), "run".into()]);
        command.extend_from_slice(options);
        // The process that fills the cache would be taken for one of the server's.
        command.extend(drive.is_some().then(|| "--no-detach".into()));
        command.extend(["--stats".into(), stats_file.clone().into(), "--".into()]);
    }
    command.extend_from_slice(&variant.command);

    let job = Job {
        command,
        environment: variant.environment.clone(),
        timeout: args.timeout,
        drive,
    };
    let streams = [stdin, stdout.try_clone()?, stderr.try_clone()?];
    let (name, log) = (&variant.name, scratch.path().join(monitor::LOG));
    let measurement = match monitor::measure(&job, scratch.path(), streams)? {
        Outcome::Finished(measurement) => measurement,
        Outcome::NotStarted { errno } => {
            let (program, source) = (job.command[0].clone(), io::Error::from_raw_os_error(errno));
            bail!(CannotStart { program, source })
        }
        Outcome::ServerEnded { wait_status } => {
            let (status, log) = (ExitStatus::from_raw(wait_status), File::open(log)?);
            let (ending, failure) = (
                ending(status, &output::last_line(&log)?),
                Some(crate::exit::OWN_FAILURE),
            );
            if let Some(notice) = output::notice(&log)?.filter(|_| status.code() == failure) {
                bail!("the {name} run could not start: {notice}");
            }
            bail!(CheckFailed(format!(
                "the {name} server ended before the --drive command did, with {}",
                units::printable(&ending)
            )))
        }
        Outcome::TimedOut => {
            let timeout = humantime::format_duration(args.timeout.unwrap_or_default());
            bail!(CheckFailed(format!(
                "the {name} run passed the timeout of {timeout}"
            )))
        }
        Outcome::TooMuchOutput => {
            let most = units::bytes(MOST_OUTPUT_BYTES);
            bail!("the {name} run printed more than {most}, the most that compare checks")
        }
    };
    let output = Output {
        status: ExitStatus::from_raw(measurement.wait_status),
        stdout,
        stderr,
    };
    let notice = match job.drive {
        Some(_) => output::notice(&File::open(log)?)?,
        None => output::notice(&output.stderr)?,
    };
    if variant.run_options.is_some()
        && job.drive.is_none()
        && output.status.code() == Some(crate::exit::OWN_FAILURE)
        && let Some(notice) = notice
    {
        bail!("the {name} run could not start: {notice}");
    }
    Ok(Run {
        measurement,
        output,
        notice,
        stats: stats(&stats_file, &scratch.path().join(monitor::LIVE_STATS))?,
    })
}

/// A server's `live` stats are the better ones, but only its `file` has events and advice.
fn stats(file: &Path, live: &Path) -> anyhow::Result<Option<Stats>> {
    let written = Stats::of_largest_process(file)?;
    if !live.exists() {
        return Ok(written);
    }
    let (events, advice) = written.map(|it| (it.events, it.advice)).unwrap_or_default();
    Ok(Some(Stats {
        events,
        advice,
        ..Stats::read(live)?
    }))
}
