//! Where the program's indirect jumps and calls are likely to go. Emitted code checks every target.

use std::collections::BTreeMap;

use analysis::graph::{Address, Graph};
use emitter::Destination;
use lifter::Program;
use lifter::cfg::Exit;
use runtime::standalone::MAX_DESTINATIONS;

#[derive(Default)]
pub struct Transfers {
    /// By the address of a jump, in order.
    pub cases: BTreeMap<u64, Vec<u64>>,
    /// By the address of a call.
    pub destinations: BTreeMap<u64, Vec<Destination>>,
}

impl Transfers {
    pub fn of(program: &Program, graph: &Graph) -> Transfers {
        let mut transfers = Transfers::default();
        for (entry, cfg) in program
            .functions()
            .filter_map(|it| Some((it, program.cfg(it)?)))
        {
            let block = |&number: &u32| &cfg.blocks[number as usize];
            for before in &cfg.blocks {
                if let [next] = &before.successors[..]
                    && block(next).exit == Exit::Switch
                    && let Some(jump) = program.instructions(before.code.clone()).last()
                {
                    // A `.cold` part lies before its function, and too far off for one table.
                    let starts = block(next).successors.iter().map(|it| block(it).code.start);
                    let mut cases = Vec::from_iter(starts.filter(|&it| it > entry));
                    cases.sort_unstable();
                    transfers.cases.insert(jump.ip(), cases);
                }
            }
        }
        let is_own = |&address: &u64| Address::split(address).module == 0;
        for (call, entries) in &graph.destinations {
            if is_own(call) && entries.iter().all(is_own) && entries.len() <= MAX_DESTINATIONS {
                let destination = |&address| Destination {
                    address,
                    receiver: None,
                };
                (transfers.destinations).insert(*call, entries.iter().map(destination).collect());
            }
        }
        transfers
    }
}
