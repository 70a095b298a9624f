//! The launched process stays compressed through `exec`, and the next program cannot tell.

use super::same_as_native;
use crate::harness::check::{Fate, check, stats_of};
use crate::harness::compile::Build;
use crate::harness::launch::{Job, ptrpress};
use crate::harness::stats::Stats;
use crate::harness::{Skip, repository, test, tests, words};
use crate::samples::{OPTIONS, tree};
use crate::script::{quietly, shell, succeeds};
use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;
use std::path::{Path, PathBuf};

/// See `executes.c`.
const WAYS: &str = "execve execv execvp execvpe execl execlp execle many fexecve execveat syscall
    compressed thread handler itself";

pub fn tests() -> Vec<Trial> {
    let mut tests = tests![
        "run::exec",
        through_wrappers,
        keeps_the_environment,
        reports_once,
        failure_is_native,
        unsupported_is_native,
        without_proc,
        full_environment,
        inner_launcher_decides,
        children_are_not_followed,
        rewritten_files_hand_nothing_on
    ];
    for way in words(WAYS) {
        let name = format!("run::exec::by::{way}");
        tests.push(test(name, move |directory| by(directory, &way)));
    }
    tests
}

fn executes() -> Result<PathBuf> {
    let source = repository().join("tests/suite/run/executes.c");
    Build::USUAL.cached(&source, &[], "executes")
}

fn ends_in_the_tree(directory: &Path, job: &Job) -> Result<()> {
    // A new environment has no `PTRPRESS_CLOCK`, so time must be no reason to expand.
    let options = words(&format!("{OPTIONS} --max-slowdown off"));
    let outcome = check(directory, job, &options, &Fate::Compressed.into())?;
    let stats = stats_of(&outcome)?;
    ensure!(stats.largest()?.sites[0].starts_with("tree+"), "{stats:?}");
    Ok(())
}

fn by(directory: &Path, way: &str) -> Result<()> {
    let arguments = format!("{way} {} 20000", tree()?.program.display());
    let mut job = Job::new(executes()?, &arguments);
    ends_in_the_tree(&directory.join("dispatched"), &job)?;
    job.confinement = words("no-dispatch");
    ends_in_the_tree(&directory.join("scanned"), &job)?;
    let program = job.program.display();
    let start = format!("env -i --ignore-signal=BUS --block-signal=SYS A=1 RUN {program} {way}");
    let script = format!(
        "{start} /usr/bin/env B=2; {start} /bin/ls /proc/self/fd; {start} {program} signals"
    );
    same_as_native(directory, &script)
}

fn through_wrappers(directory: &Path) -> Result<()> {
    let make = r#"for shell in sh bash; do printf '#!/bin/%s\nx=$(echo 1)\nexec "$@"\n' $shell >$shell; done
                  echo 'exec "$@"' >bare; chmod +x sh bash bare"#;
    quietly(directory, make)?;
    let wrappers = "env X=1, env -i, nice env -u HOME nice, @/sh, @/bash, env @/bare";
    for (number, wrapper) in wrappers.split(", ").enumerate() {
        let wrapper = wrapper.replace('@', &directory.to_string_lossy());
        let command = format!("{wrapper} {} 20000", tree()?.program.display());
        let (program, arguments) = command.split_once(' ').context("no arguments")?;
        let job = Job::new(program.into(), arguments);
        ends_in_the_tree(&directory.join(number.to_string()), &job).context(wrapper)?;
    }
    Ok(())
}

fn keeps_the_environment(directory: &Path) -> Result<()> {
    same_as_native(
        directory,
        "RUN env -i /usr/bin/env; RUN env -i Z=1 LD_PRELOAD=libm.so.6 A= /usr/bin/env
         RUN env -i A=1 B=2 /bin/cat /proc/self/environ | tr -s '\\0'",
    )
}

/// What `-v` says of a command, which must otherwise do what it does natively, and the stats.
fn verbosely(directory: &Path, command: &str) -> Result<(String, Stats)> {
    let [native, ours] = [
        "",
        &format!(r#""$ptrpress" run -v {OPTIONS} --stats stats.json --"#),
    ]
    .map(|launcher| shell(directory, &command.replace("RUN", launcher)));
    let (native, ours) = (native?, ours?);
    let is_same = (&ours.stdout, ours.status) == (&native.stdout, native.status);
    let summaries = ours.errors().matches(" regions emitted").count();
    ensure!(is_same && summaries == 1, "{}", ours.describe());
    Ok((ours.errors(), stats_of(&ours)?))
}

fn reports_once(directory: &Path) -> Result<()> {
    quietly(
        directory,
        r#"echo 'exec "$tree" 20000' >bare; chmod +x bare"#,
    )?;
    let (said, _) = verbosely(directory, "RUN env PATH=/missing:/usr/bin:. env bare")?;
    ensure!(
        said.contains("tree+0x") && !said.contains("execut"),
        "{said}"
    );
    Ok(())
}

fn failure_is_native(directory: &Path) -> Result<()> {
    quietly(directory, "touch plain; echo text >text; chmod +x text")?;
    for (arguments, cause) in [
        ("execvp missing", "missing\" failed: it was not found"),
        ("execv ./plain", "\"./plain\" failed: permission was denied"),
        ("execv ./text", "does not know its format"),
    ] {
        let command = format!("RUN {} {arguments} x", executes()?.display());
        let (said, stats) = verbosely(directory, &command)?;
        ensure!(said.contains(cause) && stats.compressions() > 0, "{said}");
    }
    let command = format!("RUN {} bad-address /bin/echo x", executes()?.display());
    same_as_native(directory, &command)
}

/// The last program of `command` must run natively, for this cause.
fn runs_unchanged(directory: &Path, command: &str, cause: &str) -> Result<()> {
    let (said, stats) = verbosely(directory, command)?;
    let is_said = said.contains(" unchanged: ") && said.contains(cause);
    let exec = stats.native_exec.context("the stats name no program")?;
    ensure!(is_said && exec.cause.contains(cause), "{said}");
    Ok(())
}

fn unsupported_is_native(directory: &Path) -> Result<()> {
    let make = r#"echo 'int puts(); int main(int c, char **v, char **e) { while (*e) puts(*e++); }' >show.c
                  gcc -static show.c -o static; cp /usr/bin/env setuid; chmod u+s setuid"#;
    quietly(directory, make)?;
    for (command, cause) in [
        ("./static", "statically linked"),
        ("./setuid", "setuid"),
        ("/usr/bin/prlimit --data=33000000 /usr/bin/env", "ulimit -v"),
        (
            "/usr/bin/prlimit --data=2000000 /usr/bin/env",
            "stepped aside",
        ),
        ("/usr/bin/prlimit --fsize=100000 /usr/bin/env", "memfd"),
    ] {
        runs_unchanged(directory, &format!("RUN env -i A=1 {command}"), cause)?;
    }
    Ok(())
}

fn without_proc(directory: &Path) -> Result<()> {
    let hide = "mount -t tmpfs none /proc && exec env -i A=1 /usr/bin/env";
    let command = format!("unshare -rm RUN sh -c '{hide}'");
    let trial = shell(directory, &command.replace("RUN", ""))?;
    ensure!(trial.status.success(), Skip::Unsupported(trial.errors()));
    same_as_native(directory, &command)?;
    // Already watching, so the runtime gets as far as naming its file.
    let following = command.replace("RUN", r#""$ptrpress" run --follow-exec --"#);
    ensure!(quietly(directory, &following)? == trial.output());
    Ok(())
}

fn full_environment(directory: &Path) -> Result<()> {
    let command = format!(
        "ulimit -s 2048; RUN {} full /bin/echo ran",
        executes()?.display()
    );
    runs_unchanged(directory, &command, "environment")
}

fn inner_launcher_decides(directory: &Path) -> Result<()> {
    let inner = format!("{} run --stats inner.json --mode pool --", ptrpress());
    same_as_native(directory, &format!("env -i RUN {inner} /usr/bin/env A=1"))?;
    succeeds(
        directory,
        &format!(r#""$ptrpress" run {OPTIONS} -- {inner} "$tree" 20000"#),
    )?;
    let stats = Stats::read(&directory.join("inner.json"))?;
    ensure!(
        stats.largest()?.reason.as_deref() == Some("pool-mode"),
        "{stats:?}"
    );
    Ok(())
}

fn children_are_not_followed(directory: &Path) -> Result<()> {
    let count = "/bin/cat /proc/self/maps | grep -c memfd; true";
    same_as_native(
        directory,
        &format!("RUN env {} vfork {count}", executes()?.display()),
    )
}

fn rewritten_files_hand_nothing_on(directory: &Path) -> Result<()> {
    let script = format!(
        r#""$ptrpress" rewrite {OPTIONS} {} -o out >/dev/null
        for way in execv compressed; do ./out $way /bin/cat /proc/self/maps; done"#,
        executes()?.display()
    );
    let maps = quietly(directory, &script)?;
    ensure!(
        maps.contains("[stack]") && !maps.contains("memfd"),
        "{maps}"
    );
    Ok(())
}
