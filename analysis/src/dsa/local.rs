//! The local phase: what one function does with pointers, whoever calls it.
//!
//! Each value that is used as a pointer gets a *local*, which the bottom-up phase turns into a class
//! of the graph. Calls to modelled library functions become the accesses that they make.

use lifter::Program;
use lifter::cfg::{Callee, Exit};
use lifter::ssa::{self, ARGUMENTS, Class, Function, Op, Value, Variable};
use rustc_hash::FxHashMap;

use super::models::{self, Model, Returns};
use super::size::Size;
use super::solver::Uses;
use super::term::{Base, Term, Terms};

/// A copy of up to this many bytes is followed word by word, as a copy of a structure.
const STRUCTURE_BYTES: i64 = 512;
/// Sizes are looked for in this many arguments.
const SIZE_ARGUMENTS: usize = 4;
/// Imports get made-up addresses from here, so that they are function pointers like any other.
const IMPORTS: i64 = 1 << 60;

pub type Local = u32;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Root {
    Local(Local),
    Frame,
    Data,
    /// Memory that a library or the kernel made.
    Foreign,
}

/// `root + offset + n * stride`.
#[derive(Clone, Copy)]
pub struct Pointer {
    pub root: Root,
    pub offset: i64,
    pub stride: u32,
}

pub struct Access {
    pub address: Pointer,
    /// 0 for a use of the address that touches no particular bytes.
    pub size: u8,
    pub uses: Uses,
    /// The pointer that is loaded or stored.
    pub value: Option<Pointer>,
    pub at: u64,
    /// Whether `address` is the start of the memory operand of the instruction at `at`.
    pub is_operand: bool,
}

/// The local can hold `source`.
pub struct Flow {
    pub local: Local,
    pub source: Pointer,
    /// Whether the source is known to be the pointer, and not what is added to one.
    pub sure: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Target<'a> {
    /// A position in [`Unit::functions`].
    Function(usize),
    Import(&'a str),
}

pub struct Call<'a> {
    pub at: u64,
    /// `None` for a tail call.
    pub returns_to: Option<u64>,
    /// For an indirect call, the targets found so far.
    pub targets: Vec<Target<'a>>,
    pub through: Option<Pointer>,
    pub arguments: Vec<(u8, Pointer)>,
    /// How many of the arguments are taken to reach unknown code, if the callee is unknown.
    pub prepared: u8,
    pub sizes: [Size; SIZE_ARGUMENTS],
    pub results: [Option<Local>; 2],
}

#[derive(Default)]
pub struct Facts<'a> {
    pub entry: u64,
    pub locals: u32,
    pub formals: [Option<Local>; ARGUMENTS],
    pub returns: [Option<Local>; 2],
    pub flows: Vec<Flow>,
    pub accesses: Vec<Access>,
    pub calls: Vec<Call<'a>>,
}

/// The facts of all of a file's functions.
pub struct Unit<'p, 'a> {
    pub program: &'p Program<'a>,
    pub functions: Vec<Facts<'a>>,
    entries: Vec<u64>,
    imports: Vec<&'a str>,
}

impl<'p, 'a> Unit<'p, 'a> {
    pub fn new(program: &'p Program<'a>) -> Self {
        let imports = program
            .image()
            .imports()
            .collect::<std::collections::BTreeSet<_>>();
        Unit {
            program,
            functions: Vec::new(),
            entries: program.functions().collect(),
            imports: imports.into_iter().collect(),
        }
    }

    /// Functions must be added in address order.
    pub fn add(&mut self, function: &Function<'a>) {
        let extractor = Extractor {
            unit: self,
            function,
            terms: Terms::new(function, self.program.image()),
            facts: Facts {
                entry: function.entry,
                ..Facts::default()
            },
            locals: FxHashMap::default(),
            undefined: Vec::new(),
            at: function.entry,
        };
        let facts = extractor.run();
        self.functions.push(facts);
    }

    pub fn import_address(&self, name: &str) -> i64 {
        IMPORTS + self.imports.partition_point(|&it| it < name) as i64
    }

    pub fn is_code(&self, address: i64) -> bool {
        address >= IMPORTS || self.program.image().is_code(address as u64)
    }

    /// What runs when this address, real or made up, is called.
    pub fn target_at(&self, address: i64) -> Option<Target<'a>> {
        match usize::try_from(address.wrapping_sub(IMPORTS)) {
            Ok(position) => self.imports.get(position).map(|name| Target::Import(name)),
            Err(_) => self.target(self.program.callee_at(address as u64)),
        }
    }

    fn target(&self, callee: Callee<'a>) -> Option<Target<'a>> {
        let name = self.program.name(callee);
        match callee {
            // A file's own `malloc` is still the allocator.
            Callee::Function(entry)
                if !matches!(name.and_then(models::model), Some(Model::Allocate(_))) =>
            {
                self.entries
                    .binary_search(&entry)
                    .ok()
                    .map(Target::Function)
            }
            _ => name.map(Target::Import),
        }
    }
}

impl Pointer {
    pub fn to(root: Root) -> Pointer {
        Pointer {
            root,
            offset: 0,
            stride: 0,
        }
    }

    fn shifted(self, by: i64) -> Pointer {
        Pointer {
            offset: self.offset.wrapping_add(by),
            ..self
        }
    }

    fn strided(self, stride: u32) -> Pointer {
        Pointer {
            stride: super::gcd(self.stride.into(), stride.into()) as u32,
            ..self
        }
    }
}

struct Extractor<'u, 'a> {
    unit: &'u Unit<'u, 'a>,
    function: &'u Function<'a>,
    terms: Terms<'u, 'a>,
    facts: Facts<'a>,
    locals: FxHashMap<Value, Local>,
    /// Values that have a local, but not yet the flows into it.
    undefined: Vec<(Value, Local)>,
    at: u64,
}

impl<'a> Extractor<'_, 'a> {
    /// Uses are visited first, so that only values with a use as a pointer get a local.
    fn run(mut self) -> Facts<'a> {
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
        for value in function.values() {
            let (inst, operands) = (&function[value], function.operands_of(value));
            self.at = inst.at;
            match inst.op {
                Op::Load(access) => {
                    loads.extend(self.load(value, access).map(|position| (value, position)))
                }
                Op::Store(access) => self.store(value, access),
                Op::Copy | Op::Fill => {
                    let bytes = function
                        .constant(operands[2])
                        .map(|it| it.wrapping_mul(inst.size.into()));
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
            self.facts.accesses[position].value = self
                .locals
                .get(&value)
                .map(|&it| Pointer::to(Root::Local(it)));
        }
        for (results, position) in calls {
            let locals = results.map(|result| self.locals.get(&result?).copied());
            let call = &mut self.facts.calls[position];
            call.results = [0, 1].map(|it| call.results[it].or(locals[it]));
        }
        self.facts
    }

    fn fresh(&mut self) -> Local {
        self.facts.locals += 1;
        self.facts.locals - 1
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
                Op::Import(name) if term.offset == 0 => {
                    (Root::Data, self.unit.import_address(name))
                }
                _ => (Root::Foreign, 0),
            },
        };
        Some(Pointer {
            root,
            offset,
            stride: term.stride,
        })
    }

    fn pointer(&mut self, value: Value) -> Option<Pointer> {
        self.resolve(self.terms.of(value))
    }

    fn flow(&mut self, local: Local, source: Option<Pointer>) {
        self.facts.flows.extend(source.map(|source| Flow {
            local,
            source,
            sure: true,
        }));
    }

    /// Adds the flows into a value that is its own base.
    fn define(&mut self, value: Value, local: Local) {
        let operands = self.function.operands_of(value);
        match self.function[value].op {
            Op::Entry(variable) => {
                if let Some(position) = variable.argument() {
                    self.facts.formals[position] = Some(local);
                }
            }
            Op::Phi(_) | Op::Select => {
                for &choice in self.terms.choices(value) {
                    let source = self.pointer(choice);
                    self.flow(local, source);
                }
            }
            Op::Add => {
                for (pointer, integer) in [(0, 1), (1, 0)] {
                    let sum = self
                        .terms
                        .of(operands[pointer])
                        .plus(self.terms.of(operands[integer]).as_integer());
                    let source = self.resolve(sum);
                    self.facts.flows.extend(source.map(|source| Flow {
                        local,
                        source,
                        sure: false,
                    }));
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
                let Some(source) = self.pointer(value) else {
                    continue;
                };
                let local = self.facts.returns[position].unwrap_or_else(|| self.fresh());
                self.facts.returns[position] = Some(local);
                self.flow(local, Some(source));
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
        let access = Access {
            address,
            size,
            uses: uses | Uses::SURE | Uses::OWN,
            value,
            at: self.at,
            is_operand: false,
        };
        self.facts.accesses.push(access);
        self.facts.accesses.last_mut().expect("it was just pushed")
    }

    fn load(&mut self, load: Value, access: ssa::Access) -> Option<usize> {
        let address = self.pointer(self.function.operands_of(load)[0])?;
        let usage = self.terms.usage(load);
        let uses = Uses::READ
            | Uses::EXACT_READ.when(access.class != Class::Vector)
            | Uses::FLOAT.when(access.class == Class::Float || usage.float)
            | Uses::ADDRESS.when(usage.address)
            | Uses::INTEGER.when(usage.integer && !usage.address);
        let address = address.shifted(access.lane_offset.into());
        self.access(address, self.function[load].size, uses, None)
            .is_operand = access.lane_offset == 0;
        Some(self.facts.accesses.len() - 1)
    }

    fn store(&mut self, store: Value, access: ssa::Access) {
        let (size, operands) = (self.function[store].size, self.function.operands_of(store));
        let Some(address) = self.pointer(operands[0]) else {
            return;
        };
        let term = self.terms.of(operands[1]);
        let value = if size == 8 { self.resolve(term) } else { None };
        let is_constant = term.base == Base::None && term.stride == 0;
        let is_float = matches!(
            self.function[operands[1]].op,
            Op::Opaque { float: true, .. }
        );
        let is_computed = access.class == Class::Integer && value.is_none() && !is_constant;
        let is_address = match term.base {
            // What a call returns may be a new node, even in a union with a number.
            Base::Value(base) => {
                self.terms.usage(base).address || matches!(self.function[base].op, Op::Result(_))
            }
            base => base != Base::None,
        };
        // Compilers merge stores of constants, so their size says nothing about the fields.
        let is_exact = access.class != Class::Vector && !is_constant;
        let uses = Uses::CLEAR
            | Uses::WRITE.when(!term.is_zero())
            | Uses::EXACT_WRITE.when(is_exact)
            | Uses::FLOAT.when(
                !is_constant
                    && (access.class == Class::Float || is_float && access.class == Class::Vector),
            )
            | Uses::ADDRESS.when(is_address)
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
        let source = if copies {
            self.pointer(operands[1])
        } else {
            None
        };
        let clears = !copies && self.terms.of(operands[1]).is_zero();
        let written = Uses::CLEAR | Uses::WRITE.when(!clears);
        let (length, stride, bulk) = match bytes {
            _ if clears => (1, 0, Uses::NONE),
            Some(bytes @ 0..=STRUCTURE_BYTES) => (bytes, 0, Uses::NONE),
            _ => (8, 8, Uses::BULK),
        };
        for offset in (0..length).step_by(8) {
            let size = (length - offset).min(8) as u8;
            let value = (copies && size == 8).then(|| Pointer::to(Root::Local(self.fresh())));
            for (pointer, uses) in [(source, Uses::READ), (destination, written)] {
                let Some(pointer) = pointer else { continue };
                let address = pointer.shifted(offset).strided(stride);
                self.access(address, size, uses | bulk, value);
            }
        }
        for pointer in [source, destination]
            .into_iter()
            .flatten()
            .filter(|_| is_inline)
        {
            self.access(pointer, 0, Uses::NONE, None).is_operand = true;
        }
    }

    /// Returns the call's position in the facts, unless a model stands in for it.
    fn call(
        &mut self,
        call: ssa::Call<'a>,
        operands: &[Value],
        result: Option<Value>,
    ) -> Option<usize> {
        let mut through = operands.get(ARGUMENTS).and_then(|&it| self.pointer(it));
        let target = match through.take_if(|it| it.root == Root::Data && it.stride == 0) {
            Some(constant) => self.unit.target_at(constant.offset),
            None => self.unit.target(call.callee),
        };
        let model = match target {
            Some(Target::Import(name)) => models::model(name),
            _ => None,
        };
        let mut results = [None; 2];
        match model {
            None | Some(Model::Allocate(_)) => {}
            Some(Model::AllocateInto(_)) => {
                results[0] = Some(self.fresh());
                self.store_through(
                    operands[0],
                    results[0].map(|it| Pointer::to(Root::Local(it))),
                );
            }
            Some(model) => {
                self.apply(model, operands, result);
                return None;
            }
        }
        let is_hook = operands.get(ARGUMENTS).is_some_and(|&it| self.is_hook(it));
        let mut arguments = Vec::new();
        for (position, &operand) in (0..).zip(&operands[..ARGUMENTS]) {
            if position != 2 || !self.is_leftover(operand) {
                arguments.extend(self.pointer(operand).map(|pointer| (position, pointer)));
            }
        }
        self.facts.calls.push(Call {
            at: self.at,
            returns_to: (call.length != 0).then(|| self.at + u64::from(call.length)),
            targets: target.into_iter().collect(),
            through,
            arguments,
            prepared: if is_hook { 0 } else { call.prepared.max(1) },
            sizes: std::array::from_fn(|position| Size::of(self.function, operands[position])),
            results,
        });
        Some(self.facts.calls.len() - 1)
    }

    /// Whether a call's target is read from a global that starts out null. If nothing in the file
    /// sets such a hook, it is taken to stay unset.
    fn is_hook(&self, target: Value) -> bool {
        matches!(self.function[target].op, Op::Load(_)) && {
            let slot = self.terms.of(self.function.operands_of(target)[0]);
            slot.base == Base::Data
                && self
                    .unit
                    .program
                    .image()
                    .pointer_at(slot.offset as u64)
                    .is_none()
        }
    }

    /// A call that the library makes, from a stack depth that the analysis cannot know.
    fn call_back(&mut self, function: Value, arguments: &[Option<Pointer>]) {
        let mut through = self.pointer(function);
        let constant = through.take_if(|it| it.root == Root::Data && it.stride == 0);
        self.facts.calls.push(Call {
            at: self.at,
            returns_to: Some(UNTRACEABLE),
            targets: constant
                .and_then(|it| self.unit.target_at(it.offset))
                .into_iter()
                .collect(),
            through,
            arguments: (0..)
                .zip(arguments)
                .filter_map(|(position, it)| Some((position, (*it)?)))
                .collect(),
            prepared: arguments.len() as u8,
            sizes: [Size::UNKNOWN; SIZE_ARGUMENTS],
            results: [None; 2],
        });
    }

    fn store_through(&mut self, address: Value, value: Option<Pointer>) {
        if let Some(address) = self.pointer(address) {
            self.access(address, 8, Uses::CLEAR | Uses::WRITE, value);
        }
    }

    fn apply(&mut self, model: Model, operands: &[Value], result: Option<Value>) {
        let returned = match model {
            Model::Allocate(_) | Model::AllocateInto(_) => None,
            Model::Uses(arguments, returns) => {
                for (letter, &operand) in arguments.chars().zip(operands) {
                    self.use_argument(letter, operand, operands[0]);
                }
                match returns {
                    Returns::Nothing => None,
                    Returns::First => self.pointer(operands[0]),
                    Returns::IntoFirst => self.pointer(operands[0]).map(|it| it.strided(1)),
                    Returns::Foreign => Some(Pointer::to(Root::Foreign)),
                }
            }
            Model::Copy | Model::Fill => {
                let bytes = Size::of(self.function, operands[2])
                    .fixed()
                    .map(|it| it as i64);
                self.block_move(matches!(model, Model::Copy), operands, bytes, false);
                self.pointer(operands[0])
            }
            Model::Compare { array, function } => {
                let size = Size::of(self.function, operands[function - 1])
                    .fixed()
                    .unwrap_or(1);
                let element = self
                    .pointer(operands[array])
                    .map(|it| it.strided(size as u32));
                // `bsearch` passes its key first, and `qsort` another element.
                let first = if array == 0 {
                    element
                } else {
                    self.pointer(operands[0])
                };
                self.call_back(operands[function], &[first, element]);
                element
            }
            Model::Spawn => {
                let argument = self.pointer(operands[3]);
                self.call_back(operands[2], &[argument]);
                None
            }
            Model::Links { arguments, offsets } => Some(self.link(operands, arguments, offsets)),
        };
        if let (Some(result), Some(_)) = (result, returned) {
            let local = self.local(result);
            self.flow(local, returned);
        }
    }

    fn use_argument(&mut self, letter: char, operand: Value, first: Value) {
        let Some(pointer) = self.pointer(operand) else {
            return;
        };
        let (read, write) = (Uses::READ | Uses::BULK, Uses::WRITE | Uses::BULK);
        match letter {
            'r' => _ = self.access(pointer.strided(1), 1, read, None),
            'w' => _ = self.access(pointer.strided(1), 1, write, None),
            'k' => _ = self.access(pointer, 0, Uses::KERNEL, None),
            'p' => _ = self.access(pointer, 0, Uses::NONE, None),
            'o' => self.store_through(operand, Some(Pointer::to(Root::Foreign))),
            'e' => {
                let end = self.pointer(first).map(|it| it.strided(1));
                self.store_through(operand, end);
            }
            // A pointer to the text, its length, and 16 bytes for short text.
            's' => {
                self.store_through(operand, Some(Pointer::to(Root::Foreign)));
                for offset in [8, 16, 24] {
                    let uses = Uses::READ | Uses::WRITE | Uses::TEXT.when(offset > 8);
                    self.access(pointer.shifted(offset), 8, uses, None);
                }
            }
            _ => {}
        }
    }

    fn link(&mut self, operands: &[Value], arguments: &[usize], offsets: &[i64]) -> Pointer {
        let local = self.fresh();
        let nodes = Pointer::to(Root::Local(local));
        for &argument in arguments {
            let source = self.pointer(operands[argument]);
            self.flow(local, source);
        }
        let uses = Uses::READ | Uses::WRITE | Uses::EXACT_WRITE;
        for &offset in offsets {
            self.access(nodes.shifted(offset), 8, uses, Some(nodes));
        }
        if offsets == models::TREE_LINKS {
            // The colour.
            self.access(nodes, 4, uses | Uses::INTEGER, None);
        }
        nodes
    }
}

/// Stands for the return address of a call that no path of return addresses can name.
pub const UNTRACEABLE: u64 = u64::MAX;
