//! The programs in `tests/cases/`: one hazard each, with directives in `// name: value` comments.

use crate::harness::check::{Expectation, Fate, check_tiered, stats_of};
use crate::harness::compile::{Build, Family, files_in, is_rust, sources_in, stem};
use crate::harness::launch::Job;
use crate::harness::stats::Stats;
use crate::harness::{forced_tier, repository, seed, test, words};
use crate::script::succeeds;
use anyhow::{Context, Result, bail, ensure};
use libtest_mimic::Trial;
use nix::sys::signal::Signal;
use std::path::{Path, PathBuf};

const BUILDS: [Build; 3] = [
    Build::USUAL,
    Build::new(Family::Gcc, 0, false),
    Build::new(Family::Clang, 3, true),
];

/// These groups also run where the kernel will not dispatch system calls.
const SCANNED: [&str; 4] = ["kernel", "processes", "restrictions", "signals"];

pub fn tests() -> Vec<Trial> {
    let mut tests = Vec::new();
    for group in files_in(&repository().join("tests/cases"), &[""]) {
        for source in sources_in(&group) {
            let case = Case::read(&source)
                .unwrap_or_else(|error| panic!("{}: {error:#}", source.display()));
            let name = format!("cases::{}::{}", stem(&group), stem(&source));
            for build in BUILDS {
                if build.family == Family::Gcc || !(case.gcc_only || is_rust(&source)) {
                    let case = case.clone();
                    let name = format!("{name}::{}", build.name(&source));
                    tests.push(test(name, move |directory| case.run(directory, build)));
                }
            }
            let mut rewritten = case.clone();
            rewritten.job.rewritten = true;
            tests.push(test(format!("{name}::rewritten"), move |directory| {
                rewritten.run(directory, Build::USUAL)
            }));
            if SCANNED.contains(&stem(&group).as_str()) {
                let scanned = case.clone().scanned();
                tests.push(test(format!("{name}::scanned"), move |directory| {
                    scanned.run(directory, Build::USUAL)
                }));
            }
            let mut case = case;
            case.options.extend(["--stress".into(), seed().to_string()]);
            tests.push(test(format!("{name}::stress"), move |directory| {
                case.run(directory, Build::USUAL)
            }));
        }
    }
    tests
}

#[derive(Clone, Default)]
struct Case {
    source: PathBuf,
    gcc_only: bool,
    flags: Vec<String>,
    /// A file name, then the flags that make that library from the case's own source.
    libraries: Vec<Vec<String>>,
    job: Job,
    options: Vec<String>,
    expected: Expectation,
    /// Texts that the listing of its emitted code must have.
    emits: Vec<String>,
    /// Why the process, or else its largest pool, ends wide.
    reason: Option<String>,
    /// The sizes of cells that must have been compressed.
    cells: Vec<u64>,
    /// Fields that the largest pool must end with.
    fields: Vec<String>,
    /// The reasons for which blocks must have been left alone.
    left: Vec<String>,
    /// Why nothing is compressed if system calls have to be scanned for.
    reason_if_scanned: Option<String>,
    /// A shell command that changes `./program` after it is built.
    edit: Option<String>,
}

impl Case {
    fn read(source: &Path) -> Result<Case> {
        let mut case = Case {
            source: source.into(),
            options: words("--threshold 64K"),
            ..Case::default()
        };
        for line in std::fs::read_to_string(source)?.lines() {
            if let Some((name, value)) = line
                .strip_prefix("// ")
                .and_then(|text| text.split_once(": "))
                && name
                    .chars()
                    .all(|letter| letter.is_ascii_lowercase() || letter == '-')
            {
                case.apply(name, value).with_context(|| line.to_owned())?;
            }
        }
        Ok(case)
    }

    fn apply(&mut self, directive: &str, value: &str) -> Result<()> {
        match (directive, value) {
            ("compiler", "gcc") => self.gcc_only = true,
            ("flags", _) => self.flags.extend(words(value)),
            ("library", _) => self.libraries.push(words(value)),
            ("env", _) => self.job.environment.push(value.into()),
            ("confine", _) => self.job.confinement.extend(words(value)),
            ("edit", _) => self.edit = Some(value.into()),
            ("reason", _) => self.reason = Some(value.into()),
            ("cells", _) => self.cells.push(value.parse()?),
            ("fields", _) => self.fields.extend(words(value)),
            ("left", _) => self.left.extend(words(value)),
            ("if-scanned", _) => self.reason_if_scanned = Some(value.into()),
            ("address-space", _) => self.job.address_space = Some(value.parse()?),
            ("options", _) if value.starts_with("--threshold ") => self.options = words(value),
            ("options", _) => self.options.extend(words(value)),
            ("expect", "compressed") => self.expected.fate = Fate::Compressed,
            ("expect", "widened") => self.expected.fate = Fate::Widened,
            ("expect", "wide") => self.expected.fate = Fate::Wide,
            ("expect", "any-pool") => self.expected.fate = Fate::AnyPool,
            ("expect", "no-stats") => self.expected.fate = Fate::NoStats,
            ("expect", "untouched") => self.expected.fate = Fate::Untouched,
            ("emits", _) => self.emits.push(value.into()),
            ("pools", _) => self.expected.pools = value.parse()?,
            ("max-faults", _) => self.expected.max_faults = Some(value.parse()?),
            ("max-slow-accesses", _) => self.expected.max_slow_accesses = Some(value.parse()?),
            ("signal", _) => self.expected.signal = Some(value.parse::<Signal>()? as i32),
            ("peak", "native") => self.expected.peak_at_most_native = true,
            _ => bail!("unknown directive"),
        }
        Ok(())
    }

    fn scanned(mut self) -> Case {
        self.job.confinement.insert(0, "no-dispatch".into());
        if self.reason_if_scanned.is_some() {
            self.reason = self.reason_if_scanned.take();
            self.expected.fate = Fate::Untouched;
        }
        self
    }

    fn check_blocks(&self, stats: &Stats) -> Result<()> {
        let cells = stats.compressed_cells();
        ensure!(
            self.cells.iter().all(|it| cells.contains(it)),
            "the compressed cells have {cells:?} bytes"
        );
        let pooled = stats
            .pools
            .iter()
            .filter(|it| it.blocks.is_some())
            .flat_map(|it| &it.reason);
        let reasons: Vec<&String> = pooled
            .chain(stats.unpooled_blocks.iter().map(|it| &it.reason))
            .collect();
        ensure!(
            self.left.iter().all(|it| reasons.contains(&it)),
            "blocks were left alone for {reasons:?}"
        );
        Ok(())
    }

    fn run(mut self, directory: &Path, build: Build) -> Result<()> {
        self.job.program = build.cached(&self.source, &self.flags, &stem(&self.source))?;
        for library in &self.libraries {
            let flags = [&self.flags[..], &library[1..], &["-shared".into()]].concat();
            self.job
                .files
                .push(build.cached(&self.source, &flags, &library[0])?);
        }
        if let Some(edit) = &self.edit {
            let copy = directory.join("program");
            std::fs::copy(&self.job.program, &copy)?;
            succeeds(directory, edit)?;
            self.job.program = copy;
        }
        let is_stressed = self.options.iter().any(|option| option == "--stress");
        let is_listed = !(self.emits.is_empty() || self.job.rewritten || is_stressed)
            && build == Build::USUAL
            && forced_tier().is_none();
        if is_listed {
            self.options.extend(words("--dump-code code"));
        }
        let outcome = check_tiered(directory, &self.job, &self.options, &self.expected)?;
        if self.reason.is_some() && !is_stressed {
            let stats = stats_of(&outcome)?;
            let reason = stats
                .reason
                .as_ref()
                .or_else(|| stats.pools.first()?.reason.as_ref());
            ensure!(
                reason == self.reason.as_ref(),
                "the reason is {reason:?}\nreplay: {}",
                outcome.replay
            );
        }
        if !(self.cells.is_empty() && self.left.is_empty() || is_stressed) {
            self.check_blocks(&stats_of(&outcome)?)
                .with_context(|| format!("replay: {}", outcome.replay))?;
        }
        if !(self.fields.is_empty() || self.job.rewritten || is_stressed) {
            (stats_of(&outcome)?.pools[0].ensure_fields(&self.fields))
                .with_context(|| format!("replay: {}", outcome.replay))?;
        }
        if !is_listed {
            return Ok(());
        }
        let mut listing = String::new();
        for entry in std::fs::read_dir(outcome.directory.join("code"))? {
            listing += &std::fs::read_to_string(entry?.path())?;
        }
        match self.emits.iter().find(|&text| !listing.contains(text)) {
            Some(text) => bail!("no emitted code has {text:?}"),
            None => Ok(()),
        }
    }
}
