//! The common cases of `malloc` and `free`, in line. A new object is then an index from the start.
//!
//! Each checks that its GOT entry still leads to the runtime, and makes the call after all for
//! anything but changing one bit.

use std::mem::offset_of;

use dynasmrt::DynamicLabel;
use iced_x86::{MemoryOperand, Register};
use lifter::x86::{CALLEE_SAVED, Control, FIRST_ARGUMENT, RESULT, Reg};

use crate::descriptors::{Cursor, GROUP, Group, Local, PoolId, at};
use crate::graph::Inlined;
use crate::lower::control::{self, clones};
use crate::lower::machine::{Machine, Path};
use crate::output::asm;
use crate::program::callees::Allocator;

pub fn inlined_call(m: &mut Machine, inlined: Inlined) -> Path {
    m.pinned |= 1 << FIRST_ARGUMENT;
    m.give_back(1 << FIRST_ARGUMENT);
    match (inlined, m.state.object_of(FIRST_ARGUMENT)) {
        (Inlined::Allocation(allocator, size, pool), _) => allocate(m, allocator, size, pool),
        (Inlined::Free(allocator), Some((pool, 0))) => free(m, allocator, pool),
        _ => call_after_all(m),
    }
}

fn call_after_all(m: &mut Machine) -> Path {
    match m.node.effects.control {
        Control::Call => clones::call(m, None),
        _ => control::original(m),
    }
}

fn test_allocator(m: &mut Machine, allocator: Allocator, spare: Reg, otherwise: DynamicLabel) {
    let slot = MemoryOperand::with_base_displ(Register::RIP, allocator.slot as i64);
    let expected = at::ALLOCATORS + 8 * allocator.position as i32;
    m.snapshot();
    m.out.load(spare, slot, 8);
    asm!(m.out; cmp Rq(spare), [expected]; jne =>otherwise);
}

fn allocate(m: &mut Machine, allocator: Allocator, size: usize, pool: PoolId) -> Path {
    m.inputs.generation(pool);
    m.restore(1 << FIRST_ARGUMENT);
    let [index, cursors, free] = [(); 3].map(|()| m.temporary());
    let otherwise = m.cold(control::call);
    let field = |offset: usize| (usize::from(pool) * size_of::<Cursor>() + offset) as i32;
    let bits = field(offset_of!(Cursor, free));
    test_allocator(m, allocator, free, otherwise);
    asm!(m.out; cmp rdi, size as i32; jne =>otherwise);
    m.out.reload(cursors, offset_of!(Local, cursors));
    asm!(m.out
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
        asm!(m.out; mov Rd(RESULT), Rd(index));
    }
    m.state.overwrite(!CALLEE_SAVED);
    m.state.set_index(RESULT, pool, false);
    m.state.non_null |= 1 << RESULT;
    Path::Continues
}

fn free(m: &mut Machine, allocator: Allocator, pool: PoolId) -> Path {
    let [index, group, free] = [(); 3].map(|()| m.temporary());
    let otherwise = m.cold(call_after_all);
    test_allocator(m, allocator, free, otherwise);
    // Counting from object 1 sends null, like an outlier, beyond the pool's reach.
    if m.state.index_in(FIRST_ARGUMENT).is_some() {
        asm!(m.out; lea Rd(index), [rdi - 1]);
    } else {
        asm!(m.out; mov Rq(index), rdi; sub Rq(index), [at::first(pool)]);
        m.divide_exactly(index, pool);
    }
    // A group that gets its first or its last free object has lists and counts to update.
    asm!(m.out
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
    m.state.overwrite(!CALLEE_SAVED);
    if m.node.effects.control == Control::Call {
        return Path::Continues;
    }
    // It was a tail call.
    m.settle();
    asm!(m.out; ret);
    Path::Ended
}
