//! `ptrpress rewrite`: writes one executable that holds a program, its compressed code and the runtime.
//!
//! The program keeps every byte and address. [`output`] adds two segments after it and makes the
//! [`stub`] its entry point; the stub loads the runtime, which adopts the regions that [`regions`]
//! emitted once their pools are compressed.

mod account;
mod choosing;
mod input;
mod output;
mod placing;
mod planning;
mod regions;
mod sections;
mod stub;
mod transfers;

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use runtime::config::{Config, Mode};

use crate::run::Tuning;
use input::Input;

const EXAMPLES: &str = "\
Examples:
  ptrpress rewrite /usr/bin/tsort -o tsort
  ptrpress run --save-plan cmark.plan -- cmark sample.md
  ptrpress rewrite /usr/bin/cmark -o cmark --plan cmark.plan

The output reads two variables:
  PTRPRESS_STATS=FILE   at exit, write the stats as JSON
  PTRPRESS_DISABLE=1    run the original code and allocator";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A dynamically linked x86-64 program
    input: PathBuf,
    /// The file to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    #[command(flatten)]
    tuning: Tuning,
}

pub fn main(args: Args) -> anyhow::Result<()> {
    let identity = |path: &Path| fs::metadata(path).ok().map(|it| (it.dev(), it.ino()));
    for source in [&args.input].into_iter().chain(&args.tuning.plan) {
        ensure!(
            identity(source).is_none() || identity(source) != identity(&args.output),
            "the output would overwrite {}",
            source.display()
        );
    }
    let cannot = || format!("cannot rewrite {}", args.input.display());
    let (bytes, mode) = input::read(&args.input).with_context(cannot)?;
    let input = Input::parse(&args.input, &bytes).with_context(cannot)?;
    let config = Config {
        planned_layouts: true,
        ..args.tuning.config()
    };
    let planned = planning::plan(&args, &config, &input).with_context(cannot)?;
    let guessed = args.tuning.plan.is_none() && config.mode == Mode::Dynamic;
    let code = regions::emit(&input, &planned, &config, guessed);
    let file = output::build(&input, &planned.plan, &config, &code).with_context(cannot)?;
    crate::atomic::write(&args.output, &file, Some(mode))?;
    // With `-o /dev/stdout`, the account must not end up inside the program.
    if identity(&args.output) != identity("/proc/self/fd/1".as_ref()) {
        let account = account::describe(&planned, &config, &code, &args.output, file.len());
        io::stdout().write_all(account.as_bytes())?;
    }
    Ok(())
}
