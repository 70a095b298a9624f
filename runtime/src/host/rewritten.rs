//! The program, if it is a rewritten file. Its stub gives the loader a table of program headers in
//! which a [`SEGMENT`] holds the [`Bundle`].

use std::ops::Range;
use std::sync::OnceLock;

use analysis::plan::Plan;
use goblin::elf64::program_header::{PT_PHDR, ProgramHeader};
use lifter::elf::{Bias, FileAddress};
use serde::{Deserialize, Serialize};

use crate::os::sys;

/// A program header's type, from the range that is left to operating systems.
pub const SEGMENT: u32 = 0x6070_7472;

/// Stored with postcard. Addresses are link-time ones.
#[derive(Serialize, Deserialize)]
pub struct Bundle<'a> {
    /// The program's module name in the plan, which renaming the file must not change.
    pub name: &'a str,
    /// A `Config` and a [`Plan`], as JSON. A pool's position in the plan is its number.
    pub config: &'a [u8],
    pub plan: &'a [u8],
    /// The segment that holds the stub and the regions.
    pub code: Range<u64>,
    /// A `Catalogue`, which is not decoded until a pool is compressed.
    pub catalogue: &'a [u8],
}

pub struct Rewritten {
    pub bundle: Bundle<'static>,
    pub bias: Bias,
}

static REWRITTEN: OnceLock<Rewritten> = OnceLock::new();

/// The program, if it is a rewritten file.
pub fn program() -> Option<&'static Rewritten> {
    REWRITTEN.get()
}

pub fn notice() {
    _ = Rewritten::find().map(|program| REWRITTEN.set(program));
}

impl Rewritten {
    fn find() -> Option<Self> {
        // SAFETY: the loader has just used this table.
        let headers = unsafe {
            ProgramHeader::from_raw_parts(
                libc::getauxval(libc::AT_PHDR) as *const _,
                libc::getauxval(libc::AT_PHNUM) as usize,
            )
        };
        let of_type = |kind| headers.iter().find(|header| header.p_type == kind);
        let segment = of_type(SEGMENT)?;
        let bias = Bias(sys::address_of(headers.as_ptr()).wrapping_sub(of_type(PT_PHDR)?.p_vaddr));
        let start = bias.live(FileAddress(segment.p_vaddr)).0;
        // SAFETY: a read-only segment of the program.
        let bundle =
            postcard::from_bytes(unsafe { sys::memory(start..start + segment.p_memsz) }).ok()?;
        Some(Self { bundle, bias })
    }

    /// The file's stored forms have bare numbers for its addresses.
    pub fn live(&self, stored: u64) -> u64 {
        self.bias.live(FileAddress(stored)).0
    }

    pub fn code(&self) -> Range<u64> {
        self.live(self.bundle.code.start)..self.live(self.bundle.code.end)
    }

    pub fn plan(&self) -> Option<Plan> {
        serde_json::from_slice(self.bundle.plan).ok()
    }
}

/// Whether `address` is in the code that rewriting added, which belongs to no module.
pub fn holds_code(address: u64) -> bool {
    program().is_some_and(|program| program.code().contains(&address))
}
