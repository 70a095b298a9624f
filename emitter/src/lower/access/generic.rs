//! An access by the runtime's routines, which read the layout from a table. It is short, serves any
//! number of pools, and outlasts their switches.

use iced_x86::{Instruction, Mnemonic};
use lifter::x86::{RSP, forms, number};

use super::operand::{with_memory, with_register};
use super::slow;
use crate::declined::Declined;
use crate::lower::control::routines::{self, Value};
use crate::lower::control::{self, finish, requests, run_on};
use crate::lower::machine::{Machine, Path};
use crate::options::Tier;
use crate::output::asm;

pub fn access(m: &mut Machine, why: Declined) -> Path {
    if !is_possible(m) {
        return slow::access(m, why);
    }
    m.out.decline(m.node.address(), why);
    m.restore(m.node.effects.inputs());
    m.free_flags();
    let spare = m.temporary();
    m.effective_address(spare, 0);
    m.release(spare);
    // Other tiers come here last, and mostly with an address that is in no pool.
    if m.tier() > Tier::Warm {
        let hidden = m.cold(by_routines);
        requests::jump_if_hidden(m, spare, hidden);
        return control::original(m);
    }
    let elsewhere = m.cold(control::original);
    requests::jump_unless_hidden(m, spare, elsewhere);
    by_routines(m)
}

fn is_possible(m: &mut Machine) -> bool {
    let (instruction, operand) = (&m.node.instruction, m.node.operand());
    let does_more = m.node.effects.writes != 0 || forms::is_x87(instruction);
    let is_repeatable =
        !operand.reads || !forms::has_high_byte(instruction) && with_register(m, 0).is_some();
    operand.size.is_power_of_two()
        && operand.size <= 64
        && (!operand.writes || !operand.masked && !does_more && is_repeatable)
}

fn by_routines(m: &mut Machine) -> Path {
    let (operand, address) = (m.node.operand(), m.temporary());
    m.effective_address(address, 0);
    if !operand.writes {
        routines::load(m, address, address);
        if let Some(instruction) = with_register(m, address) {
            return run_on(m, instruction);
        }
        if operand.size <= 8 {
            m.out.store(m.out.buffer(0), address, 8);
        }
        return run_on(m, with_memory(m, m.out.buffer(0)));
    }
    if operand.reads {
        return modify(m, address);
    }
    let value = plain_value(&m.node.instruction).or_else(|| {
        let value = (operand.size <= 8).then(|| m.temporary());
        m.prepare_flags();
        m.snapshot();
        m.out.encode(Ok(with_memory(m, m.out.buffer(0))));
        value.inspect(|&value| m.out.load(value, m.out.buffer(0), operand.size));
        value.map(Value::Register)
    });
    routines::store(m, address, value);
    finish(m)
}

/// What a `mov` stores, unless that is the stack pointer, which is about to move.
fn plain_value(instruction: &Instruction) -> Option<Value> {
    (instruction.mnemonic() == Mnemonic::Mov && !forms::has_high_byte(instruction)).then_some(())?;
    let register = number(instruction.op1_register()).filter(|&reg| reg != RSP);
    let immediate = instruction.try_immediate(1).ok();
    (register.map(Value::Register)).or(immediate.map(|it| Value::Immediate(it as i32)))
}

/// The instruction runs once for its value, and after the store once more for its flags.
fn modify(m: &mut Machine, address: u8) -> Path {
    let (node, new) = (m.node, m.temporary());
    let needs_flags = node.flags_after & node.effects.flags_written != 0;
    let old = if needs_flags { m.temporary() } else { new };
    let [on_new, on_old] = [new, old].map(|it| with_register(m, it).expect("it is repeatable"));
    routines::load(m, address, old);
    if needs_flags {
        asm!(m.out; mov Rq(new), Rq(old));
    }
    if node.effects.flags_read != 0 {
        m.load_flags();
    }
    m.out.encode(Ok(on_new));
    routines::store(m, address, Some(Value::Register(new)));
    if node.flags_after != 0 {
        m.restore_flags();
    }
    if needs_flags {
        m.out.encode(Ok(on_old));
    }
    finish(m)
}
