//! The kernel and the processor, as the runtime uses them. It knows nothing of the program.

pub mod bounds;
pub mod clock;
pub mod executable;
pub mod file;
pub mod guarded;
pub mod lock;
pub mod own_heap;
pub mod pages;
pub mod phase;
pub mod ranges;
pub mod room;
pub mod sys;
pub mod unwinder;
