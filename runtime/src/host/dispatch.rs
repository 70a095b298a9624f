//! Finds each system call when it first runs, by Syscall User Dispatch (Linux 5.11).
//!
//! While a thread's selector says *block*, the kernel answers any system call outside the runtime
//! with SIGSYS, and the instruction is then patched. It says *allow* only from the runtime's look
//! at a call until emitted code has made it. A new thread or process starts without dispatch.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::thread::{self, Thread};
use crate::os::phase::WATCHING;
use crate::os::{ranges, sys};

/// From include/uapi/linux/prctl.h and include/uapi/asm-generic/siginfo.h.
pub const PR_SET_SYSCALL_USER_DISPATCH: i32 = 59;
pub const SYS_USER_DISPATCH: i32 = 2;
const ON: u64 = 1;
const ALLOW: u8 = 0;
const BLOCK: u8 = 1;

static IS_USED: AtomicBool = AtomicBool::new(false);

/// False where the kernel or a filter has refused it.
pub fn is_used() -> bool {
    IS_USED.load(Relaxed)
}

/// Tries it on the only thread.
pub fn start(thread: &Thread) {
    IS_USED.store(enable(thread), Relaxed);
}

/// For a thread or a child that has just started.
pub fn carry_on(thread: &Thread) {
    if is_used() && !enable(thread) {
        sys::die("the kernel has stopped dispatching system calls");
    }
}

fn enable(thread: &Thread) -> bool {
    let (exempt, selector) = (ranges::runtime_image(), sys::address_of(&thread.selector));
    let option = PR_SET_SYSCALL_USER_DISPATCH as u64;
    let arguments = [
        option,
        ON,
        exempt.start,
        exempt.end - exempt.start,
        selector,
    ];
    // SAFETY: the kernel keeps reading the selector, which is never unmapped.
    unsafe { sys::call(libc::SYS_prctl, arguments) == 0 }
}

pub fn allow(thread: &Thread) {
    thread.selector.store(ALLOW, Relaxed);
}

/// Whether the thread is making a system call from emitted code, or has ended in one.
pub fn is_in_call(thread: &Thread) -> bool {
    thread.selector.load(SeqCst) == ALLOW && WATCHING.load(SeqCst)
}

/// Must come before any more of the program's code.
pub fn block(thread: &Thread) {
    // In this order, so that either `stop` sees the selector or this sees that it has stopped.
    thread.selector.store(BLOCK, SeqCst);
    if !WATCHING.load(SeqCst) {
        allow(thread);
    }
}

/// For when watching has ended. Only a thread itself could turn dispatch off.
pub fn stop() {
    thread::all().for_each(allow);
}
