//! `run` becomes the program, which is found and started just as it would be natively.

use super::same_as_native;
use crate::harness::check::{Fate, check};
use crate::harness::launch::{Job, execute, ptrpress};
use crate::harness::{Skip, installed, tests, words};
use crate::samples::{OPTIONS, tree};
use crate::script::{shell, succeeds};
use anyhow::{Result, ensure};
use libtest_mimic::Trial;
use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;

pub fn tests() -> Vec<Trial> {
    tests![
        "run",
        keeps_the_pid,
        keeps_arguments,
        keeps_the_environment,
        keeps_descriptors,
        keeps_closed_streams,
        keeps_signal_dispositions,
        keeps_the_exit_status,
        dies_of_the_same_signal,
        searches_the_path,
        runs_scripts,
        runs_scripts_through_env,
        preloaded_allocators
    ]
}

fn keeps_the_pid(directory: &Path) -> Result<()> {
    let outcome = execute(
        directory,
        &[&ptrpress(), "run", "--", "sh", "-c", "echo $$"],
    )?;
    ensure!(
        outcome.output().trim() == outcome.pid.to_string(),
        "{}",
        outcome.describe()
    );
    Ok(())
}

fn keeps_arguments(directory: &Path) -> Result<()> {
    same_as_native(
        directory,
        r#"RUN printf '[%s]' '' 'two words' -- -v --help "$(printf '\377\n.')""#,
    )?;
    same_as_native(
        directory,
        "RUN cat /proc/self/cmdline; RUN readlink /proc/self/exe",
    )
}

fn keeps_the_environment(directory: &Path) -> Result<()> {
    same_as_native(
        directory,
        r#"env -i Z=1 A= "ODD=$(printf '\377=')" RUN /usr/bin/env"#,
    )?;
    same_as_native(directory, "env -i RUN /usr/bin/env; echo end")?;
    same_as_native(
        directory,
        "env -i A=1 LD_PRELOAD=libm.so.6 Z=2 RUN /usr/bin/env",
    )?;
    same_as_native(directory, "env -i LD_PRELOAD= RUN /usr/bin/env")
}

fn keeps_descriptors(directory: &Path) -> Result<()> {
    same_as_native(directory, "RUN ls /proc/self/fd 3</dev/null 7</dev/null")?;
    same_as_native(
        directory,
        "echo piped | RUN sh -c 'cat; echo error >&2; ls /proc/$$/fd'",
    )
}

fn keeps_closed_streams(directory: &Path) -> Result<()> {
    same_as_native(directory, "RUN ls /proc/self/fd <&- 2>&-")
}

/// Rust programs ignore SIGPIPE, and an ignored signal outlives `exec`.
fn keeps_signal_dispositions(directory: &Path) -> Result<()> {
    let show = "RUN grep -E '^Sig(Ign|Blk)' /proc/self/status";
    same_as_native(directory, &format!("env --default-signal {show}"))?;
    same_as_native(
        directory,
        &format!("env --ignore-signal=PIPE,HUP --block-signal=USR1 {show}"),
    )
}

fn keeps_the_exit_status(directory: &Path) -> Result<()> {
    same_as_native(
        directory,
        r#"for status in 0 1 42 125 255; do RUN sh -c "exit $status"; echo $?; done"#,
    )
}

fn dies_of_the_same_signal(directory: &Path) -> Result<()> {
    for signal in [nix::libc::SIGTERM, nix::libc::SIGSEGV, nix::libc::SIGTRAP] {
        let script = format!(r#"exec "$ptrpress" run --threshold 0 -- sh -c 'kill -{signal} $$'"#);
        let outcome = shell(directory, &script)?;
        ensure!(
            outcome.status.signal() == Some(signal),
            "{}",
            outcome.describe()
        );
    }
    Ok(())
}

/// As `execvp` does, the search passes over a directory and a file that cannot be executed.
fn searches_the_path(directory: &Path) -> Result<()> {
    succeeds(
        directory,
        r#"mkdir -p a/found b c && touch b/found && cp "$tree" c/found"#,
    )?;
    same_as_native(directory, "env PATH=missing:a:b:c RUN found 10")
}

fn runs_scripts(directory: &Path) -> Result<()> {
    let make = r#"printf '#!/bin/sh -e\necho "$0" "$@"\n' >script; printf '#!%s\n' "$(command -v tsort)" >graph
                  echo 'echo no interpreter' >bare; chmod +x script graph bare"#;
    succeeds(directory, make)?;
    same_as_native(
        directory,
        "RUN ./script 'one argument'; env RUN ./bare 2>/dev/null",
    )?;

    // The interpreter is what gets compressed. To tsort, the first line is one more word.
    let edges: String = (0..20_000).map(|i| format!("n{i} n{}\n", i + 1)).collect();
    fs::write(directory.join("edges"), edges)?;
    succeeds(directory, "echo first | cat - edges >>graph")?;
    check(
        directory,
        &Job::new(directory.join("graph"), ""),
        &words(OPTIONS),
        &Fate::AnyPool.into(),
    )
    .map(drop)
}

/// The interpreter that `env` finds is compressed, and its children are not.
fn runs_scripts_through_env(directory: &Path) -> Result<()> {
    installed("lua5.4")?;
    let script = "local t = {} for i = 1, 20000 do t[i] = {} end print(#t) io.flush()
                  os.execute('grep -c memfd /proc/self/maps')";
    fs::write(directory.join("body"), script)?;
    for (name, line) in [("plain", "lua5.4"), ("split", "-S A=1 lua5.4 -W")] {
        succeeds(
            directory,
            &format!("echo '#!/usr/bin/env {line}' | cat - body >{name}; chmod +x {name}"),
        )?;
        let job = Job::new(directory.join(name), "");
        let runs = directory.join(format!("{name}.runs"));
        check(&runs, &job, &words(OPTIONS), &Fate::AnyPool.into())?;
    }
    Ok(())
}

/// A real allocator goes underneath, by its name or its path, and compression goes on above it.
fn preloaded_allocators(directory: &Path) -> Result<()> {
    for name in [
        "libjemalloc.so.2",
        "libmimalloc.so.2",
        "libtcmalloc_minimal.so.4",
    ] {
        let path = format!("/usr/lib/x86_64-linux-gnu/{name}");
        ensure!(Path::new(&path).exists(), Skip::NotInstalled(name.into()));
        for (spelling, preload) in [("name", name), ("path", &format!("libm.so.6 {path}"))] {
            let mut job = tree()?;
            job.environment.push(format!("LD_PRELOAD={preload}"));
            let runs = directory.join(name).join(spelling);
            check(&runs, &job, &words(OPTIONS), &Fate::Compressed.into())?;
        }
    }
    Ok(())
}
