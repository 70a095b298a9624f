//! `qsort` of cells in records.
//!
//! glibc's is a merge sort that copies every element at every level, by vectors. This makes the same comparisons in the
//! same order, but on positions, and then moves each record once.

use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
use std::ffi::c_int;
use std::ops::Range;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use super::bulk;
use crate::alloc::underneath;
use crate::engine::{Engine, chunks, locked, memory, stress};
use crate::policy::blocks::COMPARISON_SECONDS;
use crate::policy::ledger::Cost;
use crate::store::access::STEP_BYTES;
use crate::store::{CHUNK_OBJECTS, Handle, cells};

pub type Compare = extern "C" fn(u64, u64, u64) -> c_int;
pub type Sort = extern "C" fn(u64, u64, u64, Compare, u64);

/// How far ahead in each run a merge starts loading records.
const AHEAD: usize = 12;
/// So many cells are moved at a time, so that no pause is long.
const MOVED_AT_ONCE: u64 = 4096;

/// `spare` has half the length of `order`. `load` is told of an element that is compared soon, and of a later one.
fn merge_sort(
    order: &mut [u32],
    spare: &mut [u32],
    is_in_order: &mut impl FnMut(u32, u32) -> bool,
    load: &impl Fn(u32, u32),
) {
    let half = order.len() / 2;
    if half == 0 {
        return;
    }
    merge_sort(&mut order[..half], spare, is_in_order, load);
    merge_sort(&mut order[half..], spare, is_in_order, load);
    let left = &mut spare[..half];
    left.copy_from_slice(&order[..half]);
    let (mut first, mut second) = (0, half);
    let look_ahead = |run: &[u32]| {
        if let Some(&later) = run.get(AHEAD).filter(|_| half > 16 * AHEAD) {
            load(run[AHEAD / 2], later);
        }
    };
    while first < half && second < order.len() {
        // A branch lets the processor run ahead into the next comparison's cache misses.
        if is_in_order(left[first], order[second]) {
            order[first + second - half] = left[first];
            first += 1;
            look_ahead(&left[first..]);
        } else {
            order[first + second - half] = order[second];
            second += 1;
            look_ahead(&order[second..]);
        }
    }
    order[first + second - half..second].copy_from_slice(&left[first..]);
}

/// Whether `libc` makes the comparisons that [`merge_sort`] does. No standard says so, and the order of equal elements
/// depends on it.
pub fn is_like(libc: Sort) -> bool {
    const COUNT: usize = 45;
    /// 0 until it is known, and then 1 more than the answer.
    static ANSWER: AtomicU8 = AtomicU8::new(0);
    fn compare_and_log(log: &mut u64, first: u32, second: u32) -> c_int {
        *log = (*log ^ u64::from(first << 8 | second))
            .wrapping_mul(0x9e37_79b9_7f4a_7c15)
            .rotate_left(23);
        (first * 37 % 17).cmp(&(second * 37 % 17)) as c_int
    }
    extern "C" fn compare(first: u64, second: u64, log: u64) -> c_int {
        // SAFETY: two of the keys, and the log that goes with them.
        unsafe {
            compare_and_log(
                &mut *(log as *mut u64),
                *(first as *const u32),
                *(second as *const u32),
            )
        }
    }
    if ANSWER.load(Relaxed) == 0 {
        let ([mut theirs, mut ours], [mut their_log, mut our_log]) = (
            [std::array::from_fn::<_, COUNT, _>(|it| it as u32); 2],
            [0; 2],
        );
        libc(
            theirs.as_mut_ptr() as u64,
            COUNT as u64,
            4,
            compare,
            &raw mut their_log as u64,
        );
        merge_sort(
            &mut ours,
            &mut [0; COUNT / 2],
            &mut |a, b| compare_and_log(&mut our_log, a, b) <= 0,
            &|_, _| (),
        );
        ANSWER.store(
            1 + u8::from((theirs, their_log) == (ours, our_log)),
            Relaxed,
        );
    }
    ANSWER.load(Relaxed) == 2
}

/// Some versions of glibc sort in place, and in another order, what would take a quarter of the machine's memory.
fn is_vast(bytes: u64) -> bool {
    // SAFETY: glibc's own `qsort` asks the same.
    bytes > 16 << 20 && bytes / 4096 > unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) } as u64 / 4
}

/// Sorts an array whose elements are whole cells in records, and says whether it was one.
///
/// # Safety
/// The program must be making this call itself.
pub unsafe fn sort(base: u64, count: u64, size: u64, compare: Compare, context: u64) -> bool {
    let array = base..base.saturating_add(count.saturating_mul(size));
    let pool = bulk::pool_with(&array)
        .filter(|it| it.has_cells() && size > 0 && size.is_multiple_of(it.stride() as u64));
    let Some((pool, first)) = pool.and_then(|it| Some((it, it.index_of(base)?))) else {
        return false;
    };
    // An exception or a `longjmp` from `compare` leaks this, as it does glibc's own buffer.
    let scratch = (count <= u32::MAX.into() && !is_vast(count * size))
        .then(|| underneath::malloc(6 * count as usize + 4));
    let Some(scratch) = scratch.filter(|it| !it.is_null()) else {
        return false;
    };
    // SAFETY: it has just been allocated, and is zeroed before it is read.
    let all = unsafe {
        let len = (count + count / 2) as usize;
        scratch.cast::<u32>().write_bytes(0, len);
        std::slice::from_raw_parts_mut(scratch.cast::<u32>(), len)
    };
    // A look ahead at a chunk that is elsewhere would fault in vain.
    for index in
        (first..first + count * size / pool.stride() as u64).step_by(CHUNK_OBJECTS as usize)
    {
        locked(|engine| chunks::bring_at(engine, pool, pool.address(index).0));
    }
    let (order, spare) = all.split_at_mut(count as usize);
    (0..)
        .zip(order.iter_mut())
        .for_each(|(position, it)| *it = position);

    let (cells, address) = (size / pool.stride() as u64, |it: u32| {
        base + u64::from(it) * size
    });
    let load = |soon: u32, later: u32| {
        let index = |it: u32| first + u64::from(it) * cells;
        // The elements of a table are compared by what they point to.
        let target = (size == 8)
            .then(|| cells::likely_target(pool, index(soon)))
            .flatten();
        for place in target
            .into_iter()
            .chain([cells::likely_place(pool, index(later))])
        {
            // SAFETY: a prefetch accesses nothing.
            unsafe { _mm_prefetch::<_MM_HINT_T0>(place as _) };
        }
    };
    merge_sort(
        order,
        spare,
        &mut |a, b| compare(address(a), address(b), context) <= 0,
        &load,
    );

    let mut swaps = Swaps {
        order,
        start: 0,
        at: 0,
    };
    let element = |it: u32| first + u64::from(it) * cells..first + u64::from(it + 1) * cells;
    while swaps.start < count as usize {
        stress::moment(Some(pool.id));
        // SAFETY: here and below, the array is the caller's to change.
        if let Some(pair) = locked(|engine| unsafe { swap_some(engine, pool, &mut swaps, element) })
        {
            // SAFETY: see above.
            unsafe { swap_slowly(pair.map(address), size) };
        }
    }
    let seconds = COMPARISON_SECONDS * (count * u64::from(count.max(1).ilog2())) as f64;
    locked(|engine| {
        (engine.policy.ledger).spend_running(Cost::EmittedCode, seconds, &[pool.id]);
        engine.review_costs();
    });
    // SAFETY: nothing uses it any more.
    unsafe { underneath::free(scratch) };
    true
}

/// The exchanges that bring the element from `order[n]` to each position `n`, a cycle at a time.
struct Swaps<'a> {
    order: &'a mut [u32],
    /// Where the present cycle has started, and where the element from there is now.
    start: usize,
    at: usize,
}

impl Swaps<'_> {
    /// `None` if this step needs none.
    fn step(&mut self) -> Option<[u32; 2]> {
        let (at, from) = (
            self.at,
            std::mem::replace(&mut self.order[self.at], self.at as u32) as usize,
        );
        if from == self.start || from == at {
            self.start += 1;
            self.at = self.start;
            return None;
        }
        self.at = from;
        Some([at as u32, from as u32])
    }
}

/// Makes some of the `swaps`. Returns one that is left to do, since its cells are in different views.
///
/// # Safety
/// The cells must be the caller's.
unsafe fn swap_some(
    engine: &mut Engine,
    pool: Handle,
    swaps: &mut Swaps,
    element: impl Fn(u32) -> Range<u64>,
) -> Option<[u32; 2]> {
    let cells = element(0).end - element(0).start;
    for _ in 0..MOVED_AT_ONCE.div_ceil(cells) {
        if swaps.start == swaps.order.len() {
            break;
        }
        let Some(pair) = swaps.step() else {
            continue;
        };
        let sides = pair.map(&element);
        // SAFETY: the caller's.
        if !unsafe { cells::swap(&engine.store, pool, sides.clone()) } {
            for index in sides.into_iter().flat_map(|it| [it.start, it.end - 1]) {
                chunks::bring_at(engine, pool, pool.address(index).0);
            }
            return Some(pair);
        }
    }
    None
}

/// # Safety
/// Both must be the caller's.
unsafe fn swap_slowly(addresses: [u64; 2], len: u64) {
    for done in (0..len).step_by(STEP_BYTES) {
        let mut buffers = [[0; STEP_BYTES]; 2];
        let mut parts = buffers
            .each_mut()
            .map(|it| &mut it[..STEP_BYTES.min((len - done) as usize)]);
        for (address, part) in addresses.into_iter().zip(&mut parts) {
            _ = memory::read(address + done, part);
        }
        for (address, part) in addresses.into_iter().rev().zip(parts) {
            // SAFETY: the caller's.
            _ = unsafe { memory::write(address + done, part) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_swaps_of_a_merge_sort_make_a_stable_sort() {
        let mut random = fastrand::Rng::with_seed(16);
        for count in (0..40).chain([1000]) {
            let mut keys: Vec<(u8, u32)> = (0..count).map(|it| (random.u8(..20), it)).collect();
            let (mut order, mut expected) = (Vec::from_iter(0..count), keys.clone());
            expected.sort();
            let mut is_in_order = |a: u32, b: u32| keys[a as usize].0 <= keys[b as usize].0;
            merge_sort(
                &mut order,
                &mut vec![0; count as usize / 2],
                &mut is_in_order,
                &|_, _| (),
            );
            let mut swaps = Swaps {
                order: &mut order,
                start: 0,
                at: 0,
            };
            while swaps.start < count as usize {
                swaps
                    .step()
                    .inspect(|&[a, b]| keys.swap(a as usize, b as usize));
            }
            assert_eq!(keys, expected);
        }
    }
}
