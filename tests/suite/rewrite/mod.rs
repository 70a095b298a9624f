//! `ptrpress rewrite` as a command, and its output as a file. The samples and cases also run as
//! rewritten files, from their own modules.

mod command;
mod output;
mod programs;

use crate::harness::compile::Build;
use crate::harness::stats::{State, Stats};
use crate::harness::{repository, words};
use crate::script::quietly;
use anyhow::{Result, ensure};
use libtest_mimic::Trial;
use std::fs;
use std::path::{Path, PathBuf};

pub fn tests() -> Vec<Trial> {
    let tests = [command::tests(), output::tests(), programs::tests()];
    tests.into_iter().flatten().collect()
}

fn sample(name: &str, build: Build, flags: &str) -> Result<PathBuf> {
    let source = repository().join(format!("samples/{name}.c"));
    build.cached(&source, &words(&format!("-lm {flags}")), name)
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
        r#"rm -f stats.json; env -i PTRPRESS_CLOCK=$PTRPRESS_CLOCK PTRPRESS_STATS=stats.json ./{file} 20000 > ours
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

fn remove_section_headers(file: &mut [u8]) {
    // e_shoff, and e_shnum with e_shstrndx.
    file[0x28..0x30].fill(0);
    file[0x3c..0x40].fill(0);
}
