//! The program's signal actions, masks and alternate stacks, as it believes them to be.
//!
//! The kernel has ours instead: one handler for every signal that has any, on a stack of our own,
//! and those of [`KEPT`] never blocked, since the kernel would kill the process for raising one.

use std::cell::{Cell, UnsafeCell};
use std::sync::atomic::Ordering::Relaxed;

use libc::{
    EFAULT, EINVAL, ENOMEM, EPERM, SIG_BLOCK, SIG_SETMASK, SIG_UNBLOCK, SIGSEGV, SIGTRAP,
    SS_DISABLE, SS_ONSTACK, stack_t,
};

use super::context::Info;
use super::{delivery, dispatch};
use crate::engine::{self, Engine, WATCHING};
use crate::pool::access;
use crate::sys::{self, address_of};
use crate::thread::{self, Thread};

pub const fn bit(signal: i32) -> u64 {
    1 << (signal - 1)
}

/// The signals that the runtime needs at any moment: for faults, for its own reads of the program's
/// memory, and for dispatched system calls.
const KEPT_SIGNALS: [i32; 3] = [SIGSEGV, libc::SIGBUS, libc::SIGSYS];
pub const KEPT: u64 = bit(KEPT_SIGNALS[0]) | bit(KEPT_SIGNALS[1]) | bit(KEPT_SIGNALS[2]);
const UNBLOCKABLE: u64 = bit(libc::SIGKILL) | bit(libc::SIGSTOP);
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
        Self {
            handler: delivery::handler as *const () as u64,
            flags,
            restorer: delivery::plain_restorer(),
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

    fn pending_set(&self) -> u64 {
        self.pending
            .iter()
            .flatten()
            .map(|info| bit(info.signal))
            .sum()
    }

    fn take_pending(&mut self, set: u64) -> Option<Info> {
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
    pub stepping: Cell<Option<delivery::Stepping>>,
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

impl Engine {
    pub fn action(&mut self, thread: &Thread, signal: i32) -> &mut Action {
        let actions = if thread.is_vfork_child() {
            // SAFETY: only this thread uses them, and it holds the lock.
            unsafe { &mut *thread.signals.child_actions.get() }
        } else {
            &mut self.actions
        };
        &mut actions.0[signal as usize - 1]
    }

    pub fn prepare_vfork(&mut self, thread: &Thread, clears_handlers: bool) {
        // SAFETY: as in `action`.
        let child_actions = unsafe { &mut *thread.signals.child_actions.get() };
        if !thread.is_vfork_child() {
            thread.signals.child.set(Believed {
                pending: [None; _],
                ..thread.signals.own.get()
            });
            *child_actions = self.actions;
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
            self.actions.clear_handlers();
            self.actions.install_ours();
        }
        if WATCHING.load(Relaxed) {
            dispatch::carry_on(thread);
        }
    }

    pub(super) fn take_signals(&mut self, thread: &Thread) {
        for (signal, action) in (1..).zip(&mut self.actions.0) {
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

    pub(super) fn return_signals(&mut self, thread: &Thread, still_emitted: bool) {
        let needed = |signal| is_ours_too(signal) && still_emitted;
        for (signal, action) in (1..)
            .zip(&self.actions.0)
            .filter(|&(signal, _)| !needed(signal))
        {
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

/// # Safety
/// Any bytes must make a valid `T`.
unsafe fn argument<T>(address: u64) -> Result<Option<T>, i32> {
    // SAFETY: the caller's.
    (address != 0)
        .then(|| unsafe { access::read_value(address) }.or(Err(EFAULT)))
        .transpose()
}

fn give_back<const N: usize>(address: u64, words: [u64; N]) -> Result<(), i32> {
    if address == 0 {
        Ok(())
    } else {
        // SAFETY: the program has asked for its result there.
        unsafe { access::write(address, words.map(u64::to_le_bytes).as_flattened()) }
            .or(Err(EFAULT))
    }
}

/// `None`, here and below, lets the kernel have the call as it is.
pub fn sigaction(
    thread: &Thread,
    [signal, new, old, size, ..]: [u64; 6],
) -> Option<Result<(), i32>> {
    let signal = Some(signal as i32).filter(|&signal| {
        (1..=64).contains(&signal) && bit(signal) & UNBLOCKABLE == 0 && size == 8
    })?;
    // SAFETY: an action is plain numbers.
    Some(unsafe { argument::<Action>(new) }.and_then(|new| {
        let was = engine::locked(|engine| {
            let action = engine.action(thread, signal);
            let was = *action;
            if let Some(new) = new {
                *action = Action {
                    flags: new.flags & KNOWN_FLAGS,
                    mask: new.mask & !UNBLOCKABLE,
                    ..new
                };
                action.install_wrapped(signal);
            }
            was
        });
        give_back(old, [was.handler, was.flags, was.restorer, was.mask])
    }))
}

pub fn sigprocmask(
    thread: &Thread,
    [how, new, old, size, ..]: [u64; 6],
) -> Option<Result<(), i32>> {
    let was_blocked = thread.believed(|believed| believed.blocked);
    // SAFETY: a mask is a number.
    let new = unsafe { argument::<u64>(new) }.ok().filter(|_| size == 8)?;
    let named = new.unwrap_or(0) & KEPT;
    let (how, blocked) = match how as i32 {
        _ if was_blocked | named == 0 => return None,
        _ if new.is_none() => (SIG_BLOCK, was_blocked),
        SIG_BLOCK => (SIG_BLOCK, was_blocked | named),
        SIG_UNBLOCK => (SIG_UNBLOCK, was_blocked & !named),
        SIG_SETMASK => (SIG_SETMASK, named),
        _ => return None,
    };
    thread.believed(|believed| believed.blocked = blocked);
    let was = sys::change_signal_mask(how, new.unwrap_or(0) & !KEPT);
    let result = give_back(old, [was | was_blocked]);
    release_pending(thread);
    Some(result)
}

pub fn release_pending(thread: &Thread) {
    while let Some(info) = thread.believed(|believed| believed.take_pending(!believed.blocked)) {
        delivery::send_again(&info);
    }
}

pub fn sigpending(thread: &Thread, [set, size, ..]: [u64; 6]) -> Option<Result<(), i32>> {
    let held = Some(thread.believed(|believed| believed.pending_set()));
    let (held, mut pending) = (held.filter(|&held| held != 0 && size == 8)?, 0u64);
    // SAFETY: fills a local.
    unsafe { sys::call(libc::SYS_rt_sigpending, [address_of(&raw mut pending), 8]) };
    Some(give_back(set, [pending | held]))
}

pub fn sigtimedwait(thread: &Thread, [set, result, _, size, ..]: [u64; 6]) -> Option<i64> {
    let set = access::read_word(set).filter(|_| size == 8)?;
    let info = thread.believed(|believed| believed.take_pending(set))?;
    // SAFETY: a siginfo is 128 bytes, and its padding is a field here.
    let words: [u64; 16] = unsafe { std::mem::transmute(info) };
    Some(give_back(result, words).map_or_else(|error| -i64::from(error), |()| info.signal.into()))
}

pub fn sigaltstack(
    thread: &Thread,
    [new, old, ..]: [u64; 6],
    stack_pointer: u64,
) -> Result<(), i32> {
    // SAFETY: a stack_t is plain numbers.
    let new = unsafe { argument::<stack_t>(new) }?;
    let was = thread.believed(|believed| {
        let was = *believed;
        new.map_or(Ok(()), |new| believed.set_stack(new, stack_pointer))
            .map(|()| was)
    })?;
    let flags = was.stack.ss_flags
        | if was.is_on_stack(stack_pointer) {
            SS_ONSTACK
        } else {
            0
        };
    give_back(
        old,
        [
            was.stack.ss_sp as u64,
            u64::from(flags as u32),
            was.stack.ss_size as u64,
        ],
    )
}
