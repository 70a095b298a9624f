//! What varies in how code is emitted.

use serde::{Deserialize, Serialize};

/// An optimisation. Code is correct without any of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Pass {
    /// A loaded index stays an index until something needs the address.
    Indices,
    /// A pointer is tested once, and its record's address is kept for later accesses.
    MergeTests,
    /// `PoolBase` stays in a register inside loops.
    HoistBase,
    /// An array of like fields is indexed directly.
    Arrays,
    /// Closed functions are cloned into the region, and take indices.
    Clones,
    /// One fault teaches the accesses that follow from it.
    Foresight,
    /// `malloc` and `free` run in line while a group of objects lasts.
    Allocation,
    /// A jump table leads to its cases' emitted code.
    JumpTables,
    /// Links that will be followed after a call, or by a loop, start loading early.
    Prefetch,
    /// A call through a pointer goes to clones of the closed functions that it has been seen to call.
    IndirectCalls,
}

impl Pass {
    pub const ALL: [(&str, Self); 10] = [
        ("indices", Self::Indices),
        ("merge-tests", Self::MergeTests),
        ("hoist-base", Self::HoistBase),
        ("arrays", Self::Arrays),
        ("clones", Self::Clones),
        ("foresight", Self::Foresight),
        ("allocation", Self::Allocation),
        ("jump-tables", Self::JumpTables),
        ("prefetch", Self::Prefetch),
        ("indirect-calls", Self::IndirectCalls),
    ];
}

/// How much code an access gets. Each tier runs faster than the one before, and takes more memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Tier {
    /// None, if the runtime can do the instruction when it faults.
    Cold,
    /// A few instructions that call the generic routines, and so serve any pool and any layout.
    Warm,
    /// Tests and records in line, on the paths that have run.
    Hot,
    /// Versions for every path, with clones and every pass.
    #[default]
    Full,
}

impl Tier {
    pub const ALL: [(&str, Self); 4] = [
        ("cold", Self::Cold),
        ("warm", Self::Warm),
        ("hot", Self::Hot),
        ("full", Self::Full),
    ];
}

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Where each thread's [`crate::descriptors::Scratch`] is, from the thread pointer.
    pub scratch: i32,
    /// Other threads may watch, so an access of up to 8 bytes must stay a single access.
    pub threaded: bool,
    pub disabled: Vec<Pass>,
    /// Plants a wrong record offset, to show that the tests notice one.
    pub wrong_offset: bool,
}

impl Options {
    /// The same without the passes that `tier` lacks.
    pub(crate) fn within(&self, tier: Tier) -> Self {
        let is_lacking = |pass: &Pass| match tier {
            Tier::Cold | Tier::Warm => true,
            Tier::Hot => !matches!(pass, Pass::Indices | Pass::MergeTests | Pass::Arrays),
            Tier::Full => false,
        };
        let mut options = self.clone();
        (options.disabled).extend(Pass::ALL.map(|pass| pass.1).into_iter().filter(is_lacking));
        options
    }

    pub(crate) fn has(&self, pass: Pass) -> bool {
        !self.disabled.contains(&pass)
    }
}
