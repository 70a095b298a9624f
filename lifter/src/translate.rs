//! Gives each machine instruction its meaning in SSA.

use iced_x86::{
    ConditionCode, Instruction, InstructionInfoFactory, MemorySize, Mnemonic, OpAccess, OpKind,
    Register,
};

use crate::build::Builder;
use crate::cfg::{Callee, Cfg, Exit};
use crate::frame::{Frame, Stack};
use crate::ssa::{
    ARGUMENT_REGISTERS, Access, Call, Class, Function, Op, Registers, STACK_ARGUMENTS, Value,
    Variable,
};
use crate::{Pointer, Program};

const RESULT_REGISTERS: [Register; 2] = [Register::RAX, Register::RDX];
/// A jump through a table hands its target to the table's block in the flags, which are dead there.
const SWITCH_TARGET: Variable = Variable::Flags;

/// A memory operand.
#[derive(Clone, Copy)]
pub(crate) enum Place {
    Frame(i32),
    At(Value),
}

pub(crate) struct Translator<'p, 'a> {
    program: &'p Program<'a>,
    pub ssa: Builder<'a>,
    stack: Stack,
    /// The current instruction's memory operand, once computed.
    place: Option<Place>,
    /// Registers written in this block and not read since: the likely arguments of a call.
    unread: Registers,
    /// How many stack slots have been pushed since the block began or last made a call.
    pushed: usize,
}

pub(crate) fn function<'a>(program: &Program<'a>, entry: u64, cfg: &Cfg<'a>) -> Function<'a> {
    let Frame { at_block, slots } = Frame::of(program, cfg);
    let mut factory = InstructionInfoFactory::new();
    let mut translator = Translator {
        program,
        ssa: Builder::new(entry, cfg, slots),
        stack: Stack::default(),
        place: None,
        unread: Registers::default(),
        pushed: 0,
    };
    // An empty block reports the address of the jump that leads to it.
    let mut reached_from = vec![entry; cfg.blocks.len()];
    for (index, block) in cfg.blocks.iter().enumerate() {
        translator.ssa.block = index as u32;
        translator.ssa.at = reached_from[index];
        translator.stack = at_block[index];
        translator.unread = Registers::default();
        translator.pushed = 0;
        let mut last = Instruction::default();
        for instruction in program.instructions(block.code.clone()) {
            translator.ssa.at = instruction.ip();
            translator.place = None;
            if !translator.integer(&instruction) && !translator.vector(&instruction) {
                translator.opaque(&instruction, &mut factory);
            }
            translator.stack = translator.stack.after(&instruction);
            last = instruction;
        }
        translator.exit(block.exit, &last);
        for &successor in &block.successors {
            reached_from[successor as usize] = translator.ssa.at;
        }
    }
    translator.ssa.finish()
}

impl<'a> Translator<'_, 'a> {
    pub fn constant(&mut self, number: i64) -> Value {
        self.ssa.push(Op::Const(number), 8, &[])
    }

    pub fn read_register(&mut self, register: Register) -> Value {
        if let Some(offset) = self.stack.offset_in(register) {
            return self.ssa.push(Op::Frame(offset), 8, &[]);
        }
        self.unread.remove(register);
        let whole = self.ssa.read(Variable::Register(register.full_register()));
        if is_high_byte(register) {
            let eight = self.constant(8);
            return self.ssa.push(Op::Shr, 2, &[whole, eight]);
        }
        whole
    }

    /// The part of `value` that fits in `size` bytes.
    pub fn truncate(&mut self, value: Value, size: u8) -> Value {
        let inst = self.ssa.inst(value);
        match inst.op {
            _ if size >= 8 => value,
            Op::Const(number) => self.constant(number & ((1 << (8 * size)) - 1)),
            _ if inst.size <= size && inst.op != Op::SignExtend => value,
            _ => self.ssa.push(Op::ZeroExtend, size, &[value]),
        }
    }

    pub fn write_register(&mut self, register: Register, value: Value) {
        let variable = Variable::Register(register.full_register());
        let size = register.size() as u8;
        let mut value = self.truncate(value, size);
        if size < 4 {
            // A write of 8 or 16 bits keeps the rest of the register.
            let shift = if is_high_byte(register) { 8 } else { 0 };
            if shift != 0 {
                let eight = self.constant(shift);
                value = self.ssa.push(Op::Shl, 2, &[value, eight]);
            }
            let old = self.ssa.read(variable);
            if self.ssa.inst(old).op != Op::Const(0) {
                let mask = self.constant(!(((1 << (8 * size)) - 1) << shift));
                let kept = self.ssa.push(Op::And, 8, &[old, mask]);
                value = self.ssa.push(Op::Or, 8, &[kept, value]);
            }
        }
        self.unread |= Registers::of(register);
        self.ssa.write(variable, value);
    }

    fn address(&mut self, instruction: &Instruction) -> Value {
        let displacement = instruction.memory_displacement64();
        if instruction.is_ip_rel_memory_operand() {
            return self.ssa.push(Op::Address(displacement), 8, &[]);
        }
        let (base, index) = (instruction.memory_base(), instruction.memory_index());
        let in_frame = self.stack.operand_offset(instruction);
        let mut parts = [None; 4];
        parts[0] = match in_frame {
            Some(offset) => Some(self.ssa.push(Op::Frame(offset), 8, &[])),
            None => base.is_gpr().then(|| self.read_register(base)),
        };
        if index.is_gpr() {
            let mut scaled = self.read_register(index);
            if instruction.memory_index_scale() > 1 {
                let scale = self.constant(instruction.memory_index_scale().into());
                scaled = self.ssa.push(Op::Mul, 8, &[scaled, scale]);
            }
            parts[1] = Some(scaled);
        }
        if in_frame.is_none() && displacement != 0 {
            parts[2] = Some(self.constant(displacement as i64));
        }
        if matches!(instruction.segment_prefix(), Register::FS | Register::GS) {
            let op = Op::Opaque {
                mnemonic: Mnemonic::Rdfsbase,
                float: false,
            };
            parts[3] = Some(self.ssa.push(op, 8, &[]));
        }
        let sum = parts.into_iter().flatten();
        (sum.reduce(|sum, part| self.ssa.push(Op::Add, 8, &[sum, part])))
            .unwrap_or_else(|| self.constant(0))
    }

    pub fn place(&mut self, instruction: &Instruction) -> Place {
        let place = match (self.place, self.stack.operand_offset(instruction)) {
            (Some(known), _) => known,
            (None, Some(offset)) if instruction.memory_index() == Register::None => {
                Place::Frame(offset)
            }
            _ => Place::At(self.address(instruction)),
        };
        *self.place.insert(place)
    }

    /// The variable that stands for a lane of a place, or else the place's address.
    fn locate(&mut self, place: Place, lane_offset: u8) -> Result<Variable, Value> {
        match place {
            Place::At(address) => Err(address),
            Place::Frame(offset) => (self.ssa.slot(offset.wrapping_add(lane_offset.into())))
                .ok_or_else(|| self.ssa.push(Op::Frame(offset), 8, &[])),
        }
    }

    pub fn load(&mut self, place: Place, lane_offset: u8, size: u8, class: Class) -> Value {
        match self.locate(place, lane_offset) {
            Ok(slot) => {
                let value = self.ssa.read(slot);
                self.truncate(value, size)
            }
            Err(address) => {
                let fixed = match self.ssa.inst(address).op {
                    Op::Address(slot) if size == 8 && lane_offset == 0 => {
                        self.program.image().fixed_pointer_at(slot)
                    }
                    _ => None,
                };
                match fixed {
                    Some(Pointer::Local(target)) => self.ssa.push(Op::Address(target), 8, &[]),
                    Some(Pointer::Import(name)) => self.ssa.push(Op::Import(name), 8, &[]),
                    None => {
                        self.ssa
                            .push(Op::Load(Access { class, lane_offset }), size, &[address])
                    }
                }
            }
        }
    }

    pub fn store(&mut self, place: Place, lane_offset: u8, size: u8, class: Class, value: Value) {
        match self.locate(place, lane_offset) {
            Ok(slot) => self.ssa.write(slot, value),
            Err(address) => {
                self.ssa.push(
                    Op::Store(Access { class, lane_offset }),
                    size,
                    &[address, value],
                );
            }
        }
    }

    /// A general register, immediate or memory operand.
    pub fn read(&mut self, instruction: &Instruction, operand: u32) -> Value {
        match instruction.op_kind(operand) {
            OpKind::Register => self.read_register(instruction.op_register(operand)),
            OpKind::Memory => {
                let place = self.place(instruction);
                self.load(place, 0, size_of(instruction, operand), Class::Integer)
            }
            OpKind::Immediate32 => self.constant((instruction.immediate32() as i32).into()),
            _ => self.constant(instruction.try_immediate(operand).unwrap_or(0) as i64),
        }
    }

    pub fn write(&mut self, instruction: &Instruction, operand: u32, value: Value) {
        if instruction.op_kind(operand) == OpKind::Register {
            self.write_register(instruction.op_register(operand), value);
        } else {
            let place = self.place(instruction);
            self.store(
                place,
                0,
                size_of(instruction, operand),
                Class::Integer,
                value,
            );
        }
    }

    /// Translates the general instructions that have exact meaning, and says if this is one.
    fn integer(&mut self, instruction: &Instruction) -> bool {
        use Mnemonic as M;
        let is_general = |operand| {
            instruction.op_kind(operand) != OpKind::Register
                || instruction.op_register(operand).is_gpr()
        };
        if !(0..instruction.op_count()).all(is_general) {
            return false;
        }
        let size = size_of(instruction, 0);
        let condition = instruction.condition_code();
        let same_register = instruction.op0_register() != Register::None
            && instruction.op0_register() == instruction.op1_register();
        match instruction.mnemonic() {
            M::Nop | M::Endbr64 | M::Ret | M::Jmp | M::Vzeroupper => {}
            _ if instruction.is_jcc_short_or_near() => {}
            M::Mov => {
                let value = self.read(instruction, 1);
                self.write(instruction, 0, value);
            }
            M::Movzx => {
                let value = self.read(instruction, 1);
                let value = self.truncate(value, size_of(instruction, 1));
                self.write(instruction, 0, value);
            }
            M::Movsx | M::Movsxd => {
                let value = self.read(instruction, 1);
                let value = self.sign_extend(value, size_of(instruction, 1));
                self.write(instruction, 0, value);
            }
            M::Cdqe => {
                let value = self.read_register(Register::EAX);
                let value = self.sign_extend(value, 4);
                self.write_register(Register::RAX, value);
            }
            M::Lea => {
                let address = self.address(instruction);
                self.write(instruction, 0, address);
            }
            M::Xchg => {
                let (first, second) = (self.read(instruction, 0), self.read(instruction, 1));
                self.write(instruction, 0, second);
                self.write(instruction, 1, first);
            }
            M::Cmpxchg => self.compare_exchange(instruction),
            M::Push => {
                let value = self.read(instruction, 0);
                let place = self.move_stack(-8).1;
                self.store(place, 0, 8, Class::Integer, value);
                self.pushed += 1;
            }
            M::Pop => {
                let place = self.move_stack(8).0;
                let value = self.load(place, 0, 8, Class::Integer);
                self.write(instruction, 0, value);
            }
            M::Xor | M::Sub if same_register => {
                let zero = self.constant(0);
                self.set_result(instruction, zero);
            }
            M::Add => self.arithmetic(instruction, Op::Add),
            M::Sub => self.arithmetic(instruction, Op::Sub),
            M::And => self.arithmetic(instruction, Op::And),
            M::Or => self.arithmetic(instruction, Op::Or),
            M::Xor => self.arithmetic(instruction, Op::Xor),
            M::Shl | M::Sal | M::Shlx => self.arithmetic(instruction, Op::Shl),
            M::Shr | M::Shrx => self.arithmetic(instruction, Op::Shr),
            M::Sar | M::Sarx => self.arithmetic(instruction, Op::Sar),
            M::Imul if instruction.op_count() > 1 => self.arithmetic(instruction, Op::Mul),
            M::Inc | M::Dec => {
                let value = self.read(instruction, 0);
                let step = self.constant(if instruction.mnemonic() == M::Inc {
                    1
                } else {
                    -1
                });
                let result = self.ssa.push(Op::Add, size, &[value, step]);
                self.set_result(instruction, result);
            }
            M::Neg => {
                let operands = [self.constant(0), self.read(instruction, 0)];
                let result = self.ssa.push(Op::Sub, size, &operands);
                self.set_result(instruction, result);
            }
            M::Cmp | M::Test => {
                let mut operands = [self.read(instruction, 0), self.read(instruction, 1)];
                if instruction.mnemonic() == M::Test {
                    if !same_register {
                        operands[0] = self.ssa.push(Op::And, size, &operands);
                    }
                    operands[1] = self.constant(0);
                }
                let flags = self.ssa.push(Op::Compare, size, &operands);
                self.ssa.write(Variable::Flags, flags);
            }
            M::Call => {
                let callee = self.program.callee(instruction);
                self.call(callee, instruction, instruction.len() as u8);
            }
            M::Movsb | M::Movsw | M::Movsd | M::Movsq if instruction.is_string_instruction() => {
                self.string(instruction, Op::Copy, Register::RSI);
            }
            M::Stosb | M::Stosw | M::Stosd | M::Stosq => {
                self.string(instruction, Op::Fill, Register::RAX);
            }
            // What has a condition and is not a branch is a `setcc` or a `cmovcc`.
            _ if condition != ConditionCode::None && instruction.near_branch_target() == 0 => {
                let mut value = self.condition(condition);
                if instruction.op_count() == 2 {
                    let operands = [value, self.read(instruction, 1), self.read(instruction, 0)];
                    value = self.ssa.push(Op::Select, size, &operands);
                }
                self.write(instruction, 0, value);
            }
            _ => return false,
        }
        true
    }

    fn sign_extend(&mut self, value: Value, size: u8) -> Value {
        let spare = 64 - 8 * u32::from(size);
        match self.ssa.inst(value).op {
            Op::Const(number) => self.constant(number << spare >> spare),
            _ => self.ssa.push(Op::SignExtend, size, &[value]),
        }
    }

    fn condition(&mut self, code: ConditionCode) -> Value {
        let flags = self.ssa.read(Variable::Flags);
        self.ssa.push(Op::Condition(code), 1, &[flags])
    }

    fn arithmetic(&mut self, instruction: &Instruction, op: Op<'a>) {
        let last = instruction.op_count() - 1;
        let operands = [
            self.read(instruction, last - 1),
            self.read(instruction, last),
        ];
        let result = self.ssa.push(op, size_of(instruction, 0), &operands);
        self.set_result(instruction, result);
    }

    fn set_result(&mut self, instruction: &Instruction, result: Value) {
        self.write(instruction, 0, result);
        if instruction.rflags_modified() != 0 {
            let flags = self
                .ssa
                .push(Op::FlagsOf, size_of(instruction, 0), &[result]);
            self.ssa.write(Variable::Flags, flags);
        }
    }

    fn compare_exchange(&mut self, instruction: &Instruction) {
        let size = size_of(instruction, 0);
        let (old, new) = (self.read(instruction, 0), self.read(instruction, 1));
        let expected = self.read_register(Register::RAX);
        let flags = self.ssa.push(Op::Compare, size, &[expected, old]);
        self.ssa.write(Variable::Flags, flags);
        let equal = self.condition(ConditionCode::e);
        let stored = self.ssa.push(Op::Select, size, &[equal, new, old]);
        self.write(instruction, 0, stored);
        self.write_register(Register::RAX, old);
    }

    /// The top of the stack before and after it moves.
    fn move_stack(&mut self, by: i32) -> (Place, Place) {
        if let Some(rsp) = self.stack.rsp {
            return (Place::Frame(rsp), Place::Frame(rsp.wrapping_add(by)));
        }
        let operands = [self.read_register(Register::RSP), self.constant(by.into())];
        let moved = self.ssa.push(Op::Add, 8, &operands);
        self.write_register(Register::RSP, moved);
        (Place::At(operands[0]), Place::At(moved))
    }

    /// `movs` and `stos`. The ABI keeps the direction flag clear.
    fn string(&mut self, instruction: &Instruction, op: Op<'a>, source: Register) {
        let size = instruction.memory_size().size() as u8;
        let repeated = instruction.has_rep_prefix();
        let count = match repeated {
            true => self.read_register(Register::RCX),
            false => self.constant(1),
        };
        let operands = [
            self.read_register(Register::RDI),
            self.read_register(source),
            count,
        ];
        self.ssa.push(op, size, &operands);
        let bytes = match self.ssa.inst(count).op {
            Op::Const(count) => self.constant(count.wrapping_mul(size.into())),
            _ => {
                let size = self.constant(size.into());
                self.ssa.push(Op::Mul, 8, &[count, size])
            }
        };
        let pointers = [Register::RDI, source].into_iter().zip(operands);
        for (register, start) in pointers.filter(|it| it.0 != Register::RAX) {
            let end = self.ssa.push(Op::Add, 8, &[start, bytes]);
            self.write_register(register, end);
        }
        if repeated {
            let zero = self.constant(0);
            self.ssa.write(Variable::Register(Register::RCX), zero);
        }
    }

    fn call(&mut self, callee: Callee<'a>, instruction: &Instruction, length: u8) {
        let target = (callee == Callee::Indirect).then(|| match instruction.op_count() {
            0 => self.ssa.push(Op::Undefined, 8, &[]),
            _ => self.read(instruction, 0),
        });
        let prepared = ARGUMENT_REGISTERS
            .iter()
            .rposition(|&it| self.unread.contains(it));
        let prepared = prepared.map_or(0, |last| last as u8 + 1);
        let undefined = self.ssa.push(Op::Undefined, 8, &[]);
        let mut operands = Vec::with_capacity(crate::ssa::ARGUMENTS + 1);
        operands.extend(ARGUMENT_REGISTERS.map(|register| self.read_register(register)));
        for position in 0..STACK_ARGUMENTS {
            let offset = self
                .stack
                .rsp
                .map(|rsp| rsp.wrapping_add(8 * position as i32));
            let slot = offset.and_then(|offset| self.ssa.slot(offset));
            // Unoptimised clang moves its stack arguments into place; others push them.
            let is_argument = position < self.pushed || prepared == 6;
            operands.push(match slot {
                Some(slot) if is_argument && length != 0 => self.ssa.read(slot),
                _ => undefined,
            });
        }
        operands.extend(target);
        let call = self.ssa.push(
            Op::Call(Call {
                callee,
                length,
                prepared,
            }),
            8,
            &operands,
        );

        let clobbers = self.program.clobbers(callee);
        self.ssa.write(Variable::Flags, undefined);
        for number in 0..16u8 {
            let register = Register::RAX + u32::from(number);
            if clobbers.contains(register) {
                let variable = Variable::Register(register);
                let value = match RESULT_REGISTERS.contains(&register) {
                    true => self.ssa.push(Op::Result(variable), 8, &[call]),
                    false => undefined,
                };
                self.ssa.write(variable, value);
            }
            if clobbers.contains(Register::XMM0 + u32::from(number)) {
                for lane in 0..4 {
                    let variable = Variable::Lane {
                        register: number,
                        lane,
                    };
                    let value = match number < 2 && lane == 0 {
                        true => self.ssa.push(Op::Result(variable), 8, &[call]),
                        false => undefined,
                    };
                    self.ssa.write(variable, value);
                }
            }
        }
        self.unread = Registers::default();
        self.pushed = 0;
    }

    fn opaque(&mut self, instruction: &Instruction, factory: &mut InstructionInfoFactory) {
        let info = factory.info(instruction);
        let reads = |access| {
            !matches!(
                access,
                OpAccess::Write | OpAccess::NoMemAccess | OpAccess::None
            )
        };
        let writes = |access| {
            !matches!(
                access,
                OpAccess::Read | OpAccess::CondRead | OpAccess::NoMemAccess | OpAccess::None
            )
        };
        let float = is_float(instruction.memory_size());
        let class = match instruction.memory_size() {
            _ if float => Class::Float,
            size if size.size() > 8 => Class::Vector,
            _ => Class::Integer,
        };
        let memory = (0..instruction.op_count())
            .find(|&operand| instruction.op_kind(operand) == OpKind::Memory)
            .map_or(OpAccess::None, |operand| info.op_access(operand));
        let bytes = instruction.memory_size().size().min(64) as u8;
        let lanes = || {
            (0..bytes)
                .step_by(8)
                .map(|offset| (offset, (bytes - offset).min(8)))
        };

        let mut inputs = Vec::new();
        if reads(memory) {
            let place = self.place(instruction);
            inputs.extend(lanes().map(|(offset, size)| self.load(place, offset, size, class)));
        }
        let is_operand = |register| {
            (0..instruction.op_count()).any(|it| instruction.op_register(it) == register)
        };
        let addresses = [instruction.memory_base(), instruction.memory_index()];
        for used in info.used_registers().iter().filter(|it| reads(it.access())) {
            let register = used.register();
            if register.is_gpr() && (is_operand(register) || !addresses.contains(&register)) {
                inputs.push(self.read_register(register));
            } else if register.is_vector_register() {
                // Scalar arithmetic only passes the upper lanes along.
                let count = if float && bytes <= 8 {
                    1
                } else {
                    register.size() as u8 / 8
                };
                inputs.extend((0..count).map(|lane| self.read_lane(register, lane)));
            }
        }
        if instruction.rflags_read() != 0 {
            inputs.push(self.ssa.read(Variable::Flags));
        }
        if writes(memory) {
            self.place(instruction);
        }

        let mnemonic = instruction.mnemonic();
        let result = self.ssa.push(Op::Opaque { mnemonic, float }, 8, &inputs);
        if writes(memory) {
            let place = self.place(instruction);
            lanes().for_each(|(offset, size)| self.store(place, offset, size, class, result));
        }
        for used in info
            .used_registers()
            .iter()
            .filter(|it| writes(it.access()))
        {
            let register = used.register();
            if register.is_gpr() {
                self.write_register(register, result);
            } else if register.is_vector_register() {
                (0..register.size() as u8 / 8)
                    .for_each(|lane| self.write_lane(register, lane, result));
            }
        }
        if instruction.rflags_modified() != 0 {
            self.ssa.write(Variable::Flags, result);
        }
    }

    fn exit(&mut self, exit: Exit<'a>, last: &Instruction) {
        let operands = match exit {
            Exit::Branch => vec![self.condition(last.condition_code())],
            Exit::Jump if last.is_jmp_near_indirect() => {
                let target = self.read(last, 0);
                self.ssa.write(SWITCH_TARGET, target);
                Vec::new()
            }
            Exit::Switch => vec![self.ssa.read(SWITCH_TARGET)],
            Exit::Return | Exit::TailCall(_) => {
                if let Exit::TailCall(callee) = exit {
                    self.call(callee, last, 0);
                }
                RESULT_REGISTERS.map(|it| self.read_register(it)).to_vec()
            }
            Exit::Jump | Exit::Stop => Vec::new(),
        };
        self.ssa.exit_with(operands);
    }
}

/// The size of a general register or memory operand.
pub(crate) fn size_of(instruction: &Instruction, operand: u32) -> u8 {
    match instruction.op_kind(operand) {
        OpKind::Register => instruction.op_register(operand).size(),
        _ => instruction.memory_size().size(),
    }
    .clamp(1, 8) as u8
}

fn is_high_byte(register: Register) -> bool {
    matches!(
        register,
        Register::AH | Register::CH | Register::DH | Register::BH
    )
}

fn is_float(size: MemorySize) -> bool {
    use MemorySize::{Float16, Float32, Float64, Float80};
    matches!(size.element_type(), Float16 | Float32 | Float64 | Float80)
}
