//! `ptrpress rewrite` as a command, and its output as a file. The samples and cases also run as
//! rewritten files, from their own modules.

mod programs;

use crate::harness::check::{Fate, check, stats_of};
use crate::harness::compile::{Build, Family};
use crate::harness::launch::{Job, Outcome, execute, ptrpress};
use crate::harness::stats::{State, Stats};
use crate::harness::{installed, repository, test, words};
use crate::samples::{OPTIONS, tree};
use anyhow::{Context, Result, ensure};
use goblin::elf::{Elf, program_header as segment};
use libtest_mimic::Trial;
use std::fs;
use std::path::{Path, PathBuf};

macro_rules! tests {
    ($($name:ident),* $(,)?) => {
        vec![$(test(concat!("rewrite::", stringify!($name)).into(), $name)),*]
    };
}

const LINKINGS: [(&str, &str); 6] = [
    ("bfd", "-fuse-ld=bfd"),
    ("bfd_one_segment", "-fuse-ld=bfd -Wl,-z,noseparate-code"),
    ("gold", "-fuse-ld=gold"),
    ("lld", "-fuse-ld=lld"),
    (
        "relr_and_full_relro",
        "-Wl,-z,pack-relative-relocs,-z,relro,-z,now",
    ),
    ("huge_alignment", "-Wl,-z,max-page-size=0x200000"),
];

pub fn tests() -> Vec<Trial> {
    let mut tests = tests![
        prints_an_account,
        is_deterministic_and_leaves_the_input,
        tools_read_the_output,
        gdb_runs_the_output,
        looks_like_the_original_from_inside,
        follows_origin,
        stats_and_disable,
        keeps_its_sites_when_renamed,
        waits_for_the_threshold,
        runs_without_the_runtime,
        takes_a_plan_from_a_small_run,
        survives_a_wrong_plan,
        bakes_options_in,
        refuses_with_the_cause,
        refuses_damage_without_a_panic,
    ];
    for (name, flags) in LINKINGS {
        for pie in [true, false] {
            let name = format!(
                "rewrite::linked::{name}::{}",
                if pie { "pie" } else { "nopie" }
            );
            tests.push(test(name, move |directory| linked(directory, flags, pie)));
        }
    }
    for name in ["hash", "lists", "mst", "octree", "rbtree", "tree"] {
        let body = move |directory: &Path| emits_nothing(directory, name);
        tests.push(test(format!("rewrite::emits_nothing::{name}"), body));
    }
    tests.extend(programs::tests());
    tests
}

fn sample(name: &str, build: Build, flags: &str) -> Result<PathBuf> {
    let source = repository().join(format!("samples/{name}.c"));
    build.cached(&source, &words(&format!("-lm {flags}")), name)
}

/// Runs a shell script in which `$ptrpress` is the binary and `$tree` is a sample's.
fn shell(directory: &Path, script: &str) -> Result<Outcome> {
    let binary = format!("ptrpress={}", ptrpress());
    let tree = format!("tree={}", tree()?.program.display());
    execute(directory, &["env", &binary, &tree, "sh", "-ec", script])
}

/// What the script printed, if it succeeded without a word on stderr.
fn quietly(directory: &Path, script: &str) -> Result<String> {
    let outcome = shell(directory, script)?;
    let is_quiet = outcome.status.success() && outcome.stderr.is_empty();
    ensure!(is_quiet, "{}", outcome.describe());
    Ok(outcome.output())
}

/// Rewrites the tree sample as `./out`.
fn rewrite_tree(directory: &Path, options: &str) -> Result<String> {
    quietly(
        directory,
        &format!(r#""$ptrpress" rewrite {options} "$tree" -o out"#),
    )
}

/// The stats of a rewritten tree sample, which must print what the original does.
fn stats_of_tree(directory: &Path, file: &str) -> Result<Stats> {
    let script = format!(
        r#"rm -f stats.json; env -i PTRPRESS_STATS=stats.json ./{file} 20000 > ours
        "$tree" 20000 | cmp - ours"#
    );
    quietly(directory, &script)?;
    Stats::read(&directory.join("stats.json"))
}

fn runs_its_own_code(directory: &Path, file: &str) -> Result<()> {
    let stats = stats_of_tree(directory, file)?;
    let is_ahead = stats.largest()?.state == State::Compressed && stats.functions_emitted == 0;
    ensure!(is_ahead, "{file}: {stats:?}");
    Ok(())
}

fn compile(directory: &Path, source: &str, flags: &str, output: &str) -> Result<()> {
    let path = directory.join(format!("{output}.c"));
    fs::write(&path, source)?;
    Build::USUAL.compile(&path, &words(flags), &directory.join(output))
}

fn prints_an_account(directory: &Path) -> Result<()> {
    let tsort = installed("tsort")?;
    let script = format!(r#""$ptrpress" rewrite {} -o out"#, tsort.display());
    let account = quietly(directory, &script)?;
    for part in [
        "objects of 16 bytes (16 wide) -> records of 8, from tsort+0x",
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

fn tools_read_the_output(directory: &Path) -> Result<()> {
    rewrite_tree(directory, "")?;
    quietly(directory, "readelf -aW out; objdump -x out")?;
    for section in ["hot", "cold", "start"] {
        let listing = quietly(directory, &format!("objdump -dj .ptrpress.{section} out"))?;
        let is_code = listing.lines().count() > 100 && listing.contains("\tjmp ");
        // The stub ends in its strings.
        ensure!(
            is_code && (section == "start" || !listing.contains("(bad)")),
            "{section}"
        );
    }
    let bytes = fs::read(directory.join("out"))?;
    let elf = Elf::parse(&bytes)?;
    ensure!(elf.libraries.contains(&"libc.so.6"), "{:?}", elf.libraries);
    let headers = &elf.program_headers;
    let stack = headers.iter().find(|it| it.p_type == segment::PT_GNU_STACK);
    ensure!(!stack.context("no PT_GNU_STACK")?.is_executable());
    ensure!(!headers.iter().any(|it| it.is_write() && it.is_executable()));
    Ok(())
}

fn gdb_runs_the_output(directory: &Path) -> Result<()> {
    installed("gdb")?;
    let source = "#include <stdio.h>\nint main(int count, char **words) { puts(words[1]); }";
    fs::write(directory.join("in.c"), source)?;
    let script = r#"gcc -g in.c -o in; "$ptrpress" rewrite in -o out
        gdb -nx -batch -ex 'break main' -ex 'run hello' -ex 'print count' -ex continue ./out"#;
    let outcome = shell(directory, script)?;
    for part in ["$1 = 2\n", "hello\n", "exited normally"] {
        ensure!(outcome.output().contains(part), "{}", outcome.describe());
    }
    Ok(())
}

/// Prints what a program can see of how it was started, and checks its mappings while compressed.
const INSIDE: &str = r#"
#include "witness.h"
#include <link.h>
#include <sys/auxv.h>
extern char _start[];
static void show(const char *path) {
    FILE *file = fopen(path, "r");
    for (int byte; (byte = getc(file)) != EOF;) putchar(byte ? byte : '|');
    fclose(file);
}
struct link { struct link *next; };
int main(int count, char **words, char **environment) {
    char line[4096] = "", permissions[5];
    if (count > 2) return printf("%p\n", (void *)main) < 0;
    CHECK(readlink("/proc/self/exe", line, sizeof line) > 0);
    printf("%s %s %s %d\n", words[0], line, (char *)getauxval(AT_EXECFN), dup(0));
    for (; *environment; environment++) puts(*environment);
    ElfW(auxv_t) *pair = (void *)(environment + 1);
    while (pair->a_type != AT_NULL && pair->a_type != AT_ENTRY) pair++;
    CHECK(pair->a_un.a_val == (uintptr_t)_start && getauxval(AT_BASE) == _r_debug.r_ldbase);
    show("/proc/self/cmdline"), show("/proc/self/environ"), show("/proc/self/comm");
    struct link *head = NULL;
    for (int i = 0; i < 50000; i++) {
        struct link *link = malloc(sizeof *link);
        link->next = head, head = link;
    }
    witness(OPAQUE(head), "built");
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fscanf(maps, "%*s %4s%*[^\n]", permissions) == 1)
        CHECK(permissions[1] != 'w' || permissions[2] != 'x');
}
"#;

fn looks_like_the_original_from_inside(directory: &Path) -> Result<()> {
    compile(directory, INSIDE, "", "in")?;
    quietly(
        directory,
        &format!(r#""$ptrpress" rewrite {OPTIONS} in -o out"#),
    )?;
    for variables in ["", "A=1 LD_PRELOAD=libm.so.6 B="] {
        let run = |file| {
            let script = format!("rm -f it witness; cp {file} it; env -i {variables} ./it 'a b'");
            quietly(directory, &script)
        };
        let (native, ours) = (run("in")?, run("out")?);
        ensure!(ours == native, "{ours}\nand natively\n{native}");
        ensure!(fs::read(directory.join("witness"))? == b"compressed built\n");
    }
    let addresses = |file| {
        quietly(
            directory,
            &format!("for i in 1 2 3; do ./{file} a b; done | uniq | wc -l"),
        )
    };
    ensure!(addresses("out")? == addresses("in")?, "ASLR has changed");
    Ok(())
}

fn follows_origin(directory: &Path) -> Result<()> {
    compile(
        directory,
        "int seven(void) { return 7; }",
        "-shared -Wl,-soname,libseven.so",
        "libseven.so",
    )?;
    let flags = format!("{}/libseven.so -Wl,-rpath,$ORIGIN/lib", directory.display());
    let source = "int seven(void); int main(void) { return seven() - 7; }";
    compile(directory, source, &flags, "in")?;
    let script = r#"mkdir -p moved/lib; mv libseven.so moved/lib
        "$ptrpress" rewrite in -o moved/out; PTRPRESS_STATS=stats.json moved/out; test -s stats.json"#;
    quietly(directory, script).map(drop)
}

fn stats_and_disable(directory: &Path) -> Result<()> {
    rewrite_tree(directory, OPTIONS)?;
    for (value, disables) in [("1", true), ("yes", true), ("0", false), ("", false)] {
        let script = format!(
            r#"rm -f stats.json; PTRPRESS_DISABLE={value} PTRPRESS_STATS=stats.json ./out 20000 > ours
            "$tree" 20000 | cmp - ours"#
        );
        quietly(directory, &script)?;
        ensure!(
            directory.join("stats.json").exists() != disables,
            "{value:?}"
        );
    }
    Ok(())
}

fn keeps_its_sites_when_renamed(directory: &Path) -> Result<()> {
    rewrite_tree(directory, OPTIONS)?;
    runs_its_own_code(directory, "out")?;
    let stats = stats_of_tree(directory, "out")?;
    ensure!(
        stats.largest()?.sites[0].starts_with("tree+0x"),
        "{stats:?}"
    );
    Ok(())
}

fn waits_for_the_threshold(directory: &Path) -> Result<()> {
    rewrite_tree(directory, "")?;
    let stats = stats_of_tree(directory, "out")?;
    ensure!(
        stats.largest()?.reason.as_deref() == Some("below-threshold"),
        "{stats:?}"
    );
    Ok(())
}

fn runs_without_the_runtime(directory: &Path) -> Result<()> {
    rewrite_tree(directory, OPTIONS)?;
    let native = quietly(directory, r#""$tree" 20000"#)?;
    for (script, notice) in [
        ("ulimit -f 100; ./out 20000", "running unchanged"),
        (r#""$ptrpress" run ./out 20000"#, "already rewritten"),
        ("/lib64/ld-linux-x86-64.so.2 ./out 20000", ""),
    ] {
        let outcome = shell(directory, script)?;
        let is_right = outcome.output() == native && outcome.errors().contains(notice);
        ensure!(
            is_right && outcome.status.success(),
            "{}",
            outcome.describe()
        );
    }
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

fn remove_section_headers(file: &mut [u8]) {
    // e_shoff, and e_shnum with e_shstrndx.
    file[0x28..0x30].fill(0);
    file[0x3c..0x40].fill(0);
}

/// With and without section headers, and before and after `strip`.
fn linked(directory: &Path, flags: &str, pie: bool) -> Result<()> {
    let mut bytes = fs::read(sample("tree", Build::new(Family::Gcc, 1, pie), flags)?)?;
    for _ in 0..2 {
        fs::write(directory.join("in"), &bytes)?;
        let script = format!(
            r#"chmod +x in; "$ptrpress" rewrite {OPTIONS} in -o out
            strip out -o stripped; readelf -lSdW out stripped"#
        );
        quietly(directory, &script)?;
        Elf::parse(&fs::read(directory.join("out"))?)?;
        runs_its_own_code(directory, "out")?;
        runs_its_own_code(directory, "stripped")?;
        remove_section_headers(&mut bytes);
    }
    Ok(())
}

fn emits_nothing(directory: &Path, name: &str) -> Result<()> {
    let job = Job::new(sample(name, Build::USUAL, "")?, "300000").rewritten();
    let stats = stats_of(&check(directory, &job, &[], &Fate::AnyPool.into())?)?;
    ensure!(stats.functions_emitted == 0, "{stats:?}");
    Ok(())
}
