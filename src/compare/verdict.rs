//! What a comparison means: its verdict in one sentence, its notes, and what makes it fail.

use super::output::Difference;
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
    let [before, after] = [comparison.native(), row].map(|it| units::bytes(it.peak_rss_bytes));
    let change = row.memory_ratio - 1.0;
    let changed = change.abs() >= LEAST_CHANGE && row.memory_within_noise != Some(true);
    let memory = if changed {
        let share = more_or_less(change * 100.0);
        format!("{share} memory ({before} to {after})")
    } else {
        "the same memory".to_owned()
    };
    let needs = format!("the program needs {memory} and {}", time(row));
    let pools = row.stats.iter().flat_map(|stats| &stats.pools);
    let compressed = pools.filter(|pool| pool.is_compressed()).count();
    let cause = cause(comparison);
    match compressed {
        _ if !changed || change > 0.0 => format!("No memory is gained: {needs}, because {cause}."),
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
    let (pooled, peak) = (stats.pooled_bytes(), comparison.native().peak_rss_bytes);
    let pools = stats.large_pools();
    let Some(largest) = pools.first().filter(|_| pooled >= peak / 10) else {
        return format!(
            "only {} of its {} is in small objects from malloc (child processes count only with --follow-exec)",
            units::bytes(pooled),
            units::bytes(peak)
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
    format!("the {saved} that compression saves does not lower its peak")
}

fn mismatch(comparison: &Comparison) -> Option<String> {
    if let Some(Difference { detail, .. }) = comparison.native().differences.first() {
        return Some(format!(
            "the program differs between its own native runs ({detail}), so its output cannot be checked; \
             --ignore leaves a part unchecked"
        ));
    }
    let mut rows = comparison.rows.iter().filter(|row| row.kind != Kind::Peer);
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
