//! Re-emits a program's own instructions so that they work on compressed pools.
//!
//! The unit is a *region*: the code that can be reached from some entries without a call. Each
//! instruction is emitted once for every [`state`] that reaches it, so a pointer is tested once,
//! an index stays an index, and a loop's steady state gets a version of its own. A region can be
//! left at any snapshot, which rebuilds the original's registers.
//!
//! The emitter does no I/O and knows no live address: emitted code finds everything in the
//! [`descriptors`].

mod access;
mod allocation;
mod branches;
mod callees;
mod calls;
mod clearing;
pub mod descriptors;
mod discovery;
mod dispatch;
mod effects;
mod fact;
mod fields;
mod flow;
mod foresight;
mod guard;
mod indices;
mod indirect;
mod jump_tables;
mod listing;
mod liveness;
mod loops;
mod merging;
mod options;
mod prefetch;
mod region;
mod registers;
mod slow;
mod state;
mod strings;
mod versions;

use analysis::layout::Layout;

pub use callees::Callees;
pub use effects::{Operand, can_emit, operand_of};
pub use fact::Fact;
pub use flow::decode;
pub use foresight::{Foreseen, foresee};
pub use indirect::{Destination, Destinations};
pub use listing::listing;
pub use options::{Options, Pass};
pub use region::{Recovery, Region, Snapshot, Trap};

/// A pool's number, which is also its place in the address space.
pub type PoolId = u16;

/// One layout of a pool, for as long as it lasts.
#[derive(Clone, Copy)]
pub struct Compressed<'a> {
    /// Its place in [`descriptors::Table::generations`].
    pub generation: u32,
    pub layout: &'a Layout,
}

/// What the emitter needs to know of a program.
pub trait Program {
    /// Copies the original code at `address`, without patches, and says how much there is.
    fn code(&self, address: u64, bytes: &mut [u8; 15]) -> usize;
    /// Whether the original instruction at `address` has been overwritten.
    fn is_patched(&self, address: u64) -> bool;
    fn fact(&self, address: u64) -> Option<&Fact>;
    /// `None` while the pool is wide.
    fn compressed(&self, pool: PoolId) -> Option<Compressed<'_>>;
    fn stride(&self, pool: PoolId) -> usize;
    /// The name of the symbol that the GOT entry at `slot` is for, in the module with the code at `address`.
    fn import(&self, _address: u64, _slot: u64) -> Option<&[u8]> {
        None
    }
    /// Whether the callers of the code at `address` are known not to read the flags that it leaves.
    fn returns_no_flags(&self, _address: u64) -> bool {
        false
    }
    /// The size that the allocator call which returns to `address` mostly asks for, and its pool.
    fn site(&self, _address: u64) -> Option<(usize, PoolId)> {
        None
    }
    /// Likely targets of the indirect jump at `address`, in order.
    fn cases(&self, _address: u64) -> Vec<u64> {
        Vec::new()
    }
    /// Where the indirect call at `address` has gone. It may be a tail call.
    fn destinations(&self, _address: u64) -> Destinations<'_> {
        Destinations::Open
    }
    /// Somewhere to remember callees between regions.
    fn callees(&self) -> Option<&Callees> {
        None
    }
}

/// An instruction cannot be encoded where the region is, which is too far from its operand.
#[derive(Debug)]
pub struct OutOfReach;

/// Emits the region with these `entries`, to run at `origin`.
pub fn emit(
    program: &dyn Program,
    entries: &[u64],
    origin: u64,
    options: &Options,
) -> Result<Region, OutOfReach> {
    let flow = discovery::discover(program, entries, options);
    let run = |results| {
        let mut emitter = versions::Emitter::new(program, &flow, origin, options, results);
        let parts = emitter.run(entries.len());
        (emitter, parts)
    };
    let (first, parts) = run(Vec::new());
    // A caller is emitted before its callee, so it takes a second run to expect an index.
    if !first.results_seen.is_empty() && !first.clone_makes_requests {
        let (second, parts) = run(first.results_seen.clone());
        if !second.clone_makes_requests {
            return second.into_region(parts);
        }
    }
    first.into_region(parts)
}
