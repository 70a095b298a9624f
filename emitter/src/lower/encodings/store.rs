//! Stores that check and encode.

use std::mem::offset_of;

use analysis::layout::{Encoding, WINDOW_BITS, low_bytes, sign_extend};
use dynasmrt::DynamicLabel;
use lifter::x86::Reg;

use super::{Piece, extract, touch};
use crate::descriptors::{
    HOP_EXCEPTION, HOP_TO_ITSELF, OUTLIER_BIT, PALETTE_MIX, PALETTE_PLACES, PALETTE_SHIFT, PoolId,
    Scratch, WINDOW_ENTRIES, WINDOW_PROBES, WindowEntry, at,
};
use crate::lower::machine::{Machine, Path, Record};
use crate::output::{Trap, asm};

/// Where the bytes of a store come from.
#[derive(Clone, Copy)]
pub enum Source {
    Register(Reg),
    Immediate(u64),
    Buffer,
}

impl Source {
    /// Loads `len` bytes from `at` in it, zero-extended.
    fn fetch(self, m: &mut Machine, to: Reg, at: usize, len: usize) {
        match self {
            Self::Immediate(it) => m.out.load_immediate(to, (it >> (8 * at)) & low_bytes(len)),
            Self::Register(from) if at == 0 && len == 4 => asm!(m.out; mov Rd(to), Rd(from)),
            Self::Register(from) => {
                asm!(m.out; mov Rq(to), Rq(from));
                extract(m, to, at, len);
            }
            Self::Buffer => {
                m.out.load(to, m.out.buffer(at), len.next_power_of_two());
                if !len.is_power_of_two() {
                    extract(m, to, 0, len);
                }
            }
        }
    }
}

/// Cuts `len` bytes into accesses of 8, 4, 2 and 1, as (offset, size).
fn accesses(len: usize) -> impl Iterator<Item = (usize, usize)> {
    let sizes = [8, 4, 2, 1].into_iter().filter(move |size| len & size != 0);
    sizes.map(move |size| (len & !(2 * size - 1), size))
}

/// Whether the piece's part of `value` is known to fit, and to be its own code.
fn fits(piece: &Piece, value: u64) -> bool {
    let value = (value >> (8 * piece.at)) & low_bytes(piece.len);
    let len = piece.stored();
    match piece.field.encoding {
        Encoding::Index { .. } | Encoding::Palette { .. } | Encoding::Hop { .. } => value == 0,
        Encoding::Window => value >> WINDOW_BITS == 0,
        Encoding::Narrow { signed: true, .. } => {
            sign_extend(value, len) == sign_extend(value, piece.len)
        }
        _ => value & !low_bytes(len) == piece.constant(),
    }
}

/// Checks every piece, and only then stores any.
pub fn pieces(m: &mut Machine, pieces: &[Piece], source: Source, record: Record) {
    let parts = pieces.iter().flat_map(|piece| {
        let to = move |offset| record.operand(piece.record_offset() + offset);
        accesses(piece.stored()).map(move |(at, size)| (piece, piece.at + at, to(at), size))
    });
    let mut spare = None;
    if let Source::Immediate(value) = source
        && pieces.iter().all(|piece| fits(piece, value))
    {
        for (_, at, to, size) in parts {
            m.snapshot();
            m.out.store_immediate(to, value >> (8 * at), size);
        }
    } else {
        m.free_flags();
        let code = *spare.insert(m.temporary());
        for piece in (pieces.iter()).filter(|it| it.field.encoding != Encoding::Raw) {
            match piece.field.encoding {
                Encoding::Hop { target, .. } => hop(m, code, record, target, |m, null, far| {
                    source.fetch(m, code, piece.at, piece.len);
                    address_to_index(m, code, target, 4, [null, far]);
                }),
                _ => check(m, code, *piece, source),
            }
            if piece.field.is_pointer() && pieces.len() > 1 {
                m.out.store(m.out.buffer(piece.at), code, 8);
            }
        }
        for (piece, at, to, size) in parts {
            let from = match source {
                // The second part of a triple's code.
                _ if piece.field.is_pointer() && at > piece.at => {
                    asm!(m.out; shr Rd(code), 16);
                    code
                }
                _ if piece.field.is_pointer() && pieces.len() == 1 => code,
                _ if piece.field.is_pointer() => {
                    m.out.load(code, m.out.buffer(at), 4);
                    code
                }
                Source::Register(from) if at == 0 => from,
                _ => {
                    source.fetch(m, code, at, size);
                    code
                }
            };
            m.snapshot();
            m.out.store(to, from, size);
        }
    }
    if !pieces.iter().any(Piece::touches_record) {
        let spare = spare.unwrap_or_else(|| m.temporary());
        touch(m, spare, record);
    }
}

/// Stores a register that holds an index. An outlier misfits, as a large index does.
pub fn index_in_triple(m: &mut Machine, index: Reg, start: Record) {
    m.free_flags();
    let high = m.temporary();
    let misfit = m.cold(move |m| {
        m.index_to_address(index);
        trap_misfit(m, index, 0, 8)
    });
    asm!(m.out; cmp Rq(index), 1 << 24; jae =>misfit; mov Rd(high), Rd(index); shr Rd(high), 16);
    m.snapshot();
    m.out.store(start.operand(0), index, 2);
    m.snapshot();
    m.out.store(start.operand(2), high, 1);
}

/// The same for a hop. An outlier is an exception, as a distant index is.
pub fn index_in_hop(m: &mut Machine, index: Reg, start: Record, pool: PoolId) {
    m.free_flags();
    let code = m.temporary();
    hop(m, code, start, pool, |m, null, _| {
        asm!(m.out; mov Rq(code), Rq(index); test Rq(code), Rq(code); jz =>null);
    });
    m.snapshot();
    m.out.store(start.operand(0), code, 1);
}

/// Leaves in `code` the hop from `record` to the index that `fetch` puts there, or leaves the path. `fetch` is told
/// where to go with null, and with an exception.
fn hop(
    m: &mut Machine,
    code: Reg,
    record: Record,
    pool: PoolId,
    fetch: impl FnOnce(&mut Machine, DynamicLabel, DynamicLabel),
) {
    const LEAST: i32 = HOP_EXCEPTION as i32 + 1;
    let pinned = m.pinned;
    let own = m.index_holder(record, pool);
    let (done, exception) = (m.out.label(), m.cold(|_| Path::MeetsException));
    fetch(m, done, exception);
    m.record_to_index(own, record, pool);
    asm!(m.out
        ; sub Rq(code), Rq(own)
        ; add Rq(code), i32::from(HOP_TO_ITSELF) - LEAST
        ; cmp Rq(code), (1 << 8) - LEAST
        ; jae =>exception
        ; add Rd(code), LEAST
        ; =>done
    );
    m.pinned = pinned;
}

/// Turns the address in `code` into an index of so many `bytes`, or jumps.
fn address_to_index(
    m: &mut Machine,
    code: Reg,
    pool: PoolId,
    bytes: usize,
    [null, other]: [DynamicLabel; 2],
) {
    // Counting from object 1 keeps the address of object 0 from becoming null.
    asm!(m.out; test Rq(code), Rq(code); jz =>null; sub Rq(code), [at::first(pool)]);
    m.divide_exactly(code, pool);
    if bytes < 4 {
        asm!(m.out; cmp Rq(code), low_bytes(bytes) as i32; jae =>other);
    }
    asm!(m.out; cmp Rq(code), [at::reach(pool)]; jae =>other; inc Rd(code));
}

fn trap_misfit(m: &mut Machine, value: Reg, at: usize, len: usize) -> Path {
    m.out.save(offset_of!(Scratch, misfit), value);
    let (at, len) = (at as u8, len as u8);
    m.trap(Trap::Misfit { at, len })
}

/// Traps unless the piece's value fits. Leaves a pointer's code in `code`.
fn check(m: &mut Machine, code: Reg, piece: Piece, source: Source) {
    let fetch = move |m: &mut Machine| source.fetch(m, code, piece.at, piece.len);
    let small = i32::try_from(piece.constant()).ok();
    let needs_spare = match piece.field.encoding {
        Encoding::Constant { .. } => small.is_none(),
        Encoding::Narrow { signed, .. } => signed,
        Encoding::Index { outliers, .. } => outliers,
        _ => true,
    };
    let spare = if needs_spare { m.temporary() } else { code };
    let misfit = m.cold(move |m| {
        fetch(m);
        trap_misfit(m, code, piece.at, piece.len)
    });
    let (regs, stored) = ([code, spare], piece.stored());
    match piece.field.encoding {
        Encoding::Window => window(m, regs, fetch, 0, misfit),
        Encoding::Palette { palette } => {
            source.fetch(m, spare, piece.at, piece.len);
            place_in_palette(m, regs, palette, misfit);
        }
        Encoding::Index {
            target, outliers, ..
        } => {
            let done = m.out.label();
            let outlier = move |m: &mut Machine| {
                window(m, regs, fetch, 0, misfit);
                asm!(m.out; bts Rd(code), BYTE OUTLIER_BIT as i8; jc =>misfit; jmp =>done);
                Path::Ended
            };
            let other = if outliers { m.cold(outlier) } else { misfit };
            fetch(m);
            address_to_index(m, code, target, stored, [done, other]);
            asm!(m.out; =>done);
        }
        Encoding::Narrow { signed: true, .. } => {
            fetch(m);
            match stored {
                1 => asm!(m.out; movsx Rq(spare), Rb(code)),
                2 => asm!(m.out; movsx Rq(spare), Rw(code)),
                _ => asm!(m.out; movsxd Rq(spare), Rd(code)),
            }
            match piece.len {
                8 => asm!(m.out; cmp Rq(spare), Rq(code)),
                4 => asm!(m.out; cmp Rd(spare), Rd(code)),
                _ => asm!(m.out; cmp Rw(spare), Rw(code)),
            }
            asm!(m.out; jne =>misfit);
        }
        _ if stored == piece.len => {}
        _ => {
            fetch(m);
            let constant = piece.constant() as i64;
            match small {
                _ if stored > 0 => asm!(m.out; shr Rq(code), 8 * stored as i8),
                Some(0) => asm!(m.out; test Rq(code), Rq(code)),
                Some(value) => asm!(m.out; cmp Rq(code), value),
                None => asm!(m.out; mov Rq(spare), QWORD constant; cmp Rq(code), Rq(spare)),
            }
            asm!(m.out; jne =>misfit);
        }
    }
    if needs_spare {
        m.release(spare);
    }
}

fn place_in_palette(m: &mut Machine, [code, value]: [Reg; 2], palette: u8, misfit: DynamicLabel) {
    let again = m.out.label();
    let next = m.cold(move |m| {
        asm!(m.out; inc Rd(code); cmp Rq(code), PALETTE_PLACES as i32; jae =>misfit; jmp =>again);
        Path::Ended
    });
    asm!(m.out
        ; imul Rd(code), Rd(value), PALETTE_MIX as i32
        ; shr Rd(code), PALETTE_SHIFT as i8
        ; =>again
        ; cmp Rq(value), [Rq(code) * 8 + at::palette(palette)]
        ; jne =>next
    );
}

/// Looks for the window of the value that `fetch` loads, from this probe on.
fn window(
    m: &mut Machine,
    regs @ [code, entry]: [Reg; 2],
    fetch: impl Fn(&mut Machine) + Copy + 'static,
    probe: usize,
    misfit: DynamicLabel,
) {
    const ENTRY_BITS: u32 = size_of::<WindowEntry>().ilog2();
    let done = m.out.label();
    let otherwise = WINDOW_PROBES.get(probe + 1).map_or(misfit, |_| {
        m.cold(move |m| {
            window(m, regs, fetch, probe + 1, misfit);
            asm!(m.out; jmp =>done);
            Path::Ended
        })
    });
    fetch(m);
    asm!(m.out; mov Rq(entry), Rq(code); shr Rq(entry), (WINDOW_BITS - ENTRY_BITS) as i8);
    if probe > 0 {
        asm!(m.out; add Rd(entry), (WINDOW_PROBES[probe] << ENTRY_BITS) as i32);
    }
    asm!(m.out
        ; and Rd(entry), ((WINDOW_ENTRIES - 1) << ENTRY_BITS) as i32
        ; sub Rq(code), [Rq(entry) + at::WINDOW_STARTS]
        ; cmp Rq(code), 1 << WINDOW_BITS
        ; jae =>otherwise
        ; add Rd(code), [Rq(entry) + at::WINDOW_CODES]
        ; =>done
    );
}
