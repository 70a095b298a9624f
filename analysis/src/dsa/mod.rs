//! Data Structure Analysis (Lattner and Adve) on the lifter's SSA.
//!
//! | Phase | Module | Result |
//! |---|---|---|
//! | local | [`local`] | each function's accesses, calls and pointer flow |
//! | sites | [`allocators`] | which functions are wrappers, and so which calls are sites |
//! | bottom-up | [`bottom_up`] | one graph, with each callee's part cloned into its callers |
//! | top-down | [`top_down`] | which of the final heap nodes each function's pointers stand for |
//! | shapes | [`shape`], [`paths`] | each node's fields, and the call paths that feed it |
//!
//! The result decides what is profitable, never what is safe. So where a binary does not say what
//! a value is, the analysis takes the likely reading instead of collapsing, and each of its tables
//! has a limit past which it gives up precision to stay near linear. It does no I/O.

mod allocators;
mod bottom_up;
mod local;
mod models;
mod paths;
mod report;
mod shape;
mod size;
mod solver;
mod term;
mod top_down;

use lifter::Program;

use crate::graph::Graph;
use bottom_up::Built;
use top_down::Reach;

/// Each round of the bottom-up phase follows the indirect calls that the last one resolved.
const CALL_ROUNDS: usize = 3;
/// Merging nodes can show that more of them belong together.
const MERGE_ROUNDS: usize = 4;

/// How far a phase has come, in functions.
#[derive(Clone, Copy, Debug)]
pub struct Progress {
    pub phase: &'static str,
    pub done: usize,
    pub total: usize,
}

pub fn analyze(program: &Program, progress: &mut dyn FnMut(Progress)) -> Graph {
    let total = program.functions().len();
    let mut unit = local::Unit::new(program);
    for (done, entry) in program.functions().enumerate() {
        progress(Progress {
            phase: "local",
            done,
            total,
        });
        unit.add(
            &program
                .lift(entry)
                .expect("the program listed this function"),
        );
    }

    let mut rounds_left = CALL_ROUNDS;
    loop {
        rounds_left -= 1;
        let wrappers = allocators::wrappers(&unit);
        let built = bottom_up::build(&unit, &wrappers, &mut |done| {
            progress(Progress {
                phase: "bottom-up",
                done,
                total,
            });
        });
        progress(Progress {
            phase: "top-down",
            done: total,
            total,
        });
        let reach = Reach::of(&built);
        let targets = top_down::new_targets(&unit, &built, &reach);
        if targets.is_empty() || rounds_left == 0 {
            return finish(built, reach);
        }
        for (function, call, target) in targets {
            unit.functions[function].calls[call].targets.push(target);
        }
    }
}

fn finish(mut built: Built, mut reach: Reach) -> Graph {
    for _ in 0..MERGE_ROUNDS {
        let mut merges = shape::merges(&built.solver, &reach);
        // Call paths are a reason to merge only once nothing else is.
        if merges.is_empty() {
            merges = paths::trace(&built, &reach).inseparable;
        }
        if merges.is_empty() {
            break;
        }
        built.solver.unify_all(merges);
        reach = Reach::of(&built);
    }
    // Whatever the rounds left, no two nodes may claim the same call path.
    let mut paths = paths::trace(&built, &reach);
    while !paths.inseparable.is_empty() {
        built.solver.unify_all(paths.inseparable);
        reach = Reach::of(&built);
        paths = paths::trace(&built, &reach);
    }
    report::graph(&built, &reach, paths.allocations)
}

fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}
