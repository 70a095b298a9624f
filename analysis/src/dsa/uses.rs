//! What the accesses to a field say about it, as a set of flags.

use std::ops::{BitOr, BitOrAssign};

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Uses(u16);

impl Uses {
    pub const NONE: Uses = Uses(0);
    pub const READ: Uses = Uses(1);
    /// Written, if only with zero.
    pub const CLEAR: Uses = Uses(1 << 1);
    /// Written with something that may not be zero.
    pub const WRITE: Uses = Uses(1 << 2);
    /// Read or written by an instruction whose size is the field's, unlike a vector move's.
    pub const EXACT_READ: Uses = Uses(1 << 3);
    pub const EXACT_WRITE: Uses = Uses(1 << 4);
    pub const INTEGER: Uses = Uses(1 << 5);
    pub const FLOAT: Uses = Uses(1 << 6);
    pub const TEXT: Uses = Uses(1 << 7);
    /// Part of a run of unknown length, as for `strlen` or `memcpy`.
    pub const BULK: Uses = Uses(1 << 8);
    /// Accessed through a value that is certainly the pointer.
    pub const SURE: Uses = Uses(1 << 9);
    pub const KERNEL: Uses = Uses(1 << 10);
    pub const UNKNOWN_CODE: Uses = Uses(1 << 11);
    /// Holds a value that is used as numbers mostly are. Pointers can be too, as when they are hashed.
    pub const COUNTED: Uses = Uses(1 << 12);
    /// Holds a value that the accessing function itself has reason to take for an address.
    pub const ADDRESS: Uses = Uses(1 << 13);
    pub const NUMBER: Uses = Uses(Self::INTEGER.0 | Self::FLOAT.0 | Self::COUNTED.0);
    pub const EXACT: Uses = Uses(Self::EXACT_READ.0 | Self::EXACT_WRITE.0);

    pub fn when(self, condition: bool) -> Uses {
        if condition { self } else { Uses::NONE }
    }

    pub fn any(self, of: Uses) -> bool {
        self.0 & of.0 != 0
    }

    /// Whether it has one of these kinds of number, and no sign of being an address.
    pub fn is_only(self, numbers: Uses) -> bool {
        self.any(numbers) && !self.any(Uses::ADDRESS)
    }

    pub fn without(self, these: Uses) -> Uses {
        Uses(self.0 & !these.0)
    }
}

impl BitOr for Uses {
    type Output = Uses;

    fn bitor(self, other: Uses) -> Uses {
        Uses(self.0 | other.0)
    }
}

impl BitOrAssign for Uses {
    fn bitor_assign(&mut self, other: Uses) {
        self.0 |= other.0;
    }
}
