//! A pool is converted by the *chunk*: a fixed number of objects, which fill whole pages in every view.
//!
//! Each chunk has one *home*, the view that it is mapped in, and is valid there for whoever touches it. A
//! switch only names the view that chunks are brought to from then on.

use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use analysis::layout::Field;
use emitter::descriptors::GROUP;

use super::convert::{Converter, Misfit, Place, wide_fields};
use super::exceptions::Exceptions;
use super::touched::Touched;
use super::view::View;
use super::{EPOCH, Generation, Handle, Store};
use crate::os::phase::THREADED;
use crate::os::ranges::STAGING;
use crate::os::room;
use crate::os::sys::{self, Errno, HUGE_PAGE, PAGE};
use crate::policy::memory::{COLLAPSED_FROM, HUGE_FROM};

/// Chunk 0 starts at object 1, since nothing may be mapped where the null index leads.
pub const CHUNK_OBJECTS: u64 = PAGE;
/// The generic routines read 8 bytes of a record at a time, wherever in it the field is.
pub(super) const SLACK: u64 = 8;
/// What a new view grows by at a time, where there is no room for both views at once.
const TIGHT_STEP: u64 = 256 << 10;
/// A longer run gives up its old pages as it fills the new ones.
const SHORT_RUN: u64 = 3 * HUGE_PAGE;

pub(super) fn chunk_of(index: u64) -> u64 {
    index.saturating_sub(1) / CHUNK_OBJECTS
}

pub(super) fn first_of(chunk: u64) -> u64 {
    1 + chunk * CHUNK_OBJECTS
}

/// How many chunks the indices below `limit` are in.
pub(super) fn chunks_below(limit: u64) -> u64 {
    limit.saturating_sub(1).div_ceil(CHUNK_OBJECTS)
}

/// One view of one pool: a generation's records, or without one the wide view.
#[derive(Clone, Copy)]
pub struct Home(pub Handle, pub Option<&'static Generation>);

impl Home {
    pub fn is(self, other: Self) -> bool {
        self.1.map(std::ptr::from_ref) == other.1.map(std::ptr::from_ref)
    }

    pub(super) fn place(self) -> Place {
        let (base, step) = match self.1 {
            Some(it) => (it.pool_base, it.layout.record_bytes()),
            None => (self.0.base(), self.0.stride()),
        };
        let step = step as u64;
        Place { base, step }
    }

    pub fn chunk_bytes(self) -> u64 {
        CHUNK_OBJECTS * self.place().step
    }

    pub(super) fn fields(self) -> Vec<Field> {
        (self.1).map_or_else(
            || wide_fields(self.0.stride()),
            |it| it.layout.fields().to_vec(),
        )
    }

    /// The wide view has a page before its first object, for programs that look for a header there.
    pub(super) fn start(self, chunk: u64) -> u64 {
        self.place().of(first_of(chunk)) - u64::from(chunk == 0 && self.1.is_none()) * PAGE
    }

    pub(super) fn end(self, limit: u64) -> u64 {
        sys::page_up(self.place().of(limit) + self.1.map_or(0, |_| SLACK))
    }

    /// The pages of `chunks`, while the pool has this `limit`.
    pub(super) fn span(self, chunks: Range<u64>, limit: u64) -> View {
        let start = self.start(chunks.start);
        let has_objects = chunks.start < chunks_below(limit);
        let end = self.start(chunks.end).min(self.end(limit));
        View {
            start,
            end: if has_objects { end } else { start },
        }
    }

    /// The chunk whose pages `address` is on, if the pool has one there.
    pub fn chunk_at(self, address: u64) -> Option<u64> {
        let (limit, place) = (self.0.limit(), self.place());
        let all = self.span(0..chunks_below(limit), limit);
        ((all.start..all.end).contains(&address))
            .then(|| chunk_of(address.saturating_sub(place.base) / place.step))
    }
}

/// Why chunks have stayed where they were.
pub enum Stuck {
    Misfit(Misfit),
    NoRoom,
}

impl From<Errno> for Stuck {
    fn from(_: Errno) -> Self {
        Self::NoRoom
    }
}

fn out_of_memory(_: Errno) {
    sys::die("out of memory while switching a pool")
}

/// The parts of `indices` that are in one group each, with which of that group's objects are `live`.
fn pieces(
    indices: Range<u64>,
    live: &impl Fn(u64) -> u64,
) -> impl Iterator<Item = (Range<u64>, u64)> {
    (indices.start / GROUP..indices.end.div_ceil(GROUP)).map(move |number| {
        let end = indices.end.min((number + 1) * GROUP);
        (indices.start.max(number * GROUP)..end, live(number))
    })
}

impl Store {
    pub fn home(&self, pool: Handle, chunk: u64) -> Home {
        Home(pool, self.pools[usize::from(pool.id)].homes[chunk as usize])
    }

    /// A pool's exceptions, for an access to the object at `index`.
    pub fn exceptions_for(&mut self, pool: Handle, index: u64) -> &mut Exceptions {
        let chunk = chunk_of(index);
        let home = self.home(pool, chunk);
        let exceptions = &mut self.state(pool).exceptions;
        if exceptions.are_full(chunk) {
            exceptions.tidy(chunk, home);
        }
        exceptions
    }

    /// Moves `chunks`, which have one home, to another. Returns the addresses that they have left. `live`
    /// tells, once nothing can change that, which objects of a group hold values.
    ///
    /// Other threads can only read the old pages meanwhile, and get the new ones when the old are gone.
    pub fn convert(
        &mut self,
        chunks: Range<u64>,
        to: Home,
        live: impl Fn(u64) -> u64,
    ) -> Result<Range<u64>, Stuck> {
        let (pool, is_shared) = (to.0, THREADED.load(Relaxed));
        let (from, limit) = (self.home(pool, chunks.start), pool.limit());
        let has_tail = chunks.end == pool.chunks();
        if has_tail {
            self.trim(pool);
        }
        let [old, new] = [from, to].map(|it| it.span(chunks.clone(), limit));
        let indices = first_of(chunks.start)..first_of(chunks.end).min(limit);
        let is_dense = !self.state(pool).is_sparse;
        let is_large = to.end(limit) - to.start(0) >= HUGE_FROM;
        let is_collapsed = is_dense
            && to.end(limit) - to.start(0) >= COLLAPSED_FROM
            && !self.state(pool).has_holes;

        // Moved pages merge only if they were as far apart before.
        let mut filled = View::empty(match is_shared {
            true => STAGING.start + HUGE_PAGE + (new.start - (to.start(0) & !(HUGE_PAGE - 1))),
            false => new.start,
        });
        let relative = match is_shared {
            _ if !is_collapsed || room::has_limit() => None,
            true => self.staging_root(),
            false => self.nearest_in(to, &chunks),
        };
        let (mut rest, exceptions) = (old, &mut self.state(pool).exceptions);
        let mut fill = || {
            // Only a run that cannot misfit may give anything up before its end.
            let may_step = to.1.is_none() && room::held() == 0;
            let is_long = to.1.is_none() && new.len() > SHORT_RUN;
            let (shift, end) = (
                filled.start.wrapping_sub(new.start),
                filled.start + new.len(),
            );
            let mapped = filled.stretch_to(end);
            mapped.or_else(|error| match may_step {
                true => filled.stretch_to(end.min(filled.start + TIGHT_STEP)),
                false => Err(error),
            })?;
            if is_dense && (is_large || new.len() >= HUGE_PAGE) {
                filled.advise(libc::MADV_HUGEPAGE);
            }
            relative.inspect(|&it| filled.relate_to(it));
            if is_shared {
                old.protect(libc::PROT_READ)?;
            }
            let touched = Touched::in_view(from, indices.clone());
            if !is_long
                && is_dense
                && touched.is_all
                && pieces(indices.clone(), &live).all(|piece| piece.1 != 0)
            {
                filled.advise(libc::MADV_POPULATE_WRITE);
            }
            let (source, mut target) = (from.place(), to.place());
            target.base = target.base.wrapping_add(shift);
            let converter = Converter::new(&from.fields(), &to.fields());
            let runs = touched
                .indices
                .iter()
                .flat_map(|it| pieces(it.clone(), &live));
            // SAFETY: the old view has the piece, unless that has been converted already.
            let is_blank =
                |piece: &Range<u64>| pool.has_blocks() && unsafe { source.is_blank(piece.clone()) };
            for (piece, live) in runs.filter(|piece| piece.1 != 0 && !is_blank(&piece.0)) {
                if is_long {
                    rest.drop_below(source.of(piece.start) & !(HUGE_PAGE - 1));
                }
                if target.of(piece.end) > filled.end {
                    rest.drop_below(source.of(piece.start));
                    (filled.stretch_to(end.min(target.of(piece.end) + TIGHT_STEP)))
                        .unwrap_or_else(out_of_memory);
                }
                // SAFETY: both views cover the piece, and the new one is fresh.
                unsafe { converter.convert(source, target, piece, live, exceptions) }
                    .map_err(Stuck::Misfit)?;
            }
            rest.drop_below(rest.end);
            filled.stretch_to(end).unwrap_or_else(out_of_memory);
            Ok(touched.is_all)
        };
        let is_filled = match fill() {
            Ok(is_filled) => is_filled,
            Err(stuck) => {
                filled.drop_below(filled.end);
                _ = old.protect(sys::READ_WRITE);
                EPOCH.fetch_add(1, SeqCst);
                return Err(stuck);
            }
        };
        if is_shared {
            filled.move_into(new).unwrap_or_else(out_of_memory);
        }
        if is_filled && is_collapsed {
            new.collapse_around();
        }

        let state = self.state(pool);
        state.homes[chunks.start as usize..chunks.end as usize].fill(to.1);
        chunks.clone().for_each(|it| state.exceptions.tidy(it, to));
        state.mapped = state.mapped + new.len() - old.len();
        pool.count_chunks(from, -((chunks.end - chunks.start) as i64));
        pool.count_chunks(to, (chunks.end - chunks.start) as i64);
        if has_tail {
            self.restart_view(pool);
        }
        EPOCH.fetch_add(1, SeqCst);
        Ok(old.start..old.end)
    }

    /// The chunk of `home` that is nearest to `chunks`, which are not there.
    fn nearest_in(&self, home: Home, chunks: &Range<u64>) -> Option<View> {
        let (pool, all) = (home.0, home.0.chunks());
        let mut around =
            (0..all).flat_map(|it| [chunks.end + it, chunks.start.wrapping_sub(it + 1)]);
        let nearest = around.find(|&it| it < all && self.home(pool, it).is(home))?;
        Some(home.span(nearest..nearest + 1, pool.limit()))
    }

    /// A page that stays where chunks are filled, for all of them to be related to.
    fn staging_root(&mut self) -> Option<View> {
        if self.staging_root.len() == 0 {
            let root = self.staging_root.map_to(STAGING.start + PAGE).ok()?;
            root.advise(libc::MADV_HUGEPAGE);
            root.advise(libc::MADV_POPULATE_WRITE);
        }
        Some(self.staging_root)
    }

    /// Gives the kernel the whole pages of the objects at `indices`, wherever they are.
    ///
    /// # Safety
    /// All of them must be free, and stay so meanwhile.
    pub unsafe fn discard(&mut self, pool: Handle, indices: Range<u64>) {
        for (home, run) in self.runs(pool, indices) {
            let pages = View {
                start: sys::page_up(home.place().of(run.start)),
                end: sys::page_down(home.place().of(run.end)),
            };
            if pages.start < pages.end {
                // SAFETY: the caller's, and zeros are valid in every encoding.
                unsafe { pages.discard(home.end(pool.limit()) - home.start(0) >= HUGE_FROM) };
            }
        }
        self.state(pool).has_holes = true;
    }

    /// Cuts `indices` where their home changes.
    pub(super) fn runs(
        &self,
        pool: Handle,
        mut indices: Range<u64>,
    ) -> impl Iterator<Item = (Home, Range<u64>)> {
        std::iter::from_fn(move || {
            let chunk = (!indices.is_empty()).then(|| chunk_of(indices.start))?;
            let home = self.home(pool, chunk);
            let is_alike = |it: &u64| first_of(*it) < indices.end && self.home(pool, *it).is(home);
            let end = indices
                .end
                .min(first_of((chunk..).find(|it| !is_alike(it))?));
            Some((home, std::mem::replace(&mut indices.start, end)..end))
        })
    }
}
