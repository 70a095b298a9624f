//! The results, which every format renders. Serialised, they are the JSON format.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use serde::Serialize;

use super::monitor::{Measurement, Sample};
use super::output::Difference;
use super::scan::Parameter;
use super::spread::Spread;
use super::variant::Kind;
use super::verdict;
use crate::stats::{Pool, Stats};

const JSON_VERSION: u32 = 1;

pub struct Report {
    /// One, or one for each value of a scan.
    pub comparisons: Vec<Comparison>,
}

#[derive(Clone, Serialize)]
pub struct Comparison {
    pub command: Vec<String>,
    /// The shell command that was run against the program.
    pub drive: Option<String>,
    pub parameter: Option<Parameter>,
    pub outputs_match: bool,
    pub native_repeats: bool,
    pub verdict: String,
    pub notes: Vec<String>,
    #[serde(rename = "variants")]
    pub rows: Vec<Row>,
}

/// The results of one variant. The plain figures are medians, and ratios are to native's.
#[derive(Clone, Serialize)]
pub struct Row {
    pub name: String,
    pub kind: Kind,
    /// The variables of an advised variant.
    pub switches: Option<String>,
    pub seconds: f64,
    pub cpu_seconds: f64,
    pub peak_rss_bytes: u64,
    pub cache_misses: Option<u64>,
    pub time_ratio: f64,
    pub memory_ratio: f64,
    pub time_within_noise: Option<bool>,
    pub memory_within_noise: Option<bool>,
    pub wall_spread: Spread,
    pub cpu_spread: Spread,
    pub rss_spread: Spread,
    /// A server's memory when its driver has ended.
    pub steady: Option<Memory>,
    /// Of the last run; none if a signal ended it.
    pub exit_code: Option<i32>,
    pub differences: Vec<Difference>,
    /// What ptrpress printed as it started the program.
    pub notice: Option<String>,
    pub stats: Option<Stats>,
    #[serde(skip)]
    pub timeline: Vec<Sample>,
}

/// One measure of a variant's memory.
#[derive(Clone, Copy, Serialize)]
pub struct Memory {
    pub bytes: u64,
    pub ratio: f64,
    pub within_noise: Option<bool>,
    pub spread: Spread,
}

impl Row {
    pub fn peak(&self) -> Memory {
        Memory {
            bytes: self.peak_rss_bytes,
            ratio: self.memory_ratio,
            within_noise: self.memory_within_noise,
            spread: self.rss_spread,
        }
    }

    /// The measure that the verdict goes by.
    pub fn memory(&self) -> Memory {
        self.steady.unwrap_or(self.peak())
    }

    pub fn new(name: &str, kind: Kind, runs: &[Measurement], native: &[Measurement]) -> Self {
        let wall = |runs: &[Measurement]| Spread::of(runs.iter().map(|run| run.wall_seconds));
        let rss =
            |runs: &[Measurement]| Spread::of(runs.iter().map(|run| run.peak_rss_bytes as f64));
        let (wall_spread, rss_spread) = (wall(runs), rss(runs));
        let cpu_spread = Spread::of(runs.iter().map(|run| run.cpu_seconds));
        let misses: Option<Vec<f64>> = runs
            .iter()
            .map(|it| Some(it.cache_misses? as f64))
            .collect();
        let last = runs.last().expect("a spread has a run");
        let noise = |own: &Spread, native| {
            own.within_noise_of(&native)
                .filter(|_| kind != Kind::Native)
        };
        let steady = |runs: &[Measurement]| {
            let bytes = runs.iter().map(|run| Some(run.steady_bytes? as f64));
            bytes.collect::<Option<Vec<_>>>().map(Spread::of)
        };
        Self {
            name: name.to_owned(),
            kind,
            switches: None,
            seconds: wall_spread.median,
            cpu_seconds: cpu_spread.median,
            peak_rss_bytes: rss_spread.median as u64,
            cache_misses: misses.map(|misses| Spread::of(misses).median as u64),
            time_ratio: wall_spread.median / wall(native).median,
            memory_ratio: rss_spread.median / rss(native).median,
            time_within_noise: noise(&wall_spread, wall(native)),
            memory_within_noise: noise(&rss_spread, rss(native)),
            wall_spread,
            cpu_spread,
            rss_spread,
            steady: steady(runs)
                .zip(steady(native))
                .map(|(spread, native)| Memory {
                    bytes: spread.median as u64,
                    ratio: spread.median / native.median,
                    within_noise: noise(&spread, native),
                    spread,
                }),
            exit_code: ExitStatus::from_raw(last.wait_status).code(),
            differences: Vec::new(),
            notice: None,
            stats: None,
            timeline: last.timeline.clone(),
        }
    }
}

impl Comparison {
    /// `rows` are in the order of [`super::variant::list`].
    pub fn new(
        command: &[OsString],
        drive: Option<OsString>,
        parameter: Option<Parameter>,
        rows: Vec<Row>,
        notes: Vec<String>,
    ) -> Self {
        let matches = |row: &Row| !row.kind.must_match() || row.differences.is_empty();
        let mut comparison = Self {
            command: command.iter().map(|it| it.display().to_string()).collect(),
            drive: drive.map(|it| it.display().to_string()),
            parameter,
            outputs_match: rows.iter().all(matches),
            native_repeats: rows[0].differences.is_empty(),
            verdict: String::new(),
            notes,
            rows,
        };
        comparison.notes.extend(verdict::notes(&comparison));
        comparison.verdict = verdict::sentence(&comparison);
        comparison
    }

    pub fn native(&self) -> &Row {
        &self.rows[0]
    }

    pub fn compressed(&self) -> &Row {
        &self.rows[2]
    }

    pub fn advised(&self) -> Option<&Row> {
        self.rows.iter().find(|row| row.kind == Kind::Advised)
    }

    pub fn large_pools(&self) -> Vec<&Pool> {
        let stats = self.compressed().stats.as_ref();
        stats.map(Stats::large_pools).unwrap_or_default()
    }

    /// The command as a shell would take it, after the scan's value if there is one.
    pub fn title(&self) -> String {
        let quoter = shlex::Quoter::new().allow_nul(true);
        let mut command = quoter
            .join(self.command.iter().map(String::as_str))
            .unwrap_or_default();
        if let Some(drive) = &self.drive {
            command += &format!(", driven by {}", quoter.quote(drive).unwrap_or_default());
        }
        match &self.parameter {
            Some(Parameter { name, value }) => format!("{name} = {value}: {command}"),
            None => command,
        }
    }
}

impl Report {
    /// A scan has the same shape as a single comparison: the top level is its last one, except
    /// that `outputs_match` speaks for all.
    pub fn to_json(&self) -> serde_json::Result<String> {
        #[derive(Serialize)]
        struct Json<'a> {
            version: u32,
            #[serde(flatten)]
            last: Option<Comparison>,
            #[serde(skip_serializing_if = "Option::is_none")]
            scan: Option<&'a [Comparison]>,
        }
        let all = &self.comparisons[..];
        let json = Json {
            version: JSON_VERSION,
            last: all.last().map(|last| Comparison {
                outputs_match: all.iter().all(|it| it.outputs_match),
                ..last.clone()
            }),
            scan: all.iter().any(|it| it.parameter.is_some()).then_some(all),
        };
        Ok(serde_json::to_string_pretty(&json)? + "\n")
    }
}
