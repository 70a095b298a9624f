//! What a rewritten file tells the runtime that it carries.
//!
//! The file's stub adds one `LD_PRELOAD` to the end of the environment, in two slots, and gives the
//! loader a table of program headers in which a [`SEGMENT`] holds the [`Bundle`].

use std::ffi::{CStr, CString, c_char};
use std::ops::Range;
use std::sync::OnceLock;

use analysis::plan::Plan;
use goblin::elf64::program_header::{PT_PHDR, ProgramHeader};
use serde::{Deserialize, Serialize};

pub use crate::code::ahead::{
    Catalogue, Listed, RESERVED_POOLS, Relocation, Stored, digest, generation_number,
};
use crate::code::modules::memory;
use crate::config::{Config, PRELOAD};
pub use crate::planning::{base_offset_of, offsets_of, shorten_index};
pub use crate::pool::alternatives;
use crate::sys;

/// Starts the last segment of a rewritten file, followed by [`VERSION`] in eight bytes.
pub const MAGIC: [u8; 8] = *b"\x7fptrprss";
pub const VERSION: u64 = 1;
/// A program header's type, from the range that is left to operating systems.
pub const SEGMENT: u32 = 0x6070_7472;
/// Comes between the user's own list of preloads and the runtime's descriptor.
pub const RUNTIME_PATH: &str = ":/proc/self/fd/./";
const STATS: &[u8] = b"PTRPRESS_STATS=";

/// Stored with postcard. Addresses are link-time ones.
#[derive(Serialize, Deserialize)]
pub struct Bundle<'a> {
    /// The program's module name in the plan, which renaming the file must not change.
    pub name: &'a str,
    /// A [`Config`] and a [`Plan`], as JSON. A pool's position in the plan is its number.
    pub config: &'a [u8],
    pub plan: &'a [u8],
    /// The segment that holds the stub and the regions.
    pub code: Range<u64>,
    /// A [`Catalogue`], which is not decoded until a pool is compressed.
    pub catalogue: &'a [u8],
}

pub(crate) struct Rewritten {
    pub bundle: Bundle<'static>,
    pub bias: u64,
}

static REWRITTEN: OnceLock<Rewritten> = OnceLock::new();

/// The program, if it is a rewritten file.
pub(crate) fn program() -> Option<&'static Rewritten> {
    REWRITTEN.get()
}

pub(crate) fn notice() {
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
        let bias = sys::address_of(headers.as_ptr()).wrapping_sub(of_type(PT_PHDR)?.p_vaddr);
        let start = bias + segment.p_vaddr;
        let bundle = postcard::from_bytes(memory(start..start + segment.p_memsz)).ok()?;
        Some(Self { bundle, bias })
    }

    pub fn code(&self) -> Range<u64> {
        self.bias + self.bundle.code.start..self.bias + self.bundle.code.end
    }

    pub fn plan(&self) -> Option<Plan> {
        serde_json::from_slice(self.bundle.plan).ok()
    }
}

/// Whether `address` is in the code that rewriting added, which belongs to no module.
pub(crate) fn holds_code(address: u64) -> bool {
    program().is_some_and(|program| program.code().contains(&address))
}

/// Reads a rewritten file's settings, and removes its stub's variable.
///
/// # Safety
/// `arguments` and `environment` must be the initial ones.
pub(crate) unsafe fn take_config(
    arguments: *mut *mut c_char,
    environment: *mut *mut c_char,
) -> Option<Config> {
    let program = program()?;
    // SAFETY: the array ends in a null, and is writable.
    let entries = unsafe {
        let count = (0..)
            .take_while(|&position| !(*environment.add(position)).is_null())
            .count();
        std::slice::from_raw_parts_mut(environment, count + 1)
    };
    // SAFETY: it is given only entries before the null.
    let text = |entry: &*mut c_char| unsafe { CStr::from_ptr(*entry) }.to_bytes();
    let (user, ours) = entries.split_at_mut(entries.len().checked_sub(3)?);
    let list = text(&ours[0]).strip_prefix(PRELOAD)?;
    let (preload, path) = list.split_at(memchr::memmem::rfind(list, RUNTIME_PATH.as_bytes())?);
    let descriptor = &path[RUNTIME_PATH.len()..];
    let stats = user
        .iter()
        .find_map(|entry| text(entry).strip_prefix(STATS));
    let config = Config {
        image: str::from_utf8(descriptor).ok()?.parse().ok()?,
        process: sys::process_id(),
        stats: stats.filter(|path| !path.is_empty()).and_then(absolute),
        ..serde_json::from_slice(program.bundle.config).ok()?
    };
    if crate::program::first_allocator(preload) < preload.len() {
        start_again(arguments, user, &config.environment(preload));
    }
    // As after the launcher, the spare slots become an auxiliary entry that means nothing.
    ours.copy_from_slice(&[0, libc::AT_IGNORE, 0].map(|word| word as *mut c_char));
    Some(config)
}

/// The stub cannot tell which of the user's libraries are allocators, so it puts the runtime below
/// them all. If one is, the program starts again as the launcher would start it. Nothing has run yet.
fn start_again(arguments: *mut *mut c_char, user: &[*mut c_char], ours: &[CString]) -> Option<()> {
    let identity = |path: &CStr| crate::file::status_of(path, 0).map(|it| (it.st_dev, it.st_ino));
    // SAFETY: the kernel always passes this string.
    let path = unsafe { CStr::from_ptr(libc::getauxval(libc::AT_EXECFN) as *const _) };
    // It names a script if the program is that script's interpreter.
    (identity(path)? == identity(c"/proc/self/exe")?).then_some(())?;
    let ours = ours.iter().map(|entry| entry.as_ptr() as u64);
    let user = user.iter().map(|&entry| entry as u64);
    let environment: Vec<u64> = user.chain(ours).chain([0]).collect();
    let call = [
        sys::address_of(path),
        arguments as u64,
        environment.as_ptr() as u64,
    ];
    // SAFETY: a terminated path, and two arrays of such strings that end in nulls.
    unsafe { sys::call(libc::SYS_execve, call) };
    None
}

/// The program may change directory before it exits.
fn absolute(path: &[u8]) -> Option<CString> {
    let mut directory = [0u8; libc::PATH_MAX as usize];
    let buffer = [sys::address_of(&raw mut directory), directory.len() as u64];
    // SAFETY: the kernel writes at most the buffer's bytes.
    if path.starts_with(b"/") || unsafe { sys::call(libc::SYS_getcwd, buffer) } < 0 {
        return CString::new(path).ok();
    }
    let directory = CStr::from_bytes_until_nul(&directory).ok()?.to_bytes();
    CString::new([directory, b"/", path].concat()).ok()
}
