//! The local phase: reduces a function's SSA to its [`Summary`].
//!
//! Each value that is used as a pointer gets a *local*, which the bottom-up phase turns into a class
//! of the graph.

mod calls;

use lifter::cfg::Exit;
use lifter::ssa::{self, Class, Function, Op, Value, Variable};
use lifter::{Image, Program};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::imports::Imports;
use super::summary::{Access, Flow, Local, Pointer, Root, Summary};
use super::term::{Base, Term, Terms};
use super::uses::Uses;
use super::view::{self, View};

/// A copy of up to this many bytes is followed word by word, as a copy of a structure.
const STRUCTURE_BYTES: i64 = 512;

/// The summary of each function of one file. It depends on nothing else, so it can be stored.
#[derive(Serialize, Deserialize)]
pub struct Summaries<'a>(pub(super) Vec<Summary<'a>>);

impl Summaries<'_> {
    /// `progress` hears how many functions are done.
    pub fn of(program: &Program, progress: &mut dyn FnMut(usize)) -> Self {
        let (image, imports) = (program.image(), &Imports::new(program.image().imports()));
        let summarize = |(done, entry)| {
            progress(done);
            let function = &(program.lift(entry)).expect("the program listed this function");
            let extractor = Extractor {
                image,
                imports,
                function,
                terms: Terms::new(function, image),
                summary: Summary {
                    entry,
                    ..Summary::default()
                },
                locals: FxHashMap::default(),
                undefined: Vec::new(),
                counts: Vec::new(),
                at: entry,
            };
            extractor.run()
        };
        Summaries(program.functions().enumerate().map(summarize).collect())
    }
}

struct Extractor<'u, 'a> {
    image: &'u Image<'a>,
    imports: &'u Imports<'a>,
    function: &'u Function<'a>,
    terms: Terms<'u, 'a>,
    summary: Summary<'static>,
    locals: FxHashMap<Value, Local>,
    /// Values that have a local, but not yet the flows into it.
    undefined: Vec<(Value, Local)>,
    /// What modelled functions return, if that is no pointer.
    counts: Vec<Value>,
    at: u64,
}

impl<'a> Extractor<'_, 'a> {
    /// Uses are visited first, so that only values with a use as a pointer get a local.
    fn run(mut self) -> Summary<'static> {
        let function = self.function;
        let mut loads = Vec::new();
        let mut calls = Vec::new();
        let mut results: FxHashMap<Value, [Option<Value>; 2]> = FxHashMap::default();
        for value in function.values() {
            if let Op::Result(Variable::Register(register)) = function[value].op {
                let slots = results.entry(function.operands_of(value)[0]).or_default();
                slots[usize::from(register != iced_x86::Register::RAX)] = Some(value);
            }
        }
        let mut starts = Vec::new();
        for value in function.values() {
            let (inst, operands) = (&function[value], function.operands_of(value));
            while (function.blocks.get(starts.len())).is_some_and(|it| it.insts.start <= value.0) {
                starts.push(self.summary.accesses.len());
            }
            self.at = inst.at;
            match inst.op {
                Op::Load(access) => {
                    loads.extend(self.load(value, access).map(|position| (value, position)))
                }
                Op::Store(access) => self.store(value, access),
                Op::Copy | Op::Fill => {
                    let count = function.constant(operands[2]);
                    let bytes = count.map(|it| it.wrapping_mul(inst.size.into()));
                    self.block_move(inst.op == Op::Copy, operands, bytes, true);
                }
                Op::Call(call) => {
                    let results = results.get(&value).copied().unwrap_or_default();
                    if let Some(position) = self.call(call, operands, results[0]) {
                        calls.push((results, position));
                    }
                }
                _ => {}
            }
        }
        self.returns();
        while let Some((value, local)) = self.undefined.pop() {
            self.define(value, local);
        }
        for (value, position) in loads {
            let local = self.locals.get(&value).copied();
            self.summary.accesses[position].value = local.map(Pointer::local);
        }
        for (results, position) in calls {
            let locals = results.map(|result| self.locals.get(&result?).copied());
            let call = &mut self.summary.calls[position];
            call.results = [0, 1].map(|it| call.results[it].or(locals[it]));
        }
        let counts = self.counts.iter().filter_map(|it| self.locals.get(it));
        self.summary.numbers.extend(counts);
        view::assign(function, &mut self.summary.accesses, &starts);
        self.summary
    }

    /// Zero may be a null pointer.
    fn is_number(&self, value: Value) -> bool {
        let term = self.terms.of(value);
        let is_set = !matches!(self.function[value].op, Op::Undefined | Op::Entry(_));
        term.base == Base::None && !term.is_zero() && is_set
    }

    fn fresh(&mut self) -> Local {
        self.summary.locals += 1;
        self.summary.locals - 1
    }

    fn local(&mut self, value: Value) -> Local {
        if let Some(&local) = self.locals.get(&value) {
            return local;
        }
        let local = self.fresh();
        self.locals.insert(value, local);
        self.undefined.push((value, local));
        local
    }

    fn resolve(&mut self, term: Term) -> Option<Pointer> {
        let (root, offset) = match term.base {
            Base::None => return None,
            Base::Value(value) => (Root::Local(self.local(value)), term.offset),
            Base::Frame => (Root::Frame, term.offset),
            Base::Data => (Root::Data, term.offset),
            Base::Import(value) => match self.function[value].op {
                Op::Import(name) if let Some(at) = self.imports.address(name, term.offset) => {
                    (Root::Data, at)
                }
                _ => (Root::Foreign, 0),
            },
        };
        Some(Pointer::at(root, offset).strided(term.stride))
    }

    fn pointer(&mut self, value: Value) -> Option<Pointer> {
        self.resolve(self.terms.of(value))
    }

    fn flow(&mut self, local: Local, source: Option<Pointer>, sure: bool) {
        self.summary.flows.extend(source.map(|source| Flow {
            local,
            source,
            sure,
        }));
    }

    /// Adds the flows into a value that is its own base.
    fn define(&mut self, value: Value, local: Local) {
        let operands = self.function.operands_of(value);
        if self.terms.usage(value).is_only(Uses::NUMBER) {
            self.summary.numbers.push(local);
        }
        match self.function[value].op {
            Op::Entry(variable) => {
                if let Some(position) = variable.argument() {
                    self.summary.formals[position] = Some(local);
                }
            }
            Op::Phi(_) | Op::Select => {
                for &choice in self.terms.choices(value) {
                    if self.is_number(choice) {
                        self.summary.numbers.push(local);
                    }
                    let source = self.pointer(choice);
                    self.flow(local, source, true);
                }
            }
            Op::Add => {
                let [left, right] = [0, 1].map(|it| self.terms.of(operands[it]));
                for (pointer, integer) in [(left, right), (right, left)] {
                    let source = self.resolve(pointer.plus(integer.as_integer()));
                    self.flow(local, source, false);
                }
            }
            _ => {}
        }
    }

    /// Whether the value is the `rdx` that a call left, which is rarely a result.
    fn is_leftover(&self, value: Value) -> bool {
        self.function[value].op == Op::Result(Variable::Register(iced_x86::Register::RDX))
    }

    fn returns(&mut self) {
        for block in &self.function.blocks {
            if !matches!(block.exit, Exit::Return | Exit::TailCall(_)) {
                continue;
            }
            for (position, &value) in block.exit_operands.iter().enumerate() {
                if position == 1 && block.exit == Exit::Return && self.is_leftover(value) {
                    continue;
                }
                let (source, is_number) =
                    (self.pointer(value), position == 0 && self.is_number(value));
                if source.is_none() && !is_number {
                    continue;
                }
                let local = self.summary.returns[position].unwrap_or_else(|| self.fresh());
                self.summary.returns[position] = Some(local);
                self.flow(local, source, true);
                self.summary.numbers.extend(is_number.then_some(local));
            }
        }
    }

    fn access(
        &mut self,
        address: Pointer,
        size: u8,
        uses: Uses,
        value: Option<Pointer>,
    ) -> &mut Access {
        self.summary.accesses.push_mut(Access {
            address,
            size,
            uses: uses | Uses::SURE,
            value,
            at: self.at,
            is_operand: false,
            view: View::ANY,
        })
    }

    fn load(&mut self, load: Value, access: ssa::Access) -> Option<usize> {
        let address = self.pointer(self.function.operands_of(load)[0])?;
        let usage = self.terms.usage(load);
        let uses = Uses::READ
            | Uses::EXACT_READ.when(access.class != Class::Vector)
            | Uses::FLOAT.when(access.class == Class::Float)
            | usage.without(Uses::INTEGER.when(usage.any(Uses::ADDRESS)));
        let address = address.shifted(access.lane_offset.into());
        self.access(address, self.function[load].size, uses, None)
            .is_operand = access.lane_offset == 0;
        Some(self.summary.accesses.len() - 1)
    }

    fn store(&mut self, store: Value, access: ssa::Access) {
        let (size, operands) = (self.function[store].size, self.function.operands_of(store));
        let Some(address) = self.pointer(operands[0]) else {
            return;
        };
        let term = self.terms.of(operands[1]);
        let value = if size == 8 { self.resolve(term) } else { None };
        let is_constant = term.base == Base::None && term.stride == 0;
        let is_float = match self.function[operands[1]].op {
            Op::Opaque { float: true, .. } => access.class != Class::Integer,
            _ => access.class == Class::Float,
        };
        let is_computed = access.class == Class::Integer
            && !is_constant
            && (size < 8 || self.is_number(operands[1]));
        let is_address = match term.base {
            // What a call returns may be a new node, even in a union with a number.
            Base::Value(base) if let Op::Result(_) = self.function[base].op => true,
            Base::Value(base) => self.terms.usage(base).any(Uses::ADDRESS),
            base => base != Base::None,
        };
        // Compilers merge stores of constants, so their size says nothing about the fields.
        let is_exact = access.class != Class::Vector && !is_constant;
        let uses = Uses::CLEAR
            | Uses::WRITE.when(!term.is_zero())
            | Uses::EXACT_WRITE.when(is_exact)
            | Uses::FLOAT.when(is_float && !is_constant)
            | Uses::ADDRESS.when(is_address)
            | Uses::COUNTED.when(
                self.is_number(operands[1])
                    || value.is_some_and(|it| it.stride != 0) && !is_address,
            )
            | Uses::INTEGER.when(is_computed || self.is_update(store));
        let address = address.shifted(access.lane_offset.into());
        self.access(address, size, uses, value).is_operand = access.lane_offset == 0;
    }

    /// Whether the store adds to what was just loaded from the same place, as a counter's does.
    fn is_update(&self, store: Value) -> bool {
        let function = self.function;
        let address = |access: Value| self.terms.of(function.operands_of(access)[0]);
        let stored = function.operands_of(store)[1];
        let is_old =
            |&it: &Value| matches!(function[it].op, Op::Load(_)) && address(it) == address(store);
        matches!(function[stored].op, Op::Add | Op::Sub)
            && function.operands_of(stored).iter().any(is_old)
    }

    /// A copy from `operands[1]`, or a fill with it, by a string instruction or by the library.
    fn block_move(
        &mut self,
        copies: bool,
        operands: &[Value],
        bytes: Option<i64>,
        is_inline: bool,
    ) {
        let destination = self.pointer(operands[0]);
        let source = copies.then(|| self.pointer(operands[1])).flatten();
        let clears = !copies && self.terms.of(operands[1]).is_zero();
        let written = Uses::CLEAR | Uses::WRITE.when(!clears);
        let (length, stride, bulk) = match bytes {
            _ if clears => (1, 0, Uses::NONE),
            Some(bytes @ 0..=STRUCTURE_BYTES) => (bytes, 0, Uses::NONE),
            _ => (8, 8, Uses::BULK),
        };
        for offset in (0..length).step_by(8) {
            let size = (length - offset).min(8) as u8;
            let value = (copies && size == 8).then(|| Pointer::local(self.fresh()));
            for (pointer, uses) in [(source, Uses::READ), (destination, written)] {
                let Some(pointer) = pointer else { continue };
                let address = pointer.shifted(offset).strided(stride);
                self.access(address, size, uses | bulk, value);
            }
        }
        if is_inline {
            for pointer in [source, destination].into_iter().flatten() {
                self.access(pointer, 0, Uses::NONE, None).is_operand = true;
            }
        }
    }
}
