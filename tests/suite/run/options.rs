//! The options of `run` do what they say.

use super::same_as_native;
use crate::harness::check::{Fate, check, stats_of};
use crate::harness::compile::{Build, Family};
use crate::harness::launch::{Job, Outcome, execute};
use crate::harness::stats::{State, Stats};
use crate::harness::{installed, repository, tests, words};
use crate::samples::{OPTIONS, tree};
use crate::script::succeeds;
use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;
use std::fs;
use std::path::{Path, PathBuf};

pub fn tests() -> Vec<Trial> {
    tests![
        "run",
        verbose_summary,
        stats_name_the_site,
        stats_are_written_by_the_launched_process,
        dump_code,
        exclude,
        cached_graph,
        empty_cache_variable,
        long_runs_are_analysed,
        pool_mode,
        threshold_spellings,
        small_heaps_stay_wide,
        children_run_natively,
        follow_exec
    ]
}

/// Runs a command natively and then with these options, which must not change what it prints.
fn run_with(directory: &Path, options: &str, command: &str) -> Result<Outcome> {
    let native = succeeds(directory, command)?;
    let ours = succeeds(
        directory,
        &format!(r#""$ptrpress" run {options} -- {command}"#),
    )?;
    ensure!(
        ours.stdout == native.stdout && ours.stderr.is_empty(),
        "{}",
        ours.describe()
    );
    Ok(ours)
}

/// The stats of the sample under these options, whatever became of its pool.
fn tree_stats(directory: &Path, options: &str) -> Result<Stats> {
    let options = format!("--stats stats.json {options}");
    stats_of(&run_with(directory, &options, r#""$tree" 20000"#)?)
}

fn verbose_summary(directory: &Path) -> Result<()> {
    let outcome = tree()?.under_ptrpress(directory, &words(&format!("{OPTIONS} -v")))?;
    let stats = stats_of(&outcome)?;
    let summary = outcome.errors();
    ensure!(
        summary.contains(&stats.largest()?.sites[0]) && summary.contains("compressed"),
        "{}",
        outcome.describe()
    );
    ensure!(
        outcome.stdout == tree()?.natively(directory)?.stdout,
        "the summary changed stdout"
    );

    // coreutils close stderr before they exit.
    let edges = r#"seq 40000 | "$ptrpress" run -v --threshold 64K -- tsort >/dev/null"#;
    let outcome = succeeds(directory, edges)?;
    ensure!(
        outcome.errors().contains("tsort+0x"),
        "{}",
        outcome.describe()
    );
    Ok(())
}

/// A site is the address after a call, as objdump shows it.
fn stats_name_the_site(directory: &Path) -> Result<()> {
    installed("objdump")?;
    for pie in [true, false] {
        let source = repository().join("samples/lists.c");
        let program = Build::new(Family::Gcc, 0, pie).cached(&source, &words("-lm"), "lists")?;
        let listing = execute(
            directory,
            &[
                "objdump",
                "-d",
                "--no-show-raw-insn",
                &program.to_string_lossy(),
            ],
        )?
        .output();
        let job = Job::new(program, "20000");
        let stats = stats_of(&check(
            directory,
            &job,
            &words(OPTIONS),
            &Fate::Compressed.into(),
        )?)?;
        let pool = stats.largest()?;
        ensure!(
            pool.object_bytes == 16 && (15_000..=21_000).contains(&pool.peak_objects),
            "{pool:?}"
        );
        ensure!(stats.functions_emitted > 0, "{stats:?}");

        let address = pool.sites[0]
            .strip_prefix("lists+0x")
            .with_context(|| format!("{pool:?}"))?;
        let call = listing
            .lines()
            .take_while(|line| !line.trim().starts_with(&format!("{address}:")))
            .last();
        ensure!(
            call.is_some_and(|call| call.contains("call") && !call.contains("malloc")),
            "{address} follows {call:?}, which is not the call of the wrapper"
        );
    }
    Ok(())
}

fn stats_are_written_by_the_launched_process(directory: &Path) -> Result<()> {
    let script =
        r#"mkdir away; "$ptrpress" run --stats 'my "stats"' -- sh -c '(exit); ls; cd away'"#;
    let outcome = succeeds(directory, script)?;
    let path = directory.join(r#"my "stats""#);
    ensure!(
        !outcome.output().contains("stats"),
        "a child wrote the stats: {}",
        outcome.describe()
    );
    Stats::read(&path).map(drop)
}

fn dump_code(directory: &Path) -> Result<()> {
    tree_stats(directory, &format!("{OPTIONS} --dump-code new/code"))?;
    let mut text = String::new();
    for entry in fs::read_dir(directory.join("new/code"))? {
        text += &fs::read_to_string(entry?.path())?;
    }
    ensure!(
        text.contains("mov") && text.lines().count() > 20,
        "no disassembly in {text:?}"
    );
    Ok(())
}

fn exclude(directory: &Path) -> Result<()> {
    let before = tree_stats(directory, OPTIONS)?;
    let pool = before.largest()?;
    ensure!(pool.state == State::Compressed, "{pool:?}");
    let site = &pool.sites[0];
    for spelling in [
        site.clone(),
        format!("tree+0x00{}", site["tree+0x".len()..].to_uppercase()),
    ] {
        let after = tree_stats(
            directory,
            &format!("{OPTIONS} --exclude other+0x10 --exclude {spelling}"),
        )?;
        let pool = after
            .pools
            .iter()
            .find(|pool| pool.sites.contains(site))
            .context("the site is gone")?;
        ensure!(
            pool.compressions == 0 && pool.reason.is_some(),
            "{spelling}: {pool:?}"
        );
    }
    Ok(())
}

/// `--mode static` fills the cache at once, and a later run groups its sites by what is there.
fn cached_graph(directory: &Path) -> Result<()> {
    let source = repository().join("tests/suite/run/two_sites.c");
    let mut job = Job::new(Build::USUAL.cached(&source, &[], "two_sites")?, "");
    let cache = directory.join("cache");
    job.environment
        .push(format!("XDG_CACHE_HOME={}", cache.display()));
    job.under_ptrpress(&directory.join("first"), &words("--mode static"))?;
    let mut entries: Vec<_> = fs::read_dir(cache.join("ptrpress"))?.collect::<Result<_, _>>()?;
    entries.retain(|it| it.path().extension().is_some_and(|it| it == "groups"));
    ensure!(entries.len() == 1, "the cache has {entries:?}");
    let sites_in_one_pool = |name: &str| -> Result<usize> {
        let expected = Fate::Compressed.into();
        let outcome = check(&directory.join(name), &job, &words(OPTIONS), &expected)?;
        Ok(stats_of(&outcome)?.largest()?.sites.len())
    };
    ensure!(sites_in_one_pool("intact")? == 2, "the graph was not used");
    fs::write(entries[0].path(), "{\"version\":")?;
    ensure!(sites_in_one_pool("damaged")? == 1, "it is not needed");
    Ok(())
}

/// The XDG specification takes an empty variable for an unset one.
fn empty_cache_variable(directory: &Path) -> Result<()> {
    let script = r#"HOME="$PWD" XDG_CACHE_HOME= "$ptrpress" run --mode static -- "$tree" 10
        ls .cache/ptrpress/*.plan"#;
    succeeds(directory, script).map(drop)
}

/// The detached process fills the cache during a long run, and is not the program's child.
fn long_runs_are_analysed(directory: &Path) -> Result<()> {
    let script = r#"export XDG_CACHE_HOME="$PWD/cache"
        cp /bin/sh ./waiter
        "$ptrpress" run -- ./waiter -c 'read -r children </proc/$$/task/$$/children
            test -z "$children" || exit 1
            for _ in $(seq 600); do ls cache/ptrpress/*.groups 2>/dev/null && exit; sleep 0.1; done
            exit 2'"#;
    succeeds(directory, script).map(drop)
}

fn pool_mode(directory: &Path) -> Result<()> {
    let stats = tree_stats(directory, &format!("{OPTIONS} --mode pool"))?;
    let pooled: u64 = stats.pools.iter().map(|pool| pool.peak_objects).sum();
    ensure!(
        pooled >= 15_000 && stats.compressions() + stats.faults + stats.functions_emitted == 0,
        "{stats:?}"
    );
    Ok(())
}

/// The sample's nodes take about 600 KiB.
fn threshold_spellings(directory: &Path) -> Result<()> {
    let below = [
        "0", "65536", "64K", "64k", "64KB", "64KiB", "64kib", "'64 KiB'", "0.0625M",
    ];
    let above = ["4194304", "4M", "4m", "4MB", "4MiB", "1.5M", "1G", "1GiB"];
    for (spellings, compresses) in [(&below[..], true), (&above[..], false)] {
        for spelling in spellings {
            let stats = tree_stats(directory, &format!("--threshold {spelling}"))?;
            ensure!(
                (stats.compressions() > 0) == compresses,
                "{spelling}: {stats:?}"
            );
        }
    }
    Ok(())
}

fn small_heaps_stay_wide(directory: &Path) -> Result<()> {
    let stats = tree_stats(directory, "")?;
    ensure!(
        stats.compressions() + stats.faults + stats.functions_emitted == 0,
        "{stats:?}"
    );
    let mut large = tree()?;
    large.arguments = words("600000");
    check(directory, &large, &[], &Fate::Compressed.into()).map(drop)
}

/// The stats files of other processes, after a shell has run the sample as its child.
fn children_stats(directory: &Path, options: &str) -> Result<Vec<PathBuf>> {
    let child = r#"sh -c '"$tree" 20000; echo $?; env -i A=1 /usr/bin/env'"#;
    run_with(
        directory,
        &format!("{OPTIONS} --stats stats {options}"),
        child,
    )?;
    Stats::read(&directory.join("stats"))?;
    let mut paths = Vec::new();
    for entry in fs::read_dir(directory)? {
        let path = entry?.path();
        if path
            .extension()
            .is_some_and(|pid| pid.to_string_lossy().parse::<u32>().is_ok())
        {
            paths.push(path);
        }
    }
    Ok(paths)
}

fn children_run_natively(directory: &Path) -> Result<()> {
    let paths = children_stats(directory, "")?;
    ensure!(paths.is_empty(), "children wrote {paths:?}");
    same_as_native(
        directory,
        r#"RUN sh -c 'grep -c -e memfd -e ptrpress.*so /proc/self/maps; true'"#,
    )
}

fn follow_exec(directory: &Path) -> Result<()> {
    let mut compressions = 0;
    for path in children_stats(directory, "--follow-exec")? {
        compressions += Stats::read(&path)?.compressions();
    }
    ensure!(compressions > 0, "no child was compressed");
    Ok(())
}
