//! Runs one instruction on a record that has been found.
//!
//! Where the record holds the operand's bytes as they are, the instruction itself is redirected.
//! Otherwise it runs on a stand-in for its operand, a register or the scratch buffer, between a
//! load from the record and a store to it.

use analysis::layout::low_bytes;
use iced_x86::{Code, EncodingKind, Instruction, MemoryOperand, Mnemonic, OpKind};
use lifter::x86::{Control, RSP, Reg, forms, number, sized};

use super::shape::{Access, Method, Shape};
use super::slow;
use crate::declined::Declined;
use crate::lower::control::{finish, run_on};
use crate::lower::encodings::store::{self, Source};
use crate::lower::encodings::{Piece, load};
use crate::lower::machine::{Machine, Path, Record};
use crate::lower::passes::indices;
use crate::output::{Trap, asm};

pub fn run(m: &mut Machine, shape: &Shape, record: Record) -> Path {
    let (operand, pieces) = (m.node.operand(), &shape.pieces[..]);
    if let Method::Demand(demand, at, len) = shape.method {
        let (at, len) = (at as u8, len as u8);
        return m.trap(Trap::Demand { at, len, demand });
    }
    let is_written = |piece: &&Piece| operand.writes && piece.touches_record();
    for piece in pieces.iter().filter(is_written) {
        let start = record.plus(piece.record_offset() as i64);
        m.trail.store(start.bytes(piece.stored()));
    }
    if let [piece] = pieces
        && piece.is_whole()
        && let Some(path) = indices::pointer_access(m, piece, record)
    {
        return path;
    }
    m.restore(m.node.effects.reads);
    match shape.method {
        Method::Direct => run_on(m, with_memory(m, record.operand(pieces[0].skip))),
        _ if operand.reads && operand.writes => modify(m, pieces, record),
        _ if operand.writes => write(m, pieces, record),
        _ => read(m, pieces, record),
    }
}

pub fn with_memory(m: &Machine, memory: MemoryOperand) -> Instruction {
    forms::with_memory(Access::of(m).unlocked(), memory)
}

/// The instruction with `reg` for its operand, if it has such a form.
pub fn with_register(m: &mut Machine, reg: Reg) -> Option<Instruction> {
    let (operand, mut instruction) = (m.node.operand(), Access::of(m).unlocked());
    let is_scalar = matches!(operand.size, 1 | 2 | 4 | 8) && !instruction.is_broadcast();
    instruction.set_op_kind(operand.position, OpKind::Register);
    instruction.set_op_register(operand.position, sized(reg, operand.size));
    (is_scalar && m.node.effects.control == Control::Next && m.out.can_encode(&instruction))
        .then_some(instruction)
}

fn read(m: &mut Machine, pieces: &[Piece], record: Record) -> Path {
    use Code::{Mov_r32_rm32, Mov_r64_rm64, Movsxd_r64_rm32, Movzx_r32_rm8, Movzx_r32_rm16};
    let (instruction, code) = (&m.node.instruction, m.node.instruction.code());
    if let Mov_r64_rm64 | Mov_r32_rm32 | Movzx_r32_rm8 | Movzx_r32_rm16 | Movsxd_r64_rm32 = code
        && let [piece] = pieces
        && let Some(to) = number(instruction.op0_register()).filter(|&to| to != RSP)
    {
        load::piece(m, to, piece, record, true);
        if code == Movsxd_r64_rm32 {
            asm!(m.out; movsxd Rq(to), Rd(to));
        }
        return finish(m);
    }
    let value = m.temporary();
    if let Some(instruction) = with_register(m, value) {
        load::word(m, value, pieces, 0, record);
        return run_on(m, instruction);
    }
    if let Some(to) = forms::whole_xmm_load(instruction)
        && is_x86_feature_detected!("sse4.1")
    {
        // A wide load cannot be forwarded from two narrow stores to the buffer.
        let high = m.temporary();
        load::word(m, value, pieces, 0, record);
        load::word(m, high, pieces, 8, record);
        if instruction.encoding() == EncodingKind::Legacy {
            asm!(m.out; movq Rx(to), Rq(value); pinsrq Rx(to), Rq(high), 1);
        } else {
            asm!(m.out; vmovq Rx(to), Rq(value); vpinsrq Rx(to), Rx(to), Rq(high), 1);
        }
        return finish(m);
    }
    for at in (0..m.node.operand().size).step_by(8) {
        load::word(m, value, pieces, at, record);
        m.out.store(m.out.buffer(at), value, 8);
    }
    run_on(m, with_memory(m, m.out.buffer(0)))
}

fn write(m: &mut Machine, pieces: &[Piece], record: Record) -> Path {
    let instruction = &m.node.instruction;
    let plain_store = instruction.mnemonic() == Mnemonic::Mov && !forms::has_high_byte(instruction);
    let source = if let (true, Some(from)) = (plain_store, number(instruction.op1_register())) {
        Source::Register(from)
    } else if let (true, Ok(value)) = (plain_store, instruction.try_immediate(1)) {
        Source::Immediate(value & low_bytes(m.node.operand().size))
    } else {
        m.prepare_flags();
        m.snapshot();
        m.out.encode(Ok(with_memory(m, m.out.buffer(0))));
        Source::Buffer
    };
    store::pieces(m, pieces, source, record);
    finish(m)
}

/// The instruction runs once for its value and, after the store, once more for its flags:
/// until then a misfit must still find the flags that it started with.
fn modify(m: &mut Machine, pieces: &[Piece], record: Record) -> Path {
    let (node, new) = (m.node, m.temporary());
    let needs_flags = node.flags_after & node.effects.flags_written != 0;
    let old = if needs_flags { m.temporary() } else { new };
    let Some((on_new, on_old)) = with_register(m, new).zip(with_register(m, old)) else {
        return slow::access(m, Declined::Unrepeatable);
    };
    m.free_flags();
    load::word(m, old, pieces, 0, record);
    m.out.add_constant(new, old, 0);
    if node.effects.flags_read != 0 {
        m.load_flags();
    }
    m.out.encode(Ok(on_new));
    store::pieces(m, pieces, Source::Register(new), record);
    if node.flags_after != 0 {
        m.restore_flags();
    }
    if needs_flags {
        m.out.encode(Ok(on_old));
    }
    finish(m)
}
