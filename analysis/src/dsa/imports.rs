//! Made-up addresses for imported symbols, so that they are pointers like any other.

use std::collections::BTreeSet;

const FIRST: i64 = 1 << 60;
/// Room for the members of an imported variable.
const BYTES: i64 = 1 << 24;

pub struct Imports<'a>(Vec<&'a str>);

impl<'a> Imports<'a> {
    pub fn new(names: impl Iterator<Item = &'a str>) -> Self {
        Self(Vec::from_iter(BTreeSet::from_iter(names)))
    }

    pub fn address(&self, name: &str, offset: i64) -> Option<i64> {
        let position = self.0.binary_search(&name).ok()?;
        ((0..BYTES).contains(&offset)).then(|| FIRST + position as i64 * BYTES + offset)
    }

    /// The symbol that an address is in, and the offset there.
    pub fn at(&self, address: i64) -> Option<(&'a str, i64)> {
        let distance = address.checked_sub(FIRST).filter(|&it| it >= 0)?;
        Some((self.0.get((distance / BYTES) as usize)?, distance % BYTES))
    }
}
