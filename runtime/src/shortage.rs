//! What happens when the process nears a limit on its memory.
//!
//! Whoever is refused first, the program or the runtime, the runtime *retreats*: it expands every
//! pool into the room that its ballast has kept, and withdraws. New objects then go to the allocator
//! underneath, and pools are unmapped as they empty, so the process becomes what it would have been.

use std::sync::atomic::Ordering::Relaxed;

use analysis::reason::Reason;
use emitter::PoolId;

use crate::engine::{self, Engine, POOLING, SEALED, WATCHING};
use crate::{pool, room, sys};

/// The ballast beyond what compression saves: for a region's emission, and the steps of a switch.
const SPARE_BYTES: u64 = 8 << 20;

/// The program has been refused this many bytes. Says whether it is worth asking again.
#[cold]
pub fn make_room(bytes: u64) -> bool {
    !SEALED.load(Relaxed) && engine::locked(|engine| engine.make_room(bytes))
}

impl Engine {
    fn pool_ids(&self) -> std::ops::Range<PoolId> {
        0..self.pools.len() as PoolId
    }

    /// Holds the ballast that the pools need now, and `more`.
    pub fn hold_ballast(&self, more: u64) -> bool {
        let saved: u64 = self.pool_ids().map(|id| self.room_to_expand(id)).sum();
        room::hold(SPARE_BYTES + saved + more)
    }

    /// Must end any work that may have released the ballast.
    pub fn restore_ballast(&mut self) {
        if room::was_disturbed() && !SEALED.load(Relaxed) && !pool::is_draining() {
            let is_held = !WATCHING.load(Relaxed) || self.hold_ballast(0);
            if !is_held || room::is_exhausted() {
                self.retreat(Reason::OutOfSpace);
            }
        }
    }

    pub fn retreat(&mut self, reason: Reason) {
        POOLING.store(false, Relaxed);
        self.close_pools();
        self.withdraw(reason);
        self.drain();
    }

    pub fn make_room(&mut self, bytes: u64) -> bool {
        if pool::is_draining() {
            return self.drain();
        }
        let pooled: u64 = self.pool_ids().map(|id| self.mapped_bytes(id)).sum();
        let could_help = !room::has(bytes)
            && (room::has(bytes.saturating_sub(pooled + room::held())) || !room::has(0));
        if could_help {
            self.retreat(Reason::OutOfSpace);
        }
        could_help
    }

    /// The program is about to set a `soft` limit. Pools that it would leave no room for are
    /// expanded while the old one still holds.
    pub fn prepare_for_limit(&mut self, resource: libc::__rlimit_resource_t, soft: u64) {
        let old @ [old_soft, hard] = sys::exchange_limits(resource, None);
        if soft < old_soft {
            room::release();
            sys::exchange_limits(resource, Some([soft, hard]));
            let fits = self.hold_ballast(0);
            sys::exchange_limits(resource, Some(old));
            if !fits {
                self.retreat(Reason::OutOfSpace);
            }
        }
    }
}
