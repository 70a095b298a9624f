//! Loads that decode.

use analysis::layout::{Encoding, low_bytes};
use iced_x86::{Code, Instruction};
use lifter::x86::Reg;

use super::{Piece, extract, touch};
use crate::descriptors::{HOP_EXCEPTION, HOP_TO_ITSELF, at};
use crate::lower::machine::{Machine, Path, Record};
use crate::output::asm;

/// Loads the 8 bytes at `at` in the operand, or as many as it has, zero-extended.
pub fn word(m: &mut Machine, to: Reg, pieces: &[Piece], at: usize, record: Record) {
    let clip = |piece: &Piece| {
        let (start, end) = (piece.at.max(at), (piece.at + piece.len).min(at + 8));
        (start < end).then(|| Piece {
            at: start - at,
            skip: piece.skip + start - piece.at,
            len: end - start,
            ..*piece
        })
    };
    let (stored, constant): (Vec<Piece>, Vec<Piece>) =
        (pieces.iter().filter_map(clip)).partition(Piece::touches_record);
    let constant: u64 = constant.iter().map(|it| it.constant() << (8 * it.at)).sum();
    let Some((first, rest)) = stored.split_first() else {
        if at == 0 && !pieces.iter().any(Piece::touches_record) {
            touch(m, to, record);
        }
        return m.out.load_immediate(to, constant);
    };
    if first.at > 0 || !rest.is_empty() || constant != 0 {
        m.free_flags();
    }
    piece(m, to, first, record, false);
    if first.at > 0 {
        asm!(m.out; shl Rq(to), 8 * first.at as i8);
    }
    if rest.is_empty() && constant == 0 {
        return;
    }
    let part = m.temporary();
    for other in rest {
        piece(m, part, other, record, false);
        asm!(m.out; shl Rq(part), 8 * other.at as i8; or Rq(to), Rq(part));
    }
    if constant != 0 {
        m.out.load_immediate(part, constant);
        asm!(m.out; or Rq(to), Rq(part));
    }
    m.release(part);
}

/// Whether one load of a triple would wait for a store to reach the cache, as it does unless that has all of its bytes.
pub fn would_stall(m: &Machine, piece: &Piece, start: Record) -> bool {
    piece.stored() == 3 && m.trail.has_stored(piece.around_triple(start).0.bytes(4))
}

fn keeps_flags(m: &Machine) -> bool {
    m.node.before.flags != 0 && !m.state.flags_saved
}

/// Loads the code of a whole field that starts at `start`, zero-extended.
fn code(m: &mut Machine, to: Reg, piece: &Piece, start: Record) {
    match would_stall(m, piece, start) && !keeps_flags(m) {
        true => in_two_parts(m, to, start, [2, 1], 2),
        false => code_at_once(m, to, piece, start),
    }
}

/// Joins a load of `sizes[0]` bytes from `start`, and one of `sizes[1]` from `distance` after that.
fn in_two_parts(m: &mut Machine, to: Reg, start: Record, sizes: [usize; 2], distance: usize) {
    m.free_flags();
    let high = m.temporary();
    m.snapshot();
    m.out.load(high, start.operand(distance), sizes[1]);
    m.snapshot();
    m.out.load(to, start.operand(0), sizes[0]);
    asm!(m.out; shl Rq(high), 8 * distance as i8; or Rq(to), Rq(high));
    m.release(high);
}

/// Like [`code`], by one load and with no other register.
pub fn code_at_once(m: &mut Machine, to: Reg, piece: &Piece, start: Record) {
    if piece.stored() != 3 {
        m.snapshot();
        return m.out.load(to, start.operand(0), piece.stored());
    }
    if piece.takes_byte_before {
        m.free_flags();
    }
    m.snapshot();
    m.out.load(to, piece.around_triple(start).0.operand(0), 4);
    if piece.takes_byte_before {
        asm!(m.out; shr Rd(to), 8);
    } else if keeps_flags(m) {
        asm!(m.out; bswap Rd(to); mov Rb(to), 0; bswap Rd(to));
    } else {
        asm!(m.out; and Rd(to), low_bytes(3) as i32);
    }
}

/// Loads the index that a whole field at `start` leads to. A hop that has an exception leaves the path.
pub fn index(m: &mut Machine, to: Reg, piece: &Piece, start: Record) {
    let Encoding::Hop { target, usual } = piece.field.encoding else {
        return code(m, to, piece, start);
    };
    m.free_flags();
    let (pinned, piece) = (m.pinned, *piece);
    let own = m.index_holder(start, target);
    let hop = if own == to { m.temporary() } else { to };
    let compare = move |m: &mut Machine, code: u8| {
        m.snapshot();
        (m.out).encode(Instruction::with2(
            Code::Cmp_rm8_imm8,
            start.operand(0),
            u32::from(code),
        ));
    };
    let any_distance = move |m: &mut Machine| {
        let exception = m.cold(|_| Path::MeetsException);
        compare(m, HOP_EXCEPTION);
        asm!(m.out; je =>exception);
        code(m, hop, &piece, start);
        asm!(m.out; lea Rq(to), [Rq(own) + Rq(hop) - i32::from(HOP_TO_ITSELF)]; cmovb Rq(to), [at::ZERO]);
    };
    m.record_to_index(own, start, target);
    match usual {
        None => any_distance(m),
        // With a branch that is predicted, a walk waits for no load, and runs ahead over many objects.
        Some(distance) => {
            let done = m.out.label();
            let unusual = m.cold(move |m| {
                any_distance(m);
                asm!(m.out; jmp =>done);
                Path::Ended
            });
            compare(m, HOP_TO_ITSELF.wrapping_add_signed(distance));
            asm!(m.out; jne =>unusual; lea Rq(to), [Rq(own) + i32::from(distance)]; =>done);
        }
    }
    m.pinned = pinned;
}

/// Loads a piece, zero-extended. The record is read once and first, so `to` may be one of
/// the registers that address it. It is `alone` if it is all that the instruction does.
pub fn piece(m: &mut Machine, to: Reg, piece: &Piece, record: Record, alone: bool) {
    let (field, stored) = (piece.field, piece.stored());
    if !field.is_coded() {
        return as_it_is(m, to, piece, record, alone);
    }
    let is_decoded = matches!(field.encoding, Encoding::Index { .. } | Encoding::Window);
    if is_decoded || !piece.is_whole() {
        m.free_flags();
    }
    let start = record.plus(field.record_offset.into());
    match field.encoding {
        Encoding::Narrow { .. } => {
            m.snapshot();
            m.out.load_signed(to, start.operand(0), stored);
        }
        Encoding::Index {
            target, outliers, ..
        } => {
            code(m, to, piece, start);
            m.decode_index(to, target, outliers, true);
        }
        Encoding::Hop { target, .. } => {
            index(m, to, piece, start);
            m.decode_index(to, target, false, true);
        }
        Encoding::Palette { palette } => {
            code(m, to, piece, start);
            asm!(m.out; mov Rq(to), [Rq(to) * 8 + at::palette(palette)]);
        }
        Encoding::Window => {
            code(m, to, piece, start);
            if alone {
                m.unpin();
                m.state.keep_records(m.later_bases());
            }
            let spare = m.temporary();
            m.decode_window(to, spare);
            m.release(spare);
        }
        Encoding::Constant { .. } | Encoding::Raw => unreachable!("it is coded"),
    }
    extract(m, to, piece.skip, piece.len);
}

fn as_it_is(m: &mut Machine, to: Reg, piece: &Piece, record: Record, alone: bool) {
    let (start, stored) = (piece.record_offset(), piece.stored());
    if stored == 0 {
        if alone {
            touch(m, to, record);
        }
        m.out.load_immediate(to, piece.constant());
    } else if stored.is_power_of_two()
        || stored == piece.field.bytes() && piece.field.encoding != Encoding::Raw
    {
        code(m, to, piece, record.plus(start as i64));
    } else {
        // An odd number of bytes: two loads that overlap.
        let size = 1 << stored.ilog2();
        in_two_parts(m, to, record.plus(start as i64), [size; 2], stored - size);
    }
}
