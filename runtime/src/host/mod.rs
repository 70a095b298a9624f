//! The program that the runtime lives in: its modules, symbols, threads and signals. It knows
//! nothing of pools.

pub mod call;
pub mod cgroup;
pub mod dispatch;
pub mod environment;
mod imports;
pub mod maps;
pub mod meter;
pub mod modules;
pub mod rewritten;
pub mod signals;
pub mod symbols;
pub mod thread;
