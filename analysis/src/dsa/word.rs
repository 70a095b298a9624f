//! Whether the accesses to an aligned word show a pointer, or smaller members.

use super::uses::Uses;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Word {
    is_pointer: bool,
    has_members: bool,
}

impl Word {
    pub fn add(&mut self, offset: i64, size: u8, uses: Uses) {
        match size {
            8 if offset % 8 == 0 => self.is_pointer |= uses.any(Uses::ADDRESS),
            1..8 => self.has_members |= uses.any(Uses::EXACT),
            _ => {}
        }
    }

    pub fn is_pointer(self) -> bool {
        self.is_pointer
    }

    /// As a union's is, or the word of several types that one pointer leads to.
    pub fn is_both(self) -> bool {
        self.is_pointer && self.has_members
    }

    pub fn is_plain(self) -> bool {
        self.is_pointer != self.has_members
    }
}
