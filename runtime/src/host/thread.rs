//! What each thread has to itself.
//!
//! Static TLS comes out of every thread's stack, so it holds only the scratch area and a pointer.
//! The rest is mapped, and passes to a new thread when its owner has gone.

use std::arch::{asm, global_asm};
use std::cell::Cell;
use std::collections::VecDeque;
use std::ffi::CString;
use std::mem::offset_of;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicPtr, AtomicU8, AtomicU32};

use emitter::PoolId;
use emitter::descriptors::{Cursor, Local, MAX_POOLS, Scratch};
use rustc_hash::FxHashMap;

use super::call::CallState;
use super::signals::{Actions, ThreadSignals};
use crate::os::{file, room, sys};
use crate::policy::memory::{CROWD, STASH_PLACES};

/// Room for a signal frame with every vector register, and for the handler until it has the lock.
const SIGNAL_STACK_BYTES: usize = 48 << 10;

// `thread_local!` may allocate, and has no fixed offset for emitted code to use.
global_asm!(
    ".pushsection .tbss.ptrpress_local,\"awT\",@nobits",
    ".globl ptrpress_local",
    ".hidden ptrpress_local",
    ".type ptrpress_local,@object",
    ".balign {align}",
    "ptrpress_local: .zero {size}",
    ".popsection",
    align = const align_of::<Local>(),
    size = const size_of::<Local>(),
);

/// Objects of one group that a thread has freed, and their pool does not know of yet.
pub struct Stashed {
    /// Zero while the place is unused.
    pub bits: Cell<u64>,
    pub group: Cell<u32>,
    pub pool: Cell<PoolId>,
    pub bytes: Cell<u16>,
}

/// All zeros is a valid, new one.
///
/// What every thread writes lies together before the first cursors, so that most need one page.
#[repr(C)]
pub struct Thread {
    signal_stack: [u8; SIGNAL_STACK_BYTES],
    pub signals: ThreadSignals,
    pub call: CallState,
    pub id: Cell<u64>,
    /// The block that was made before this one.
    older: Option<&'static Thread>,
    /// Tells the kernel whether to dispatch this thread's system calls to the runtime.
    pub selector: AtomicU8,
    /// The last flush of emitted code after which this thread has been seen outside that code.
    pub passed: AtomicU32,
    /// The allocator underneath has been called on this thread.
    pub is_introduced: Cell<bool>,
    /// While it is rationed, one more than the number of times that it has taken objects from a pool.
    pub rations: Cell<u8>,
    /// What it has taken from the allocator underneath, and not yet added to the process's count.
    pub uncounted_bytes: Cell<i64>,
    /// The address of an object that it has freed, or 0.
    pub spare: Cell<u64>,
    pub stash: [Stashed; STASH_PLACES],
    /// [`Local::cursors`] points here.
    pub cursors: [Cursor; MAX_POOLS],
}

/// How far into its mapping a block starts. That leaves the actions of a child of `vfork`, which the
/// compiler puts first in [`ThreadSignals`], on the page before the one that every thread writes.
const LEAD: u64 = {
    let seldom_written = (offset_of!(Thread, signals) + size_of::<Actions>()) as u64;
    seldom_written.next_multiple_of(sys::PAGE) - seldom_written
};

impl Thread {
    pub fn signal_stack(&self) -> libc::stack_t {
        libc::stack_t {
            ss_sp: (&raw const self.signal_stack).cast_mut().cast(),
            ss_flags: 0,
            ss_size: SIGNAL_STACK_BYTES,
        }
    }
}

/// The offset of the scratch area from the thread pointer.
#[inline(always)]
pub fn scratch_offset() -> i64 {
    let offset;
    // SAFETY: reads a GOT entry that the loader has filled.
    unsafe {
        asm!("mov {}, qword ptr [rip + ptrpress_local@gottpoff]", out(reg) offset, options(pure, nomem, nostack, preserves_flags))
    };
    offset
}

fn local() -> *mut Local {
    let thread_pointer: i64;
    // SAFETY: the psABI keeps the thread pointer at fs:0.
    unsafe {
        asm!("mov {}, qword ptr fs:[0]", out(reg) thread_pointer, options(readonly, nostack, preserves_flags))
    };
    (thread_pointer + scratch_offset()) as *mut Local
}

pub fn scratch() -> *mut Scratch {
    local().cast()
}

#[inline(always)]
pub fn existing() -> Option<&'static Thread> {
    let cursors: *const Cursor;
    // SAFETY: reads this thread's `Local::cursors`, which is null or in a block that is never unmapped.
    unsafe {
        asm!("mov {}, qword ptr fs:[{} + {}]", lateout(reg) cursors, in(reg) scratch_offset(), const offset_of!(Local, cursors),
            options(readonly, nostack, preserves_flags));
        let thread = NonNull::new(cursors.cast_mut())?.byte_sub(offset_of!(Thread, cursors));
        std::hint::assert_unchecked(thread.addr().get() != 0);
        Some(thread.cast().as_ref())
    }
}

static NEWEST: AtomicPtr<Thread> = AtomicPtr::new(std::ptr::null_mut());

/// Every block, whether its thread still exists or not. This needs no lock.
pub fn all() -> impl Iterator<Item = &'static Thread> {
    // SAFETY: null, or a block that is never unmapped.
    std::iter::successors(unsafe { NEWEST.load(Acquire).as_ref() }, |it| it.older)
}

pub fn count() -> Option<u64> {
    // Each thread is a subdirectory, beside "." and "..".
    file::status_of(c"/proc/self/task", 0)?
        .st_nlink
        .checked_sub(2)
}

/// Whether this task runs on another's thread block, as a child of `vfork` does. Patches that it
/// made would reach its parent, and its signal handlers would not.
pub fn is_borrowed() -> bool {
    let mut clock = 0;
    // SAFETY: only reads the thread's id from its block, and nothing is patched yet.
    unsafe { libc::pthread_getcpuclockid(libc::pthread_self(), &raw mut clock) };
    // The inverse of the kernel's MAKE_THREAD_CPUCLOCK.
    !(clock >> 3) as u64 != sys::thread_id()
}

unsafe extern "C" {
    /// Cleared by `pthread_create` before it allocates anything.
    static __libc_single_threaded: u8;
}

#[inline]
pub fn is_single() -> bool {
    // SAFETY: only the one thread that there is changes it.
    unsafe { (&raw const __libc_single_threaded).read_volatile() != 0 }
}

#[derive(Default)]
pub struct Threads {
    all: VecDeque<&'static Thread>,
    /// The block that was last found to be the main thread's.
    leader: Option<&'static Thread>,
    /// By thread, the next program's environment: our two entries, and the whole array. A child of
    /// `vfork` that succeeds leaves it behind in its parent's memory.
    pub environments: FxHashMap<u64, ([CString; 2], Vec<u64>)>,
}

impl Threads {
    pub fn current(&mut self) -> &'static Thread {
        if let Some(thread) = existing() {
            return thread;
        }
        let thread = self.abandoned().unwrap_or_else(|| {
            let start = room::map(LEAD + size_of::<Thread>() as u64) + LEAD;
            // SAFETY: zeroed, aligned and never unmapped.
            let thread = unsafe { &mut *(start as *mut Thread) };
            thread.older = all().next();
            NEWEST.store(thread, Release);
            self.all.push_back(thread);
            &*thread
        });
        thread.id.set(sys::thread_id());
        thread.signals.reset();
        thread.call.interruptions.set(0);
        thread.call.finish();
        thread.is_introduced.set(false);
        thread.rations.set((self.all.len() > CROWD).into());
        // SAFETY: this thread's own.
        unsafe { (*local()).cursors = thread.cursors.as_ptr() };
        thread
    }

    /// Looks at a few blocks in turn, so that a program with thousands of threads does not pay
    /// for all of them at each new one.
    fn abandoned(&mut self) -> Option<&'static Thread> {
        // A child of `vfork` would see all of its parent's threads as gone.
        let process = sys::process_id();
        let mut candidates = self.leader.iter().chain(&self.all);
        self.leader = Some(*candidates.find(|thread| thread.id.get() == process)?);
        (0..self.all.len().min(8)).find_map(|_| {
            self.all.rotate_left(1);
            let thread = *self.all.back()?;
            (sys::send(thread.id.get(), 0) == Err(sys::Errno(libc::ESRCH))).then_some(thread)
        })
    }
}
