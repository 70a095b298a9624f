//! The ways between a hop's code and an index, which go by the index of the operand's own object.

use crate::decode::{Memory, Reg};
use crate::flaw::{Rule, Verdict, breach};
use crate::machine::Machine;
use crate::memory::{self, Place};
use crate::record::{Held, Position};
use crate::step::Test;
use crate::value::{Form, Index, Side, Value};
use analysis::layout::Encoding;
use emitter::PoolId;
use emitter::descriptors::{HOP_EXCEPTION, HOP_TO_ITSELF};

/// Whether `value` is the index of the object that the operand is in.
fn is_own(machine: &Machine, value: &Value, pool: PoolId) -> bool {
    let first_element = || {
        let (operand, known) = (machine.original?.operand?, machine.state.step.subscripts?);
        Some(
            value.names.offset(operand.base?)? + operand.displacement + operand.scale * known.first,
        )
    };
    let offset = machine.operand_from(&value.names).or_else(first_element);
    matches!(value.scaled(), Some((index, 1)) if index.pool == pool)
        && (value.names.holds_operand
            || offset.is_some_and(|it| (0..machine.stride(pool)).contains(&it)))
}

/// A comparison of the byte at `code` with the mark of an exception.
pub fn compare_with_mark(machine: &mut Machine, code: &Memory) -> Verdict<Test> {
    if let Place::Record(pool, positions) = memory::locate(machine, code)? {
        let layout = machine.layout(pool)?;
        let word = |&position: &Position| match layout.held(position, 0) {
            Held::Code(at, Encoding::Hop { .. }) => i8::try_from(at).ok(),
            _ => None,
        };
        if let Some(at) = positions.first().and_then(word)
            && code.size == 1
            && positions.iter().all(|it| word(it) == Some(at))
        {
            return Ok(Test::IsMark(at));
        }
    }
    breach(Rule::Value, "it is not the program's comparison")
}

/// What `lea` makes of an index and a hop.
pub fn landing(machine: &Machine, sum: &Memory) -> Option<Value> {
    let [own, hop] = [sum.base?, sum.index?].map(|it| machine.state.regs[it]);
    let Form::Hop(pool) = hop.form else {
        return None;
    };
    let is_right = (sum.scale, sum.displacement) == (1, -i64::from(HOP_TO_ITSELF));
    (is_right && is_own(machine, &own, pool)).then(|| hop.with(Form::IndexUnlessNull(pool)))
}

/// What a register is once it has been cleared if the last comparison was below.
pub fn cleared_if_below(machine: &Machine, reg: Reg) -> Value {
    let value = machine.state.regs[reg];
    match (value.form, machine.state.step.test) {
        (Form::IndexUnlessNull(pool), Test::IsNullHop(at))
            if value.names.word == Some((Side::Old, at)) =>
        {
            value.with(Form::Index(Index {
                null: None,
                ..Index::of_object(pool, 4)
            }))
        }
        _ => Value::default(),
    }
}

/// `value` less `own`.
pub fn apart(machine: &Machine, value: Value, own: &Value) -> Option<Value> {
    let pool = value.index().filter(|it| it.null == Some(false))?.pool;
    let (addend, bound) = (0, None);
    is_own(machine, own, pool).then(|| {
        value.with(Form::Apart {
            pool,
            addend,
            bound,
        })
    })
}

/// What becomes of that when so much `more` is added, to a register of this `size`.
pub fn plus(form: Form, size: usize, more: i64) -> Form {
    match form {
        Form::Apart {
            pool,
            addend,
            bound: None,
        } if size == 8 => Form::Apart {
            pool,
            addend: addend + more,
            bound: None,
        },
        Form::Apart {
            pool,
            addend,
            bound: Some(bound),
        } if addend + more == i64::from(HOP_TO_ITSELF)
            && more > i64::from(HOP_EXCEPTION)
            && bound + more <= 1 << 8 =>
        {
            Form::Hop(pool)
        }
        _ => Form::Unknown,
    }
}
