//! Where indirect calls go, for emitted code to check.
//!
//! A call becomes known when a closed function that it has called faults on a pool. From then on
//! it traps at each destination that is new, and so do the indirect calls in those.

use std::ops::Range;

use emitter::{Destination, Destinations, PoolId};
use rustc_hash::FxHashMap;

use crate::policy::code::{MAX_DESTINATIONS, affords_lessons};

#[derive(Default)]
pub struct Checked {
    /// By the address of a call. `None` once it is not to be checked.
    calls: FxHashMap<u64, Option<Vec<Destination>>>,
    /// How often one has trapped.
    lessons: u32,
}

impl Checked {
    pub fn of(&self, call: u64) -> Destinations<'_> {
        match self.calls.get(&call) {
            None => Destinations::Unseen,
            Some(Some(seen)) => Destinations::Seen(seen),
            Some(None) => Destinations::Open,
        }
    }

    /// Has `call` checked from now on, and says whether that is news.
    pub fn start(&mut self, call: u64) -> bool {
        let is_new = !self.calls.contains_key(&call);
        self.calls.entry(call).or_insert(Some(Vec::new()));
        is_new
    }

    /// `call` has trapped on its way to a `function` that could be cloned, or to something else, so
    /// many `seconds` into the run. Returns the calls whose destinations have changed.
    pub fn learn(
        &mut self,
        call: u64,
        function: Option<u64>,
        receiver: Option<PoolId>,
        seconds: f64,
    ) -> Vec<u64> {
        self.lessons += 1;
        let seen = self.calls.get(&call).cloned().unwrap_or(Some(Vec::new()));
        let seen = seen.filter(|_| affords_lessons(self.lessons, seconds));
        let seen = seen.zip(function).and_then(|(mut seen, address)| {
            // Emitted code may take a null or an outlier for a pool's, and has passed this one over.
            let candidates = [receiver, None].map(|receiver| Destination { address, receiver });
            seen.push(candidates.into_iter().find(|it| !seen.contains(it))?);
            Some(seen)
        });
        let Some(seen) = seen else {
            self.calls.insert(call, None);
            return vec![call];
        };
        // Calls with a destination in common are of one method. Each would trap at all the others'.
        let (mut calls, mut all) = (vec![call], seen.clone());
        for (&other, theirs) in &self.calls {
            let is_shared = |it: &Destination| seen.iter().any(|own| own.address == it.address);
            if let Some(theirs) = theirs.as_ref().filter(|it| it.iter().any(is_shared)) {
                calls.push(other);
                all.extend(theirs);
            }
        }
        all.sort_unstable();
        all.dedup();
        let all = (all.len() <= MAX_DESTINATIONS).then_some(all);
        self.calls
            .extend(calls.iter().map(|&call| (call, all.clone())));
        calls
    }

    pub fn unload(&mut self, range: &Range<u64>) {
        self.calls.retain(|call, _| !range.contains(call));
    }
}
