//! The handler of every signal, which passes on to the program those that are not ours.
//!
//! The program's handler gets a frame where the kernel would have put it, with the original
//! program's registers in it. A signal that arrives in the middle of an instruction's translation
//! waits while the thread is single-stepped to the next boundary.

use std::arch::global_asm;
use std::sync::atomic::Ordering::Relaxed;

use emitter::descriptors::{self, Scratch};
use iced_x86::Register;
use libc::{SIGSEGV, SIGTRAP};

use super::context::Context;
use super::faults::Fault;
use super::{calls, helper, routines};
use crate::engine::blocks::stacks;
use crate::engine::{self, Engine};
use crate::host::signals::{
    self, Action, Actions, Believed, Info, KEPT, SS_AUTODISARM, Stepping, bit,
};
use crate::host::thread::{self, Thread};
use crate::jit::Exit;
use crate::os::phase::WATCHING;
use crate::os::sys::{self, address_of};
use crate::os::{guarded, ranges};

const TRAP_FLAG: u64 = 1 << 8;
const DIRECTION_FLAG: u64 = 1 << 10;
const RED_ZONE: u64 = descriptors::RED_ZONE as u64;
/// Blocking one of these would make it fatal.
const SYNCHRONOUS: u64 = KEPT | bit(SIGTRAP) | bit(libc::SIGFPE) | bit(libc::SIGILL);
/// Where an XSAVE area says how large it is: `struct _fpx_sw_bytes`.
const EXTENDED_SIZE_AT: u64 = 468;

#[repr(C)]
struct Frame {
    return_address: u64,
    context: Context,
    info: Info,
}

// The first restorer is the program's. Its unwind rules lead from a handler to the interrupted
// code, as those of glibc's do: each register is at its place in the context that rsp points to.
global_asm!(
    ".macro saved_at register, offset",
    ".cfi_escape 0x10, \\register, 3, 0x77, (\\offset & 0x7f) | 0x80, \\offset >> 7",
    ".endm",
    ".text",
    ".globl ptrpress_restorer, ptrpress_plain_restorer",
    ".hidden ptrpress_restorer, ptrpress_plain_restorer",
    ".cfi_startproc simple",
    ".cfi_signal_frame",
    ".cfi_escape 0x0f, 4, 0x77, 0xa0, 0x01, 0x06",
    "saved_at 8, 40; saved_at 9, 48; saved_at 10, 56; saved_at 11, 64; saved_at 12, 72; saved_at 13, 80",
    "saved_at 14, 88; saved_at 15, 96; saved_at 5, 104; saved_at 4, 112; saved_at 6, 120; saved_at 3, 128",
    "saved_at 1, 136; saved_at 0, 144; saved_at 2, 152; saved_at 7, 160; saved_at 16, 168",
    "nop",
    "ptrpress_restorer: mov rdi, rsp; call {returning}",
    "ptrpress_plain_restorer: mov rax, {sigreturn}; syscall",
    ".cfi_endproc",
    returning = sym returning,
    sigreturn = const libc::SYS_rt_sigreturn,
);

unsafe extern "C" {
    fn ptrpress_restorer();
    fn ptrpress_plain_restorer();
}

pub fn plain_restorer() -> u64 {
    ptrpress_plain_restorer as *const () as u64
}

/// Runs with every signal blocked.
pub extern "C" fn handler(signal: i32, info: &Info, context: &mut Context) {
    let is_fault = signal == SIGSEGV && info.is_synchronous();
    let is_bad_access = is_fault || signal == libc::SIGBUS && info.is_synchronous();
    // A stack that has been hidden may be what has faulted.
    if pin_stacks(context) && is_fault && guarded::recovery_for(context.instruction).is_none() {
        return;
    }
    let recovery = guarded::recovery_for(context.instruction)
        .or_else(|| routines::recovery_for(context.instruction, info.address));
    if is_bad_access && let Some(failed) = recovery {
        context.instruction = failed;
        return;
    }
    let (thread, due) = engine::locked_in_handler(|engine| {
        let (thread, was_watching) = (engine.threads.current(), WATCHING.load(Relaxed));
        let mut fault = Fault {
            engine,
            info,
            context,
            thread,
        };
        let ours = is_fault && fault.resolve() || info.is_dispatched_call() && fault.resolve_call();
        engine.restore_ballast();
        let due = due_signal(engine, (!ours).then_some(*info), context, thread);
        match (was_watching, WATCHING.load(Relaxed)) {
            (true, true) => context.stack = thread.signal_stack(),
            (true, false) => {
                context.mask = signals::hand_over_mask(context.mask, false);
                context.stack = thread.believed(|believed| believed.stack);
            }
            _ => {}
        }
        (thread, due)
    });
    if let Some(due) = due {
        enter(&due, context, thread);
    }
}

/// Keeps wide the stacks that the thread may go on with, if they are in blocks. Says whether any was.
fn pin_stacks(context: &Context) -> bool {
    let alternate = thread::existing().map(|thread| thread.believed(|it| it.stack.ss_sp as u64));
    let stacks = [context.get(Register::RSP), alternate.unwrap_or(0)];
    let are_endangered = stacks.into_iter().any(stacks::endangers);
    if are_endangered {
        engine::locked_in_handler(|engine| {
            stacks
                .into_iter()
                .for_each(|it| stacks::pin_stack(engine, it))
        });
    }
    are_endangered
}

/// A signal for one of the program's handlers.
struct Due {
    info: Info,
    action: Action,
    /// It has interrupted the runtime, which may be using the scratch area.
    in_runtime: bool,
}

/// The signal that the program gets now, if any, with `context` made the original's for it.
fn due_signal(
    engine: &mut Engine,
    arrived: Option<Info>,
    context: &mut Context,
    thread: &Thread,
) -> Option<Due> {
    let stepping = thread.signals.stepping.take();
    let arrived = arrived
        .filter(|info| !(stepping.is_some() && info.signal == SIGTRAP && info.is_synchronous()));
    let is_synchronous = arrived.is_some_and(|info| info.is_synchronous());
    // A fault that arrives while stepping is dropped: its instruction runs again, after the handler.
    let mut waiting = match stepping {
        Some(stepping) => Stepping {
            second: stepping.second.or(arrived.filter(|_| !is_synchronous)),
            ..stepping
        },
        None => Stepping {
            info: arrived?,
            mask: context.mask,
            second: None,
        },
    };
    let emitted_at = context.instruction;
    let is_in_runtime = |address| ranges::runtime_image().contains(&address);
    let wait = |context: &mut Context, trap_flag: u64| {
        (context.flags, context.mask) = (context.flags & !TRAP_FLAG | trap_flag, !SYNCHRONOUS);
        thread.signals.stepping.set(Some(waiting));
        None
    };
    let exit = engine.jit.exit_at(emitted_at);
    // What a system call has written to its copies has to be stored first.
    let is_boundary =
        |exit: &Exit| exit.way.boundary && !calls::awaits_return(thread, exit.original);
    match exit.filter(|exit| is_synchronous || is_boundary(exit)) {
        Some(exit) => {
            context.leave(&exit);
            calls::leave(thread, context);
        }
        // The handler may return to the middle of a translation, or to a call that one has made.
        None if is_synchronous
            && (is_in_runtime(emitted_at) || engine.jit.is_emitted(emitted_at)) =>
        {
            engine.jit.regions.keep_for_ever()
        }
        None if is_synchronous => {}
        None if is_in_runtime(emitted_at) && helper::await_end() => return wait(context, 0),
        None if engine.jit.is_emitted(emitted_at)
            || helper::is_in_passage(emitted_at)
            || routines::contain(emitted_at) =>
        {
            return wait(context, TRAP_FLAG);
        }
        None => {}
    }
    helper::forget_state();
    thread.run_watched();
    if stepping.is_some() {
        (context.flags, context.mask) = (context.flags & !TRAP_FLAG, waiting.mask);
        waiting.second.inspect(Info::send_again);
    } else if is_synchronous && waiting.info.address == emitted_at {
        waiting.info.address = context.instruction;
    }
    context.restore_returns(&engine.jit);
    let in_runtime = is_in_runtime(context.instruction);
    consume(&mut engine.actions, &waiting.info, context, thread).map(|action| Due {
        info: waiting.info,
        action,
        in_runtime,
    })
}

/// The program's handler for a signal. Without one, does what the kernel would.
fn consume(
    actions: &mut Actions,
    info: &Info,
    context: &mut Context,
    thread: &Thread,
) -> Option<Action> {
    let (signal, forced) = (info.signal, info.is_synchronous());
    let blocked = thread.believed(|believed| believed.blocked) & bit(signal) != 0;
    let stored = actions.get(thread, signal);
    let action = *stored;
    if blocked && !forced {
        thread.believed(|believed| believed.hold(info));
    } else if action.has_handler() && !blocked {
        if action.has(libc::SA_RESETHAND) {
            stored.handler = libc::SIG_DFL as u64;
            stored.install_wrapped(signal);
        }
        return Some(action);
    } else if sys::process_id() == 1 {
        // The first process of a PID namespace dies only of what the kernel itself forces on it.
        if forced {
            Action::default().install(signal);
            context.instruction -= info.overshoot();
        }
    } else if forced || !action.is_ignored() {
        if signals::is_ours_too(signal) {
            Action::default().install(signal);
        }
        info.send_again();
    }
    None
}

/// Builds the program's frame, and makes the return from our handler the call of its own.
fn enter(due: &Due, context: &mut Context, thread: &Thread) {
    let (info, action) = (&due.info, &due.action);
    let believed = thread.believed(|believed| *believed);
    let interrupted_wait = context.get(Register::RAX) == -libc::EINTR as u64;
    let own_mask = context.mask | believed.blocked;
    let waiting_mask = thread.signals.waiting_mask.take();
    let mut mask = waiting_mask
        .filter(|_| interrupted_wait)
        .unwrap_or(own_mask)
        | action.mask;
    if !action.has(libc::SA_NODEFER) {
        mask |= bit(info.signal);
    }

    let (mut top, bounded) = frame_top(&believed, action, context, thread);
    let mut push = |size: usize, alignment: u64| {
        top = top.wrapping_sub(size as u64) & !(alignment - 1);
        top
    };
    // SAFETY: the kernel's frame has an XSAVE area.
    let vector_bytes =
        unsafe { *((context.vector_state + EXTENDED_SIZE_AT) as *const u32) }.max(512) as usize;
    let vector_state = push(vector_bytes, 64);
    let scratch = if due.in_runtime {
        push(size_of::<Scratch>(), 64)
    } else {
        0
    };
    let frame = push(size_of::<Frame>() - 8, 16) - 8;
    if bounded && frame <= believed.stack.ss_sp as u64 {
        Action::default().install(SIGSEGV);
        context.instruction = 0;
        return;
    }
    let mut shown = *context;
    (shown.mask, shown.stack) = (own_mask, believed.stack);
    (shown.vector_state, shown.reserved[0]) = (vector_state, scratch);
    // SAFETY: the kernel would have written there too. If the stack has overflowed this faults with
    // SIGSEGV blocked, and the process dies of that, as it would have.
    unsafe {
        (context.vector_state as *const u8)
            .copy_to_nonoverlapping(vector_state as *mut u8, vector_bytes);
        if due.in_runtime {
            thread.call.interruptions.update(|it| it + 1);
            thread::scratch().copy_to_nonoverlapping(scratch as *mut Scratch, 1);
        }
        (frame as *mut Frame).write(Frame {
            return_address: ptrpress_restorer as *const () as u64,
            context: shown,
            info: *info,
        });
    }

    let kept = if WATCHING.load(Relaxed) { KEPT } else { 0 };
    thread.believed(|believed| {
        believed.blocked = mask & kept;
        if believed.stack.ss_flags & SS_AUTODISARM != 0 {
            believed.disarm_stack();
        }
    });
    let field = |offset: usize| frame + offset as u64;
    for (register, value) in [
        (Register::RSP, frame),
        (Register::RDI, info.signal as u64),
        (Register::RSI, field(std::mem::offset_of!(Frame, info))),
        (Register::RDX, field(std::mem::offset_of!(Frame, context))),
        (Register::RAX, 0),
    ] {
        context.set(register, value);
    }
    context.instruction = action.handler;
    context.flags &= !(TRAP_FLAG | DIRECTION_FLAG);
    context.mask = mask & !kept;
    // Without vector state to restore, the kernel gives the handler a clean one.
    context.vector_state = 0;
}

/// Where the frame goes, and whether that is on the program's alternate stack.
fn frame_top(
    believed: &Believed,
    action: &Action,
    context: &Context,
    thread: &Thread,
) -> (u64, bool) {
    let (interrupted, alternate) = (context.get(Register::RSP), believed.stack);
    let nested = believed.is_on_stack(interrupted);
    let switches = action.has(libc::SA_ONSTACK) && alternate.ss_size > 0 && !nested;
    let top = if switches {
        alternate.ss_sp as u64 + alternate.ss_size as u64
    } else {
        interrupted - RED_ZONE
    };
    // A thread that has not been given our stack yet has this very handler where the frame would go.
    let (ours, here) = (thread.signal_stack(), address_of(context));
    let in_the_way = here.wrapping_sub(ours.ss_sp as u64) >= ours.ss_size as u64
        && top.wrapping_sub(here) < 64 << 10;
    let top = if in_the_way { here - 4096 } else { top };
    (top, switches || nested)
}

/// The program's handler has returned, perhaps with a changed context.
extern "C" fn returning(context: &mut Context) {
    if context.reserved[0] != 0 {
        thread::existing().inspect(|it| it.call.interruptions.update(|it| it.saturating_sub(1)));

        // SAFETY: `enter` saved it there.
        unsafe {
            thread::scratch().copy_from_nonoverlapping(context.reserved[0] as *const Scratch, 1)
        };
    }
    adopt(context);
}

/// Makes the program's `rt_sigreturn` for it. From emitted code, nothing would follow the call to
/// have the next one dispatched.
///
/// # Safety
/// A signal's frame must be at `frame`.
pub unsafe fn return_to(frame: u64) -> ! {
    // SAFETY: the caller's.
    unsafe {
        adopt(&mut *(frame as *mut Context));
        std::arch::asm!("mov rsp, {}", "jmp {}", in(reg) frame, sym ptrpress_plain_restorer, options(noreturn))
    }
}

/// Takes the mask and the stack that a frame is about to restore for the program's beliefs.
fn adopt(context: &mut Context) {
    if WATCHING.load(Relaxed) {
        let thread = engine::thread();
        thread.believed(|believed| {
            believed.blocked = context.mask & KEPT;
            // The kernel ignores a failure here too.
            let _ = believed.set_stack(context.stack, address_of(context));
        });
        (context.mask, context.stack) = (context.mask & !KEPT, thread.signal_stack());
        thread.release_pending();
    }
}
