//! What a comparison means: its verdict in one sentence, its notes, and what makes it fail.

use super::report::{Comparison, Report, Row};
use super::stats;
use super::variant::Kind;
use crate::units;

/// A smaller change in memory is no reason to use ptrpress or to avoid it, however steady.
const LEAST_CHANGE: f64 = 0.02;

pub fn sentence(comparison: &Comparison) -> String {
    if let Some(mismatch) = mismatch(comparison) {
        return format!("No verdict: {mismatch}.");
    }
    let row = comparison.compressed();
    let (before, after) = (
        units::bytes(comparison.native().peak_rss_bytes),
        units::bytes(row.peak_rss_bytes),
    );
    let change = row.memory_ratio - 1.0;
    let changed = change.abs() >= LEAST_CHANGE && row.memory_within_noise != Some(true);
    let memory = if changed {
        let direction = if change < 0.0 { "less" } else { "more" };
        format!(
            "{:.0}% {direction} memory ({before} to {after})",
            change.abs() * 100.0
        )
    } else {
        "the same memory".to_owned()
    };
    let needs = format!("the program needs {memory} and {}", time(row));
    let pools = row.stats.iter().flat_map(|stats| &stats.pools);
    let compressed = pools.filter(|pool| pool.is_compressed()).count();
    match (changed && change < 0.0, compressed) {
        (true, 0) => format!(
            "Under ptrpress, {needs}, though no pool ends compressed, because {}.",
            cause(comparison)
        ),
        (true, 1) => format!("Under ptrpress, {needs}, by compressing 1 pool."),
        (true, _) => format!("Under ptrpress, {needs}, by compressing {compressed} pools."),
        (false, _) => format!(
            "No memory is gained: {needs}, because {}.",
            cause(comparison)
        ),
    }
}

fn time(row: &Row) -> String {
    let percent = ((row.time_ratio - 1.0) * 100.0).round();
    if row.time_within_noise == Some(true) {
        "a time within the noise of native's".to_owned()
    } else if percent == 0.0 {
        "the same time".to_owned()
    } else if percent < 100.0 {
        format!(
            "{}% {} time",
            percent.abs(),
            if percent < 0.0 { "less" } else { "more" }
        )
    } else {
        format!("{:.1} times the time", row.time_ratio)
    }
}

/// The main thing that kept compression from saving memory.
fn cause(comparison: &Comparison) -> String {
    let row = comparison.compressed();
    let Some(stats) = &row.stats else {
        let silent = "the run left no stats, as when a program is killed by a signal";
        return row
            .notice
            .as_deref()
            .unwrap_or(silent)
            .trim_end_matches('.')
            .to_owned();
    };
    if let Some(why) = stats::why(&stats.reason, &stats.explanation) {
        return format!("the whole process is wide: {why}");
    }
    let (pooled, peak) = (stats.pooled_bytes(), comparison.native().peak_rss_bytes);
    let pools = stats.large_pools();
    let Some(largest) = pools.first().filter(|_| pooled >= peak / 10) else {
        return format!(
            "only {} of its {} is in small objects from malloc (child processes count only with --follow-exec)",
            units::bytes(pooled),
            units::bytes(peak)
        );
    };
    let saved: u64 = (pools.iter().filter(|pool| pool.is_compressed()))
        .map(|pool| {
            pool.wide_bytes()
                .saturating_sub(pool.peak_objects * pool.record_bytes)
        })
        .sum();
    if largest.is_compressed() {
        format!(
            "the {} that compression saves does not lower its peak",
            units::bytes(saved)
        )
    } else {
        let size = units::bytes(largest.wide_bytes());
        format!(
            "its largest pool ({}, {size}) is wide: {}",
            largest.label(),
            largest.why_wide()
        )
    }
}

fn mismatch(comparison: &Comparison) -> Option<String> {
    if let Some(difference) = comparison.native().differences.first() {
        return Some(format!(
            "the program differs between its own native runs ({difference}), so its output cannot be checked; \
             --ignore leaves a part unchecked"
        ));
    }
    let mut rows = comparison.rows.iter().filter(|row| row.kind != Kind::Peer);
    rows.find_map(|row| {
        Some(format!(
            "the {} run differs from native: {}",
            row.name,
            row.differences.first()?
        ))
    })
}

pub fn notes(comparison: &Comparison) -> Vec<String> {
    let mut notes = Vec::new();
    for row in comparison.rows.iter().filter(|_| comparison.native_repeats) {
        notes.extend(
            row.differences
                .iter()
                .map(|difference| format!("Unlike native, in {}: {difference}.", row.name)),
        );
    }
    if comparison.outputs_match {
        let but = if notes.is_empty() {
            ""
        } else {
            ", apart from that"
        };
        notes.push(format!("The outputs match{but}."));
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
            ("memory", row.memory_ratio, max_memory),
            ("time", row.time_ratio, max_time),
        ];
        let missed = gates.into_iter().filter_map(|(what, ratio, most)| {
            let most = most.filter(|&most| ratio > most)?;
            Some(format!(
                "compressed {what} is {ratio:.3} of native, over --max-{what} {most}"
            ))
        });
        let place = comparison
            .parameter
            .as_ref()
            .map(|at| format!("at {} = {}, ", at.name, at.value));
        let place = place.unwrap_or_default();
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
