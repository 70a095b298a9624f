//! `ptrpress run` as a command: it becomes the program, and its options do what they say.

use crate::harness::check::{Fate, check, stats_of};
use crate::harness::compile::{Build, Family};
use crate::harness::launch::{Job, Outcome, execute, ptrpress};
use crate::harness::stats::{State, Stats};
use crate::harness::{Skip, installed, repository, setting, test, words};
use crate::samples::{OPTIONS, tree};
use anyhow::{Context, Result, bail, ensure};
use libtest_mimic::Trial;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};

macro_rules! tests {
    ($($name:ident),* $(,)?) => {
        pub fn tests() -> Vec<Trial> {
            vec![$(test(concat!("run::", stringify!($name)).into(), $name)),*]
        }
    };
}

tests![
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
    preloaded_allocators,
    damaged_programs,
    own_failures_exit_as_env_does,
    verbose_summary,
    stats_name_the_site,
    stats_are_written_by_the_launched_process,
    dump_code,
    exclude,
    pool_mode,
    cached_graph,
    threshold_spellings,
    small_heaps_stay_wide,
    children_run_natively,
    follow_exec,
    static_program,
    program_of_32_bits,
    setuid_program,
];

/// Runs a shell script in which `$ptrpress` is the binary and `$tree` is a sample's.
fn shell(directory: &Path, script: &str) -> Result<Outcome> {
    let binary = format!("ptrpress={}", ptrpress());
    let tree = format!("tree={}", tree()?.program.display());
    execute(directory, &["env", &binary, &tree, "sh", "-c", script])
}

fn succeeds(directory: &Path, script: &str) -> Result<Outcome> {
    let outcome = shell(directory, script)?;
    ensure!(outcome.status.success(), "{}", outcome.describe());
    Ok(outcome)
}

/// The script must do the same with `RUN` left out and with `ptrpress run --` in its place.
fn same_as_native(directory: &Path, script: &str) -> Result<()> {
    let native = succeeds(directory, &script.replace("RUN", ""))?;
    let ours = succeeds(
        directory,
        &script.replace("RUN", r#""$ptrpress" run --threshold 0 --"#),
    )?;
    let is_same = (&ours.stdout, &ours.stderr) == (&native.stdout, &native.stderr);
    ensure!(
        is_same && !native.stdout.is_empty(),
        "natively: {}\nunder ptrpress: {}",
        native.describe(),
        ours.describe()
    );
    Ok(())
}

/// The script must exit with `status`, print nothing on stdout, and name `cause` on stderr.
fn fails(directory: &Path, script: &str, status: i32, cause: &str) -> Result<()> {
    let outcome = shell(directory, script)?;
    ensure!(
        outcome.status.code() == Some(status)
            && outcome.stdout.is_empty()
            && outcome.errors().contains(cause),
        "expected status {status} and {cause:?}: {}",
        outcome.describe()
    );
    Ok(())
}

/// The stats of the sample under these options, whatever became of its pool.
fn tree_stats(directory: &Path, options: &str) -> Result<Stats> {
    let native = succeeds(directory, r#""$tree" 20000"#)?;
    let ours = succeeds(
        directory,
        &format!(r#""$ptrpress" run --stats stats.json {options} -- "$tree" 20000"#),
    )?;
    ensure!(
        ours.stdout == native.stdout && ours.stderr.is_empty(),
        "{}",
        ours.describe()
    );
    stats_of(&ours)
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

/// The launcher and `--follow-exec` read whatever file they are given, and must only judge it.
fn damaged_programs(directory: &Path) -> Result<()> {
    let intact = fs::read(tree()?.program)?;
    let path = directory.join("program");
    let name = std::ffi::CString::new(path.as_os_str().as_encoded_bytes())?;
    let mut rng = fastrand::Rng::with_seed(setting("PTRPRESS_SEED", 1));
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
        runtime::config::Config::default().environment(name.as_bytes());
    }
    ensure!((1..rounds).contains(&refused), "{refused} were refused");

    ensure!(runtime::program::check(c"/dev/null").is_err());
    fs::write(&path, format!("#!{}\n", path.display()))?;
    ensure!(runtime::program::check(&name).is_err(), "a loop of scripts");
    Ok(())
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
        ("--index-bits 24 -- echo ran", 125, "24"),
        ("--threshold lots -- echo ran", 125, "lots"),
        (
            "--threshold 99999999999999999999G -- echo ran",
            125,
            "99999999999999999999G",
        ),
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
    let (mut job, cache) = (tree()?, directory.join("cache"));
    job.environment
        .push(format!("XDG_CACHE_HOME={}", cache.display()));
    job.under_ptrpress(&directory.join("first"), &words("--mode static"))?;
    let entries: Vec<_> = fs::read_dir(cache.join("ptrpress"))?.collect::<Result<_, _>>()?;
    ensure!(entries.len() == 1, "the cache has {entries:?}");
    let expected = Fate::Compressed.into();
    check(&directory.join("intact"), &job, &words(OPTIONS), &expected)?;
    fs::write(entries[0].path(), "{\"version\":")?;
    check(&directory.join("damaged"), &job, &words(OPTIONS), &expected).map(drop)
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
    let native = succeeds(directory, child)?;
    let ours = succeeds(
        directory,
        &format!(r#""$ptrpress" run {OPTIONS} --stats stats {options} -- {child}"#),
    )?;
    ensure!(
        ours.stdout == native.stdout && ours.stderr.is_empty(),
        "{}",
        ours.describe()
    );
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
