//! The initial environment, which the runtime reads before libc has.

use std::ffi::{CStr, c_char};

pub struct Environment(&'static mut [*mut c_char]);

impl Environment {
    /// # Safety
    /// `entries` must be the array that the kernel has laid out, and nothing else may be using it.
    pub unsafe fn new(entries: *mut *mut c_char) -> Self {
        // SAFETY: the caller's. The array ends in a null, and is writable.
        Self(unsafe {
            let count = (0..)
                .take_while(|&it| !(*entries.add(it)).is_null())
                .count();
            std::slice::from_raw_parts_mut(entries, count)
        })
    }

    pub fn entries(&self) -> impl DoubleEndedIterator<Item = &CStr> + ExactSizeIterator {
        // SAFETY: each is a terminated string.
        self.0.iter().map(|&entry| unsafe { CStr::from_ptr(entry) })
    }

    /// `name` ends in `=`.
    pub fn get(&self, name: &[u8]) -> Option<&[u8]> {
        self.entries()
            .find_map(|entry| entry.to_bytes().strip_prefix(name))
    }

    pub fn last(&self, name: &[u8]) -> Option<&[u8]> {
        self.entries().next_back()?.to_bytes().strip_prefix(name)
    }

    /// Removes the last two entries without a trace, and returns where the text of the first was.
    pub fn remove_last_two(self) -> u64 {
        let ours = self
            .0
            .last_chunk_mut::<2>()
            .expect("the caller has read them");
        let start = ours[0] as u64;
        // SAFETY: the strings are writable, and one more slot follows, with the null.
        unsafe {
            ours.iter()
                .for_each(|&it| it.write_bytes(0, CStr::from_ptr(it).count_bytes()));
            // Some programs find the auxiliary vector by walking past the environment's end, so the
            // two spare slots become an entry of it that means nothing.
            ours.as_mut_ptr()
                .cast::<[u64; 3]>()
                .write([0, libc::AT_IGNORE, 0]);
        }
        start
    }
}
