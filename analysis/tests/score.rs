//! Scores the graphs of stripped builds against the DWARF of the same builds.
//! Run with `--nocapture` to see the figures and each miss.

mod support;

use std::fs;
use std::path::{Path, PathBuf};

use object::Object;
use support::dwarf::node_types;
use support::score::Score;
use support::{LEVELS, analyze, build, compilers, have};

fn score(sources: &[PathBuf]) -> Score {
    let mut score = Score::default();
    for source in sources {
        for compiler in compilers() {
            for level in LEVELS {
                let build = build(source, compiler, level);
                let label = format!("{compiler} {level} {}", source.display());
                let mut types = node_types(&build.with_dwarf, None);
                types.retain(|it| !it.is_inside);
                assert!(!types.is_empty(), "{label} has no node type");
                for miss in score.add(&types, &analyze(&build.stripped)) {
                    println!("{label}: {miss}");
                }
            }
        }
    }
    score
}

fn samples(extension: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir("../samples")
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let mut paths: Vec<_> = paths
        .filter(|it| it.extension().is_some_and(|it| it == extension))
        .collect();
    // One has no linked type, and the other never passes its nodes' size to malloc.
    paths.retain(|it| !it.ends_with("vector.cpp") && !it.ends_with("bump.c"));
    // It has a test of its own.
    paths.retain(|it| !it.ends_with("interpreter.cpp"));
    paths.sort();
    paths
}

#[test]
fn c_samples() {
    assert!(score(&samples("c")).percent("C samples") >= 90);
}

#[test]
fn cpp_samples() {
    assert!(score(&samples("cpp")).percent("C++ samples") >= 90);
}

/// Three of its classes have one size and meet in one field. So they are one node, which has the pointers of all.
#[test]
fn classes_of_one_size() {
    let score = score(&["../samples/interpreter.cpp".into()]);
    assert!(score.percent("classes of one size") >= 70 && score.recall() >= 90);
}

#[test]
fn textbook_structures() {
    assert!(score(&["tests/programs/textbook.c".into()]).percent("textbook structures") >= 90);
}

#[test]
fn a_library_without_its_caller() {
    for compiler in compilers() {
        for level in ["-O1", "-O2", "-O3"] {
            let flags = format!("{level} -shared -fPIC");
            let build = build("tests/programs/library.c".as_ref(), compiler, &flags);
            let mut types = node_types(&build.with_dwarf, None);
            types.retain(|it| !it.is_inside);
            let misses = Score::default().add(&types, &analyze(&build.stripped));
            assert!(
                types.len() == 5 && misses.is_empty(),
                "{compiler} {level}: {misses:?}"
            );
        }
    }
}

/// The linking code here is other people's: glibc's `sys/queue.h`, uthash and utlist.
#[test]
fn header_only_libraries() {
    let mut names = vec!["queue.c"];
    names.extend(
        ["uthash.c", "utlist.c"]
            .into_iter()
            .filter(|_| have("/usr/include/uthash.h")),
    );
    let sources: Vec<_> = names
        .iter()
        .map(|it| Path::new("tests/programs").join(it))
        .collect();
    assert!(score(&sources).percent("header-only libraries") >= 80);
}

/// Every ELF file under `folder`.
fn elf_files(folder: &Path, found: &mut Vec<PathBuf>) {
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let kind = entry.file_type().unwrap();
        if kind.is_dir() {
            elf_files(&entry.path(), found);
        } else if kind.is_file() && fs::read(entry.path()).unwrap().starts_with(b"\x7fELF") {
            found.push(entry.path());
        }
    }
}

fn decompressed(debug: &Path) -> Vec<u8> {
    let plain = tempfile::NamedTempFile::new().unwrap();
    let mut objcopy = std::process::Command::new("objcopy");
    objcopy
        .arg("--decompress-debug-sections")
        .args([debug, plain.path()]);
    assert!(objcopy.status().unwrap().success());
    fs::read(plain).unwrap()
}

#[test]
#[ignore = "needs Debian packages and their debug packages unpacked in the folder PTRPRESS_SCORE"]
fn debian_packages() {
    let root = PathBuf::from(std::env::var_os("PTRPRESS_SCORE").unwrap());
    let debug_root = root.join("usr/lib/debug");
    let mut paths = Vec::new();
    elf_files(&root, &mut paths);
    paths.retain(|path| !path.starts_with(&debug_root));
    paths.sort();
    let mut total = Score::default();
    for path in paths {
        let file = fs::read(&path).unwrap();
        let Some(id) = object::File::parse(&*file).unwrap().build_id().unwrap() else {
            continue;
        };
        let id: String = id.iter().map(|byte| format!("{byte:02x}")).collect();
        let by_id = format!(".build-id/{}/{}.debug", &id[..2], &id[2..]);
        let places =
            [by_id.as_ref(), path.strip_prefix(&root).unwrap()].map(|it| debug_root.join(it));
        let Some(debug) = places
            .iter()
            .find(|it| it.exists())
            .map(|it| decompressed(it))
        else {
            continue;
        };
        let link = object::File::parse(&*debug)
            .unwrap()
            .gnu_debugaltlink()
            .unwrap();
        let supplement =
            link.map(|it| decompressed(&root.join(&str::from_utf8(it.0).unwrap()[1..])));
        let mut types = node_types(&debug, supplement.as_deref());
        types.retain(|it| it.is_allocated);
        if types.is_empty() {
            continue;
        }
        let (name, before) = (path.file_name().unwrap().to_string_lossy(), total.exact);
        for miss in total.add(&types, &analyze(&file)) {
            println!("  missed {miss}");
        }
        println!("{name}: {} of {}", total.exact - before, types.len());
    }
    total.percent("Debian's packages");
}
