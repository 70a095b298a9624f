//! Follows paths through code, each with a state of the caller's.
//!
//! The caller says where each path goes on. An instruction is visited once for each *key* of the
//! states that reach it, with the first of them to be taken from the queue.

use std::collections::VecDeque;

use iced_x86::{Decoder, DecoderOptions, Instruction, InstructionInfoFactory};
use rustc_hash::FxHashMap;

use super::effects::{Control, Effects};

/// Most walks visit fewer instructions, and then allocate once.
const SHORT_WALK: usize = 48;

/// Code, in a file or in memory.
pub trait Text {
    /// Copies the bytes at `address`, and says how many there are.
    fn read(&self, address: u64, bytes: &mut [u8; 15]) -> usize;
}

/// The instruction at `address`, and its bytes. An invalid one has no length.
pub fn decode(text: &(impl Text + ?Sized), address: u64) -> (Instruction, [u8; 15]) {
    let mut bytes = [0; 15];
    let len = text.read(address, &mut bytes);
    let mut instruction =
        Decoder::with_ip(64, &bytes[..len], address, DecoderOptions::NONE).decode();
    if instruction.is_invalid() {
        instruction.set_len(0);
        instruction.set_ip(address);
    }
    (instruction, bytes)
}

/// An instruction that a walk has reached.
pub struct Step {
    pub instruction: Instruction,
    pub bytes: [u8; 15],
    pub effects: Effects,
}

impl Step {
    /// Where it goes on in its function: the following instruction first, then a jump's target.
    pub fn successors(&self) -> impl DoubleEndedIterator<Item = u64> {
        use Control::{Branch, Call, Jump, Next};
        let (control, it) = (self.effects.control, &self.instruction);
        let next = matches!(control, Next | Branch | Call).then(|| it.next_ip());
        let target = matches!(control, Jump | Branch).then(|| it.near_branch_target());
        next.into_iter().chain(target)
    }
}

pub struct Walk<S> {
    key: fn(&S) -> usize,
    /// Each address and key is numbered when a path is first sent there.
    numbers: FxHashMap<(u64, usize), usize>,
    visited: Vec<bool>,
    paths: VecDeque<(usize, u64, S)>,
    factory: InstructionInfoFactory,
    /// How many instructions have been visited.
    pub steps: usize,
}

impl<S> Walk<S> {
    pub fn new(key: fn(&S) -> usize) -> Self {
        Self {
            key,
            numbers: FxHashMap::with_capacity_and_hasher(SHORT_WALK, Default::default()),
            visited: Vec::with_capacity(SHORT_WALK),
            paths: VecDeque::new(),
            factory: InstructionInfoFactory::new(),
            steps: 0,
        }
    }

    fn number(&mut self, address: u64, state: &S) -> usize {
        let place = self.numbers.entry((address, (self.key)(state)));
        *place.or_insert_with(|| {
            self.visited.push(false);
            self.visited.len() - 1
        })
    }

    /// Goes to `address` after every other path, and returns its number. A walk that only does
    /// this visits in the order of those numbers.
    pub fn later(&mut self, address: u64, state: S) -> usize {
        let number = self.number(address, &state);
        self.paths.push_back((number, address, state));
        number
    }

    /// Goes to `address` before any other path.
    pub fn first(&mut self, address: u64, state: S) {
        let number = self.number(address, &state);
        self.paths.push_front((number, address, state));
    }

    #[inline]
    pub fn step(&mut self, text: &(impl Text + ?Sized)) -> Option<(Step, S)> {
        while std::mem::replace(&mut self.visited[self.paths.front()?.0], true) {
            self.paths.pop_front();
        }
        let (_, address, state) = self.paths.pop_front()?;
        self.steps += 1;
        let (instruction, bytes) = decode(text, address);
        let step = Step {
            effects: Effects::of(&instruction, &mut self.factory),
            instruction,
            bytes,
        };
        Some((step, state))
    }
}
