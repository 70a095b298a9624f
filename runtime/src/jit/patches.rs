//! Patches, which take the program from its own code into emitted code.
//!
//! A patch is a jump to a trampoline, which jumps through a slot of the table; so the program's
//! code is written once however often its region is emitted again.
//!
//! A jump takes five bytes, and most accesses are shorter. The bytes after the instruction then
//! stay as they are and double as the top of the jump's displacement, with the trampoline put
//! wherever they happen to lead, which is known as punning. Every other
//! instruction stays valid, so nothing need be known about who jumps there. Where that address is
//! taken, the following instructions become traps, whose bytes can be chosen.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Range, RangeInclusive};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Release;

use super::Declined;
use super::originals::Originals;
use crate::host::modules::Module;
use crate::os::{executable, sys};
use crate::store;

const JUMP: u8 = 0xe9;
pub const JUMP_BYTES: u64 = 5;
/// A segment override, which a jump ignores.
const PADDING: u8 = 0x3e;
const MAX_PADDING: u64 = 4;
const HALT: u8 = 0xf4;
/// Instructions that raise SIGSEGV whatever follows them: `hlt`, `cli`, `sti`, `ins` and `outs`.
const TRAPS: [u8; 7] = [HALT, 0xfa, 0xfb, 0x6c, 0x6d, 0x6e, 0x6f];
/// `jmp [slot]`, and a `hlt` for the slot to lead to while there is no current code.
const TRAMPOLINE_BYTES: u64 = 8;

#[derive(Default)]
struct Patch {
    /// Where its jump's bytes end. `None` while it is only a trap.
    jump_end: Option<u64>,
    /// Its place in the table, and the `hlt` of a trampoline.
    slot: Option<(&'static AtomicU64, u64)>,
    /// How often the program has run into it as a trap.
    hits: u32,
}

#[derive(Default)]
pub struct Patches {
    /// By the address of the instruction that was overwritten.
    patches: BTreeMap<u64, Patch>,
    /// Those that have been taken away. One that is made again keeps its slot and its count.
    former: BTreeMap<u64, Patch>,
    original: Originals,
    /// Each trampoline's patch.
    trampolines: BTreeMap<u64, u64>,
    /// Our own pages, with where to look for room in each.
    pages: BTreeMap<u64, u64>,
    slots_used: usize,
    /// Those of code that has been unloaded.
    free_slots: Vec<&'static AtomicU64>,
}

impl Patches {
    pub fn contains(&self, address: u64) -> bool {
        self.patches.contains_key(&address)
    }

    pub fn jumps_at(&self, address: u64) -> bool {
        self.patches
            .get(&address)
            .is_some_and(|patch| patch.jump_end.is_some())
    }

    pub fn any_in(&self, range: Range<u64>) -> bool {
        self.patches.range(range).next().is_some()
    }

    /// Turns `bytes`, which were read at `address`, back into what the program had there.
    pub fn undo_in(&self, address: u64, bytes: &mut [u8]) {
        for (at, byte) in self.original.within(address..address + bytes.len() as u64) {
            bytes[(at - address) as usize] = byte;
        }
    }

    /// The patch that the trampoline around `address` belongs to.
    pub fn trampoline_at(&self, address: u64) -> Option<u64> {
        self.trampolines
            .range(address.saturating_sub(TRAMPOLINE_BYTES - 1)..=address)
            .next_back()
            .map(|(_, &patch)| patch)
    }

    pub fn own_pages(&self) -> impl Iterator<Item = Range<u64>> {
        self.pages.keys().map(|&page| page..page + sys::PAGE)
    }

    pub fn owns_page(&self, address: u64) -> bool {
        self.pages.contains_key(&sys::page_down(address))
    }

    pub fn page_bytes(&self) -> u64 {
        self.pages.len() as u64 * sys::PAGE + 8 * self.slots_used as u64
    }

    /// About what it takes to know of them. The nodes of a tree are two thirds full.
    pub fn kept_bytes(&self) -> u64 {
        let patches = (self.patches.len() + self.former.len()) * size_of::<(u64, Patch)>();
        ((patches + 16 * self.trampolines.len()) * 3 / 2 + self.original.bytes()) as u64
    }

    /// Returns how often it was hit before.
    pub fn count_hit(&mut self, address: u64) -> u32 {
        self.patches.get_mut(&address).map_or(0, |patch| {
            let before = patch.hits;
            patch.hits = before.saturating_add(1);
            before
        })
    }

    /// Sends the patch at `address` to `code`, or with `None` to the fault handler.
    pub fn lead_to(&self, address: u64, code: Option<u64>) {
        let patch = self.patches.get(&address).or(self.former.get(&address));
        if let Some((slot, halt)) = patch.and_then(|patch| patch.slot) {
            slot.store(code.unwrap_or(halt), Release);
        }
    }

    fn store(&mut self, address: u64, byte: u8) {
        // SAFETY: callers are inside `with_writable`, and store bytes that leave the code valid.
        let old = unsafe { (address as *mut u8).replace(byte) };
        self.original.keep(address, old);
    }

    /// Makes the instruction at `address` a trap.
    pub fn trap(&mut self, module: &Module, address: u64) -> Result<(), Declined> {
        let reach = self.reach_of(module.text.clone(), address);
        executable::with_writable(reach, || self.set_trap(address, HALT))
            .or(Err(Declined::Unwritable))
    }

    /// Jumps that are about to lose a byte of their displacement become traps first. They get new
    /// jumps when they are next hit.
    fn set_trap(&mut self, address: u64, trap: u8) {
        let nearby = self
            .patches
            .range(address.saturating_sub(JUMP_BYTES + MAX_PADDING)..address);
        let leaning: Vec<u64> = nearby
            .filter(|(_, patch)| patch.jump_end > Some(address))
            .map(|(&at, _)| at)
            .collect();
        for earlier in leaning {
            self.set_trap(earlier, HALT);
            executable::synchronise();
        }
        let former = self.former.remove(&address).unwrap_or_default();
        self.patches.entry(address).or_insert(former).jump_end = None;
        self.store(address, trap);
    }

    /// Gives the instruction of `len` bytes at `address` a jump. `victims` are the starts of the
    /// instructions after it that the jump reaches into, if they may be overwritten. Returns the
    /// instructions that have become traps.
    pub fn set_jump(
        &mut self,
        module: &Module,
        address: u64,
        len: u64,
        victims: Option<Vec<u64>>,
        is_thrifty: bool,
    ) -> Result<Vec<u64>, Declined> {
        let following = module.code(address + len..address + JUMP_BYTES + MAX_PADDING);
        let punned = (0..len.min(MAX_PADDING + 1)).map(|padding| (padding, None));
        let unused = |victim: &u64| {
            (self.patches.get(victim).or(self.former.get(victim)))
                .is_none_or(|patch| patch.hits == 0 && patch.jump_end.is_none())
        };
        let victims = victims.filter(|victims| victims.iter().all(unused));
        let overwriting = TRAPS
            .into_iter()
            .filter(|_| victims.is_some())
            .map(|trap| (0, Some(trap)));
        let reach = |(padding, trap): (u64, Option<u8>)| {
            let fixed = (padding + JUMP_BYTES).saturating_sub(len) as usize;
            let top = trap.map_or_else(
                || following.get(..fixed).map(<[u8]>::to_vec),
                |trap| Some(vec![trap; fixed]),
            )?;
            Some((
                padding,
                trap,
                targets(address + padding + JUMP_BYTES, &top)?,
            ))
        };
        let mut ways: Vec<_> = punned.chain(overwriting).filter_map(reach).collect();
        if is_thrifty {
            // Neighbours that overwrite have the same top bytes, and so can share a new page.
            ways.sort_by_cached_key(|(_, trap, targets)| {
                let is_narrow = trap.is_none() && len < JUMP_BYTES;
                self.room_in(targets).map_or(1 + u8::from(is_narrow), |_| 0)
            });
        }
        let (padding, trap, trampoline) = (ways.into_iter())
            .find_map(|(padding, trap, targets)| {
                Some((padding, trap, self.trampoline(address, targets)?))
            })
            .ok_or(Declined::NoRoom)?;
        let end = address + padding + JUMP_BYTES;
        let bytes = [
            &[PADDING].repeat(padding as usize)[..],
            &[JUMP],
            &(trampoline.wrapping_sub(end) as u32).to_le_bytes(),
        ]
        .concat();
        let victims = trap.and(victims).unwrap_or_default();
        // A thread may be at any of these instructions: first they all trap, then the bytes that
        // nobody can be reading change, and last the jump appears with its first byte.
        executable::with_writable(self.reach_of(module.text.clone(), address), || {
            self.set_trap(address, HALT);
            victims
                .iter()
                .for_each(|&victim| self.set_trap(victim, trap.unwrap_or(HALT)));
            executable::synchronise();
            let changing = if trap.is_some() { JUMP_BYTES } else { len };
            for (at, &byte) in (address..address + changing).zip(&bytes).skip(1) {
                self.store(at, byte);
            }
            executable::synchronise();
            self.store(address, bytes[0]);
        })
        .or(Err(Declined::Unwritable))?;
        self.patches.entry(address).or_default().jump_end = Some(end);
        Ok(victims)
    }

    /// The code that a new patch at `address` may write to. The kernel will not split the vDSO,
    /// so a small segment goes whole.
    fn reach_of(&self, segment: Range<u64>, address: u64) -> Range<u64> {
        let mut start = address;
        for (&earlier, _) in self.patches.range(..address).rev() {
            if earlier + JUMP_BYTES + MAX_PADDING < start {
                break;
            }
            start = earlier;
        }
        if segment.end - segment.start < 16 * sys::PAGE {
            segment
        } else {
            start..(address + JUMP_BYTES + MAX_PADDING).min(segment.end)
        }
    }

    /// Writes a trampoline for the patch at `address`, starting anywhere in `targets`.
    fn trampoline(&mut self, address: u64, targets: RangeInclusive<u64>) -> Option<u64> {
        let patch = self.patches.get(&address).or(self.former.get(&address));
        let known = patch.and_then(|patch| patch.slot);
        let slot = known
            .map(|slot| slot.0)
            .or(self.free_slots.last().copied())
            .or_else(|| store::table().entries.get(self.slots_used))?;
        let start = self
            .find_room(&targets)
            .or_else(|| self.add_pages(address, &targets))?;
        let jump = [
            &[0xff, 0x24, 0x25][..],
            &(sys::address_of(slot) as u32).to_le_bytes(),
            &[HALT],
        ]
        .concat();
        // SAFETY: that room is unused.
        unsafe { executable::write_new(start, &jump) }.ok()?;
        self.trampolines.insert(start, address);
        if known.is_none() {
            self.slots_used += usize::from(self.free_slots.pop().is_none());
            let former = self.former.remove(&address).unwrap_or_default();
            self.patches.entry(address).or_insert(former).slot =
                Some((slot, start + TRAMPOLINE_BYTES - 1));
            self.lead_to(address, None);
        }
        Some(start)
    }

    fn find_room(&mut self, targets: &RangeInclusive<u64>) -> Option<u64> {
        let (page, start) = self.room_in(targets)?;
        self.pages.insert(page, start + TRAMPOLINE_BYTES);
        Some(start)
    }

    /// One of our pages, and where in it a trampoline could start.
    fn room_in(&self, targets: &RangeInclusive<u64>) -> Option<(u64, u64)> {
        self.pages
            .range(sys::page_down(*targets.start())..=*targets.end())
            .find_map(|(&page, &hint)| {
                let mut start = if targets.contains(&hint) {
                    hint
                } else {
                    page.max(*targets.start())
                };
                while let Some((&taken, _)) = self
                    .trampolines
                    .range(start - (TRAMPOLINE_BYTES - 1)..start + TRAMPOLINE_BYTES)
                    .next_back()
                {
                    start = taken + TRAMPOLINE_BYTES;
                }
                (targets.contains(&start)
                    && self.owns_page(start)
                    && self.owns_page(start + TRAMPOLINE_BYTES - 1))
                .then_some((page, start))
            })
    }

    fn add_pages(&mut self, address: u64, targets: &RangeInclusive<u64>) -> Option<u64> {
        let (first, last) = (*targets.start(), *targets.end());
        let page = if last - first > 1 << 30 {
            executable::map_code_near(address, sys::PAGE)?
        } else {
            // The middle of the range is the likeliest to serve the patch's neighbours too.
            let candidates =
                [4, 2, 6, 0, 8].map(|eighths| sys::page_down(first + (last - first) * eighths / 8));
            candidates
                .into_iter()
                .find_map(|page| executable::map_code(page, sys::PAGE))?
        };
        self.pages.insert(page, page);
        self.find_room(targets)
    }

    /// For code that is being unloaded. No thread can be on the way from there, so its trampolines go too.
    pub fn unload(&mut self, range: &Range<u64>) {
        let patches = (self.patches.range(range.clone())).chain(self.former.range(range.clone()));
        self.free_slots
            .extend(patches.filter_map(|it| Some(it.1.slot?.0)));
        let gone = (self.trampolines).extract_if(.., |_, patch| range.contains(patch));
        for page in gone.map(|it| sys::page_down(it.0)).collect::<BTreeSet<_>>() {
            let mut others = self
                .trampolines
                .range(page - (TRAMPOLINE_BYTES - 1)..page + sys::PAGE);
            if others.next().is_some() {
                self.pages.insert(page, page);
            } else if self.pages.remove(&page).is_some() {
                // SAFETY: nothing leads there any more.
                unsafe { sys::unmap(page, sys::PAGE) };
            }
        }
        self.forget(range);
    }

    fn forget(&mut self, range: &Range<u64>) {
        self.patches.retain(|address, _| !range.contains(address));
        self.former.retain(|address, _| !range.contains(address));
        self.original.forget_lines(range);
    }

    /// Gives `segment` its original bytes back.
    pub fn remove(&mut self, segment: Range<u64>) {
        _ = executable::with_writable(segment.clone(), || self.restore(segment.clone()));
        self.forget(&segment);
    }

    /// The same for some whole instructions.
    pub fn remove_some(&mut self, module: &Module, range: Range<u64>) -> Result<(), Declined> {
        let reach = self.reach_of(module.text.clone(), range.start);
        let reach = reach.start..reach.end.max(range.end);
        executable::with_writable(reach, || self.restore(range.clone()))
            .or(Err(Declined::Unwritable))?;
        self.former
            .extend(self.patches.extract_if(range.clone(), |_, _| true));
        self.original.forget(range);
        Ok(())
    }

    /// In an order that threads can run through.
    fn restore(&mut self, range: Range<u64>) {
        let starts: Vec<u64> = self
            .patches
            .range(range.clone())
            .map(|(&address, _)| address)
            .collect();
        starts
            .iter()
            .for_each(|&address| self.set_trap(address, HALT));
        let original: Vec<(u64, u8)> = self.original.within(range).collect();
        for first_bytes in [false, true] {
            executable::synchronise();
            (original.iter())
                .filter(|(at, _)| starts.binary_search(at).is_ok() == first_bytes)
                .for_each(|&(at, byte)| self.store(at, byte));
        }
    }
}

/// Where a jump that ends at `end` can lead, if the top bytes of its displacement are `top`.
fn targets(end: u64, top: &[u8]) -> Option<RangeInclusive<u64>> {
    let with_low_bytes = |low: u8, sign: u8| {
        let mut bytes = [low, low, low, sign];
        bytes[4 - top.len()..].copy_from_slice(top);
        end.saturating_add_signed(i32::from_le_bytes(bytes).into())
    };
    Some(with_low_bytes(0, 0x80)..=with_low_bytes(0xff, 0x7f))
        .filter(|targets| *targets.end() > sys::PAGE)
}
