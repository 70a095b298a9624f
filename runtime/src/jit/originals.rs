//! The bytes of the program's code that patches have overwritten. Every instruction that is decoded is
//! looked up here.

use std::ops::Range;

use rustc_hash::FxHashMap;

const LINE: u64 = 16;

/// By line: a bit for each byte that is kept, and the bytes.
#[derive(Default)]
pub struct Originals(FxHashMap<u64, (u16, [u8; LINE as usize])>);

impl Originals {
    /// Only the first byte for an address is the original.
    pub fn keep(&mut self, address: u64, byte: u8) {
        let ((kept, bytes), at) = (self.0.entry(address / LINE).or_default(), address % LINE);
        if *kept >> at & 1 == 0 {
            *kept |= 1 << at;
            bytes[at as usize] = byte;
        }
    }

    /// In order of address.
    pub fn within(&self, range: Range<u64>) -> impl Iterator<Item = (u64, u8)> {
        let lines = (range.start / LINE..range.end.div_ceil(LINE))
            .filter_map(|line| Some((line, self.0.get(&line)?)));
        let all = lines.flat_map(|(line, (kept, bytes))| {
            lifter::x86::each(*kept)
                .map(move |at| (line * LINE + u64::from(at), bytes[usize::from(at)]))
        });
        all.filter(move |it| range.contains(&it.0))
    }

    /// For a few bytes.
    pub fn forget(&mut self, range: Range<u64>) {
        for address in range {
            self.0
                .entry(address / LINE)
                .and_modify(|it| it.0 &= !(1 << (address % LINE)));
        }
    }

    /// For whole pages, or a segment.
    pub fn forget_lines(&mut self, range: &Range<u64>) {
        self.0
            .retain(|line, _| !(range.start / LINE..range.end.div_ceil(LINE)).contains(line));
    }

    pub fn bytes(&self) -> usize {
        self.0.capacity() * 2 * LINE as usize
    }
}
