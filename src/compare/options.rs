//! The command line of `compare`. Where hyperfine has the same option, it has the same name.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ValueEnum, ValueHint, value_parser};

use super::output::Part;
use crate::run::Tuning;

const EXAMPLES: &str = "\
Examples:
  ptrpress compare -- tsort edges.txt
  ptrpress compare --peers --html report.html -- xmllint --noout catalog.xml
  ptrpress compare --input data.json --max-memory 0.6 --max-time 1.1 -- jq length
  ptrpress compare -P depth 16 22 -D 2 --format csv -- ./tree {depth}
  ptrpress compare --drive ./queries.sh -- unbound -c unbound.conf

Exits 1 if the outputs differ, a gate is missed or a run times out.";

const MOST_ROUNDS: i64 = 100_000;

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Measured runs of each variant
    #[arg(short, long, value_name = "N", default_value_t = 5, value_parser = value_parser!(u32).range(1..=MOST_ROUNDS))]
    pub runs: u32,
    /// Unmeasured runs of each variant, before those
    #[arg(short, long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(..=MOST_ROUNDS))]
    pub warmup: u32,
    /// A shell command to run before every run
    #[arg(short, long, value_name = "COMMAND")]
    pub prepare: Option<OsString>,
    /// Measure a server: start it, run this shell command against it, check the command's output, and stop it
    #[arg(long, value_name = "COMMAND")]
    pub drive: Option<OsString>,
    /// Give each run this file as its standard input; - is compare's own [default: no input]
    #[arg(long, value_name = "FILE")]
    pub input: Option<PathBuf>,
    /// Fail if a run takes longer: 30, 500ms, 2m
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub timeout: Option<Duration>,
    /// Also run with mimalloc, jemalloc and tcmalloc, where installed
    #[arg(long)]
    pub peers: bool,
    /// Also run this command, such as a rewritten file; a lone word gets the program's arguments
    #[arg(long, value_name = "COMMAND")]
    pub also: Vec<OsString>,
    /// Leave a part of the output unchecked
    #[arg(long, value_name = "PART", value_delimiter = ',', ignore_case = true)]
    pub ignore: Vec<Part>,

    /// Compare once for each number from MIN to MAX, which replaces {NAME} in the commands
    #[arg(short = 'P', long, num_args = 3, value_names = ["NAME", "MIN", "MAX"], action = clap::ArgAction::Set)]
    pub parameter_scan: Option<Vec<String>>,
    /// The step of a scan: 1000 adds, x2 multiplies [default: 1]
    #[arg(short = 'D', long, value_name = "STEP", requires = "parameter_scan")]
    pub parameter_step_size: Option<String>,
    /// Compare once for each of the comma-separated VALUES
    #[arg(short = 'L', long, num_args = 2, value_names = ["NAME", "VALUES"], action = clap::ArgAction::Set,
          conflicts_with_all = ["parameter_scan", "parameter_step_size"])]
    pub parameter_list: Option<Vec<String>>,

    /// How to print the report
    #[arg(long, default_value = "text", ignore_case = true)]
    pub format: Format,
    /// Also write the report as one self-contained web page
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    /// Fail if compressed memory, peak or steady, is over this share of native: 0.6 or 60%
    #[arg(long, value_name = "RATIO", value_parser = ratio)]
    pub max_memory: Option<f64>,
    /// Fail if compressed wall time is over this share of native: 1.1 or 110%
    #[arg(long, value_name = "RATIO", value_parser = ratio)]
    pub max_time: Option<f64>,

    /// The program to measure, and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    pub command: Vec<OsString>,

    #[command(flatten, next_help_heading = "Passed on to run")]
    pub tuning: Tuning,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Format {
    Text,
    Json,
    #[value(alias = "md")]
    Markdown,
    Csv,
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    let text = text.trim().to_lowercase();
    let duration = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(&text).ok(),
    };
    duration
        .filter(|duration| !duration.is_zero())
        .ok_or("expected a positive time, such as 30, 1.5s, 500ms or 2m")
}

fn ratio(text: &str) -> Result<f64, &'static str> {
    let (number, scale) = match text.trim().strip_suffix('%') {
        Some(percent) => (percent, 100.0),
        None => (text.trim().trim_end_matches(['x', 'X', '×']), 1.0),
    };
    match number.trim().parse::<f64>() {
        Ok(number) if number.is_finite() && number > 0.0 => Ok(number / scale),
        _ => Err("expected a positive share of native, such as 0.6 or 60%"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_as_people_type_them() {
        for text in ["90", "90s", "1.5m", "1m 30s", "90000MS", " 90 s"] {
            assert_eq!(duration(text), Ok(Duration::from_secs(90)), "{text}");
        }
        for text in ["", "0", "-1", "nan", "1e99", "soon"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn ratios_as_people_type_them() {
        for text in ["0.5", ".5", "50%", "50 %", "0.5x"] {
            assert_eq!(ratio(text), Ok(0.5), "{text}");
        }
        for text in ["", "0", "-1", "nan", "inf", "0,5"] {
            assert!(ratio(text).is_err(), "{text}");
        }
    }
}
