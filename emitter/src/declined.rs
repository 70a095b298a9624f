//! Why an instruction is left to original code, or to the runtime. That costs time, never a result.

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Declined {
    /// It runs only where it is; or its callee has such an instruction, or a system call.
    Immovable,
    /// The region or the callee has too many instructions.
    TooLarge,
    PassDisabled,

    // A call.
    UnknownDestination,
    /// It is or leads to an import that may unwind, call back or look at its caller.
    OpenImport,
    /// It allocates from no pool that is compressed.
    UnknownSite,
    /// The callee touches no pool, and is not simple.
    NotWorthCloning,
    /// The callee does more with a callee-saved register than save and restore it.
    UsesSavedRegister,
    ReadsReturnAddress,
    /// The callee's stack pointer cannot be followed back to its return address.
    LosesStack,

    // An access.
    /// Its tier has no code in line for it.
    NotHot,
    TooManyPools,
    TooManyShapes,
    OutsideObject,
    /// Another thread could see it half done.
    Torn,
    /// A misfit would need the instruction run again, and it cannot be.
    Unrepeatable,
    /// It is a masked store or a string instruction, and does more than clear whole fields.
    NotClearing,
    /// It is to a hop, whose value may be an exception.
    Exception,
}
