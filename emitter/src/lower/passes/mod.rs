//! Better code for some instructions. Each has a [`crate::Pass`], and code is correct without it.

pub mod allocation;
pub mod indices;
pub mod jump_tables;
pub mod prefetch;
