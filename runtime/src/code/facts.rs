//! What instructions are known to touch: learnt from faults, and guessed from those.

use emitter::{Fact, Foreseen, PoolId};
use iced_x86::Instruction;

use super::Code;
use crate::pool;

/// How many like accesses in a function foretell the others.
const TWINS: usize = 3;

impl Code {
    /// Records an access, and says whether it is news.
    pub fn learn(&mut self, address: u64, pool: PoolId, offset: usize, base_offset: i32) -> bool {
        self.ahead.guessed.remove(&address);
        let fact = self.facts.entry(address).or_default();
        let news = fact.add(pool, offset as u16, base_offset);
        fact.order_by(|pool| pool::get(pool).wide_bytes());
        news
    }

    /// Adds facts for the accesses that are likely to follow from `registers` at `address`.
    pub fn foresee(&mut self, address: u64, registers: [u64; 16]) {
        let pointee = |value: u64| {
            let pool = pool::containing(value).filter(|pool| pool.generation().is_some())?;
            Some((pool.id, pool.locate(value)?.1 as i32))
        };
        let mut foreseen = emitter::foresee(self, address, registers.map(pointee));
        foreseen.extend(self.twins(address).unwrap_or_default());
        foreseen.retain(|access| !self.facts.contains_key(&access.address));
        for access in &foreseen {
            self.facts.insert(
                access.address,
                Fact::guess(access.pool, access.offset as u16, access.base_offset),
            );
        }
        let addresses: rustc_hash::FxHashSet<u64> =
            foreseen.iter().map(|access| access.address).collect();
        self.ahead.guessed.extend(&addresses);
        if !addresses.is_empty() {
            self.retire(|loaded| {
                loaded
                    .region
                    .addresses
                    .iter()
                    .any(|address| addresses.contains(address))
            });
        }
    }

    /// Inlining and unrolling copy an access many times. Once several copies in a function have
    /// touched one field, so will the rest.
    fn twins(&self, address: u64) -> Option<Vec<Foreseen>> {
        let function = self
            .modules
            .at(address)?
            .function_at(address)
            .filter(|function| function.end - function.start < 64 << 10)?;
        let (model, (pool, offsets)) = (
            self.instruction(address),
            self.facts.get(&address)?.accesses().next()?,
        );
        let form = |instruction: &Instruction| {
            (
                instruction.code(),
                instruction.memory_displacement64(),
                instruction.memory_index(),
            )
        };
        let code = self.original(function.clone());
        let decoder =
            iced_x86::Decoder::with_ip(64, &code, function.start, iced_x86::DecoderOptions::NONE);
        let twins: Vec<u64> = decoder
            .into_iter()
            .filter(|other| {
                form(other) == form(&model) && other.memory_base() != iced_x86::Register::RSP
            })
            .map(|twin| twin.ip())
            .collect();
        let known = twins
            .iter()
            .filter_map(|twin| self.facts.get(twin))
            .filter(|fact| fact.accesses().eq([(pool, offsets)]));
        let offset = usize::from(offsets[0]);
        let base_offset = i32::try_from(offset as i64 - model.memory_displacement64() as i64)
            .ok()
            .filter(|_| known.count() >= TWINS)?;
        Some(
            twins
                .into_iter()
                .map(|address| Foreseen {
                    address,
                    pool,
                    offset,
                    base_offset,
                })
                .collect(),
        )
    }
}
