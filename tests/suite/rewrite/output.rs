//! A rewritten file: as tools read it, as it sees itself, and as it runs.

use super::{
    compile, remove_section_headers, rewrite_tree, runs_its_own_code, sample, stats_of_tree,
};
use crate::harness::check::{Fate, check, stats_of};
use crate::harness::compile::{Build, Family};
use crate::harness::launch::Job;
use crate::harness::stats::{State, Stats};
use crate::harness::{installed, test, tests};
use crate::samples::OPTIONS;
use crate::script::{quietly, shell};
use anyhow::{Context, Result, ensure};
use goblin::elf::{Elf, program_header as segment};
use libtest_mimic::Trial;
use std::fs;
use std::path::Path;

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
        "rewrite",
        tools_read_the_output,
        stored_code_allocates_in_line,
        stored_code_follows_switches_and_checks_calls,
        stores_little_code,
        gdb_runs_the_output,
        looks_like_the_original_from_inside,
        follows_origin,
        stats_and_disable,
        keeps_its_sites_when_renamed,
        waits_for_the_threshold,
        runs_without_the_runtime
    ];
    for (name, flags) in LINKINGS {
        for pie in [true, false] {
            let name = format!(
                "rewrite::linked::{name}::{}",
                if pie { "pie" } else { "nopie" }
            );
            tests.push(test(name.replace("linked", "edited"), move |directory| {
                edited(directory, flags, pie)
            }));
            tests.push(test(name, move |directory| linked(directory, flags, pie)));
        }
    }
    for name in ["hash", "lists", "mst", "octree", "threads", "tree"] {
        let body = move |directory: &Path| emits_nothing(directory, name);
        tests.push(test(format!("rewrite::emits_nothing::{name}"), body));
    }
    tests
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

/// `emits_nothing` runs that code.
fn stored_code_allocates_in_line(directory: &Path) -> Result<()> {
    fs::copy(sample("lists", Build::USUAL, "")?, directory.join("lists"))?;
    for (options, in_line) in [("", true), ("--disable-pass allocation", false)] {
        let rewrite = format!(r#""$ptrpress" rewrite {options} lists -o out"#);
        quietly(directory, &rewrite)?;
        let listing = quietly(directory, "objdump -dj .ptrpress.hot out")?;
        // The sample has no `tzcnt` of its own; `malloc`'s fast path finds a free object with one.
        ensure!(listing.contains("\ttzcnt ") == in_line, "{options}");
    }
    Ok(())
}

/// With an argument, it ends by calling a function that the DS Graph cannot know of.
const TRANSFERS: &str = r#"
#include <stdio.h>
#include <stdlib.h>
struct step { struct step *next; long (*run)(struct step *); int kind, value; };
static long twice(struct step *step) { return 2 * step->value; }
static long kind(struct step *step) { return step->kind; }
static long square(struct step *step) { return (long)step->value * step->value; }
static volatile long hidden;
__attribute__((noinline)) static long walk(struct step *step) {
    long sum = 0;
    for (; step; step = step->next) {
        switch (step->kind) {
        case 0: sum += step->value; break;
        case 1: sum ^= step->value; break;
        case 2: sum -= 3 * step->value; break;
        case 3: sum += 7 * step->value; break;
        case 4: sum = sum / 2 + step->value; break;
        case 5: sum |= step->value; break;
        }
        sum += step->run(step);
    }
    return sum;
}
int main(int count, char **words) {
    struct step *first = NULL;
    for (int i = 0; i < 50000; i++) {
        struct step *step = malloc(sizeof *step);
        *step = (struct step){first, rand() % 2 ? twice : kind, rand() % 6, rand()};
        first = step;
    }
    printf("%ld\n", walk(first));
    hidden = -(long)square;
    if (count > 1) first->next->run = (void *)-hidden, printf("%ld\n", walk(first));
}
"#;

fn stored_code_follows_switches_and_checks_calls(directory: &Path) -> Result<()> {
    compile(directory, TRANSFERS, "", "in")?;
    let mut listings = Vec::new();
    for disabled in [
        "--disable-pass jump-tables",
        "--disable-pass indirect-calls",
        "",
    ] {
        let script = format!(
            r#""$ptrpress" rewrite --mode static {disabled} in -o out >/dev/null; objdump -d out"#
        );
        listings.push(quietly(directory, &script)?);
    }
    ensure!(
        listings[0] != listings[2] && listings[1] != listings[2],
        "a pass does nothing"
    );
    for (argument, is_foreseen) in [("", true), ("more", false)] {
        let script = format!(
            "PTRPRESS_STATS=stats.json ./out {argument} > ours; ./in {argument} | cmp - ours"
        );
        quietly(directory, &script)?;
        let stats = Stats::read(&directory.join("stats.json"))?;
        ensure!(stats.largest()?.state == State::Compressed, "{stats:?}");
        ensure!((stats.functions_emitted == 0) == is_foreseen, "{stats:?}");
    }
    Ok(())
}

fn gdb_runs_the_output(directory: &Path) -> Result<()> {
    installed("gdb")?;
    let source = "#include <stdio.h>\nint main(int count, char **words) { puts(words[1]); }";
    fs::write(directory.join("in.c"), source)?;
    let script = r#"set -e; gcc -g in.c -o in; "$ptrpress" rewrite in -o out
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
        "$ptrpress" rewrite in -o moved/out 2>/dev/null; PTRPRESS_STATS=stats.json moved/out; test -s stats.json"#;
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
        ("ulimit -f 100 && ./out 20000", "running unchanged"),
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

/// patchelf's edits, before and after rewriting, take effect and keep the stored code in use.
fn edited(directory: &Path, flags: &str, pie: bool) -> Result<()> {
    installed("patchelf")?;
    fs::copy(
        sample("tree", Build::new(Family::Gcc, 1, pie), flags)?,
        directory.join("in"),
    )?;
    let marker = r#"#include <stdio.h>
        __attribute__((destructor)) void mark(void) { char line[4096]; FILE *marks = fopen("marks", "w");
            for (FILE *maps = fopen("/proc/self/maps", "r"); fgets(line, sizeof line, maps);) fputs(line, marks); }"#;
    compile(directory, marker, "-shared", "libmarker.so")?;
    let rewrite = format!(r#""$ptrpress" rewrite {OPTIONS} in -o out"#);
    quietly(
        directory,
        &format!(
            "mkdir lib; mv libmarker.so lib; cp /lib64/ld-linux-x86-64.so.2 lib/another-loader; {rewrite}"
        ),
    )?;
    for edit in [
        "patchelf --set-rpath '$ORIGIN/lib' out",
        "patchelf --add-needed libmarker.so out",
        r#"patchelf --set-interpreter "$PWD/lib/another-loader" out"#,
        "patchelf --shrink-rpath out",
    ] {
        quietly(directory, edit)?;
        runs_its_own_code(directory, "out").context(edit)?;
    }
    let marks = fs::read_to_string(directory.join("marks"))?;
    ensure!(marks.contains("another-loader"), "{marks}");
    for script in [
        format!("patchelf --set-rpath /nowhere in; {rewrite}"),
        "strip out 2>/dev/null; patchelf --set-rpath /no/where/either out".into(),
    ] {
        quietly(directory, &script)?;
        runs_its_own_code(directory, "out").context(script)?;
    }
    Ok(())
}

fn stores_little_code(directory: &Path) -> Result<()> {
    for (name, most) in [
        ("hash", 200_000),
        ("mst", 200_000),
        ("octree", 200_000),
        ("rbtree", 200_000),
        ("threads", 200_000),
        // gcc unrolls its recursion, so that one copy of each access is more than the others' limit.
        ("tree", 400_000),
    ] {
        let input = sample(name, Build::USUAL, "")?;
        quietly(
            directory,
            &format!(r#""$ptrpress" rewrite {} -o out"#, input.display()),
        )?;
        let file = fs::read(directory.join("out"))?;
        let elf = goblin::elf::Elf::parse(&file)?;
        let code = elf.section_headers.iter().filter(|it| {
            matches!(
                elf.shdr_strtab.get_at(it.sh_name),
                Some(".ptrpress.hot" | ".ptrpress.cold")
            )
        });
        let bytes: u64 = code.map(|it| it.sh_size).sum();
        ensure!(
            (1..most).contains(&bytes),
            "{name} has {bytes} bytes of code"
        );
    }
    Ok(())
}

fn emits_nothing(directory: &Path, name: &str) -> Result<()> {
    let job = Job::new(sample(name, Build::USUAL, "")?, "300000").rewritten();
    let stats = stats_of(&check(directory, &job, &[], &Fate::AnyPool.into())?)?;
    ensure!(stats.functions_emitted == 0, "{stats:?}");
    Ok(())
}
