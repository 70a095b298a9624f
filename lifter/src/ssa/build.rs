//! Builds SSA from reads and writes of variables.
//!
//! Reading a variable that the block has not written makes a phi. When all blocks are done, the
//! phis get their operands, which makes more phis in the predecessors; then the phis with only one
//! distinct operand are removed, and the values that nothing needs. This is Braun and others'
//! construction with work lists in place of recursion, so the stack stays shallow.

use iced_x86::Register;

use crate::functions::cfg::Cfg;
use crate::ssa::{Block, Function, Inst, Op, Value, Variable};

const FLAGS: usize = 16;
const LANES: usize = FLAGS + 1;
const SLOTS: usize = LANES + 16 * 4;
const UNSET: Value = Value(u32::MAX);

pub(crate) struct Builder<'a> {
    function: Function<'a>,
    /// The block of each value.
    homes: Vec<u32>,
    slots: Vec<i32>,
    /// For each block, the latest value of each variable.
    latest: Vec<Value>,
    unfilled_phis: Vec<Value>,
    pub block: u32,
    pub at: u64,
}

impl<'a> Builder<'a> {
    pub fn new(entry: u64, cfg: &Cfg<'a>, slots: Vec<i32>) -> Self {
        let empty = |block: &crate::functions::cfg::Block<'a>| Block {
            code: block.code.clone(),
            insts: 0..0,
            exit: block.exit,
            exit_operands: Vec::new(),
            predecessors: Vec::new(),
            successors: block.successors.clone(),
        };
        let mut blocks: Vec<Block> = cfg.blocks.iter().map(empty).collect();
        for (block, index) in cfg.blocks.iter().zip(0..) {
            for &successor in &block.successors {
                blocks[successor as usize].predecessors.push(index);
            }
        }
        Builder {
            latest: vec![UNSET; blocks.len() * (SLOTS + slots.len())],
            function: Function {
                entry,
                blocks,
                insts: Vec::new(),
                operands: Vec::new(),
            },
            homes: Vec::new(),
            slots,
            unfilled_phis: Vec::new(),
            block: 0,
            at: entry,
        }
    }

    /// The variable for the stack slot at `offset`, if it has one.
    pub fn slot(&self, offset: i32) -> Option<Variable> {
        (self.slots.binary_search(&offset).ok()).map(|_| Variable::Slot(offset))
    }

    fn position(&self, block: u32, variable: Variable) -> usize {
        let within = match variable {
            Variable::Register(register) => register as usize - Register::RAX as usize,
            Variable::Flags => FLAGS,
            Variable::Lane { register, lane } => LANES + usize::from(register * 4 + lane),
            Variable::Slot(offset) => SLOTS + self.slots.partition_point(|&it| it < offset),
        };
        block as usize * (SLOTS + self.slots.len()) + within
    }

    pub fn inst(&self, value: Value) -> &Inst<'a> {
        &self.function[value]
    }

    pub fn push(&mut self, op: Op<'a>, size: u8, operands: &[Value]) -> Value {
        let start = self.function.operands.len() as u32;
        self.function.operands.extend(operands);
        let operands = start..start + operands.len() as u32;
        self.function.insts.push(Inst {
            op,
            size,
            at: self.at,
            operands,
        });
        self.homes.push(self.block);
        Value(self.homes.len() as u32 - 1)
    }

    pub fn write(&mut self, variable: Variable, value: Value) {
        let position = self.position(self.block, variable);
        self.latest[position] = value;
    }

    pub fn read(&mut self, variable: Variable) -> Value {
        // A block with one predecessor needs no phi, and that predecessor is already translated.
        let mut home = self.block;
        while self.latest[self.position(home, variable)] == UNSET
            && let [only] = self.function.blocks[home as usize].predecessors[..]
        {
            home = only;
        }
        let mut value = self.latest[self.position(home, variable)];
        if value == UNSET {
            let op = if home == 0 { Op::Entry } else { Op::Phi };
            value = self.push(op(variable), 8, &[]);
            self.homes[value.index()] = home;
            self.function.insts[value.index()].at = self.function.blocks[home as usize].code.start;
            self.unfilled_phis.extend((home != 0).then_some(value));
        }
        let mut block = self.block;
        loop {
            let position = self.position(block, variable);
            self.latest[position] = value;
            if block == home {
                return value;
            }
            block = self.function.blocks[block as usize].predecessors[0];
        }
    }

    pub fn exit_with(&mut self, operands: Vec<Value>) {
        self.function.blocks[self.block as usize].exit_operands = operands;
    }

    pub fn finish(mut self) -> Function<'a> {
        let phis = self.fill_phis();
        self.remove_trivial(phis);
        let live = self.live_values();
        self.renumber(&live)
    }

    fn fill_phis(&mut self) -> Vec<Value> {
        let mut phis = Vec::new();
        while let Some(phi) = self.unfilled_phis.pop() {
            let Op::Phi(variable) = self.function[phi].op else {
                continue;
            };
            let home = self.homes[phi.index()] as usize;
            // Reads make only operand-less values, so this phi's operands stay contiguous.
            let start = self.function.operands.len() as u32;
            for position in 0..self.function.blocks[home].predecessors.len() {
                self.block = self.function.blocks[home].predecessors[position];
                let operand = self.read(variable);
                self.function.operands.push(operand);
            }
            self.function.insts[phi.index()].operands = start..self.function.operands.len() as u32;
            phis.push(phi);
        }
        phis
    }

    fn remove_trivial(&mut self, mut phis: Vec<Value>) {
        let mut replacement: Vec<Value> = self.function.values().collect();
        // In block order, one pass settles all but the phis of nested loops.
        phis.sort_by_key(|phi| self.homes[phi.index()]);
        loop {
            let before = phis.len();
            phis.retain(|&phi| {
                let operands = self.function.operands_of(phi).iter();
                let mut others = operands
                    .map(|&operand| resolve(&mut replacement, operand))
                    .filter(|&operand| operand != phi);
                match others.next() {
                    Some(first) if others.all(|other| other == first) => {
                        replacement[phi.index()] = first;
                        false
                    }
                    _ => true,
                }
            });
            if phis.len() == before {
                break;
            }
        }
        let blocks = self.function.blocks.iter_mut();
        let exits = blocks.flat_map(|it| &mut it.exit_operands);
        for operand in self.function.operands.iter_mut().chain(exits) {
            *operand = resolve(&mut replacement, *operand);
        }
    }

    fn live_values(&self) -> Vec<Value> {
        let function = &self.function;
        let exits = function.blocks.iter().flat_map(|it| &it.exit_operands);
        let effects = function.values().filter(|&it| function[it].op.has_effect());
        let mut pending: Vec<Value> = effects.chain(exits.copied()).collect();
        let mut live = vec![false; function.insts.len()];
        while let Some(value) = pending.pop() {
            if !std::mem::replace(&mut live[value.index()], true) {
                pending.extend(function.operands_of(value));
            }
        }
        let mut order: Vec<Value> = function.values().filter(|it| live[it.index()]).collect();
        let is_phi = |it: Value| matches!(function[it].op, Op::Phi(_));
        order.sort_by_key(|&it| (self.homes[it.index()], !is_phi(it)));
        order
    }

    fn renumber(mut self, order: &[Value]) -> Function<'a> {
        let mut renamed = vec![UNSET; self.function.insts.len()];
        for (old, new) in order.iter().zip(0..) {
            renamed[old.index()] = Value(new);
        }
        let mut insts = Vec::with_capacity(order.len());
        let mut operands = Vec::new();
        let mut rest = order.iter().peekable();
        let mut blocks = std::mem::take(&mut self.function.blocks);
        for (block, index) in blocks.iter_mut().zip(0..) {
            let first = insts.len() as u32;
            while let Some(&old) = rest.next_if(|it| self.homes[it.index()] == index) {
                let start = operands.len() as u32;
                let old_operands = self.function.operands_of(old);
                operands.extend(old_operands.iter().map(|it| renamed[it.index()]));
                insts.push(Inst {
                    operands: start..operands.len() as u32,
                    ..self.function[old].clone()
                });
            }
            block.insts = first..insts.len() as u32;
            for operand in &mut block.exit_operands {
                *operand = renamed[operand.index()];
            }
        }
        Function {
            entry: self.function.entry,
            blocks,
            insts,
            operands,
        }
    }
}

fn resolve(replacement: &mut [Value], mut value: Value) -> Value {
    while replacement[value.index()] != value {
        replacement[value.index()] = replacement[replacement[value.index()].index()];
        value = replacement[value.index()];
    }
    value
}
