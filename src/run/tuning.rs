//! The options that change how a program is compressed, which several commands share.

use std::ffi::OsString;
use std::path::PathBuf;

use analysis::site::Site;
use clap::ValueEnum;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use emitter::Pass;
use runtime::config::{self, Config};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Mode {
    /// Compress a pool when it passes the threshold, by the values that it holds
    Dynamic,
    /// Compress from the first object, by the DS Graph alone
    Static,
    /// Only pool: no malloc headers, and no compression
    Pool,
}

#[derive(Clone, Default, clap::Args)]
pub struct Tuning {
    /// [default: dynamic]
    #[arg(long, value_enum, ignore_case = true)]
    pub mode: Option<Mode>,
    /// How large a pool gets before it is compressed [default: 4MiB]
    #[arg(long, value_name = "SIZE", value_parser = crate::size::parse)]
    threshold: Option<u64>,
    /// The bits of an index; fields widen when their pool outgrows them [default: 32]
    #[arg(long, value_name = "BITS", value_parser = ["16", "32"])]
    index_bits: Option<String>,
    /// Keep the objects of a site wide; -v and `analyze` name the sites
    #[arg(long, value_name = "SITE")]
    exclude: Vec<Site>,
    /// Use the pools, layouts and accesses of a saved plan
    #[arg(long, value_name = "FILE")]
    pub plan: Option<PathBuf>,
    /// Also compress the programs that this one executes
    #[arg(long)]
    follow_exec: bool,
    /// Compress, widen and expand pools at random moments, as a test
    #[arg(long, value_name = "SEED", help_heading = DEBUGGING)]
    stress: Option<u64>,
    /// Turn off one of the emitter's optimisations
    #[arg(long, value_name = "NAME", ignore_case = true, value_parser = pass_name(), help_heading = DEBUGGING)]
    disable_pass: Vec<(&'static str, Pass)>,
    /// Optimise only the first N regions, to bisect a miscompile
    #[arg(long, value_name = "N", help_heading = DEBUGGING)]
    fuel: Option<u64>,
}

const DEBUGGING: &str = "Debugging ptrpress";

fn pass_name() -> impl TypedValueParser<Value = (&'static str, Pass)> {
    PossibleValuesParser::new(Pass::ALL.map(|pass| pass.0)).map(|name| {
        let is_named = |pass: &(&str, Pass)| pass.0.eq_ignore_ascii_case(&name);
        let pass = Pass::ALL.into_iter().find(is_named);
        pass.expect("clap has checked the name")
    })
}

impl Tuning {
    pub fn config(&self) -> Config {
        Config {
            mode: match self.mode {
                None | Some(Mode::Dynamic) => config::Mode::Dynamic,
                Some(Mode::Static) => config::Mode::Static,
                Some(Mode::Pool) => config::Mode::Pool,
            },
            threshold: self.threshold.unwrap_or(config::DEFAULT_THRESHOLD),
            short_indices: self.index_bits.as_deref() == Some("16"),
            exclude: self.exclude.clone(),
            follow_exec: self.follow_exec,
            stress: self.stress,
            disabled_passes: self.disable_pass.iter().map(|pass| pass.1).collect(),
            fuel: self.fuel,
            planned_layouts: self.plan.is_some() || self.mode == Some(Mode::Static),
            ..Config::default()
        }
    }

    /// The options that were given, as `run` takes them.
    pub fn to_args(&self) -> Vec<OsString> {
        let mut args = Vec::new();
        let mut add =
            |option: &str, value: OsString| args.push([option.into(), value].join("=".as_ref()));
        if let Some(mode) = self.mode.and_then(|mode| mode.to_possible_value()) {
            add("--mode", mode.get_name().into());
        }
        if let Some(bits) = &self.index_bits {
            add("--index-bits", bits.into());
        }
        if let Some(path) = &self.plan {
            add("--plan", path.into());
        }
        for (option, number) in [
            ("--threshold", self.threshold),
            ("--stress", self.stress),
            ("--fuel", self.fuel),
        ] {
            if let Some(number) = number {
                add(option, number.to_string().into());
            }
        }
        for site in &self.exclude {
            add("--exclude", site.to_string().into());
        }
        for (name, _) in &self.disable_pass {
            add("--disable-pass", name.into());
        }
        args.extend(self.follow_exec.then(|| "--follow-exec".into()));
        args
    }
}
