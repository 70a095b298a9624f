//! The address space that the runtime claims. The kernel never picks any of it by itself, so only
//! what is in use is mapped.

use std::ops::Range;

use emitter::descriptors::{ARENA_START, MAX_POOLS, SLOT_BITS, TABLE_ADDRESS, Table};

use super::sys::PAGE;

pub const TABLE: Range<u64> =
    TABLE_ADDRESS as u64..((TABLE_ADDRESS + size_of::<Table>()) as u64).next_multiple_of(PAGE);
/// Each generation takes a part that is never used again.
pub const RECORDS: Range<u64> = 0x1800_0000_0000..0x2a00_0000_0000;
pub const GROUPS: Range<u64> = 0x2c00_0000_0000..0x2c80_0000_0000;
/// Where chunks are filled, out of the sight of other threads.
pub const STAGING: Range<u64> = GROUPS.end..GROUPS.end + (1 << SLOT_BITS);
/// The runtime's own mappings are together, so that they can be told from the program's.
pub const OWN: Range<u64> = 0x2d00_0000_0000..0x2e00_0000_0000;
pub const BALLAST: Range<u64> = OWN.end..ARENA_START;
/// A slot for each pool's wide view.
const ARENA: Range<u64> = ARENA_START..ARENA_START + ((MAX_POOLS as u64) << SLOT_BITS);

/// Whether a mapping of the program's there could be in the runtime's way.
pub fn is_ours(range: Range<u64>) -> bool {
    [RECORDS, GROUPS, STAGING, OWN, BALLAST, ARENA]
        .iter()
        .any(|ours| overlap(ours, &range))
}

pub fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}

unsafe extern "C" {
    /// The linker's names for the two ends of this object.
    static __ehdr_start: u8;
    static _end: u8;
}

std::arch::global_asm!(".hidden _end");

pub fn runtime_image() -> Range<u64> {
    super::sys::address_of(&raw const __ehdr_start)
        ..super::sys::page_up(super::sys::address_of(&raw const _end))
}
