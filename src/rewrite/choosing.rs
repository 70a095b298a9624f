//! Which regions are worth storing. Whatever is left out is emitted at run time, if it ever runs.
//!
//! A region takes in the code and callees that follow its entries, so most accesses are in several,
//! and a program stays in the first one that it enters.

use std::collections::BTreeSet;

/// Accesses beyond this much code are left to the JIT.
pub const MAX_CODE_BYTES: usize = 4 << 20;
/// Code that may never run is stored only while the whole stays below this.
const SMALL_CODE_BYTES: usize = 192 << 10;

/// The regions for one group of entries, with the planned layouts.
pub struct Candidate<'a> {
    pub entries: &'a [u64],
    /// All the accesses that its code has.
    pub accesses: Vec<u64>,
    pub bytes: usize,
    /// A pool is compressed inside an allocation, so this is where its first fault comes.
    pub follows_allocation: bool,
}

/// The positions of the candidates to store, and how much room they leave for other layouts.
pub fn choose(candidates: &[Candidate]) -> (BTreeSet<usize>, usize) {
    let mut order = Vec::from_iter(candidates.iter().enumerate());
    order.sort_by_key(|(_, it)| std::cmp::Reverse((it.follows_allocation, it.accesses.len())));
    let (mut chosen, mut bytes) = (BTreeSet::new(), 0);
    let mut covered = BTreeSet::<u64>::new();
    for &(position, candidate) in &order {
        let is_new = candidate.entries.iter().any(|it| !covered.contains(it));
        if (is_new || candidate.follows_allocation) && bytes + candidate.bytes <= MAX_CODE_BYTES {
            chosen.insert(position);
            covered.extend(&candidate.accesses);
            bytes += candidate.bytes;
        }
    }
    let mut room = SMALL_CODE_BYTES.saturating_sub(bytes);
    for &(position, candidate) in &order {
        if candidate.bytes <= room && chosen.insert(position) {
            room -= candidate.bytes;
        }
    }
    (chosen, room)
}

/// The runtime keeps to the planned record unless that is over a twelfth larger than it need be.
pub fn is_worth_code(planned_bytes: usize, narrower_bytes: usize) -> bool {
    narrower_bytes + narrower_bytes / 12 < planned_bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_access_is_stored_twice_only_while_the_code_is_small() {
        let chosen = |bytes| {
            let candidate = |entries, accesses: &[u64], follows_allocation| Candidate {
                entries,
                accesses: accesses.to_vec(),
                bytes,
                follows_allocation,
            };
            let (chosen, room) = choose(&[
                candidate(&[1], &[1], false),
                candidate(&[2], &[1, 2, 3], false),
                candidate(&[3], &[3], true),
                candidate(&[4], &[4], false),
            ]);
            (Vec::from_iter(chosen), room)
        };
        assert_eq!(chosen(1024), (vec![0, 1, 2, 3], 188 << 10));
        assert_eq!(chosen(100 << 10), (vec![1, 2, 3], 0));
        assert_eq!(chosen(3 << 20).0, [2]);
    }
}
