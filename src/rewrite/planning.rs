//! The plan that goes into the output.
//!
//! It keeps only the pools that it has something to say about: those with a layout, their targets,
//! those that the user excludes, and which of the libraries' sites share a pool. Every other site is left to the runtime, as under `run`.

use analysis::graph::Graph;
use analysis::plan::{Module, Plan};
use analysis::reason::Reason;
use analysis::site::Site;
use lifter::Program;
use runtime::config::{Config, Mode};
use runtime::standalone::{RESERVED_POOLS, shorten_index};

use super::Args;
use super::input::Input;
use super::transfers::Transfers;
use crate::modules::Modules;

const IN_LIBRARY: &str =
    "in-library: it is mostly touched by libraries, and gets its layout at run time";

pub struct Planned {
    pub plan: Plan,
    pub transfers: Transfers,
    /// The sites that have no layout in it, and why.
    pub unplanned: Vec<(String, Site)>,
}

pub fn plan(args: &Args, config: &Config, input: &Input) -> anyhow::Result<Planned> {
    let (mut unplanned, mut graph) = (Vec::new(), None);
    let mut plan = if args.tuning.plan.is_some() {
        crate::run::planning::plan(&args.tuning, &args.input, None)?.expect("a plan was named")
    } else if config.mode == Mode::Pool {
        Plan::new(
            vec![Module::of(&input.name, input.bytes)],
            Vec::new(),
            Vec::new(),
        )
    } else {
        let mut modules = Modules::with_libraries(&args.input)?;
        let graph = graph.insert(modules.graph()?);
        unplanned = obstacles(graph, &modules);
        let mut plan = crate::run::planning::with_indices_of(modules.plan(graph), config);
        unplanned.extend(leave_libraries(&mut plan, &input.name, config.mode));
        plan
    };
    for pool in &mut plan.pools {
        pool.exclude |= (pool.sites.iter()).any(|path| config.exclude.contains(&path[0]));
        if config.short_indices {
            pool.fields.iter_mut().for_each(shorten_index);
        }
        if config.mode == Mode::Pool {
            pool.reason = Some(Reason::PoolMode.to_string());
        }
    }
    let kept = worth_keeping(&plan);
    for (position, pool) in plan.pools.iter().enumerate() {
        let why = match &pool.reason {
            _ if pool.exclude => "excluded: it stays wide".to_owned(),
            Some(reason) if args.tuning.plan.is_some() => explained(reason),
            None if !kept.contains(&position) => format!("only {RESERVED_POOLS} pools are planned"),
            _ => continue,
        };
        unplanned.extend(pool.sites.iter().map(|path| (why.clone(), path[0].clone())));
    }
    unplanned.sort();
    unplanned.dedup();
    plan.keep_only(&kept);
    // A plan's own accesses can do without.
    let transfers = || {
        plan.accesses.iter().find(|it| it.at.module == input.name)?;
        let graph = graph.or_else(|| Modules::alone(&args.input).ok()?.graph().ok())?;
        Some(Transfers::of(&Program::parse(input.bytes).ok()?, &graph))
    };
    Ok(Planned {
        transfers: transfers().unwrap_or_default(),
        plan,
        unplanned,
    })
}

/// No code is stored for a library, so a pool that is mostly touched there does better with the layout that its
/// objects call for. Returns the sites of those.
fn leave_libraries(plan: &mut Plan, name: &str, mode: Mode) -> Vec<(String, Site)> {
    let mut excess = vec![0; plan.pools.len()];
    for access in &plan.accesses {
        excess[access.pool] += if access.at.module == name { -1 } else { 1 };
    }
    plan.accesses.retain(|it| it.at.module == name);
    let mut sites = Vec::new();
    for (pool, excess) in plan.pools.iter_mut().zip(excess) {
        let is_librarys = || excess == 0 && pool.sites.iter().all(|path| path[0].module != name);
        if mode == Mode::Dynamic && pool.is_compressed() && (excess > 0 || is_librarys()) {
            pool.reason = Some(IN_LIBRARY.to_owned());
            pool.fields.clear();
            sites.extend(
                pool.sites
                    .iter()
                    .map(|path| (IN_LIBRARY.to_owned(), path[0].clone())),
            );
        }
    }
    sites
}

fn obstacles(graph: &Graph, modules: &Modules) -> Vec<(String, Site)> {
    let obstructed = graph.sites.iter().filter_map(|allocation| {
        let (obstacle, _) = graph.nodes[allocation.node].obstacle?;
        let site = modules.site(allocation.path[0]);
        Some((format!("{obstacle}: {}", obstacle.explanation()), site))
    });
    obstructed.collect()
}

/// A plan's reasons are free text, of which those from a run have an explanation.
fn explained(reason: &str) -> String {
    match serde_json::from_value::<Reason>(reason.into()) {
        Ok(known) => format!("{known}: {}", known.explanation()),
        Err(_) => reason.escape_debug().to_string(),
    }
}

/// Positions in the plan. If there are too many, the pools that more code works on come first.
fn worth_keeping(plan: &Plan) -> Vec<usize> {
    let mut accesses = vec![0; plan.pools.len()];
    plan.accesses.iter().for_each(|it| accesses[it.pool] += 1);
    let mut kept: Vec<usize> = (0..plan.pools.len())
        .filter(|&position| plan.pools[position].is_compressed())
        .collect();
    kept.sort_by_key(|&position| std::cmp::Reverse(accesses[position]));
    kept.truncate(RESERVED_POOLS);
    let targets = kept.iter().flat_map(|&it| plan.pools[it].targets());
    let room = RESERVED_POOLS - kept.len();
    let mut targets: Vec<usize> = targets.filter(|it| !kept.contains(it)).collect();
    targets.sort_unstable();
    targets.dedup();
    kept.extend(targets.into_iter().take(room));
    let is_wanted = |position: &usize| {
        let pool = &plan.pools[*position];
        (pool.exclude || pool.reason.as_deref() == Some(IN_LIBRARY)) && !kept.contains(position)
    };
    let others: Vec<usize> = (0..plan.pools.len()).filter(is_wanted).collect();
    [kept, others].concat()
}
