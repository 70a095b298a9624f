//! Emitted code, and the ways out of it.

use analysis::layout::Demand;
use serde::{Deserialize, Serialize};

use crate::PoolId;
use crate::descriptors::Scratch;

#[derive(Serialize, Deserialize)]
pub struct Region {
    /// The hot section, the cold section from `cold`, and tables from `tables`.
    pub code: Vec<u8>,
    pub cold: usize,
    pub tables: usize,
    /// Where each entry is in `code`.
    pub entries: Vec<usize>,
    /// In order of `offset`.
    pub snapshots: Vec<Snapshot>,
    pub recoveries: Vec<Recovery>,
    /// The `hlt` instructions, in order of their offset.
    pub traps: Vec<(u32, Trap)>,
    /// The original instructions that were looked at. Snapshots name them by position.
    pub addresses: Vec<u64>,
    /// The generations that the code was emitted for.
    pub generations: Vec<(PoolId, u32)>,
    /// Return addresses in it may be on the stack.
    pub makes_calls: bool,
    /// Its clones have checked calls, so their originals must not run above its return addresses.
    pub checks_calls: bool,
}

/// A point where emitted code can be left for the start of an original instruction.
///
/// There is one wherever an instruction's translation starts, and wherever it can fault.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Snapshot {
    pub offset: u32,
    pub address: u16,
    pub recovery: u16,
    /// Nothing of the instruction has been done yet, so a signal handler may run here.
    pub boundary: bool,
}

/// Why emitted code has stopped. For a store that the layout cannot take, the `len` bytes in
/// question are `at` bytes into the instruction's operand.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Trap {
    /// Their value is in [`Scratch::misfit`].
    Misfit {
        at: u8,
        len: u8,
    },
    Demand {
        at: u8,
        len: u8,
        demand: Demand,
    },
    /// A checked call is going somewhere new, to the address in [`Scratch::misfit`].
    Destination,
}

/// How to get the original program's registers back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Recovery {
    pub borrowed: u16,
    pub flags_saved: bool,
    /// For each register, the pool that it holds an index into.
    pub indices: [PoolId; 16],
}

impl Recovery {
    pub const NO_INDEX: PoolId = PoolId::MAX;

    /// `registers` are in the order of their encoding; `address_of` decodes an index or an outlier.
    pub fn apply(
        &self,
        registers: &mut [u64; 16],
        flags: &mut u64,
        scratch: &Scratch,
        address_of: impl Fn(PoolId, u64) -> u64,
    ) {
        for (reg, value) in registers.iter_mut().enumerate() {
            if self.borrowed & (1 << reg) != 0 {
                *value = scratch.spills[reg];
            } else if self.indices[reg] != Self::NO_INDEX && *value != 0 {
                *value = address_of(self.indices[reg], *value);
            }
        }
        if self.flags_saved {
            const LAHF_BITS: u64 = 0xd5;
            const OVERFLOW: u32 = 11;
            *flags &= !(LAHF_BITS | 1 << OVERFLOW);
            *flags |= (scratch.flags >> 8) & LAHF_BITS | (scratch.flags & 1) << OVERFLOW;
        }
    }
}
