//! The common cases of `malloc` and `free`, in line. A new object is then an index from the start.
//!
//! Each checks that its GOT entry still leads to the runtime, and makes the call after all for
//! anything but changing one bit.

use std::mem::offset_of;

use dynasmrt::DynamicLabel;
use iced_x86::{MemoryOperand, Register};

use crate::callees::{Allocator, Callee};
use crate::descriptors::{Cursor, GROUP, Group, Local, at};
use crate::effects::{CALLEE_SAVED, Control, FIRST_ARGUMENT, RESULT, RSP, Reg};
use crate::liveness::Live;
use crate::versions::{Emitter, Path, asm};
use crate::{Options, Pass, PoolId, Program};

/// The size, for a sized `delete`.
const SECOND_ARGUMENT: Reg = 6;

#[derive(Clone, Copy)]
pub enum Inlined {
    Allocation {
        allocator: Allocator,
        size: usize,
        pool: PoolId,
    },
    Free(Allocator),
}

impl Inlined {
    pub fn of(
        callee: &Callee,
        return_address: u64,
        program: &dyn Program,
        options: &Options,
    ) -> Option<Self> {
        match *callee {
            _ if !options.has(Pass::Allocation) => None,
            Callee::Allocates(allocator) => {
                let (size, pool) = program.site(return_address)?;
                program.compressed(pool).map(|_| Self::Allocation {
                    allocator,
                    size,
                    pool,
                })
            }
            // With threads, a group's bits need an atomic instruction, which the runtime batches.
            Callee::Frees(allocator) if !options.threaded => Some(Self::Free(allocator)),
            _ => None,
        }
    }

    pub fn needs(self) -> Live {
        let (regs, bases) = match self {
            // A landing pad for `bad_alloc` may read any register that is callee-saved.
            Self::Allocation { .. } => (CALLEE_SAVED, 0),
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

impl Emitter<'_> {
    pub fn inlined_call(&mut self) -> Path {
        self.pinned |= 1 << FIRST_ARGUMENT;
        self.give_back(1 << FIRST_ARGUMENT);
        match (self.node().inlined, self.state.object_of(FIRST_ARGUMENT)) {
            (
                Some(Inlined::Allocation {
                    allocator,
                    size,
                    pool,
                }),
                _,
            ) => self.allocate(allocator, size, pool),
            (Some(Inlined::Free(allocator)), Some((pool, 0))) => self.free(allocator, pool),
            _ => self.call_after_all(),
        }
    }

    fn call_after_all(&mut self) -> Path {
        match self.node().effects.control {
            Control::Call => self.call_within(None),
            _ => self.original(),
        }
    }

    fn test_allocator(&mut self, allocator: Allocator, spare: Reg, otherwise: DynamicLabel) {
        let slot = MemoryOperand::with_base_displ(Register::RIP, allocator.slot as i64);
        let expected = at::ALLOCATORS + 8 * allocator.position as i32;
        self.snapshot();
        self.load_bytes(spare, slot, 8);
        asm!(self; cmp Rq(spare), [expected]; jne =>otherwise);
    }

    fn allocate(&mut self, allocator: Allocator, size: usize, pool: PoolId) -> Path {
        self.generation(pool);
        self.restore(1 << FIRST_ARGUMENT);
        let [index, cursors, free] = [(); 3].map(|()| self.temporary());
        let otherwise = self.cold(Self::call);
        let local = self.scratch(offset_of!(Local, cursors));
        let field = |offset: usize| (usize::from(pool) * size_of::<Cursor>() + offset) as i32;
        let bits = field(offset_of!(Cursor, free));
        self.test_allocator(allocator, free, otherwise);
        asm!(self
            ; cmp rdi, size as i32
            ; jne =>otherwise
            ; fs mov Rq(cursors), [local]
            ; test Rq(cursors), Rq(cursors)
            ; jz =>otherwise
            ; mov Rq(free), [Rq(cursors) + bits]
            ; test Rq(free), Rq(free)
            ; jz =>otherwise
            // Older CPUs run this as `bsf`, which agrees for anything but zero.
            ; tzcnt Rq(index), Rq(free)
            ; lea rdi, [Rq(free) - 1]
            ; and rdi, Rq(free)
            ; mov [Rq(cursors) + bits], rdi
            ; add Rd(index), [Rq(cursors) + field(offset_of!(Cursor, first))]
        );
        if index != RESULT {
            asm!(self; mov Rd(RESULT), Rd(index));
        }
        self.state.overwrite(!CALLEE_SAVED);
        self.state.set_index(RESULT, pool, false);
        self.state.non_null |= 1 << RESULT;
        Path::Continues
    }

    fn free(&mut self, allocator: Allocator, pool: PoolId) -> Path {
        let [index, group, free] = [(); 3].map(|()| self.temporary());
        let otherwise = self.cold(Self::call_after_all);
        self.test_allocator(allocator, free, otherwise);
        // Counting from object 1 sends null, like an outlier, beyond the pool's reach.
        if self.state.index_in(FIRST_ARGUMENT).is_some() {
            asm!(self; lea Rd(index), [rdi - 1]);
        } else {
            asm!(self; mov Rq(index), rdi; sub Rq(index), [at::first(pool)]);
            self.divide_exactly(index, pool);
        }
        // A group that gets its first or its last free object has lists and counts to update.
        asm!(self
            ; cmp Rq(index), [at::reach(pool)]
            ; jae =>otherwise
            ; inc Rd(index)
            ; mov Rd(group), Rd(index)
            ; shr Rd(group), GROUP.ilog2() as i8
            ; shl Rd(group), size_of::<Group>().ilog2() as i8
            ; add Rq(group), [at::groups(pool)]
            ; mov Rq(free), [Rq(group)]
            ; test Rq(free), Rq(free)
            ; jz =>otherwise
            ; bts Rq(free), Rq(index)
            ; jc =>otherwise
            ; cmp Rq(free), -1
            ; je =>otherwise
            ; mov [Rq(group)], Rq(free)
        );
        self.state.overwrite(!CALLEE_SAVED);
        if self.node().effects.control == Control::Call {
            return Path::Continues;
        }
        // It was a tail call.
        self.settle();
        asm!(self; ret);
        Path::Ended
    }
}
