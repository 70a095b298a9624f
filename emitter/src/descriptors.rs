//! The memory that emitted code shares with the runtime.
//!
//! The [`Table`] has a fixed address below 2 GiB, so any instruction can name its entries without
//! a base register, wherever the code is. The runtime writes it under its lock; emitted code only
//! reads it. Cursors and groups are written by both.

use std::cell::Cell;
use std::ffi::CStr;
use std::mem::offset_of;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64};

use analysis::layout::WINDOW_BITS;

/// A pool's number, which is also its place in the address space.
pub type PoolId = u16;

pub const TABLE_ADDRESS: usize = 0x7fc0_0000;

/// Pool `n`'s wide view is inside slot `n` of the arena.
pub const ARENA_START: u64 = 0x3000_0000_0000;
pub const SLOT_BITS: u32 = 35;
pub const MAX_POOLS: usize = 1024;
pub const MAX_GENERATIONS: usize = 1 << 16;

pub const MAX_ENTRIES: usize = 1 << 16;

pub const WINDOWS: usize = 1 << (32 - WINDOW_BITS);
/// The places where a window may be in [`Table::window_entries`]: its address's low bits plus
/// each of these.
pub const WINDOW_PROBES: [usize; 4] = [0, 2731, 5462, 1237];
pub const WINDOW_ENTRIES: usize = 2 * WINDOWS;
/// Marks an index field's code as a window code.
pub const OUTLIER_BIT: u32 = 31;

/// Pools share this many palettes.
#[doc(hidden)]
pub const PALETTES: usize = 128;
#[doc(hidden)]
pub const PALETTE_PLACES: usize = 256;
/// A value is in the first place of its palette that was free, from `(low half * PALETTE_MIX) >> PALETTE_SHIFT`
/// on. That is in the lower half, so a palette has room for 128 values at least. Null is in place 0.
#[doc(hidden)]
pub const PALETTE_MIX: u32 = 0x9e37_79b1;
#[doc(hidden)]
pub const PALETTE_SHIFT: u32 = 25;

/// A hop's code is 0 for null, or this for an exception. Any higher one is the index that it leads to, less its own
/// object's, plus [`HOP_TO_ITSELF`].
#[doc(hidden)]
pub const HOP_EXCEPTION: u8 = 1;
#[doc(hidden)]
pub const HOP_TO_ITSELF: u8 = 128;

/// The objects in a [`Group`].
pub const GROUP: u64 = 64;

/// The functions that emitted code can do in line: those that allocate, then those that free.
pub const ALLOCATORS: [&CStr; 5] = [c"malloc", c"_Znwm", c"free", c"_ZdlPv", c"_ZdlPvm"];

#[repr(C)]
pub struct Table {
    pub zero: u64,
    /// The routine that serves a [`Request`].
    pub helper: AtomicU64,
    #[doc(hidden)]
    pub routines: Routines,
    /// The address of each of [`ALLOCATORS`], or 0 if calling it may do more than use a pool.
    pub allocators: [AtomicU64; ALLOCATORS.len()],
    /// Whether a pool's wide view is hidden: the paper's `isComp`.
    pub hidden: [AtomicU8; MAX_POOLS],
    pub pools: [PoolDescriptor; MAX_POOLS],
    /// For the generic routines: the address of each pool's present layout, or 0 while it is wide.
    #[doc(hidden)]
    pub routes: [AtomicU64; MAX_POOLS],
    /// What to add to a window code to get its value, by window number. Window 0 is the identity.
    pub window_deltas: [AtomicU64; WINDOWS],
    pub window_entries: [WindowEntry; WINDOW_ENTRIES],
    pub generations: [GenerationDescriptor; MAX_GENERATIONS],
    /// Where each patch leads.
    pub entries: [AtomicU64; MAX_ENTRIES],
    /// The value of each code, or 0 for a place that is free.
    #[doc(hidden)]
    pub palettes: [[AtomicU64; PALETTE_PLACES]; PALETTES],
}

/// The runtime's routines for any pool and layout, which change no register but the flags. They are
/// called just below the red zone.
///
/// There is a load and a store for each power of two up to 64 bytes. Both take an address in a pool
/// on the stack. A load of up to 8 bytes leaves the value in its place, and such a store has the
/// value above it. Longer ones use [`Scratch::buffer`].
#[doc(hidden)]
#[repr(C)]
pub struct Routines {
    pub loads: [AtomicU64; 7],
    pub stores: [AtomicU64; 7],
    /// For when [`Local::meter`] has run out.
    pub tick: AtomicU64,
}

/// What never changes about a pool, but for growing.
#[repr(C, align(64))]
pub struct PoolDescriptor {
    /// Where object 0 would be. Index 0 is null, so nothing is there.
    pub base: AtomicU64,
    /// `base + stride`.
    pub first: AtomicU64,
    /// Of the stride's odd part, modulo 2^64.
    pub inverse: AtomicU64,
    /// See [`reciprocal`].
    pub reciprocal: AtomicU64,
    /// The highest index that has memory.
    pub reach: AtomicU64,
    /// The address of its first [`Group`].
    pub groups: AtomicU64,
}

/// Which of some neighbouring objects are free.
#[repr(C)]
pub struct Group {
    pub free: AtomicU64,
    /// One more than the number of the next group on its pool's stack.
    pub below: AtomicU32,
    /// It is wholly free, and its memory may have gone back to the kernel.
    pub swept: AtomicBool,
}

/// The objects of one group that a thread may hand out.
#[repr(C)]
pub struct Cursor {
    pub free: Cell<u64>,
    /// The object for bit 0, as an address and as an index.
    pub start: Cell<u64>,
    pub first: Cell<u32>,
    /// Unused.
    pub freed_group: Cell<u32>,
    /// A bit for each place of the thread's stash that holds freed objects of this pool.
    pub freed: Cell<u64>,
}

/// What a thread has at a fixed distance from its thread pointer.
#[repr(C)]
pub struct Local {
    pub scratch: Scratch,
    /// A cursor for each pool, or null until the thread first needs the runtime.
    pub cursors: *const Cursor,
    /// The nanoseconds that emitted code may still add to the run before the runtime takes a sample.
    #[doc(hidden)]
    pub meter: i32,
}

#[repr(C)]
pub struct GenerationDescriptor {
    /// One more than the highest index with a record; 0 once the generation is retired.
    pub limit: AtomicU64,
    /// Where record 0 would be. That is unmapped, so following a null index faults.
    pub pool_base: AtomicU64,
}

/// An unused entry is all zeros, which matches only values whose place is window 0's own.
#[repr(C)]
pub struct WindowEntry {
    pub start: AtomicU64,
    pub first_code: AtomicU64,
}

/// Each thread's own working space for emitted code, which leaves the program's stack alone.
#[repr(C, align(64))]
#[derive(Clone, Copy)]
pub struct Scratch {
    /// Stands in for an instruction's memory operand.
    pub buffer: [u8; 64],
    /// The buffer as it was fetched.
    pub fetched: [u8; 64],
    /// The program's values of the registers that emitted code has borrowed.
    pub spills: [u64; 16],
    /// The program's flags, as `lahf` and `seto al` leave them.
    pub flags: u64,
    /// A register that is needed for a moment, between two snapshots.
    pub parked: u64,
    /// The address that `buffer` stands for.
    pub address: u64,
    /// The value that did not fit.
    pub misfit: u64,
    /// A bit for each byte of the buffer.
    pub mask: u64,
    /// Set only from a clone's `ret` to its caller's next instruction: the result is an index.
    pub returned_index: bool,
}

#[doc(hidden)]
pub const RED_ZONE: i32 = 128;

/// Below the red zone, emitted code pushes the original instruction's address and a request.
pub const HELPER_FRAME: i32 = RED_ZONE + 16;

/// What emitted code asks of the runtime.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Request {
    /// Fill the buffer with this many bytes.
    Fetch(u8),
    /// Store this many bytes of the buffer.
    Commit(u8),
    /// Store those that differ from what was fetched.
    CommitChanges(u8),
    /// Run a string instruction.
    String {
        operation: StringOperation,
        size: u8,
        repeat: Repeat,
    },
    /// Look at a system call. Leaves `rcx` zero if emitted code is still to make it.
    SystemCall,
    /// Store those that the mask picks.
    CommitMasked(u8),
    /// Emitted code has made a system call, whose result is in `rax`. It may be in a new task.
    #[doc(hidden)]
    Returned,
    /// The thread's meter has run out.
    #[doc(hidden)]
    Tick,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum StringOperation {
    Move,
    Store,
    Load,
    Scan,
    Compare,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Repeat {
    Once,
    WhileEqual,
    WhileUnequal,
}

impl Request {
    /// The bytes of `self`, as `repr(u8)` lays them out.
    #[doc(hidden)]
    pub const fn bits(self) -> i32 {
        i32::from_le_bytes(match self {
            Self::Fetch(size) => [0, size, 0, 0],
            Self::Commit(size) => [1, size, 0, 0],
            Self::CommitChanges(size) => [2, size, 0, 0],
            Self::String {
                operation,
                size,
                repeat,
            } => [3, operation as u8, size, repeat as u8],
            Self::SystemCall => [4, 0, 0, 0],
            Self::CommitMasked(size) => [5, size, 0, 0],
            Self::Returned => [6, 0, 0, 0],
            Self::Tick => [7, 0, 0, 0],
        })
    }
}

/// The inverse of `stride`'s odd part. Multiplying by it and rotating out the even part divides
/// a multiple of `stride` exactly, and makes anything else huge.
pub const fn inverse(stride: u64) -> u64 {
    let odd = stride >> stride.trailing_zeros();
    let (mut inverse, mut bits) = (odd, 3);
    while bits < 64 {
        inverse = inverse.wrapping_mul(2u64.wrapping_sub(odd.wrapping_mul(inverse)));
        bits *= 2;
    }
    inverse
}

/// The low bits that a distance sheds before it is multiplied by a [`reciprocal`].
#[doc(hidden)]
pub const fn shed_bits(stride: u64) -> u32 {
    if stride.is_multiple_of(16) { 4 } else { 3 }
}

/// The bits that are left of it at most, so that the product fits a word.
#[doc(hidden)]
pub const KEPT_BITS: u32 = SLOT_BITS - 4;

/// `(factor, shift)` such that `((n >> 4) * factor) >> shift == n / stride` inside a slot. For a stride
/// that is an odd multiple of 8, that holds for `n >> 3` in the first half of a slot.
pub const fn reciprocal(stride: u64) -> (u64, u32) {
    let divisor = stride >> shed_bits(stride);
    let shift = KEPT_BITS + divisor.next_power_of_two().ilog2();
    ((1u64 << shift).div_ceil(divisor), shift)
}

/// The addresses of the table's entries, as emitted code names them.
pub(crate) mod at {
    use super::*;

    const fn table(offset: usize) -> i32 {
        (TABLE_ADDRESS + offset) as i32
    }

    pub const ZERO: i32 = table(offset_of!(Table, zero));
    pub const HELPER: i32 = table(offset_of!(Table, helper));
    pub const LOADS: i32 = table(offset_of!(Table, routines.loads));
    pub const STORES: i32 = table(offset_of!(Table, routines.stores));
    pub const TICK: i32 = table(offset_of!(Table, routines.tick));
    pub const ALLOCATORS: i32 = table(offset_of!(Table, allocators));
    pub const HIDDEN: i32 = table(offset_of!(Table, hidden));
    pub const WINDOW_DELTAS: i32 = table(offset_of!(Table, window_deltas));
    pub const WINDOW_STARTS: i32 = table(offset_of!(Table, window_entries));
    pub const WINDOW_CODES: i32 = WINDOW_STARTS + offset_of!(WindowEntry, first_code) as i32;

    pub fn palette(number: u8) -> i32 {
        table(offset_of!(Table, palettes) + usize::from(number) % PALETTES * PALETTE_PLACES * 8)
    }

    macro_rules! entries {
        ($array:ident: $descriptor:ty [$index:ty]: $($field:ident),*) => {$(
            pub fn $field(index: $index) -> i32 {
                let entry = index as usize * size_of::<$descriptor>();
                table(offset_of!(Table, $array) + entry + offset_of!($descriptor, $field))
            }
        )*};
    }
    entries!(pools: PoolDescriptor[PoolId]: base, first, inverse, reciprocal, reach, groups);
    entries!(generations: GenerationDescriptor[u32]: limit, pool_base);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_divisions_are_exact_across_a_slot() {
        for stride in (8..=1024u64).step_by(8) {
            let ((factor, shift), shed) = (reciprocal(stride), shed_bits(stride));
            let last = ((1 << (KEPT_BITS + shed)) - 1) / stride;
            for index in [0, 1, 77, last / 2, last - 1] {
                let exact = |n: u64| {
                    n.wrapping_mul(inverse(stride))
                        .rotate_right(stride.trailing_zeros())
                };
                assert_eq!(exact(index * stride), index);
                for offset in 0..stride {
                    assert_eq!(
                        (((index * stride + offset) >> shed) * factor) >> shift,
                        index
                    );
                    assert!(offset == 0 || exact(index * stride + offset) > last);
                }
            }
        }
    }
}
