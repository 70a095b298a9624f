//! The report as tables: aligned text, and Markdown.

use anstyle::{AnsiColor, Style};

use super::report::{Comparison, Report, Row};
use super::spread::Spread;
use crate::table::Table;
use crate::units::{self, printable};

pub fn variants(comparison: &Comparison) -> Table {
    let scale = comparison.native().seconds;
    let time = |spread: &Spread| {
        let median = units::seconds(spread.median, scale);
        match spread.stddev {
            Some(stddev) => format!("{median} ± {}", units::seconds(stddev, scale)),
            None => median,
        }
    };
    let counted = comparison.rows.iter().any(|row| row.cache_misses.is_some());
    let mut heading = vec!["variant"];
    heading.extend(match comparison.native().steady {
        Some(_) => &["steady memory", "steady", "peak memory", "peak"][..],
        None => &["peak RSS", "memory"],
    });
    heading.extend(["wall time", "time", "CPU time"]);
    heading.extend(counted.then_some("cache misses"));
    let mut rows = vec![heading.into_iter().map(String::from).collect::<Vec<_>>()];
    for row in &comparison.rows {
        let mut cells = vec![row.name.clone()];
        for memory in row.steady.into_iter().chain([row.peak()]) {
            cells.extend([
                units::bytes(memory.bytes),
                ratio(memory.ratio, memory.within_noise),
            ]);
        }
        cells.extend([
            time(&row.wall_spread),
            ratio(row.time_ratio, row.time_within_noise),
            time(&row.cpu_spread),
        ]);
        cells.extend(counted.then(|| row.cache_misses.map(units::count).unwrap_or_default()));
        rows.push(cells);
    }
    Table {
        numbers: 1..rows[0].len(),
        rows,
    }
}

pub fn ratio(ratio: f64, within_noise: Option<bool>) -> String {
    match within_noise {
        Some(true) => format!("≈{ratio:.2}"),
        _ => format!("{ratio:.2}"),
    }
}

/// The variants, and the pools if any is large.
fn tables(comparison: &Comparison) -> impl Iterator<Item = Table> {
    let pools = Table::of_pools(&comparison.large_pools());
    [variants(comparison)].into_iter().chain(pools)
}

/// The comparison's notes, after the key to the table of variants.
pub fn notes(comparison: &Comparison) -> Vec<String> {
    let mut key = match comparison.native().wall_spread.runs {
        1 => "Ratios are to native.".to_owned(),
        runs => format!("Medians of {runs} runs ± standard deviation; ratios are to native."),
    };
    let noisy = |row: &Row| {
        [
            row.time_within_noise,
            row.memory_within_noise,
            row.memory().within_noise,
        ]
        .contains(&Some(true))
    };
    if comparison.rows.iter().any(noisy) {
        key += " ≈ is within the noise.";
    }
    [&[key], &comparison.notes[..]].concat()
}

/// Has colours, which the stream that it is written to strips where they are not wanted.
pub fn text(report: &Report) -> String {
    let bold = Style::new().bold();
    let styled = |style: Style, text: &str| format!("{style}{}{style:#}", printable(text));
    let mut paragraphs = Vec::new();
    for comparison in &report.comparisons {
        paragraphs.push(styled(bold, &comparison.title()));
        paragraphs.extend(tables(comparison).map(|table| table.text()));
        let verdict = bold.fg_color((!comparison.outputs_match).then_some(AnsiColor::Red.into()));
        let mut lines: Vec<_> = notes(comparison).iter().map(|it| printable(it)).collect();
        lines.push(styled(verdict, &comparison.verdict));
        paragraphs.push(lines.join("\n"));
    }
    paragraphs.join("\n\n") + "\n"
}

pub fn markdown(report: &Report) -> String {
    let mut paragraphs = Vec::new();
    for comparison in &report.comparisons {
        paragraphs.push(format!("### {}", escape_markdown(&comparison.title())));
        for table in tables(comparison) {
            let mut rows = table.padded(escape_markdown);
            let rule = |(column, heading): (usize, &String)| {
                let is_number = table.numbers.contains(&column);
                "-".repeat(heading.chars().count() - 1) + if is_number { ":" } else { "-" }
            };
            rows.insert(1, rows[0].iter().enumerate().map(rule).collect());
            let line = |row: &Vec<String>| format!("| {} |", row.join(" | "));
            paragraphs.push(Vec::from_iter(rows.iter().map(line)).join("\n"));
        }
        paragraphs.push(escape_markdown(&notes(comparison).join(" ")));
        paragraphs.push(format!("**{}**", escape_markdown(&comparison.verdict)));
    }
    paragraphs.join("\n\n") + "\n"
}

fn escape_markdown(text: &str) -> String {
    let escape = |c: char| match "\\`*_[]<>|&~#$".contains(c) {
        true => format!("\\{c}"),
        false => c.to_string(),
    };
    printable(text).chars().map(escape).collect()
}

#[cfg(test)]
mod tests {
    use super::super::example;
    use super::*;

    #[test]
    fn text_has_the_figures_and_ends_with_the_verdict() {
        let text = anstream::adapter::strip_str(&text(&example::report())).to_string();
        let has = |words: &str| {
            text.lines()
                .any(|line| line.split_whitespace().eq(words.split(' ')))
        };
        assert!(
            has("compressed 44.0 MiB 0.40 1.600 s ± 0.020 s 0.80 1.500 s ± 0.000 s 4.4M"),
            "{text}"
        );
        assert!(has("sort+0x90c9 2.4M 16 B 8 B compressed"), "{text}");
        assert!(
            text.contains("≈0.99") && text.contains("≈ is within the noise"),
            "{text}"
        );
        assert!(text.contains(r"\u{1b}[31m"), "{text}");
        assert!(text.ends_with("by compressing 2 pools.\n"), "{text}");
    }

    #[test]
    fn markdown_keeps_foreign_text_in_its_cell() {
        let markdown = markdown(&example::report());
        assert_eq!(
            markdown.matches(r#"=\<b\>\|\*"x""#).count(),
            3,
            "{markdown}"
        );
        assert!(!markdown.contains("<b>"));
    }
}
