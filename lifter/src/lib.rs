//! Lifts stripped x86-64 ELF files to SSA.
//!
//! The phases read top to bottom, each using only the ones above it:
//!
//! 1. [`Image`] is the file as the loader would see it: segments, relocations and symbols.
//! 2. [`Program`] is its functions, each with a control-flow graph of machine code.
//! 3. [`Program::lift`] turns one function into an [`ssa::Function`], on demand, so that a large
//!    file never has all of its SSA in memory.
//!
//! The lifter does no I/O and knows nothing of heaps or DS Graphs.

mod build;
pub mod cfg;
mod error;
mod frame;
mod image;
pub mod jump_table;
mod no_return;
mod program;
mod registers;
pub mod ssa;
mod text;
mod translate;
mod unwind;
mod verify;

pub use error::Error;
pub use image::{Image, Pointer};
pub use program::Program;
pub use text::Listing;
pub use verify::{Broken, verify};
