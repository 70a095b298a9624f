//! What a rewritten file and the runtime that it carries agree on.

pub use emitter::Relocation;

pub use crate::host::rewritten::{Bundle, SEGMENT};
pub use crate::jit::ahead::{Catalogue, Listed, Stored, digest};
pub use crate::plan::accesses::{base_offset_of, offsets_of};
pub use crate::plan::layouts::{RESERVED_POOLS, alternatives, generation_number, shorten_index};
pub use crate::policy::code::MAX_DESTINATIONS;
#[doc(inline)]
pub use crate::program::MAGIC;

pub const VERSION: u64 = 1;
/// The file's stub adds one `LD_PRELOAD` to the end of the environment, in two slots. This comes
/// between the user's own list of preloads and the runtime's descriptor.
pub const RUNTIME_PATH: &str = ":/proc/self/fd/./";
