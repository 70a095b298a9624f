//! The calls to an allocator that are done in line.

use lifter::x86::{CALLEE_SAVED, FIRST_ARGUMENT, RSP, SECOND_ARGUMENT};

use super::Live;
use crate::descriptors::PoolId;
use crate::options::{Options, Pass};
use crate::program::Program;
use crate::program::callees::{Allocator, Callee};

#[derive(Clone, Copy)]
pub enum Inlined {
    /// Of this many bytes, in this pool.
    Allocation(Allocator, usize, PoolId),
    Free(Allocator),
}

impl Inlined {
    pub fn of(
        callee: &Callee,
        next: u64,
        program: &dyn Program,
        options: &Options,
    ) -> Option<Self> {
        match *callee {
            _ if !options.has(Pass::Allocation) => None,
            Callee::Allocates(allocator) => {
                let (size, pool) = program.site(next)?;
                (program.compressed(pool)).map(|_| Self::Allocation(allocator, size, pool))
            }
            // With threads, a group's bits need an atomic instruction, which the runtime batches.
            Callee::Frees(allocator) if !options.threaded => Some(Self::Free(allocator)),
            _ => None,
        }
    }

    pub fn needs(self) -> Live {
        let (regs, bases) = match self {
            // A landing pad for `bad_alloc` may read any register that is callee-saved.
            Self::Allocation(..) => (CALLEE_SAVED, 0),
            // A sized `delete` takes the size too.
            Self::Free(_) => (1 << SECOND_ARGUMENT, 1 << FIRST_ARGUMENT),
        };
        let regs = regs | 1 << FIRST_ARGUMENT | 1 << RSP;
        Live {
            regs,
            read: regs,
            bases,
            ..Live::default()
        }
    }
}
