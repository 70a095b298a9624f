//! DS Graphs of programs that have run before, as plans, by the content of the file.
//!
//! A launch never waits for an analysis. It uses what is there; otherwise it leaves a detached
//! process behind, which analyses the program only if the run turns out to be a long one.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use analysis::plan::{Module, Plan};
use runtime::program::Mapped;

use super::detach::{self, Starter};
use crate::binary::{self, c_string};

/// Larger files are not worth hashing at every launch, or analysing behind the user's back.
const LARGEST_FILE: usize = 2 << 20;

/// Where the plan for this file is, or would be.
fn entry(name: &str, file: &[u8]) -> Option<PathBuf> {
    let home = || Some(Path::new(&std::env::var_os("HOME")?).join(".cache"));
    let root = std::env::var_os("XDG_CACHE_HOME")
        .filter(|root| !root.is_empty())
        .map(PathBuf::from)
        .or_else(home)
        .filter(|root| root.is_absolute())?;
    // Another build of ptrpress may analyse better, whatever its version says. Sizes tell them apart.
    let build = fs::metadata("/proc/self/exe").ok()?.size();
    let digest = Module::of(name, file).sha256;
    Some(root.join(format!("ptrpress/{build}-{digest}.json")))
}

/// A plan names its module, so a renamed copy of a program does not find the original's.
fn load(entry: &Path, name: &str) -> Option<Plan> {
    Plan::parse(&fs::read(entry).ok()?)
        .ok()
        .filter(|plan| plan.modules.iter().any(|module| module.name == name))
}

/// The file's plan, from the cache or from an analysis that is then cached if it can be.
pub fn plan(name: &str, file: &[u8]) -> Result<Plan, lifter::Error> {
    let entry = entry(name, file);
    if let Some(plan) = entry.as_ref().and_then(|entry| load(entry, name)) {
        return Ok(plan);
    }
    let plan = Plan::for_file(name, file)?;
    if let Some(entry) = entry
        && let Some(Ok(())) = entry.parent().map(fs::create_dir_all)
    {
        let _ = crate::atomic::write(&entry, plan.to_json().as_bytes(), None);
    }
    Ok(plan)
}

/// The file's plan if it is cached. If not, a `starter` may have it there by the next launch.
pub fn plan_without_waiting(
    name: &str,
    path: &Path,
    starter: Option<&mut Option<Starter>>,
) -> Option<Plan> {
    let file = Mapped::open(&c_string(path)).filter(|file| file.bytes().len() <= LARGEST_FILE)?;
    let cached = load(&entry(name, file.bytes())?, name);
    if let Some(starter) = starter.filter(|_| cached.is_none()) {
        let path = c_string(std::path::absolute(path).ok()?);
        *starter = detach::when_the_run_is_long([c"ptrpress".into(), c"cache".into(), path]);
    }
    cached
}

#[derive(clap::Args)]
pub struct Args {
    file: PathBuf,
}

/// `ptrpress cache FILE`, which is what the detached process runs.
pub fn main(args: Args) -> anyhow::Result<()> {
    plan(&binary::module_name(&args.file)?, &fs::read(&args.file)?)?;
    Ok(())
}
