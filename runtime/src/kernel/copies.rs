//! Gives the kernel copies of the buffers that a system call has in pools, and stores what it has changed.
//!
//! Comparing with a second copy tells that, so no call's direction or result need be known. Wide pools get
//! copies too, since they may be compressed while the call sleeps.

use analysis::reason::Reason;

use super::arguments;
use super::call::Call;
use crate::engine::{self, memory};
use crate::host::call::CallState;
use crate::os::room;
use crate::policy::blocks::COPIED_UP_TO;
use crate::store::{self, access::STEP_BYTES};

/// A thread's room for copies. Buffers may take the first half, and beyond that their chunks are held instead.
const ROOM_BYTES: u64 = 512 << 10;
/// No word that is read together with another is cut by a multiple of this.
const GRAIN: u64 = 16;
/// `O_DIRECT` needs a buffer's address to be a multiple of this.
const SECTOR: u64 = 512;
/// The most iovecs or messages that the kernel takes.
const MAX_VECTORS: u64 = 1024;
const MESSAGE_WORDS: usize = size_of::<libc::mmsghdr>() / 8;

/// In the room, it is followed by the bytes as they were, and then by those that the kernel gets.
#[derive(Clone, Copy)]
struct Entry {
    original: u64,
    copy: u64,
    len: u64,
}

impl Entry {
    /// # Safety
    /// The entry must be at `place`.
    unsafe fn bytes(self, place: u64) -> [&'static mut [u8]; 2] {
        // SAFETY: the caller's: both are in this thread's room, and do not overlap.
        [place + size_of::<Self>() as u64, self.copy]
            .map(|start| unsafe { std::slice::from_raw_parts_mut(start as _, self.len as usize) })
    }
}

/// The arguments that a call is to be made with.
pub struct Copies<'a> {
    pub call: &'a Call,
    pub arguments: [u64; 6],
}

impl<'a> Copies<'a> {
    pub fn new(call: &'a Call) -> Self {
        let arguments = call.arguments;
        Self { call, arguments }
    }

    /// Copies `len` bytes, lets `change` them, and says where they are. `None` if they cannot be read, or
    /// would end beyond `limit`.
    fn copy(
        &mut self,
        original: u64,
        len: u64,
        limit: u64,
        change: impl FnOnce(&mut Self, &mut [[u8; 8]]) -> bool,
    ) -> Option<u64> {
        let state = &self.call.thread.call;
        if state.room.get() == 0 {
            state.room.set(engine::locked(|_| room::map(ROOM_BYTES)));
        }
        let (used, alignment) = (state.used.get(), if len < SECTOR { GRAIN } else { SECTOR });
        let place = state.room.get() + used;
        let after = place + size_of::<Entry>() as u64 + len;
        let copy = after + original.wrapping_sub(after) % alignment;
        let end =
            Some((copy + len).next_multiple_of(8) - state.room.get()).filter(|&it| it <= limit)?;
        let entry = Entry {
            original,
            copy,
            len,
        };
        // SAFETY: that part of the room is unused.
        let [before, bytes] = unsafe {
            (place as *mut Entry).write(entry);
            entry.bytes(place)
        };
        memory::read(original, bytes).ok()?;
        state.used.set(end);
        if !change(self, bytes.as_chunks_mut().0) {
            state.used.set(used);
            return Some(original);
        }
        before.copy_from_slice(bytes);
        Some(copy)
    }

    /// The address to give the kernel for a buffer of at most `len` bytes, which ends with its object at the latest.
    pub fn buffer(&mut self, address: u64, len: u64) -> u64 {
        let pool = store::containing(address).filter(|pool| !pool.is_pinned());
        let most = pool.and_then(|pool| match pool.has_blocks() {
            true => Some(u64::MAX),
            false => Some((pool.stride() - pool.locate(address)?.1) as u64),
        });
        let Some(len) = most.map(|most| len.clamp(1, most)) else {
            return address;
        };
        let start = address - address % GRAIN;
        let copy = (len <= COPIED_UP_TO).then(|| {
            let len = (address + len).next_multiple_of(GRAIN) - start;
            self.copy(start, len, ROOM_BYTES / 2, |_, _| true)
        });
        copy.flatten().map_or_else(
            || {
                arguments::hold_some(self.call, address, len);
                address
            },
            |copy| copy + address % GRAIN,
        )
    }

    /// The same for so many `words`, some of which `change` replaces.
    fn structure(
        &mut self,
        address: u64,
        words: u64,
        change: impl FnOnce(&mut Self, &mut [[u8; 8]]) -> bool,
    ) -> u64 {
        if address == 0 || words == 0 {
            return address;
        }
        if self.call.thread.call.used.get() + 16 * words + 2 * SECTOR > ROOM_BYTES {
            engine::locked(|engine| engine.give_up(Reason::SystemCall));
            return address;
        }
        let is_pooled = store::containing(address).is_some_and(|pool| !pool.is_pinned());
        let change = |copies: &mut Self, words: &mut [[u8; 8]]| change(copies, words) || is_pooled;
        (self.copy(address, 8 * words, ROOM_BYTES, change)).unwrap_or(address)
    }

    /// Replaces the address in the first of two words that describe a buffer, and says whether it has changed.
    fn replace(pair: &mut [[u8; 8]], new: impl FnOnce(u64, u64) -> u64) -> bool {
        let old = pair[0];
        pair[0] = new(u64::from_le_bytes(old), u64::from_le_bytes(pair[1])).to_le_bytes();
        pair[0] != old
    }

    fn vectors(&mut self, address: u64, count: u64) -> u64 {
        let words = if count <= MAX_VECTORS { 2 * count } else { 0 };
        self.structure(address, words, |copies, words| {
            let each = |pair| Self::replace(pair, |start, len| copies.buffer(start, len));
            words
                .chunks_mut(2)
                .map(each)
                .fold(false, |any, it| any | it)
        })
    }

    /// A `msghdr` has its name, its iovecs and its control data, each with its length.
    fn messages(&mut self, address: u64, words: u64) -> u64 {
        self.structure(address, words, |copies, words| {
            let each = |it: &mut [[u8; 8]]| {
                Self::replace(it, |name, _| {
                    copies.buffer(name, size_of::<libc::sockaddr_storage>() as u64)
                }) | Self::replace(&mut it[2..], |start, count| copies.vectors(start, count))
                    | Self::replace(&mut it[4..], |start, len| copies.buffer(start, len))
            };
            (words.chunks_mut(MESSAGE_WORDS).map(each)).fold(false, |any, it| any | it)
        })
    }
}

/// An array of iovecs in the second argument, and their count in the third.
pub fn vectors(copies: &mut Copies) {
    let [_, address, count, ..] = copies.call.arguments;
    copies.arguments[1] = copies.vectors(address, u64::from(count as u32));
}

pub fn message(copies: &mut Copies) {
    let words = size_of::<libc::msghdr>() as u64 / 8;
    copies.arguments[1] = copies.messages(copies.call.arguments[1], words);
}

pub fn messages(copies: &mut Copies) {
    let [_, address, count, ..] = copies.call.arguments;
    let words = u64::from(count as u32).min(MAX_VECTORS) * MESSAGE_WORDS as u64;
    copies.arguments[1] = copies.messages(address, words);
}

/// `pselect6` has no argument left for its signal mask, and points to that and its size.
pub fn mask_of_select(copies: &mut Copies) {
    copies.arguments[5] = copies.structure(copies.call.arguments[5], 2, |copies, pair| {
        Copies::replace(pair, |mask, len| copies.buffer(mask, len))
    });
}

/// The call has returned.
pub fn store_changes(state: &CallState) {
    let (mut place, end) = (state.room.get(), state.room.get() + state.used.get());
    while place < end {
        // SAFETY: `copy` has written entries up to there.
        let (entry, [before, after]) = unsafe {
            let entry = *(place as *const Entry);
            (entry, entry.bytes(place))
        };
        let steps = before.chunks(STEP_BYTES).zip(after.chunks(STEP_BYTES));
        for (address, (before, after)) in (entry.original..).step_by(STEP_BYTES).zip(steps) {
            let differs = |(old, new): (&[u8; 8], &[u8; 8])| old != new;
            if (before.as_chunks().0.iter().zip(after.as_chunks().0)).any(differs) {
                let changed = (0..after.len()).filter(|&byte| before[byte] != after[byte]);
                let mask = changed.map(|byte| 1 << byte).sum();
                // SAFETY: the program has asked the kernel to write there.
                _ = unsafe { memory::write_masked(address, after, Some(mask)) };
            }
        }
        place = (entry.copy + entry.len).next_multiple_of(8);
    }
}
