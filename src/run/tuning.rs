//! The options that change how a program is compressed, which several commands share.

use std::ffi::OsString;
use std::path::PathBuf;

use analysis::site::Site;
use clap::ValueEnum;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use emitter::{Pass, Tier};
use runtime::config::{self, Config, MaxSlowdown};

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
    /// How much longer the program may take; pools that would cost more are expanded [default: 25]
    #[arg(long, value_name = "PERCENT|off", value_parser = max_slowdown, allow_hyphen_values = true)]
    max_slowdown: Option<MaxSlowdown>,
    /// The bits of an index; fields widen when their pool outgrows them [default: 24]
    #[arg(long, value_name = "BITS", value_parser = ["16", "24", "32"])]
    index_bits: Option<String>,
    /// Keep the objects of a site wide; -v and `analyze` name the sites
    #[arg(long, value_name = "SITE")]
    exclude: Vec<Site>,
    /// Use the pools, layouts and accesses of a saved plan
    #[arg(long, value_name = "FILE")]
    pub plan: Option<PathBuf>,
    /// Also compress the programs that child processes execute
    #[arg(long)]
    follow_exec: bool,
    /// Compress, widen and expand pools at random moments, as a test
    #[arg(long, value_name = "SEED", help_heading = DEBUGGING)]
    stress: Option<u64>,
    /// Turn off one of the emitter's optimisations
    #[arg(long, value_name = "NAME", ignore_case = true, value_parser = one_of(&Pass::ALL), help_heading = DEBUGGING)]
    disable_pass: Vec<(&'static str, Pass)>,
    /// Give every access this tier
    #[arg(long, value_name = "TIER", ignore_case = true, value_parser = one_of(&Tier::ALL), help_heading = DEBUGGING)]
    tier: Option<(&'static str, Tier)>,
    /// Optimise only the first N regions, to bisect a miscompile
    #[arg(long, value_name = "N", help_heading = DEBUGGING)]
    fuel: Option<u64>,
}

const DEBUGGING: &str = "Debugging ptrpress";

fn one_of<T: Copy + Send + Sync>(
    all: &'static [(&'static str, T)],
) -> impl TypedValueParser<Value = (&'static str, T)> {
    PossibleValuesParser::new(all.iter().map(|named| named.0)).map(|name| {
        let named = all.iter().find(|it| it.0.eq_ignore_ascii_case(&name));
        *named.expect("clap has checked the name")
    })
}

fn max_slowdown(text: &str) -> Result<MaxSlowdown, &'static str> {
    let text = text.trim();
    if text.eq_ignore_ascii_case("off") {
        return Ok(MaxSlowdown::Off);
    }
    let number = text.strip_suffix('%').unwrap_or(text).trim_end();
    match number.parse::<f64>() {
        Ok(percent) if percent.is_finite() && percent.is_sign_positive() => {
            Ok(MaxSlowdown::Percent(percent))
        }
        _ => Err("expected a percentage of 0 or more, such as 25 or 12.5%, or `off`"),
    }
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
            max_slowdown: self.max_slowdown.unwrap_or_default(),
            short_indices: self.index_bits.as_deref() == Some("16"),
            long_indices: self.index_bits.as_deref() == Some("32"),
            exclude: self.exclude.clone(),
            follow_exec: self.follow_exec,
            stress: self.stress,
            disabled_passes: self.disable_pass.iter().map(|pass| pass.1).collect(),
            tier: self.tier.map(|tier| tier.1),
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
        match self.max_slowdown {
            Some(MaxSlowdown::Percent(percent)) => {
                add("--max-slowdown", percent.to_string().into())
            }
            Some(MaxSlowdown::Off) => add("--max-slowdown", "off".into()),
            None => {}
        }
        if let Some((name, _)) = self.tier {
            add("--tier", name.into());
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

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Command {
        #[command(flatten)]
        tuning: Tuning,
    }

    /// The config from these words, which must survive being passed on to `run`.
    fn config(words: &[&str]) -> Result<Config, clap::Error> {
        let given = Command::try_parse_from([&["run"], words].concat())?.tuning;
        let passed = Command::try_parse_from([vec!["run".into()], given.to_args()].concat())?;
        let [given, passed] = [given, passed.tuning].map(|it| it.config());
        assert_eq!(format!("{given:?}"), format!("{passed:?}"));
        Ok(given)
    }

    #[test]
    fn budgets_as_people_type_them() {
        use MaxSlowdown::*;
        assert_eq!(config(&[]).unwrap().max_slowdown, Percent(25.0));
        for (text, budget) in [
            ("30", Percent(30.0)),
            ("30%", Percent(30.0)),
            (" 30 % ", Percent(30.0)),
            ("12.5", Percent(12.5)),
            ("0", Percent(0.0)),
            ("1000", Percent(1000.0)),
            ("off", Off),
            ("OFF", Off),
        ] {
            let config = config(&["--max-slowdown", text]).unwrap();
            assert_eq!(config.max_slowdown, budget, "{text}");
        }
        for text in [
            "", "%", "-1", "-5%", "NaN", "inf", "1e999", "fast", "25%%", "1,5", "2x",
        ] {
            let error = config(&["--max-slowdown", text]).unwrap_err().to_string();
            assert!(error.contains("expected a percentage"), "{text}: {error}");
        }
    }

    #[test]
    fn tiers_by_name() {
        assert_eq!(config(&[]).unwrap().tier, None);
        for (name, tier) in Tier::ALL {
            let config = config(&["--tier", &name.to_uppercase()]).unwrap();
            assert_eq!(config.tier, Some(tier));
        }
        assert!(config(&["--tier", "tepid"]).is_err());
    }
}
