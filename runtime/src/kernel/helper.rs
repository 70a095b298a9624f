//! Serves the requests of emitted code, on the program's stack and with its signal mask.
//!
//! A signal that arrives meanwhile waits until the request is served and emitted code reaches a
//! boundary. A handler may judge by where it has interrupted: glibc's cancels a thread only if that
//! is at its `syscall` instruction, and a signal that it saw in here would be lost.

use std::arch::{asm, global_asm};

use emitter::descriptors::{HELPER_FRAME, Request, Scratch};

use super::{calls, strings};
use crate::engine::{accounts, memory};
use crate::host::{meter, thread};
use crate::os::ranges;
use crate::policy::code::slow_access_cost;
use crate::policy::ledger::Cost;
use crate::store;

/// The registers that a function may change, as [`entry`] pushes them, and the request.
#[repr(C)]
pub struct Caller {
    pub rax: u64,
    pub rcx: u64,
    pub rdx: u64,
    pub rsi: u64,
    pub rdi: u64,
    pub r8: u64,
    pub r9: u64,
    pub r10: u64,
    r11: u64,
    pub flags: u64,
    rbp: u64,
    return_address: u64,
    /// Where the original program is.
    pub original: u64,
    request: Request,
}

/// The bits of a thread's state: it is serving a request, and a signal waits for the end of that.
const SERVING: u8 = 1;
const AWAITED: u8 = 2;

global_asm!(
    ".pushsection .tbss.ptrpress_helper_state,\"awT\",@nobits",
    ".globl ptrpress_helper_state; .hidden ptrpress_helper_state; .type ptrpress_helper_state,@object",
    "ptrpress_helper_state: .zero 1",
    ".popsection",
);

unsafe extern "C" {
    fn ptrpress_helper_leave();
    fn ptrpress_helper_end();
}

/// Sets this thread's state and returns the old one, in one instruction.
fn exchange_state(mut state: u8) -> u8 {
    // SAFETY: a byte of this thread's own.
    unsafe {
        asm!("mov {place}, qword ptr [rip + ptrpress_helper_state@gottpoff]", "xchg fs:[{place}], {state}",
            place = out(reg) _, state = inout(reg_byte) state, options(nostack, preserves_flags));
    }
    state
}

/// For the signal handler. Says whether the thread is serving a request, which then ends in a trap.
pub fn await_end() -> bool {
    let is_serving = exchange_state(0) & SERVING != 0;
    exchange_state(if is_serving { SERVING | AWAITED } else { 0 });
    is_serving
}

/// Lets signals be handled from now on, for work that depends on the signal mask or never returns.
/// Refuses if one is waiting already, which has to be handled first.
pub fn admit_signals() -> bool {
    let is_awaited = exchange_state(0) & AWAITED != 0;
    if is_awaited {
        exchange_state(SERVING | AWAITED);
    }
    !is_awaited
}

/// Undoes [`admit_signals`].
pub fn defer_signals() {
    exchange_state(SERVING);
}

/// For the signal handler, when the program's is about to run after all.
pub fn forget_state() {
    exchange_state(0);
}

/// Whether `instruction` is on the way between emitted code and [`serve`], which can be stepped.
pub fn is_in_passage(instruction: u64) -> bool {
    (entry as *const () as u64..ptrpress_helper_end as *const () as u64).contains(&instruction)
}

impl Caller {
    /// Counts an access to `address`. A generic routine names the emitted code that has called it
    /// in place of an original instruction, and comes here too when the meter has run out.
    pub fn count_access(&self, address: u64, bytes: u8) {
        let is_routine = ranges::runtime_image().contains(&self.return_address);
        let code = if is_routine {
            self.original
        } else {
            self.return_address
        };
        if is_routine && meter::charge(0) {
            return accounts::meter(Cost::GenericAccesses, 0, code, address);
        }
        store::containing(address).inspect(|pool| pool.count_slow_access());
        accounts::meter(Cost::SlowAccesses, slow_access_cost(bytes), code, address);
    }

    pub fn arguments(&self) -> [u64; 6] {
        [self.rdi, self.rsi, self.rdx, self.r10, self.r8, self.r9]
    }

    pub fn set_arguments(&mut self, arguments: [u64; 6]) {
        [self.rdi, self.rsi, self.rdx, self.r10, self.r8, self.r9] = arguments;
    }

    /// Goes on at the original instruction, and not in emitted code.
    pub fn leave(&mut self) {
        self.return_address = ptrpress_helper_leave as *const () as u64;
    }

    pub fn stack_pointer(&self) -> u64 {
        crate::os::sys::address_of(&self.original) + HELPER_FRAME as u64
    }
}

/// Its unwind rules skip emitted code, which has none, and lead to the original instruction. The
/// runtime is built for baseline x86-64, so only the low halves of 16 vector registers need saving.
#[unsafe(naked)]
pub extern "C" fn entry() {
    std::arch::naked_asm!(
        ".cfi_startproc",
        ".cfi_signal_frame",
        ".cfi_def_cfa rsp, {frame} + 8",
        ".cfi_offset rip, -{frame}",
        "push rbp",
        ".cfi_adjust_cfa_offset 8",
        ".cfi_offset rbp, -{frame} - 16",
        "mov rbp, rsp",
        ".cfi_def_cfa_register rbp",
        "pushfq; push r11; push r10; push r9; push r8; push rdi; push rsi; push rdx; push rcx; push rax",
        "mov rdi, rsp; cld; sub rsp, 256; and rsp, -16",
        ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15; movaps [rsp + 16 * \\n], xmm\\n; .endr",
        // The trap flag is ours, from stepping on the way in.
        "and qword ptr [rbp - 8], ~0x100",
        "mov rax, [rip + ptrpress_helper_state@gottpoff]; mov byte ptr fs:[rax], {serving}",
        "call {serve}",
        ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15; movaps xmm\\n, [rsp + 16 * \\n]; .endr",
        "mov rax, [rip + ptrpress_helper_state@gottpoff]; and byte ptr fs:[rax], {awaited}; jz 2f; int3; 2:",
        "lea rsp, [rbp - 80]",
        "pop rax; pop rcx; pop rdx; pop rsi; pop rdi; pop r8; pop r9; pop r10; pop r11; popfq; pop rbp",
        ".cfi_def_cfa rsp, {frame} + 8",
        ".cfi_same_value rbp",
        "ret",
        ".globl ptrpress_helper_leave, ptrpress_helper_end; .hidden ptrpress_helper_leave, ptrpress_helper_end",
        "ptrpress_helper_leave: .cfi_def_cfa rsp, {frame}",
        "ret {frame} - 8",
        "ptrpress_helper_end: .cfi_endproc",
        frame = const HELPER_FRAME,
        serving = const SERVING,
        awaited = const AWAITED,
        serve = sym serve,
    )
}

extern "C" fn serve(caller: &mut Caller) {
    // SAFETY: this thread's own, and put back as it was after any signal handler.
    let scratch = unsafe { &mut *thread::scratch() };
    let (size, mask) = match caller.request {
        Request::SystemCall => return calls::serve(caller),
        Request::Returned => return calls::returned(caller),
        Request::Tick => return accounts::meter(Cost::EmittedCode, 0, caller.original, 0),
        Request::String {
            operation,
            size,
            repeat,
        } => return strings::run(caller, operation, size.into(), repeat),
        Request::Fetch(size) => {
            caller.count_access(scratch.address, size);
            memory::read_around(scratch.address, &mut scratch.buffer[..size.into()]);
            scratch.fetched = scratch.buffer;
            return;
        }
        Request::Commit(size) => (size, None),
        Request::CommitMasked(size) => {
            caller.count_access(scratch.address, size);
            return commit_runs(scratch, size);
        }
        Request::CommitChanges(size) => {
            let changed =
                (0..size.into()).filter(|&byte| scratch.buffer[byte] != scratch.fetched[byte]);
            (size, Some(changed.map(|byte: usize| 1 << byte).sum()))
        }
    };
    caller.count_access(scratch.address, size);
    // SAFETY: the program's own store.
    until_done(|| unsafe {
        memory::write_masked(scratch.address, &scratch.buffer[..size.into()], mask)
    });
}

/// Nothing was fetched, so the bytes between two runs of the mask must not reach any field.
fn commit_runs(scratch: &Scratch, size: u8) {
    let mut mask = scratch.mask & (!0 >> (64 - size));
    while mask != 0 {
        let start = mask.trailing_zeros() as usize;
        let end = start + (mask >> start).trailing_ones() as usize;
        let address = scratch.address + start as u64;
        // SAFETY: the program's own store.
        until_done(|| unsafe { memory::write(address, &scratch.buffer[start..end]) });
        mask &= (!0u64).checked_shl(end as u32).unwrap_or(0);
    }
}

/// Where an access is bad, makes the fault that the program would have had. Its handler may mend
/// the cause and return.
pub fn until_done(mut attempt: impl FnMut() -> Result<(), memory::BadAddress>) {
    while let Err(bad) = attempt() {
        bad.raise();
    }
}
