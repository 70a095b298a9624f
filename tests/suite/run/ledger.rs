//! What a run costs: the ledger's decisions and its report, and the code that programs get. The clock is
//! stopped, so the seconds here are counts of accesses.

use crate::harness::compile::Build;
use crate::harness::launch::Outcome;
use crate::harness::{Skip, repository, tests};
use crate::script::{shell, succeeds};
use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;
use serde_json::Value;
use std::path::Path;

pub fn tests() -> Vec<Trial> {
    tests![
        "run::ledger",
        the_net_saving_is_what_is_measured_from_outside,
        a_loss_is_called_one,
        the_budget_decides_whether_a_slow_pool_stays,
        a_slow_pool_stays_near_a_cgroups_limit,
        arrays_and_many_pools_have_code_in_line,
        only_what_runs_often_gets_code
    ]
}

struct Run {
    said: String,
    stats: Value,
    native_peak: f64,
    peak: f64,
}

impl Run {
    fn of(directory: &Path, launch: &str, argument: &str) -> Result<Self> {
        let source = repository().join("tests/suite/run/spends.c");
        let program = Build::USUAL.cached(&source, &[], "spends")?;
        let command = format!("{} {argument}", program.display());
        let native = succeeds(directory, &format!("exec {command}"))?;
        let launch = launch.replace("RUN", r#"exec "$ptrpress" run -v --stats stats.json"#);
        let ours = succeeds(directory, &format!("{launch} -- {command}"))?;
        ensure!(ours.stdout == native.stdout, "{}", ours.describe());
        let peak = |it: &Outcome| {
            it.errors()
                .lines()
                .next()
                .unwrap_or_default()
                .parse::<f64>()
        };
        Ok(Self {
            said: ours.errors(),
            stats: serde_json::from_slice(&std::fs::read(directory.join("stats.json"))?)?,
            native_peak: peak(&native)?,
            peak: peak(&ours)?,
        })
    }

    fn number(&self, pointer: &str) -> Result<f64> {
        (self.stats.pointer(pointer).and_then(Value::as_f64))
            .with_context(|| format!("the stats lack {pointer}"))
    }

    fn compressed_pools(&self) -> usize {
        let pools = self.stats["pools"].as_array().into_iter().flatten();
        pools.filter(|pool| pool["state"] == "compressed").count()
    }
}

fn the_net_saving_is_what_is_measured_from_outside(directory: &Path) -> Result<()> {
    let run = Run::of(directory, "RUN", "list")?;
    let error = run.number("/ledger/net_saved_bytes")? - (run.native_peak - run.peak);
    ensure!(
        run.compressed_pools() == 1 && error.abs() < run.native_peak / 20.0,
        "off by {error}: {}",
        run.said
    );
    for part in ["code", "trampolines", "metadata", "runtime"] {
        ensure!(
            run.number(&format!("/ledger/overhead_bytes/{part}"))? > 0.0 && run.said.contains(part),
            "{}",
            run.said
        );
    }
    ensure!(
        run.said.contains("compression saved") && !run.said.contains("lost"),
        "{}",
        run.said
    );
    Ok(())
}

fn a_loss_is_called_one(directory: &Path) -> Result<()> {
    let run = Run::of(directory, "RUN", "nothing")?;
    let is_told = run.said.contains("lost") && !run.said.contains("saved");
    ensure!(
        is_told && run.number("/ledger/net_saved_bytes")? < 0.0,
        "{}",
        run.said
    );
    Ok(())
}

fn the_budget_decides_whether_a_slow_pool_stays(directory: &Path) -> Result<()> {
    // The accesses come to 0.44 s.
    for (budget, stays) in [("25", false), ("200", true), ("off", true)] {
        let launch = format!("export PTRPRESS_CLOCK=1; RUN --max-slowdown {budget}");
        let run = Run::of(directory, &launch, "slowly")?;
        let is_spent = run.number("/ledger/seconds/slow_accesses")? > 0.4;
        let outcome = [
            run.compressed_pools() == 1,
            is_spent,
            !run.said.contains("(slow-accesses)"),
        ];
        ensure!(outcome == [stays; 3], "{budget}: {}", run.said);
    }
    Ok(())
}

fn a_slow_pool_stays_near_a_cgroups_limit(directory: &Path) -> Result<()> {
    let mock = "mount -t tmpfs none /sys/fs/cgroup; cd /sys/fs/cgroup; mkdir memory
        echo $1 | tee memory.max >memory/memory.limit_in_bytes
        echo 90000000 | tee memory.current >memory/memory.usage_in_bytes
        cd $OLDPWD; shift; exec \"$@\"";
    std::fs::write(directory.join("mock.sh"), mock)?;
    let within = "unshare --map-root-user --mount sh -e mock.sh";
    let trial = shell(directory, &format!("{within} 1 true"))?;
    ensure!(trial.status.success(), Skip::Unsupported(trial.errors()));
    for (limit, pools) in [(100_000_000, 1), (2_000_000_000, 0)] {
        let launch = format!(
            r#"export PTRPRESS_CLOCK=1; exec {within} {limit} "$ptrpress" run -v --stats stats.json"#
        );
        let run = Run::of(directory, &launch, "slowly")?;
        ensure!(run.compressed_pools() == pools, "{limit}: {}", run.said);
    }
    Ok(())
}

fn arrays_and_many_pools_have_code_in_line(directory: &Path) -> Result<()> {
    for (argument, pools) in [("arrays", 1), ("classes", 16)] {
        let run = Run::of(directory, "RUN", argument)?;
        let is_in_line = run.number("/ledger/seconds/generic_accesses")? < 0.001
            && run.number("/slow_accesses")? < 100.0;
        ensure!(
            run.compressed_pools() == pools && is_in_line,
            "{argument}: {}",
            run.stats["ledger"]
        );
    }
    Ok(())
}

fn only_what_runs_often_gets_code(directory: &Path) -> Result<()> {
    let run = Run::of(directory, "RUN", "functions")?;
    // The first 400 regions come before the program is known to be large, and are given back.
    let (regions, faults) = (run.number("/functions_emitted")?, run.number("/faults")?);
    ensure!(
        run.compressed_pools() == 1 && run.number("/ledger/flushes")? >= 1.0,
        "{}",
        run.said
    );
    ensure!(
        (656.0..1000.0).contains(&regions) && faults < 3000.0,
        "{}",
        run.said
    );
    Ok(())
}
