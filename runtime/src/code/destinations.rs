//! Where indirect calls go, for emitted code to check.
//!
//! A call becomes known when a closed function that it has called faults on a pool. From then on
//! it traps at each destination that is new, and so do the indirect calls in those.

use emitter::{Destination, Destinations, PoolId};
use iced_x86::Register;

use super::Code;
use crate::sys;

/// Beyond this many, the comparisons would cost more than leaving the region does.
const MAX_DESTINATIONS: usize = 12;
/// A new destination has its regions emitted again, in a millisecond or two. A call that traps
/// when the run cannot afford that is no longer checked.
const FREE_LESSONS: f64 = 32.0;
const LESSONS_A_SECOND: f64 = 20.0;
/// The lengths that a call through a register or through memory can have.
const CALL_BYTES: std::ops::RangeInclusive<u64> = 2..=8;

impl Code {
    pub(super) fn destinations_of(&self, call: u64) -> Destinations<'_> {
        match self.destinations.get(&call) {
            None => Destinations::Unseen,
            Some(Some(seen)) => Destinations::Seen(seen),
            Some(None) => Destinations::Open,
        }
    }

    /// Has the call that led to the function around `address` checked, if it is an indirect one.
    pub fn notice_caller(&mut self, address: u64, registers: [u64; 16]) -> Option<()> {
        let module = self.modules.at(address)?;
        let function = (module.function_at(address)).filter(|it| it.contains(&address))?;
        self.callees.is_closed(self, function.start).then_some(())?;
        let [stack, frame] = [Register::RSP, Register::RBP].map(|it| registers[it.number()]);
        // As if the instruction had been a call, of one byte.
        let (slot, _) = module.unwind(address + 1, stack.checked_sub(8)?, frame)?;
        (slot.is_multiple_of(8) && sys::is_mapped(slot)).then_some(())?;
        // SAFETY: a word of this thread's stack, which is mapped.
        let returns = unsafe { *(slot as *const u64) };
        module.text.contains(&returns).then_some(())?;
        let calls: Vec<u64> = (CALL_BYTES.map(|len| self.instruction(returns - len)))
            .filter(|it| it.is_call_near_indirect() && it.next_ip() == returns)
            .map(|call| call.ip())
            .filter(|call| !self.destinations.contains_key(call))
            .collect();
        for call in calls {
            self.set_destinations(call, Some(Vec::new()));
        }
        Some(())
    }

    /// The checked `call` has trapped on its way to `address`, so many `seconds` into the run.
    pub fn learn_destination(
        &mut self,
        call: u64,
        address: u64,
        receiver: Option<PoolId>,
        seconds: f64,
    ) {
        // Another module could be unloaded while a clone of its function is in use.
        let is_function = (self.modules.at(call)).is_some_and(|module| {
            module.text.contains(&address)
                && (module.function_at(address)).is_some_and(|it| it.start == address)
        });
        self.lessons += 1;
        let is_affordable = f64::from(self.lessons) < FREE_LESSONS + LESSONS_A_SECOND * seconds;
        let seen = self.destinations.get(&call).cloned();
        let Some(mut seen) = seen.unwrap_or(Some(Vec::new())) else {
            return self.set_destinations(call, None);
        };
        // Emitted code may take a null or an outlier for a pool's, and has passed this one over.
        let news = [receiver, None]
            .map(|receiver| Destination { address, receiver })
            .into_iter()
            .find(|destination| !seen.contains(destination));
        let Some(news) = news.filter(|_| is_function && is_affordable) else {
            return self.set_destinations(call, None);
        };
        seen.push(news);
        // Calls with a destination in common are of one method. Each would trap at all the others'.
        let (mut calls, mut all) = (vec![call], seen.clone());
        for (&other, theirs) in &self.destinations {
            let is_shared = |it: &Destination| seen.iter().any(|own| own.address == it.address);
            if let Some(theirs) = theirs.as_ref().filter(|it| it.iter().any(is_shared)) {
                calls.push(other);
                all.extend(theirs);
            }
        }
        all.sort_unstable();
        all.dedup();
        for call in calls {
            self.set_destinations(call, (all.len() <= MAX_DESTINATIONS).then(|| all.clone()));
        }
    }

    fn set_destinations(&mut self, call: u64, seen: Option<Vec<Destination>>) {
        self.destinations.insert(call, seen);
        self.callees.forget_checked();
        self.retire_around(call);
    }
}
