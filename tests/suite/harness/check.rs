//! The one judgement: a job behaves under ptrpress as it does natively, its pools met their fate,
//! and the checker finds no flaw in its emitted code.

use super::launch::{Job, Outcome, STATS_FILE};
use super::stats::{Pool, State, Stats};
use super::{Skip, forced_tier};
use anyhow::{Context, Result, anyhow, bail, ensure};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;

/// The status of a native run that lacks a feature: see `REQUIRE` in `witness.h`.
const UNSUPPORTED: i32 = 77;

const DUMP_CODE: &str = "--dump-code";

/// What must become of the pools with the most objects.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Fate {
    /// Compressed at exit, to less than the objects' size.
    #[default]
    Compressed,
    /// `Compressed`, after at least one widening.
    Widened,
    /// Compressed once, then expanded for a reason.
    Wide,
    /// Some pool, of any size, was compressed at some time.
    AnyPool,
    /// The program never exits, so only its witness shows the compression.
    NoStats,
    /// Nothing is compressed. One line on stderr may say why.
    Untouched,
}

#[derive(Clone, Default)]
pub struct Expectation {
    pub fate: Fate,
    /// How many pools share the fate, if more than one.
    pub pools: usize,
    pub max_faults: Option<u64>,
    pub max_slow_accesses: Option<u64>,
    /// The signal that ends the native run. Without one, it must succeed.
    pub signal: Option<i32>,
    pub peak_at_most_native: bool,
}

impl From<Fate> for Expectation {
    fn from(fate: Fate) -> Expectation {
        Expectation {
            fate,
            ..Expectation::default()
        }
    }
}

/// The failure in which ptrpress changed what a program does.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Differs(String);

/// Returns the run under ptrpress. `--stress` decides the pools' fate itself, so with that option
/// they only have to have switched.
pub fn check(
    directory: &Path,
    job: &Job,
    options: &[String],
    expected: &Expectation,
) -> Result<Outcome> {
    let native = job.natively(&directory.join("native"))?;
    if native.status.code() == Some(UNSUPPORTED) {
        bail!(Skip::Unsupported(native.output().trim().into()));
    }
    let as_planned = match expected.signal {
        Some(signal) => native.status.signal() == Some(signal),
        None => native.status.success(),
    };
    ensure!(
        as_planned && !native.stdout.is_empty(),
        "the native run is no reference: {}",
        native.describe()
    );

    let mut options = options.to_vec();
    if !job.rewritten && !options.iter().any(|option| option == DUMP_CODE) {
        // Beside the working directory, which the program may list.
        options.extend([DUMP_CODE.into(), "../code".into()]);
    }
    let ours = job.under_ptrpress(&directory.join("ptrpress"), &options)?;
    check_behaviour(&native, &ours, expected.fate)?;
    check_code(job, &options, &ours)?;
    if options.iter().any(|option| option == "--stress") {
        check_stress(&ours, expected.fate, &options)
    } else {
        check_compression(&native, &ours, expected)
    }
    .map_err(|error| anyhow!("{error:#}\nreplay: {}", ours.replay))?;
    Ok(ours)
}

/// [`check`] at the tier that the suite forces, if any. Limits on cost hold only for the tiers that
/// the runtime picks itself.
pub fn check_tiered(
    directory: &Path,
    job: &Job,
    options: &[String],
    expected: &Expectation,
) -> Result<Outcome> {
    let is_free = !job.rewritten && !options.iter().any(|option| option == "--tier");
    let Some(tier) = forced_tier().filter(|_| is_free) else {
        return check(directory, job, options, expected);
    };
    let expected = Expectation {
        max_faults: None,
        max_slow_accesses: None,
        peak_at_most_native: false,
        ..expected.clone()
    };
    let options = [options, &["--tier".into(), tier]].concat();
    check(directory, job, &options, &expected)
}

pub fn stats_of(outcome: &Outcome) -> Result<Stats> {
    Stats::read(&outcome.directory.join(STATS_FILE))
}

fn check_behaviour(native: &Outcome, ours: &Outcome, fate: Fate) -> Result<(), Differs> {
    let is_notice = fate == Fate::Untouched && ours.errors().lines().count() == 1;
    let difference = if ours.stdout != native.stdout {
        let (wanted, got) = (native.output(), ours.output());
        let same = wanted
            .lines()
            .zip(got.lines())
            .take_while(|(a, b)| a == b)
            .count();
        let (wanted, got) = (wanted.lines().nth(same), got.lines().nth(same));
        format!(
            "line {} of stdout is {got:?}, and natively {wanted:?}",
            same + 1
        )
    } else if ours.status != native.status {
        format!("the native run ended with {}", native.status)
    } else if ours.stderr != native.stderr && !is_notice {
        format!("natively stderr is {:?}", native.errors())
    } else {
        return Ok(());
    };
    Err(Differs(format!(
        "{difference}\nunder ptrpress: {}",
        ours.describe()
    )))
}

fn check_code(job: &Job, options: &[String], ours: &Outcome) -> Result<()> {
    if job.rewritten {
        let name = job.program.file_name().context("a program has no name")?;
        return checker::check_rewritten(&ours.directory.join("rewritten").join(name));
    }
    let mut dumps = options.iter().skip_while(|option| *option != DUMP_CODE);
    let dumps = ours
        .directory
        .join(dumps.nth(1).context("no code was dumped")?);
    let (checked, emitted) = (
        checker::check_dumps(&dumps)?,
        stats_of(ours).map_or(0, |stats| stats.functions_emitted),
    );
    ensure!(checked > 0 || emitted == 0, "no region reached the checker");
    Ok(())
}

/// Only `--stress` compresses a pool a second time or far below the threshold, or expands one for its own sake.
fn check_stress(ours: &Outcome, fate: Fate, options: &[String]) -> Result<()> {
    if !matches!(fate, Fate::Untouched | Fate::NoStats) {
        let stats = stats_of(ours)?;
        let has_usual_threshold = options.windows(2).any(|it| it == ["--threshold", "64K"]);
        let is_struck = |pool: &Pool| {
            // A pool grows by 64 objects.
            let is_small = (pool.peak_objects + 64) * pool.object_bytes < 32 << 10;
            pool.compressions > u64::from(!(is_small && has_usual_threshold))
                || pool.reason.as_deref() == Some("stress")
                // Its stores can also widen a pool out of all worth before the program has touched it.
                || pool.widenings > 0 && stats.faults == 0
        };
        ensure!(stats.pools.iter().any(is_struck), "no blow fell: {stats:?}");
    }
    Ok(())
}

fn check_compression(native: &Outcome, ours: &Outcome, expected: &Expectation) -> Result<()> {
    if expected.fate == Fate::Untouched {
        let compressions = stats_of(ours).map_or(0, |stats| stats.compressions());
        ensure!(compressions == 0, "a pool was compressed");
        return Ok(());
    }
    let witness = std::fs::read_to_string(ours.directory.join("witness")).unwrap_or_default();
    if let Some(line) = witness.lines().find(|line| !line.starts_with("compressed")) {
        let stats = stats_of(ours);
        let pool = stats.as_ref().ok().and_then(|stats| stats.pools.first());
        bail!("the program saw its pool {line}; the largest is {pool:?}");
    }
    if expected.fate == Fate::NoStats {
        ensure!(!witness.is_empty(), "the program witnessed no compression");
        return Ok(());
    }

    let stats = stats_of(ours)?;
    ensure!(
        stats.compressions() > 0,
        "nothing was compressed: {stats:?}"
    );
    for rank in 0..expected.pools.max(1) {
        let pool = stats.pools.get(rank).context("too few pools")?;
        check_fate(pool, &stats, expected.fate)
            .with_context(|| format!("{pool:?}, the process's reason {:?}", stats.reason))?;
    }
    let (faults, limit) = (stats.faults, expected.max_faults.unwrap_or(u64::MAX));
    ensure!(
        faults <= limit,
        "{faults} faults, over the limit of {limit}"
    );
    let (slow, limit) = (
        stats.slow_accesses,
        expected.max_slow_accesses.unwrap_or(u64::MAX),
    );
    ensure!(
        slow <= limit,
        "{slow} slow accesses, over the limit of {limit}"
    );
    let (peak, limit) = (ours.peak_rss_kib, native.peak_rss_kib);
    ensure!(
        !expected.peak_at_most_native || peak <= limit,
        "peak RSS is {peak} KiB, and natively {limit} KiB"
    );
    Ok(())
}

fn check_fate(pool: &Pool, stats: &Stats, fate: Fate) -> Result<()> {
    if fate == Fate::AnyPool {
        return Ok(());
    }
    ensure!(pool.compressions > 0, "was never compressed");
    match pool.state {
        State::Compressed => {
            ensure!(fate != Fate::Wide, "must be expanded");
            ensure!(pool.record_bytes < pool.object_bytes, "saves nothing");
            ensure!(
                fate != Fate::Widened || pool.widenings > 0,
                "was never widened"
            );
        }
        State::Wide => {
            ensure!(fate == Fate::Wide, "must stay compressed");
            ensure!(pool.expansions > 0, "is wide without an expansion");
            ensure!(
                pool.reason.is_some() || stats.reason.is_some(),
                "is wide without a reason"
            );
        }
    }
    Ok(())
}
