//! The machine at one instruction: a state, beside the original instruction that it is working on.

use crate::decode::{Operand, Reg};
use crate::flaw::{Rule, Verdict, breach};
use crate::original::{Kind, Original};
use crate::record::Layout;
use crate::state::State;
use crate::subject::Subject;
use crate::value::{Byte, Bytes, Form, Names, OPERAND, Side, Value, bytes_of};
use emitter::PoolId;

pub struct Machine<'a> {
    pub subject: &'a Subject<'a>,
    /// `None` between two instructions, and at one that does not decode.
    pub original: Option<&'a Original>,
    pub state: &'a mut State,
    /// The emitted instruction has a snapshot.
    pub may_fault: bool,
}

impl<'a> Machine<'a> {
    pub fn current(&self) -> Verdict<&'a Original> {
        self.original
            .map_or_else(|| breach(Rule::Value, "no instruction is under way"), Ok)
    }

    pub fn kind(&self) -> Kind {
        self.original.map_or(Kind::Nothing, |it| it.kind)
    }

    pub fn layout(&self, pool: PoolId) -> Verdict<&'a Layout> {
        let layout = self.subject.layouts.get(&pool);
        layout.map_or_else(|| breach(Rule::Address, "the pool has no records"), Ok)
    }

    pub fn stride(&self, pool: PoolId) -> i64 {
        self.subject.strides.get(&pool).map_or(0, |&it| it as i64)
    }

    /// Where in the operand's old or new contents `value` comes from, whatever its form.
    pub fn word(&self, value: &Value) -> Option<(Side, i8)> {
        let operands = self.original.map(|it| &it.instruction.operands[..]);
        value.names.word.or(match (self.kind(), operands) {
            (Kind::Store(from), _) if value.names.is(from) => Some((Side::New, 0)),
            (Kind::Call | Kind::IndirectJump, Some(&[Operand::Gpr(reg, 8)]))
                if value.names.is(reg) =>
            {
                Some((Side::Old, 0))
            }
            _ => None,
        })
    }

    pub fn bytes(&self, value: &Value) -> Bytes {
        match (value.form, self.word(value)) {
            (Form::Bytes(bytes), _) => bytes,
            (_, Some((side, first))) if value.is_plain() => {
                std::array::from_fn(|at| Byte::Of(side, first + at as i8))
            }
            _ => [Byte::Unknown; 8],
        }
    }

    pub fn bytes_in(&self, reg: Reg) -> Bytes {
        self.bytes(&self.state.regs[reg])
    }

    /// The names of what `reg` holds, if that is a plain value.
    pub fn plain(&self, reg: Reg) -> Option<Names> {
        let value = &self.state.regs[reg];
        match self.kind() {
            Kind::StoreNumber(it) if value.number() == Some(it) => {
                Some(Names::of_word(Side::New, 0))
            }
            _ => value.is_plain().then_some(value.names),
        }
    }

    /// What byte `at` of the operand is to become.
    pub fn new_byte(&self, at: usize) -> Byte {
        match self.kind() {
            Kind::StoreNumber(number) => bytes_of(number)[at % 8],
            _ => Byte::Of(Side::New, at as i8),
        }
    }

    /// How far the operand is beyond the value with these `names`.
    pub fn operand_from(&self, names: &Names) -> Option<i64> {
        let through_base = || {
            let operand = self.original?.operand?;
            let subscript = match operand.index {
                Some(index) => self.state.constants[index]?.into(),
                None => 0,
            };
            Some(names.offset(operand.base?)? + operand.displacement + operand.scale * subscript)
        };
        names.offset(OPERAND).or_else(through_base)
    }

    /// Whether `bytes` are the operand's old contents, from its start.
    pub fn are_old(&self, bytes: &[Byte]) -> Verdict<bool> {
        for (at, &byte) in bytes.iter().enumerate() {
            if byte == Byte::Of(Side::Old, at as i8) {
                continue;
            }
            let Some((pool, offsets)) = &self.state.step.object else {
                return Ok(false);
            };
            for &offset in offsets.iter() {
                if self.layout(*pool)?.implied(Side::Old, offset, at)? != Some(byte) {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }
}
