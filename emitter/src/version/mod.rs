//! Register states, and which version of an instruction a path joins. Nothing here emits code.
//!
//! A loop is walked until its state repeats, which peels the first iteration: the tests and the
//! loads of `PoolBase` stay there. A failed test continues in versions of its own, which unswitches
//! the loop.

mod merging;
mod state;

pub use merging::{Choice, Trail, Versions};
pub use state::{Held, Holds, State};
