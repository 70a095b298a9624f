//! Finds the pool addresses that a system call hands to the kernel and that no copy can stand in for, and holds
//! their chunks wide.
//!
//! The kernel would answer a hidden address with EFAULT, and trying again afterwards is too late:
//! a `recv` has lost its datagram by then.

use std::cell::{Cell, OnceCell};

use analysis::reason::Reason;

use super::call::Call;
use crate::engine;
use crate::engine::chunks;
use crate::engine::holds::Until;
use crate::engine::memory::{self, read_word};
use crate::os::pages::Pages;
use crate::os::sys;
use crate::store::{self, Handle};

/// The most iovecs that the kernel takes, and the most strings that are looked at.
const MAX_VECTORS: u64 = 1024;
const MAX_STRINGS: u64 = 1 << 20;
/// How much is searched of a structure whose layout is not known here.
const UNKNOWN_BYTES: u64 = 256;
/// The kernel's ROBUST_LIST_LIMIT.
const MAX_ROBUST_MUTEXES: usize = 2048;
/// How far into one of glibc's mutexes the list leads.
const MUTEX_LEAD: u64 = 32;

/// Does what an address needs that the kernel is about to get.
pub type Keep = fn(&Call, u64);

/// The kernel uses at most `len` bytes, and none beyond their allocation.
fn hold(address: u64, len: u64, until: impl FnOnce(u64) -> Until) {
    let Some(pool) = store::containing(address).filter(|pool| !pool.is_pinned()) else {
        return;
    };
    if pool.has_blocks() {
        engine::locked(|engine| chunks::hold_in_block(engine, pool, address, len, until(0)));
    } else if let Some((index, _)) = pool.locate(address) {
        engine::locked(|engine| chunks::hold(engine, pool, address, until(index)));
    }
}

pub fn hold_some(call: &Call, address: u64, len: u64) {
    hold(address, len, |_| Until::returned(call.thread));
}

pub fn hold_during(call: &Call, address: u64) {
    hold_some(call, address, u64::MAX);
}

/// For a string or a structure, of which a seccomp filter and a program's argument are the longest.
pub fn hold_short(call: &Call, address: u64) {
    hold_some(call, address, 32 * sys::PAGE);
}

/// For an address that the kernel may use after the call. Nothing tells when a program has done with a cell.
pub fn hold_until_freed(call: &Call, address: u64) {
    match store::containing(address).is_some_and(Handle::has_blocks) {
        true => pin(call, address),
        false => hold(address, u64::MAX, Until::Freed),
    }
}

/// For an address that stands for pages, and not for an object.
pub fn pin(_: &Call, address: u64) {
    if let Some(pool) = store::containing(address).filter(|pool| !pool.is_pinned()) {
        engine::locked(|engine| {
            engine.pin(pool, Reason::SystemCall);
            engine.policy.set_wide(pool.id, Some(Reason::SystemCall));
        });
    }
}

/// The words at `step` from `address`, for as long as they can be read.
fn words(address: u64, count: u64, step: u64) -> impl Iterator<Item = u64> {
    (0..count)
        .take_while(move |_| address != 0)
        .map_while(move |position| read_word(address.wrapping_add(position * step)))
}

pub fn strings(array: u64) -> impl Iterator<Item = u64> {
    words(array, MAX_STRINGS, 8).take_while(|&string| string != 0)
}

fn keep_vectors(call: &Call, keep: Keep, address: u64, count: u64) {
    keep(call, address);
    words(address, count.min(MAX_VECTORS), 16).for_each(|it| keep(call, it));
}

fn hold_message(call: &Call, address: u64) {
    let field = |position: u64| read_word(address.wrapping_add(8 * position)).unwrap_or(0);
    let [name, vectors, count, control] = [0, 2, 3, 4].map(field);
    [name, control]
        .into_iter()
        .for_each(|it| hold_during(call, it));
    keep_vectors(call, hold_during, vectors, count);
}

/// Looks for addresses in structures whose layout is not known here. The kernel may never read
/// them, so a page is read only if it is populated: no other can have had an address written to it.
struct Search<'a> {
    call: &'a Call,
    keep: Keep,
    pages: OnceCell<Option<Pages>>,
    /// The last page that was found to be populated.
    populated: Cell<u64>,
}

impl<'a> Search<'a> {
    fn new(call: &'a Call, keep: Keep) -> Self {
        Self {
            call,
            keep,
            pages: OnceCell::new(),
            populated: Cell::new(sys::page_down(call.stack_pointer)),
        }
    }

    /// `None` if the kernel will not tell.
    fn is_populated(&self, address: u64) -> Option<bool> {
        let page = sys::page_down(address);
        if page == self.populated.get() || store::containing(address).is_some() {
            return Some(page != 0);
        }
        let pages = self.pages.get_or_init(Pages::open).as_ref()?;
        let is_populated = pages.is_populated(page);
        self.populated.set(if is_populated { page } else { 0 });
        Some(is_populated)
    }

    /// Takes each word of the structure for a pointer, and with `deep` each word that those lead
    /// to. `size` is the structure's, if the call tells it.
    fn through(&self, address: u64, size: Option<u64>, deep: bool) {
        let count = size.unwrap_or(UNKNOWN_BYTES).min(sys::PAGE) / 8;
        let is_readable = |&place: &u64| {
            let is_given = size.is_some() || sys::page_down(place) == sys::page_down(address);
            let is_there = |byte| self.is_populated(byte).unwrap_or(is_given);
            is_there(place) && is_there(place + 7)
        };
        if !could_be_address(address) {
            return;
        }
        let places = (address..).step_by(8).take(count as usize);
        for word in places.filter(is_readable).map_while(read_word) {
            (self.keep)(self.call, word);
            if deep && could_be_address(word) {
                match self.is_populated(word) {
                    Some(true) => self.through(word, None, false),
                    // What it leads to can be neither read nor trusted to hold no address.
                    None if size.is_some() && sys::is_mapped(word) => {
                        engine::locked(|it| it.give_up(Reason::SystemCall))
                    }
                    _ => {}
                }
            }
        }
    }
}

/// The kernel maps nothing below `vm.mmap_min_addr`, nor above 47 bits unless it is asked to.
fn could_be_address(word: u64) -> bool {
    (1 << 16..1 << 47).contains(&word)
}

/// The kernel marks the robust mutexes that a thread still holds when it ends.
pub fn robust_list(_: &Call) {
    let (mut head, mut len) = (0u64, 0u64);
    let (to_head, to_len) = (
        sys::address_of(&raw mut head),
        sys::address_of(&raw mut len),
    );
    // SAFETY: fills two locals.
    unsafe { sys::call(libc::SYS_get_robust_list, [0, to_head, to_len]) };
    let next = |&entry: &u64| {
        words(entry & !1, 1, 8)
            .next()
            .filter(|&next| next & !1 != head)
    };
    std::iter::successors(Some(head), next)
        .take(MAX_ROBUST_MUTEXES)
        .for_each(|entry| {
            hold(entry.wrapping_sub(MUTEX_LEAD), 2 * MUTEX_LEAD, |_| {
                Until::Gone(sys::thread_id())
            })
        });
}

/// An array of iovecs in the second argument, and their count in the third.
pub fn kept_vectors(call: &Call) {
    keep_vectors(call, hold_until_freed, call.arguments[1], call.arguments[2]);
}

pub fn vectors_of_pages(call: &Call) {
    keep_vectors(call, pin, call.arguments[1], call.arguments[2]);
}

/// The remote process may be this one.
pub fn local_and_remote_vectors(call: &Call) {
    for at in [1, 3] {
        keep_vectors(
            call,
            hold_during,
            call.arguments[at],
            call.arguments[at + 1],
        );
    }
}

pub fn message(call: &Call) {
    hold_message(call, call.arguments[1]);
}

pub fn messages(call: &Call) {
    let [_, array, count, ..] = call.arguments;
    let offsets = (0..u64::from(count as u32).min(MAX_VECTORS))
        .map(|it| it * size_of::<libc::mmsghdr>() as u64);
    offsets.for_each(|offset| hold_message(call, array.wrapping_add(offset)));
}

/// A program's arguments in this argument, and its environment in the next.
pub fn program<const AT: usize>(call: &Call) {
    strings(call.arguments[AT])
        .chain(strings(call.arguments[AT + 1]))
        .for_each(|it| hold_short(call, it));
}

/// Each `struct futex_waitv` has an address in the second of its three words.
pub fn waiters(call: &Call) {
    let [array, count, ..] = call.arguments;
    let futexes = words(array.wrapping_add(8), u64::from(count as u32).min(128), 24);
    futexes.for_each(|it| hold_some(call, it, 8));
}

pub fn pages(call: &Call) {
    words(call.arguments[2], call.arguments[1], 8).for_each(|it| pin(call, it));
}

pub fn clone_arguments(call: &Call) {
    let all = words(call.arguments[0], call.arguments[1].min(sys::PAGE) / 8, 8);
    all.for_each(|it| hold_until_freed(call, it));
}

/// An `ioctl`, whose request may tell the size of its argument. A driver may keep what it is given, but
/// nothing of a socket's is kept.
pub fn request(call: &Call) {
    const FOR_SOCKETS: u32 = 0x89;
    let [_, request, argument, ..] = call.arguments;
    let size = Some((request >> 16) & 0x3fff).filter(|&size| size > 0);
    let keep: Keep = match request as u32 >> 8 {
        FOR_SOCKETS => hold_during,
        _ => hold_until_freed,
    };
    keep(call, argument);
    Search::new(call, keep).through(argument, size, true);
}

pub fn socket_option(call: &Call) {
    let ([.., value, size, _], mut bytes) = (call.arguments, [0; 4]);
    match call.number {
        libc::SYS_getsockopt => _ = memory::read(size, &mut bytes),
        _ => bytes = (size as u32).to_le_bytes(),
    }
    Search::new(call, hold_during).through(value, Some(u32::from_le_bytes(bytes).into()), false);
}

pub fn attributes(call: &Call) {
    let [_, address, size, ..] = call.arguments;
    Search::new(call, hold_during).through(address, Some(u64::from(size as u32)), true);
}

/// Any of the first arguments may point to a structure.
pub fn unknown<const COUNT: usize>(call: &Call) {
    let search = Search::new(call, hold_until_freed);
    call.arguments[..COUNT]
        .iter()
        .for_each(|&argument| search.through(argument, None, false));
}
