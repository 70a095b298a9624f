//! The plan that a run starts with: the user's, or one from the program's DS Graph.

use std::fs;
use std::io::Read;
use std::path::Path;

use analysis::layout::Encoding;
use analysis::plan::{MAX_PLAN_BYTES, Plan};
use anyhow::Context;
use runtime::config::Config;

use super::cache;
use super::detach::Starter;
use super::tuning::{Mode, Tuning};

pub fn plan(
    tuning: &Tuning,
    elf: &Path,
    starter: Option<&mut Option<Starter>>,
) -> anyhow::Result<Option<Plan>> {
    let name = crate::binary::module_name(elf)?;
    let file = || fs::read(elf).with_context(|| format!("cannot read {}", elf.display()));
    Ok(match (&tuning.plan, tuning.mode) {
        (Some(path), _) => Some(
            read(path, &name, &file()?)
                .with_context(|| format!("cannot use the plan {}", path.display()))?,
        ),
        (None, Some(Mode::Static)) => Some(
            cache::plan(&name, &file()?)
                .map(|plan| with_indices_of(plan, &tuning.config()))
                .with_context(|| format!("cannot analyze {}", elf.display()))?,
        ),
        (None, _) => cache::plan_without_waiting(&name, elf, starter).map(groups_of),
    })
}

/// For a plan from a DS Graph, whose indices have 4 bytes. One that the user names is taken as it is written.
pub fn with_indices_of(mut plan: Plan, config: &Config) -> Plan {
    for field in plan.pools.iter_mut().flat_map(|pool| &mut pool.fields) {
        if let Encoding::Index {
            bytes,
            outliers: false,
            ..
        } = &mut field.encoding
        {
            *bytes = config.index_bytes();
        }
    }
    plan
}

/// Only which sites share a pool and how large their cells are, and only where the graph has made sense of their objects.
fn groups_of(mut plan: Plan) -> Plan {
    plan.accesses.clear();
    let kept = (0..plan.pools.len()).filter(|&it| plan.pools[it].is_compressed());
    plan.keep_only(&kept.collect::<Vec<_>>());
    plan.pools.iter_mut().for_each(|pool| pool.fields.clear());
    plan
}

fn read(path: &Path, name: &str, file: &[u8]) -> anyhow::Result<Plan> {
    let mut text = Vec::new();
    fs::File::open(path)?
        .take(MAX_PLAN_BYTES as u64 + 1)
        .read_to_end(&mut text)?;
    let plan = Plan::parse(&text)?;
    let module = plan.modules.iter().find(|module| module.name == name);
    module
        .with_context(|| format!("it was made for another program than {name:?}"))?
        .check(file)?;
    Ok(plan)
}
