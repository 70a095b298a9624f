//! Every decision that weighs one cost against another, and every threshold with its reason.
//!
//! It is pure: observations and a clock's reading go in, and decisions come out. No decision here
//! can change what the program does.

pub mod blocks;
pub mod code;
pub mod hops;
pub mod ledger;
pub mod memory;
pub mod sites;
pub mod stress;
mod switching;

pub use switching::Policy;

#[cfg(test)]
mod tests;
