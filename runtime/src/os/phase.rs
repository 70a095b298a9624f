//! What state the process is in, for code that cannot take the lock to ask.

use std::sync::atomic::AtomicBool;

/// The program has, or may at any moment have, a second thread.
pub static THREADED: AtomicBool = AtomicBool::new(false);
/// Signals and system calls go through the runtime, so pools may be hidden.
pub static WATCHING: AtomicBool = AtomicBool::new(false);
/// Pools may be made, and may grow.
pub static POOLING: AtomicBool = AtomicBool::new(false);
/// The runtime has retreated, and pools are unmapped as they empty.
pub static DRAINING: AtomicBool = AtomicBool::new(false);
/// The program may have a seccomp filter that forbids the runtime's system calls, so it makes none.
pub static SEALED: AtomicBool = AtomicBool::new(false);
