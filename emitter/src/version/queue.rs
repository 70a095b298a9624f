//! The paths that are still to be emitted, and their order.

use std::collections::VecDeque;

use dynasmrt::DynamicLabel;
use lifter::x86::Regs;

use super::merging::Trail;
use super::state::State;
use crate::graph::NodeId;

/// A path that starts at `label` with `task`, and the circumstances that it starts in.
pub struct Pending<T> {
    pub label: DynamicLabel,
    pub node: NodeId,
    pub state: State,
    pub pinned: Regs,
    pub trail: Trail,
    pub task: T,
}

pub struct Queue<T> {
    /// The latest first, which keeps a branch's two arms together.
    pub likely: Vec<Pending<T>>,
    pub unlikely: VecDeque<Pending<T>>,
    /// The hot section has ended.
    pub is_cold: bool,
}

impl<T> Queue<T> {
    pub fn new() -> Self {
        Self {
            likely: Vec::new(),
            unlikely: VecDeque::new(),
            is_cold: false,
        }
    }

    /// The next path of the present section.
    pub fn pop(&mut self) -> Option<Pending<T>> {
        (self.likely.pop()).or_else(|| self.is_cold.then(|| self.unlikely.pop_front())?)
    }
}
