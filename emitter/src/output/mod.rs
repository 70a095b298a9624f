//! Emitted code, with its snapshots, exits and relocations as data. It knows nothing of states.

mod assembler;
mod listing;
mod moves;
mod region;

pub use assembler::Assembler;
pub(crate) use assembler::asm;
pub use listing::listing;
pub use region::*;
