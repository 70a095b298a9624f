//! Blocks of the library's own that are handed to it in place of a pool's objects.
//!
//! One has its object's class, so the library answers as it would have for the object. That way each
//! library keeps its own rules on when a block moves, how it grows, and what a size of 0 means.

use std::ffi::c_void;

use crate::alloc::underneath;
use crate::engine::memory;
use crate::malloc::slow::unpooled;
use crate::malloc::{classes, release};
use crate::store::{Handle, Wide};

/// Every pooled class has this alignment.
const USUAL_ALIGNMENT: usize = 16;

/// A block of the allocator underneath, which is freed when it is dropped.
pub struct StandIn(*mut c_void);

impl StandIn {
    pub fn of_size(size: usize, alignment: usize) -> Option<Self> {
        let block = unpooled(size, || match alignment {
            ..=USUAL_ALIGNMENT => underneath::malloc(size),
            _ => underneath::memalign(alignment, size),
        });
        (!block.is_null()).then(|| Self(block))
    }

    pub fn empty(pool: Handle) -> Option<Self> {
        Self::of_size(pool.object_bytes(), 1)
    }

    /// The caller frees it from now on.
    pub fn leak(self) -> u64 {
        std::mem::ManuallyDrop::new(self).address()
    }

    pub fn address(&self) -> u64 {
        self.0 as u64
    }
}

impl Drop for StandIn {
    fn drop(&mut self) {
        // SAFETY: it comes from there.
        unsafe { underneath::free(self.0) };
    }
}

/// What a call to `realloc`, or its like, asks for.
pub struct Resizing {
    pub size: usize,
    pub alignment: usize,
    pub always_frees: bool,
}

/// Has the library `resize` a copy of `object`. Returns the block that the program has then, or 0.
pub fn resize(pool: Handle, object: Wide, asked: Resizing, resize: impl FnOnce(u64) -> u64) -> u64 {
    let (bytes, alignment) = (pool.object_bytes(), asked.alignment.max(1));
    if alignment == 1 && classes::round(asked.size) == Some(bytes) {
        return object.0;
    }
    let release = || release(pool, object.0 as *mut c_void);
    // mimalloc keeps a block's offset from the alignment.
    let is_aligned = alignment.is_power_of_two() && object.0.is_multiple_of(alignment as u64);
    let Some(copy) = StandIn::of_size(bytes, if is_aligned { alignment } else { 1 }) else {
        asked.always_frees.then(release);
        return 0;
    };
    // SAFETY: the block is ours, and at least as large as the object. An aligned one may be larger, and
    // the functions that add zeros count on those that it has.
    let spare = unsafe {
        let spare = underneath::usable_size(copy.0).saturating_sub(bytes);
        _ = memory::copy(copy.address(), object.0, bytes);
        copy.0.byte_add(bytes).cast::<u8>().write_bytes(0, spare);
        spare
    };
    let is_alike =
        spare == 0 && (object.0.abs_diff(copy.address())).is_multiple_of(alignment as u64);
    match resize(copy.address()) {
        same if same == copy.address() && is_alike => object.0,
        0 if asked.size != 0 && !asked.always_frees => 0,
        moved => {
            copy.leak();
            release();
            moved
        }
    }
}
