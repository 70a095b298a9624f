//! Counts the moments at which `--stress` may switch a pool.

use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;

use analysis::reason::Reason;
use emitter::PoolId;

use super::holds::Until;
use super::{Engine, chunks};
use crate::policy::stress::{Blow, Stress};
use crate::store;

/// Moments until the next switch; negative for ever without `--stress`.
static COUNTDOWN: AtomicI64 = AtomicI64::new(-1);

pub fn start(seed: u64) -> Stress {
    COUNTDOWN.store(1, Relaxed);
    Stress::new(seed)
}

pub(super) fn hasten(engine: &mut Engine) {
    if let Some(stress) = &mut engine.stress {
        stress.hasten();
        COUNTDOWN.store(1, Relaxed);
    }
}

pub fn is_due() -> bool {
    COUNTDOWN.load(Relaxed) >= 0 && COUNTDOWN.fetch_sub(1, Relaxed) == 0
}

/// `busy` is a pool that the program is using, if one is known.
pub fn moment(busy: Option<PoolId>) {
    if is_due() {
        super::locked(|engine| strike(engine, busy));
    }
}

pub fn strike(engine: &mut Engine, busy: Option<PoolId>) {
    // A few blocks are all that many programs allocate, and they give few moments.
    let cells = store::all().filter(|it| it.has_cells() && !it.is_pinned());
    let busy = busy.or(cells.last().map(|it| it.id));
    let blow = engine.stress.as_mut().and_then(|stress| {
        COUNTDOWN.store(stress.next_gap(), Relaxed);
        stress.blow(engine.store.count(), busy, |id| store::get(id).stride())
    });
    let Some((pool, blow)) = blow.map(|(id, blow)| (store::get(id), blow)) else {
        return;
    };
    match blow {
        _ if pool.generation().is_none() => engine.compress(pool),
        Blow::Store(offset, value) => engine.admit(pool, offset, 8, value),
        Blow::Hold { object, touches } => {
            let address = pool.address(object % pool.limit().max(1)).0;
            chunks::hold(engine, pool, address, Until::Touched(touches));
        }
        Blow::Expand => engine.expand(pool, Reason::Stress),
    }
}
