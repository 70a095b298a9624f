//! What a comparison means: its verdict, its notes, and what makes it fail.

use runtime::stats::Exec;

use super::output::Difference;
use super::report::{Comparison, Report, Row};
use crate::{stats, units};

/// A smaller change in memory is no reason to use ptrpress or to avoid it, however steady.
const LEAST_CHANGE: f64 = 0.02;

pub fn sentence(comparison: &Comparison) -> String {
    if let Some(mismatch) = mismatch(comparison) {
        return format!("No verdict: {mismatch}.");
    }
    let advised = comparison.advised().map(|row| advised(comparison, row));
    compressed(comparison) + &advised.unwrap_or_default()
}

/// The change in memory as a share of native's, if there is one to speak of.
fn change(row: &Row) -> Option<f64> {
    let change = row.memory().ratio - 1.0;
    (change.abs() >= LEAST_CHANGE && row.memory().within_noise != Some(true)).then_some(change)
}

fn needs(comparison: &Comparison, row: &Row) -> String {
    let [before, after] = [comparison.native(), row].map(|it| units::bytes(it.memory().bytes));
    let kind = row.steady.map_or("memory", |_| "steady memory");
    let memory = match change(row) {
        Some(change) => format!(
            "{} {kind} ({before} to {after})",
            more_or_less(change * 100.0)
        ),
        None => format!("the same {kind}"),
    };
    format!("needs {memory} and {}", time(row))
}

/// A second sentence. Its figures too are against the program's default.
fn advised(comparison: &Comparison, row: &Row) -> String {
    let switches = row.switches.as_deref().unwrap_or_default();
    if !row.differences.is_empty() {
        format!(" With {switches} as well, its output changes.")
    } else if row.stats.as_ref().is_some_and(|it| !it.advice.is_empty()) {
        format!(" {switches} might help, but the command does not pass that on to the program.")
    } else {
        format!(" With {switches} as well, it {}.", needs(comparison, row))
    }
}

fn compressed(comparison: &Comparison) -> String {
    let row = comparison.compressed();
    let needs = format!("the program {}", needs(comparison, row));
    let pools = row.stats.iter().flat_map(|stats| &stats.pools);
    let compressed = pools.filter(|pool| pool.is_compressed()).count();
    let cause = cause(comparison);
    match compressed {
        _ if change(row).is_none_or(|change| change > 0.0) => {
            format!("No memory is gained: {needs}, because {cause}.")
        }
        0 => format!("Under ptrpress, {needs}, though no pool ends compressed, because {cause}."),
        1 => format!("Under ptrpress, {needs}, by compressing 1 pool."),
        _ => format!("Under ptrpress, {needs}, by compressing {compressed} pools."),
    }
}

fn more_or_less(percent: f64) -> String {
    let direction = if percent < 0.0 { "less" } else { "more" };
    format!("{:.0}% {direction}", percent.abs())
}

fn time(row: &Row) -> String {
    let percent = ((row.time_ratio - 1.0) * 100.0).round();
    if row.time_within_noise == Some(true) {
        "a time within the noise of native's".to_owned()
    } else if percent == 0.0 {
        "the same time".to_owned()
    } else if percent < 100.0 {
        format!("{} time", more_or_less(percent))
    } else {
        format!("{:.1} times the time", row.time_ratio)
    }
}

/// The main thing that kept compression from saving memory.
fn cause(comparison: &Comparison) -> String {
    let row = comparison.compressed();
    let Some(stats) = &row.stats else {
        let silent = "the run left no stats, as when a program is killed by a signal";
        let notice = row.notice.as_deref().unwrap_or(silent);
        return notice.trim_end_matches('.').to_owned();
    };
    if let Some(why) = stats::why(&stats.reason, &stats.explanation) {
        return format!("the whole process is wide: {why}");
    }
    if let Some(Exec { program, cause }) = &stats.native_exec {
        return format!("it executes {program:?}, which runs unchanged: {cause}");
    }
    let (pooled, peak) = (stats.pooled_bytes(), comparison.native().memory().bytes);
    let pools = stats.large_pools();
    let Some(largest) = pools.first().filter(|_| pooled >= peak / 10) else {
        // Had children been followed, a larger one's stats would be here instead.
        let most = stats.memory.most(false);
        let most = most.map(|(bytes, place)| format!(", and {} is {place}", units::bytes(bytes)));
        return format!(
            "only {} of its {} is in small objects from malloc{}",
            units::bytes(pooled),
            units::bytes(peak),
            most.unwrap_or_default()
        );
    };
    if !largest.is_compressed() {
        let (label, size) = (largest.label(), units::bytes(largest.wide_bytes()));
        let why = largest.why_wide();
        return format!("its largest pool ({label}, {size}) is wide: {why}");
    }
    let compressed = pools.iter().filter(|pool| pool.is_compressed());
    let savings =
        compressed.map(|it| it.peak_objects * it.stride_bytes.saturating_sub(it.record_bytes));
    let saved = units::bytes(savings.sum());
    let memory = row.steady.map_or("peak", |_| "steady memory");
    format!("the {saved} that compression saves does not lower its {memory}")
}

fn mismatch(comparison: &Comparison) -> Option<String> {
    if let Some(Difference { detail, .. }) = comparison.native().differences.first() {
        let subject = comparison
            .drive
            .as_ref()
            .map_or("the program", |_| "the --drive command");
        return Some(format!(
            "{subject} differs between its own native runs ({detail}), so its output cannot be checked; \
             --ignore leaves a part unchecked"
        ));
    }
    let mut rows = comparison.rows.iter().filter(|row| row.kind.must_match());
    rows.find_map(|row| {
        let (name, detail) = (&row.name, &row.differences.first()?.detail);
        Some(format!("the {name} run differs from native: {detail}"))
    })
}

pub fn notes(comparison: &Comparison) -> Vec<String> {
    let mut notes = Vec::new();
    for row in comparison.rows.iter().filter(|_| comparison.native_repeats) {
        for Difference { detail, .. } in &row.differences {
            notes.push(format!("Unlike native, in {}: {detail}.", row.name));
        }
    }
    if comparison.outputs_match {
        let but = notes.first().map_or("", |_| ", apart from that");
        notes.push(format!("The outputs match{but}."));
    }
    if let Some(stats) =
        (comparison.compressed().stats.as_ref()).filter(|_| comparison.drive.is_some())
    {
        let pause = units::seconds(stats.ledger.longest_pause_seconds, 0.0);
        notes.push(format!(
            "The longest pause in the last compressed run was {pause}."
        ));
    }
    if comparison.native().wall_spread.runs == 1 {
        notes.push("One run cannot tell a difference from noise.".to_owned());
    }
    notes
}

/// The reasons to exit with status 1. The gates apply to the compressed variant.
pub fn failures(report: &Report, max_memory: Option<f64>, max_time: Option<f64>) -> Vec<String> {
    let mut failures = Vec::new();
    for comparison in &report.comparisons {
        let row = comparison.compressed();
        let gates = [
            ("memory", "memory", Some(row.memory_ratio), max_memory),
            (
                "steady memory",
                "memory",
                row.steady.map(|it| it.ratio),
                max_memory,
            ),
            ("time", "time", Some(row.time_ratio), max_time),
        ];
        let missed = gates.into_iter().filter_map(|(what, option, ratio, most)| {
            let (ratio, most) = ratio.zip(most).filter(|(ratio, most)| ratio > most)?;
            Some(format!(
                "compressed {what} is {ratio:.3} of native, over --max-{option} {most}"
            ))
        });
        let place = match &comparison.parameter {
            Some(at) => format!("at {} = {}, ", at.name, at.value),
            None => String::new(),
        };
        let all = mismatch(comparison).into_iter().chain(missed);
        failures.extend(all.map(|failure| units::printable(&format!("{place}{failure}"))));
    }
    failures
}

#[cfg(test)]
mod tests {
    use super::super::example;
    use super::*;

    /// The verdict once `edit` has changed the compressed row of a comparison that saved nothing.
    fn no_gain(edit: impl FnOnce(&mut Row)) -> String {
        let mut comparison = example::comparison();
        comparison.rows[2].memory_ratio = 1.0;
        edit(&mut comparison.rows[2]);
        let verdict = sentence(&comparison);
        assert!(verdict.starts_with("No memory is gained"), "{verdict}");
        verdict
    }

    #[test]
    fn a_gain_has_its_figures() {
        assert_eq!(
            example::comparison().verdict,
            "Under ptrpress, the program needs 60% less memory (110.0 MiB to 44.0 MiB) and 20% less time, \
             by compressing 2 pools."
        );
    }

    #[test]
    fn no_gain_has_its_reason() {
        fn stats(row: &mut Row) -> &mut stats::Stats {
            row.stats.as_mut().unwrap()
        }
        assert!(no_gain(|_| ()).contains("does not lower its peak"));
        assert!(
            no_gain(|row| stats(row).reason = Some("io-uring".into()))
                .ends_with("is wide: io-uring.")
        );
        assert!(no_gain(|row| stats(row).pools.clear()).contains("only 0 B of its 110.0 MiB"));
        assert!(
            no_gain(|row| drop(stats(row).pools.drain(..2)))
                .contains("is wide: system-call (Its address")
        );
        assert!(
            no_gain(|row| (row.stats, row.notice) = (None, Some("it is static".into())))
                .ends_with("it is static.")
        );
        assert!(no_gain(|row| row.time_within_noise = Some(true)).contains("within the noise"));
    }

    #[test]
    fn no_gain_says_where_the_memory_is() {
        let verdict = no_gain(|row| {
            let stats = row.stats.as_mut().unwrap();
            stats.pools.clear();
            stats.memory.child_peak_rss_bytes = 100 << 20;
            stats.memory.mostly_in = Some(runtime::stats::Place::Child);
        });
        assert!(verdict.ends_with("100.0 MiB is in a child process, which needs --follow-exec."));
    }

    #[test]
    fn an_advised_variant_has_a_sentence() {
        let mut comparison = example::comparison();
        comparison.rows[3].kind = super::super::variant::Kind::Advised;
        comparison.rows[3].switches = Some("A=1".into());
        assert!(sentence(&comparison).ends_with(
            "2 pools. With A=1 as well, it needs 35% less memory (110.0 MiB to 72.0 MiB) and 10% less time."
        ));
    }

    #[test]
    fn gates_fail_only_above_their_ratio() {
        let report = example::report();
        assert!(failures(&report, Some(0.4), Some(0.81)).is_empty());
        assert_eq!(
            failures(&report, Some(0.39), None),
            ["compressed memory is 0.400 of native, over --max-memory 0.39"]
        );
        assert_eq!(
            failures(&report, None, Some(0.5)),
            ["compressed time is 0.800 of native, over --max-time 0.5"]
        );
    }
}
