//! Compiles test programs. Binaries are cached by everything that goes into them.

use super::{installed, repository, scratch};
use anyhow::{Result, ensure};
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

#[derive(Clone, Copy, PartialEq)]
pub enum Family {
    Gcc,
    Clang,
}

impl Family {
    pub fn name(self) -> &'static str {
        match self {
            Family::Gcc => "gcc",
            Family::Clang => "clang",
        }
    }
}

/// One way to build a program. Every binary is stripped. Rust sources ignore the family.
#[derive(Clone, Copy, PartialEq)]
pub struct Build {
    pub family: Family,
    pub level: u8,
    pub pie: bool,
}

impl Build {
    pub const USUAL: Build = Build::new(Family::Gcc, 2, true);

    pub const fn new(family: Family, level: u8, pie: bool) -> Build {
        Build { family, level, pie }
    }

    pub fn name(self, source: &Path) -> String {
        let compiler = if is_rust(source) {
            "rustc"
        } else {
            self.family.name()
        };
        let position = if self.pie { "pie" } else { "nopie" };
        format!("{compiler}-O{}-{position}", self.level)
    }

    /// The compiler's command, without its output. `flags` come last, so they win.
    fn command(self, source: &Path, flags: &[String]) -> Result<Command> {
        let is_cpp = source.extension().is_some_and(|end| end == "cpp");
        let mut command = Command::new(installed(match self.family {
            _ if is_rust(source) => "rustc",
            Family::Gcc if is_cpp => "g++",
            Family::Clang if is_cpp => "clang++",
            family => family.name(),
        })?);
        command.arg(source);
        if is_rust(source) {
            let model = if self.pie { "pie" } else { "static" };
            command.args(["--edition=2024", "-Cstrip=symbols"]);
            command.arg(format!("-Copt-level={}", self.level));
            command.arg(format!("-Crelocation-model={model}"));
        } else {
            command.args(["-s", "-pthread", &format!("-O{}", self.level)]);
            command.args(is_cpp.then_some("-std=gnu++17"));
            command.arg("-I").arg(shared_headers());
            if flags.iter().any(|flag| flag == "-shared") {
                command.arg("-fPIC");
            } else if self.pie {
                command.args(["-fPIE", "-pie"]);
            } else {
                command.args(["-fno-PIE", "-no-pie"]);
            }
        }
        command.args(flags);
        Ok(command)
    }

    pub fn compile(self, source: &Path, flags: &[String], output: &Path) -> Result<()> {
        let mut command = self.command(source, flags)?;
        let result = command.arg("-o").arg(output).output()?;
        let messages = String::from_utf8_lossy(&result.stderr);
        ensure!(result.status.success(), "{command:?} failed:\n{messages}");
        Ok(())
    }

    /// The path of a binary called `name`, compiled unless the cache has it.
    pub fn cached(self, source: &Path, flags: &[String], name: &str) -> Result<PathBuf> {
        let command = self.command(source, flags)?;
        let mut key = DefaultHasher::new();
        format!("{command:?}").hash(&mut key);
        fs::metadata(command.get_program())?
            .modified()?
            .hash(&mut key);
        fs::read(source)?.hash(&mut key);
        for directory in [&source.with_file_name(""), &shared_headers()] {
            for header in files_in(directory, &["h"]) {
                fs::read(header)?.hash(&mut key);
            }
        }

        let directory = scratch().join(format!("programs/{:016x}", key.finish()));
        let binary = directory.join(name);
        if !binary.exists() {
            // Another test may be building the same binary.
            fs::create_dir_all(&directory)?;
            let private = tempfile::tempdir_in(&directory)?;
            self.compile(source, flags, &private.path().join(name))?;
            fs::rename(private.path().join(name), &binary)?;
        }
        Ok(binary)
    }
}

fn shared_headers() -> PathBuf {
    repository().join("tests/cases")
}

pub fn is_rust(source: &Path) -> bool {
    source.extension().is_some_and(|end| end == "rs")
}

pub fn stem(path: &Path) -> String {
    path.file_stem().expect("a file").to_string_lossy().into()
}

pub fn sources_in(directory: &Path) -> Vec<PathBuf> {
    files_in(directory, &["c", "cpp", "rs"])
}

/// In order of name. The empty extension selects directories.
pub fn files_in(directory: &Path, extensions: &[&str]) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(directory)
        .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect())
        .unwrap_or_else(|error| panic!("{}: {error}", directory.display()));
    paths.retain(|path: &PathBuf| {
        let extension = path.extension().unwrap_or_default();
        extensions.iter().any(|wanted| extension == *wanted)
    });
    paths.sort();
    paths
}
