//! Re-emits a program's own instructions so that they work on compressed pools.
//!
//! The unit is a *region*: the code that can be reached from some entries without a call. Each
//! instruction is emitted once for every state that reaches it, so a pointer is tested once,
//! an index stays an index, and a loop's steady state gets a version of its own. A region can be
//! left at any snapshot, which rebuilds the original's registers.
//!
//! | Stage | Owns |
//! |---|---|
//! | `program` | what is known before a region is: code, facts, layouts and callees |
//! | `graph` | the region's instructions, what is live at each, and its loops |
//! | `version` | register states, and the versions of each instruction |
//! | `lower` | one path's registers, and the paths still to emit: an instruction goes in, and its code comes out |
//! | `output` | that code, with its snapshots, exits and relocations |
//!
//! The emitter does no I/O. It takes code addresses as the [`Program`] gives them, and emitted code
//! finds every pool and record through the [`descriptors`].

mod declined;
pub mod descriptors;
mod graph;
mod lower;
mod malfunction;
mod options;
mod output;
mod program;
mod version;

use iced_x86::{Instruction, InstructionInfoFactory};
use lifter::x86::{self, Effects};

#[doc(hidden)]
pub use declined::Declined;
pub use descriptors::PoolId;
#[doc(inline)]
pub use lifter::x86::Operand;
#[doc(hidden)]
pub use options::Tier;
pub use options::{Options, Pass};
#[doc(hidden)]
pub use output::{Emitted, Link, Target};
pub use output::{OutOfReach, Recovery, Region, Relocation, Snapshot, Trap, listing};
pub use program::callees::Callees;
pub use program::fact::Fact;
pub use program::foresight::{Foreseen, foresee};
pub use program::{Compressed, Destination, Destinations, Program};

/// Emits the region with these `entries`, to run at `origin`.
pub fn emit(
    program: &dyn Program,
    entries: &[u64],
    origin: u64,
    options: &Options,
) -> Result<Region, OutOfReach> {
    emit_movable(program, entries, origin, options).map(|emitted| emitted.region)
}

/// Like [`emit`], with what it takes to run the region somewhere else.
#[doc(hidden)]
pub fn emit_movable(
    program: &dyn Program,
    entries: &[u64],
    origin: u64,
    options: &Options,
) -> Result<Emitted, OutOfReach> {
    let options = &options.within(program.tier());
    let flow = graph::discover(program, entries, options);
    let mut emitted = lower::lower(program, &flow, origin, options)?;
    if options.wrong_offset {
        malfunction::plant_wrong_offset(&mut emitted.region, program);
    }
    Ok(emitted)
}

/// The original instruction at `address`, and its bytes.
pub fn decode(program: &dyn Program, address: u64) -> (Instruction, [u8; 15]) {
    x86::decode(program, address)
}

/// Whether a region can run `instruction`, so that its original may be overwritten.
pub fn can_emit(instruction: &Instruction) -> bool {
    x86::is_movable(instruction)
}

/// The operand of `instruction` that emitted code could redirect to a record.
pub fn operand_of(instruction: &Instruction) -> Option<Operand> {
    Effects::of(instruction, &mut InstructionInfoFactory::new()).operand
}
