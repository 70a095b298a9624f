//! The one lock, whose holder runs on a stack of its own because the program's may be nearly full.

use std::cell::UnsafeCell;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::sys;

const STACK_BYTES: usize = 512 << 10;
const FREE: u32 = 0;
const HELD: u32 = 1;
const CONTENDED: u32 = 2;

#[repr(align(16))]
struct Stack(UnsafeCell<[u8; STACK_BYTES]>);

// SAFETY: only the lock's holder touches it.
unsafe impl Sync for Stack {}

static STACK: Stack = Stack(UnsafeCell::new([0; STACK_BYTES]));
static LOCK: AtomicU32 = AtomicU32::new(FREE);

/// Every signal must be blocked, or a handler that needs the lock would wait for ever.
pub fn hold<T>(work: impl FnOnce() -> T) -> T {
    if LOCK.compare_exchange(FREE, HELD, Acquire, Relaxed).is_err() {
        while LOCK.swap(CONTENDED, Acquire) != FREE {
            sys::futex(sys::address_of(&LOCK), libc::FUTEX_WAIT, CONTENDED);
        }
    }
    let (mut work, mut result) = (Some(work), None);
    on_own_stack(&mut || result = work.take().map(|work| work()));
    if LOCK.swap(FREE, Release) == CONTENDED {
        sys::futex(sys::address_of(&LOCK), libc::FUTEX_WAKE, 1);
    }
    result.expect("the work ran")
}

fn on_own_stack(mut work: &mut dyn FnMut()) {
    extern "C" fn run(work: &mut &mut dyn FnMut()) {
        work();
    }
    // SAFETY: the lock's holder owns the stack, and r12 survives the call. The program keeps its
    // floating-point modes and exception flags.
    unsafe {
        std::arch::asm!("mov r12, rsp", "mov rsp, {top}", "push 0x1f80", "push rax", "stmxcsr [rsp]", "ldmxcsr [rsp + 8]",
            "call {run}", "ldmxcsr [rsp]", "mov rsp, r12",
            top = in(reg) STACK.0.get().add(1), run = sym run, in("rdi") &raw mut work,
            out("r12") _, clobber_abi("C"));
    }
}
