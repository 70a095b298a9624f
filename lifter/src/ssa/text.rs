//! The text form of SSA.

use std::fmt::{self, Display, Formatter};

use crate::functions::Program;
use crate::functions::cfg::{Callee, Exit};
use crate::ssa::{ARGUMENTS, Block, Class, Function, Op, Value, Variable};

/// A function with the program that names its callees.
pub struct Listing<'p, 'a>(pub &'p Program<'a>, pub &'p Function<'a>);

impl Display for Value {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        write!(out, "v{}", self.0)
    }
}

impl Display for Variable {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        match self {
            Variable::Register(register) => out.write_str(&lowercase(register)),
            Variable::Flags => out.write_str("flags"),
            Variable::Lane { register, lane } => write!(out, "xmm{register}.{lane}"),
            Variable::Slot(offset) => write!(out, "slot{offset:+}"),
        }
    }
}

impl Display for Listing<'_, '_> {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let Listing(program, function) = self;
        write!(out, "function {:#x}", function.entry)?;
        if let Some(name) = program.image().symbol(function.entry) {
            write!(out, " {}", name.escape_debug())?;
        }
        writeln!(out)?;
        for (index, block) in function.blocks.iter().enumerate() {
            write!(out, "b{index}:")?;
            if !block.predecessors.is_empty() {
                write!(out, " from")?;
                list(out, block.predecessors.iter().map(|it| format!("b{it}")))?;
            }
            writeln!(out)?;
            for value in block.insts.clone().map(Value) {
                self.inst(out, value)?;
            }
            self.exit(out, block)?;
        }
        Ok(())
    }
}

impl Listing<'_, '_> {
    fn inst(&self, out: &mut Formatter, value: Value) -> fmt::Result {
        let Listing(program, function) = self;
        let inst = &function[value];
        write!(out, "  {:>8x}  ", inst.at)?;
        if inst.op.has_value() {
            write!(out, "{value} = ")?;
        }
        out.write_str(inst.op.signature().0)?;
        if inst.size != 8 {
            write!(out, ".{}", inst.size)?;
        }
        let mut operands = function.operands_of(value);
        match inst.op {
            Op::Entry(variable) | Op::Phi(variable) | Op::Result(variable) => {
                write!(out, " {variable}")?
            }
            Op::Const(number) => write!(out, " {number}")?,
            Op::Address(address) => write!(out, " {address:#x}")?,
            Op::Import(name) => write!(out, " {}", name.escape_debug())?,
            Op::Frame(offset) => write!(out, " {offset:+}")?,
            Op::Condition(code) => write!(out, " {}", lowercase(code))?,
            Op::Opaque { mnemonic, .. } => write!(out, " {}", lowercase(mnemonic))?,
            Op::Load(access) | Op::Store(access) => {
                if access.class != Class::Integer {
                    write!(out, " {}", lowercase(access.class))?;
                }
                if access.lane_offset != 0 {
                    write!(out, " +{}", access.lane_offset)?;
                }
            }
            Op::Call(call) => {
                match (program.name(call.callee), call.callee) {
                    (Some(name), _) => write!(out, " {}", name.escape_debug())?,
                    (None, Callee::Function(address)) => write!(out, " {address:#x}")?,
                    (None, _) => write!(out, " *{}", operands[ARGUMENTS])?,
                }
                let is_set = |&it: &Value| function[it].op != Op::Undefined;
                let last = operands[..ARGUMENTS].iter().rposition(is_set);
                operands = &operands[..last.map_or(0, |last| last + 1)];
            }
            _ => {}
        }
        list(out, operands)?;
        writeln!(out)
    }

    fn exit(&self, out: &mut Formatter, block: &Block) -> fmt::Result {
        let name = match block.exit {
            Exit::Jump => "jump",
            Exit::Branch => "branch",
            Exit::Switch => "switch",
            Exit::Return | Exit::TailCall(_) => "return",
            Exit::Stop => "stop",
        };
        write!(out, "{:12}{name}", "")?;
        let operands = block.exit_operands.iter().map(Value::to_string);
        let successors = block.successors.iter().map(|it| format!("b{it}"));
        list(out, operands.chain(successors))?;
        writeln!(out)
    }
}

fn list(out: &mut Formatter, items: impl IntoIterator<Item: Display>) -> fmt::Result {
    for (index, item) in items.into_iter().enumerate() {
        write!(out, "{} {item}", if index == 0 { "" } else { "," })?;
    }
    Ok(())
}

fn lowercase(name: impl fmt::Debug) -> String {
    format!("{name:?}").to_lowercase()
}
