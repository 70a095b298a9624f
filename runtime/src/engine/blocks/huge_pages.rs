//! Gives huge pages to a large block of glibc's that its program is likely to fill.
//!
//! One that keeps its heap in such blocks spends up to half of its time on a fault for each small page.

use std::ops::Range;

use super::sites::candidate;
use crate::alloc::blocks::Request;
use crate::alloc::blocks::excerpts::Usage;
use crate::alloc::table::Frame;
use crate::engine::Engine;
use crate::os::sys;
use crate::policy::blocks::{is_full, is_successor};

/// The site of `frame` has been given `block`.
pub fn follow(engine: &mut Engine, frame: Frame, block: Range<u64>) {
    let request = Request::plain((block.end - block.start) as usize);
    if let Some((key, _)) = engine.classifier().find_candidate(request, frame) {
        let earlier = std::mem::replace(&mut candidate(engine, key).latest, block.clone());
        advise(earlier, block);
    }
}

/// `block` takes over from `earlier`, which may be its own first part. If that was filled, so will this be.
pub fn advise(earlier: Range<u64>, block: Range<u64>) {
    let earlier_bytes = earlier.end - earlier.start;
    if is_successor(earlier_bytes, block.end - block.start)
        && is_full(Usage::of(&[earlier]).bytes, earlier_bytes)
    {
        let start = sys::page_down(block.start);
        // SAFETY: this advice changes no contents.
        unsafe { sys::advise(start, sys::page_up(block.end) - start, libc::MADV_HUGEPAGE) };
    }
}
