//! Calls through a pointer that stay in the region: virtual calls, callbacks, and tail calls of them.
//!
//! Such a call is *checked*. Its destination is compared with those that it has been seen to have,
//! and each of those is a clone. Any other traps, and the runtime takes emitted code's return
//! addresses off the stack before the program goes on, since the newcomer may throw.

use std::mem::offset_of;

use dynasmrt::DynamicLabel;

use crate::PoolId;
use crate::descriptors::Scratch;
use crate::effects::{Control, FIRST_ARGUMENT, Reg, number};
use crate::flow::NodeId;
use crate::region::Trap;
use crate::versions::{Emitter, Path, asm};

/// A function that an indirect call has gone to.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Destination {
    pub address: u64,
    /// The pool that its first argument pointed into, which mostly tells a virtual call's class.
    /// `None` stands for any.
    pub receiver: Option<PoolId>,
}

/// What is known of an indirect call.
#[derive(Clone, Copy)]
pub enum Destinations<'a> {
    /// Nothing. It is checked only in a clone that is worth making for another call's sake.
    Unseen,
    Seen(&'a [Destination]),
    /// It is never checked.
    Open,
}

impl Destinations<'_> {
    /// Their addresses, each once.
    pub(crate) fn addresses(self) -> Option<Vec<u64>> {
        let mut addresses: Vec<u64> = match self {
            Self::Unseen => Vec::new(),
            Self::Seen(seen) => seen.iter().map(|it| it.address).collect(),
            Self::Open => return None,
        };
        addresses.sort_unstable();
        addresses.dedup();
        Some(addresses)
    }
}

impl Emitter<'_> {
    /// For a destination that is in a register, or in memory that needs no translation.
    pub fn checked_call(&mut self) -> Path {
        let node = self.node();
        self.restore(node.effects.reads | node.effects.address);
        let destination = number(node.instruction.op0_register()).unwrap_or_else(|| {
            let destination = self.temporary();
            self.load_destination(destination);
            destination
        });
        self.check_destination(destination)
    }

    pub fn check_destination(&mut self, destination: Reg) -> Path {
        let unseen = move |emitter: &mut Self| {
            let misfit = emitter.scratch(offset_of!(Scratch, misfit));
            asm!(emitter; fs mov [misfit], Rq(destination));
            emitter.trap(Trap::Destination)
        };
        let cases = self.likely_cases();
        let Some((&last, others)) = cases.split_last() else {
            return unseen(self);
        };
        self.free_flags();
        for &case in others {
            let literal = self.literal(case);
            let matches = self.later(move |emitter| emitter.go_to(case));
            asm!(self; cmp Rq(destination), [=>literal]; je =>matches);
        }
        let (literal, unseen) = (self.literal(last), self.cold(unseen));
        asm!(self; cmp Rq(destination), [=>literal]; jne =>unseen);
        self.go_to(last)
    }

    /// The destinations that go with what the state knows of the first argument.
    fn likely_cases(&self) -> Vec<NodeId> {
        let node = self.node();
        let Destinations::Seen(seen) = self.program.destinations(node.address()) else {
            return Vec::new();
        };
        let known = self.state.object_of(FIRST_ARGUMENT).map(|it| it.0);
        let is_likely = |&case: &NodeId| {
            (seen.iter()).any(|it| {
                it.address == self.flow.nodes[case].address()
                    && it.receiver.zip(known).is_none_or(|(had, has)| had == has)
            })
        };
        node.cases.iter().copied().filter(is_likely).collect()
    }

    fn literal(&mut self, case: NodeId) -> DynamicLabel {
        let (label, address) = (self.label(), self.flow.nodes[case].address());
        let words = [0, 16, 32, 48].map(|shift| (address >> shift) as u16);
        self.tables.push((label, words.to_vec()));
        label
    }

    fn go_to(&mut self, case: NodeId) -> Path {
        if self.node().effects.control == Control::Call {
            return self.call_within(Some(case));
        }
        self.walk(case);
        Path::Ended
    }
}
