//! What a call adds to its function's graph: a new object, and the callee's own graph or a clone of that.

use lifter::model::pointers;
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Builder, Cloning, Scope, Site};
use crate::dsa::allocators::{Allocator, Wrappers};
use crate::dsa::solver::{Field, Flow, Id, Kind};
use crate::dsa::summary::{Call, Pointer, Results, Root, Target, UNTRACEABLE};
use crate::dsa::uses::Uses;

/// A callee's graph with more nodes or fields than these is shared among its callers, which bounds
/// the cost of a call.
const MAX_CLONED_NODES: usize = 64;
const MAX_CLONED_FIELDS: usize = 256;

impl Builder<'_, '_> {
    /// `made` is the function's object, if it is a maker and this call gives it that.
    pub(super) fn call(&mut self, function: usize, call: &Call, made: Option<Id>) {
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

    /// A maker's object cannot be cloned if it is recursive or shared, so then the call gets a new one.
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
