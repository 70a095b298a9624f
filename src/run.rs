//! `ptrpress run`: becomes the program, with the runtime preloaded from a descriptor.

mod confinement;
mod detach;
pub mod graphs;
mod image;
pub mod planning;
mod tuning;
pub mod valgrind;

use std::ffi::{CStr, CString, OsString};
use std::fs;
use std::io::{self, Write};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use nix::sys::resource::{Resource, getrlimit};
use nix::unistd::{self, AccessFlags};
use runtime::config::{Config, PRELOAD};
use runtime::program;

pub use image::RUNTIME;
pub use runtime::program::LEAST_LIMIT;
pub use tuning::{Mode, Tuning};

use crate::binary::{self, c_string};
use crate::exit::CannotStart;

const EXAMPLES: &str = "\
Examples:
  ptrpress run -- tsort edges.txt
  ptrpress run -v --threshold 1M -- xmllint --noout big.xml
  ptrpress run --stats stats.json --exclude tsort+0x90c9 -- tsort edges.txt";

#[derive(Default, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    tuning: Tuning,
    /// At exit, describe each large pool on stderr: its layout and what it saved, or why it is wide
    #[arg(short, long)]
    verbose: bool,
    /// Write the same as JSON, at exit and now and then while the program runs
    #[arg(long, value_name = "FILE")]
    stats: Option<PathBuf>,
    /// At exit, write this run's pools, layouts and accesses as a plan
    #[arg(long, value_name = "FILE")]
    save_plan: Option<PathBuf>,
    /// Write each region of emitted code, disassembled, into this directory
    #[arg(long, value_name = "DIR")]
    dump_code: Option<PathBuf>,
    /// Name emitted code for `perf report`, in /tmp/perf-PID.map
    #[arg(long)]
    perf_map: bool,
    /// Refuse a program that cannot be compressed, instead of running it unchanged
    #[arg(long)]
    strict: bool,
    /// Start no process to fill the cache
    #[arg(long, hide = true)]
    no_detach: bool,
    /// Plant a fault, to test the tests
    #[arg(long, hide = true, value_parser = ["wrong-offset"])]
    malfunction: Option<String>,
    /// The program, which is looked for on PATH, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

impl Args {
    /// For the `words` of `ptrpress run -- PROGRAM...`. With no option to read, a launch need not wait for clap, nor have its code resident.
    pub fn without_options(words: &[OsString]) -> Option<Self> {
        match words {
            [_, name, dashes, command @ ..]
                if name == "run" && dashes == "--" && !command.is_empty() =>
            {
                Some(Self {
                    command: command.to_vec(),
                    ..Self::default()
                })
            }
            _ => None,
        }
    }
}

pub fn main(args: Args) -> anyhow::Result<()> {
    let name = &args.command[0];
    let arguments: Vec<CString> = args.command.iter().map(c_string).collect();
    let cannot_start = |error: nix::Error| CannotStart {
        program: name.clone(),
        source: error.into(),
    };
    // Where there is nothing to preload into, `execvp` finds the right error, or the right shell.
    let unchanged = || {
        unistd::execvp(&arguments[0], &arguments)
            .map(drop)
            .map_err(|error| cannot_start(error).into())
    };
    let Some(path) = binary::find(name) else {
        return unchanged();
    };
    let cause = match check(&path) {
        Ok(elf) => match launch(&args, &path, &elf, &arguments)? {
            Failure::Exec(error) => return Err(cannot_start(error).into()),
            Failure::Image(error) => anyhow!("the runtime cannot be put in a memfd: {error}"),
        },
        Err(cause) => cause,
    };
    ensure!(!args.strict, "cannot compress {name:?}: {cause}");
    let _ = writeln!(
        io::stderr(),
        "ptrpress: running {name:?} unchanged: {cause}"
    );
    unchanged()
}

/// The ELF file that will run, if the runtime can be loaded into it.
fn check(path: &Path) -> anyhow::Result<PathBuf> {
    let elf = program::check(&c_string(path)).map_err(|cause| anyhow!("{cause}"))?;
    ensure!(Path::new("/proc/self/fd").exists(), "/proc is not mounted");
    ensure!(!valgrind::is_running(), "it is under valgrind");
    for (resource, option) in [(Resource::RLIMIT_AS, "-v"), (Resource::RLIMIT_DATA, "-d")] {
        ensure!(
            getrlimit(resource)?.0 >= LEAST_LIMIT,
            "`ulimit {option}` leaves no room for the runtime"
        );
    }
    let largest_file = getrlimit(Resource::RLIMIT_FSIZE)?.0;
    ensure!(
        largest_file >= 2 * RUNTIME.len() as u64,
        "`ulimit -f` is too low for the runtime's memfd"
    );
    Ok(OsString::from_vec(elf.into_bytes()).into())
}

/// Why a launch has returned, although the options were good.
enum Failure {
    Image(io::Error),
    Exec(nix::Error),
}

fn launch(args: &Args, path: &Path, elf: &Path, arguments: &[CString]) -> anyhow::Result<Failure> {
    let mut starter = None;
    let plan = planning::plan(&args.tuning, elf, (!args.no_detach).then_some(&mut starter))?;
    let mut config = Config {
        verbose: args.verbose,
        stats: args.stats.as_deref().map(output_file).transpose()?,
        save_plan: args.save_plan.as_deref().map(output_file).transpose()?,
        dump_code: args.dump_code.as_deref().map(output_folder).transpose()?,
        perf_map: args.perf_map,
        wrong_offset: args.malfunction.is_some(),
        process: std::process::id().into(),
        plan_at: plan.is_some().then_some(RUNTIME.len()),
        ..args.tuning.config()
    };
    (config.image, config.plan_file) = match image::open(plan.map(|plan| plan.to_json())) {
        Ok(descriptors) => descriptors,
        Err(error) => return Ok(Failure::Image(error)),
    };

    // Not `std::env`, which leaves out entries that have no `=`.
    // SAFETY: nothing in this process changes the environment, which ends in a null.
    let mut environment: Vec<&CStr> = unsafe {
        let entries = (0..).map(|position| *environ.add(position));
        entries
            .take_while(|entry| !entry.is_null())
            .map(|entry| CStr::from_ptr(entry))
            .collect()
    };
    let user_preload = environment
        .iter()
        .rev()
        .find_map(|entry| entry.to_bytes().strip_prefix(PRELOAD));
    let ours = config.environment(user_preload.unwrap_or_default());
    environment.extend(ours.iter().map(CString::as_c_str));
    drop(starter);
    let Err(error) = unistd::execve(&c_string(path), arguments, &environment);
    Ok(Failure::Exec(error))
}

unsafe extern "C" {
    static environ: *const *const std::ffi::c_char;
}

/// Checked now, rather than after a long run.
fn output_file(path: &Path) -> anyhow::Result<CString> {
    let check = || {
        let path = std::path::absolute(path)?;
        ensure!(!path.is_dir(), "it is a directory");
        let deciding = if path.exists() {
            &path
        } else {
            path.parent().unwrap_or(&path)
        };
        unistd::eaccess(deciding, AccessFlags::W_OK).map_err(io::Error::from)?;
        Ok(c_string(path))
    };
    check().with_context(|| format!("cannot write {}", path.display()))
}

fn output_folder(path: &Path) -> anyhow::Result<CString> {
    let create = || fs::create_dir_all(path).and_then(|()| path.canonicalize());
    create()
        .map(c_string)
        .with_context(|| format!("cannot create the directory {}", path.display()))
}
