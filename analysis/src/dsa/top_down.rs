//! The top-down phase: what each function's classes stand for in the whole program.
//!
//! A heap object that callers have cloned is a template; one that none has is *final*, and becomes
//! a node of the result. Final objects are handed down from each copy to its original, and along
//! flows, until every class knows the objects that it can point to.

use std::collections::VecDeque;

use super::allocators::Wrappers;
use super::bottom_up::{Built, Cloning};
use super::solver::{DATA, Id, Kind, Node};
use super::summary::Target;
use super::unit::Unit;

/// A class forgets the places past this many. Code that serves more pools is found by its faults.
const MAX_PLACES: usize = 24;
/// An indirect call with more targets than this is left unresolved.
const MAX_TARGETS: usize = 16;

/// Somewhere that a pointer can point.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// A final object, at a known offset or at varying ones.
    Heap(Id, Option<i32>),
    /// A function, by its real or made-up address.
    Code(i64),
    Stack,
    Global,
    Foreign,
    /// More places than are kept. It comes last.
    Many,
}

impl Place {
    fn moved(self, by: Option<i32>) -> Place {
        match self {
            Place::Heap(object, offset) => {
                Place::Heap(object, offset.zip(by).and_then(|(a, b)| a.checked_add(b)))
            }
            Place::Code(_) if by != Some(0) => Place::Global,
            other => other,
        }
    }
}

/// Which classes' places are wanted. Only they and their sources are worked out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Need {
    /// The targets of indirect calls.
    Calls,
    /// The targets of the final objects' fields.
    Fields,
    /// Those, and the addresses in memory operands.
    Operands,
}

pub struct Reach {
    objects: Vec<Id>,
    places: Vec<Vec<Place>>,
    /// The clonings, between current roots, sorted by original.
    copies: Vec<Cloning>,
}

/// How places move from one node to another.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Edge {
    from: Id,
    to: Id,
    offset: Option<i32>,
}

impl Reach {
    pub fn of(built: &Built, need: Need) -> Reach {
        let solver = &built.solver;
        let mut copies = built.clonings.clone();
        copies.retain_mut(|it| {
            (it.original, it.copy) = (solver.find(it.original), solver.find(it.copy));
            it.original != it.copy
        });
        copies.sort_unstable();
        copies.dedup();
        let mut reach = Reach {
            objects: Vec::new(),
            places: vec![Vec::new(); solver.len()],
            copies,
        };

        let is_object =
            |&(id, node): &(Id, &Node)| node.size().is_some() && reach.is_final(built, id);
        reach.objects = solver.roots().filter(is_object).map(|it| it.0).collect();
        let fields = reach.objects.iter().flat_map(|&id| &solver.node(id).fields);
        let mut pending: Vec<Id> = match need {
            Need::Calls => built.indirect_calls.iter().map(|it| it.through).collect(),
            Need::Fields | Need::Operands => fields.filter_map(|field| field.target).collect(),
        };
        if need == Need::Operands {
            pending.extend(built.operands.iter().map(|operand| operand.node));
        }

        let (mut edges, mut seeds) = (Vec::new(), Vec::new());
        let mut seen = vec![false; solver.len()];
        while let Some(id) = pending.pop() {
            let (to, node) = (solver.find(id), solver.node(id));
            if std::mem::replace(&mut seen[to.0 as usize], true) {
                continue;
            }
            let mut add_edge = |from, offset| {
                edges.push(Edge { from, to, offset });
                pending.push(from);
            };
            reach.copies(to).for_each(|it| add_edge(it.copy, Some(0)));
            seeds.extend(match node.kind {
                Kind::Heap(_) if reach.is_final(built, to) => Some((to, Place::Heap(to, Some(0)))),
                Kind::Frame => Some((to, Place::Stack)),
                Kind::Foreign => Some((to, Place::Foreign)),
                _ => None,
            });
            for flow in &node.flows {
                if flow.source != DATA {
                    let offset = i32::try_from(flow.offset).ok().filter(|_| flow.stride == 0);
                    add_edge(solver.find(flow.source), offset);
                } else if built.unit.is_code(flow.offset) {
                    seeds.push((to, Place::Code(flow.offset)));
                } else {
                    seeds.push((to, Place::Global));
                }
            }
        }
        edges.sort_unstable();
        edges.dedup();
        let mut starts = vec![0u32; solver.len() + 1];
        edges
            .iter()
            .for_each(|edge| starts[edge.from.0 as usize + 1] += 1);
        (1..starts.len()).for_each(|it| starts[it] += starts[it - 1]);

        let edges_from =
            |id: Id| &edges[starts[id.0 as usize] as usize..starts[id.0 as usize + 1] as usize];
        reach.spread(seeds, edges_from);
        reach
    }

    fn spread<'e>(&mut self, seeds: Vec<(Id, Place)>, edges_from: impl Fn(Id) -> &'e [Edge]) {
        // How many of each node's places have been handed on. A node is pending while some are not.
        let mut sent = vec![0u8; self.places.len()];
        let mut pending = VecDeque::new();
        let mut arrived = seeds;
        loop {
            for (id, place) in arrived.drain(..) {
                let was_idle = usize::from(sent[id.0 as usize]) == self.places(id).len();
                if !self.insert(id, place) {
                    continue;
                }
                // Closing the nodes below a full one at once keeps the largest programs cheap.
                if self.is_full(id) {
                    pending.push_front(id);
                } else if was_idle {
                    pending.push_back(id);
                }
            }
            let Some(from) = pending.pop_front() else {
                return;
            };
            let places = self.places(from);
            let mut first = usize::from(sent[from.0 as usize]);
            sent[from.0 as usize] = places.len() as u8;
            if self.is_full(from) {
                first = first.max(places.len() - 1);
            }
            let news = &places[first..];
            for edge in edges_from(from).iter().take_while(|_| !news.is_empty()) {
                arrived.extend(news.iter().map(|place| (edge.to, place.moved(edge.offset))));
            }
        }
    }

    fn is_full(&self, id: Id) -> bool {
        self.places(id).last() == Some(&Place::Many)
    }

    /// Says whether the place is new. A third offset in one object becomes "varying".
    fn insert(&mut self, id: Id, mut place: Place) -> bool {
        let places = &mut self.places[id.0 as usize];
        if places.last() == Some(&Place::Many) || places.contains(&place) {
            return false;
        }
        if let Place::Heap(object, offset) = &mut place {
            let is_inside = |it: &&Place| matches!(it, Place::Heap(other, _) if other == object);
            if places.iter().filter(is_inside).count() >= 2 {
                *offset = None;
            }
        }
        if places.contains(&place) {
            return false;
        }
        let is_last = places.len() == MAX_PLACES;
        places.push(if is_last { Place::Many } else { place });
        true
    }

    /// `root` must not have been unified into another node.
    pub fn places(&self, root: Id) -> &[Place] {
        &self.places[root.0 as usize]
    }

    pub fn copies(&self, root: Id) -> impl Iterator<Item = &Cloning> {
        let rest = &self.copies[self.copies.partition_point(|it| it.original < root)..];
        rest.iter().take_while(move |it| it.original == root)
    }

    pub fn is_final(&self, built: &Built, root: Id) -> bool {
        built.solver.node(root).shared || self.copies(root).next().is_none()
    }

    /// The final heap objects.
    pub fn objects(&self) -> &[Id] {
        &self.objects
    }
}

/// The targets that indirect calls turn out to have and that the unit does not list yet, each with
/// its call's function and position.
pub fn new_targets<'a>(
    unit: &Unit<'a>,
    built: &Built,
    reach: &Reach,
    wrappers: &Wrappers,
) -> Vec<(usize, usize, Target<'a>)> {
    let mut found = Vec::new();
    for indirect in &built.indirect_calls {
        let call = &unit.functions[indirect.function].calls[indirect.call];
        let known = &call.targets;
        // What else a hook for `malloc` or `free` may be set to is for debugging, and would touch every object.
        if call.callee.is_some() && matches!(known[..], [Target::Import(_)]) {
            continue;
        }
        let places = reach.places(built.solver.find(indirect.through));
        let mut targets: Vec<Target> = (places.iter())
            .filter_map(|place| match place {
                Place::Code(address) => unit.target_at(*address),
                _ => None,
            })
            .filter(|target| !known.contains(target))
            .collect();
        targets.sort_unstable();
        targets.dedup();
        if !places.contains(&Place::Many) && known.len() + targets.len() <= MAX_TARGETS {
            for target in targets {
                found.push((indirect.function, indirect.call, target));
            }
        } else if wrappers.at(call).is_none() {
            // Without its allocator, a program has no graph at all.
            let flows = built.solver.node(indirect.through).flows.iter();
            let mut stored = flows
                .filter(|it| it.source == DATA)
                .filter_map(|it| unit.target_at(it.offset));
            let allocator = stored.find(|&it| wrappers.could_be_called(it, call));
            found.extend(allocator.map(|it| (indirect.function, indirect.call, it)));
        }
    }
    found
}
