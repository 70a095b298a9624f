//! Which pool an allocation goes to, and which of a pool's objects are free. The rest goes to the
//! allocator [`underneath`].

pub mod cursor;
pub mod free;
pub mod leftovers;
mod merge;
pub mod sites;
pub mod sweep;
pub mod symbols;
pub mod table;
pub mod underneath;

#[cfg(test)]
mod tests;
