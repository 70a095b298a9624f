//! Walks a region's graph, emitting a version of each instruction for each state that reaches it.
//!
//! A loop is walked until its state repeats, which peels the first iteration: the tests and the
//! loads of `PoolBase` stay there. A failed test continues in versions of its own, which unswitches
//! the loop. [`crate::merging`] keeps the versions few.

use std::collections::VecDeque;

use dynasmrt::x64::X64Relocation;
use dynasmrt::{DynamicLabel, DynasmApi, DynasmLabelApi, VecAssembler};
use iced_x86::{ConditionCode, Encoder, IcedError, Instruction, InstructionInfoFactory};
use rustc_hash::FxHashMap;

use crate::branches::shorten;
use crate::calls::Results;
use crate::effects::{Control, Regs, each, number};
use crate::flow::{Flow, Node, NodeId};
use crate::merging::Trail;
use crate::prefetch::Outlook;
use crate::region::{Recovery, Region, Snapshot, Trap};
use crate::state::State;
use crate::{Compressed, Options, OutOfReach, Pass, PoolId, Program};

macro_rules! asm {
    ($emitter:expr; $($code:tt)*) => {{
        #[allow(unused_imports)]
        use dynasmrt::{DynasmApi, DynasmLabelApi};
        let assembler = &mut $emitter.assembler;
        #[allow(clippy::useless_conversion)]
        { dynasmrt::dynasm!(assembler; .arch x64; $($code)*); }
    }};
}
pub(crate) use asm;

/// Whether emission goes on to the following instruction, or the path has ended in a jump.
#[derive(Clone, Copy, PartialEq, Eq)]
#[must_use]
pub enum Path {
    Continues,
    Ended,
}

/// A path to emit later, and the circumstances that it starts in.
struct Deferred<'a> {
    label: DynamicLabel,
    node: NodeId,
    state: State,
    pinned: Regs,
    trail: Trail,
    emit: Box<dyn FnOnce(&mut Emitter<'a>) -> Path + 'a>,
}

pub struct Emitter<'a> {
    pub program: &'a dyn Program,
    pub flow: &'a Flow,
    pub options: &'a Options,
    pub assembler: VecAssembler<X64Relocation>,
    pub state: State,
    /// Registers that the current instruction or its translation is using.
    pub pinned: Regs,
    pub id: NodeId,
    pub tables: Vec<(DynamicLabel, Vec<u16>)>,
    /// The results that callers expect, and those that clones have had.
    pub results: Results,
    pub results_seen: Results,
    /// A clone calls the runtime. A signal's handler may run in there, and then the clone carries on
    /// with its caller's return address restored.
    pub clone_makes_requests: bool,
    pub outlooks: FxHashMap<u64, Outlook>,
    pub factory: InstructionInfoFactory,
    origin: u64,
    encoder: Encoder,
    out_of_reach: bool,
    pub in_cold: bool,
    pub trail: Trail,
    pub versions: Vec<Vec<(State, DynamicLabel)>>,
    hot: Vec<Deferred<'a>>,
    cold: VecDeque<Deferred<'a>>,
    snapshots: Vec<Snapshot>,
    recoveries: FxHashMap<Recovery, u16>,
    /// Where each jump to a version ends, and whether it is unconditional.
    pub jumps: Vec<(usize, bool)>,
    traps: Vec<(u32, Trap)>,
    generations: Vec<(PoolId, u32)>,
}

impl<'a> Emitter<'a> {
    pub fn new(
        program: &'a dyn Program,
        flow: &'a Flow,
        origin: u64,
        options: &'a Options,
        results: Results,
    ) -> Self {
        Self {
            program,
            flow,
            options,
            assembler: VecAssembler::new(origin as usize),
            state: State::default(),
            pinned: 0,
            id: 0,
            tables: Vec::new(),
            results,
            results_seen: Vec::new(),
            clone_makes_requests: false,
            outlooks: FxHashMap::default(),
            factory: InstructionInfoFactory::new(),
            jumps: Vec::new(),
            origin,
            encoder: Encoder::new(64),
            out_of_reach: false,
            in_cold: false,
            trail: Trail::default(),
            versions: vec![Vec::new(); flow.nodes.len()],
            hot: Vec::new(),
            cold: VecDeque::new(),
            snapshots: Vec::new(),
            recoveries: FxHashMap::default(),
            traps: Vec::new(),
            generations: Vec::new(),
        }
    }

    /// Returns where each entry is, and where the cold section starts.
    pub fn run(&mut self, entry_count: usize) -> (Vec<usize>, usize) {
        let mut entries = Vec::new();
        for entry in 0..entry_count {
            entries.push(self.offset());
            (self.state, self.trail) = Default::default();
            self.walk(entry);
            while let Some(path) = self.hot.pop() {
                self.resume(path);
            }
        }
        let cold = self.offset();
        self.in_cold = true;
        while let Some(path) = self.hot.pop().or_else(|| self.cold.pop_front()) {
            self.resume(path);
        }
        (entries, cold)
    }

    pub fn into_region(
        mut self,
        (entries, cold): (Vec<usize>, usize),
    ) -> Result<Region, OutOfReach> {
        let tables = self.offset();
        for (label, table) in std::mem::take(&mut self.tables) {
            self.assembler.dynamic_label(label);
            self.assembler
                .extend(table.into_iter().flat_map(u16::to_le_bytes));
        }
        let mut code = self
            .assembler
            .finalize()
            .ok()
            .filter(|_| !self.out_of_reach)
            .ok_or(OutOfReach)?;
        shorten(&mut code, &self.jumps);
        let mut recoveries: Vec<_> = self.recoveries.into_iter().collect();
        recoveries.sort_unstable_by_key(|&(_, position)| position);
        Ok(Region {
            code,
            cold,
            tables,
            entries,
            snapshots: self.snapshots,
            recoveries: recoveries
                .into_iter()
                .map(|(recovery, _)| recovery)
                .collect(),
            traps: self.traps,
            addresses: self.flow.nodes.iter().map(Node::address).collect(),
            generations: self.generations,
            makes_calls: self
                .flow
                .nodes
                .iter()
                .any(|node| node.effects.control == Control::Call && node.next.is_some()),
            checks_calls: self.flow.nodes.iter().any(|node| node.is_checked),
        })
    }

    pub fn node(&self) -> &'a Node {
        &self.flow.nodes[self.id]
    }

    /// The pool's current layout, which the region then depends on.
    pub fn compressed(&mut self, pool: PoolId) -> Option<Compressed<'a>> {
        let compressed = self.program.compressed(pool)?;
        if !self.generations.contains(&(pool, compressed.generation)) {
            self.generations.push((pool, compressed.generation));
        }
        Some(compressed)
    }

    pub fn offset(&self) -> usize {
        self.assembler.offset().0
    }

    pub fn label(&mut self) -> DynamicLabel {
        self.assembler.new_dynamic_label()
    }

    fn deferred(&mut self, emit: impl FnOnce(&mut Self) -> Path + 'a) -> Deferred<'a> {
        Deferred {
            label: self.label(),
            node: self.id,
            state: self.state,
            pinned: self.pinned,
            trail: Trail::default(),
            emit: Box::new(emit),
        }
    }

    /// A label in the cold section, where `emit` carries on from the present state.
    pub fn cold(&mut self, emit: impl FnOnce(&mut Self) -> Path + 'a) -> DynamicLabel {
        let path = self.deferred(emit);
        let label = path.label;
        self.cold.push_back(path);
        label
    }

    /// Like [`Self::cold`], for a path that is as likely as the present one.
    pub fn later(&mut self, emit: impl FnOnce(&mut Self) -> Path + 'a) -> DynamicLabel {
        let path = self.deferred(emit);
        let (label, trail) = (path.label, self.trail.clone());
        self.hot.push(Deferred { trail, ..path });
        label
    }

    fn resume(&mut self, path: Deferred<'a>) {
        self.assembler.dynamic_label(path.label);
        (self.id, self.state, self.pinned) = (path.node, path.state, path.pinned);
        self.trail = path.trail;
        if (path.emit)(self) == Path::Continues
            && let Some(next) = self.node().next
        {
            self.walk(next);
        }
    }

    /// Emits straight-line code from `id` until it joins a version or leaves the region.
    pub fn walk(&mut self, mut id: NodeId) {
        loop {
            (self.id, self.pinned) = (id, 0);
            let node = self.node();
            self.state.trim(node.before);
            if let Some((state, label)) = self.existing_version() {
                self.convert_to(&state);
                return self.jump_if(ConditionCode::None, label);
            }
            let label = self.label();
            self.assembler.dynamic_label(label);
            self.versions[id].push((self.state, label));
            self.trail.step(node, id, label);
            self.boundary();
            if self.is_done() {
                return self.leave();
            }
            let path = self.instruction();
            match node.next.or(node.target) {
                Some(next) if path == Path::Continues => id = next,
                _ => return,
            }
        }
    }

    /// Whether the original code would do as well from here.
    fn is_done(&self) -> bool {
        let node = self.node();
        let knows_a_base = each(node.before.bases).any(|reg| self.state.object_of(reg).is_some());
        // The last few instructions are cheaper to copy than to jump to, and may make indices dead.
        let worthwhile =
            node.before.touches || knows_a_base || node.clone.is_some() || node.before.epilogue;
        node.effects.control == Control::Stop
            || !worthwhile && !self.program.is_patched(node.address())
    }

    /// Goes to the current instruction's original.
    pub fn leave(&mut self) {
        self.settle();
        self.jump_out(self.node().address());
    }

    pub fn jump_out(&mut self, address: u64) {
        self.encode(Instruction::with_branch(
            iced_x86::Code::Jmp_rel32_64,
            address,
        ));
    }

    pub fn instruction(&mut self) -> Path {
        let node = self.node();
        self.pinned = node.effects.uses();
        self.rescue_records();
        match node.effects.control {
            _ if node.emits_nothing() => Path::Continues,
            Control::Branch => self.branch(),
            Control::SystemCall => self.system_call(),
            _ if node.inlined.is_some() => self.inlined_call(),
            Control::Return if let Some(clone) = node.clone => self.clone_return(clone),
            _ if node.is_checked && node.effects.operand.is_some() => self.dispatch(),
            _ if node.is_checked => self.checked_call(),
            Control::Call if node.next.is_some() => self.call_within(node.target),
            Control::IndirectJump if self.has_cases_to_emit() => self.jump_table(),
            _ if node.effects.operand.is_some() => self.dispatch(),
            _ if node.touches && node.instruction.is_string_instruction() => {
                self.string_instruction()
            }
            _ if self.between_registers() || self.moves_within_object() => Path::Continues,
            _ => self.original(),
        }
    }

    /// Emits the instruction as the program has it.
    pub fn original(&mut self) -> Path {
        let node = self.node();
        if node.is_checked {
            return self.checked_call();
        }
        if node.effects.control == Control::Call {
            return self.call();
        }
        if node.effects.control == Control::Next {
            self.restore(node.effects.reads | node.effects.address);
            self.prepare_flags();
        } else {
            self.settle();
        }
        self.snapshot();
        self.copy();
        self.finish()
    }

    pub fn copy(&mut self) {
        let node = self.node();
        if node.instruction.is_ip_rel_memory_operand() {
            self.encode(Ok(node.instruction));
        } else {
            self.assembler.extend(&node.bytes[..node.instruction.len()]);
        }
    }

    /// Accounts for what the current instruction has written.
    pub fn finish(&mut self) -> Path {
        let effects = &self.node().effects;
        self.state.overwrite(effects.writes);
        let instruction = &self.node().instruction;
        if instruction.code() == iced_x86::Code::Mov_r32_imm32 && self.options.has(Pass::Arrays) {
            let value = u8::try_from(instruction.immediate32()).ok();
            self.state.constant = number(instruction.op0_register())
                .zip(value)
                .or(self.state.constant);
        }
        if effects.flags_written != 0 {
            (self.state.flags_saved, self.state.tested) = (false, None);
        }
        if effects.control == Control::Next {
            Path::Continues
        } else {
            Path::Ended
        }
    }

    pub fn version_of(&self, id: NodeId, state: &State) -> Option<DynamicLabel> {
        (self.versions[id].iter()).find_map(|version| (version.0 == *state).then_some(version.1))
    }

    /// Where to go for the instruction `target` in the present state.
    pub fn label_of(&mut self, target: NodeId) -> DynamicLabel {
        self.state.trim(self.flow.nodes[target].before);
        self.version_of(target, &self.state).unwrap_or_else(|| {
            self.later(move |emitter| {
                emitter.walk(target);
                Path::Ended
            })
        })
    }

    /// Records that the code can be left here for the start of the current instruction.
    pub fn snapshot(&mut self) {
        let count = self.recoveries.len() as u16;
        let recovery = *self
            .recoveries
            .entry(self.state.recovery())
            .or_insert(count);
        let offset = self.offset() as u32;
        let boundary = self
            .snapshots
            .pop_if(|last| last.offset == offset)
            .is_some_and(|last| last.boundary);
        self.snapshots.push(Snapshot {
            offset,
            address: self.id as u16,
            recovery,
            boundary,
        });
    }

    pub fn boundary(&mut self) {
        self.snapshot();
        self.snapshots.last_mut().expect("just pushed").boundary = true;
    }

    pub fn trap(&mut self, trap: Trap) -> Path {
        self.snapshot();
        self.traps.push((self.offset() as u32, trap));
        asm!(self; hlt);
        Path::Ended
    }

    pub fn can_encode(&mut self, instruction: &Instruction) -> bool {
        let encoded = self.encoder.encode(instruction, self.origin).is_ok();
        drop(self.encoder.take_buffer());
        encoded
    }

    pub fn encode(&mut self, instruction: Result<Instruction, IcedError>) {
        let here = self.origin + self.offset() as u64;
        self.out_of_reach |= instruction
            .and_then(|instruction| self.encoder.encode(&instruction, here))
            .is_err();
        let mut bytes = self.encoder.take_buffer();
        self.assembler.extend(bytes.drain(..));
        self.encoder.set_buffer(bytes);
    }
}
