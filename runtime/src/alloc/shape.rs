//! What kinds of value the words of a pool's objects hold. Pools of one shape would get much the same
//! layout.

use std::hash::Hasher;

use rustc_hash::FxHasher;

use crate::policy::sites::SHAPE_SAMPLE;
use crate::store::{self, Handle};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Shape {
    object_bytes: usize,
    /// Of each word's kinds. Shapes that collide at worst share a wider layout.
    hash: u64,
    /// The same, with integers taken for zeros.
    rough_hash: u64,
    /// At least half of the words could be narrower. Text and noise are alike only in looks.
    pub is_structured: bool,
}

/// Zero is no kind, since a word of any kind may be zero.
#[derive(Clone, Copy)]
enum Kind {
    Integer,
    TwoIntegers,
    /// A pointer to an object of the same stride.
    Link,
    Pooled,
    /// A pointer to static data, a stack or a large block.
    Foreign,
    Other,
}

fn kind_of(value: u64, stride: usize) -> Kind {
    let is_short = |half: u64| (half as i32).unsigned_abs() < 1 << 20;
    match store::containing(value) {
        Some(target) if target.stride() == stride => Kind::Link,
        Some(_) => Kind::Pooled,
        None if i32::try_from(value as i64).is_ok() || value >> 32 == 0 => Kind::Integer,
        // Where Linux puts position-independent programs, their heaps, mappings and stacks.
        None if (0x55..0x80).contains(&(value >> 40)) => Kind::Foreign,
        None if is_short(value) && is_short(value >> 32) => Kind::TwoIntegers,
        None => Kind::Other,
    }
}

impl Shape {
    /// Whether the objects of both fit one layout, with a few more bytes at most.
    pub fn resembles(self, other: Self) -> bool {
        (self.object_bytes, self.rough_hash) == (other.object_bytes, other.rough_hash)
    }

    /// Judges by the latest objects.
    ///
    /// # Safety
    /// As for [`store::Wide::word`].
    pub unsafe fn of(pool: Handle) -> Self {
        let (mut hasher, mut rough, mut noisy_bytes) =
            (FxHasher::default(), FxHasher::default(), 0);
        let sample = pool.objects().saturating_sub(SHAPE_SAMPLE).max(1)..pool.objects();
        for offset in (0..pool.object_bytes()).step_by(8) {
            let kinds = (sample.clone())
                // SAFETY: the caller's.
                .map(|index| unsafe { pool.address(index).word(offset) })
                .filter(|&value| value != 0)
                .fold(0, |kinds, value| {
                    kinds | 1 << kind_of(value, pool.stride()) as u8
                });
            hasher.write_u8(kinds);
            rough.write_u8(kinds & !(1 << Kind::Integer as u8));
            noisy_bytes += 8 * usize::from(kinds >> Kind::Other as u8 & 1);
        }
        Self {
            object_bytes: pool.object_bytes(),
            hash: hasher.finish(),
            rough_hash: rough.finish(),
            is_structured: 2 * noisy_bytes <= pool.object_bytes(),
        }
    }
}
