//! Files that version 0.1.0 wrote for `tests/released/list.s`. Its plan must still work, and a
//! script that reads its reports must still find every field.

use crate::harness::check::{Fate, check};
use crate::harness::compile::{Build, Family};
use crate::harness::launch::{Job, STATS_FILE, execute, ptrpress};
use crate::harness::{repository, tests, words};
use analysis::plan::Module;
use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;
use serde_json::{Value, json};
use std::fs;
use std::path::{Path, PathBuf};

pub fn tests() -> Vec<Trial> {
    tests!(
        "released",
        plan_runs,
        plan_rewrites,
        plan_fields,
        stats_fields,
        analyze_fields,
        compare_fields,
        changed_fields_are_noticed,
    )
}

fn stored(name: &str) -> PathBuf {
    repository().join("tests/released").join(name)
}

fn list() -> Result<Job> {
    let (build, flags) = (
        Build::new(Family::Gcc, 2, false),
        words("-Wl,--section-start=.list=0x500000"),
    );
    let program = build.cached(&stored("list.s"), &flags, "list")?;
    Ok(Job::new(program, ""))
}

fn read(path: &Path) -> Result<Value> {
    Ok(serde_json::from_slice(&fs::read(path)?)?)
}

fn follows_plan(directory: &Path, job: &Job, options: &str) -> Result<()> {
    // The digest covers the start-up code too, which differs from one toolchain to the next.
    let planned = read(&stored("plan.json"))?["modules"][0]["sha256"].take();
    let built = Module::of("list", &fs::read(&job.program)?).sha256;
    let text = fs::read_to_string(stored("plan.json"))?;
    let plan = directory.join("plan.json");
    fs::write(
        &plan,
        text.replace(planned.as_str().context("no digest")?, &built),
    )?;

    let mut options = words(options);
    options.extend(["--plan".into(), plan.display().to_string()]);
    let outcome = check(directory, job, &options, &Fate::Compressed.into())?;
    let stats = read(&outcome.directory.join(STATS_FILE))?;
    let record_bytes = &stats["pools"][0]["record_bytes"];
    ensure!(record_bytes == 6, "not the plan's layout: {stats}");
    Ok(())
}

/// The list is far below the threshold, so only the plan can get it compressed.
fn plan_runs(directory: &Path) -> Result<()> {
    check(
        &directory.join("unplanned"),
        &list()?,
        &[],
        &Fate::Untouched.into(),
    )?;
    follows_plan(directory, &list()?, "")
}

/// Without the plan, the DS Graph would give its records 8 bytes.
fn plan_rewrites(directory: &Path) -> Result<()> {
    follows_plan(directory, &list()?.rewritten(), "--threshold 0")
}

/// Runs the command that wrote the stored file `name`, and compares its `output` with that.
fn still_writes(directory: &Path, arguments: &str, output: &str, name: &str) -> Result<()> {
    fs::copy(list()?.program, directory.join("list"))?;
    let outcome = execute(directory, &[vec![ptrpress()], words(arguments)].concat())?;
    ensure!(outcome.status.success(), "{}", outcome.describe());
    let (old, new) = (read(&stored(name))?, read(&directory.join(output))?);
    ensure!(old["version"] == new["version"], "the version has changed");
    keeps_fields(&old, &new)
}

fn plan_fields(directory: &Path) -> Result<()> {
    let arguments = "run --threshold 64K --save-plan new.json -- ./list";
    still_writes(directory, arguments, "new.json", "plan.json")
}

fn stats_fields(directory: &Path) -> Result<()> {
    let arguments = "run --threshold 64K --stats new.json -- ./list";
    still_writes(directory, arguments, "new.json", "stats.json")
}

fn analyze_fields(directory: &Path) -> Result<()> {
    still_writes(
        directory,
        "analyze --format json list",
        "stdout",
        "analyze.json",
    )
}

fn compare_fields(directory: &Path) -> Result<()> {
    let arguments = "compare --runs 2 --warmup 0 --threshold 64K --format json -- ./list";
    still_writes(directory, arguments, "stdout", "compare.json")
}

/// A null says nothing of its field's type. Elements differ within a list, so each old one must
/// have its like among the new.
fn keeps_fields(old: &Value, new: &Value) -> Result<()> {
    match (old, new) {
        (Value::Null, _) => {}
        (Value::Object(old), Value::Object(new)) => {
            for (name, value) in old {
                let found = new.get(name).with_context(|| format!("{name} is gone"))?;
                keeps_fields(value, found).with_context(|| name.clone())?;
            }
        }
        (Value::Array(old), Value::Array(new)) => {
            for element in old {
                let attempts = new.iter().map(|it| keeps_fields(element, it));
                attempts.reduce(Result::or).context("the list is empty")??;
            }
        }
        _ => ensure!(
            std::mem::discriminant(old) == std::mem::discriminant(new)
                && old.is_f64() == new.is_f64(),
            "{new} has not the type of {old}"
        ),
    }
    Ok(())
}

fn changed_fields_are_noticed(_: &Path) -> Result<()> {
    let old = json!({"pools": [{"id": 0, "reason": null}]});
    keeps_fields(
        &old,
        &json!({"pools": [{"id": 3, "reason": "stress", "more": 1}]}),
    )?;
    for new in [
        json!({"pools": []}),
        json!({"pools": [{"id": 0}]}),
        json!({"pools": [{"id": "0", "reason": null}]}),
        json!({"pools": [{"id": 0.5, "reason": null}]}),
    ] {
        ensure!(keeps_fields(&old, &new).is_err(), "{new} passed");
    }
    Ok(())
}
