//! Plans from programs' DS Graphs, through the cache.
//!
//! The default mode takes from one only which sites share a pool, and never waits for an analysis. It uses what is
//! there; otherwise it leaves a detached process behind, which analyses the program if the run turns out to be a long one.

use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use analysis::plan::Plan;
use anyhow::Context;

use super::detach::{self, Starter};
use crate::binary::c_string;
use crate::cache::Entry;
use crate::modules::Modules;

/// A larger program is not worth analysing behind the user's back, and takes over 100 MiB to.
const LARGEST_FILE: u64 = 2 << 20;
const LARGEST_WITH_LIBRARIES: usize = 5 << 20;
/// Of more accesses than this to one node, few will run. Faults find those sooner than all could be patched.
const MAX_PATCHED: usize = 256;

/// Changes with its file, which a launch has no time to read.
type Stamp = Option<Vec<u8>>;

fn stamp(path: &Path) -> Stamp {
    let it = path.metadata().ok()?;
    let numbers = (it.dev(), it.ino(), it.size(), it.ctime(), it.ctime_nsec());
    postcard::to_allocvec(&(path.canonicalize().ok()?.as_os_str(), numbers)).ok()
}

/// The plan of static mode.
pub fn plan(elf: &Path) -> anyhow::Result<Plan> {
    (Modules::with_libraries(elf).and_then(plan_of))
        .with_context(|| format!("cannot analyze {}", elf.display()))
}

fn plan_of(mut modules: Modules) -> anyhow::Result<Plan> {
    let stamped = |it: &PathBuf| (it.clone().into_os_string(), stamp(it));
    let stamps = Vec::from_iter(modules.all().iter().map(|it| stamped(&it.path)));
    let whole = Entry::new("plan", &postcard::to_allocvec(&stamps)?);
    if let Some(Ok(plan)) = whole.read().map(|it| Plan::parse(&it))
        && groups(stamps[0].0.as_ref()).is_some()
    {
        return Ok(plan);
    }
    let mut graph = modules.graph()?;
    for node in (graph.nodes.iter_mut()).filter(|it| it.accesses.len() > MAX_PATCHED) {
        node.accesses.clear();
    }
    let plan = modules.plan(&graph);
    whole.write(plan.to_json().into_bytes());
    if let Some(own) = &stamps[0].1 {
        let contents = (&stamps[1..], groups_of(plan.clone()).to_json());
        Entry::new("groups", own).write(postcard::to_allocvec(&contents)?);
    }
    Ok(plan)
}

/// Only which sites share a pool and how large their cells are, and only where the graph has made sense of their objects.
fn groups_of(mut plan: Plan) -> Plan {
    plan.accesses.clear();
    let kept = (0..plan.pools.len()).filter(|&it| plan.pools[it].is_compressed());
    plan.keep_only(&kept.collect::<Vec<_>>());
    plan.pools.iter_mut().for_each(|pool| pool.fields.clear());
    plan
}

/// What the cache has of those, unless a library has changed since.
fn groups(elf: &Path) -> Option<Plan> {
    let contents = Entry::new("groups", &stamp(elf)?).read()?;
    let (libraries, plan): (Vec<(OsString, Stamp)>, &str) = postcard::from_bytes(&contents).ok()?;
    let is_unchanged = libraries
        .iter()
        .all(|(path, then)| stamp(path.as_ref()) == *then);
    Plan::parse(plan.as_bytes()).ok().filter(|_| is_unchanged)
}

/// If the cache does not have them, a `starter` may have them there by the next launch.
pub fn groups_without_waiting(elf: &Path, starter: Option<&mut Option<Starter>>) -> Option<Plan> {
    let cached = groups(elf);
    if let Some(starter) = starter
        && cached.is_none()
        && elf.metadata().ok()?.size() <= LARGEST_FILE
    {
        let words = [c"ptrpress", c"cache", c"--detached"].map(Into::into);
        let path = c_string(std::path::absolute(elf).ok()?);
        *starter = detach::when_the_run_is_long(words.into_iter().chain([path]));
    }
    cached
}

#[derive(clap::Args)]
pub struct Args {
    /// An x86-64 executable
    file: PathBuf,
    /// Leave out what is large
    #[arg(long, hide = true)]
    detached: bool,
}

/// `ptrpress cache FILE`.
pub fn main(args: Args) -> anyhow::Result<()> {
    if !args.detached {
        return plan(&args.file).map(drop);
    }
    if args.file.metadata()?.size() > LARGEST_FILE {
        return Ok(());
    }
    let whole = Modules::with_libraries(&args.file)?;
    match whole.all().iter().map(|it| it.bytes().len()).sum() {
        ..=LARGEST_WITH_LIBRARIES => plan_of(whole),
        _ => plan_of(Modules::alone(&args.file)?),
    }
    .map(drop)
}
