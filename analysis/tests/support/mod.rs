//! Builds and analyses the tests' programs.
#![allow(dead_code)] // Each test file uses its own part.

pub mod dwarf;
pub mod score;

use std::fs;
use std::path::Path;
use std::process::Command;

use lifter::Program;
use ptrpress_analysis::dsa;
use ptrpress_analysis::graph::{Graph, Node};

pub const LEVELS: [&str; 4] = ["-O0", "-O1", "-O2", "-O3"];

/// Whether something optional is installed. CI lets nothing be missing.
pub fn have(path: &str) -> bool {
    let found = Path::new(path).exists();
    assert!(
        found || std::env::var_os("PTRPRESS_NO_SKIP").is_none_or(|it| it == "0"),
        "{path} is not installed"
    );
    found
}

pub fn compilers() -> Vec<&'static str> {
    ["gcc"]
        .into_iter()
        .chain(have("/usr/bin/clang").then_some("clang"))
        .collect()
}

pub struct Build {
    pub with_dwarf: Vec<u8>,
    pub stripped: Vec<u8>,
}

pub fn build(source: &Path, compiler: &str, flags: &str) -> Build {
    let folder = tempfile::tempdir().unwrap();
    let output = folder.path().join("a.out");
    let is_cpp = source.extension().unwrap() == "cpp";
    let driver = match (compiler, is_cpp) {
        ("gcc", true) => "g++",
        ("clang", true) => "clang++",
        _ => compiler,
    };
    let mut compile = Command::new(driver);
    compile.args(is_cpp.then_some("-std=c++17"));
    compile
        .args(flags.split(' '))
        .args(["-g", "-pthread", "-o"])
        .args([&output, source])
        .arg("-lm");
    assert!(compile.status().unwrap().success(), "{compile:?}");
    let with_dwarf = fs::read(&output).unwrap();
    assert!(
        Command::new("strip")
            .arg(&output)
            .status()
            .unwrap()
            .success()
    );
    Build {
        with_dwarf,
        stripped: fs::read(&output).unwrap(),
    }
}

pub fn analyze(file: &[u8]) -> Graph {
    dsa::analyze(&Program::parse(file).unwrap(), &mut |_| {})
}

/// Runs `check` on the graph of each stripped build of a program in `tests/programs`.
pub fn check_builds(name: &str, check: impl Fn(&Graph)) {
    let source = Path::new("tests/programs").join(name);
    for compiler in compilers() {
        for flags in LEVELS.into_iter().chain(["-O2 -fno-pie -no-pie"]) {
            println!("{compiler} {flags} {name}");
            check(&analyze(&build(&source, compiler, flags).stripped));
        }
    }
}

pub fn nodes_of_size(graph: &Graph, bytes: u64) -> Vec<usize> {
    (0..graph.nodes.len())
        .filter(|&id| graph.nodes[id].size() == Some(bytes))
        .collect()
}

#[track_caller]
pub fn only_node(graph: &Graph, bytes: u64) -> usize {
    let nodes = nodes_of_size(graph, bytes);
    assert_eq!(nodes.len(), 1, "nodes of {bytes} bytes");
    nodes[0]
}

/// Each pointer field's offset and target.
pub fn edges(node: &Node) -> Vec<(u64, usize)> {
    node.fields
        .iter()
        .filter_map(|it| Some((it.offset, it.points_to()?)))
        .collect()
}
