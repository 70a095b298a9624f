//! The one description of x86-64 code, for the lifter, the analysis, the emitter and the runtime.
//!
//! It needs no file and no function boundaries, so it serves for code in a running process too.

mod effects;
pub mod forms;
pub mod jump_table;
mod registers;
mod stack;
mod walk;

use iced_x86::{Formatter, IntelFormatter};

pub use effects::{ALL_FLAGS, Control, Effects, Operand, is_movable};
pub(crate) use effects::{may_write, needs_value};
pub use registers::*;
pub use stack::Stack;
pub use walk::{Step, Text, Walk, decode};

/// Intel's syntax, with numbers as C writes them.
pub fn formatter() -> impl Formatter {
    let mut formatter = IntelFormatter::new();
    let options = formatter.options_mut();
    options.set_hex_prefix("0x");
    options.set_hex_suffix("");
    options.set_uppercase_hex(false);
    options.set_branch_leading_zeros(false);
    formatter
}
