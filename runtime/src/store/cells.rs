//! Copies and clears many cells at a time, in whichever views they are.

use std::ops::Range;

use emitter::descriptors::GROUP;

use super::chunks::{chunk_of, first_of};
use super::convert::{Converter, Place, wide_fields};
use super::exceptions::Exceptions;
use super::touched::Touched;
use super::{Handle, Home, Misfit, Store, codec};
use crate::os::guarded;

/// Fewer bytes than this are cleared sooner than the kernel could tell which need it.
const ASKED_FROM: u64 = 128 << 10;

/// Where some cells are.
#[derive(Clone, Copy)]
pub enum Cells {
    /// From this index on.
    Pooled(Handle, u64),
    /// As the program has them, from this address on.
    Plain(u64),
    /// Each is like the one at this address.
    Alike(u64),
}

impl Cells {
    /// How many are in one chunk with the `nth`: from it on, and up to it.
    pub fn room_around(self, nth: u64) -> [u64; 2] {
        let Self::Pooled(_, first) = self else {
            return [u64::MAX; 2];
        };
        let (index, chunk) = (first + nth, chunk_of(first + nth));
        [first_of(chunk + 1) - index, index + 1 - first_of(chunk)]
    }

    /// The home of the `nth`, if that is some generation, and the place whose index 0 it is.
    fn find(self, store: &Store, nth: u64, stride: u64) -> (Option<Home>, Place) {
        let plain = |base, step| (None, Place { base, step });
        match self {
            Self::Plain(address) => plain(address + nth * stride, stride),
            Self::Alike(address) => plain(address, 0),
            Self::Pooled(pool, first) => {
                let home = store.home(pool, chunk_of(first + nth));
                let (base, step) = (home.place().of(first + nth), home.place().step);
                (home.1.map(|_| home), Place { base, step })
            }
        }
    }
}

/// Copies the cells `nths`, which lie in one chunk on either side, as `memmove` would. Says whether they had to be
/// converted. After a misfit, the source is as it was.
///
/// # Safety
/// The program must be making this copy itself, and what is outside pools must be mapped for it.
pub unsafe fn copy(
    store: &Store,
    [to, from]: [Cells; 2],
    nths: Range<u64>,
    pool: Handle,
) -> Result<bool, Misfit> {
    let stride = pool.stride();
    let [(to_home, to), (from_home, from)] =
        [to, from].map(|it| it.find(store, nths.start, stride as u64));
    let count = nths.end - nths.start;
    let layout = |home: Option<Home>| home.and_then(|it| Some(&it.1?.layout));
    if layout(to_home) == layout(from_home) && to.step == from.step {
        let len = (count * to.step) as usize;
        // SAFETY: the caller's, and a chunk is mapped in its home.
        unsafe { std::ptr::copy(from.base as *const u8, to.base as *mut u8, len) };
        return Ok(false);
    }
    let fields = |home: Option<Home>| home.map_or_else(|| wide_fields(stride), Home::fields);
    let converter = Converter::new(&fields(from_home), &fields(to_home));
    // Cells have no hops.
    let unused = &mut Exceptions::new(pool);
    for start in (0..count).step_by(GROUP as usize) {
        // SAFETY: as above, and places with different layouts do not overlap.
        unsafe { converter.convert(from, to, start..count.min(start + GROUP), !0, unused) }?;
    }
    Ok(true)
}

/// Where the cell is, unless its chunk is elsewhere. This needs no lock.
#[inline]
pub fn likely_place(pool: Handle, index: u64) -> u64 {
    pool.home().place().of(index)
}

/// The same for what the cell's first word points to.
#[inline]
pub fn likely_target(pool: Handle, index: u64) -> Option<u64> {
    let generation = pool.generation()?;
    let field = generation
        .layout
        .fields()
        .first()
        .filter(|it| it.is_pointer())?;
    // SAFETY: reading cannot do harm, and a fault is caught.
    let code = unsafe {
        guarded::load(
            generation.record(index).0 + u64::from(field.record_offset),
            field.bytes(),
        )
    };
    let address = code.ok.then(|| codec::decode(field, index, code.value))?;
    let record =
        super::containing(address).and_then(|it| Some(likely_place(it, it.index_of(address)?)));
    Some(record.unwrap_or(address))
}

/// Exchanges two runs of cells of one length, if all are in one view, and says so.
///
/// # Safety
/// They must be the caller's, and apart.
pub unsafe fn swap(store: &Store, pool: Handle, sides: [Range<u64>; 2]) -> bool {
    let home = store.home(pool, chunk_of(sides[0].start));
    let is_there = |it: &Range<u64>| {
        (chunk_of(it.start)..=chunk_of(it.end - 1)).all(|it| store.home(pool, it).is(home))
    };
    let (are_together, place) = (sides.iter().all(is_there), home.place());
    if are_together {
        let len = ((sides[0].end - sides[0].start) * place.step) as usize;
        let [first, second] = sides.map(|it| place.of(it.start) as *mut u8);
        // SAFETY: the caller's, and a chunk is mapped in its home.
        unsafe { std::ptr::swap_nonoverlapping(first, second, len) };
    }
    are_together
}

/// The parts of `indices` that may hold anything but zeros.
pub fn touched(store: &Store, pool: Handle, indices: Range<u64>) -> Vec<Range<u64>> {
    let runs = store.runs(pool, indices);
    runs.flat_map(|(home, run)| Touched::in_view(home, run).indices)
        .collect()
}

/// Fills the cells at `indices` with zeros, which are zeros in a record too. It gives no page memory that had none.
///
/// # Safety
/// They must be the caller's to clear, and open if the pool is on trial.
pub unsafe fn clear(store: &Store, pool: Handle, indices: Range<u64>) {
    for (home, run) in store.runs(pool, indices) {
        let place = home.place();
        let runs = match (run.end - run.start) * place.step >= ASKED_FROM {
            true => Touched::in_view(home, run).indices,
            false => vec![run],
        };
        for run in runs {
            let len = (run.end - run.start) * place.step;
            // SAFETY: the caller's, and a chunk is mapped in its home.
            unsafe { (place.of(run.start) as *mut u8).write_bytes(0, len as usize) };
        }
    }
}
