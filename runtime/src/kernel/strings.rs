//! Runs `movs`, `stos`, `lods`, `scas` and `cmps` on hidden pools.

use analysis::layout::low_bytes;
use emitter::descriptors::{Repeat, StringOperation};

use super::helper::{Caller, until_done};
use crate::engine::blocks::bulk;
use crate::engine::{self, memory};
use crate::policy::blocks::BULK_FROM;
use crate::policy::code::LEARN_CLEARING_EVERY;
use crate::store::{self, access::STEP_BYTES};

const DIRECTION: u64 = 1 << 10;
const ZERO: u64 = 1 << 6;
pub const ARITHMETIC: u64 = 0x8d5;

pub fn run(caller: &mut Caller, operation: StringOperation, size: usize, repeat: Repeat) {
    use StringOperation::{Compare, Load, Move, Scan, Store};
    let is_read =
        matches!(operation, Load | Move | Compare) && store::containing(caller.rsi).is_some();
    let elements = if repeat == Repeat::Once {
        1
    } else {
        caller.rcx.min(STEP_BYTES as u64)
    };
    caller.count_access(
        if is_read { caller.rsi } else { caller.rdi },
        (elements as usize * size).min(STEP_BYTES) as u8,
    );
    if operation == Store && repeat != Repeat::Once {
        learn_clearing(caller, size);
    }
    let backwards = caller.flags & DIRECTION != 0;
    if repeat != Repeat::Once && !backwards && run_in_bulk(caller, operation, size) {
        return;
    }
    let mut left = if repeat == Repeat::Once {
        1
    } else {
        caller.rcx
    };
    while left > 0 {
        // Elements go together where the result is the same, which keeps coded fields whole.
        let overlaps = operation == Move && caller.rdi.abs_diff(caller.rsi) < STEP_BYTES as u64;
        let room = STEP_BYTES
            - (if backwards {
                (caller.rdi + size as u64).wrapping_neg()
            } else {
                caller.rdi
            } % 8) as usize;
        let elements = if matches!(operation, Move | Store) && !overlaps {
            left.min((room / size) as u64)
        } else {
            1
        };
        let len = elements as usize * size;
        let start = |pointer: u64| {
            if backwards {
                pointer.wrapping_sub((len - size) as u64)
            } else {
                pointer
            }
        };
        let (source, target) = (start(caller.rsi), start(caller.rdi));
        let element = |address: u64| {
            let mut bytes = [0; 8];
            until_done(|| memory::read(address, &mut bytes[..size]));
            u64::from_le_bytes(bytes)
        };
        match operation {
            Move | Store => {
                let mut bytes: [u8; STEP_BYTES] =
                    std::array::from_fn(|byte| (caller.rax >> (8 * (byte & (size - 1)))) as u8);
                if operation == Move {
                    until_done(|| memory::read(source, &mut bytes[..len]));
                }
                // SAFETY: the program's own store.
                until_done(|| unsafe { memory::write(target, &bytes[..len]) });
            }
            Load => {
                caller.rax = element(source)
                    | if size < 4 {
                        caller.rax & !low_bytes(size)
                    } else {
                        0
                    }
            }
            Scan | Compare => {
                let first = if operation == Scan {
                    caller.rax
                } else {
                    element(source)
                };
                caller.flags = caller.flags & !ARITHMETIC | flags_of(first, element(target), size);
            }
        }
        let step = if backwards {
            (len as u64).wrapping_neg()
        } else {
            len as u64
        };
        caller.rsi = caller
            .rsi
            .wrapping_add(if matches!(operation, Move | Load | Compare) {
                step
            } else {
                0
            });
        caller.rdi = caller
            .rdi
            .wrapping_add(if operation == Load { 0 } else { step });
        left -= elements;
        if repeat != Repeat::Once {
            caller.rcx = left;
        }
        if matches!(operation, Scan | Compare)
            && (caller.flags & ZERO != 0) != (repeat == Repeat::WhileEqual)
        {
            break;
        }
    }
}

/// Says whether the instruction was a `memcpy` or a `memset` of many cells, which is done now.
fn run_in_bulk(caller: &mut Caller, operation: StringOperation, size: usize) -> bool {
    let (len, byte) = (caller.rcx.saturating_mul(size as u64), caller.rax as u8);
    let is_uniform = caller.rax.to_le_bytes()[..size]
        .iter()
        .all(|&it| it == byte);
    // SAFETY: the program's own instruction.
    let is_done = len >= BULK_FROM
        && unsafe {
            match operation {
                StringOperation::Move => {
                    caller.rdi.abs_diff(caller.rsi) >= len
                        && bulk::copy(caller.rdi, caller.rsi, len)
                }
                StringOperation::Store => is_uniform && bulk::fill(caller.rdi, byte, len),
                _ => false,
            }
        };
    if is_done {
        caller.rsi += if operation == StringOperation::Move {
            len
        } else {
            0
        };
        (caller.rdi, caller.rcx) = (caller.rdi + len, 0);
    }
    is_done
}

/// The slow path never faults, so it has to say itself what is worth emitting.
fn learn_clearing(caller: &Caller, size: usize) {
    let pool = store::containing(caller.rdi)
        .filter(|pool| pool.slow_accesses().is_multiple_of(LEARN_CLEARING_EVERY));
    if let Some((pool, (_, offset))) = pool.and_then(|pool| Some((pool, pool.locate(caller.rdi)?)))
    {
        let len = i32::try_from(caller.rcx.saturating_mul(size as u64)).unwrap_or(0);
        engine::locked(|engine| {
            engine
                .jit
                .facts
                .learn(caller.original, pool.id, offset, len)
                && engine.jit.retire_around(caller.original)
        });
    }
}

pub fn flags_of(first: u64, second: u64, size: usize) -> u64 {
    let flags: u64;
    macro_rules! compare {
        ($instruction:literal) => {
            // SAFETY: uses only its operands and a word of stack.
            unsafe { std::arch::asm!($instruction, "pushfq", "pop {2}", in(reg) first, in(reg) second, lateout(reg) flags) }
        };
    }
    match size {
        1 => compare!("cmp {0:l}, {1:l}"),
        2 => compare!("cmp {0:x}, {1:x}"),
        4 => compare!("cmp {0:e}, {1:e}"),
        _ => compare!("cmp {0}, {1}"),
    }
    flags & ARITHMETIC
}
