//! What ptrpress loads into a program: its allocator, its fault handler and its JIT.
//!
//! Rules for all code here, which runs inside someone else's process:
//! - State that changes slowly is in the [`engine`], behind one lock that is held with every
//!   signal blocked. Only the lock's holder may allocate.
//! - The lock's holder calls nothing in libc and touches no memory that may be hidden, because it
//!   could not take the fault. System calls go through [`os`].
//! - `errno` changes only where the function that is being replaced would change it.
//!
//! As a plain library this exports no `malloc`; the preloaded object gets one from [`export!`].

mod alloc;
pub mod config;
mod engine;
pub mod export;
mod host;
mod jit;
mod kernel;
mod malloc;
mod os;
mod plan;
mod policy;
pub mod program;
mod report;
pub mod standalone;
mod startup;
pub mod stats;
#[doc(hidden)]
pub mod status;
mod store;
