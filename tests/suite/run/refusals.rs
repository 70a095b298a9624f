//! What `run` cannot start or cannot compress, and how it says so.

use crate::harness::check::{Fate, check};
use crate::harness::compile::{Build, Family};
use crate::harness::launch::Job;
use crate::harness::{Skip, repository, seed, setting, tests, words};
use crate::samples::{OPTIONS, tree};
use crate::script::{fails, shell, succeeds};
use anyhow::{Context, Result, bail, ensure};
use libtest_mimic::Trial;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

pub fn tests() -> Vec<Trial> {
    tests![
        "run",
        own_failures_exit_as_env_does,
        damaged_programs,
        static_program,
        program_of_32_bits,
        setuid_program
    ]
}

fn own_failures_exit_as_env_does(directory: &Path) -> Result<()> {
    succeeds(directory, "touch plain; mkdir folder")?;
    for (arguments, status, cause) in [
        ("-- no-such-program", 127, "no-such-program"),
        ("-- ./missing", 127, "./missing"),
        ("-- ./plain", 126, "./plain"),
        ("-- ./folder", 126, "./folder"),
        ("", 125, "PROGRAM"),
        ("--no-such-option -- echo ran", 125, "--no-such-option"),
        ("--mode sideways -- echo ran", 125, "sideways"),
        ("--index-bits 20 -- echo ran", 125, "20"),
        ("--threshold lots -- echo ran", 125, "lots"),
        (
            "--threshold 99999999999999999999G -- echo ran",
            125,
            "99999999999999999999G",
        ),
        ("--max-slowdown -5 -- echo ran", 125, "a percentage"),
        ("--tier tepid -- echo ran", 125, "cold, warm, hot, full"),
        ("--exclude nonsense -- echo ran", 125, "nonsense"),
        ("--stats missing/stats.json -- echo ran", 125, "missing"),
        ("--dump-code plain/code -- echo ran", 125, "plain"),
    ] {
        fails(
            directory,
            &format!(r#""$ptrpress" run {arguments}"#),
            status,
            cause,
        )?;
    }
    Ok(())
}

/// The launcher and `--follow-exec` read whatever file they are given, and must only judge it.
fn damaged_programs(directory: &Path) -> Result<()> {
    let intact = fs::read(tree()?.program)?;
    let path = directory.join("program");
    let name = std::ffi::CString::new(path.as_os_str().as_encoded_bytes())?;
    let mut rng = fastrand::Rng::with_seed(seed());
    let (rounds, mut refused) = (setting("PTRPRESS_DAMAGED", 5000), 0);
    for _ in 0..rounds {
        let mut bytes = intact.clone();
        for _ in 0..rng.usize(1..12) {
            // Half of the damage goes to the headers.
            let end = if rng.bool() { 1024 } else { bytes.len() - 8 };
            let at = rng.usize(..end) & !3;
            let extremes = [0, !0, !7, 1 << 63, rng.u64(..) >> rng.u32(..64)];
            let value = extremes[rng.usize(..extremes.len())].to_le_bytes();
            let len = 1 << rng.usize(..4);
            bytes[at..at + len].copy_from_slice(&value[..len]);
        }
        if rng.u8(..8) == 0 {
            bytes.truncate(rng.usize(..bytes.len()) >> rng.u32(..12));
        }
        fs::write(&path, bytes)?;
        refused += usize::from(runtime::program::check(&name).is_err());
        // As a preload, the file is read to see whether it is an allocator.
        runtime::config::Config::default().environment(name.as_bytes());
    }
    ensure!((1..rounds).contains(&refused), "{refused} were refused");

    ensure!(runtime::program::check(c"/dev/null").is_err());
    fs::write(&path, format!("#!{}\n", path.display()))?;
    ensure!(runtime::program::check(&name).is_err(), "a loop of scripts");
    Ok(())
}

/// The program runs unchanged with one line that names `cause`, and `--strict` refuses it.
fn cannot_be_helped(directory: &Path, cause: &str) -> Result<()> {
    let job = Job::new(directory.join("program"), "20000");
    let outcome = check(directory, &job, &words(OPTIONS), &Fate::Untouched.into())?;
    let notice = outcome.errors().replace(&*directory.to_string_lossy(), "");
    ensure!(
        notice.contains(cause),
        "expected {cause:?}: {}",
        outcome.describe()
    );
    fails(
        directory,
        r#""$ptrpress" run --strict -- ./program 10"#,
        125,
        cause,
    )?;
    succeeds(directory, r#""$ptrpress" run --strict -- "$tree" 10"#).map(drop)
}

fn compile_tree(directory: &Path, flags: &str) -> Result<()> {
    let source = repository().join("samples/tree.c");
    Build::new(Family::Gcc, 2, flags == "-static-pie").compile(
        &source,
        &words(flags),
        &directory.join("program"),
    )
}

fn static_program(directory: &Path) -> Result<()> {
    for flag in ["-static", "-static-pie"] {
        compile_tree(directory, flag)?;
        cannot_be_helped(directory, "static")?;
    }
    Ok(())
}

fn program_of_32_bits(directory: &Path) -> Result<()> {
    compile_tree(directory, "-m32").context(Skip::NotInstalled("gcc-multilib".into()))?;
    if !shell(directory, "./program 1")?.status.success() {
        bail!(Skip::Unsupported(
            "the kernel runs no 32-bit programs".into()
        ));
    }
    cannot_be_helped(directory, "32-bit")
}

fn setuid_program(directory: &Path) -> Result<()> {
    if fs::metadata(directory)?.uid() != 0 {
        bail!(Skip::Unsupported(
            "only root can give a file to another user".into()
        ));
    }
    succeeds(
        directory,
        r#"cp "$tree" program && chown nobody program && chmod u+s program"#,
    )?;
    cannot_be_helped(directory, "setuid")
}
