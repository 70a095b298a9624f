//! `rewrite` as a command: its account, its options and its refusals.

use super::{
    compile, remove_section_headers, rewrite_tree, runs_its_own_code, sample, stats_of_tree,
};
use crate::harness::check::{Fate, check, stats_of};
use crate::harness::compile::Build;
use crate::harness::launch::{Job, execute, ptrpress};
use crate::harness::stats::State;
use crate::harness::{installed, tests, words};
use crate::samples::OPTIONS;
use crate::script::{quietly, shell};
use anyhow::{Result, ensure};
use goblin::elf::Elf;
use libtest_mimic::Trial;
use std::fs;
use std::path::Path;

pub fn tests() -> Vec<Trial> {
    tests![
        "rewrite",
        prints_an_account,
        is_deterministic_and_leaves_the_input,
        takes_a_plan_from_a_small_run,
        survives_a_wrong_plan,
        bakes_options_in,
        refuses_with_the_cause,
        refuses_damage_without_a_panic
    ]
}

fn prints_an_account(directory: &Path) -> Result<()> {
    let tsort = installed("tsort")?;
    let script = format!(r#""$ptrpress" rewrite {} -o out"#, tsort.display());
    let account = quietly(directory, &script)?;
    for part in [
        "objects of 16 bytes (16 wide) -> records of 6, from tsort+0x",
        "variable-size: its size is not a constant\n    tsort+0x",
        "Wrote out (",
    ] {
        ensure!(account.contains(part), "no {part:?} in {account}");
    }
    Ok(())
}

fn is_deterministic_and_leaves_the_input(directory: &Path) -> Result<()> {
    let script = r#"cp "$tree" in; chmod 751 in; mkdir made; echo old > made/b
        "$ptrpress" rewrite in -o made/a > /dev/null
        "$ptrpress" rewrite "$PWD/in" -o made/b > /dev/null
        "$ptrpress" rewrite in -o /dev/stdout | cmp - made/a
        cmp made/a made/b; cmp in "$tree"; ls -A made; stat -c %a made/*"#;
    let printed = quietly(directory, script)?;
    ensure!(printed == "a\nb\n751\n751\n", "{printed}");
    Ok(())
}

fn takes_a_plan_from_a_small_run(directory: &Path) -> Result<()> {
    let program = sample("sparse", Build::USUAL, "")?;
    let script = format!(
        r#""$ptrpress" run {OPTIONS} --save-plan plan {} 20000"#,
        program.display()
    );
    quietly(directory, &script)?;
    let options = format!("{OPTIONS} --plan {}/plan", directory.display());
    for size in ["20000", "200000"] {
        let job = Job::new(program.clone(), size).rewritten();
        let outcome = check(
            &directory.join(size),
            &job,
            &words(&options),
            &Fate::Compressed.into(),
        )?;
        let stats = stats_of(&outcome)?;
        ensure!(size != "20000" || stats.functions_emitted == 0, "{stats:?}");
    }
    Ok(())
}

/// Each change makes the stored code wrong about the program, or its layout too small.
fn survives_a_wrong_plan(directory: &Path) -> Result<()> {
    installed("jq")?;
    quietly(
        directory,
        r#""$ptrpress" analyze "$tree" --save-plan right"#,
    )?;
    for change in [
        ".accesses |= .[:length / 2 | floor]",
        ".accesses[].offset = 8",
        r#".pools[].fields[2] += {encoding: "narrow", bytes: 1, signed: false}"#,
    ] {
        quietly(directory, &format!("jq '{change}' right > wrong"))?;
        for mode in ["dynamic", "static"] {
            rewrite_tree(directory, &format!("{OPTIONS} --mode {mode} --plan wrong"))?;
            let stats = stats_of_tree(directory, "out")?;
            let has_mended =
                stats.largest()?.state == State::Compressed && stats.functions_emitted > 0;
            ensure!(has_mended, "{change}: {stats:?}");
        }
    }
    Ok(())
}

fn bakes_options_in(directory: &Path) -> Result<()> {
    rewrite_tree(directory, "--mode static --index-bits 16")?;
    runs_its_own_code(directory, "out")?;
    let stats = stats_of_tree(directory, "out")?;
    ensure!(stats.largest()?.record_bytes == 8, "{stats:?}");
    let exclude = format!("{OPTIONS} --exclude {}", stats.largest()?.sites[0]);
    for (options, reason) in [(&exclude[..], "excluded"), ("--mode pool", "pool-mode")] {
        rewrite_tree(directory, options)?;
        let stats = stats_of_tree(directory, "out")?;
        ensure!(
            stats.largest()?.reason.as_deref() == Some(reason),
            "{stats:?}"
        );
    }
    Ok(())
}

fn refuses_with_the_cause(directory: &Path) -> Result<()> {
    let main = "int main(void) { return 0; }";
    compile(directory, main, "-static-pie", "static-pie")?;
    compile(directory, main, "-shared", "library")?;
    compile(directory, main, "-m32", "small")?;
    let script = r#"cp "$tree" setuid; chmod u+s setuid; cp "$tree" tree; mkfifo pipe
        head -c 5000 tree > half; head -c -100 tree > most; echo '#!/bin/sh' > script; : > empty
        gcc -static library.c -o static; "$ptrpress" rewrite tree -o done; strip done -o stripped"#;
    quietly(directory, script)?;
    for (arguments, cause) in [
        ("static -o out", "statically linked"),
        ("static-pie -o out", "statically linked"),
        ("library -o out", "shared library"),
        ("/lib/x86_64-linux-gnu/libc.so.6 -o out", "shared library"),
        ("small -o out", "not an x86-64"),
        ("setuid -o out", "setuid"),
        ("done -o out", "already rewritten"),
        ("stripped -o out", "already rewritten"),
        ("half -o out", "truncated"),
        ("most -o out", "truncated"),
        ("script -o out", "script"),
        ("empty -o out", "not an ELF file"),
        ("pipe -o out", "not a regular file"),
        ("missing -o out", "No such file"),
        ("tree -o ./tree", "would overwrite"),
        ("tree -o no/out", "cannot write"),
        ("tree -o out --plan script", "not a plan"),
    ] {
        let outcome = shell(directory, &format!(r#""$ptrpress" rewrite {arguments}"#))?;
        let is_refused = outcome.status.code() == Some(125) && outcome.errors().contains(cause);
        ensure!(
            is_refused && !directory.join("out").exists(),
            "{}",
            outcome.describe()
        );
    }
    Ok(())
}

fn refuses_damage_without_a_panic(directory: &Path) -> Result<()> {
    let sound = fs::read(sample("lists", Build::USUAL, "")?)?;
    let header = Elf::parse(&sound)?.header;
    let segments_end = 64 + usize::from(header.e_phnum) * 56;
    let (mut random, mut refused) = (fastrand::Rng::with_seed(1), 0);
    for round in 0..120 {
        let mut bytes = sound.clone();
        let headers = [16..segments_end, header.e_shoff as usize..sound.len()];
        if round % 3 == 2 {
            remove_section_headers(&mut bytes);
        }
        for _ in 0..4 {
            bytes[random.usize(headers[round % 3 % 2].clone())] =
                [0, 0xff, random.u8(..)][round / 3 % 3];
        }
        fs::write(directory.join("in"), bytes)?;
        let outcome = execute(
            directory,
            &[
                &ptrpress(),
                "rewrite",
                "--mode=pool",
                "in",
                "-o",
                "/dev/null",
            ],
        )?;
        ensure!(
            matches!(outcome.status.code(), Some(0 | 125)),
            "{}",
            outcome.describe()
        );
        refused += usize::from(!outcome.status.success());
    }
    ensure!(refused > 20, "only {refused} were refused");
    Ok(())
}
