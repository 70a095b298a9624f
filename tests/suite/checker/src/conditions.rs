//! What is learned on each way out of one of emitted code's own tests.

use crate::decode::{RAX, Reg};
use crate::machine::Machine;
use crate::step::{Subscripts, Test};
use crate::value::{Byte, Bytes, Form, Index, Side, Stage, Value, bytes_of};
use analysis::layout::WINDOW_BITS;
use emitter::descriptors::{MAX_POOLS, PALETTE_PLACES};

/// Takes `condition` to be true or false, and says whether it can be.
pub fn assume(machine: &mut Machine, condition: &str, holds: bool) -> bool {
    let (condition, holds) = match condition {
        "ne" => ("e", !holds),
        "ae" => ("b", !holds),
        "ns" => ("s", !holds),
        _ => (condition, holds),
    };
    let state = &mut *machine.state;
    match (state.step.test, condition, holds) {
        (Test::Equal(first, second, reg), "e", true) => return equal(machine, first, second, reg),
        (Test::Equal(_, _, Some(reg)), "e", false) => {
            if let Form::Index(index) = &mut state.regs[reg].form {
                index.null = Some(false);
            }
        }
        (Test::MayLead(at, pool, distance), "e", true) => {
            state.step.test = Test::Leads(at, pool, distance)
        }
        (Test::IsMark(at), "e", false) => state.step.test = Test::IsNullHop(at),
        (Test::Below(reg, number), "e", true) => {
            return equal(
                machine,
                machine.bytes_in(reg),
                bytes_of(number as u64),
                None,
            );
        }
        (Test::Below(reg, bound), "b", _) => below(machine, reg, bound, holds),
        (Test::BelowLimit(reg, pool), "b", true) => {
            let value = &mut state.regs[reg];
            if value.is_at(pool, Stage::Count)
                && matches!(
                    value.form,
                    Form::Dividing {
                        from_first: false,
                        ..
                    }
                )
            {
                value.form = Form::Index(Index::of_object(pool, 4));
            }
        }
        (Test::BelowReach(reg, pool), "b", true) => {
            let value = &mut state.regs[reg];
            if value.is_at(pool, Stage::Count)
                && matches!(
                    value.form,
                    Form::Dividing {
                        from_first: true,
                        ..
                    }
                )
            {
                *value = value.at(Stage::Bounded);
            }
        }
        (Test::IsOutlier(reg), "s", true) => state.regs[reg].form = Form::Outlier,
        (Test::IsOutlier(reg), "s", false) => {
            if let Form::Index(index) = &mut state.regs[reg].form {
                index.outliers = false;
            }
        }
        (Test::WasMarked(reg), "b", false) => state.regs[reg].form = Form::Outlier,
        (Test::IsResultPlain, "e", _) => {
            let Form::Returned(index) = state.regs[RAX].form else {
                return holds || state.has_told;
            };
            state.regs[RAX].form = if holds {
                Form::Plain
            } else {
                Form::Index(index)
            };
            state.has_told = !holds;
        }
        (Test::IsInPalette(place, value, palette), "e", true) => {
            if let Some(names) = machine.plain(value) {
                machine.state.regs[place] = Value::new(Form::Palette(palette), names);
            }
        }
        (Test::IsAllocator, "e", true) => state.step.is_allocator = true,
        (Test::IsDestination(address), "e", true) => state.step.destination = Some(address),
        _ => {}
    }
    true
}

fn equal(machine: &mut Machine, first: Bytes, second: Bytes, zeroed: Option<Reg>) -> bool {
    for pair in first.into_iter().zip(second) {
        match pair {
            (Byte::Number(first), Byte::Number(second)) if first != second => return false,
            (Byte::Of(Side::New, at @ 0..64), known @ (Byte::Number(_) | Byte::Sign(..)))
            | (known @ (Byte::Number(_) | Byte::Sign(..)), Byte::Of(Side::New, at @ 0..64)) => {
                machine.state.step.checked[at as usize] = known;
            }
            _ => {}
        }
    }
    if let Some(reg) = zeroed
        && let value = machine.state.regs[reg]
        && let Some(names) = machine.plain(reg).or(value.index().map(|_| value.names))
    {
        machine.state.regs[reg] = Value::new(Form::Null, names);
    }
    true
}

fn below(machine: &mut Machine, reg: Reg, bound: i64, holds: bool) {
    let subscript = machine.original.and_then(|it| it.operand?.index);
    let (value, step) = (&mut machine.state.regs[reg], &mut machine.state.step);
    match (&mut value.form, &mut step.lookup) {
        (Form::Entry, Some(lookup)) if holds => lookup.end = lookup.end.min(bound),
        (Form::Entry, Some(lookup)) => lookup.least = lookup.least.max(bound),
        _ if !holds || bound < 0 => {}
        (Form::InWindow { bounded }, _) => *bounded |= bound <= 1 << WINDOW_BITS,
        (Form::Apart { bound: known, .. }, _) => *known = Some(bound),
        // It counts from object 1, so the index will be at most `bound`.
        (
            Form::Dividing {
                stage: Stage::Count,
                bytes,
                ..
            },
            _,
        ) => match bound {
            ..=0xff => *bytes = 1,
            0x100..=0xffff => *bytes = (*bytes).min(2),
            0x1_0000..=0xff_ffff => *bytes = (*bytes).min(3),
            _ => {}
        },
        (Form::Index(index), _) if bound <= 1 << 24 => {
            (index.bytes, index.outliers) = (index.bytes.min(3), false);
        }
        (form @ Form::Unknown, _) if bound <= PALETTE_PLACES as i64 => *form = Form::Place,
        (Form::SlotInArena, _) => step.is_in_arena |= bound <= MAX_POOLS as i64,
        (Form::Case, _) => step.switch.len = Some(bound as u64),
        (form @ (Form::Plain | Form::Element(_)), _) => {
            let shift = if let Form::Element(shift) = *form {
                shift
            } else {
                0
            };
            let first = subscript.and_then(|it| value.names.offset(it));
            step.subscripts = first.map(|first| Subscripts {
                first,
                shift,
                count: bound,
            });
        }
        _ => {}
    }
}
