//! The report as CSV: a line for each variant and value of a scan.

use serde::Serialize;

use super::report::Report;
use crate::units::printable;

pub fn lines(report: &Report) -> anyhow::Result<String> {
    #[derive(Serialize)]
    struct Line {
        variant: String,
        parameter: Option<String>,
        seconds: f64,
        seconds_stddev: Option<f64>,
        cpu_seconds: f64,
        cpu_seconds_stddev: Option<f64>,
        peak_rss_bytes: u64,
        cache_misses: Option<u64>,
        time_ratio: f64,
        memory_ratio: f64,
        time_within_noise: Option<bool>,
        output_matches: bool,
        steady_bytes: Option<u64>,
        steady_ratio: Option<f64>,
    }
    let mut writer = csv::Writer::from_writer(Vec::new());
    for comparison in &report.comparisons {
        let parameter = comparison.parameter.as_ref();
        for row in &comparison.rows {
            writer.serialize(Line {
                variant: spreadsheet_text(&row.name),
                parameter: parameter.map(|parameter| spreadsheet_text(&parameter.value)),
                seconds: row.seconds,
                seconds_stddev: row.wall_spread.stddev,
                cpu_seconds: row.cpu_seconds,
                cpu_seconds_stddev: row.cpu_spread.stddev,
                peak_rss_bytes: row.peak_rss_bytes,
                cache_misses: row.cache_misses,
                time_ratio: row.time_ratio,
                memory_ratio: row.memory_ratio,
                time_within_noise: row.time_within_noise,
                output_matches: row.differences.is_empty(),
                steady_bytes: row.steady.map(|it| it.bytes),
                steady_ratio: row.steady.map(|it| it.ratio),
            })?;
        }
    }
    Ok(String::from_utf8(writer.into_inner()?)?)
}

/// An apostrophe keeps a spreadsheet from taking the cell for a formula.
fn spreadsheet_text(text: &str) -> String {
    let formula = text.starts_with(['=', '+', '-', '@']) && text.parse::<f64>().is_err();
    format!("{}{}", if formula { "'" } else { "" }, printable(text))
}

#[cfg(test)]
mod tests {
    use super::super::example;

    #[test]
    fn reads_back() {
        let csv = super::lines(&example::report()).unwrap();
        let lines: Vec<_> = csv::Reader::from_reader(csv.as_bytes())
            .into_records()
            .map(Result::unwrap)
            .collect();
        assert_eq!(
            (&lines[2][0], &lines[2][2], &lines[2][6]),
            ("compressed", "1.6", "46137344")
        );
        assert_eq!(&lines[3][0], r#"'=<b>|*"x",\u{1b}[31m"#);
    }
}
