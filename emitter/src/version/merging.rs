//! Decides when a path gets no new version, and converts its state to one that has a version.
//!
//! A conversion on the way into a loop is paid once, and one inside it on every lap. So a path
//! keeps a trail, to tell the versions that it has itself just been through.

use std::ops::Range;

use dynasmrt::DynamicLabel;

use super::state::{BASE_LOSS, State};
use crate::graph::{Node, NodeId};
use crate::options::Tier;

/// How many versions an instruction gets.
#[derive(Clone, Copy)]
struct Limits {
    /// Up to this many, a path keeps all that it knows.
    few: usize,
    /// Further versions start with only what is known of the pointers that will be followed. Few such
    /// states differ, and without them a loop could be left to test at every step for ever.
    most: usize,
}

impl Limits {
    fn of(tier: Tier, node: &Node, is_cold: bool) -> Self {
        let (few, most) = match (tier, node.lap) {
            (Tier::Full, Some(_)) => (4, 16),
            (Tier::Full, None) => (if is_cold { 2 } else { 3 }, 6),
            (Tier::Hot, Some(_)) => (2, 2),
            _ => (1, 1),
        };
        Self { few, most }
    }
}

/// A loop gets this many laps for finding a state that needs no conversion at all.
const LAPS: usize = 3;

/// The number of its state, and where it starts.
type Version = (u32, DynamicLabel);

/// A state is large, and most instructions leave it as it is or as it has lately been.
const RECENT_STATES: usize = 8;

/// How a path goes on, and the state that it must first convert to.
pub enum Choice {
    Join(State, DynamicLabel),
    NewVersion(Option<State>),
}

/// A store is taken to be on its way to the cache for this many instructions.
const STORE_STEPS: usize = 32;

/// What a path has lately passed: the joins of tight loops, and stores to records.
#[derive(Clone, Default)]
pub struct Trail {
    /// An operand was in none of the pools that it was tested for.
    pub has_missed: bool,
    steps: usize,
    /// Each with the version that the path was in, and its steps until then.
    joins: Vec<(NodeId, DynamicLabel, usize)>,
    /// The bytes of a record that each has written, and the path's steps until then.
    stores: Vec<(Range<i64>, usize)>,
}

impl Trail {
    pub fn step(&mut self, node: &Node, version: DynamicLabel) {
        self.steps += 1;
        self.stores.retain(|it| self.steps - it.1 <= STORE_STEPS);
        match node.lap {
            None => self.joins.clear(),
            Some(_) if node.is_join => self.joins.push((node.id, version, self.steps)),
            Some(_) => {}
        }
    }

    pub fn store(&mut self, bytes: Range<i64>) {
        self.stores.push((bytes, self.steps));
    }

    /// Whether any of these bytes of a record have lately been written, in whichever record.
    pub fn has_stored(&self, bytes: Range<i64>) -> bool {
        (self.stores.iter()).any(|(it, _)| it.start < bytes.end && bytes.start < it.end)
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

/// The versions of each node.
pub struct Versions {
    by_node: Vec<Vec<Version>>,
    states: Vec<State>,
    tier: Tier,
}

impl Versions {
    pub fn new(nodes: usize, tier: Tier) -> Self {
        Self {
            by_node: vec![Vec::new(); nodes],
            states: Vec::new(),
            tier,
        }
    }

    pub fn add(&mut self, id: NodeId, state: State, label: DynamicLabel) {
        let mut recent = (0..self.states.len()).rev().take(RECENT_STATES);
        let number = recent
            .find(|&it| self.states[it] == state)
            .unwrap_or_else(|| {
                self.states.push(state);
                self.states.len() - 1
            });
        // Most instructions get one.
        self.by_node[id].reserve_exact(1);
        self.by_node[id].push((number as u32, label));
    }

    fn of(&self, id: NodeId) -> impl ExactSizeIterator<Item = (&State, DynamicLabel)> {
        (self.by_node[id].iter()).map(|&(number, label)| (&self.states[number as usize], label))
    }

    pub fn find(&self, id: NodeId, state: &State) -> Option<DynamicLabel> {
        self.of(id)
            .find_map(|version| (version.0 == state).then_some(version.1))
    }

    pub fn choose(&self, node: &Node, state: &State, trail: &Trail, is_cold: bool) -> Choice {
        let versions = self.of(node.id);
        let count = versions.len();
        let laps = trail.laps(node.id, node.lap.unwrap_or(0));
        let Limits { few, most } = Limits::of(self.tier, node, is_cold);
        // Joining a loop in the middle of a block would add a jump to every lap.
        let is_looping = node.lap.is_some() && !trail.joins.is_empty();
        if is_looping && !node.is_join && count < most {
            return Choice::NewVersion(None);
        }
        if let Some(label) = self.find(node.id, state) {
            return Choice::Join(*state, label);
        }
        let (lap_count, mut nearest) = (laps.len(), None);
        // The latest of equals, since a loop's later versions are nearer its steady state.
        for version in versions {
            let Some(losses) = state.losses_to(version.0, node.before.bases) else {
                continue;
            };
            let on_every_lap = laps.contains(&version.1);
            let is_free = losses == 0 && !state.needs_moves_to(version.0);
            let acceptable = match on_every_lap {
                true => is_free || lap_count >= LAPS.min(most - 1) && losses < BASE_LOSS,
                false => losses == 0 || losses < BASE_LOSS && (count >= few || node.lap.is_some()),
            };
            let rank = (!acceptable, losses, on_every_lap && !is_free);
            if nearest.is_none_or(|(best, _)| rank <= best) {
                nearest = Some((rank, version));
            }
        }
        // Room is kept for the laps of a loop that has been entered.
        let is_entering = node.lap.is_some() && lap_count == 0;
        let room = if is_entering {
            most.saturating_sub(LAPS)
        } else {
            most
        };
        match nearest {
            Some(((false, ..), version)) => Choice::Join(*version.0, version.1),
            _ if count < few || count < room && (lap_count > 0 || !node.is_join) => {
                Choice::NewVersion(None)
            }
            _ if count < room => Choice::NewVersion(Some(state.bare(node.before.bases))),
            Some((_, version)) => Choice::Join(*version.0, version.1),
            None => Choice::NewVersion(Some(State::default())),
        }
    }
}
