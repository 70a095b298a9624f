//! Reads a sample of some blocks.
//!
//! The kernel does the reading, since the program may have freed a block and glibc may have unmapped it.

use std::ops::Range;

use super::grid::Excerpt;
use crate::os::file::File;
use crate::os::pages::Pages;
use crate::os::sys::{self, PAGE};
use crate::policy::blocks::{SAMPLE_PAGES, SAMPLE_WORDS, is_dense};

/// The parts of some blocks that the program has written to.
pub struct Usage {
    /// Each block, with one run of its pages.
    runs: Vec<(Range<u64>, Range<u64>)>,
    pub bytes: u64,
    /// What lies between the first and the last of those, in each block.
    spanned_bytes: u64,
}

impl Usage {
    /// There are none if the kernel will not tell.
    pub fn of(blocks: &[Range<u64>]) -> Self {
        let (pages, mut runs, mut spanned_bytes) = (Pages::open_if_truthful(), Vec::new(), 0);
        for (pages, block) in pages.iter().cycle().zip(blocks) {
            let touched = pages.written(block.clone());
            spanned_bytes +=
                (touched.first().zip(touched.last())).map_or(0, |it| it.1.end - it.0.start);
            runs.extend(touched.into_iter().map(|run| (block.clone(), run)));
        }
        Self {
            bytes: runs.iter().map(|it| it.1.end - it.1.start).sum(),
            runs,
            spanned_bytes,
        }
    }

    /// For blocks that are still being filled.
    pub fn has_few_gaps(&self) -> bool {
        is_dense(self.bytes, self.spanned_bytes)
    }

    fn page(&self, mut nth: u64) -> Option<(&Range<u64>, u64)> {
        self.runs.iter().find_map(|(block, run)| {
            let page = run.start + nth * PAGE;
            nth = nth.saturating_sub((run.end - run.start) / PAGE);
            (page < run.end).then_some((block, page))
        })
    }

    /// Pages from all over, without the zeros at their ends: what is still to be filled would blur every column.
    pub fn excerpts(&self) -> Vec<Excerpt> {
        let Ok(memory) = File::open(c"/proc/thread-self/mem", libc::O_RDONLY) else {
            return Vec::new();
        };
        let (mut excerpts, mut filled, count) = (Vec::new(), 0, self.bytes / PAGE);
        // Halving the gaps each time spreads the pages evenly, however few are read.
        let spread =
            (0..*SAMPLE_PAGES.end() as u64).map(|it| ((it.reverse_bits() >> 32) * count) >> 32);
        let mut seen = Vec::new();
        for nth in spread {
            if seen.len() >= *SAMPLE_PAGES.start() && filled >= SAMPLE_WORDS {
                break;
            }
            let Some((block, page)) = self.page(nth).filter(|_| !seen.contains(&nth)) else {
                continue;
            };
            seen.push(nth);
            let (start, end) = (page.max(block.start), sys::page_up(page + 1).min(block.end));
            let mut words = vec![[0; 8]; (end - start) as usize / 8];
            memory.read_at(start, words.as_flattened_mut());
            let is_filled = |word: &[u8; 8]| *word != [0; 8];
            if let Some((first, last)) = words
                .iter()
                .position(is_filled)
                .zip(words.iter().rposition(is_filled))
            {
                filled += words.iter().filter(|it| is_filled(it)).count();
                excerpts.push(Excerpt {
                    block: block.clone(),
                    address: start + 8 * first as u64,
                    words: words[first..=last]
                        .iter()
                        .copied()
                        .map(u64::from_le_bytes)
                        .collect(),
                });
            }
        }
        excerpts
    }
}
