//! A system call that the program is about to make.

use std::ops::Range;

use libc::c_long;

use crate::host::thread::Thread;

pub struct Call {
    pub number: c_long,
    pub arguments: [u64; 6],
    pub thread: &'static Thread,
    /// Where the original program is, and its stack pointer.
    pub address: u64,
    pub stack_pointer: u64,
}

impl Call {
    /// For a call that starts with an address and a length.
    pub fn range(&self) -> Range<u64> {
        self.arguments[0]..self.arguments[0].saturating_add(self.arguments[1])
    }
}
