//! The general instructions that have exact meaning: moves, address arithmetic and compares.

use iced_x86::{ConditionCode, Instruction, Mnemonic, OpKind, Register};

use super::Translator;
use super::operands::{Place, size_of};
use crate::ssa::{Class, Op, Value, Variable};

impl<'a> Translator<'_, 'a> {
    /// Translates such an instruction, and says whether this is one.
    pub fn integer(&mut self, instruction: &Instruction) -> bool {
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
                let increments = instruction.mnemonic() == M::Inc;
                let step = self.constant(if increments { 1 } else { -1 });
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

    pub fn condition(&mut self, code: ConditionCode) -> Value {
        let flags = self.ssa.read(Variable::Flags);
        self.ssa.push(Op::Condition(code), 1, &[flags])
    }

    fn arithmetic(&mut self, instruction: &Instruction, op: Op<'a>) {
        let last = instruction.op_count() - 1;
        let operands = [last - 1, last].map(|operand| self.read(instruction, operand));
        let result = self.ssa.push(op, size_of(instruction, 0), &operands);
        self.set_result(instruction, result);
    }

    fn set_result(&mut self, instruction: &Instruction, result: Value) {
        self.write(instruction, 0, result);
        if instruction.rflags_modified() != 0 {
            let size = size_of(instruction, 0);
            let flags = self.ssa.push(Op::FlagsOf, size, &[result]);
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
        let [to, from] = [Register::RDI, source].map(|it| self.read_register(it));
        self.ssa.push(op, size, &[to, from, count]);
        let bytes = match self.ssa.inst(count).op {
            Op::Const(count) => self.constant(count.wrapping_mul(size.into())),
            _ => {
                let size = self.constant(size.into());
                self.ssa.push(Op::Mul, 8, &[count, size])
            }
        };
        let pointers = [(Register::RDI, to), (source, from)].into_iter();
        for (register, start) in pointers.filter(|it| it.0 != Register::RAX) {
            let end = self.ssa.push(Op::Add, 8, &[start, bytes]);
            self.write_register(register, end);
        }
        if repeated {
            let zero = self.constant(0);
            self.ssa.write(Variable::Register(Register::RCX), zero);
        }
    }
}
