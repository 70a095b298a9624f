//! What is known of a program before any region is: its code, facts, layouts and callees.

pub mod callees;
pub mod fact;
pub mod foresight;

use analysis::layout::Layout;
use lifter::x86::Text;

use crate::descriptors::PoolId;
use crate::options::Tier;
use callees::Callees;
use fact::Fact;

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
    /// Whether the pool's objects are the cells of blocks. An index register then picks an object, and no field.
    fn has_cells(&self, _pool: PoolId) -> bool {
        false
    }
    /// Whether the pool's links mostly lead to objects close by, which the processor fetches by itself.
    #[doc(hidden)]
    fn has_near_links(&self, _pool: PoolId) -> bool {
        false
    }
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
    /// The tier of the region that is about to be emitted.
    #[doc(hidden)]
    fn tier(&self) -> Tier {
        Tier::Full
    }

    /// Whether that region is to count all that it costs, and not only its costly accesses, in [`crate::descriptors::Local::meter`].
    #[doc(hidden)]
    fn is_metered(&self) -> bool {
        false
    }

    /// Somewhere to remember callees between regions.
    fn callees(&self) -> Option<&Callees> {
        None
    }
}

impl Text for dyn Program + '_ {
    fn read(&self, address: u64, bytes: &mut [u8; 15]) -> usize {
        self.code(address, bytes)
    }
}

/// A function that an indirect call has gone to.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Destination {
    pub address: u64,
    /// The pool that its first argument pointed into, which mostly tells a virtual call's class.
    /// `None` stands for any.
    pub receiver: Option<PoolId>,
}

/// What is known of an indirect call.
#[derive(Clone, Copy)]
pub enum Destinations<'a> {
    /// Nothing. It is checked only in a clone that is worth making for another call's sake.
    Unseen,
    Seen(&'a [Destination]),
    /// It is never checked.
    Open,
}

impl Destinations<'_> {
    /// Their addresses, each once.
    pub(crate) fn addresses(self) -> Option<Vec<u64>> {
        let mut addresses: Vec<u64> = match self {
            Self::Unseen => Vec::new(),
            Self::Seen(seen) => seen.iter().map(|it| it.address).collect(),
            Self::Open => return None,
        };
        addresses.sort_unstable();
        addresses.dedup();
        Some(addresses)
    }
}
