//! The chunks that have to stay wide for now, while their pools may be compressed.

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use emitter::PoolId;
use rustc_hash::FxHashMap;

use crate::alloc::free::FreeList;
use crate::host::thread::Thread;
use crate::os::sys::{self, Errno};
use crate::store::Handle;

/// When a hold ends.
#[derive(Clone, Copy)]
pub enum Until {
    /// The kernel may keep the address of the object with this index, for as long as the program does.
    Freed(u64),
    /// This thread's count of finished system calls is no longer this.
    Returned(&'static Thread, u64),
    /// The thread with this id has ended.
    Gone(u64),
    /// It has been asked about this many more times.
    Touched(u64),
}

impl Until {
    pub fn returned(thread: &'static Thread) -> Self {
        Self::Returned(thread, thread.call.finished.load(Relaxed))
    }

    fn has_come(&mut self, pool: Handle) -> bool {
        match self {
            Self::Freed(index) => FreeList(pool).is_free(*index),
            Self::Returned(thread, calls) => thread.call.finished.load(Acquire) != *calls,
            Self::Gone(id) => sys::send(*id, 0) == Err(Errno(libc::ESRCH)),
            Self::Touched(left) => {
                *left = left.saturating_sub(1);
                *left == 0
            }
        }
    }

    fn replaces(self, older: Self) -> bool {
        match (self, older) {
            (Self::Freed(a), Self::Freed(b)) | (Self::Gone(a), Self::Gone(b)) => a == b,
            (Self::Returned(a, _), Self::Returned(b, _)) => std::ptr::eq(a, b),
            (Self::Touched(_), Self::Touched(_)) => true,
            _ => false,
        }
    }
}

/// By pool and chunk. One whose holds have ended stays listed until it has been converted.
#[derive(Default)]
pub struct Holds(FxHashMap<(PoolId, u64), Vec<Until>>);

impl Holds {
    pub fn add(&mut self, pool: Handle, chunk: u64, until: Until) {
        let holds = self.0.entry((pool.id, chunk)).or_default();
        holds.retain(|&older| !until.replaces(older));
        holds.push(until);
    }

    pub fn contain(&mut self, pool: Handle, chunk: u64) -> bool {
        self.0.get_mut(&(pool.id, chunk)).is_some_and(|holds| {
            while holds.pop_if(|it| it.has_come(pool)).is_some() {}
            !holds.is_empty()
        })
    }

    /// Whether the kernel is what holds a chunk of `pool`, as far as was last seen.
    pub fn are_kernels(&self, pool: Handle) -> bool {
        let holds = (self.0.iter().filter(|it| it.0.0 == pool.id)).flat_map(|it| it.1);
        holds.into_iter().any(|it| !matches!(it, Until::Touched(_)))
    }

    /// Looks at a few chunks from the `nth`, and takes out one that is no longer held.
    pub fn take_ended(&mut self, nth: usize) -> Option<(PoolId, u64)> {
        const FEW: usize = 4;
        let keys = self.0.keys().skip(nth.checked_rem(self.0.len())?);
        let ended = (keys.take(FEW).copied().collect::<Vec<_>>().into_iter())
            .find(|&(id, chunk)| !self.contain(crate::store::get(id), chunk))?;
        self.0.remove(&ended);
        Some(ended)
    }
}
