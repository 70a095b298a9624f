//! What the checker is given.

use crate::record::Layout;
use emitter::{PoolId, Region};
use std::collections::BTreeMap;
use std::ops::Range;

/// The program that a region was emitted from.
pub trait Source {
    /// Empty where nothing is known.
    fn code_at(&self, address: u64) -> &[u8];
    /// The symbol that the GOT entry at `slot` is for.
    fn import(&self, slot: u64) -> Option<&str>;
}

/// A region, and what it was emitted for.
pub struct Subject<'a> {
    /// Its `code` is not read: that is in `memory`.
    pub region: &'a Region,
    /// What the region's offsets count from, and where `memory` starts.
    pub origin: u64,
    pub memory: &'a [u8],
    /// Where its hot and its cold instructions are.
    pub parts: [Range<u64>; 2],
    /// The original address of each entry.
    pub entries: &'a [u64],
    pub source: &'a dyn Source,
    pub strides: &'a BTreeMap<PoolId, usize>,
    pub layouts: &'a BTreeMap<PoolId, Layout>,
    pub scratch: i32,
    pub threaded: bool,
    pub returns_no_flags: bool,
}

impl Subject<'_> {
    pub fn bytes(&self, range: Range<u64>) -> Option<&[u8]> {
        let offset = |address: u64| Some(address.checked_sub(self.origin)? as usize);
        self.memory.get(offset(range.start)?..offset(range.end)?)
    }

    /// A little-endian number in its tables.
    pub fn number(&self, address: u64, size: u64) -> Option<u64> {
        let bytes = self
            .bytes(address..address.checked_add(size)?)?
            .iter()
            .rev();
        Some(bytes.fold(0, |high, &byte| high << 8 | u64::from(byte)))
    }

    pub fn has_code_at(&self, address: u64) -> bool {
        self.parts.iter().any(|part| part.contains(&address))
    }
}
