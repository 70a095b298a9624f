//! The command line: one variant of [`Command`] and one module for each subcommand.
//!
//! `run` becomes the user's program, which must inherit the signal dispositions and descriptors
//! that ptrpress was given. Rust's start-up code would ignore SIGPIPE and open /dev/null over a
//! closed standard descriptor, so the entry point is a C `main`.
#![cfg_attr(not(test), no_main)]

mod analyze;
mod atomic;
mod binary;
mod cache;
mod compare;
mod exit;
mod lift;
mod live;
mod manual;
mod math;
mod modules;
mod process;
mod rewrite;
mod run;
mod size;
mod stats;
mod status;
mod table;
mod units;

use std::ffi::c_int;
use std::io::{self, Write};

use clap::{CommandFactory, Parser, Subcommand};

runtime::define_find_object!();

const EXAMPLES: &str = "\
Examples:
  ptrpress compare -- tsort edges.txt    see what compression gains, and why
  ptrpress run -- tsort edges.txt        run the program compressed
  ptrpress run -v -- tsort edges.txt     and list its pools at exit
  ptrpress status 1234                   look into a program while it runs";

#[derive(Parser)]
#[command(version, about, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

// Deferred, so that a launch builds the options of `run` alone.
#[derive(Subcommand)]
#[command(defer = true)]
enum Command {
    /// Run a program with its linked heap structures compressed
    Run(Box<run::Args>),
    /// Show what compression is doing in a running process
    Status(status::Args),
    /// Write a standalone copy of a program that runs compressed
    Rewrite(Box<rewrite::Args>),
    /// Measure a program's memory and time with and without compression
    Compare(Box<compare::Args>),
    /// Print a file's heap structures, and what compressing them would save
    #[command(
        after_help = "Example:\n  ptrpress analyze --format dot /usr/bin/tsort | dot -Tsvg > heap.svg"
    )]
    Analyze(analyze::Args),
    /// Print a file's functions in SSA form
    #[command(after_help = "Example:\n  ptrpress lift --function main ./a.out")]
    Lift(lift::Args),
    /// Analyse a program now, so that later runs have its DS Graph at once
    #[command(after_help = "Example:\n  ptrpress cache /usr/bin/xmllint")]
    Cache(run::graphs::Args),
    /// Print a completion script for a shell
    Completions(manual::CompletionsArgs),
    /// Print the manual page, or write a page for each command
    Man(manual::ManArgs),
    #[command(hide = true)]
    Monitor(compare::monitor::Args),
}

fn dispatch(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Run(args) => run::main(*args),
        Command::Status(args) => status::main(args),
        Command::Rewrite(args) => rewrite::main(*args),
        Command::Compare(args) => compare::main(*args),
        Command::Analyze(args) => analyze::main(args),
        Command::Lift(args) => lift::main(args),
        Command::Completions(args) => manual::completions(args, Cli::command()),
        Command::Man(args) => manual::man(args, Cli::command()),
        Command::Cache(args) => run::graphs::main(args),
        Command::Monitor(args) => compare::monitor::main(args),
    }
}

// glibc hands the arguments to the standard library's initialiser, so `std::env::args` works.
#[cfg_attr(not(test), unsafe(no_mangle))]
#[cfg_attr(test, allow(dead_code))]
extern "C" fn main() -> c_int {
    let words = Vec::from_iter(std::env::args_os());
    if let Some(args) = run::Args::without_options(&words) {
        return exit::status(run::main(args));
    }
    match Cli::try_parse_from(words) {
        Ok(cli) => exit::status(dispatch(cli.command).and_then(|()| Ok(io::stdout().flush()?))),
        Err(usage) => exit::usage_status(&usage),
    }
}
