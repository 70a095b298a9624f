//! Decides when a path gets no new version, and converts its state to one that has a version.
//!
//! A conversion on the way into a loop is paid once, and one inside it on every lap. So a path
//! keeps a trail, to tell the versions that it has itself just been through.

use dynasmrt::DynamicLabel;

use crate::flow::{Node, NodeId};
use crate::state::{BASE_LOSS, State};
use crate::versions::Emitter;

/// Up to this many versions of an instruction, a path keeps all that it knows: in a tight loop,
/// elsewhere, and in the cold section.
const VERSIONS_IN_LOOP: usize = 4;
const VERSIONS_ELSEWHERE: usize = 3;
const VERSIONS_COLD: usize = 2;
/// Further versions start with only what is known of the pointers that will be followed. Few such
/// states differ, and without them a loop could be left to test at every step for ever.
const MOST_IN_LOOP: usize = 16;
const MOST_ELSEWHERE: usize = 6;
/// A loop gets this many laps for finding a state that needs no conversion at all.
const LAPS: usize = 3;
/// Past this size a region is treated as cold, to keep it in the instruction cache.
const LARGE_REGION: usize = 32 << 10;

type Version = (State, DynamicLabel);

/// The joins of tight loops that a path has passed.
#[derive(Clone, Default)]
pub struct Trail {
    steps: usize,
    /// Each with the version that the path was in, and its steps until then.
    joins: Vec<(NodeId, DynamicLabel, usize)>,
}

impl Trail {
    pub fn step(&mut self, node: &Node, id: NodeId, version: DynamicLabel) {
        self.steps += 1;
        match node.lap {
            None => self.joins.clear(),
            Some(_) if node.is_join => self.joins.push((id, version, self.steps)),
            Some(_) => {}
        }
    }

    /// The versions of `id` on the last few laps of its own loop, as opposed to an outer one's.
    fn laps(&self, id: NodeId, lap: u8) -> Vec<DynamicLabel> {
        let mut later = self.steps;
        let passes = self.joins.iter().rev().filter(move |join| join.0 == id);
        passes
            .take_while(move |join| {
                std::mem::replace(&mut later, join.2) - join.2 <= 2 * usize::from(lap)
            })
            .map(|join| join.1)
            .collect()
    }
}

impl Emitter<'_> {
    /// The version of the current instruction to go to, or `None` for a new one in the state that
    /// this leaves.
    pub fn existing_version(&mut self) -> Option<Version> {
        let (node, versions) = (self.node(), &self.versions[self.id]);
        let count = versions.len();
        let laps = self.trail.laps(self.id, node.lap.unwrap_or(0));
        // Joining a loop in the middle of a block would add a jump to every lap.
        let is_looping = node.lap.is_some() && !self.trail.joins.is_empty();
        if is_looping && !node.is_join && count < MOST_IN_LOOP {
            return None;
        }
        if let Some(label) = self.version_of(self.id, &self.state) {
            return Some((self.state, label));
        }
        let (few, most) = match node.lap {
            Some(_) => (VERSIONS_IN_LOOP, MOST_IN_LOOP),
            None if self.in_cold || self.offset() > LARGE_REGION => (VERSIONS_COLD, MOST_ELSEWHERE),
            None => (VERSIONS_ELSEWHERE, MOST_ELSEWHERE),
        };
        let (lap_count, mut nearest) = (laps.len(), None);
        // The latest of equals, since a loop's later versions are nearer its steady state.
        for version in versions {
            let Some(losses) = self.state.losses_to(&version.0, node.before.bases) else {
                continue;
            };
            let on_every_lap = laps.contains(&version.1);
            let is_free = losses == 0 && !self.state.needs_moves_to(&version.0);
            let acceptable = match on_every_lap {
                true => is_free || lap_count >= LAPS && losses < BASE_LOSS,
                false => losses == 0 || losses < BASE_LOSS && (count >= few || node.lap.is_some()),
            };
            let rank = (!acceptable, losses, on_every_lap && !is_free);
            if nearest.is_none_or(|(best, _)| rank <= best) {
                nearest = Some((rank, version));
            }
        }
        // Room is kept for the laps of a loop that has been entered.
        let is_entering = node.lap.is_some() && lap_count == 0;
        let room = if is_entering { most - LAPS } else { most };
        match nearest {
            Some(((false, ..), version)) => return Some(*version),
            _ if count < few || count < room && lap_count > 0 => {}
            _ if count < room && !node.is_join => {}
            _ if count < room => self.convert_to(&self.state.bare(node.before.bases)),
            Some((_, version)) => return Some(*version),
            None => self.settle(),
        }
        None
    }
}
