//! Index conversion: the instructions that mean the same on indices as on addresses.
//!
//! Indices into one pool are ordered as their addresses are, and null is 0 in both. An outlier's
//! code is only equal or unequal to others. None of them has its address's parity.

use analysis::layout::Encoding;
use iced_x86::{Code, Instruction, Mnemonic, OpKind, RflagsBits};
use lifter::x86::{Control, RSP, Reg, forms, has, number, sized};

use crate::lower::control;
use crate::lower::encodings::{Piece, load, store};
use crate::lower::machine::{Machine, Path, Record};
use crate::options::Pass;
use crate::output::asm;
use crate::version::{Held, Holds};

/// Whether nothing reads a flag that comparing codes would set differently.
fn may_compare(m: &Machine, ordered: bool) -> bool {
    let unreliable = match ordered {
        true => RflagsBits::PF | RflagsBits::AF,
        false => !RflagsBits::ZF,
    };
    m.node.flags_after & unreliable == 0
}

/// Before an instruction that sets the flags, decodes the indices that will be needed as addresses while those are live.
/// Decoding them then would have to save the flags.
pub fn before_flags(m: &mut Machine) {
    if m.node.before.flags != 0 || m.node.flags_after == 0 {
        return;
    }
    let (mut kept, mut needed) = (m.state.known().0 & !m.node.effects.writes, 0);
    let mut next = m
        .node
        .next
        .filter(|_| m.node.effects.control == Control::Next);
    while let Some(node) = next.map(|it| m.inputs.node(it))
        && node.before.flags != 0
        && node.effects.control == Control::Next
        && kept != 0
    {
        let instruction = &node.instruction;
        let takes_indices = node.touches
            || forms::copy(instruction).is_some()
            || forms::conditional_move(instruction).is_some();
        needed |= if takes_indices {
            0
        } else {
            node.effects.reads & kept
        };
        (kept, next) = (kept & !node.effects.writes, node.next);
    }
    if needed != 0 {
        m.restore(needed);
        m.unpin();
    }
}

/// Emits a copy, null test or comparison between registers, if that can leave indices be.
pub fn between_registers(m: &mut Machine) -> bool {
    let (instruction, mnemonic) = (&m.node.instruction, m.node.instruction.mnemonic());
    let Some((first, second)) = forms::two_registers(instruction) else {
        return false;
    };
    if mnemonic == Mnemonic::Mov && first != second && first != RSP {
        copy(m, first, second);
        return true;
    }
    let is_shared = |&pool: &_| m.state.index_in(second) == Some(pool);
    let Some(pool) = m.state.index_in(first).filter(is_shared) else {
        return false;
    };
    let outliers = m.state.may_be_outlier(first) || m.state.may_be_outlier(second);
    if forms::conditional_move(instruction).is_some() {
        m.restore_flags();
        control::copy(m);
        m.state.overwrite(1 << first);
        m.state.set_index(first, pool, outliers);
        return true;
    }
    let null_test = mnemonic == Mnemonic::Test && first == second;
    // An outlier need not be an address, and may be negative.
    if null_test && m.node.flags_after & RflagsBits::SF != 0 {
        m.exclude_outlier(first);
    }
    let unaffected =
        null_test && may_compare(m, true) || mnemonic == Mnemonic::Cmp && may_compare(m, !outliers);
    if unaffected {
        control::copy(m);
        (m.state.flags_saved, m.state.tested) = (false, null_test.then_some(first));
    }
    unaffected
}

fn copy(m: &mut Machine, to: Reg, from: Reg) {
    let (index, outliers) = (m.state.index_in(from), m.state.may_be_outlier(from));
    m.give_back(1 << from);
    let both = 1 << to | 1 << from;
    // Nothing else tells that the two are equal, and each would work the record out.
    if index.is_some()
        && !outliers
        && m.node.lap.is_some()
        && m.after().bases & both == both
        && m.node.before.flags == 0
        && m.has(Pass::MergeTests)
    {
        m.hold_record(from);
    }
    control::copy(m);
    m.state.overwrite(1 << to);
    if let Some((holder, mut held)) = m.state.record_of(from) {
        held.of |= 1 << to;
        m.state.set(holder, Holds::Record(held));
    }
    index.inspect(|&pool| m.state.set_index(to, pool, outliers));
    m.state.non_null |= (m.state.non_null >> from & 1) << to;
}

/// Emits an instruction that adds a constant to a pointer, if the sum is known to point into
/// the same object, or as far into a cell nearby. Then it needs no test of its own.
pub fn within_object(m: &mut Machine) -> bool {
    let Some((to, from, distance)) = m.node.pointer_step() else {
        return false;
    };
    // First, because a borrowed register may be holding its own pointer's record.
    m.give_back(1 << from);
    let known = m.state.object_of(from);
    let Some((pool, offset)) =
        known.filter(|_| has(m.after().bases, to) && m.has(Pass::MergeTests))
    else {
        return false;
    };
    let stride = m.stride(pool) as i64;
    let held = m.state.record_of(from).map(|it| it.1);
    let is_step = distance % stride == 0
        && held.is_some_and(|it| it.cell_at(distance, stride as usize).is_some());
    let offset = i64::from(offset) + if is_step { 0 } else { distance };
    if !is_step && !(0..=stride).contains(&offset) {
        return false;
    }
    m.exclude_outlier(from);
    let (mut holder, relative) = m.hold_record(from);
    if has(m.node.effects.uses(), holder) || m.is_needed(holder) {
        let shared = std::mem::replace(&mut holder, m.lasting_register());
        asm!(m.out; mov Rq(holder), Rq(shared));
    }
    let _ = control::original(m);
    let held = Held {
        steps: held.is_some_and(|it| it.steps),
        ..Held::new(to, pool, offset as i16, relative.is_some())
    };
    if is_step {
        let step = distance / stride * m.record_step(held);
        m.out.add_constant(holder, holder, step as i32);
    }
    m.state.set(holder, Holds::Record(held));
    true
}

/// Emits an access to the whole field at `start`, if that is a pointer and no address is needed.
pub fn pointer_access(m: &mut Machine, piece: &Piece, start: Record) -> Option<Path> {
    let (field, stored) = (piece.field, start.operand(0));
    let (instruction, bytes) = (&m.node.instruction, field.bytes());
    let index = match field.encoding {
        Encoding::Index {
            target, outliers, ..
        } => Some((target, outliers)),
        Encoding::Hop { target, .. } => Some((target, false)),
        Encoding::Window | Encoding::Palette { .. } => None,
        _ => return None,
    };
    if instruction.code() == Code::Cmp_rm64_imm8 && instruction.immediate(1) == 0 {
        let ordered = bytes == 4 && matches!(index, Some((_, false)));
        let differing = RflagsBits::PF | if ordered { 0 } else { RflagsBits::SF };
        let null_test = match bytes {
            _ if m.node.flags_after & differing != 0 => return None,
            1 => Instruction::with2(Code::Cmp_rm8_imm8, stored, 0),
            2 => Instruction::with2(Code::Cmp_rm16_imm8, stored, 0),
            3 if m.node.flags_after & RflagsBits::AF != 0 => return None,
            3 if load::would_stall(m, piece, start) => return None,
            3 => {
                let (around, bits) = piece.around_triple(start);
                Instruction::with2(Code::Test_rm32_imm32, around.operand(0), bits)
            }
            _ => Instruction::with2(Code::Cmp_rm32_imm8, stored, 0),
        };
        return Some(control::run_on(m, null_test.ok()?));
    }
    let (target, outliers) = index.filter(|_| instruction.op_count() == 2)?;
    let other = (0..2).find(|&op| instruction.op_register(op).is_gpr64())?;
    let reg = number(instruction.op_register(other)).filter(|&reg| reg != RSP)?;
    if instruction.code() == Code::Mov_r64_rm64 {
        (m.inputs.compressed(target)).filter(|_| m.has(Pass::Indices))?;
        load::index(m, reg, piece, start);
        m.state.overwrite(1 << reg);
        m.state.set_index(reg, target, outliers);
        return Some(Path::Continues);
    }
    m.state.index_in(reg).filter(|&pool| pool == target)?;
    if instruction.code() == Code::Mov_rm64_r64 && bytes == 4 {
        if !outliers {
            m.exclude_outlier(reg);
        }
        m.snapshot();
        m.out.store(stored, reg, 4);
        return Some(Path::Continues);
    }
    if instruction.code() == Code::Mov_rm64_r64 && bytes == 3 {
        store::index_in_triple(m, reg, start);
        return Some(Path::Continues);
    }
    if instruction.code() == Code::Mov_rm64_r64 && field.is_hop() {
        store::index_in_hop(m, reg, start, target);
        return Some(Path::Continues);
    }
    let either = outliers || m.state.may_be_outlier(reg);
    let is_comparison = instruction.mnemonic() == Mnemonic::Cmp && may_compare(m, !either);
    (is_comparison || forms::conditional_move(instruction).is_some()).then(|| {
        let (code, mut on_codes) = (m.temporary(), *instruction);
        on_codes.set_op_kind(1 - other, OpKind::Register);
        on_codes.set_op_register(1 - other, sized(code, 8));
        load::index(m, code, piece, start);
        let path = control::run_on(m, on_codes);
        if !is_comparison {
            m.state.set_index(reg, target, either);
        }
        path
    })
}
