//! The encodings, as code: loads that decode, and stores that check and encode.

use std::mem::offset_of;

use analysis::layout::{Encoding, Field, WINDOW_BITS, low_bytes, sign_extend};
use dynasmrt::DynamicLabel;
use iced_x86::{Code, Instruction, MemoryOperand};

use crate::PoolId;
use crate::access::Piece;
use crate::descriptors::{OUTLIER_BIT, Scratch, WINDOW_ENTRIES, WINDOW_PROBES, WindowEntry, at};
use crate::effects::{Reg, sized};
use crate::guard::Record;
use crate::region::Trap;
use crate::versions::{Emitter, Path, asm};

/// Where the bytes of a store come from.
#[derive(Clone, Copy)]
pub enum Source {
    Register(Reg),
    Immediate(u64),
    Buffer,
}

/// Cuts `len` bytes into accesses of 8, 4, 2 and 1, as (offset, size).
fn accesses(len: usize) -> impl Iterator<Item = (usize, usize)> {
    [8, 4, 2, 1]
        .into_iter()
        .filter(move |size| len & size != 0)
        .map(move |size| (len & !(2 * size - 1), size))
}

impl Emitter<'_> {
    pub fn load_bytes(&mut self, to: Reg, from: MemoryOperand, size: usize) {
        let code = match size {
            1 => Code::Movzx_r32_rm8,
            2 => Code::Movzx_r32_rm16,
            4 => Code::Mov_r32_rm32,
            _ => Code::Mov_r64_rm64,
        };
        self.encode(Instruction::with2(code, sized(to, size.max(4)), from));
    }

    pub fn store_bytes(&mut self, to: MemoryOperand, from: Reg, size: usize) {
        let code = match size {
            1 => Code::Mov_rm8_r8,
            2 => Code::Mov_rm16_r16,
            4 => Code::Mov_rm32_r32,
            _ => Code::Mov_rm64_r64,
        };
        self.encode(Instruction::with2(code, to, sized(from, size)));
    }

    pub fn store_immediate(&mut self, to: MemoryOperand, value: u64, size: usize) {
        let code = match size {
            1 => Code::Mov_rm8_imm8,
            2 => Code::Mov_rm16_imm16,
            4 => Code::Mov_rm32_imm32,
            _ => Code::Mov_rm64_imm32,
        };
        self.encode(Instruction::with2(
            code,
            to,
            sign_extend(value, size.min(4)) as i32,
        ));
    }

    /// Keeps the flags.
    fn load_immediate(&mut self, to: Reg, value: u64) {
        match u32::try_from(value) {
            Ok(value) => asm!(self; mov Rd(to), value as i32),
            Err(_) => asm!(self; mov Rq(to), QWORD value as i64),
        }
    }

    /// Keeps `len` bytes of `reg`, from byte `skip`.
    fn extract(&mut self, reg: Reg, skip: usize, len: usize) {
        if skip > 0 {
            asm!(self; shr Rq(reg), 8 * skip as i8);
        }
        match len {
            _ if skip + len == 8 => {}
            1 => asm!(self; movzx Rd(reg), Rb(reg)),
            2 => asm!(self; movzx Rd(reg), Rw(reg)),
            4 => asm!(self; mov Rd(reg), Rd(reg)),
            _ => asm!(self; shl Rq(reg), 64 - 8 * len as i8; shr Rq(reg), 64 - 8 * len as i8),
        }
    }

    /// Loads the 8 bytes at `at` in the operand, or as many as it has, zero-extended.
    pub fn load_word(&mut self, to: Reg, pieces: &[Piece], at: usize, record: Record) {
        let clip = |piece: &Piece| {
            let (start, end) = (piece.at.max(at), (piece.at + piece.len).min(at + 8));
            (start < end).then(|| Piece {
                at: start - at,
                skip: piece.skip + start - piece.at,
                len: end - start,
                ..*piece
            })
        };
        let must_touch = at == 0 && !pieces.iter().any(Piece::touches_record);
        let (stored, constant): (Vec<Piece>, Vec<Piece>) = pieces
            .iter()
            .filter_map(clip)
            .partition(Piece::touches_record);
        let constant: u64 = constant
            .iter()
            .map(|piece| constant_of(piece) << (8 * piece.at))
            .sum();
        let Some((first, rest)) = stored.split_first() else {
            if must_touch {
                self.touch(to, record);
            }
            return self.load_immediate(to, constant);
        };
        if first.at > 0 || !rest.is_empty() || constant != 0 {
            self.free_flags();
        }
        self.load_piece(to, first, record, false);
        if first.at > 0 {
            asm!(self; shl Rq(to), 8 * first.at as i8);
        }
        if rest.is_empty() && constant == 0 {
            return;
        }
        let part = self.temporary();
        for piece in rest {
            self.load_piece(part, piece, record, false);
            asm!(self; shl Rq(part), 8 * piece.at as i8; or Rq(to), Rq(part));
        }
        if constant != 0 {
            self.load_immediate(part, constant);
            asm!(self; or Rq(to), Rq(part));
        }
        self.release(part);
    }

    /// Without this, a loop that reads only constant fields would never notice a switch.
    pub fn touch(&mut self, spare: Reg, record: Record) {
        self.snapshot();
        self.load_bytes(spare, record.operand(0), 1);
    }

    /// Loads a piece, zero-extended. The record is read once and first, so `to` may be one of
    /// the registers that address it. It is `alone` if it is all that the instruction does.
    pub fn load_piece(&mut self, to: Reg, piece: &Piece, record: Record, alone: bool) {
        let field = piece.field;
        if !piece.touches_record() {
            if alone {
                self.touch(to, record);
            }
            return self.load_immediate(to, constant_of(piece));
        }
        let stored = piece.stored();
        if !field.is_coded() && stored.is_power_of_two() {
            self.snapshot();
            return self.load_bytes(
                to,
                record.operand(piece.record_offset() + piece.skip),
                stored,
            );
        }
        if field.is_pointer() || !piece.is_whole() || !field.is_coded() {
            self.free_flags();
        }
        let from = record.operand(piece.record_offset());
        match field.encoding {
            Encoding::Narrow {
                bytes,
                signed: true,
            } => {
                let code = match bytes {
                    1 => Code::Movsx_r64_rm8,
                    2 => Code::Movsx_r64_rm16,
                    _ => Code::Movsxd_r64_rm32,
                };
                self.snapshot();
                self.encode(Instruction::with2(code, sized(to, 8), from));
                self.extract(to, piece.skip, piece.len);
            }
            Encoding::Index { .. } | Encoding::Window => {
                self.load_pointer(to, field, from, alone);
                self.extract(to, piece.skip, piece.len);
            }
            _ => {
                // An odd number of bytes: two loads that overlap.
                let (size, high) = (1 << stored.ilog2(), self.temporary());
                let start = piece.record_offset() + piece.skip;
                self.snapshot();
                self.load_bytes(high, record.operand(start + stored - size), size);
                self.snapshot();
                self.load_bytes(to, record.operand(start), size);
                asm!(self; shl Rq(high), 8 * (stored - size) as i8; or Rq(to), Rq(high));
                self.release(high);
            }
        }
    }

    fn load_pointer(&mut self, to: Reg, field: Field, from: MemoryOperand, is_last: bool) {
        let Encoding::Index {
            target, outliers, ..
        } = field.encoding
        else {
            self.snapshot();
            self.load_bytes(to, from, field.bytes());
            if is_last {
                self.pinned = self.node().effects.uses();
                self.state.keep_records(self.later_bases());
            }
            let spare = self.temporary();
            self.decode_window(to, spare);
            return self.release(spare);
        };
        self.snapshot();
        self.load_bytes(to, from, field.bytes());
        self.decode_index(to, target, outliers, true);
    }

    pub fn decode_outlier(&mut self, code: Reg) {
        let (spare, parked) = (
            Reg::from(code == 0),
            self.scratch(offset_of!(Scratch, parked)),
        );
        asm!(self; fs mov [parked], Rq(spare); btr Rd(code), BYTE OUTLIER_BIT as i8);
        self.decode_window(code, spare);
        asm!(self; fs mov Rq(spare), [parked]);
    }

    fn decode_window(&mut self, code: Reg, spare: Reg) {
        asm!(self
            ; mov Rd(spare), Rd(code)
            ; shr Rd(spare), WINDOW_BITS as i8
            ; add Rq(code), [Rq(spare) * 8 + at::WINDOW_DELTAS]
        );
    }

    /// Loads `len` bytes from `at` in the source, zero-extended.
    fn fetch(&mut self, to: Reg, source: Source, at: usize, len: usize) {
        match source {
            Source::Immediate(value) => {
                self.load_immediate(to, (value >> (8 * at)) & low_bytes(len))
            }
            Source::Register(from) if at == 0 && len == 4 => asm!(self; mov Rd(to), Rd(from)),
            Source::Register(from) => {
                asm!(self; mov Rq(to), Rq(from));
                self.extract(to, at, len);
            }
            Source::Buffer => {
                self.load_bytes(to, self.buffer(at), len.next_power_of_two());
                if !len.is_power_of_two() {
                    self.extract(to, 0, len);
                }
            }
        }
    }

    /// Checks every piece, and only then stores any.
    pub fn store(&mut self, pieces: &[Piece], source: Source, record: Record) {
        if let Source::Immediate(value) = source
            && let Some(stores) = immediate_stores(pieces, value)
        {
            for &(offset, value, size) in &stores {
                self.snapshot();
                self.store_immediate(record.operand(offset), value, size);
            }
            if stores.is_empty() {
                let spare = self.temporary();
                self.touch(spare, record);
            }
            return;
        }
        self.free_flags();
        let code = self.temporary();
        for piece in pieces
            .iter()
            .filter(|piece| piece.field.encoding != Encoding::Raw)
        {
            self.check(code, *piece, source);
            if piece.field.is_pointer() && pieces.len() > 1 {
                self.store_bytes(self.buffer(piece.at), code, 8);
            }
        }
        for piece in pieces.iter().filter(|piece| piece.touches_record()) {
            let len = if piece.field.is_coded() {
                piece.field.bytes()
            } else {
                piece.stored()
            };
            for (offset, size) in accesses(len) {
                let from = match source {
                    _ if piece.field.is_pointer() && pieces.len() == 1 => code,
                    Source::Register(from) if piece.at + offset == 0 => from,
                    _ => {
                        self.fetch(code, source, piece.at + offset, size);
                        code
                    }
                };
                self.snapshot();
                self.store_bytes(
                    record.operand(piece.record_offset() + piece.skip + offset),
                    from,
                    size,
                );
            }
        }
        if !pieces.iter().any(Piece::touches_record) {
            self.touch(code, record);
        }
    }

    /// Traps unless the piece's value fits. Leaves a pointer's code in `code`.
    fn check(&mut self, code: Reg, piece: Piece, source: Source) {
        let small = |value: u64| i32::try_from(value).ok();
        let spare = match piece.field.encoding {
            Encoding::Constant { .. } if small(constant_of(&piece)).is_some() => code,
            Encoding::Narrow { signed: false, .. }
            | Encoding::Index {
                outliers: false, ..
            } => code,
            _ => self.temporary(),
        };
        let misfit = self.cold(move |emitter| {
            let value = emitter.scratch(offset_of!(Scratch, misfit));
            emitter.fetch(code, source, piece.at, piece.len);
            asm!(emitter; fs mov [value], Rq(code));
            emitter.trap(Trap::Misfit {
                at: piece.at as u8,
                len: piece.len as u8,
            })
        });
        match piece.field.encoding {
            Encoding::Window => self.encode_window([code, spare], piece, source, 0, misfit),
            Encoding::Index {
                target,
                bytes,
                outliers,
            } => {
                let done = self.label();
                let outlier = |emitter: &mut Self| {
                    emitter.cold(move |emitter| {
                        emitter.encode_window([code, spare], piece, source, 0, misfit);
                        asm!(emitter; bts Rd(code), BYTE OUTLIER_BIT as i8; jc =>misfit; jmp =>done);
                        Path::Ended
                    })
                };
                let otherwise = if outliers { outlier(self) } else { misfit };
                self.fetch(code, source, piece.at, 8);
                self.encode_index(code, target, bytes, done, otherwise);
            }
            Encoding::Narrow {
                bytes,
                signed: true,
            } => {
                self.fetch(code, source, piece.at, piece.len);
                match bytes {
                    1 => asm!(self; movsx Rq(spare), Rb(code)),
                    2 => asm!(self; movsx Rq(spare), Rw(code)),
                    _ => asm!(self; movsxd Rq(spare), Rd(code)),
                }
                match piece.len {
                    8 => asm!(self; cmp Rq(spare), Rq(code)),
                    4 => asm!(self; cmp Rd(spare), Rd(code)),
                    _ => asm!(self; cmp Rw(spare), Rw(code)),
                }
                asm!(self; jne =>misfit);
            }
            _ if piece.stored() == piece.len => {}
            _ if piece.stored() > 0 => {
                self.fetch(code, source, piece.at, piece.len);
                asm!(self; shr Rq(code), 8 * piece.stored() as i8; jnz =>misfit);
            }
            _ => {
                self.fetch(code, source, piece.at, piece.len);
                match small(constant_of(&piece)) {
                    Some(0) => asm!(self; test Rq(code), Rq(code)),
                    Some(value) => asm!(self; cmp Rq(code), value),
                    None => {
                        asm!(self; mov Rq(spare), QWORD constant_of(&piece) as i64; cmp Rq(code), Rq(spare))
                    }
                }
                asm!(self; jne =>misfit);
            }
        }
        if spare != code {
            self.release(spare);
        }
    }

    /// Counting from object 1 keeps the address of object 0 from becoming null.
    fn encode_index(
        &mut self,
        reg: Reg,
        pool: PoolId,
        bytes: u8,
        done: DynamicLabel,
        otherwise: DynamicLabel,
    ) {
        asm!(self; test Rq(reg), Rq(reg); jz =>done; sub Rq(reg), [at::first(pool)]);
        self.divide_exactly(reg, pool);
        if bytes < 4 {
            asm!(self; cmp Rq(reg), low_bytes(bytes.into()) as i32; jae =>otherwise);
        }
        asm!(self; cmp Rq(reg), [at::reach(pool)]; jae =>otherwise; inc Rd(reg); =>done);
    }

    fn encode_window(
        &mut self,
        regs @ [code, entry]: [Reg; 2],
        piece: Piece,
        source: Source,
        probe: usize,
        misfit: DynamicLabel,
    ) {
        const ENTRY_BITS: u32 = size_of::<WindowEntry>().ilog2();
        let done = self.label();
        let otherwise = if probe + 1 == WINDOW_PROBES.len() {
            misfit
        } else {
            self.cold(move |emitter| {
                emitter.encode_window(regs, piece, source, probe + 1, misfit);
                asm!(emitter; jmp =>done);
                Path::Ended
            })
        };
        self.fetch(code, source, piece.at, 8);
        asm!(self; mov Rq(entry), Rq(code); shr Rq(entry), (WINDOW_BITS - ENTRY_BITS) as i8);
        if probe > 0 {
            asm!(self; add Rd(entry), (WINDOW_PROBES[probe] << ENTRY_BITS) as i32);
        }
        asm!(self
            ; and Rd(entry), ((WINDOW_ENTRIES - 1) << ENTRY_BITS) as i32
            ; sub Rq(code), [Rq(entry) + at::WINDOW_STARTS]
            ; cmp Rq(code), 1 << WINDOW_BITS
            ; jae =>otherwise
            ; add Rd(code), [Rq(entry) + at::WINDOW_CODES]
            ; =>done
        );
    }
}

/// The value of a piece that is not stored.
fn constant_of(piece: &Piece) -> u64 {
    (piece.field.constant() >> (8 * piece.skip)) & low_bytes(piece.len)
}

/// The (record offset, value, size) of each store, if `value` is known to fit.
fn immediate_stores(pieces: &[Piece], value: u64) -> Option<Vec<(usize, u64, usize)>> {
    let mut stores = Vec::new();
    for piece in pieces {
        let value = (value >> (8 * piece.at)) & low_bytes(piece.len);
        let len = if piece.field.is_coded() {
            piece.field.bytes()
        } else {
            piece.stored()
        };
        let fits = match piece.field.encoding {
            Encoding::Index { .. } => value == 0,
            Encoding::Window => value >> WINDOW_BITS == 0,
            Encoding::Narrow { signed: true, .. } => {
                sign_extend(value, len) == sign_extend(value, piece.len)
            }
            _ => value & !low_bytes(len) == constant_of(piece),
        };
        if !fits {
            return None;
        }
        let start = piece.record_offset() + piece.skip;
        stores.extend(
            accesses(len).map(|(offset, size)| (start + offset, value >> (8 * offset), size)),
        );
    }
    Some(stores)
}
