//! Emitted code, and the ways out of it.

use analysis::layout::{Demand, sign_extend};
use serde::{Deserialize, Serialize};

use crate::declined::Declined;
use crate::descriptors::{PoolId, Scratch};

#[derive(Default, Serialize, Deserialize)]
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

/// An instruction cannot be encoded where the region is, which is too far from its operand.
#[derive(Debug)]
pub struct OutOfReach;

/// A region, and all in its code that depends on where it, the program and the scratch area are.
#[derive(Default)]
pub struct Emitted {
    pub region: Region,
    pub links: Vec<Link>,
    /// By their offsets in the code, in order.
    pub relocations: Vec<(usize, Relocation)>,
    /// By the original instruction's address, once for each of its versions that was declined.
    pub declined: Vec<(u64, Declined)>,
}

/// The `size` bytes at `at` in the code: how far `target` is from the `end` of their instruction.
#[derive(Clone, Copy, Debug)]
pub struct Link {
    pub at: usize,
    pub size: usize,
    pub end: usize,
    pub target: Target,
}

#[derive(Clone, Copy, Debug)]
pub enum Target {
    /// An offset in the region.
    Own(usize),
    /// A jump or a call to the program's code.
    Exit(u64),
    /// An operand in the program.
    Data(u64),
}

impl Link {
    /// Writes the distance, for code that will have each of its offsets at `address_of` it.
    pub fn aim(
        &self,
        code: &mut [u8],
        address_of: impl Fn(usize) -> u64,
    ) -> Result<(), OutOfReach> {
        let target = match self.target {
            Target::Own(offset) => address_of(offset),
            Target::Exit(address) | Target::Data(address) => address,
        };
        let distance = target.wrapping_sub(address_of(self.at) + (self.end - self.at) as u64);
        code[self.at..][..self.size].copy_from_slice(&distance.to_le_bytes()[..self.size]);
        let reaches = sign_extend(distance, self.size) == distance as i64;
        if reaches { Ok(()) } else { Err(OutOfReach) }
    }
}

/// An absolute number in a region's code.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Relocation {
    /// One of the program's addresses, and its two halves.
    Address(u64),
    Low(u64),
    High(u64),
    /// An offset in the scratch area, plus [`crate::Options::scratch`].
    Scratch(i32),
}

impl Relocation {
    pub fn bytes(self, bias: u64, scratch: i32) -> Vec<u8> {
        let live = |address: u64| address.wrapping_add(bias).to_le_bytes();
        match self {
            Self::Address(address) => live(address).to_vec(),
            Self::Low(address) => live(address)[..4].to_vec(),
            Self::High(address) => live(address)[4..].to_vec(),
            Self::Scratch(offset) => scratch.wrapping_add(offset).to_le_bytes().to_vec(),
        }
    }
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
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
