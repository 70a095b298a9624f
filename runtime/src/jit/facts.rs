//! What instructions are known to touch: learnt from faults, and guessed from those.

use std::ops::Range;

use emitter::{Fact, Foreseen, PoolId};
use iced_x86::{Instruction, Register};
use rustc_hash::{FxHashMap, FxHashSet};

use super::Text;
use crate::policy::code::{MAX_SAMPLED_ACCESSES, TWINS};
use crate::store;

/// A larger function is not searched for twins.
const MAX_FUNCTION_BYTES: u64 = 64 << 10;

#[derive(Default)]
pub struct Facts {
    pub all: FxHashMap<u64, Fact>,
    /// Instructions whose facts are foreseen, and that have not faulted.
    guessed: FxHashSet<u64>,
}

impl Facts {
    /// Records an access, and says whether it is news.
    pub fn learn(&mut self, address: u64, pool: PoolId, offset: usize, base_offset: i32) -> bool {
        self.guessed.remove(&address);
        let fact = self.all.entry(address).or_default();
        let news = fact.add(pool, offset as u16, base_offset);
        fact.order_by(|pool| store::get(pool).wide_bytes());
        news
    }

    /// Returns the instructions of which nothing was known.
    pub fn guess(&mut self, mut foreseen: Vec<Foreseen>) -> FxHashSet<u64> {
        foreseen.retain(|access| !self.all.contains_key(&access.address));
        for it in &foreseen {
            self.all.insert(
                it.address,
                Fact::guess(it.pool, it.offset as u16, it.base_offset),
            );
            self.guessed.insert(it.address);
        }
        foreseen.iter().map(|access| access.address).collect()
    }

    pub fn seen(&self, address: u64) -> Option<&Fact> {
        self.all
            .get(&address)
            .filter(|_| !self.guessed.contains(&address))
    }

    /// The compressed pools that the instruction at `address` is known or guessed to touch.
    pub fn pools_at(&self, address: u64) -> impl Iterator<Item = PoolId> {
        let accesses = self.all.get(&address).into_iter().flat_map(Fact::accesses);
        (accesses.map(|it| it.0)).filter(|&pool| store::get(pool).generation().is_some())
    }

    /// Like [`Self::learn`], for an access that has not faulted. One that is known to go nearly
    /// anywhere has nothing more to tell.
    pub fn learn_sample(&mut self, address: u64, pool: PoolId, offset: usize) -> bool {
        let known = self.all.get(&address).into_iter().flat_map(Fact::accesses);
        known.map(|it| it.1.len()).sum::<usize>() < MAX_SAMPLED_ACCESSES
            && self.learn(address, pool, offset, 0)
    }

    pub fn forget_guesses(&mut self) {
        let guessed = std::mem::take(&mut self.guessed);
        self.all.retain(|address, _| !guessed.contains(address));
        self.all.shrink_to_fit();
    }

    /// About what they take in memory.
    pub fn bytes(&self) -> u64 {
        (self.all.capacity() * size_of::<(u64, Fact)>() + 64 * self.all.len()) as u64
    }

    pub fn unload(&mut self, range: &Range<u64>) {
        self.all.retain(|address, _| !range.contains(address));
        self.guessed.retain(|address| !range.contains(address));
    }

    /// Inlining and unrolling copy an access many times. Once several copies in a function have
    /// touched one field, so will the rest.
    pub fn twins(&self, text: &Text, address: u64) -> Option<Vec<Foreseen>> {
        let function = text.modules.at(address)?.function_at(address);
        let function = function.filter(|it| it.end - it.start < MAX_FUNCTION_BYTES)?;
        let (model, (pool, offsets)) = (
            text.instruction(address),
            self.all.get(&address)?.accesses().next()?,
        );
        let form = |it: &Instruction| (it.code(), it.memory_displacement64(), it.memory_index());
        let mut twins = text.instructions(function);
        twins.retain(|other| form(other) == form(&model) && other.memory_base() != Register::RSP);
        let known = (twins.iter().filter_map(|twin| self.all.get(&twin.ip())))
            .filter(|fact| fact.accesses().eq([(pool, offsets)]));
        let offset = usize::from(offsets[0]);
        let base_offset = i32::try_from(offset as i64 - model.memory_displacement64() as i64).ok();
        let base_offset = base_offset.filter(|_| known.count() >= TWINS)?;
        Some(
            twins
                .iter()
                .map(|twin| Foreseen {
                    address: twin.ip(),
                    pool,
                    offset,
                    base_offset,
                })
                .collect(),
        )
    }
}
