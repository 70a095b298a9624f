//! The program's signal actions, masks and alternate stacks, as it believes them to be.
//!
//! The kernel has ours instead: one handler for every signal that has any, on a stack of our own,
//! and those of [`KEPT`] never blocked, since the kernel would kill the process for raising one.

use std::cell::{Cell, UnsafeCell};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;

use libc::{EINVAL, ENOMEM, EPERM, SIGSEGV, SIGTRAP, SS_DISABLE, SS_ONSTACK, stack_t};

use super::dispatch;
use super::thread::{self, Thread};
use crate::os::phase::WATCHING;
use crate::os::sys::{self, address_of};

/// Our handler, and the restorer that it returns to.
pub static OUR_HANDLER: OnceLock<[u64; 2]> = OnceLock::new();

pub const fn bit(signal: i32) -> u64 {
    1 << (signal - 1)
}

/// The signals that the runtime needs at any moment: for faults, for its own reads of the program's
/// memory, and for dispatched system calls.
const KEPT_SIGNALS: [i32; 3] = [SIGSEGV, libc::SIGBUS, libc::SIGSYS];
pub const KEPT: u64 = bit(KEPT_SIGNALS[0]) | bit(KEPT_SIGNALS[1]) | bit(KEPT_SIGNALS[2]);
pub const UNBLOCKABLE: u64 = bit(libc::SIGKILL) | bit(libc::SIGSTOP);
const SA_RESTORER: i32 = 0x0400_0000;
/// The flags that the kernel keeps: UAPI_SA_FLAGS in include/linux/signal_types.h.
const KNOWN_FLAGS: u64 = 0xdc00_0807;
pub const SS_AUTODISARM: i32 = 1 << 31;
/// The kernel's MINSIGSTKSZ.
const SMALLEST_STACK: usize = 2048;
const NO_STACK: stack_t = stack_t {
    ss_sp: std::ptr::null_mut(),
    ss_flags: SS_DISABLE,
    ss_size: 0,
};

/// The kernel's `struct sigaction`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Action {
    pub handler: u64,
    flags: u64,
    restorer: u64,
    pub mask: u64,
}

impl Action {
    pub fn has(&self, flag: i32) -> bool {
        self.flags & u64::from(flag as u32) != 0
    }

    pub fn is_ignored(&self) -> bool {
        self.handler == libc::SIG_IGN as u64
    }

    pub fn has_handler(&self) -> bool {
        self.handler > libc::SIG_IGN as u64
    }

    /// What the kernel would keep of it.
    pub fn cleaned(self) -> Self {
        Self {
            flags: self.flags & KNOWN_FLAGS,
            mask: self.mask & !UNBLOCKABLE,
            ..self
        }
    }

    pub fn words(&self) -> [u64; 4] {
        [self.handler, self.flags, self.restorer, self.mask]
    }

    /// Gives the kernel exactly this.
    pub fn install(&self, signal: i32) {
        // SAFETY: `self` has the kernel's layout.
        unsafe {
            sys::call(
                libc::SYS_rt_sigaction,
                [signal as u64, address_of(self), 0, 8],
            )
        };
    }

    /// Gives the kernel what makes it behave as this, through our handler.
    pub fn install_wrapped(&self, signal: i32) {
        if !self.has_handler() && !is_ours_too(signal) {
            return self.install(signal);
        }
        let kept = if self.has_handler() {
            self.flags as i32 & (libc::SA_RESTART | libc::SA_NOCLDSTOP | libc::SA_NOCLDWAIT)
        } else {
            libc::SA_RESTART
        };
        let flags = (kept | libc::SA_SIGINFO | libc::SA_ONSTACK | SA_RESTORER) as u64;
        let [handler, restorer] = *OUR_HANDLER.get().expect("set at the start");
        Self {
            handler,
            flags,
            restorer,
            mask: !0,
        }
        .install(signal);
    }
}

/// The runtime also takes single steps, to reach a snapshot.
pub fn is_ours_too(signal: i32) -> bool {
    (KEPT | bit(SIGTRAP)) & bit(signal) != 0
}

pub fn ours_too() -> impl Iterator<Item = i32> {
    KEPT_SIGNALS.into_iter().chain([SIGTRAP])
}

#[derive(Clone, Copy)]
pub struct Actions([Action; 64]);

impl Default for Actions {
    fn default() -> Self {
        Self([Action::default(); 64])
    }
}

/// What the program has set for one thread.
#[derive(Clone, Copy)]
pub struct Believed {
    /// Which of [`KEPT`] it has blocked.
    pub blocked: u64,
    /// Those of them that were sent while they were blocked.
    pending: [Option<Info>; KEPT_SIGNALS.len()],
    pub stack: stack_t,
}

impl Believed {
    pub fn hold(&mut self, info: &Info) {
        let places = KEPT_SIGNALS.iter().zip(&mut self.pending);
        places
            .filter(|it| *it.0 == info.signal)
            .for_each(|it| _ = it.1.get_or_insert(*info));
    }

    pub fn pending_set(&self) -> u64 {
        self.pending
            .iter()
            .flatten()
            .map(|info| bit(info.signal))
            .sum()
    }

    pub fn take_pending(&mut self, set: u64) -> Option<Info> {
        (self.pending.iter_mut())
            .find_map(|place| place.take_if(|info| bit(info.signal) & set != 0))
    }

    /// Whether `stack_pointer` is on the program's alternate stack, by the kernel's rule.
    pub fn is_on_stack(&self, stack_pointer: u64) -> bool {
        let height = stack_pointer.wrapping_sub(self.stack.ss_sp as u64);
        self.stack.ss_flags & SS_AUTODISARM == 0
            && (1..=self.stack.ss_size as u64).contains(&height)
    }

    pub fn disarm_stack(&mut self) {
        self.stack = NO_STACK;
    }

    pub fn set_stack(&mut self, stack: stack_t, stack_pointer: u64) -> Result<(), i32> {
        let disarm = stack.ss_flags & SS_AUTODISARM;
        self.stack = match stack.ss_flags & !SS_AUTODISARM {
            _ if self.is_on_stack(stack_pointer) => return Err(EPERM),
            SS_DISABLE => stack_t {
                ss_flags: SS_DISABLE | disarm,
                ..NO_STACK
            },
            0 | SS_ONSTACK if stack.ss_size < SMALLEST_STACK => return Err(ENOMEM),
            0 | SS_ONSTACK => stack_t {
                ss_flags: disarm,
                ..stack
            },
            _ => return Err(EINVAL),
        };
        Ok(())
    }
}

pub struct ThreadSignals {
    own: Cell<Believed>,
    /// A child of `vfork` shares this memory, but has actions and a mask of its own.
    has_vforked: Cell<bool>,
    child: Cell<Believed>,
    child_actions: UnsafeCell<Actions>,
    /// The kernel has been given our stack and our selector for this task.
    is_set_up: Cell<bool>,
    /// The kernel takes our handlers from the child of `vfork` that is about to start.
    child_lacks_handlers: Cell<bool>,
    pub stepping: Cell<Option<Stepping>>,
    /// The mask of the `sigsuspend`, or its like, that the thread is in.
    pub waiting_mask: Cell<Option<u64>>,
    pub last_fault: Cell<[u64; 3]>,
}

impl ThreadSignals {
    pub fn reset(&self) {
        self.own.set(Believed {
            blocked: 0,
            pending: [None; _],
            stack: NO_STACK,
        });
        self.has_vforked.set(false);
        self.is_set_up.set(false);
        self.child_lacks_handlers.set(false);
        self.stepping.set(None);
        self.waiting_mask.set(None);
    }
}

impl Thread {
    fn is_vfork_child(&self) -> bool {
        self.signals.has_vforked.get() && sys::thread_id() != self.id.get()
    }

    pub fn believed<T>(&self, change: impl FnOnce(&mut Believed) -> T) -> T {
        let cell = if self.is_vfork_child() {
            &self.signals.child
        } else {
            &self.signals.own
        };
        let mut believed = cell.get();
        let result = change(&mut believed);
        cell.set(believed);
        result
    }

    /// Sends again what was held while it was blocked, and no longer is.
    pub fn release_pending(&self) {
        while let Some(info) = self.believed(|believed| believed.take_pending(!believed.blocked)) {
            info.send_again();
        }
    }

    pub fn has_pending(&self) -> bool {
        self.believed(|believed| believed.pending_set() != 0)
    }

    /// Must come before any more of the program's code, after a system call that may have made this task.
    pub fn run_watched(&self) {
        if !self.signals.is_set_up.get() && WATCHING.load(Relaxed) {
            self.signals.is_set_up.set(true);
            if self.signals.child_lacks_handlers.take() && self.is_vfork_child() {
                // SAFETY: only this thread uses them.
                unsafe { &*self.signals.child_actions.get() }.install_ours();
            }
            set_real_stack(&self.signal_stack());
            dispatch::carry_on(self);
        }
        dispatch::block(self);
    }
}

fn set_real_stack(stack: &stack_t) {
    // SAFETY: the stack is ours for ever, or the program's own choice.
    unsafe { sys::call(libc::SYS_sigaltstack, [address_of(stack), 0]) };
}

fn real_stack() -> stack_t {
    let mut stack = NO_STACK;
    // SAFETY: fills a local.
    unsafe { sys::call(libc::SYS_sigaltstack, [0, address_of(&raw mut stack)]) };
    stack
}

impl Actions {
    /// What `CLONE_CLEAR_SIGHAND` does: only the signals that are ignored stay so.
    fn clear_handlers(&mut self) {
        for action in &mut self.0 {
            *action = Action {
                handler: if action.is_ignored() {
                    action.handler
                } else {
                    libc::SIG_DFL as u64
                },
                ..Action::default()
            };
        }
    }

    fn install_ours(&self) {
        ours_too().for_each(|signal| self.0[signal as usize - 1].install_wrapped(signal));
    }

    pub fn get(&mut self, thread: &Thread, signal: i32) -> &mut Action {
        let actions = if thread.is_vfork_child() {
            // SAFETY: only this thread uses them, and it holds the lock.
            unsafe { &mut *thread.signals.child_actions.get() }
        } else {
            self
        };
        &mut actions.0[signal as usize - 1]
    }

    pub fn prepare_vfork(&mut self, thread: &Thread, clears_handlers: bool) {
        // SAFETY: as in `get`.
        let child_actions = unsafe { &mut *thread.signals.child_actions.get() };
        if !thread.is_vfork_child() {
            thread.signals.child.set(Believed {
                pending: [None; _],
                ..thread.signals.own.get()
            });
            *child_actions = *self;
            thread.signals.has_vforked.set(true);
        }
        if clears_handlers {
            child_actions.clear_handlers();
        }
        thread.signals.child_lacks_handlers.set(clears_handlers);
        thread.signals.is_set_up.set(false);
    }

    /// In the child of a `fork`.
    pub fn forked(&mut self, thread: &Thread, clears_handlers: bool) {
        thread.id.set(sys::thread_id());
        thread.believed(|believed| believed.pending = [None; _]);
        if clears_handlers {
            self.clear_handlers();
            self.install_ours();
        }
        if WATCHING.load(Relaxed) {
            dispatch::carry_on(thread);
        }
    }

    pub fn take_over(&mut self, thread: &Thread) {
        for (signal, action) in (1..).zip(&mut self.0) {
            // SAFETY: `action` has the kernel's layout.
            unsafe {
                sys::call(
                    libc::SYS_rt_sigaction,
                    [signal as u64, 0, address_of(&raw mut *action), 8],
                )
            };
            if action.has_handler() || is_ours_too(signal) {
                action.install_wrapped(signal);
            }
        }
        thread.believed(|believed| believed.stack = real_stack());
    }

    /// `still_emitted` says that some thread may go on in emitted code, and need our handler.
    pub fn hand_back(&mut self, thread: &Thread, still_emitted: bool) {
        let needed = |signal| is_ours_too(signal) && still_emitted;
        for (signal, action) in (1..).zip(&self.0).filter(|&(signal, _)| !needed(signal)) {
            if action.has_handler() || is_ours_too(signal) {
                action.install(signal);
            }
        }
        set_real_stack(&thread.believed(|believed| believed.stack));
    }
}

/// The mask that this thread should have, now that the runtime has started or stopped `watching`.
pub fn hand_over_mask(mask: u64, watching: bool) -> u64 {
    let Some(thread) = thread::existing() else {
        return mask;
    };
    let kept = if watching { mask & KEPT } else { 0 };
    let believed_blocked =
        thread.believed(|believed| std::mem::replace(&mut believed.blocked, kept));
    if watching {
        mask & !KEPT
    } else {
        mask | believed_blocked
    }
}

/// The part of `siginfo_t` that is the same for all faults, and the rest.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Info {
    pub signal: i32,
    error: i32,
    pub code: i32,
    padding: i32,
    pub address: u64,
    rest: [u64; 13],
}

impl Info {
    /// To this thread.
    pub fn send_again(&self) {
        let arguments = [
            sys::process_id(),
            sys::thread_id(),
            self.signal as u64,
            address_of(self),
        ];
        // SAFETY: the kernel only reads `self`.
        unsafe { sys::call(libc::SYS_rt_tgsigqueueinfo, arguments) };
    }

    pub fn is_dispatched_call(&self) -> bool {
        (self.signal, self.code) == (libc::SIGSYS, dispatch::SYS_USER_DISPATCH)
    }

    /// How far past its instruction the kernel has left a thread for a synchronous signal.
    pub fn overshoot(&self) -> u64 {
        match (self.signal, self.code) {
            (libc::SIGSYS, _) => 2,
            (libc::SIGTRAP, libc::SI_KERNEL) => 1,
            _ => 0,
        }
    }

    /// The instruction that was running caused it, as opposed to `kill` or a timer.
    pub fn is_synchronous(&self) -> bool {
        self.code > 0
            && matches!(
                self.signal,
                libc::SIGSEGV
                    | libc::SIGBUS
                    | libc::SIGFPE
                    | libc::SIGILL
                    | libc::SIGTRAP
                    | libc::SIGSYS
            )
    }
}

/// A signal that waits for a boundary.
#[derive(Clone, Copy)]
pub struct Stepping {
    pub info: Info,
    pub mask: u64,
    /// One that could not be blocked, and was sent meanwhile.
    pub second: Option<Info>,
}
