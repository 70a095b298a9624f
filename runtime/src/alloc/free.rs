//! Which objects are free, kept outside them: a link inside an object would fault and misfit.
//!
//! Objects come in groups of 64, with a bit each. A group is on its pool's stack exactly while it
//! has bits set. A thread allocates by taking a whole group's bits, so only freeing and refilling
//! are shared, and they are atomic only once the program has threads.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU32, AtomicU64};

use emitter::descriptors::{GROUP, Group, MAX_POOLS};

use crate::os::phase::THREADED;
use crate::os::ranges::GROUPS;
use crate::os::sys::{self, Errno};
use crate::policy::memory::WORTH_MOVING;
use crate::store::Handle;

const SLOT: u64 = (GROUPS.end - GROUPS.start) / MAX_POOLS as u64;

/// The stack's top word holds one more than a group's number, under a count of changes that keeps
/// a stale compare-and-swap from succeeding.
fn next_top(top: u64, link: u32) -> u64 {
    (top | u64::from(u32::MAX)).wrapping_add(1) | u64::from(link)
}

/// What a pool's objects come to in the wide view.
#[derive(Default)]
pub struct Usage {
    pub bytes: u64,
    pub free_bytes: u64,
    pub free_objects: u64,
}

/// In place of a group's link, once the runtime has retreated: its objects are unmapped.
pub(super) const GONE: u32 = u32::MAX;

/// The wide size of all groups that are wholly free and still have memory. Counts may be lost in a
/// race, which only moves the next sweep.
pub(super) static EMPTIED: AtomicI64 = AtomicI64::new(0);
/// Beyond this much of that, a sweep is overdue. Every `free` asks, so the answer has a byte that seldom changes.
pub(super) static KEPT: AtomicI64 = AtomicI64::new(WORTH_MOVING);
pub(super) static IS_OVERDUE: AtomicBool = AtomicBool::new(false);
/// The wide size of the swept groups that have been handed out again, since a sweep last asked.
pub(super) static REUSED: AtomicU64 = AtomicU64::new(0);
/// 1 while a sweep may be discarding groups that it has seen to be wholly free.
pub(super) static SWEEPING: AtomicU32 = AtomicU32::new(0);

#[repr(align(64))]
pub(super) struct Stack {
    /// The groups with free objects.
    top: AtomicU64,
    /// How many are wholly free and still have memory.
    pub emptied: AtomicI64,
    /// One more than the group that a sweep has got to, or 0 if none is under way.
    pub swept_to: AtomicU64,
    /// They have been looked over since the runtime retreated.
    pub drained: AtomicBool,
}

static STACKS: [Stack; MAX_POOLS] = [const {
    Stack {
        top: AtomicU64::new(0),
        emptied: AtomicI64::new(0),
        swept_to: AtomicU64::new(0),
        drained: AtomicBool::new(false),
    }
}; _];

/// Most pools have no more groups than this, and would take a page for them. Emitted code does not look
/// here: it takes these groups for full, and calls `free`.
const FIRST_GROUPS: usize = 8;
static FIRST: [[Group; FIRST_GROUPS]; MAX_POOLS] = [const {
    [const {
        Group {
            free: AtomicU64::new(0),
            below: AtomicU32::new(0),
            swept: AtomicBool::new(false),
        }
    }; _]
}; _];

/// A pool's free objects.
#[derive(Clone, Copy)]
pub struct FreeList(pub Handle);

impl FreeList {
    #[inline(always)]
    pub(super) fn stack(self) -> &'static Stack {
        &STACKS[usize::from(self.0.id) % MAX_POOLS]
    }

    /// Must come before the pool grows to `limit`.
    pub fn extend_to(self, limit: u64) -> Result<(), Errno> {
        let [start, end] =
            [self.0.limit(), limit].map(|it| sys::page_up(self.group_address(it / GROUP)));
        self.0
            .descriptor()
            .groups
            .store(self.group_address(0), Relaxed);
        sys::map_at(start, end - start, sys::READ_WRITE).map(drop)
    }

    #[inline]
    fn count_emptied(self, groups: i64) {
        let (emptied, bytes) = (
            &self.stack().emptied,
            groups * GROUP as i64 * self.0.stride() as i64,
        );
        emptied.store(emptied.load(Relaxed) + groups, Relaxed);
        let all = (EMPTIED.load(Relaxed) + bytes).max(0);
        EMPTIED.store(all, Relaxed);
        if groups > 0 && all > KEPT.load(Relaxed) {
            IS_OVERDUE.store(true, Relaxed);
        }
    }

    /// Without the lock, so other threads make it an estimate. `in_cursors` objects are free too.
    pub fn usage(self, in_cursors: u64) -> Usage {
        let groups = (0..self.0.groups_used()).map(|number| self.group(number));
        let kept = groups.filter(|group| group.below.load(Relaxed) != GONE);
        let (objects, free) = kept.fold((0, in_cursors), |(objects, free), group| {
            (
                objects + GROUP,
                free + u64::from(group.free.load(Relaxed).count_ones()),
            )
        });
        // Index 0 is null.
        let (objects, stride) = (objects.saturating_sub(1), self.0.stride() as u64);
        Usage {
            bytes: objects * stride,
            free_bytes: free.min(objects) * stride,
            free_objects: free,
        }
    }

    /// The sum of a `count` over the groups, from a sample if they are many, so that it takes a bounded time.
    fn estimate(self, count: impl Fn(&Group) -> u32) -> u64 {
        const SAMPLE: u64 = 16 << 10;
        let groups = self.0.groups_used();
        // Odd, since a program's patterns mostly repeat in powers of two.
        let sample = (0..groups as usize).step_by(groups.div_ceil(SAMPLE) as usize | 1);
        let len = sample.len().max(1) as u64;
        sample
            .map(|it| u64::from(count(self.group(it as u64))))
            .sum::<u64>()
            * groups
            / len
    }

    /// An estimate. `in_cursors` objects are free too, and index 0 is null.
    pub fn objects_in_use(self, in_cursors: u64) -> u64 {
        let in_use = |group: &Group| match group.below.load(Relaxed) {
            GONE => 0,
            _ => group.free.load(Relaxed).count_zeros(),
        };
        self.estimate(in_use).saturating_sub(1 + in_cursors)
    }

    /// What its groups take, beyond the first few.
    pub fn own_bytes(self) -> u64 {
        let groups = Some(self.0.groups_used())
            .filter(|&it| it > FIRST_GROUPS as u64 && !self.0.has_blocks());
        groups.map_or(0, |it| sys::page_up(it * size_of::<Group>() as u64))
    }

    /// About how many groups' memory has gone back to the kernel.
    pub fn swept_groups(self) -> u64 {
        self.estimate(|it| (it.swept.load(Relaxed) || it.below.load(Relaxed) == GONE).into())
    }

    /// About how many free objects still have memory, which only objects of this stride can use.
    pub fn trapped_objects(self) -> u64 {
        self.estimate(|it| u32::from(!it.swept.load(Relaxed)) * it.free.load(Relaxed).count_ones())
    }

    #[inline(always)]
    fn group_address(self, number: u64) -> u64 {
        GROUPS.start + u64::from(self.0.id) * SLOT + number * size_of::<Group>() as u64
    }

    #[inline(always)]
    pub(super) fn group(self, number: u64) -> &'static Group {
        let first = sys::address_of(&FIRST[usize::from(self.0.id) % MAX_POOLS])
            + number * size_of::<Group>() as u64;
        let address = std::hint::select_unpredictable(
            number < FIRST_GROUPS as u64,
            first,
            self.group_address(number),
        );
        // SAFETY: groups are mapped for ever before they are committed, and callers pass only those.
        unsafe { &*(address as *const Group) }
    }

    /// Frees the objects `bits` of a group, and says whether all were in use. `SHARED` is whether
    /// the program has threads.
    #[inline(always)]
    pub fn free<const SHARED: bool>(self, number: u64, bits: u64) -> bool {
        let group = self.group(number);
        let before = if SHARED {
            group.free.fetch_add(bits, AcqRel)
        } else {
            let before = group.free.load(Relaxed);
            group.free.store(before | bits, Relaxed);
            before
        };
        if before & bits != 0 {
            return false;
        }
        if before | bits == !0 {
            self.count_emptied(1);
        }
        if before == 0 && SHARED {
            self.push(number, number);
        } else if before == 0 {
            group
                .below
                .store(self.stack().top.load(Relaxed) as u32, Relaxed);
            self.stack().top.store(number + 1, Relaxed);
        }
        true
    }

    /// An object that a thread has freed and keeps for itself does not count.
    pub fn is_free(self, index: u64) -> bool {
        self.group(index / GROUP).free.load(Relaxed) >> (index % GROUP) & 1 != 0
    }

    pub fn has_partial_group(self) -> bool {
        self.stack().top.load(Relaxed) as u32 != 0
    }

    /// Pushes a chain of groups that is linked from `first` to `last`.
    #[inline(always)]
    pub(super) fn push(self, first: u64, last: u64) {
        self.change_top(|link| {
            self.group(last).below.store(link, Relaxed);
            Some(first as u32 + 1)
        });
    }

    /// Replaces the link at the top of the stack, and returns the old one.
    #[inline(always)]
    pub(super) fn change_top(self, change: impl FnMut(u32) -> Option<u32>) -> Option<u32> {
        self.change_top_as(THREADED.load(Relaxed), change)
    }

    #[inline(always)]
    fn change_top_as(
        self,
        shared: bool,
        mut change: impl FnMut(u32) -> Option<u32>,
    ) -> Option<u32> {
        let top = &self.stack().top;
        if shared {
            return top
                .fetch_update(AcqRel, Acquire, |top| {
                    Some(next_top(top, change(top as u32)?))
                })
                .ok()
                .map(|top| top as u32);
        }
        let link = top.load(Relaxed) as u32;
        top.store(change(link)?.into(), Release);
        Some(link)
    }

    /// Takes a group's number and free objects: used ones first, as they are likely in the cache.
    #[inline]
    pub fn take_group(self) -> Option<(u64, u64)> {
        // Index 0 is null.
        let new = || {
            self.0
                .take_new_groups(1)
                .map(|it| (it.start, !u64::from(it.start == 0)))
        };
        self.take_used_group(THREADED.load(Relaxed)).or_else(new)
    }

    /// `shared` is whether the program has threads.
    #[inline(always)]
    pub fn take_used_group(self, shared: bool) -> Option<(u64, u64)> {
        let below = |link: u32| Some(self.group(link.checked_sub(1)?.into()).below.load(Relaxed));
        let link = self.change_top_as(shared, below)?;
        let number = u64::from(link - 1);
        let group = self.group(number);
        let free = if shared {
            group.free.swap(0, SeqCst)
        } else {
            let free = group.free.load(Relaxed);
            group.free.store(0, Relaxed);
            free
        };
        if free == !0 {
            self.take_emptied(group);
        }
        Some((number, free))
    }

    #[inline(never)]
    fn take_emptied(self, group: &Group) {
        // Either a sweep has seen that the group is taken, or this sees the sweep.
        while SWEEPING.load(SeqCst) == 1 {
            sys::futex(sys::address_of(&SWEEPING), libc::FUTEX_WAIT, 1);
        }
        if group.swept.load(Relaxed) {
            group.swept.store(false, Relaxed);
            REUSED.store(
                REUSED.load(Relaxed) + GROUP * self.0.stride() as u64,
                Relaxed,
            );
        } else {
            self.count_emptied(-1);
        }
    }
}
