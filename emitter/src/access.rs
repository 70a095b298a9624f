//! Runs one instruction on a record that has been found.
//!
//! Where the record holds the operand's bytes as they are, the instruction itself is redirected.
//! Otherwise it runs on a stand-in for its operand, a register or the scratch buffer, between a
//! load from the record and a store to it.

use std::mem::offset_of;

use analysis::layout::{Demand, Encoding, Field, low_bytes};
use iced_x86::{Code, CpuidFeature, Instruction, MemoryOperand, Mnemonic, OpKind, Register};

use crate::descriptors::Scratch;
use crate::effects::{Control, Operand, Reg, number, sized};
use crate::fields::Source;
use crate::guard::Record;
use crate::region::Trap;

use crate::PoolId;
use crate::versions::{Emitter, Path, asm};

/// The part of one field that an operand covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    /// Its offset is 0, and its record offset is from the start of the operand's stored bytes.
    pub field: Field,
    /// Where the piece starts in the operand, and in the field.
    pub at: usize,
    pub skip: usize,
    pub len: usize,
}

impl Piece {
    pub fn is_whole(&self) -> bool {
        self.len == usize::from(self.field.size)
    }

    /// How many of its bytes are in the record as they are, for a field that is not coded.
    pub fn stored(&self) -> usize {
        self.field.bytes().saturating_sub(self.skip).min(self.len)
    }

    pub fn touches_record(&self) -> bool {
        self.field.is_coded() || self.stored() > 0
    }

    pub fn record_offset(&self) -> usize {
        usize::from(self.field.record_offset)
    }
}

/// How an operand lies over a layout's fields, wherever in the object that is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shape {
    pieces: Vec<Piece>,
    method: Method,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Method {
    Direct,
    StandIn,
    /// The layout has to change first.
    Demand {
        at: u8,
        len: u8,
        demand: Demand,
    },
    /// The instruction cannot be run twice, so a misfit needs the runtime to finish the store.
    Slow,
}

impl Shape {
    pub fn is_slow(&self) -> bool {
        self.method == Method::Slow
    }

    pub fn size(&self) -> usize {
        self.pieces.iter().map(|piece| piece.len).sum()
    }

    pub fn record_bytes(&self) -> usize {
        self.pieces
            .iter()
            .map(|piece| {
                if piece.field.is_coded() {
                    piece.field.bytes()
                } else {
                    piece.stored()
                }
            })
            .sum()
    }

    fn whole_field(&self) -> Option<&Piece> {
        if let [piece] = &self.pieces[..] {
            piece.is_whole().then_some(piece)
        } else {
            None
        }
    }
}

impl Emitter<'_> {
    pub fn operand(&self) -> Operand {
        self.node()
            .effects
            .operand
            .expect("only instructions with an operand are translated")
    }

    /// With one thread, nothing can come between an instruction's load and its store.
    pub fn is_atomic(&self) -> bool {
        self.options.threaded && (self.operand().locked || moves_pair(&self.node().instruction))
    }

    /// The shape of the operand at `offset`, and where its stored bytes start in the record.
    pub fn shape_at(&mut self, pool: PoolId, offset: usize) -> Option<(Shape, usize)> {
        let layout = self.compressed(pool)?.layout;
        let end = Some(offset + self.operand().size).filter(|&end| end <= layout.stride())?;
        let piece = |field: &Field| {
            let start = field.start().max(offset);
            let mut piece = Piece {
                field: Field {
                    offset: 0,
                    ..*field
                },
                at: start - offset,
                skip: start - field.start(),
                len: field.end().min(end) - start,
            };
            if field.encoding == Encoding::Raw {
                // Any part of a raw field is like any other, which lets a loop over text have one shape.
                piece.field.record_offset += piece.skip as u16;
                (piece.field.size, piece.skip) = (piece.len as u8, 0);
            }
            piece
        };
        let mut pieces: Vec<Piece> = layout
            .overlapping(offset, end - offset)
            .iter()
            .map(piece)
            .collect();
        let first = pieces
            .iter()
            .filter(|piece| piece.touches_record())
            .map(Piece::record_offset)
            .min()
            .unwrap_or(0);
        for piece in &mut pieces {
            piece.field.record_offset = if piece.touches_record() {
                piece.field.record_offset - first as u16
            } else {
                0
            };
        }
        let size = end - offset;
        let aligned = layout.record_bytes().is_multiple_of(size)
            && (first + pieces[0].skip).is_multiple_of(size);
        let method = self.method(&pieces, offset % 8 + size <= 8, aligned);
        let planted = usize::from(self.options.wrong_offset && first > 0 && !self.operand().writes);
        Some((Shape { pieces, method }, first - planted))
    }

    /// Like [`Self::shape_at`] for an instruction that may go to the neighbouring fields too. It
    /// reads an index as if it could be an outlier when a like field can, so that they have one shape.
    pub fn element_at(&mut self, pool: PoolId, offset: usize) -> Option<(Shape, usize)> {
        let (mut shape, record_offset) = self.shape_at(pool, offset)?;
        let fields = self.generation(pool).layout.fields();
        for piece in shape.pieces.iter_mut().filter(|_| !self.operand().writes) {
            if let Encoding::Index { target, bytes, .. } = piece.field.encoding {
                let wider = Encoding::Index {
                    target,
                    bytes,
                    outliers: true,
                };
                if fields.iter().any(|field| field.encoding == wider) {
                    piece.field.encoding = wider;
                }
            }
        }
        Some((shape, record_offset))
    }

    fn method(&self, pieces: &[Piece], in_one_word: bool, aligned: bool) -> Method {
        let (operand, node) = (self.operand(), self.node());
        let demand = |at: usize, len: usize, demand| Method::Demand {
            at: at as u8,
            len: len as u8,
            demand,
        };
        let as_they_are = pieces.iter().all(|piece| {
            !piece.field.is_coded()
                && piece.stored() == piece.len
                && piece.record_offset() + piece.skip == pieces[0].skip + piece.at
        });
        let stored = pieces.iter().filter(|piece| piece.touches_record()).count();
        // Constants cannot tear, so a move of one field and some constants is atomic as it is.
        if self.is_atomic() && (operand.locked || stored > 1) {
            return if as_they_are && aligned && pieces.len() == operand.size.div_ceil(8) {
                Method::Direct
            } else {
                demand(0, operand.size, Demand::Raw)
            };
        }
        if self.options.threaded && operand.size <= 8 && stored > 1 {
            return if in_one_word {
                demand(0, operand.size, Demand::Join)
            } else {
                Method::Slow
            };
        }
        // An exchange is locked even without the prefix, and must not straddle a cache line.
        let movable = if operand.size > 8 {
            allows_misalignment(&node.instruction)
        } else {
            aligned || node.instruction.mnemonic() != Mnemonic::Xchg
        };
        if as_they_are
            && movable
            && node.effects.control == Control::Next
            && !has_high_byte(&node.instruction)
        {
            return Method::Direct;
        }
        if !operand.writes {
            return Method::StandIn;
        }
        let x87 = node.instruction.cpuid_features().iter().any(|feature| {
            matches!(
                feature,
                CpuidFeature::FPU | CpuidFeature::FPU287 | CpuidFeature::FPU387
            )
        });
        if operand.masked
            || node.effects.writes != 0
            || x87
            || operand.reads && has_high_byte(&node.instruction)
        {
            return Method::Slow;
        }
        match pieces
            .iter()
            .find(|piece| piece.field.is_coded() && !piece.is_whole())
        {
            Some(piece) => demand(piece.at, piece.len, Demand::Split),
            None => Method::StandIn,
        }
    }

    pub fn access(&mut self, shape: &Shape, record: Record) -> Path {
        let (operand, node) = (self.operand(), self.node());
        if let Method::Demand { at, len, demand } = shape.method {
            return self.trap(Trap::Demand { at, len, demand });
        }
        if let Some(path) = shape
            .whole_field()
            .and_then(|piece| self.pointer_access(piece, record))
        {
            return path;
        }
        self.restore(node.effects.reads);
        match shape.method {
            Method::Direct => self.run_on(with_memory(
                self.unlocked(),
                record.operand(shape.pieces[0].skip),
            )),
            _ if operand.reads && operand.writes => self.modify(shape, record),
            _ if operand.writes => self.write(shape, record),
            _ => self.read(shape, record),
        }
    }

    pub fn unlocked(&self) -> Instruction {
        let mut instruction = self.node().instruction;
        instruction.set_has_lock_prefix(self.is_atomic() && instruction.has_lock_prefix());
        instruction
    }

    /// Runs the current instruction, changed to have another operand.
    pub fn run_on(&mut self, instruction: Instruction) -> Path {
        if self.node().effects.control != Control::Next {
            return self.transfer_through_buffer();
        }
        self.prepare_flags();
        self.snapshot();
        self.encode(Ok(instruction));
        self.finish()
    }

    pub fn in_scratch(&self, offset: usize) -> MemoryOperand {
        MemoryOperand::new(
            Register::None,
            Register::None,
            1,
            self.scratch(offset).into(),
            8,
            false,
            Register::FS,
        )
    }

    pub fn buffer(&self, offset: usize) -> MemoryOperand {
        self.in_scratch(offset_of!(Scratch, buffer) + offset)
    }

    /// The instruction with `reg` for its operand, if it has such a form.
    fn with_register(&mut self, reg: Reg) -> Option<Instruction> {
        let (operand, mut instruction) = (self.operand(), self.unlocked());
        if !matches!(operand.size, 1 | 2 | 4 | 8)
            || self.node().effects.control != Control::Next
            || instruction.is_broadcast()
        {
            return None;
        }
        instruction.set_op_kind(operand.position, OpKind::Register);
        instruction.set_op_register(operand.position, sized(reg, operand.size));
        self.can_encode(&instruction).then_some(instruction)
    }

    fn read(&mut self, shape: &Shape, record: Record) -> Path {
        let instruction = &self.node().instruction;
        let plain_load = matches!(
            instruction.code(),
            Code::Mov_r64_rm64 | Code::Mov_r32_rm32 | Code::Movzx_r32_rm8 | Code::Movzx_r32_rm16
        );
        let extends = instruction.code() == Code::Movsxd_r64_rm32;
        if (plain_load || extends)
            && let [piece] = &shape.pieces[..]
            && let Some(to) =
                number(instruction.op0_register()).filter(|&to| to != crate::effects::RSP)
        {
            self.load_piece(to, piece, record, true);
            if extends {
                asm!(self; movsxd Rq(to), Rd(to));
            }
            return self.finish();
        }
        let value = self.temporary();
        if let Some(instruction) = self.with_register(value) {
            self.load_word(value, &shape.pieces, 0, record);
            return self.run_on(instruction);
        }
        if let Some(to) = whole_xmm_load(instruction) {
            // A wide load cannot be forwarded from two narrow stores to the buffer.
            let high = self.temporary();
            self.load_word(value, &shape.pieces, 0, record);
            self.load_word(high, &shape.pieces, 8, record);
            if instruction.encoding() == iced_x86::EncodingKind::Legacy {
                asm!(self; movq Rx(to), Rq(value); pinsrq Rx(to), Rq(high), 1);
            } else {
                asm!(self; vmovq Rx(to), Rq(value); vpinsrq Rx(to), Rx(to), Rq(high), 1);
            }
            return self.finish();
        }
        for at in (0..shape.size()).step_by(8) {
            self.load_word(value, &shape.pieces, at, record);
            self.store_bytes(self.buffer(at), value, 8);
        }
        self.run_on(with_memory(self.unlocked(), self.buffer(0)))
    }

    fn write(&mut self, shape: &Shape, record: Record) -> Path {
        let instruction = &self.node().instruction;
        let plain_store = instruction.mnemonic() == Mnemonic::Mov && !has_high_byte(instruction);
        let source = if let (true, Some(from)) = (plain_store, number(instruction.op1_register())) {
            Source::Register(from)
        } else if let (true, Ok(value)) = (plain_store, instruction.try_immediate(1)) {
            Source::Immediate(value & low_bytes(shape.size()))
        } else {
            self.prepare_flags();
            self.snapshot();
            self.encode(Ok(with_memory(self.unlocked(), self.buffer(0))));
            Source::Buffer
        };
        self.store(&shape.pieces, source, record);
        self.finish()
    }

    /// The instruction runs once for its value and, after the store, once more for its flags:
    /// until then a misfit must still find the flags that it started with.
    fn modify(&mut self, shape: &Shape, record: Record) -> Path {
        let node = self.node();
        let new = self.temporary();
        let old = if node.flags_after & node.effects.flags_written != 0 {
            self.temporary()
        } else {
            new
        };
        let Some((on_new, on_old)) = self.with_register(new).zip(self.with_register(old)) else {
            return self.slow_access();
        };
        self.free_flags();
        self.load_word(old, &shape.pieces, 0, record);
        if old != new {
            asm!(self; mov Rq(new), Rq(old));
        }
        if node.effects.flags_read != 0 {
            self.load_flags();
        }
        self.encode(Ok(on_new));
        self.store(&shape.pieces, Source::Register(new), record);
        if node.flags_after != 0 {
            self.restore_flags();
        }
        if old != new {
            self.encode(Ok(on_old));
        }
        self.finish()
    }
}

pub fn with_memory(mut instruction: Instruction, memory: MemoryOperand) -> Instruction {
    instruction.set_memory_base(memory.base);
    instruction.set_memory_index(memory.index);
    instruction.set_memory_index_scale(memory.scale);
    instruction.set_memory_displacement64(memory.displacement as u64);
    instruction.set_memory_displ_size(memory.displ_size);
    instruction.set_segment_prefix(memory.segment_prefix);
    instruction
}

/// `ah` and its kind cannot be encoded beside the registers that emitted code may choose.
fn has_high_byte(instruction: &Instruction) -> bool {
    (0..instruction.op_count())
        .any(|op| (Register::AH..=Register::BH).contains(&instruction.op_register(op)))
}

/// The moves of two words that are atomic on a CPU with AVX: Intel's SDM, volume 3, "Guaranteed
/// Atomic Operations".
fn moves_pair(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    let is_aligned_move = matches!(
        instruction.mnemonic(),
        Movaps | Movapd | Movdqa | Vmovaps | Vmovapd | Vmovdqa | Vmovdqa32 | Vmovdqa64
    );
    is_aligned_move && instruction.memory_size().size() == 16 && !instruction.has_op_mask()
}

fn allows_misalignment(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    let unaligned_move = matches!(instruction.mnemonic(), Movups | Movupd | Movdqu | Lddqu);
    let aligned_move = matches!(
        instruction.mnemonic(),
        Vmovaps
            | Vmovapd
            | Vmovdqa
            | Vmovdqa32
            | Vmovdqa64
            | Vmovntps
            | Vmovntpd
            | Vmovntdq
            | Vmovntdqa
    );
    unaligned_move || instruction.encoding() != iced_x86::EncodingKind::Legacy && !aligned_move
}

/// The register of a plain 16-byte load.
fn whole_xmm_load(instruction: &Instruction) -> Option<u8> {
    use Code::*;
    let plain = matches!(
        instruction.code(),
        Movups_xmm_xmmm128
            | Movaps_xmm_xmmm128
            | Movupd_xmm_xmmm128
            | Movapd_xmm_xmmm128
            | Movdqu_xmm_xmmm128
            | Movdqa_xmm_xmmm128
            | VEX_Vmovups_xmm_xmmm128
            | VEX_Vmovaps_xmm_xmmm128
            | VEX_Vmovdqu_xmm_xmmm128
            | VEX_Vmovdqa_xmm_xmmm128
    );
    (plain && is_x86_feature_detected!("sse4.1")).then(|| instruction.op0_register().number() as u8)
}
