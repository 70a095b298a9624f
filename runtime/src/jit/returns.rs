//! Takes emitted code's return addresses off a stack, before a signal handler can unwind it.
//!
//! Each becomes the original return address, and the indices that its caller had left in
//! callee-saved registers become addresses, wherever those have been saved since.

use std::convert::Infallible;

use gimli::{CfaRule, RegisterRule, UnwindContext, X86_64};
use iced_x86::FlowControl;

use super::{Jit, Text};
use crate::os::sys;
use crate::store::codec;

/// Only closed functions and libc's leaves can be between emitted frames, so this many original
/// ones in a row mean that there are no more.
const ORIGINAL_FRAMES: usize = 64;
/// Six pushes, a frame pointer, room for locals and one more instruction take no more than this.
const PROLOGUE_BYTES: u64 = 48;
const MAX_FRAME_BYTES: u64 = 1 << 20;
/// The callee-saved registers, by DWARF's numbers and by their encoding.
const SAVED: [(gimli::Register, usize); 6] = [
    (X86_64::RBP, 5),
    (X86_64::RBX, 3),
    (X86_64::R12, 12),
    (X86_64::R13, 13),
    (X86_64::R14, 14),
    (X86_64::R15, 15),
];

/// Where the straight line of code from `address` ends, or a prologue there has. It may be the
/// runtime's own code, which emitted code calls for `free`.
fn end_of_straight_line(text: &Text, address: u64) -> Option<u64> {
    let line = text.instructions(address..address + PROLOGUE_BYTES);
    let line = line.iter().take_while(|it| !it.is_invalid());
    line.clone()
        .find(|it| it.flow_control() != FlowControl::Next)
        .or(line.last())
        .map(|it| it.ip())
}

/// # Safety
/// `registers` must be this thread's in the original program at `instruction`, in the order of
/// their encoding.
pub unsafe fn restore(jit: &Jit, instruction: u64, registers: &mut [u64; 16]) {
    if jit.regions.makes_calls {
        // SAFETY: the caller's.
        unsafe { walk(jit, instruction, registers) };
    }
}

/// Ends where it can go no further, or has no reason to.
unsafe fn walk(jit: &Jit, mut instruction: u64, registers: &mut [u64; 16]) -> Option<Infallible> {
    let (mut stack, mut budget, mut checked_page) = (registers[4], ORIGINAL_FRAMES, 0);
    let registers = registers.as_mut_ptr();
    let mut places = SAVED.map(|(_, number)| registers.wrapping_add(number));
    let (mut context, mut after_call) = (UnwindContext::new(), false);
    loop {
        let (entry, frames, bases) = jit.text.modules.at(instruction)?.entry_near(instruction)?;
        // Clang describes a prologue's pushes only after the last of them.
        let pushed = (!after_call).then(|| {
            let end = end_of_straight_line(&jit.text, instruction)?;
            let row = (entry.unwind_info_for_address(&frames, &bases, &mut context, end)).ok()?;
            Some(SAVED.map(|(register, _)| row.register(register)))
        });
        let row = entry
            .unwind_info_for_address(&frames, &bases, &mut context, instruction)
            .ok()?;
        let top = match *row.cfa() {
            CfaRule::RegisterAndOffset {
                register: X86_64::RSP,
                offset,
            } => stack.checked_add_signed(offset)?,
            CfaRule::RegisterAndOffset {
                register: X86_64::RBP,
                offset,
                // SAFETY: here and below, a place is in `registers` or in a frame that has been checked.
            } => unsafe { *places[0] }.checked_add_signed(offset)?,
            // The PLT has an expression, and all but its first call have no frame.
            CfaRule::Expression(_) if !entry.is_signal_trampoline() => stack + 8,
            _ => return None,
        };
        let page = sys::page_down(top.checked_sub(8)?);
        (top > stack
            && top - stack < MAX_FRAME_BYTES
            && top.is_multiple_of(8)
            && (page == checked_page || sys::is_mapped(page)))
        .then_some(())?;
        let slot = |rule| match rule {
            // An epilogue's rules still name the slots that it has popped.
            Some(RegisterRule::Offset(offset)) => top
                .checked_add_signed(offset)
                .filter(|slot| (stack..top).contains(slot))
                .map(|slot| slot as *mut u64),
            _ => None,
        };
        let pushed = pushed.flatten().unwrap_or_default();
        for ((place, (register, _)), later) in places.iter_mut().zip(SAVED).zip(pushed) {
            // SAFETY: see above.
            let copy = slot(later).filter(|&slot| unsafe { *slot == **place });
            *place = slot(row.register(register)).or(copy).unwrap_or(*place);
        }
        let return_address = slot(row.register(X86_64::RA))?;
        // SAFETY: see above.
        unsafe {
            budget = budget.checked_sub(1)?;
            if let Some(exit) = jit.exit_at(*return_address) {
                for (place, (_, number)) in places.into_iter().zip(SAVED) {
                    let pool = exit.way.recovery.indices[number];
                    if pool != emitter::Recovery::NO_INDEX && *place != 0 {
                        *place = codec::decode_index(pool, *place);
                    }
                }
                (*return_address, budget) = (exit.original, ORIGINAL_FRAMES);
            }
            // The runtime's helper names the instruction itself, not the one after a call.
            after_call = !entry.is_signal_trampoline();
            instruction = (*return_address).checked_sub(after_call.into())?;
        }
        (stack, checked_page) = (top, page);
    }
}
