//! The calls that change the address space: they may load or unload code, collide with the
//! runtime's ranges, or be refused because of what the runtime holds.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use analysis::reason::Reason;

use super::call::Call;
use crate::alloc::sweep;
use crate::engine::{self, Engine};
use crate::host::{dispatch, modules};
use crate::os::phase::THREADED;
use crate::os::{ranges, room, sys};
use crate::policy::memory::SWEPT_AT_ONCE;

/// The kernel could find room for a mapping this large only over a hidden view.
const VAST: u64 = 4 << 40;
const REFUSED: i64 = -libc::ENOMEM as i64;

/// The loader has mapped code, and will close its file once the rest is mapped too.
static LOADING: AtomicBool = AtomicBool::new(false);

pub fn is_loading() -> bool {
    LOADING.load(Relaxed)
}

impl Call {
    /// Makes a call that may take room, though not the room that a switch has just released.
    fn make(&self, arguments: [u64; 6]) -> i64 {
        // SAFETY: the program's own call.
        let make = || unsafe { sys::call(self.number, arguments) };
        if THREADED.load(Relaxed) && room::is_limited() {
            engine::locked(|_| make())
        } else {
            make()
        }
    }

    /// Makes it again if it has been refused `bytes`, and the runtime can make way.
    fn insist(&self, arguments: [u64; 6], bytes: u64) -> Option<i64> {
        Some(match self.make(arguments) {
            REFUSED if engine::make_room(bytes) => self.make(arguments),
            result => result,
        })
    }
}

fn withdraw_if_ours(range: Range<u64>) {
    if ranges::is_ours(range) {
        engine::locked(|engine| engine.withdraw(Reason::FixedMapping));
    }
}

pub fn map(call: &Call) -> Option<i64> {
    let (mut arguments, range) = (call.arguments, call.range());
    let (len, protection, flags) = (arguments[1], arguments[2] as i32, arguments[3] as i32);
    let fixed = flags & (libc::MAP_FIXED | libc::MAP_FIXED_NOREPLACE) != 0;
    let in_the_way = range.start != 0 && ranges::is_ours(range.clone());
    if fixed || len >= VAST || protection & libc::PROT_EXEC != 0 || sweep::is_due() {
        engine::locked(|engine| {
            if fixed && in_the_way || len >= VAST && protection == libc::PROT_NONE {
                engine.withdraw(Reason::FixedMapping);
            } else if flags & libc::MAP_FIXED != 0 {
                engine.jit.unload(&range);
            }
            if protection & libc::PROT_EXEC != 0 {
                if is_loader(engine, call) {
                    LOADING.store(true, Relaxed)
                } else {
                    engine.notice_generated_code()
                }
            }
            if sweep::is_due() {
                engine.sweep(len.max(SWEPT_AT_ONCE));
            }
        });
    }
    // A hint is one that the kernel is free to ignore.
    if in_the_way && !fixed {
        arguments[0] = 0;
    }
    call.insist(arguments, len)
}

pub fn unmap(call: &Call) -> Option<i64> {
    // Code goes with the lock held, or another thread could list it again and then read it.
    let unloaded = engine::locked(|engine| {
        let has_code = engine.jit.text.modules.has_code_in(&call.range());
        engine.jit.unload(&call.range());
        if has_code {
            engine.policy.ledger.notice_unload();
        }
        // SAFETY: the program's own call.
        has_code.then(|| unsafe { sys::call(call.number, call.arguments) })
    });
    // Cutting a mapping in two takes one more.
    unloaded.or_else(|| call.insist(call.arguments, 0))
}

pub fn remap(call: &Call) -> Option<i64> {
    let [_, old_len, new_len, flags, address, _] = call.arguments;
    if flags as i32 & libc::MREMAP_FIXED != 0 {
        withdraw_if_ours(address..address.saturating_add(new_len));
    }
    call.insist(call.arguments, new_len.saturating_sub(old_len))
}

pub fn protect(call: &Call) -> Option<i64> {
    let protection = call.arguments[2] as i32;
    if protection != libc::PROT_NONE {
        engine::locked(|engine| {
            if engine.jit.text.modules.has_code_in(&call.range()) {
                engine.withdraw(Reason::GeneratedCode);
            } else if protection & libc::PROT_EXEC != 0 && !is_loader(engine, call) {
                engine.notice_generated_code();
            }
        });
    }
    // Memory counts as data once it is writable.
    let is_data = protection & libc::PROT_WRITE != 0;
    call.insist(call.arguments, if is_data { call.arguments[1] } else { 0 })
}

/// A break that cannot be moved stays where it is, and that is the result.
pub fn move_break(call: &Call) -> Option<i64> {
    let result = call.make(call.arguments);
    let missing = call.arguments[0].saturating_sub(result as u64);
    Some(if missing > 0 && engine::make_room(missing) {
        call.make(call.arguments)
    } else {
        result
    })
}

pub fn attach(call: &Call) -> Option<i64> {
    withdraw_if_ours(call.arguments[1]..call.arguments[1].saturating_add(1));
    // The call does not tell the segment's size, so this takes it for as large as the ballast.
    call.insist(call.arguments, room::held())
}

/// None of a library's code runs before its file is closed, not even an ifunc's resolver.
pub fn close(call: &Call) -> Option<i64> {
    engine::locked(|engine| {
        if is_loader(engine, call) {
            LOADING.store(false, Relaxed);
            // With dispatch, a library is looked at only once it touches a pool or makes a system call.
            match dispatch::is_used() {
                true => modules::suspect_change(),
                false => engine.watch_new_code(),
            }
        }
    });
    None
}

/// Through a ring, the kernel takes addresses without a system call.
pub fn share_ring(_: &Call) -> Option<i64> {
    engine::locked(|engine| engine.give_up(Reason::AsyncIo));
    None
}

fn is_loader(engine: &Engine, call: &Call) -> bool {
    (engine.jit.text.modules.at(call.address)).is_some_and(|module| module.is_loader)
}
