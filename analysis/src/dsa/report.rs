//! Turns the final heap objects into the nodes of a [`Graph`].

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::bottom_up::Built;
use super::paths::Path;
use super::shape::{Piece, Shape};
use super::size::Size;
use super::solver::Id;
use super::summary::{Target, UNTRACEABLE};
use super::top_down::{Place, Reach};
use super::uses::Uses;
use crate::graph::{Access, Allocation, Extent, Field, Flags, Graph, Kind, Node, Obstacle};
use crate::plan::static_layout;

struct Reporter<'r> {
    built: &'r Built<'r>,
    reach: &'r Reach,
    graph: Graph,
    positions: FxHashMap<Id, usize>,
    /// The nodes that stand for memory outside the heap.
    outside: FxHashMap<Flags, usize>,
}

pub fn graph(built: &Built, reach: &Reach, paths: Vec<Path>) -> Graph {
    let mut reporter = Reporter {
        built,
        reach,
        graph: Graph::default(),
        positions: FxHashMap::default(),
        outside: FxHashMap::default(),
    };
    let mut objects = Vec::new();
    for path in paths {
        let site = &built.sites[path.site];
        let node = *reporter.positions.entry(path.object).or_insert_with(|| {
            objects.push((path.object, site.at));
            objects.len() - 1
        });
        reporter.graph.sites.push(Allocation {
            path: path.addresses,
            allocator: site.allocator,
            function: site.function,
            node,
        });
    }
    reporter.graph.nodes.resize(objects.len(), Node::default());
    for (position, &(object, site)) in objects.iter().enumerate() {
        reporter.describe(position, object, site);
    }
    reporter.list_accesses();
    reporter.list_destinations();
    reporter.graph
}

impl Reporter<'_> {
    fn describe(&mut self, position: usize, object: Id, site: u64) {
        let solved = self.built.solver.node(object);
        let Some(size) = solved.size() else { return };
        let shape = Shape::of(&self.built.solver, self.reach, object);
        let extent = extent(size, &shape);
        let pieces = shape.pieces.iter();
        let fields: Vec<Field> = pieces.map(|piece| self.field(object, piece)).collect();
        let first = |uses| solved.first_use(uses);
        let first_own = |uses| Some(solved.fields.iter().find(|it| it.own.any(uses))?.at);
        let node = &mut self.graph.nodes[position];
        (node.extent, node.fields) = (extent, fields);
        let whole = match (static_layout(node, &|_| None), extent) {
            (None, Extent::Fixed(1..)) => Some(Obstacle::TooLarge),
            (None, _) => Some(Obstacle::VariableSize),
            _ if node.fields.is_empty() => Some(Obstacle::NoFields),
            (Some(layout), _) => (!layout.is_worthwhile()).then_some(Obstacle::LittleSaved),
        };
        // Unknown code can do little to a linked node that is mostly known, and faults find its accesses.
        let known: u64 = node.fields.iter().map(|it| it.size).sum();
        let is_known = node
            .fields
            .iter()
            .any(|it| it.points_to().is_some() && !it.guessed)
            && size.fixed().is_some_and(|bytes| 2 * known > bytes);
        let escape = first_own(Uses::UNKNOWN_CODE).filter(|_| !is_known);
        node.obstacle = (shape.conflict.map(|at| (Obstacle::Collapsed, at)))
            .or(first_own(Uses::KERNEL).map(|at| (Obstacle::SystemCall, at)))
            .or(escape.map(|at| (Obstacle::UnknownCode, at)))
            .or(whole.map(|obstacle| (obstacle, site)));
        node.flags.heap = true;
        node.flags.array = shape.has_array || size.fixed().is_none();
        node.flags.modified = first(Uses::CLEAR | Uses::WRITE).is_some();
        node.flags.read = first(Uses::READ).is_some();
    }

    fn field(&mut self, object: Id, piece: &Piece) -> Field {
        let kind = match piece.pointer {
            Some(class) => self.pointer(object, self.reach.places(class)),
            None if piece.is_guessed => self.pointer(object, &[]),
            None if piece.uses.any(Uses::TEXT) || piece.stride == 1 => Kind::Bytes,
            None if piece.uses.any(Uses::FLOAT) => Kind::Float,
            None => Kind::Integer,
        };
        let stride = (piece.stride != 0).then_some(piece.stride as u64);
        Field {
            offset: piece.offset as u64,
            size: piece.size as u64,
            kind,
            stride,
            guessed: piece.is_guessed,
            written: piece.uses.any(Uses::WRITE),
            overlaid: piece.pointer.is_some() && piece.uses.any(Uses::TEXT),
        }
    }

    /// The one edge of a field that can point to these `places`.
    fn pointer(&mut self, from: Id, places: &[Place]) -> Kind {
        let has = |wanted: fn(&Place) -> bool| places.iter().any(wanted);
        let flags = Flags {
            stack: has(|it| *it == Place::Stack),
            global: has(|it| matches!(it, Place::Global | Place::Code(_))),
            unknown: has(|it| matches!(it, Place::Foreign | Place::Many)) || places.is_empty(),
            ..Flags::default()
        };
        let heap = places.iter().filter_map(|place| match *place {
            Place::Heap(object, offset) => Some((
                offset != Some(0),
                object != from,
                *self.positions.get(&object)?,
            )),
            _ => None,
        });
        let node = heap.min().map(|it| it.2).unwrap_or_else(|| {
            *self.outside.entry(flags).or_insert_with(|| {
                let obstacle = Some((Obstacle::NotHeap, 0));
                self.graph.nodes.push(Node {
                    obstacle,
                    ..Node::default()
                });
                self.graph.nodes.len() - 1
            })
        });
        let known = &mut self.graph.nodes[node].flags;
        known.stack |= flags.stack;
        known.global |= flags.global;
        known.unknown |= flags.unknown;
        Kind::Pointer {
            node,
            to_starts: matches!(places, [Place::Heap(_, Some(0))]),
        }
    }

    fn list_destinations(&mut self) {
        let functions = &self.built.unit.functions;
        for indirect in &self.built.indirect_calls {
            let call = &functions[indirect.function].calls[indirect.call];
            let entry = |target: &Target| match *target {
                Target::Function(callee) => Some(functions[callee].entry),
                Target::Import(_) => None,
            };
            let entries: Option<BTreeSet<u64>> = call.targets.iter().map(entry).collect();
            // A library makes the others, on the program's behalf.
            if let Some(entries) =
                entries.filter(|it| !it.is_empty() && call.returns_to != Some(UNTRACEABLE))
            {
                self.graph
                    .destinations
                    .entry(call.at)
                    .or_default()
                    .extend(entries);
            }
        }
    }

    fn list_accesses(&mut self) {
        for operand in &self.built.operands {
            for &place in self.reach.places(self.built.solver.find(operand.node)) {
                if let Place::Heap(object, start) = place
                    && let Some(&position) = self.positions.get(&object)
                {
                    let node = &mut self.graph.nodes[position];
                    let start = start.filter(|_| operand.stride == 0);
                    let offset = start.map(|it| operand.offset.wrapping_add(it.into()) as u64);
                    if offset.is_none_or(|offset| offset < node.size().unwrap_or(i32::MAX as u64)) {
                        node.accesses.push(Access {
                            at: operand.at,
                            offset,
                            function: operand.function,
                        });
                    }
                }
            }
        }
        for node in &mut self.graph.nodes {
            node.accesses.sort_unstable();
            node.accesses.dedup_by(|next, kept| {
                if next.at == kept.at && next.offset != kept.offset {
                    kept.offset = None;
                }
                next.at == kept.at
            });
        }
    }
}

fn extent(size: Size, shape: &Shape) -> Extent {
    if let Some(bytes) = size.fixed() {
        return Extent::Fixed(bytes);
    }
    // The accesses know better than the size, which may count a spare element in its constant.
    let is_tail = |piece: &&Piece| piece.stride != 0 && piece.end == i64::from(i32::MAX);
    match shape.pieces.iter().find(is_tail) {
        Some(tail) => Extent::Growing {
            header: (tail.offset - (tail.offset - i64::from(size.constant)).max(0) % tail.stride)
                .max(0) as u64,
            element: tail.stride as u64,
        },
        None if size.scale > 1 => Extent::Growing {
            header: size.constant.max(0) as u64,
            element: size.scale.into(),
        },
        None => Extent::Unknown,
    }
}
