//! jemalloc's `mallctl` and tcmalloc's numeric properties. Their totals have to cover the pools, and a
//! few of `mallctl`'s names take blocks or decide where blocks come from.

use std::ffi::{CStr, c_char, c_int};
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use analysis::reason::Reason;
use emitter::descriptors::GROUP;

use super::hooks::Call;
use super::stand_in::StandIn;
use crate::alloc::free::FreeList;
use crate::alloc::underneath;
use crate::engine::{self, memory};
use crate::malloc::inspection::usage;
use crate::os::phase::POOLING;
use crate::store;

#[derive(Clone, Copy)]
enum Control {
    /// Makes the statistics current.
    Epoch,
    Total(&'static AtomicU64),
    /// Its new value is an array of blocks.
    Blocks,
    /// Setting it chooses where later blocks come from, or asks to see them.
    TakeOver,
}

/// The pools' bytes in use, and those that have not gone back to the kernel, as of the last epoch.
static USED: AtomicU64 = AtomicU64::new(0);
static HELD: AtomicU64 = AtomicU64::new(0);

static CONTROLS: [(&CStr, Control); 10] = [
    (c"epoch", Control::Epoch),
    (c"stats.allocated", Control::Total(&USED)),
    (c"stats.active", Control::Total(&HELD)),
    (c"stats.resident", Control::Total(&HELD)),
    (c"stats.mapped", Control::Total(&HELD)),
    (c"arenas.lookup", Control::Blocks),
    (c"experimental.utilization.query", Control::Blocks),
    (c"experimental.utilization.batch_query", Control::Blocks),
    (c"thread.arena", Control::TakeOver),
    (c"experimental.hooks.install", Control::TakeOver),
];
/// No name above has more parts, or more bytes with its NUL.
const MAX_PARTS: usize = 3;
const MAX_NAME: usize = 40;

type Translate = extern "C" fn(*const c_char, &mut [u64; MAX_PARTS], &mut usize) -> c_int;

static TRANSLATE: OnceLock<Translate> = OnceLock::new();
/// The numbers of each control's name, as one [`key`], or 0 until they are needed.
static KEYS: [AtomicU64; CONTROLS.len()] = [const { AtomicU64::new(0) }; _];

pub fn translate_with(mallctlnametomib: u64) {
    // SAFETY: that is the function's signature.
    TRANSLATE.get_or_init(|| unsafe { std::mem::transmute::<u64, Translate>(mallctlnametomib) });
}

pub fn stop_pooling() -> Option<u64> {
    if POOLING.load(Relaxed) {
        engine::locked(|engine| engine.withdraw(Reason::AllocatorBypassed));
    }
    None
}

/// It may be in a compressed object.
fn name_at(address: u64, name: &mut [u8; MAX_NAME]) -> Option<&CStr> {
    for (address, byte) in (address..).zip(&mut *name).take_while(|_| address != 0) {
        memory::read(address, std::slice::from_mut(byte)).ok()?;
        if *byte == 0 {
            break;
        }
    }
    CStr::from_bytes_until_nul(name).ok()
}

pub fn by_name(call: &Call) -> Option<u64> {
    let mut name = [0; _];
    let name = name_at(call.arguments[0], &mut name)?;
    serve(CONTROLS.iter().find(|it| it.0 == name)?.1, call, 1)
}

fn key(mut numbers: impl Iterator<Item = Option<u64>>) -> Option<u64> {
    numbers.try_fold(1, |key, number| {
        Some(key << 16 | u64::from(u16::try_from(number?).ok()?))
    })
}

pub fn by_numbers(call: &Call) -> Option<u64> {
    let [numbers, count, ..] = *call.arguments;
    let count = Some(count).filter(|&count| count <= MAX_PARTS as u64)?;
    let asked = key((0..count).map(|it| memory::read_word(numbers.wrapping_add(8 * it))))?;
    let translate = TRANSLATE.get()?;
    let is_asked = |(control, known): &(&(&CStr, Control), &AtomicU64)| {
        if known.load(Relaxed) == 0 {
            let (mut numbers, mut count) = ([0; _], MAX_PARTS);
            let exists = translate(control.0.as_ptr(), &mut numbers, &mut count) == 0;
            let key = key(numbers.into_iter().take(count).map(Some)).filter(|_| exists);
            known.store(key.unwrap_or(u64::MAX), Relaxed);
        }
        known.load(Relaxed) == asked
    };
    serve(CONTROLS.iter().zip(&KEYS).find(is_asked)?.0.1, call, 2)
}

/// From `first`, the arguments are the place for the old value and its length, and the new value and its length.
fn serve(control: Control, call: &Call, first: usize) -> Option<u64> {
    let [old, new, new_bytes] = [0, 2, 3].map(|it| call.arguments[first + it]);
    match control {
        Control::Total(bytes) => {
            let error = call.make();
            if error as c_int == 0 {
                add(old, bytes.load(Relaxed));
            }
            Some(error)
        }
        _ if new == 0 => None,
        Control::Epoch => {
            let usage = usage();
            USED.store(usage.bytes - usage.free_bytes, Relaxed);
            let swept =
                store::all().map(|it| FreeList(it).swept_groups() * GROUP * it.stride() as u64);
            HELD.store(
                usage
                    .bytes
                    .saturating_sub(swept.sum())
                    .max(USED.load(Relaxed)),
                Relaxed,
            );
            None
        }
        Control::TakeOver => stop_pooling(),
        Control::Blocks if new_bytes == 0 || !new_bytes.is_multiple_of(8) => None,
        Control::Blocks => {
            let error = with_stand_ins(new, new_bytes / 8, |copy| call.make_with(first + 2, copy));
            Some(error.unwrap_or(libc::EAGAIN as u64))
        }
    }
}

/// Gives `ask` a copy of the `count` pointers at `blocks` in which none is to a pool's object.
fn with_stand_ins(blocks: u64, count: u64, ask: impl FnOnce(u64) -> u64) -> Option<u64> {
    let count = count as usize;
    let room = StandIn::of_size(count.checked_mul(16)?, 1)?;
    // SAFETY: the block is ours, and has two words for each pointer.
    let words = unsafe {
        let start = room.address() as *mut u64;
        start.write_bytes(0, 2 * count);
        std::slice::from_raw_parts_mut(start, 2 * count)
    };
    let (copy, made) = words.split_at_mut(count);
    let mut places = (blocks..).step_by(8).zip(copy.iter_mut().zip(&mut *made));
    let filled = places.try_for_each(|(place, (copy, made))| {
        *copy = memory::read_word(place)?;
        if let Some(pool) = store::containing(*copy) {
            *made = StandIn::empty(pool)?.leak();
            *copy = *made;
        }
        Some(())
    });
    let answer = filled.map(|()| ask(copy.as_ptr() as u64));
    for &block in &*made {
        // SAFETY: null, or one of those that were leaked above.
        unsafe { underneath::free(block as *mut _) };
    }
    answer
}

fn add(total: u64, bytes: u64) {
    if let Some(theirs) = (total != 0).then(|| memory::read_word(total)).flatten() {
        // SAFETY: the library has just written there for the program.
        _ = unsafe { memory::write(total, &theirs.wrapping_add(bytes).to_le_bytes()) };
    }
}

/// `MallocExtension::GetNumericProperty`
pub fn property(call: &Call) -> Option<u64> {
    let [_, name, value, ..] = *call.arguments;
    let counts_free = match name_at(name, &mut [0; _])?.to_bytes() {
        b"generic.current_allocated_bytes" => false,
        b"generic.heap_size" | b"generic.total_physical_bytes" => true,
        _ => return None,
    };
    let (is_known, usage) = (call.make(), usage());
    if is_known as u8 != 0 {
        add(
            value,
            usage.bytes - if counts_free { 0 } else { usage.free_bytes },
        );
    }
    Some(is_known)
}
