//! Describes x86-64 code and libc, and lifts stripped ELF files to SSA.
//!
//! The layers read top to bottom, each using only the ones above it:
//!
//! 1. `x86` is what an instruction does, and `model` what a library's function does.
//! 2. `elf` has the [`Image`]: the file as the loader would see it.
//! 3. [`Program`] is its functions, each with a control-flow graph of machine code.
//! 4. [`Program::lift`] turns one function into an [`ssa::Function`], on demand, so that a large
//!    file never has all of its SSA in memory.
//!
//! The lifter does no I/O and knows nothing of pools or DS Graphs.

#[doc(hidden)]
pub mod elf;
mod error;
mod functions;
#[doc(hidden)]
pub mod model;
pub mod ssa;
#[doc(hidden)]
pub mod x86;

pub use elf::image::{Image, Pointer};
pub use elf::linkage::Linkage;
pub use error::Error;
pub use functions::callee::disassemble;
pub use functions::{Program, cfg};
pub use ssa::text::Listing;
pub use ssa::verify::{Broken, verify};
#[doc(inline)]
pub use x86::jump_table;
