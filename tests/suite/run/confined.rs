//! What `run` and a rewritten file need of the system, and what they leave of it.

use crate::harness::check::{Fate, check};
use crate::harness::compile::Build;
use crate::harness::launch::{Job, ptrpress};
use crate::harness::{installed, repository, tests, words};
use crate::samples::{OPTIONS, tree};
use crate::script::{quietly, shell, succeeds};
use anyhow::{Context, Result, ensure};
use goblin::elf::Elf;
use libtest_mimic::Trial;
use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

pub fn tests() -> Vec<Trial> {
    tests![
        "run",
        listed_calls_are_in_system_service,
        listed_calls_suffice,
        needs_only_glibc_2_34,
        leaves_unused_code_on_disk,
        runs_under_valgrind,
        runs_unchanged_without_room,
        dies_as_the_first_process,
        says_once_that_it_cannot_write
    ]
}

/// The part of `systemd-analyze syscall-filter @system-service` in systemd 252 that is of any use
/// here. None of it is in `@privileged` or `@resources`, which units often take out again.
const SYSTEM_SERVICE: &str =
    "access arch_prctl brk clock_gettime clone close execve exit exit_group
    fcntl fgetxattr fsync getegid geteuid getgid getuid renameat ftruncate futex get_robust_list getcwd getpid getrandom getrusage gettid
    lseek madvise membarrier memfd_create mkdir mlock2 mmap mprotect mremap msync munlock munmap
    newfstatat openat prctl pread64 prlimit64 read readlink rename rseq rt_sigaction rt_sigpending
    rt_sigprocmask rt_sigreturn rt_tgsigqueueinfo sched_getaffinity set_robust_list set_tid_address
    sigaltstack statx tgkill unlink write";
/// What glibc needs to start and end any program, and what the cases below call themselves.
const PROGRAMS_OWN: &str =
    "access arch_prctl exit_group fstat read rseq set_robust_list set_tid_address
    clone3 dup getpgid getppid ioctl lseek mincore pipe2 rt_sigtimedwait setitimer vfork wait4";

/// The names in the rows of the manual's table of system calls.
fn listed_calls() -> Result<BTreeSet<String>> {
    let manual = fs::read_to_string(repository().join("docs/hardening.md"))?;
    let section = manual
        .split("\n## ")
        .find(|it| it.starts_with("System calls"));
    let rows = section
        .context("no such section")?
        .lines()
        .filter(|it| it.starts_with('|'));
    let cells = rows.filter_map(|row| row.split('|').nth(2));
    Ok(cells
        .flat_map(|it| it.split('`').skip(1).step_by(2))
        .map(String::from)
        .collect())
}

fn listed_calls_are_in_system_service(_: &Path) -> Result<()> {
    let (listed, allowed) = (listed_calls()?, words(SYSTEM_SERVICE));
    let outside: Vec<_> = listed.iter().filter(|it| !allowed.contains(it)).collect();
    ensure!(listed.len() > 20 && outside.is_empty(), "{outside:?}");
    Ok(())
}

fn listed_calls_suffice(directory: &Path) -> Result<()> {
    let mut names = listed_calls()?;
    names.extend(words(PROGRAMS_OWN));
    let macros: Vec<_> = names.iter().map(|name| format!("SYS_{name}")).collect();
    let expand = format!("echo {} | cpp -P -include sys/syscall.h", macros.join(","));
    let numbers = quietly(directory, &expand)?.replace(char::is_whitespace, "");
    for (case, fate) in [
        ("values/foreign_pointers", Fate::AnyPool),
        ("kernel/first_call_in_new_task", Fate::Compressed),
        ("kernel/futex_that_moves", Fate::Widened),
        ("kernel/ioctl_populates_nothing", Fate::Compressed),
        ("processes/no_free_descriptor", Fate::Compressed),
        ("signals/blocked_sigsys", Fate::Compressed),
        ("signals/interrupted_address", Fate::Compressed),
        ("limits/data", Fate::Wide),
    ] {
        let source = repository().join(format!("tests/cases/{case}.c"));
        let mut job = Job::new(Build::USUAL.cached(&source, &[], "case")?, "");
        job.environment
            .push(format!("XDG_CACHE_HOME={}", directory.display()));
        for (way, rewritten) in [("", false), ("", true), ("no-dispatch", false)] {
            (job.confinement, job.rewritten) =
                (words(&format!("{way} allow={numbers}")), rewritten);
            let runs = directory.join(format!("{case}-{way}-{rewritten}"));
            check(&runs, &job, &words(OPTIONS), &fate.into()).context(case)?;
        }
    }
    Ok(())
}

/// A rewritten file takes the runtime to other machines, and users copy the binary too.
fn needs_only_glibc_2_34(directory: &Path) -> Result<()> {
    let extract = r#""$ptrpress" rewrite "$tree" -o out; objcopy --dump-section .ptrpress.runtime=runtime out copy"#;
    quietly(directory, extract)?;
    for path in [directory.join("runtime"), ptrpress().into()] {
        let bytes = fs::read(&path)?;
        let elf = Elf::parse(&bytes)?;
        let mut minors: Vec<u32> = Vec::new();
        for needed in elf.verneed.iter().flatten() {
            let names = needed
                .iter()
                .filter_map(|it| elf.dynstrtab.get_at(it.vna_name));
            let versions = names.filter_map(|it| it.strip_prefix("GLIBC_2.")?.split('.').next());
            minors.extend(versions.filter_map(|it| it.parse::<u32>().ok()));
        }
        ensure!(minors.iter().max() == Some(&34), "{path:?}: {minors:?}");
    }
    Ok(())
}

/// 16 MiB of code, with the two bytes of `syscall` inside instructions, and 4 MiB of names.
const UNUSED_LIBRARY: &str = r#"
    .macro function
    .globl NAME\@; NAME\@: .cfi_startproc; mov $0x050f, %eax; .fill 4000, 1, 0x90; ret; .cfi_endproc
    .endm
    .rept 4096; function; .endr
    .section .note.GNU-stack, "", @progbits
"#;
const RESIDENT: &str = r#"
#include "case.h"
int main(void) {
    build(NULL);
    char line[4096];
    long total = 0, kib, is_library = 0;
    for (FILE *file = fopen("/proc/self/smaps", "r"); fgets(line, sizeof line, file);)
        if (strchr(line, '-')) is_library = !!strstr(line, "libunused");
        else if (is_library && sscanf(line, "Rss: %ld", &kib) == 1) total += kib;
    fprintf(fopen("resident", "w"), "%ld", total);
    report("end");
}
"#;

fn leaves_unused_code_on_disk(directory: &Path) -> Result<()> {
    fs::write(
        directory.join("unused.s"),
        UNUSED_LIBRARY.replace("NAME", &"n".repeat(1024)),
    )?;
    fs::write(directory.join("program.c"), RESIDENT)?;
    quietly(directory, "gcc -shared -s unused.s -o libunused.so")?;
    let (program, library) = (directory.join("program"), directory.join("libunused.so"));
    let flags = ["-Wl,--no-as-needed".into(), library.display().to_string()];
    Build::USUAL.compile(&directory.join("program.c"), &flags, &program)?;
    for way in ["no-new-privs", "no-dispatch"] {
        let (mut job, runs) = (Job::new(program.clone(), ""), directory.join(way));
        job.confinement = words(way);
        check(&runs, &job, &words(OPTIONS), &Fate::Compressed.into())?;
        let kib = |run: &str| {
            anyhow::Ok(fs::read_to_string(runs.join(run).join("resident"))?.parse::<u64>()?)
        };
        let (native, ours) = (kib("native")?, kib("ptrpress")?);
        ensure!(
            native > 0 && ours <= native + 2048,
            "{way}: {ours} KiB, and natively {native}"
        );
    }
    Ok(())
}

/// Each script must print what the sample does, and say that it runs unchanged for that cause.
fn runs_unchanged(directory: &Path, scripts: &[(&str, &str)]) -> Result<()> {
    quietly(directory, r#""$ptrpress" rewrite "$tree" -o out"#)?;
    let native = quietly(directory, r#""$tree" 2000"#)?;
    for (script, cause) in scripts {
        let outcome = succeeds(directory, &format!("{script} 2000"))?;
        let notice = outcome.errors();
        let is_named =
            notice.lines().count() == 1 && notice.contains("unchanged") && notice.contains(cause);
        ensure!(
            outcome.output() == native && is_named,
            "{}",
            outcome.describe()
        );
    }
    Ok(())
}

fn runs_under_valgrind(directory: &Path) -> Result<()> {
    installed("valgrind")?;
    runs_unchanged(
        directory,
        &[
            (
                r#"valgrind -q --tool=none "$ptrpress" run "$tree""#,
                "valgrind",
            ),
            (
                r#"valgrind -q --trace-children=yes "$ptrpress" run "$tree""#,
                "valgrind",
            ),
            ("valgrind -q --tool=none ./out", "valgrind"),
            ("valgrind -q ./out", "valgrind"),
        ],
    )
}

fn runs_unchanged_without_room(directory: &Path) -> Result<()> {
    runs_unchanged(
        directory,
        &[
            (
                r#"prlimit --nofile=4 "$ptrpress" run "$tree""#,
                "descriptor",
            ),
            ("prlimit --nofile=4 ./out", "descriptor"),
            (
                r#"prlimit --data=4000000 "$ptrpress" run "$tree""#,
                "ulimit -d",
            ),
            ("prlimit --data=4000000 ./out", "32 MiB"),
            (
                r#"prlimit --as=30000000 "$ptrpress" run "$tree""#,
                "ulimit -v",
            ),
            (
                r#""$ptrpress" run /lib64/ld-linux-x86-64.so.2 "$tree""#,
                "dynamic loader",
            ),
        ],
    )
}

/// A filter that the process inherits refuses what an expansion needs, so the runtime has to give up.
fn dies_as_the_first_process(directory: &Path) -> Result<()> {
    let source = repository().join("tests/cases/processes/mutex_in_node.c");
    let mut job = Job::new(Build::USUAL.cached(&source, &[], "mutex")?, "");
    job.confinement = words("pid-1 no-mremap");
    let native = job.natively(&directory.join("native"))?;
    ensure!(
        native.status.success(),
        crate::harness::Skip::Unsupported(native.output())
    );
    let outcome = job.under_ptrpress(&directory.join("ptrpress"), &words(OPTIONS))?;
    let is_dead =
        outcome.status.code().is_none() && outcome.errors().starts_with("ptrpress: out of memory");
    ensure!(is_dead, "{}", outcome.describe());
    Ok(())
}

fn says_once_that_it_cannot_write(directory: &Path) -> Result<()> {
    let program = tree()?.program;
    let script = format!(
        r#""$ptrpress" run {OPTIONS} --stats /dev/full -- {} 20000"#,
        program.display()
    );
    let outcome = shell(directory, &script)?;
    let is_once = outcome.errors() == "ptrpress: cannot write \"/dev/full\"\n";
    ensure!(
        outcome.status.success() && is_once,
        "{}",
        outcome.describe()
    );
    Ok(())
}
