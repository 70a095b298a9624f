//! The plan that a run starts with: the user's, or one from the program's DS Graph.

use std::fs;
use std::io::Read;
use std::path::Path;

use analysis::layout::Encoding;
use analysis::plan::{MAX_PLAN_BYTES, Plan};
use anyhow::Context;
use runtime::config::Config;

use super::detach::Starter;
use super::graphs;
use super::tuning::{Mode, Tuning};
use crate::binary;
use crate::modules::{Modules, warn};

pub fn plan(
    tuning: &Tuning,
    elf: &Path,
    starter: Option<&mut Option<Starter>>,
) -> anyhow::Result<Option<Plan>> {
    Ok(match (&tuning.plan, tuning.mode) {
        (Some(path), _) => Some(
            read(path, elf).with_context(|| format!("cannot use the plan {}", path.display()))?,
        ),
        (None, Some(Mode::Static)) => Some(with_indices_of(graphs::plan(elf)?, &tuning.config())),
        (None, _) => graphs::groups_without_waiting(elf, starter),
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

fn read(path: &Path, elf: &Path) -> anyhow::Result<Plan> {
    let mut text = Vec::new();
    fs::File::open(path)?
        .take(MAX_PLAN_BYTES as u64 + 1)
        .read_to_end(&mut text)?;
    let mut plan = Plan::parse(&text)?;
    let name = binary::module_name(elf)?;
    let module = plan.modules.iter().find(|module| module.name == name);
    module
        .with_context(|| format!("it was made for another program than {name:?}"))?
        .check(binary::map(elf)?.bytes())?;
    if plan.modules.len() > 1 {
        for library in &Modules::with_libraries(elf)?.all()[1..] {
            let planned = plan.modules.iter().find(|it| it.name == library.name);
            if planned.is_some_and(|it| it.check(library.bytes()).is_err()) {
                warn(format!(
                    "the library {} has changed since the plan was made, so its part of the plan is left out",
                    library.name
                ));
                plan.forget(&library.name);
            }
        }
    }
    Ok(plan)
}
