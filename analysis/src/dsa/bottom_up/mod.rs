//! The bottom-up phase: builds each function's graph with its callees' graphs cloned in.
//!
//! A call clones what the callee's arguments and results reach, heap objects included, so two lists
//! built by one function are two nodes. Functions that call each other share one graph instead.

mod calls;

use lifter::ssa::ARGUMENTS;
use petgraph::graph::{DiGraph, NodeIndex};
use rustc_hash::FxHashMap;

use super::allocators::Wrappers;
use super::makers::Makers;
use super::size::Size;
use super::solver::{DATA, FOREIGN, Field, Flow, Id, Kind, Solver};
use super::summary::{Access, Local, Pointer, Root, Summary, Target};
use super::unit::Unit;
use super::uses::Uses;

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
        // A component is live as a whole, or not at all.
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
            _ => self.new_class_of(scope, pointer),
        }
    }

    /// A new class that the pointer flows into.
    fn new_class_of(&mut self, scope: &Scope, pointer: Pointer) -> Id {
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
            Root::Frame if !access.uses.any(Uses::READ) => self.new_class_of(scope, value),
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
}
