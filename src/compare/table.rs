//! The report as tables: aligned text, and Markdown.

use anstyle::{AnsiColor, Style};

use super::report::{Comparison, Report, Row};
use super::spread::Spread;
use super::stats::Pool;
use crate::units::{self, printable};

/// Cells that are ready to show, the first row being the heading.
pub struct Table {
    pub rows: Vec<Vec<String>>,
    /// The columns that hold numbers, and so line up on the right.
    pub numbers: std::ops::Range<usize>,
}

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
    let mut heading = vec![
        "variant",
        "peak RSS",
        "memory",
        "wall time",
        "time",
        "CPU time",
    ];
    heading.extend(counted.then_some("cache misses"));
    let mut rows = vec![heading.into_iter().map(String::from).collect::<Vec<_>>()];
    for row in &comparison.rows {
        let mut cells = vec![
            row.name.clone(),
            units::bytes(row.peak_rss_bytes),
            ratio(row.memory_ratio, row.memory_within_noise),
            time(&row.wall_spread),
            ratio(row.time_ratio, row.time_within_noise),
            time(&row.cpu_spread),
        ];
        cells.extend(counted.then(|| row.cache_misses.map(units::count).unwrap_or_default()));
        rows.push(cells);
    }
    Table {
        numbers: 1..rows[0].len(),
        rows,
    }
}

pub fn ratio(ratio: f64, within_noise: Option<bool>) -> String {
    format!(
        "{}{ratio:.2}",
        if within_noise == Some(true) {
            "≈"
        } else {
            ""
        }
    )
}

fn pools(comparison: &Comparison) -> Option<Table> {
    let pools = comparison.compressed().stats.as_ref()?.large_pools();
    let cells = |pool: &&Pool| {
        let (record, state) = if pool.is_compressed() {
            (format!("{} B", pool.record_bytes), "compressed".to_owned())
        } else {
            (String::new(), format!("wide: {}", pool.why_wide()))
        };
        vec![
            pool.label(),
            units::count(pool.peak_objects),
            format!("{} B", pool.object_bytes),
            record,
            state,
        ]
    };
    let heading = ["pool", "objects", "object", "record", "state"]
        .map(String::from)
        .into();
    let rows = [heading]
        .into_iter()
        .chain(pools.iter().map(cells))
        .collect();
    (!pools.is_empty()).then_some(Table {
        rows,
        numbers: 1..4,
    })
}

/// The comparison's notes, after the key to the table of variants.
pub fn notes(comparison: &Comparison) -> Vec<String> {
    let mut key = match comparison.native().wall_spread.runs {
        1 => "Ratios are to native.".to_owned(),
        runs => format!("Medians of {runs} runs ± standard deviation; ratios are to native."),
    };
    let noisy = |row: &Row| [row.time_within_noise, row.memory_within_noise].contains(&Some(true));
    if comparison.rows.iter().any(noisy) {
        key += " ≈ is within the noise.";
    }
    [key]
        .into_iter()
        .chain(comparison.notes.iter().cloned())
        .collect()
}

impl Table {
    /// Each row's cells, escaped and padded to their column's width.
    fn padded(&self, escape: fn(&str) -> String) -> Vec<Vec<String>> {
        let mut rows: Vec<Vec<String>> = self
            .rows
            .iter()
            .map(|row| row.iter().map(|cell| escape(cell)).collect())
            .collect();
        for column in 0..rows[0].len() {
            let width = rows
                .iter()
                .map(|row| row[column].chars().count())
                .max()
                .unwrap_or(0);
            for cell in rows.iter_mut().map(|row| &mut row[column]) {
                *cell = if self.numbers.contains(&column) {
                    format!("{cell:>width$}")
                } else {
                    format!("{cell:width$}")
                };
            }
        }
        rows
    }
}

/// Has colours, which the stream that it is written to strips where they are not wanted.
pub fn text(report: &Report) -> String {
    let bold = Style::new().bold();
    let styled = |style: Style, text: &str| format!("{style}{}{style:#}", printable(text));
    let mut paragraphs = Vec::new();
    for comparison in &report.comparisons {
        paragraphs.push(styled(bold, &comparison.title()));
        for table in [variants(comparison)].into_iter().chain(pools(comparison)) {
            let rows = table.padded(printable);
            let mut lines: Vec<_> = rows
                .iter()
                .map(|row| row.join("  ").trim_end().to_owned())
                .collect();
            lines[0] = styled(Style::new().dimmed(), &lines[0]);
            paragraphs.push(lines.join("\n"));
        }
        let verdict = bold.fg_color((!comparison.outputs_match).then_some(AnsiColor::Red.into()));
        let mut lines: Vec<_> = notes(comparison)
            .iter()
            .map(|note| printable(note))
            .collect();
        lines.push(styled(verdict, &comparison.verdict));
        paragraphs.push(lines.join("\n"));
    }
    paragraphs.join("\n\n") + "\n"
}

pub fn markdown(report: &Report) -> String {
    let mut paragraphs = Vec::new();
    for comparison in &report.comparisons {
        paragraphs.push(format!("### {}", escape_markdown(&comparison.title())));
        for table in [variants(comparison)].into_iter().chain(pools(comparison)) {
            let mut rows = table.padded(escape_markdown);
            let rule = |(column, heading): (usize, &String)| {
                let end = if table.numbers.contains(&column) {
                    ":"
                } else {
                    "-"
                };
                "-".repeat(heading.chars().count() - 1) + end
            };
            rows.insert(1, rows[0].iter().enumerate().map(rule).collect());
            let lines: Vec<_> = rows
                .iter()
                .map(|row| format!("| {} |", row.join(" | ")))
                .collect();
            paragraphs.push(lines.join("\n"));
        }
        paragraphs.push(escape_markdown(&notes(comparison).join(" ")));
        paragraphs.push(format!("**{}**", escape_markdown(&comparison.verdict)));
    }
    paragraphs.join("\n\n") + "\n"
}

fn escape_markdown(text: &str) -> String {
    let escape = |c: char| {
        "\\`*_[]<>|&~#$"
            .contains(c)
            .then_some('\\')
            .into_iter()
            .chain([c])
    };
    printable(text).chars().flat_map(escape).collect()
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
