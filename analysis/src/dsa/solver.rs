//! The graph while it is being built, and unification on it.
//!
//! A *class* is a set of pointer values, and an *object* is memory: heap blocks, a stack frame, or
//! the file's data. Both have fields, and a field that holds pointers has one target class, so
//! everything stored in one field is unified, unless the classes' accesses show them to be of different types.
//!
//! The paper gives an edge an offset, and unifies at every merge of pointers. In machine code that
//! would collapse any node walked by `link = &node->next`, and fuse a frame with the heap. Here a
//! class instead has *flows*, `class ⊇ source + offset + n * stride`, and its fields are copied to
//! each source, never back. Once a class is *held* in memory, its flows from other classes at
//! offset 0 turn into unification after all.
//!
//! Invariants, once [`Solver::settle`] returns:
//! - each field of a class is also on those of its sources that have room for it and its [`View`];
//! - the heap objects of one size that a class points to at one offset are one object;
//! - whatever a *shared* node reaches is shared. Globals are; shared nodes are never cloned.

use rustc_hash::FxHashMap;

use super::gcd;
use super::size::Size;
use super::unit::Unit;
use super::uses::Uses;
use super::view::View;
use super::word::Word;

/// A node forgets the fields past this many. Half are kept for accesses that reach it directly, as the others multiply.
const MAX_FIELDS: usize = 384;
/// A class forgets the flows past this many.
const MAX_FLOWS: usize = 128;
/// A field that has been copied across this many offsets is going round a loop, and is dropped.
const MAX_HOPS: u8 = 4;
/// How many entries of a table of pointers in the file's data are followed.
const MAX_TABLE: i64 = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(pub u32);

pub const DATA: Id = Id(0);
pub const FOREIGN: Id = Id(1);

/// The accesses of one size at `offset + n * stride`. They may overlap those of other fields.
#[derive(Clone, Copy, Debug, Default)]
pub struct Field {
    pub offset: i64,
    pub stride: u32,
    pub size: u8,
    /// How many flows with an offset it has been copied across.
    pub hops: u8,
    pub uses: Uses,
    /// Its uses through classes whose heap objects all have one size. Where they do not, as with a base class or a
    /// tagged node, an access may be meant for only some of them.
    pub own: Uses,
    pub view: View,
    pub target: Option<Id>,
    /// One instruction that makes the access.
    pub at: u64,
}

impl Field {
    fn key(&self) -> (i64, u32, u8, bool, bool) {
        // Keeping these apart keeps the instruction to blame for each.
        let escape = self.uses.any(Uses::KERNEL | Uses::UNKNOWN_CODE);
        let is_bulk = self.uses.any(Uses::BULK);
        (self.offset, self.stride, self.size, is_bulk, escape)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flow {
    pub source: Id,
    pub offset: i64,
    pub stride: u32,
    /// Whether the source is known to be the pointer, and not what is added to one.
    pub sure: bool,
}

impl Flow {
    pub fn from_start(source: Id) -> Flow {
        Flow {
            source,
            offset: 0,
            stride: 0,
            sure: true,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Class,
    Heap(Size),
    Frame,
    Data,
    Foreign,
}

#[derive(Clone)]
pub struct Node {
    pub kind: Kind,
    pub held: bool,
    pub shared: bool,
    /// Some of the class's values are numbers, or are used as such.
    pub has_numbers: bool,
    /// Sorted by key.
    pub fields: Vec<Field>,
    pub flows: Vec<Flow>,
}

impl Node {
    /// The size of a heap object.
    pub fn size(&self) -> Option<Size> {
        match self.kind {
            Kind::Heap(size) => Some(size),
            _ => None,
        }
    }

    /// The nodes that its fields and its flows lead to.
    pub fn successors(&self) -> impl Iterator<Item = Id> {
        let targets = self.fields.iter().filter_map(|field| field.target);
        targets.chain(self.flows.iter().map(|flow| flow.source))
    }

    /// Whether a word holds a pointer by the accesses of one node, and smaller members by the other's.
    fn is_another_type(&self, other: &Node) -> bool {
        let [few, many] = if self.fields.len() < other.fields.len() {
            [self, other]
        } else {
            [other, self]
        };
        let words = few.fields.chunk_by(|a, b| a.offset >> 3 == b.offset >> 3);
        let mut pairs = words.map(|own| {
            let word = own[0].offset >> 3;
            let rest = &many.fields[many.fields.partition_point(|it| it.offset >> 3 < word)..];
            let others = &rest[..rest.partition_point(|it| it.offset >> 3 == word)];
            (word_of(own), word_of(others))
        });
        pairs.any(|(own, others)| own.is_plain() && others.is_plain() && own != others)
    }

    /// Where the first access with one of these `uses` is.
    pub fn first_use(&self, uses: Uses) -> Option<u64> {
        Some(self.fields.iter().find(|it| it.uses.any(uses))?.at)
    }
}

enum Work {
    Field(Id, Field),
    Flow(Id, Flow),
    Share(Id),
}

pub struct Solver<'u> {
    unit: &'u Unit<'u>,
    parents: Vec<Id>,
    nodes: Vec<Node>,
    /// The targets of the writable words of the file's data, by address.
    globals: FxHashMap<i64, Id>,
    /// Done before other work, which they often make needless.
    unifications: Vec<(Id, Id)>,
    work: Vec<Work>,
}

impl<'u> Solver<'u> {
    pub fn new(unit: &'u Unit<'u>) -> Self {
        let mut solver = Solver {
            unit,
            parents: Vec::new(),
            nodes: Vec::new(),
            globals: FxHashMap::default(),
            unifications: Vec::new(),
            work: Vec::new(),
        };
        for kind in [Kind::Data, Kind::Foreign] {
            let id = solver.add(kind);
            solver.nodes[id.0 as usize].shared = true;
        }
        solver
    }

    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    pub fn add(&mut self, kind: Kind) -> Id {
        self.add_node(Node {
            kind,
            held: false,
            shared: false,
            has_numbers: false,
            fields: Vec::new(),
            flows: Vec::new(),
        })
    }

    /// Adds a node that already meets the invariants, such as a clone.
    pub fn add_node(&mut self, node: Node) -> Id {
        let id = Id(self.nodes.len() as u32);
        self.nodes.push(node);
        self.parents.push(id);
        id
    }

    /// The node that `id` has been unified into. Unifying by size keeps the way short.
    pub fn find(&self, mut id: Id) -> Id {
        while self.parents[id.0 as usize] != id {
            id = self.parents[id.0 as usize];
        }
        id
    }

    pub fn node(&self, id: Id) -> &Node {
        &self.nodes[self.find(id).0 as usize]
    }

    /// The nodes that have not been unified into others.
    pub fn roots(&self) -> impl Iterator<Item = (Id, &Node)> {
        let ids = (0..).map(Id).zip(&self.nodes);
        ids.filter(|(id, _)| self.parents[id.0 as usize] == *id)
    }

    pub fn field(&mut self, id: Id, field: Field) {
        self.work.push(Work::Field(id, field));
    }

    pub fn flow(&mut self, class: Id, flow: Flow) {
        self.work.push(Work::Flow(class, flow));
    }

    pub fn share(&mut self, id: Id) {
        self.work.push(Work::Share(id));
    }

    pub fn unify(&mut self, first: Id, second: Id) {
        self.unifications.push((first, second));
    }

    pub fn unify_all(&mut self, pairs: Vec<(Id, Id)>) {
        self.unifications.extend(pairs);
        self.settle();
    }

    /// Gives the object `to` the fields that are known to be those of `from`.
    pub fn copy_own_fields(&mut self, from: Id, to: Id) {
        let own = self
            .node(from)
            .fields
            .iter()
            .filter(|it| it.own != Uses::NONE);
        let copies = Vec::from_iter(own.map(|&it| Work::Field(to, Field { uses: it.own, ..it })));
        self.work.extend(copies);
        self.settle();
    }

    pub fn count(&mut self, class: Id) {
        let class = self.compress(class);
        self.nodes[class.0 as usize].has_numbers = true;
    }

    pub fn hold(&mut self, class: Id) {
        let class = self.compress(class);
        if std::mem::replace(&mut self.nodes[class.0 as usize].held, true) {
            return;
        }
        let mut flows = std::mem::take(&mut self.nodes[class.0 as usize].flows);
        let plain: Vec<_> = flows.extract_if(.., |flow| self.is_plain(flow)).collect();
        plain.iter().for_each(|flow| self.unify(class, flow.source));
        self.nodes[class.0 as usize].flows = flows;
    }

    pub fn settle(&mut self) {
        loop {
            while let Some((first, second)) = self.unifications.pop() {
                self.merge(first, second);
            }
            match self.work.pop() {
                Some(Work::Field(id, field)) => self.add_field(id, field),
                Some(Work::Flow(class, flow)) => self.add_flow(class, flow),
                Some(Work::Share(id)) => self.mark_shared(id),
                None => return,
            }
        }
    }

    fn compress(&mut self, mut id: Id) -> Id {
        let root = self.find(id);
        while id != root {
            id = std::mem::replace(&mut self.parents[id.0 as usize], root);
        }
        root
    }

    fn is_plain(&self, flow: &Flow) -> bool {
        flow.sure
            && flow.offset == 0
            && flow.stride == 0
            && self.node(flow.source).kind == Kind::Class
    }

    /// Whether the class points to heap objects of different sizes, or to different members.
    fn is_mixed(&self, class: Id) -> bool {
        let flows = self.nodes[class.0 as usize].flows.iter();
        let mut places = flows.filter_map(|flow| match self.node(flow.source).kind {
            Kind::Heap(size) => Some((size.fixed(), flow.offset)),
            Kind::Class if flow.offset > 0 && flow.stride == 0 => Some((None, flow.offset)),
            _ => None,
        });
        places
            .next()
            .is_some_and(|first| places.any(|place| place != first))
    }

    fn merge(&mut self, first: Id, second: Id) {
        let mut pair = [self.compress(first), self.compress(second)];
        if pair[0] == pair[1] {
            return;
        }
        pair.sort_by_key(|id| {
            let node = &self.nodes[id.0 as usize];
            let size = node.fields.len() + node.flows.len();
            (node.shared, size, std::cmp::Reverse(*id))
        });
        let [gone, kept] = pair;
        let [first, second] = pair.map(|it| &self.nodes[it.0 as usize]);
        if first.kind == Kind::Class && first.is_another_type(second) {
            return;
        }
        self.parents[gone.0 as usize] = kept;
        let node = &mut self.nodes[gone.0 as usize];
        for field in std::mem::take(&mut node.fields) {
            self.work.push(Work::Field(kept, field));
        }
        for flow in std::mem::take(&mut node.flows) {
            self.work.push(Work::Flow(kept, flow));
        }
        let (kind, held, has_numbers) = (node.kind, node.held, node.has_numbers);
        self.nodes[kept.0 as usize].has_numbers |= has_numbers;
        if let (Kind::Heap(size), Kind::Heap(other)) = (&mut self.nodes[kept.0 as usize].kind, kind)
        {
            *size = size.either(other);
        }
        if held {
            self.hold(kept);
        }
    }

    fn mark_shared(&mut self, id: Id) {
        let id = self.compress(id);
        let node = &mut self.nodes[id.0 as usize];
        if !std::mem::replace(&mut node.shared, true) {
            self.work.extend(node.successors().map(Work::Share));
        }
    }

    fn add_flow(&mut self, class: Id, mut flow: Flow) {
        let class = self.compress(class);
        flow.source = self.compress(flow.source);
        let node = &self.nodes[class.0 as usize];
        if self.is_plain(&flow) && (node.held || flow.source == class) {
            return self.unify(class, flow.source);
        }
        let kind = self.nodes[flow.source.0 as usize].kind;
        let key = |it: &Flow| (it.offset, it.stride, it.sure);
        for known in node.flows.iter().filter(|it| key(it) == key(&flow)) {
            let source = self.find(known.source);
            if source == flow.source {
                return;
            }
            if flow.sure && same_shape(kind, self.nodes[source.0 as usize].kind) {
                return self.unify(source, flow.source);
            }
        }
        // Offsets and string literals must not crowd out functions, nor any of them the heap.
        let quarters = match kind {
            Kind::Heap(_) => 4,
            Kind::Data if self.unit.is_code(flow.offset) => 3,
            _ if self.is_plain(&flow) => 3,
            _ => 2,
        };
        if node.flows.len() >= MAX_FLOWS / 4 * quarters {
            return;
        }
        let node = &mut self.nodes[class.0 as usize];
        node.flows.push(flow);
        self.work
            .extend(node.shared.then_some(Work::Share(flow.source)));
        let (node, is_mixed) = (&self.nodes[class.0 as usize], self.is_mixed(class));
        for &field in &node.fields {
            self.work.extend(self.across(field, class, &flow, is_mixed));
        }
    }

    fn add_field(&mut self, id: Id, mut field: Field) {
        let id = self.compress(id);
        let node = &mut self.nodes[id.0 as usize];
        match node.kind {
            Kind::Foreign => return self.load_foreign(field),
            Kind::Data | Kind::Frame if field.target.is_none() => return,
            Kind::Data => return self.add_global(field),
            // Where a local ends is unknown, so an array is just its first element.
            Kind::Frame => (field.stride, field.uses, field.own) = (0, Uses::NONE, Uses::NONE),
            Kind::Heap(size) => {
                fold(&mut field, size);
                let end = size.fixed().map_or(i64::MAX, |bytes| bytes as i64);
                if field.offset < 0 && field.stride == 0 || field.offset >= end {
                    return;
                }
            }
            Kind::Class => {}
        }
        let is_direct = field.hops == 0 && field.stride == 0 || field.own != Uses::NONE;
        let is_full =
            node.kind != Kind::Frame && node.fields.len() >= MAX_FIELDS >> u8::from(!is_direct);
        match node.fields.binary_search_by_key(&field.key(), Field::key) {
            Err(_) if is_full => return,
            Err(position) => node.fields.insert(position, field),
            Ok(position) => {
                let known = &mut node.fields[position];
                if let (Some(first), Some(second)) = (known.target, field.target)
                    && first != second
                {
                    self.unifications.push((first, second));
                }
                let (uses, target) = (known.uses | field.uses, known.target.or(field.target));
                let (own, view) = (known.own | field.own, known.view.either(field.view));
                if (uses, own, view, target) == (known.uses, known.own, known.view, known.target) {
                    return;
                }
                (known.uses, known.own, known.view, known.target) = (uses, own, view, target);
                known.hops = known.hops.min(field.hops);
                field = *known;
            }
        }
        let node = &self.nodes[id.0 as usize];
        self.work
            .extend(field.target.filter(|_| node.shared).map(Work::Share));
        let is_mixed = self.is_mixed(id);
        for flow in &node.flows {
            self.work.extend(self.across(field, id, flow, is_mixed));
        }
    }

    /// Hands a field of `class` on to the source of one of its flows.
    fn across(&self, mut field: Field, class: Id, flow: &Flow, is_mixed: bool) -> Option<Work> {
        // A structure at an unknown byte offset, as in an arena, says nothing about what surrounds it.
        if flow.stride == 1 && field.size > 1 && !field.uses.any(Uses::BULK) {
            return None;
        }
        let lost = Uses::SURE.when(!flow.sure);
        field.uses = field.uses.without(lost);
        field.own = field.own.without(lost).when(!is_mixed);
        let mut stride = gcd(field.stride.into(), flow.stride.into());
        if self.find(flow.source) == class {
            // Only one of its types is stepped through, and the others would become arrays too.
            if is_mixed {
                return None;
            }
            stride = gcd(stride, flow.offset.unsigned_abs());
        } else if flow.offset != 0 {
            if flow.source != DATA && field.hops >= MAX_HOPS {
                return None;
            }
            field.offset = field.offset.wrapping_add(flow.offset);
            field.hops += 1;
        }
        field.stride = u32::try_from(stride).unwrap_or(1);
        field.view = match stride {
            0 => field.view.shifted(flow.offset),
            _ => View::ANY,
        };
        let size = self.node(flow.source).size().filter(|_| is_mixed);
        (size.is_none_or(|it| field.view.fits(it.fixed())))
            .then_some(Work::Field(flow.source, field))
    }

    fn load_foreign(&mut self, field: Field) {
        // Only a pointer that is used as one: most of what libraries keep is not.
        if let Some(target) = field.target
            && field.uses.any(Uses::READ)
            && self.node(target).first_use(Uses::SURE).is_some()
        {
            self.flow(target, Flow::from_start(FOREIGN));
        }
    }

    fn add_global(&mut self, field: Field) {
        let Some(target) = field.target else { return };
        // Those who read constant data learn nothing about each other.
        if self.unit.is_writable(field.offset) {
            if let Some(&known) = self.globals.get(&field.offset) {
                return self.unify(known, target);
            }
            self.globals.insert(field.offset, target);
            self.share(target);
        }
        let entries = if field.stride < 8 { 1 } else { MAX_TABLE };
        for entry in 0..entries {
            let slot = field.offset.wrapping_add(entry * i64::from(field.stride));
            let Some(offset) = self.unit.pointer_at(slot) else {
                break;
            };
            let start = Flow::from_start(DATA);
            self.flow(target, Flow { offset, ..start });
        }
    }
}

fn word_of(fields: &[Field]) -> Word {
    let mut word = Word::default();
    for field in fields
        .iter()
        .filter(|it| it.stride == 0 && it.uses.any(Uses::SURE))
    {
        word.add(field.offset, field.size, field.uses);
    }
    word
}

/// Moves a field of an array that fills the rest of its object to the first element.
fn fold(field: &mut Field, size: Size) {
    let (header, element) = (i64::from(size.constant.max(0)), i64::from(size.scale));
    if field.offset < 0 && field.stride != 0 {
        field.offset = field.offset.rem_euclid(field.stride.into());
    }
    let is_whole = field.stride.is_multiple_of(size.scale) && !field.uses.any(Uses::BULK);
    if element >= 8 && field.offset >= header && is_whole {
        field.offset = header + (field.offset - header) % element;
        field.stride = size.scale;
    }
}

/// Whether two heap objects can be of one type.
pub fn same_shape(first: Kind, second: Kind) -> bool {
    match (first, second) {
        (Kind::Heap(first), Kind::Heap(second)) => first.fixed() == second.fixed(),
        _ => false,
    }
}
