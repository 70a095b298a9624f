//! What ptrpress loads into a program: its allocator, its fault handler and its JIT.
//!
//! Rules for all code here, which runs inside someone else's process:
//! - State that changes slowly is in the [`engine`], behind one lock that is held with every
//!   signal blocked. Only the lock's holder may allocate.
//! - The lock's holder calls nothing in libc and touches no memory that may be hidden, because it
//!   could not take the fault. System calls go through [`sys`].
//! - `errno` changes only where the function that is being replaced would change it.
//!
//! As a plain library this exports no `malloc`; the preloaded object gets one from [`export!`].

mod bounds;
mod clock;
mod code;
pub mod config;
mod engine;
pub mod export;
mod file;
mod heap;
mod kernel;
mod own_heap;
mod pages;
mod planning;
mod pool;
pub mod program;
mod report;
mod room;
mod shortage;
pub mod standalone;
mod startup;
pub mod stats;
mod stress;
mod sys;
mod thread;
mod unwinder;
