//! What else the code takes to be around a field that it accesses.
//!
//! One pointer may lead to several types: the classes of a hierarchy, the cases of a tagged node, or whatever has the
//! links of an intrusive list in it. An access is not meant for an object that has no room for those that go with it.

use lifter::ssa::Function;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::summary::{Access, Root};

/// How many of a block's dominators are asked for their accesses.
const DOMINATORS: usize = 8;

/// The bytes around a pointer that must be in its object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct View {
    start: i16,
    end: i16,
}

impl Default for View {
    fn default() -> Self {
        View::ANY
    }
}

impl View {
    pub const ANY: View = View {
        start: i16::MAX,
        end: i16::MIN,
    };

    /// The same bytes, as seen from `offset` before the pointer.
    pub fn shifted(self, offset: i64) -> View {
        let shift = |it: i16| i16::try_from(offset.checked_add(it.into())?).ok();
        match (shift(self.start), shift(self.end)) {
            (Some(start), Some(end)) if self != View::ANY => View { start, end },
            _ => View::ANY,
        }
    }

    /// For a field that has both accesses.
    pub fn either(self, other: View) -> View {
        View {
            start: self.start.max(other.start),
            end: self.end.min(other.end),
        }
    }

    fn both(self, other: View) -> View {
        View {
            start: self.start.min(other.start),
            end: self.end.max(other.end),
        }
    }

    pub fn fits(self, bytes: Option<u64>) -> bool {
        self.start >= 0 && bytes.is_none_or(|it| i64::from(self.end) <= it as i64)
    }
}

/// Gives each access the view of all that are sure to run with it. `starts` has the position of each block's first.
pub fn assign(function: &Function, accesses: &mut [Access], starts: &[usize]) {
    let block_of = |position: usize| starts.partition_point(|&it| it <= position) - 1;
    let local_of = |access: &Access| match access.address.base {
        Root::Local(local) if access.address.stride == 0 && access.size > 0 => Some(local),
        _ => None,
    };
    let mut views: FxHashMap<_, View> = FxHashMap::default();
    for (position, access) in accesses.iter().enumerate() {
        if let Some(local) = local_of(access) {
            let end = access.size.into();
            let known = views.entry((block_of(position), local)).or_default();
            *known = known.both(View { start: 0, end }.shifted(access.address.offset));
        }
    }
    let dominators = dominators(function);
    for (position, access) in accesses.iter_mut().enumerate() {
        if let Some(local) = local_of(access) {
            let blocks =
                std::iter::successors(Some(block_of(position)), |&it| Some(dominators[it]));
            let seen = blocks
                .take(DOMINATORS)
                .filter_map(|it| views.get(&(it, local)));
            access.view = seen.copied().fold(View::ANY, View::both);
        }
    }
}

/// Each block's nearest, where loops have one entry. Blocks are in reverse postorder.
fn dominators(function: &Function) -> Vec<usize> {
    let mut dominators = Vec::new();
    for (position, block) in function.blocks.iter().enumerate() {
        let earlier = block.predecessors.iter().map(|&it| it as usize);
        let meet = |mut first: usize, mut second: usize| {
            while first != second {
                (first, second) = (first.min(second), dominators[first.max(second)]);
            }
            first
        };
        let nearest = earlier.filter(|&it| it < position).reduce(meet);
        dominators.push(nearest.unwrap_or(0));
    }
    dominators
}
