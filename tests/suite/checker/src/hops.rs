//! The ways between a hop's code and an index, which go by the index of the operand's own object.

use crate::decode::{Memory, Reg};
use crate::flaw::{Rule, Verdict, breach};
use crate::machine::Machine;
use crate::memory::{self, Place};
use crate::record::Held;
use crate::step::Test;
use crate::value::{Form, Index, Names, Side, Value};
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

/// A comparison of the byte at `hop` with a `code`.
pub fn compare(machine: &mut Machine, hop: &Memory, code: u8) -> Verdict<Test> {
    if let Place::Record(pool, positions) = memory::locate(machine, hop)?
        && let layout = machine.layout(pool)?
        && let Some(held @ Held::Code(at, Encoding::Hop { .. })) =
            positions.first().map(|&it| layout.held(it, 0))
        && positions.iter().all(|&it| layout.held(it, 0) == held)
        && let (Ok(at), 1) = (i8::try_from(at), hop.size)
    {
        memory::touch(machine, pool, &positions);
        return Ok(match code {
            0 => Test::None,
            HOP_EXCEPTION => Test::IsMark(at),
            _ => Test::MayLead(at, pool, i64::from(code) - i64::from(HOP_TO_ITSELF)),
        });
    }
    breach(Rule::Value, "it is not the program's comparison")
}

/// What `lea` makes of an index and a hop's code, or of an index alone if that code is known.
pub fn landing(machine: &Machine, sum: &Memory) -> Option<Value> {
    let (own, hop) = (
        machine.state.regs[sum.base?],
        sum.index.map(|it| machine.state.regs[it]),
    );
    let (pool, distance, value) = match (hop, machine.state.step.test) {
        (None, Test::Leads(at, pool, distance)) => {
            let index = Form::Index(Index::of_object(pool, 4));
            (
                pool,
                distance,
                Value::new(index, Names::of_word(Side::Old, at)),
            )
        }
        (Some(hop), _) if let (Form::Hop(pool), 1) = (hop.form, sum.scale) => (
            pool,
            -i64::from(HOP_TO_ITSELF),
            hop.with(Form::IndexUnlessNull(pool)),
        ),
        _ => return None,
    };
    (sum.displacement == distance && is_own(machine, &own, pool)).then_some(value)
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
