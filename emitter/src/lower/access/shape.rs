//! How an operand lies over a layout's fields, and what that leaves its instruction able to do.

use analysis::layout::{Demand, Encoding, Field};
use iced_x86::{Instruction, Mnemonic};
use lifter::x86::{Control, forms};

use crate::declined::Declined;
use crate::descriptors::PoolId;
use crate::graph::Node;
use crate::lower::encodings::Piece;
use crate::lower::inputs::Inputs;
use crate::lower::machine::Machine;

/// The same wherever in an object the operand is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shape {
    pub pieces: Vec<Piece>,
    pub method: Method,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    Direct,
    StandIn,
    /// The layout has to change first, for so many bytes from this one in the operand.
    Demand(Demand, usize, usize),
}

/// An instruction with an operand. It only reads what is known, and emits nothing.
#[derive(Clone, Copy)]
pub struct Access<'a> {
    pub inputs: &'a Inputs<'a>,
    pub node: &'a Node,
}

impl<'a> Access<'a> {
    pub fn of(m: &'a Machine) -> Self {
        let (inputs, node) = (&m.inputs, m.node);
        Self { inputs, node }
    }

    /// With one thread, nothing can come between an instruction's load and its store.
    pub fn is_atomic(self) -> bool {
        self.inputs.options.threaded
            && (self.node.operand().locked || forms::moves_pair(&self.node.instruction))
    }

    /// The instruction, without a lock that it does not need.
    pub fn unlocked(self) -> Instruction {
        let mut instruction = self.node.instruction;
        instruction.set_has_lock_prefix(self.is_atomic() && instruction.has_lock_prefix());
        instruction
    }

    /// The shape of the operand at `offset`, and where its stored bytes start in the record.
    pub fn shape_at(self, pool: PoolId, offset: usize) -> Result<(Shape, usize), Declined> {
        let (layout, operand) = (self.inputs.layout(pool), self.node.operand());
        let (size, end) = (operand.size, offset + operand.size);
        let fields = match end > layout.stride() {
            true => self
                .across_cells(pool, offset)
                .ok_or(Declined::OutsideObject)?,
            false => layout.overlapping(offset, size).to_vec(),
        };
        let piece = |&field: &Field| {
            let start = field.start().max(offset);
            let mut piece = Piece {
                at: start - offset,
                skip: start - field.start(),
                len: field.end().min(end) - start,
                ..Piece::whole(&field, layout)
            };
            if field.encoding == Encoding::Raw {
                // Any part of a raw field is like any other, which lets a loop over text have one shape.
                piece.field.record_offset += piece.skip as u16;
                (piece.field.size, piece.skip) = (piece.len as u8, 0);
            }
            piece
        };
        let mut pieces: Vec<Piece> = fields.iter().map(piece).collect();
        let stored = pieces.iter().filter(|piece| piece.touches_record());
        let first = stored.map(|it| it.field.record_offset).min().unwrap_or(0);
        for piece in &mut pieces {
            piece.field.record_offset = match piece.touches_record() {
                true => piece.field.record_offset - first,
                false => 0,
            };
        }
        let first = usize::from(first);
        let aligned = layout.record_bytes().is_multiple_of(size)
            && (first + pieces[0].skip).is_multiple_of(size);
        let method = self.method(&pieces, offset % 8 + size <= 8, aligned)?;
        Ok((Shape { pieces, method }, first))
    }

    /// The fields under a vector that lies over several cells, as if those were one object. Each cell needs a part that
    /// is stored, since only touching its record shows that its chunk has this layout.
    fn across_cells(self, pool: PoolId, offset: usize) -> Option<Vec<Field>> {
        let (layout, operand) = (self.inputs.layout(pool), self.node.operand());
        let (stride, end) = (layout.stride(), offset + operand.size);
        let is_plain = operand.size > 8
            && offset.is_multiple_of(8)
            && offset < stride
            && !(operand.reads && operand.writes);
        (is_plain && self.inputs.program.has_cells(pool) && !self.is_atomic()).then_some(())?;
        let mut fields = Vec::new();
        for (cell, start) in (0..).zip((0..end).step_by(stride)) {
            let from = offset.saturating_sub(start);
            let own = layout.overlapping(from, stride.min(end - start) - from);
            own.iter().any(|it| it.bytes() > 0).then_some(())?;
            fields.extend(own.iter().map(|it| Field {
                offset: it.offset + start as u16,
                record_offset: it.record_offset + cell * layout.record_bytes() as u16,
                ..*it
            }));
        }
        Some(fields)
    }

    /// Like [`Self::shape_at`] for an instruction that may go to the neighbouring fields too, so that like ones have
    /// one shape. It reads an index as if it could be an outlier when a like field can, and a triple as the last of its run.
    pub fn element_at(self, pool: PoolId, offset: usize) -> Result<(Shape, usize), Declined> {
        let (mut shape, record_offset) = self.shape_at(pool, offset)?;
        let layout = self.inputs.layout(pool);
        let fields = layout.fields();
        for piece in shape.pieces.iter_mut().filter(|it| it.field.bytes() == 3) {
            let start =
                (record_offset + usize::from(piece.field.record_offset)) % layout.record_bytes();
            let is_alike = |it: &&Field| {
                it.encoding == piece.field.encoding && usize::from(it.record_offset) >= start
            };
            let run_end = start + 3 * fields.iter().filter(is_alike).count();
            piece.takes_byte_before = start > 0 && run_end == layout.record_bytes();
        }
        for piece in (shape.pieces.iter_mut()).filter(|_| !self.node.operand().writes) {
            let mut wider = piece.field.encoding;
            if let Encoding::Index { outliers, .. } = &mut wider {
                *outliers = true;
                if fields.iter().any(|field| field.encoding == wider) {
                    piece.field.encoding = wider;
                }
            }
        }
        Ok((shape, record_offset))
    }

    fn method(self, pieces: &[Piece], one_word: bool, aligned: bool) -> Result<Method, Declined> {
        let (instruction, effects) = (&self.node.instruction, &self.node.effects);
        let (operand, high_byte) = (self.node.operand(), forms::has_high_byte(instruction));
        let as_they_are = pieces.iter().all(|piece| {
            !piece.field.is_coded()
                && piece.stored() == piece.len
                && piece.record_offset() == pieces[0].skip + piece.at
        });
        let stored = pieces.iter().filter(|piece| piece.touches_record()).count();
        // Constants cannot tear, so a move of one field and some constants is atomic as it is.
        if self.is_atomic() && (operand.locked || stored > 1) {
            return match as_they_are && aligned && pieces.len() == operand.size.div_ceil(8) {
                true => Ok(Method::Direct),
                false => Ok(Method::Demand(Demand::Raw, 0, operand.size)),
            };
        }
        if self.inputs.options.threaded && operand.size <= 8 && stored > 1 {
            let join = Method::Demand(Demand::Join, 0, operand.size);
            return one_word.then_some(join).ok_or(Declined::Torn);
        }
        // An exchange is locked even without the prefix, and must not straddle a cache line.
        let movable = match operand.size {
            9.. => forms::allows_misalignment(instruction),
            _ => aligned || instruction.mnemonic() != Mnemonic::Xchg,
        };
        if as_they_are && movable && effects.control == Control::Next && !high_byte {
            return Ok(Method::Direct);
        }
        if !operand.writes {
            return Ok(Method::StandIn);
        }
        let does_more = effects.writes != 0 || forms::is_x87(instruction);
        if operand.masked || does_more || operand.reads && high_byte {
            return Err(Declined::Unrepeatable);
        }
        if operand.reads && pieces.iter().any(|it| it.field.is_hop() && it.is_whole()) {
            return Err(Declined::Exception);
        }
        let cut = (pieces.iter()).find(|piece| piece.field.is_coded() && !piece.is_whole());
        let split = cut.map(|piece| Method::Demand(Demand::Split, piece.at, piece.len));
        Ok(split.unwrap_or(Method::StandIn))
    }
}
