//! The running program, as the emitter sees it.

use emitter::{Callees, Compressed, Destinations, Fact, PoolId, Program, Tier};
use lifter::x86::Text;

use super::{Jit, jump_tables};
use crate::store;

impl Program for Jit {
    fn code(&self, address: u64, bytes: &mut [u8; 15]) -> usize {
        self.text.read(address, bytes)
    }

    fn is_patched(&self, address: u64) -> bool {
        self.text.patches.contains(address)
    }

    fn fact(&self, address: u64) -> Option<&Fact> {
        self.facts
            .all
            .get(&address)
            .filter(|_| !self.is_emitting_detour)
    }

    fn compressed(&self, pool: PoolId) -> Option<Compressed<'_>> {
        store::get(pool).generation().map(|generation| Compressed {
            generation: generation.number,
            layout: &generation.layout,
        })
    }

    fn stride(&self, pool: PoolId) -> usize {
        store::get(pool).stride()
    }

    fn has_cells(&self, pool: PoolId) -> bool {
        store::get(pool).has_blocks()
    }

    fn has_near_links(&self, pool: PoolId) -> bool {
        store::get(pool).has_near_links()
    }

    fn import(&self, address: u64, slot: u64) -> Option<&[u8]> {
        self.text.modules.at(address)?.import(slot)
    }

    /// glibc's assembly passes no flags from one function to another, and the psABI passes none
    /// to other modules.
    fn returns_no_flags(&self, address: u64) -> bool {
        (self.text.modules.at(address)).is_some_and(|module| module.name() == "libc.so.6")
    }

    fn site(&self, address: u64) -> Option<(usize, PoolId)> {
        (self.busiest)(self.allocations.get(&address)?, self.regions.emitted)
    }

    fn cases(&self, address: u64) -> Vec<u64> {
        let find = || jump_tables::cases(&self.text, address).unwrap_or_default();
        (self.cases.borrow_mut().entry(address).or_insert_with(find)).clone()
    }

    fn destinations(&self, address: u64) -> Destinations<'_> {
        self.destinations.of(address)
    }

    fn tier(&self) -> Tier {
        self.tiers.chosen
    }

    fn is_metered(&self) -> bool {
        !self.tiers.is_eager()
    }

    fn callees(&self) -> Option<&Callees> {
        Some(&self.callees)
    }
}
