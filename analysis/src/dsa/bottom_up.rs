//! The bottom-up phase: builds each function's graph with its callees' graphs cloned in.
//!
//! A call clones what the callee's arguments and results reach, heap objects included, so two lists
//! built by one function are two nodes. Functions that call each other share one graph instead.

use lifter::model::pointers;
use lifter::ssa::ARGUMENTS;
use petgraph::graph::{DiGraph, NodeIndex};
use rustc_hash::{FxHashMap, FxHashSet};

use super::allocators::{Allocator, Wrappers};
use super::makers::Makers;
use super::size::Size;
use super::solver::{DATA, FOREIGN, Field, Flow, Id, Kind, Solver};
use super::summary::{Access, Call, Local, Pointer, Results, Root, Summary, Target, UNTRACEABLE};
use super::unit::Unit;
use super::uses::Uses;

/// A callee's graph with more nodes or fields than these is shared among its callers, which bounds
/// the cost of a call.
const MAX_CLONED_NODES: usize = 64;
const MAX_CLONED_FIELDS: usize = 256;

/// `copy` is `original` as one caller sees it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cloning {
    pub original: Id,
    pub copy: Id,
    /// `None` for a tail call.
    pub returns_to: Option<u64>,
}

pub struct Site {
    pub at: u64,
    pub returns_to: u64,
    pub allocator: &'static str,
    pub function: u64,
    pub object: Id,
}

/// A memory operand, at `node + offset + n * stride`.
pub struct Operand {
    pub at: u64,
    pub function: u64,
    pub node: Id,
    pub offset: i64,
    pub stride: u32,
}

pub struct IndirectCall {
    pub function: usize,
    pub call: usize,
    pub through: Id,
}

pub struct Built<'u> {
    pub unit: &'u Unit<'u>,
    pub solver: Solver<'u>,
    pub clonings: Vec<Cloning>,
    pub sites: Vec<Site>,
    pub operands: Vec<Operand>,
    pub indirect_calls: Vec<IndirectCall>,
}

/// A function's place in the graph.
#[derive(Clone, Copy, Default)]
struct Scope {
    /// Its locals are the classes from here, and its frame comes after them.
    first: u32,
    frame: u32,
    /// The classes that calls from outside its component bind.
    formals: [Option<Id>; ARGUMENTS],
    component: usize,
    is_recursive: bool,
    /// A maker's object.
    made: Option<Id>,
}

impl Scope {
    fn class(&self, local: Local) -> Id {
        Id(self.first + local)
    }

    fn node(&self, root: Root) -> Id {
        match root {
            Root::Local(local) => self.class(local),
            Root::Frame => Id(self.frame),
            Root::Data => DATA,
            Root::Foreign => FOREIGN,
        }
    }

    /// In a recursive function the arguments differ from call to call, and so give no size.
    fn heap(&self, size: Size) -> Kind {
        Kind::Heap(match self.is_recursive {
            true => size.without_arguments(),
            false => size,
        })
    }

    fn flow(&self, pointer: Pointer) -> Flow {
        Flow {
            source: self.node(pointer.base),
            offset: pointer.offset,
            stride: pointer.stride,
            sure: true,
        }
    }
}

struct Builder<'u, 'w> {
    built: Built<'u>,
    wrappers: &'w Wrappers,
    makers: Makers,
    /// The objects that the current component's calls have got from makers, after the makers' own.
    remade: Vec<(Id, Id)>,
    scopes: Vec<Scope>,
    /// The objects of the current function's sites, by the local that the site returns.
    fresh: FxHashMap<Id, Id>,
    /// The classes that the current component loads or stores.
    held: Vec<Id>,
}

pub fn build<'u>(
    unit: &'u Unit<'u>,
    wrappers: &Wrappers,
    progress: &mut dyn FnMut(usize),
) -> Built<'u> {
    let mut builder = Builder {
        built: Built {
            unit,
            solver: Solver::new(unit),
            clonings: Vec::new(),
            sites: Vec::new(),
            operands: Vec::new(),
            indirect_calls: Vec::new(),
        },
        wrappers,
        makers: Makers::new(unit, wrappers),
        remade: Vec::new(),
        scopes: vec![Scope::default(); unit.functions.len()],
        fresh: FxHashMap::default(),
        held: Vec::new(),
    };
    let mut calls = DiGraph::<(), ()>::new();
    let functions: Vec<NodeIndex> = unit.functions.iter().map(|_| calls.add_node(())).collect();
    for (summary, &caller) in unit.functions.iter().zip(&functions) {
        for target in summary.calls.iter().flat_map(|call| &call.targets) {
            if let Target::Function(callee) = *target {
                calls.add_edge(caller, functions[callee], ());
            }
        }
    }
    let mut done = 0;
    // Callees come before their callers.
    for (component, members) in petgraph::algo::kosaraju_scc(&calls).iter().enumerate() {
        // What calls a live function need not be live, but a component is so as a whole.
        if !unit.is_live[members[0].index()] {
            continue;
        }
        let is_recursive = members.len() > 1 || calls.contains_edge(members[0], members[0]);
        for member in members {
            builder.declare(member.index(), component, is_recursive);
        }
        for member in members {
            progress(done);
            builder.define(member.index());
            done += 1;
        }
        for (made, copy) in builder.remade.drain(..) {
            builder.built.solver.copy_own_fields(made, copy);
        }
        // Last, so that each access has reached the objects that it is meant for.
        for class in builder.held.drain(..) {
            builder.built.solver.hold(class);
        }
        builder.built.solver.settle();
    }
    builder.built
}

impl Builder<'_, '_> {
    fn declare(&mut self, function: usize, component: usize, is_recursive: bool) {
        let summary = &self.built.unit.functions[function];
        let solver = &mut self.built.solver;
        let first = solver.len() as u32;
        for _ in 0..summary.locals {
            solver.add(Kind::Class);
        }
        let frame = solver.add(Kind::Frame).0;
        let formals = summary.formals.map(|formal| {
            let inner = Id(first + formal?);
            if !is_recursive {
                return Some(inner);
            }
            // What the recursive calls pass must not flow to the outer caller's argument.
            let source = solver.add(Kind::Class);
            solver.flow(inner, Flow::from_start(source));
            // Before the recursive calls' flows can leave no room for it.
            solver.settle();
            Some(source)
        });
        let mut scope = Scope {
            first,
            frame,
            formals,
            component,
            is_recursive,
            made: None,
        };
        scope.made = (self.makers.of(function)).map(|it| solver.add(scope.heap(it.size)));
        self.scopes[function] = scope;
    }

    fn define(&mut self, function: usize) {
        let (summary, scope) = (&self.built.unit.functions[function], self.scopes[function]);
        self.fresh.clear();
        for (position, call) in summary.calls.iter().enumerate() {
            let is_makers = self
                .makers
                .of(function)
                .is_some_and(|it| it.call == position);
            self.call(function, call, scope.made.filter(|_| is_makers));
            if let Some(pointer) = call.through {
                let through = self.class_of(&scope, pointer);
                self.mark(&scope, pointer, Uses::SURE, call.at);
                self.built.indirect_calls.push(IndirectCall {
                    function,
                    call: position,
                    through,
                });
            }
        }
        for &local in &summary.numbers {
            self.built.solver.count(scope.class(local));
        }
        for flow in &summary.flows {
            let (class, mut inflow) = (scope.class(flow.local), scope.flow(flow.source));
            inflow.sure = flow.sure;
            self.built.solver.flow(class, inflow);
        }
        for access in &summary.accesses {
            self.access(summary, &scope, access);
        }
        self.built.solver.settle();
    }

    /// A class that holds just this pointer.
    fn class_of(&mut self, scope: &Scope, pointer: Pointer) -> Id {
        match pointer.base {
            Root::Local(local) if pointer == Pointer::local(local) => scope.class(local),
            _ => self.view_of(scope, pointer),
        }
    }

    /// A new class that the pointer flows into.
    fn view_of(&mut self, scope: &Scope, pointer: Pointer) -> Id {
        let class = self.built.solver.add(Kind::Class);
        self.built.solver.flow(class, scope.flow(pointer));
        class
    }

    fn access(&mut self, summary: &Summary, scope: &Scope, access: &Access) {
        let (root, Pointer { offset, stride, .. }) = (access.address.base, access.address);
        // A constructor's stores say what this object is, not what its class's other objects are.
        let node = scope.node(root);
        let node = self.fresh.get(&node).copied().unwrap_or(node);
        let target = access.value.map(|value| match root {
            // A variable that stays in the frame merges its values no more than a phi does.
            Root::Frame if !access.uses.any(Uses::READ) => self.view_of(scope, value),
            Root::Frame => self.class_of(scope, value),
            _ => {
                let class = self.class_of(scope, value);
                self.held.push(class);
                class
            }
        });
        let Access {
            size,
            uses,
            at,
            view,
            ..
        } = *access;
        let field = Field {
            offset,
            stride,
            size,
            hops: 0,
            uses,
            own: uses,
            view,
            target,
            at,
        };
        self.built.solver.field(node, field);
        if access.is_operand && matches!(root, Root::Local(_)) {
            self.built.operands.push(Operand {
                at,
                function: summary.entry,
                node,
                offset,
                stride,
            });
        }
    }

    /// Notes a use of a pointer that touches no particular bytes.
    fn mark(&mut self, scope: &Scope, pointer: Pointer, uses: Uses, at: u64) {
        let field = Field {
            offset: pointer.offset,
            uses,
            own: uses,
            at,
            ..Field::default()
        };
        self.built.solver.field(scope.node(pointer.base), field);
    }

    /// `made` is the function's object, if it is a maker and this call gives it that.
    fn call(&mut self, function: usize, call: &Call, made: Option<Id>) {
        let scope = self.scopes[function];
        if let Some(allocator) = self.wrappers.at(call)
            && !Wrappers::passes_on(self.built.unit, function, call)
        {
            self.allocate(function, call, allocator, made);
        }
        let mut is_unknown = call.targets.is_empty();
        for &target in &call.targets {
            // A wrapper's result is the site's new object, whatever else its body could return.
            let results = self.wrappers.of(target).map_or(call.results, |_| [None; 2]);
            match target {
                Target::Function(callee) => self.bind(&scope, call, callee, results, made),
                Target::Import(name) => is_unknown |= pointers::model(name).is_none(),
            }
        }
        if is_unknown {
            for &(_, pointer) in call.arguments.iter().filter(|it| it.0 < call.prepared) {
                self.mark(&scope, pointer, Uses::UNKNOWN_CODE, call.at);
            }
        }
    }

    fn allocate(&mut self, function: usize, call: &Call, allocator: Allocator, made: Option<Id>) {
        let Some(returns_to) = call.returns_to.filter(|&it| it != UNTRACEABLE) else {
            return;
        };
        let scope = self.scopes[function];
        let object = made.unwrap_or_else(|| self.built.solver.add(scope.heap(allocator.size)));
        let function = self.built.unit.functions[function].entry;
        self.built.sites.push(Site {
            at: call.at,
            returns_to,
            allocator: allocator.name,
            function,
            object,
        });
        let Some(result) = call.results[0].map(|local| scope.class(local)) else {
            return;
        };
        self.built.solver.flow(result, Flow::from_start(object));
        match call.argument(allocator.resizes) {
            Some(old) => self.built.solver.flow(result, scope.flow(old)),
            None => _ = self.fresh.insert(result, object),
        }
    }

    fn bind(
        &mut self,
        scope: &Scope,
        call: &Call,
        callee: usize,
        mut results: Results,
        made: Option<Id>,
    ) {
        let inner = self.scopes[callee];
        let mut arguments = call.arguments.clone();
        let maker = self.makers.of(callee).zip(inner.made);
        if let Some((maker, original)) = maker
            && (inner.is_recursive
                || self.built.solver.node(original).shared
                || !self.is_cloned(callee))
            && let size = maker.size.substitute(&call.sizes)
            && (size.constant > 0 || made.is_some())
        {
            let copy = made.unwrap_or_else(|| self.built.solver.add(scope.heap(size)));
            let returns_to = call.returns_to;
            self.built.clonings.push(Cloning {
                original,
                copy,
                returns_to,
            });
            self.remade.push((original, copy));
            match call.argument(maker.through) {
                Some(slot) => {
                    arguments.retain(|it| Some(it.0) != maker.through);
                    self.store(scope, slot, copy, call.at);
                }
                None if let Some(result) = results[0].take().map(|it| scope.class(it)) => {
                    self.built.solver.flow(result, Flow::from_start(copy));
                    self.fresh.insert(result, copy);
                }
                None => {}
            }
        }
        if inner.component == scope.component {
            return self.recurse(scope, call, &arguments, callee, results);
        }
        let copies = self.inline(scope, call, &arguments, callee, results);
        let solver = &mut self.built.solver;
        if let Some((made, &copy)) =
            made.zip(inner.made.and_then(|it| copies.get(&solver.find(it))))
        {
            solver.unify(made, copy);
        }
    }

    /// Whether a call that uses all of the function's arguments and results can have a clone of its graph.
    fn is_cloned(&self, function: usize) -> bool {
        let (summary, scope) = (&self.built.unit.functions[function], self.scopes[function]);
        let returned = summary.returns.iter().flatten().map(|&it| scope.class(it));
        let roots = Vec::from_iter(scope.formals.into_iter().flatten().chain(returned));
        self.reachable(&roots).is_some()
    }

    fn store(&mut self, scope: &Scope, slot: Pointer, object: Id, at: u64) {
        let class = self.built.solver.add(Kind::Class);
        self.built.solver.flow(class, Flow::from_start(object));
        self.held
            .extend((slot.base != Root::Frame).then_some(class));
        let uses = Uses::WRITE | Uses::EXACT_WRITE | Uses::ADDRESS | Uses::SURE;
        let field = Field {
            offset: slot.offset,
            stride: slot.stride,
            size: 8,
            uses,
            own: uses,
            target: Some(class),
            at,
            ..Field::default()
        };
        self.built.solver.field(scope.node(slot.base), field);
    }

    /// Binds a call within one component to the callee's own graph.
    fn recurse(
        &mut self,
        scope: &Scope,
        call: &Call,
        arguments: &[(u8, Pointer)],
        callee: usize,
        results: Results,
    ) {
        let (summary, inner) = (&self.built.unit.functions[callee], self.scopes[callee]);
        let solver = &mut self.built.solver;
        for formal in call.numbers_among(summary.formals) {
            solver.count(inner.class(formal));
        }
        for &(position, pointer) in arguments {
            if let Some(formal) = summary.formals[usize::from(position)] {
                solver.flow(inner.class(formal), scope.flow(pointer));
            }
        }
        for (result, returned) in results.into_iter().zip(summary.returns) {
            if let (Some(result), Some(returned)) = (result, returned) {
                let flow = Flow::from_start(inner.class(returned));
                solver.flow(scope.class(result), flow);
            }
        }
    }

    /// Binds a call to a clone of the callee's graph, and returns each original's copy.
    fn inline(
        &mut self,
        scope: &Scope,
        call: &Call,
        arguments: &[(u8, Pointer)],
        callee: usize,
        results: Results,
    ) -> FxHashMap<Id, Id> {
        let (summary, inner) = (&self.built.unit.functions[callee], self.scopes[callee]);
        let solver = &self.built.solver;
        let formal = |position: u8| Some(solver.find(inner.formals[usize::from(position)]?));
        let arguments: Vec<(Id, Pointer)> = (arguments.iter())
            .filter_map(|&(position, pointer)| Some((formal(position)?, pointer)))
            .collect();
        let results: Vec<(Id, Id)> = (results.into_iter().zip(summary.returns))
            .filter_map(|(result, returned)| {
                Some((solver.find(inner.class(returned?)), scope.class(result?)))
            })
            .collect();
        // An argument that the callee neither uses nor stores matters only if it is returned.
        let matters =
            |&formal: &Id| solver.node(formal).held || !solver.node(formal).fields.is_empty();
        let formals = arguments.iter().map(|it| it.0).filter(matters);
        let roots: Vec<Id> = formals.chain(results.iter().map(|it| it.0)).collect();

        let returns_to = if inner.is_recursive {
            Some(UNTRACEABLE)
        } else {
            call.returns_to
        };
        let copies = self.clone_graph(&roots, call, returns_to, scope);
        for formal in call.numbers_among(inner.formals) {
            let formal = self.built.solver.find(formal);
            self.built
                .solver
                .count(copies.get(&formal).copied().unwrap_or(formal));
        }
        for (formal, pointer) in arguments {
            let is_shared = self.built.solver.node(formal).shared;
            match copies.get(&formal) {
                Some(&copy) => {
                    let actual = self.class_of(scope, pointer);
                    self.built.solver.unify(copy, actual);
                }
                None if is_shared => self.built.solver.flow(formal, scope.flow(pointer)),
                None => {}
            }
        }
        for (returned, result) in results {
            match copies.get(&returned) {
                Some(&copy) => self.built.solver.unify(copy, result),
                None => self.built.solver.flow(result, Flow::from_start(returned)),
            }
        }
        copies
    }

    /// The unshared nodes that `roots` reach, unless there are too many.
    fn reachable(&self, roots: &[Id]) -> Option<Vec<Id>> {
        let solver = &self.built.solver;
        let (mut pending, mut order, mut fields) = (roots.to_vec(), Vec::new(), 0);
        let mut seen = FxHashSet::default();
        while let Some(id) = pending.pop() {
            let (id, node) = (solver.find(id), solver.node(id));
            if node.shared || !seen.insert(id) {
                continue;
            }
            order.push(id);
            fields += node.fields.len() + node.flows.len();
            if order.len() > MAX_CLONED_NODES || fields > MAX_CLONED_FIELDS {
                return None;
            }
            pending.extend(node.successors());
        }
        Some(order)
    }

    /// Clones what `roots` reach, and returns each original's copy.
    fn clone_graph(
        &mut self,
        roots: &[Id],
        call: &Call,
        returns_to: Option<u64>,
        caller: &Scope,
    ) -> FxHashMap<Id, Id> {
        let Some(originals) = self.reachable(roots) else {
            roots.iter().for_each(|&root| self.built.solver.share(root));
            self.built.solver.settle();
            return FxHashMap::default();
        };
        let solver = &mut self.built.solver;
        let next_ids = (solver.len() as u32..).map(Id);
        let copies: FxHashMap<Id, Id> = originals.iter().copied().zip(next_ids).collect();
        for original in originals {
            let mut node = solver.node(original).clone();
            let targets = node.fields.iter_mut().flat_map(|it| &mut it.target);
            for id in targets.chain(node.flows.iter_mut().map(|flow| &mut flow.source)) {
                *id = copies.get(&solver.find(*id)).copied().unwrap_or(*id);
            }
            if let Kind::Heap(size) = node.kind {
                node.kind = caller.heap(size.substitute(&call.sizes));
            }
            let copy = solver.add_node(node);
            self.built.clonings.push(Cloning {
                original,
                copy,
                returns_to,
            });
        }
        copies
    }
}
