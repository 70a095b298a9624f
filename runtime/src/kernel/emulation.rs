//! The cold tier: does an access in the fault's handler, so that it needs no code and no patch.

use analysis::layout::{low_bytes, sign_extend};
use iced_x86::{Instruction, Mnemonic, OpKind, Register};
use lifter::x86::forms;

use super::context::Context;
use super::strings::{ARITHMETIC, flags_of};
use crate::store;
use crate::store::access::{self, Given};

/// Where xmm0 is in an XSAVE area. The kernel always fills and restores that part of it.
const FIRST_VECTOR: u64 = 160;

/// Does `instruction` if it is a plain move or a comparison within one object, and the layout can take it.
/// Only the lock's holder may, once it has brought the object's chunk.
pub fn run(instruction: &Instruction, context: &mut Context) -> bool {
    let is_done = attempt(instruction, context).is_some();
    if is_done {
        context.instruction = instruction.next_ip();
    }
    is_done
}

fn attempt(instruction: &Instruction, context: &mut Context) -> Option<()> {
    use Mnemonic::{Cmp, Mov, Movdqu, Movsx, Movsxd, Movups, Movzx};

    let operand =
        emitter::operand_of(instruction).filter(|_| !forms::has_high_byte(instruction))?;
    let (address, size) = (context.effective_address(instruction), operand.size);
    let pool = store::containing(address).filter(|pool| pool.generation().is_some())?;
    pool.locate(address)
        .filter(|place| place.1 + size <= pool.stride())?;

    let (mnemonic, other) = (instruction.mnemonic(), operand.position ^ 1);
    let register = matches!(
        mnemonic,
        Cmp | Mov | Movdqu | Movsx | Movsxd | Movups | Movzx
    )
    .then(|| instruction.op_register(other))?;
    let vector = (register.is_xmm()).then(|| {
        (context.vector_state + FIRST_VECTOR + 16 * register.number() as u64) as *mut u128
    });
    let given = match (vector, instruction.op_kind(other)) {
        // SAFETY: a register's place in this thread's signal frame.
        (Some(place), _) => unsafe { place.read() },
        (_, OpKind::Register) => context.get(general(register)?).into(),
        _ => instruction.try_immediate(other).ok()?.into(),
    };
    if operand.writes {
        // SAFETY: the program's own store.
        return unsafe {
            access::write_some(address, &given.to_le_bytes()[..size], None, Given::Nothing)
        }
        .ok()
        .map(drop);
    }

    let mut bytes = [0; 16];
    access::read_some(address, &mut bytes[..size], Given::Nothing).ok()?;
    let loaded = u128::from_le_bytes(bytes);
    if let Some(place) = vector {
        // SAFETY: as above.
        unsafe { place.write(loaded) };
    } else if mnemonic == Cmp {
        let (first, second) = if operand.position == 0 {
            (loaded, given)
        } else {
            (given, loaded)
        };
        context.flags = context.flags & !ARITHMETIC | flags_of(first as u64, second as u64, size);
    } else {
        let is_signed = matches!(mnemonic, Movsx | Movsxd);
        let value = if is_signed {
            sign_extend(loaded as u64, size) as u64
        } else {
            loaded as u64
        };
        // A write of one or two bytes keeps the others.
        let written = low_bytes(register.size());
        let kept = if register.size() < 4 {
            given as u64 & !written
        } else {
            0
        };
        context.set(general(register)?, kept | value & written);
    }
    Some(())
}

fn general(register: Register) -> Option<Register> {
    register.is_gpr().then(|| register.full_register())
}
