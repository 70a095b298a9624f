//! Why a pool, or a whole process, is wide at run time.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reason {
    BelowThreshold,
    PoolMode,
    Excluded,
    NotPlanned,
    Shared,
    Merged,
    VariableSize,
    LittleSaved,
    SystemCall,
    Instruction,
    SlowAccesses,
    OutOfSpace,
    Stress,
    AsyncIo,
    GeneratedCode,
    UnpatchableSystemCall,
    Seccomp,
    ForeignThread,
    FixedMapping,
    NoProcMaps,
    AllocatorBypassed,
    Mdwe,
    LockedMemory,
    NoDescriptor,
    Shrunk,
    OverBudget,
    CostlyCode,
    Buffer,
    Text,
    FloatingPoint,
    Hashed,
    Numbers,
    MixedCells,
    Unfilled,
    ShortLived,
    Stack,
    Unreadable,
}

impl Reason {
    /// Whether it keeps a pool wide for good.
    pub fn is_lasting(self) -> bool {
        !matches!(self, Self::BelowThreshold | Self::Stress | Self::Unfilled)
    }

    pub fn explanation(self) -> &'static str {
        match self {
            Self::BelowThreshold => "it never grew past the threshold",
            Self::PoolMode => "--mode pool does not compress",
            Self::Excluded => "its site is excluded",
            Self::NotPlanned => "the DS Graph gives it no layout",
            Self::Shared => "it holds the objects of many rarely used sites",
            Self::Merged => "its sites moved to a pool of the same structure or shape",
            Self::VariableSize => "it holds blocks of varying size with no pointers, such as text",
            Self::LittleSaved => "its values need nearly all of their bytes",
            Self::SystemCall => "an address in it was handed to the kernel",
            Self::Instruction => "an instruction that touches it cannot be translated",
            Self::SlowAccesses => "its accesses cost more time than --max-slowdown allows",
            Self::OutOfSpace => "the process is short of address space, memory or mappings",
            Self::Stress => "--stress expanded it",
            Self::AsyncIo => "the program uses io_uring or AIO, which hide addresses from ptrpress",
            Self::GeneratedCode => {
                "code that the program generates or changes could not be translated"
            }
            Self::UnpatchableSystemCall => "a system call instruction cannot be watched",
            Self::Seccomp => "the program's seccomp filter may forbid calls that ptrpress makes",
            Self::ForeignThread => "the program starts a thread without pthreads",
            Self::FixedMapping => "the program maps memory where ptrpress keeps its own",
            Self::NoProcMaps => "/proc/self/maps cannot be read",
            Self::AllocatorBypassed => {
                "the program uses its allocator in a way that pools cannot follow"
            }
            Self::Mdwe => "a policy such as PR_SET_MDWE forbids new code in the process",
            Self::LockedMemory => "the program locks all of its memory, and `ulimit -l` is finite",
            Self::NoDescriptor => "`ulimit -n` allows no descriptor for reading /proc/self/maps",
            Self::OverBudget => "other pools have used up the time that --max-slowdown allows",
            Self::CostlyCode => "the code for its accesses took more memory than compression saved",
            Self::Buffer => "its block was handed to the kernel before it showed any cells",
            Self::Text => "its blocks hold text",
            Self::FloatingPoint => "its blocks hold floating-point numbers",
            Self::Hashed => "its blocks hold values that look random, such as hashes",
            Self::Numbers => "its blocks hold plain numbers and no pointers",
            Self::MixedCells => "its blocks are not cut into cells of one size",
            Self::Unreadable => "the process cannot sample its blocks through /proc/self",
            Self::Unfilled => "too little was written to its blocks to show their cells",
            Self::ShortLived => "its blocks are soon freed, so its site went back to malloc",
            Self::Stack => "the program has a stack in it",
            Self::Shrunk => "realloc shrinks its blocks, so its sites went back to malloc",
        }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(out)
    }
}
