//! The encodings, as code: [`load`] decodes each, and [`store`] checks and encodes it.

pub mod load;
pub mod store;

use analysis::layout::{Field, Layout, low_bytes};
use lifter::x86::Reg;

use super::machine::{Machine, Record};
use crate::output::asm;

/// The part of one field that an operand covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    /// Its offset is 0, and its record offset is from the start of the operand's stored bytes.
    pub field: Field,
    /// Where the piece starts in the operand, and in the field.
    pub at: usize,
    pub skip: usize,
    pub len: usize,
    /// Its field is a triple that is loaded with the byte before it, as one must be that ends its record.
    pub takes_byte_before: bool,
}

impl Piece {
    pub fn whole(field: &Field, layout: &Layout) -> Self {
        Self {
            field: Field {
                offset: 0,
                ..*field
            },
            at: 0,
            skip: 0,
            len: field.size.into(),
            takes_byte_before: field.bytes() == 3
                && (usize::from(field.record_offset) + 3).is_multiple_of(layout.record_bytes()),
        }
    }

    pub fn is_whole(&self) -> bool {
        self.len == usize::from(self.field.size)
    }

    /// Its bytes in the record: all of a coded field's, or else those that are there as they are.
    pub fn stored(&self) -> usize {
        match self.field.is_coded() {
            true => self.field.bytes(),
            false => self.field.bytes().saturating_sub(self.skip).min(self.len),
        }
    }

    pub fn touches_record(&self) -> bool {
        self.stored() > 0
    }

    /// Where it starts in the record, if its field is not coded or it is whole.
    pub fn record_offset(&self) -> usize {
        usize::from(self.field.record_offset) + self.skip
    }

    /// For a triple that starts at `start`: the 4 bytes that it is loaded with, and its bits in them.
    pub fn around_triple(&self, start: Record) -> (Record, i32) {
        match self.takes_byte_before {
            true => (start.plus(-1), !0xff),
            false => (start, low_bytes(3) as i32),
        }
    }

    /// The value of the bytes that are not stored.
    fn constant(&self) -> u64 {
        (self.field.constant() >> (8 * self.skip)) & low_bytes(self.len)
    }
}

/// Without this, a loop that reads only constant fields would never notice a switch.
pub fn touch(m: &mut Machine, spare: Reg, record: Record) {
    m.snapshot();
    m.out.load(spare, record.operand(0), 1);
}

/// Keeps `len` bytes of `reg`, from byte `skip`.
fn extract(m: &mut Machine, reg: Reg, skip: usize, len: usize) {
    if skip > 0 {
        asm!(m.out; shr Rq(reg), 8 * skip as i8);
    }
    match len {
        _ if skip + len == 8 => {}
        1 => asm!(m.out; movzx Rd(reg), Rb(reg)),
        2 => asm!(m.out; movzx Rd(reg), Rw(reg)),
        4 => asm!(m.out; mov Rd(reg), Rd(reg)),
        _ => asm!(m.out; shl Rq(reg), 64 - 8 * len as i8; shr Rq(reg), 64 - 8 * len as i8),
    }
}
