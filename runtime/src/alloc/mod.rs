//! Which pool an allocation goes to, and which of a pool's objects are free. The rest goes to the
//! allocator [`underneath`].

pub mod blocks;
pub mod cursor;
mod family;
pub mod free;
pub mod leftovers;
mod loans;
mod merge;
mod probation;
mod shape;
pub mod shrinking;
pub mod sites;
pub mod sweep;
pub mod symbols;
pub mod table;
pub mod underneath;

/// What has come of asking a pool for more objects.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Supply {
    Grown,
    /// Sites have been sent elsewhere, so the caller has to look up its own again.
    Moved,
    Refused,
}

#[cfg(test)]
mod tests;
