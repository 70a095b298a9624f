//! The calls that start or end a thread or a process.

use analysis::reason::Reason;
use libc::{CLONE_SETTLS, CLONE_THREAD, CLONE_VFORK, CLONE_VM};

use super::call::Call;
use crate::engine;
use crate::engine::memory::read_word;
use crate::host::thread;
use crate::os::sys;

/// In `clone3`'s flags.
const CLONE_CLEAR_SIGHAND: u64 = 1 << 32;

pub fn start(call: &Call) -> Option<i64> {
    let (thread, [first, second, _, _, fifth, _]) = (call.thread, call.arguments);
    let [flags, stack, thread_pointer] = match call.number {
        libc::SYS_fork => [0; 3],
        libc::SYS_vfork => [(CLONE_VM | CLONE_VFORK) as u64, 0, 0],
        libc::SYS_clone => [u64::from(first as u32), second, fifth],
        // At their places in `struct clone_args`.
        _ => [
            read_word(first)?,
            read_word(first + 40)?,
            read_word(first + 56)?,
        ],
    };
    let has = |flag: i32| flags & flag as u64 != 0;
    let clears_handlers = flags & CLONE_CLEAR_SIGHAND != 0;
    // glibc's block has its own address in its first and third words.
    let is_own =
        |offset: u64| read_word(thread_pointer.wrapping_add(offset)) == Some(thread_pointer);
    let is_pthread = has(CLONE_SETTLS) && has(CLONE_THREAD) && is_own(0) && is_own(16);
    engine::locked(|engine| {
        match (has(CLONE_VM), has(CLONE_SETTLS)) {
            (true, false) if has(CLONE_VFORK) => {
                engine.actions.prepare_vfork(thread, clears_handlers)
            }
            (true, true) if is_pthread => engine.prepare_for_threads(),
            (false, false) if stack == 0 && !has(CLONE_VFORK) => {
                // With the lock held, so that the child does not inherit half a switch.
                // SAFETY: the child has a copy of everything, and goes on from here too.
                let child = unsafe { sys::call(call.number, call.arguments) };
                engine.chunks.has_forked = true;
                if child == 0 {
                    thread::all().for_each(|it| it.call.finish());
                    engine.actions.forked(thread, clears_handlers);
                    engine.policy.ledger.restart();
                }
                return Some(child);
            }
            _ => engine.withdraw(Reason::ForeignThread),
        }
        None
    })
}

pub fn exit(_: &Call) -> Option<i64> {
    engine::finish();
    None
}

pub fn move_thread_pointer(_: &Call) -> Option<i64> {
    engine::locked(|engine| engine.withdraw(Reason::ForeignThread));
    None
}
