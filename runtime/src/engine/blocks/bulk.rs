//! `memmove` and `memset` of many cells, which work on records.
//!
//! libc's would go through the slow path, a vector at a time.

use std::ops::Range;

use analysis::layout::MAX_OBJECT_BYTES;

use super::trials;
use crate::engine::{Engine, chunks, locked, memory, stress};
use crate::os::guarded;
use crate::os::sys::{self, PAGE};
use crate::policy::ledger::Cost;
use crate::store::cells::{self, Cells};
use crate::store::{self, CHUNK_OBJECTS, Handle, Misfit};

/// What the lock and a converter take, and each byte that is converted.
const PIECE_SECONDS: f64 = 1e-6;
const BYTE_SECONDS: f64 = 0.4e-9;
/// So much is cleared at a time, so that no pause is long.
const CLEARED_AT_ONCE: u64 = 16 << 20;

/// The pool of blocks that has all of `range`, unless libc can do as well there.
pub(super) fn pool_with(range: &Range<u64>) -> Option<Handle> {
    let pool = store::containing(range.start)
        .filter(|it| it.is_on_trial() || it.has_cells() && !it.is_wide())?;
    (range.start >= pool.first() && range.end <= pool.address(pool.limit()).0).then_some(pool)
}

/// The bytes before the first whole cell of `range`, that cell's index, and how many are whole.
fn whole_cells(pool: Handle, range: &Range<u64>) -> (u64, u64, u64) {
    let stride = pool.stride() as u64;
    let first = 1 + (range.start - pool.first()).div_ceil(stride);
    let start = pool.address(first).0.min(range.end);
    (start - range.start, first, (range.end - start) / stride)
}

/// Touches each page of `range`, since the lock's holder could not take a fault. Says whether all were there.
///
/// # Safety
/// If it `writes`, the range must be about to be overwritten.
unsafe fn probe(range: Range<u64>, writes: bool) -> bool {
    let pages = (sys::page_up(range.start + 1)..range.end).step_by(PAGE as usize);
    // SAFETY: the caller's, and a fault is caught.
    (pages.chain([range.start])).all(|it| unsafe {
        if writes {
            guarded::store(it, 0, 1)
        } else {
            guarded::load(it, 1).ok
        }
    })
}

/// Copies the cells `nths`, which lie in one chunk on either side.
///
/// # Safety
/// As for [`cells::copy`].
unsafe fn copy_piece(engine: &mut Engine, sides: [Cells; 2], nths: Range<u64>, pool: Handle) {
    loop {
        if let Cells::Pooled(target, first) = sides[0] {
            chunks::bring_at(engine, target, target.address(first + nths.start).0);
        }
        // SAFETY: the caller's.
        let copied = unsafe { cells::copy(&engine.store, sides, nths.clone(), pool) };
        match (copied, sides[0]) {
            (Ok(is_converted), _) => {
                let bytes =
                    u64::from(is_converted) * (nths.end - nths.start) * pool.stride() as u64;
                let seconds = PIECE_SECONDS + BYTE_SECONDS * bytes as f64;
                engine
                    .policy
                    .ledger
                    .spend_running(Cost::Conversion, seconds, &[pool.id]);
                return engine.review_costs();
            }
            (Err(Misfit { offset, len, value }), Cells::Pooled(target, _)) => {
                engine.admit(target, offset, len, value)
            }
            (Err(_), _) => unreachable!("any value fits where it is wide"),
        }
    }
}

/// Copies `count` cells. Says whether the sides that are in no pool were mapped.
///
/// # Safety
/// The program must be making this copy itself.
unsafe fn copy_cells(sides: [Cells; 2], count: u64, is_backwards: bool, pool: Handle) -> bool {
    let (mut left, stride) = (0..count, pool.stride() as u64);
    while !left.is_empty() {
        let edge = if is_backwards {
            left.end - 1
        } else {
            left.start
        };
        let [to, from] = sides.map(|it| it.room_around(edge)[usize::from(is_backwards)]);
        let len = to.min(from).min(CHUNK_OBJECTS).min(left.end - left.start);
        let piece = if is_backwards {
            left.end - len..left.end
        } else {
            left.start..left.start + len
        };
        left = if is_backwards {
            left.start..piece.start
        } else {
            piece.end..left.end
        };
        let is_there = |(side, writes)| match side {
            // SAFETY: the caller's.
            Cells::Plain(start) => unsafe {
                probe(
                    start + piece.start * stride..start + piece.end * stride,
                    writes,
                )
            },
            _ => true,
        };
        if !sides.into_iter().zip([true, false]).all(is_there) {
            return false;
        }
        stress::moment(Some(pool.id));
        // SAFETY: the caller's, and both sides are mapped.
        locked(|engine| unsafe { copy_piece(engine, sides, piece, pool) });
    }
    true
}

/// Does a `memmove` if it is one of cells in records, and says so. If not, making it afresh gives the same result.
///
/// # Safety
/// The program must be making this copy itself.
pub unsafe fn copy(to: u64, from: u64, len: u64) -> bool {
    let ranges = [to, from].map(|it| it..it.saturating_add(len));
    let in_records = |range| Some((pool_with(range).filter(|it| it.has_cells())?, range));
    let Some((pool, range)) = ranges.iter().find_map(in_records) else {
        return false;
    };
    let ((head, _, count), stride) = (whole_cells(pool, range), pool.stride() as u64);
    let side =
        |range: &Range<u64>| match store::containing(range.start).filter(|it| !it.is_pinned()) {
            None => Some(Cells::Plain(range.start + head)),
            Some(other) => {
                let is_alike = other.has_cells()
                    && other.stride() == pool.stride()
                    && range.end <= other.address(other.limit()).0;
                other
                    .index_of(range.start + head)
                    .filter(|_| is_alike)
                    .map(|it| Cells::Pooled(other, it))
            }
        };
    let [Some(target), Some(source)] = ranges.each_ref().map(side) else {
        return false;
    };
    // The ends are read first and written last, since the two sides may overlap.
    let (tail, mut ends) = (head + count * stride, [[0; MAX_OBJECT_BYTES]; 2]);
    let [first, last] = &mut ends;
    let (first, last) = (
        &mut first[..head as usize],
        &mut last[..(len - tail) as usize],
    );
    // SAFETY: the caller's.
    unsafe {
        memory::read(from, first).is_ok()
            && memory::read(from + tail, last).is_ok()
            && copy_cells([target, source], count, to.wrapping_sub(from) < len, pool)
            && memory::write(to, first).is_ok()
            && memory::write(to + tail, last).is_ok()
    }
}

/// The same for a `memset`. Zeros take no memory where there was none.
///
/// # Safety
/// As for [`copy`].
pub unsafe fn fill(to: u64, byte: u8, len: u64) -> bool {
    let range = to..to.saturating_add(len);
    let Some(pool) = pool_with(&range).filter(|it| byte == 0 || it.has_cells()) else {
        return false;
    };
    let bytes = [byte; MAX_OBJECT_BYTES];
    let mut rest = range;
    let write = |range: Range<u64>| {
        // SAFETY: here and below, the caller's.
        unsafe { memory::write(range.start, &bytes[..(range.end - range.start) as usize]) }.is_ok()
    };
    if byte != 0 {
        let (head, first, count) = whole_cells(pool, &rest);
        let sides = [
            Cells::Pooled(pool, first),
            Cells::Alike(sys::address_of(&bytes)),
        ];
        // SAFETY: see above.
        let is_done = unsafe { copy_cells(sides, count, false, pool) };
        return is_done
            && write(to..to + head)
            && write(to + head + count * pool.stride() as u64..rest.end);
    }
    while rest.end - rest.start > MAX_OBJECT_BYTES as u64 {
        // Another thread's fault may give a pool on trial its cells at any time.
        // SAFETY: see above.
        let cleared = locked(|engine| unsafe {
            clear(
                engine,
                pool,
                rest.start..rest.end.min(rest.start + CLEARED_AT_ONCE),
            )
        });
        if !write(rest.start..cleared.start) {
            return false;
        }
        rest.start = cleared.end;
    }
    write(rest)
}

/// Clears the whole cells of `range`, and returns them.
///
/// # Safety
/// As for [`copy`].
unsafe fn clear(engine: &mut Engine, pool: Handle, range: Range<u64>) -> Range<u64> {
    let (head, first, count) = whole_cells(pool, &range);
    if pool.is_on_trial() {
        trials::open_all(engine, pool);
    }
    // SAFETY: the caller's.
    unsafe { cells::clear(&engine.store, pool, first..first + count) };
    trials::close(engine, pool);
    range.start + head..range.start + head + count * pool.stride() as u64
}

/// Copies one block to another that is all zeros, and gives up the first one's memory on the way.
///
/// # Safety
/// Both must be the caller's, in this pool, and `to` the larger.
pub unsafe fn move_block(pool: Handle, to: u64, from: Range<u64>) {
    const STEP: u64 = 1 << 20;
    let shift = to.wrapping_sub(from.start);
    let step = STEP / pool.stride() as u64;
    let all = pool.indices_of(from.clone());
    for start in all.clone().step_by(step as usize) {
        let part = start..all.end.min(start + step);
        for run in locked(|engine| cells::touched(&engine.store, pool, part.clone())) {
            let [source, target] =
                [0, shift].map(|it| pool.index_of(pool.address(run.start).0.wrapping_add(it)));
            let sides =
                [target, source].map(|it| Cells::Pooled(pool, it.expect("blocks are on one grid")));
            // SAFETY: the caller's, and a block's cells are its own, with those that it has only a part of.
            unsafe { copy_cells(sides, run.end - run.start, false, pool) };
        }
        if from.end - from.start > STEP {
            // SAFETY: they have been copied.
            locked(|engine| unsafe { engine.store.discard(pool, part) });
        }
    }
}
