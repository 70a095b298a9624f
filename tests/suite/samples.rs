//! Every program in `samples/`, at a small size, from each compiler at each level.

use crate::harness::check::{Differs, Expectation, Fate, check, check_tiered, stats_of};
use crate::harness::compile::{Build, Family, is_rust, sources_in, stem};
use crate::harness::launch::Job;
use crate::harness::{forced_tier, repository, seed, test, words};
use anyhow::{Result, bail, ensure};
use libtest_mimic::Trial;
use std::path::{Path, PathBuf};

const SIZE: u32 = 20_000;
pub const OPTIONS: &str = "--threshold 64K";

pub fn tests() -> Vec<Trial> {
    let mut tests = vec![test(
        "samples::wrong_offset_is_noticed".into(),
        wrong_offset_is_noticed,
    )];
    tests.push(test(
        "samples::indices_outgrow_three_bytes".into(),
        indices_outgrow_three_bytes,
    ));
    for source in sources_in(&repository().join("samples")) {
        let name = stem(&source);
        for build in builds(&source) {
            let source = source.clone();
            tests.push(test(
                format!("samples::{name}::{}", build.name(&source)),
                move |directory| {
                    compresses(directory, &job(&source, build, SIZE)?, OPTIONS).map(drop)
                },
            ));
        }
        type Body = fn(&Path, &Path) -> Result<()>;
        let variants: [(&str, Body); 8] = [
            ("static", compresses_by_the_graph),
            ("profile", follows_its_own_profile),
            ("wrong_plan", survives_a_wrong_plan),
            ("no_passes", needs_no_pass),
            ("steady_state", faults_do_not_grow),
            ("threshold_0", compresses_from_the_start),
            ("stress", survives_stress),
            ("rewritten", compresses_when_rewritten),
        ];
        // The graph cannot tell what a bump allocator's blocks are cut into.
        let is_possible = |variant: &(&str, Body)| (&*name, variant.0) != ("bump", "static");
        for (variant, body) in variants.into_iter().filter(is_possible) {
            let source = source.clone();
            tests.push(test(
                format!("samples::{name}::{variant}"),
                move |directory| body(directory, &source),
            ));
        }
    }
    tests
}

/// C gets the whole matrix. The slower compilers get each level once, and each setting twice.
fn builds(source: &Path) -> Vec<Build> {
    let is_c = source.extension().is_some_and(|end| end == "c");
    let mut builds = Vec::new();
    for family in [Family::Gcc, Family::Clang] {
        for level in 0..4 {
            for pie in [true, false] {
                if is_c || pie == ((level % 2 == 0) == (family == Family::Gcc)) {
                    builds.push(Build::new(family, level, pie));
                }
            }
        }
    }
    builds.retain(|build| build.family == Family::Gcc || !is_rust(source));
    builds
}

fn job(source: &Path, build: Build, size: u32) -> Result<Job> {
    let flags = words(if is_rust(source) { "" } else { "-lm" });
    let program = build.cached(source, &flags, &stem(source))?;
    Ok(Job::new(program, &size.to_string()))
}

/// A sample for the tests that need any program with a large pool.
pub fn tree() -> Result<Job> {
    job(&repository().join("samples/tree.c"), Build::USUAL, SIZE)
}

/// Returns the number of faults.
fn compresses(directory: &Path, job: &Job, options: &str) -> Result<u64> {
    let expected = Expectation {
        // The samples with two kinds of node in like numbers.
        pools: if ["mst", "octree", "expression", "probing"].contains(&&*stem(&job.program)) {
            2
        } else {
            1
        },
        max_faults: Some(300),
        ..Fate::Compressed.into()
    };
    Ok(stats_of(&check_tiered(directory, job, &words(options), &expected)?)?.faults)
}

fn indices_outgrow_three_bytes(directory: &Path) -> Result<()> {
    let source = repository().join("samples/lists.c");
    for (size, options, bytes) in [
        (SIZE, "", 3),
        (SIZE, "--index-bits 32", 4),
        (17_000_000, "", 4),
    ] {
        let (job, options) = (
            job(&source, Build::USUAL, size)?,
            words(&format!("{OPTIONS} {options}")),
        );
        let directory = directory.join(format!("{size}-{bytes}"));
        let stats = stats_of(&check(
            &directory,
            &job,
            &options,
            &Fate::Compressed.into(),
        )?)?;
        stats.pools[0].ensure_fields(&[format!("0:index:{bytes}")])?;
    }
    Ok(())
}

fn faults_do_not_grow(directory: &Path, source: &Path) -> Result<()> {
    let faults = |size: u32| {
        compresses(
            &directory.join(size.to_string()),
            &job(source, Build::USUAL, size)?,
            OPTIONS,
        )
    };
    let (small, large) = (faults(SIZE)?, faults(10 * SIZE)?);
    // A larger run widens a few more fields, and each new layout rediscovers its code.
    ensure!(
        large <= 2 * small + 40 || forced_tier().is_some(),
        "{small} faults, then {large} at ten times the size"
    );
    Ok(())
}

fn compresses_from_the_start(directory: &Path, source: &Path) -> Result<()> {
    let job = job(source, Build::USUAL, SIZE)?;
    check_tiered(
        directory,
        &job,
        &words("--threshold 0"),
        &Fate::Compressed.into(),
    )
    .map(drop)
}

fn compresses_when_rewritten(directory: &Path, source: &Path) -> Result<()> {
    for build in [Build::USUAL, Build::new(Family::Gcc, 1, false)] {
        let job = job(source, build, SIZE)?.rewritten();
        compresses(&directory.join(build.name(source)), &job, OPTIONS)?;
        let options = words(&format!("{OPTIONS} --stress {}", seed()));
        let directory = directory.join(format!("{}-stress", build.name(source)));
        check_tiered(&directory, &job, &options, &Expectation::default())?;
    }
    Ok(())
}

fn compresses_by_the_graph(directory: &Path, source: &Path) -> Result<()> {
    check_tiered(
        directory,
        &job(source, Build::USUAL, SIZE)?,
        &words("--mode static"),
        &Fate::Compressed.into(),
    )
    .map(drop)
}

/// Saves the plan of a run, and returns the run's faults and the plan's path.
fn profile(directory: &Path, job: &Job) -> Result<(u64, PathBuf)> {
    let plan = directory.join("plan");
    let options = format!("{OPTIONS} --save-plan {}", plan.display());
    Ok((
        compresses(&directory.join("profiled"), job, &options)?,
        plan,
    ))
}

fn follows_its_own_profile(directory: &Path, source: &Path) -> Result<()> {
    let job = job(source, Build::USUAL, SIZE)?;
    let (before, plan) = profile(directory, &job)?;
    // Under the default threshold, only the plan can have anything compressed at this size.
    let after = compresses(directory, &job, &format!("--plan {}", plan.display()))?;
    ensure!(
        after <= before + 10 || forced_tier().is_some(),
        "{before} faults without the plan, and {after} with it"
    );
    Ok(())
}

/// Every field claims to be constant, and every access is moved, mostly into the middle of an instruction.
fn survives_a_wrong_plan(directory: &Path, source: &Path) -> Result<()> {
    let job = job(source, Build::USUAL, SIZE)?;
    let (_, path) = profile(directory, &job)?;
    let mut plan = analysis::plan::Plan::parse(&std::fs::read(&path)?)?;
    for field in plan.pools.iter_mut().flat_map(|pool| &mut pool.fields) {
        field.encoding = analysis::layout::Encoding::Constant { value: 7 };
    }
    for (access, shift) in plan.accesses.iter_mut().zip((0..5).cycle()) {
        access.at.address += shift;
        access.offset = Some(shift as u16);
    }
    std::fs::write(&path, plan.to_json())?;
    check_tiered(
        directory,
        &job,
        &words(&format!("--plan {}", path.display())),
        &Fate::AnyPool.into(),
    )
    .map(drop)
}

fn needs_no_pass(directory: &Path, source: &Path) -> Result<()> {
    let job = job(source, Build::USUAL, SIZE)?;
    for option in [
        "--fuel 0",
        "--fuel 3",
        "--disable-pass indices",
        "--disable-pass merge-tests",
    ] {
        let directory = directory.join(option.replace(' ', "="));
        check_tiered(
            &directory,
            &job,
            &words(&format!("{OPTIONS} {option}")),
            &Fate::Compressed.into(),
        )?;
    }
    Ok(())
}

fn survives_stress(directory: &Path, source: &Path) -> Result<()> {
    let options = words(&format!("{OPTIONS} --stress {}", seed()));
    check_tiered(
        directory,
        &job(source, Build::USUAL, SIZE)?,
        &options,
        &Expectation::default(),
    )
    .map(drop)
}

/// Tests the tests: a planted fault in the emitter must show as changed behaviour.
fn wrong_offset_is_noticed(directory: &Path) -> Result<()> {
    compresses(&directory.join("sound"), &tree()?, OPTIONS)?;
    let options = format!("{OPTIONS} --tier full --index-bits 32 --malfunction wrong-offset");
    match compresses(&directory.join("planted"), &tree()?, &options) {
        Ok(_) => bail!("the check passed with a wrong offset"),
        Err(error) if !error.is::<Differs>() => Err(error),
        Err(_) => {
            let errors = std::fs::read_to_string(directory.join("planted/ptrpress/stderr"))?;
            ensure!(
                !errors.contains("--malfunction"),
                "the option was refused: {errors}"
            );
            Ok(())
        }
    }
}
