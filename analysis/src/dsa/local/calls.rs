//! A function's calls. Those to modelled library functions become the accesses that they make.

use lifter::cfg::Callee;
use lifter::model::pointers::{self, Model, Returns};
use lifter::ssa::{self, ARGUMENTS, Op, Value};

use super::Extractor;
use crate::dsa::size::Size;
use crate::dsa::summary::{Call, Pointer, Root, SIZE_ARGUMENTS, UNTRACEABLE};
use crate::dsa::term::Base;
use crate::dsa::uses::Uses;

const FOREIGN: Pointer = Pointer::at(Root::Foreign, 0);

fn take_constant(pointer: &mut Option<Pointer>) -> Option<i64> {
    let constant = pointer.take_if(|it| it.base == Root::Data && it.stride == 0);
    constant.map(|it| it.offset)
}

impl<'a> Extractor<'_, 'a> {
    /// Returns the call's position in the summary, unless a model stands in for it.
    pub fn call(
        &mut self,
        call: ssa::Call<'a>,
        operands: &[Value],
        result: Option<Value>,
    ) -> Option<usize> {
        let mut through = operands.get(ARGUMENTS).and_then(|&it| self.pointer(it));
        let callee = match (take_constant(&mut through), call.callee) {
            (Some(constant), _) => Some(constant),
            (_, Callee::Function(entry)) => Some(entry as i64),
            (_, Callee::Import(name)) => self.imports.address(name, 0),
            (_, Callee::Indirect) => None,
        };
        let model = callee.and_then(|it| pointers::model(self.import_at(it)?));
        let mut results = [None; 2];
        match model {
            None | Some(Model::Allocate(_)) => {}
            Some(Model::AllocateInto(_)) => {
                results[0] = Some(self.fresh());
                self.store_through(operands[0], results[0].map(Pointer::local));
            }
            Some(model) => {
                self.apply(model, operands, result);
                return None;
            }
        }
        let hook = operands.get(ARGUMENTS).and_then(|&it| self.hook(it));
        let (mut arguments, mut numbers) = (Vec::new(), 0);
        for (position, &operand) in (0..).zip(&operands[..ARGUMENTS]) {
            numbers |= u16::from(self.is_number(operand)) << position;
            if position != 2 || !self.is_leftover(operand) {
                arguments.extend(self.pointer(operand).map(|pointer| (position, pointer)));
            }
        }
        self.summary.calls.push(Call {
            at: self.at,
            returns_to: (call.length != 0).then(|| self.at + u64::from(call.length)),
            callee,
            targets: Vec::new(),
            through,
            hook,
            arguments,
            numbers,
            prepared: call.prepared.max(1),
            sizes: std::array::from_fn(|position| Size::of(self.function, operands[position])),
            results,
        });
        Some(self.summary.calls.len() - 1)
    }

    /// The import that an address stands for, or is the stub of.
    fn import_at(&self, address: i64) -> Option<&'a str> {
        match Callee::at(self.image, address as u64) {
            Callee::Import(name) => Some(name),
            _ => Some(self.imports.at(address)?.0),
        }
    }

    /// The global that a call's target is read from.
    fn hook(&mut self, target: Value) -> Option<i64> {
        let Op::Load(_) = self.function[target].op else {
            return None;
        };
        let slot = self.terms.of(self.function.operands_of(target)[0]);
        let is_global = matches!(slot.base, Base::Data | Base::Import(_));
        take_constant(&mut is_global.then(|| self.resolve(slot))?)
    }

    /// A call that the library makes, from a stack depth that the analysis cannot know.
    fn call_back(&mut self, function: Value, arguments: &[Option<Pointer>]) {
        let mut through = self.pointer(function);
        let callee = take_constant(&mut through);
        let positions = (0..).zip(arguments.iter().copied());
        self.summary.calls.push(Call {
            at: self.at,
            returns_to: Some(UNTRACEABLE),
            callee,
            targets: Vec::new(),
            through,
            hook: None,
            arguments: positions.filter_map(|(at, it)| Some((at, it?))).collect(),
            numbers: 0,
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
        let constant = |argument: usize| Size::of(self.function, operands[argument]).fixed();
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
                    Returns::Foreign => Some(FOREIGN),
                }
            }
            Model::Copy | Model::Fill => {
                let bytes = constant(2).map(|it| it as i64);
                self.block_move(matches!(model, Model::Copy), operands, bytes, false);
                self.pointer(operands[0])
            }
            Model::Compare { array, function } => {
                let size = constant(function - 1).unwrap_or(1) as u32;
                let element = self.pointer(operands[array]).map(|it| it.strided(size));
                // `bsearch` passes its key first, and `qsort` another element.
                let first = match array {
                    0 => element,
                    _ => self.pointer(operands[0]),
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
        match (result, returned) {
            (Some(result), Some(_)) => {
                let local = self.local(result);
                self.flow(local, returned, true);
            }
            (Some(result), None) => self.counts.push(result),
            (None, _) => {}
        }
    }

    /// [`Model::Uses`] explains the letters.
    fn use_argument(&mut self, letter: char, operand: Value, first: Value) {
        let Some(pointer) = self.pointer(operand) else {
            return;
        };
        let (read, write) = (Uses::READ | Uses::BULK, Uses::WRITE | Uses::BULK);
        match letter {
            'r' => _ = self.access(pointer.strided(1), 1, read, None),
            'w' => _ = self.access(pointer.strided(1), 1, write, None),
            'k' => _ = self.access(pointer, 0, Uses::KERNEL, None),
            // glibc's `struct __pthread_mutex_s` ends in two links, which only robust ones use.
            'm' => {
                self.access(pointer, 0, Uses::KERNEL, None);
                for offset in (0..24).step_by(4) {
                    self.access(
                        pointer.shifted(offset),
                        4,
                        Uses::WRITE | Uses::EXACT_WRITE | Uses::INTEGER,
                        None,
                    );
                }
                for offset in [24, 32] {
                    self.access(pointer.shifted(offset), 8, Uses::CLEAR, None);
                }
            }
            'p' => _ = self.access(pointer, 0, Uses::NONE, None),
            'o' => self.store_through(operand, Some(FOREIGN)),
            'e' => {
                let end = self.pointer(first).map(|it| it.strided(1));
                self.store_through(operand, end);
            }
            // A pointer to the text, its length, and 16 bytes for short text.
            's' => {
                self.store_through(operand, Some(FOREIGN));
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
        let nodes = Pointer::local(local);
        for &argument in arguments {
            let source = self.pointer(operands[argument]);
            self.flow(local, source, true);
        }
        let uses = Uses::READ | Uses::WRITE | Uses::EXACT_WRITE;
        for &offset in offsets {
            self.access(nodes.shifted(offset), 8, uses, Some(nodes));
        }
        if offsets == pointers::TREE_LINKS {
            // The colour.
            self.access(nodes, 4, uses | Uses::INTEGER, None);
        }
        nodes
    }
}
