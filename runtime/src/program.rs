//! Whether a file can be run with the runtime loaded. The launcher asks, and so does the
//! runtime at an `exec`.

use std::ffi::{CStr, CString};
use std::fmt;

use goblin::container::{Container, Ctx, Endian};
use goblin::elf::header::{EI_CLASS, ELFCLASS64, ELFMAG, EM_X86_64};
use goblin::elf::program_header::{PT_INTERP, PT_LOAD, PT_NOTE};
use goblin::elf::{Dynamic, Elf, ProgramHeader};

use crate::os::file::{self, File};
use crate::os::sys;

/// Starts the last segment of a rewritten file, followed by its version in eight bytes.
#[doc(hidden)]
pub const MAGIC: [u8; 8] = *b"\x7fptrprss";
/// Under a lower limit on address space or data, the runtime's own few MiB could be what the
/// program lacks.
#[doc(hidden)]
pub const LEAST_LIMIT: u64 = 32 << 20;
/// Linux's limits on `#!`: the interpreters in a chain, and the length of the line.
const MAX_INTERPRETERS: usize = 5;
const MAX_LINE: usize = 256;
const SANITIZER_NAMES: [&str; 4] = ["__asan_init", "__tsan_init", "__msan_init", "liblsan.so"];
const LIBRARY_FOLDERS: [&str; 4] = [
    "/usr/local/lib/",
    "/usr/lib/x86_64-linux-gnu/",
    "/usr/lib64/",
    "/usr/lib/",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unsupported {
    Static,
    Rewritten,
    Go,
    NotX86_64,
    Setuid,
    OtherLibc,
    Sanitizer,
    Unreadable,
    /// Neither ELF nor a script: the kernel refuses it, or gives it to a handler of its own.
    UnknownFormat,
    Loader,
}

impl fmt::Display for Unsupported {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Static => "it is statically linked",
            Self::Loader => "it is the dynamic loader: name the program itself",
            Self::Rewritten => "it is already rewritten by ptrpress",
            Self::Go => "it is a Go program, with a heap of its own",
            Self::NotX86_64 => "it is a 32-bit program, or for another processor than x86-64",
            Self::Setuid => "it is setuid or setgid, or has file capabilities",
            Self::OtherLibc => "it does not use glibc",
            Self::Sanitizer => "it is built with a sanitizer, which must own malloc",
            Self::Unreadable => "it cannot be read",
            Self::UnknownFormat => "it is neither a valid ELF program nor a #! script",
        })
    }
}

/// Does not wait for a pipe's writer.
fn open(path: &CStr) -> Option<File> {
    File::open(path, libc::O_RDONLY | libc::O_NONBLOCK).ok()
}

/// Follows `#!` lines, and returns the ELF program that would run.
pub fn check(path: &CStr) -> Result<CString, Unsupported> {
    let mut path = path.to_owned();
    for _ in 0..=MAX_INTERPRETERS {
        let file = open(&path).ok_or(Unsupported::Unreadable)?;
        let contents = Mapped::new(&file).ok_or(Unsupported::UnknownFormat)?;
        let Some(line) = contents.bytes().strip_prefix(b"#!") else {
            check_elf(contents.bytes())?;
            return (!is_privileged(&file))
                .then_some(path)
                .ok_or(Unsupported::Setuid);
        };
        let mut words = line[..line.len().min(MAX_LINE)].split(|byte| b" \t\n\0".contains(byte));
        path = CString::new(words.find(|word| !word.is_empty()).unwrap_or_default())
            .expect("split at NULs");
    }
    Err(Unsupported::UnknownFormat)
}

/// Whether `path` is a script that has `env` find its interpreter. `elf` is what [`check`] gave.
pub fn is_through_env(path: &CStr, elf: &CStr) -> bool {
    path != elf && elf.to_bytes().ends_with(b"/env")
}

/// Where the runtime belongs in the user's `LD_PRELOAD`: above a real allocator, which then gets the
/// large blocks, and below anything else, which may wrap malloc and expect to see every call.
pub(crate) fn first_allocator(preload: &[u8]) -> usize {
    let others = preload
        .split(|byte| b": ".contains(byte))
        .take_while(|name| name.is_empty() || is_allocator(name) != Some(true));
    preload.len().min(others.map(|name| name.len() + 1).sum())
}

/// A mistake is harmless in one direction: an allocator above the runtime leaves it nothing to pool.
fn is_allocator(name: &[u8]) -> Option<bool> {
    let folders: &[&str] = if name.contains(&b'/') {
        &[""]
    } else {
        &LIBRARY_FOLDERS
    };
    let within = |folder: &&str| open(&CString::new([folder.as_bytes(), name].concat()).ok()?);
    let file = folders.iter().find_map(within)?;
    let contents = Mapped::new(&file)?;
    let elf = Elf::parse(contents.bytes()).ok()?;
    let has = |name: &str, defined: bool| {
        elf.dynsyms.iter().any(|symbol| {
            (symbol.st_shndx != 0) == defined && elf.dynstrtab.get_at(symbol.st_name) == Some(name)
        })
    };
    let imports = |names: &[&str]| names.iter().any(|name| has(name, false));
    let may_forward = imports(&["dlsym", "dlvsym", "__libc_malloc"]);
    let has_own_heap = has("malloc_usable_size", true) && imports(&["mmap", "mmap64", "sbrk"]);
    Some(has("malloc", true) && (has_own_heap || !may_forward))
}

fn is_privileged(file: &File) -> bool {
    let name = sys::address_of(c"security.capability");
    // SAFETY: the name is terminated, and with a size of 0 nothing is written.
    let capabilities = unsafe { sys::call(libc::SYS_fgetxattr, [file.0, name, 0, 0]) };
    capabilities > 0
        || file::status(file.0)
            .is_some_and(|status| status.st_mode & (libc::S_ISUID | libc::S_ISGID) != 0)
}

fn check_elf(bytes: &[u8]) -> Result<(), Unsupported> {
    let header = Elf::parse_header(bytes)
        .ok()
        .filter(|_| bytes.starts_with(ELFMAG))
        .ok_or(Unsupported::UnknownFormat)?;
    if header.e_ident[EI_CLASS] != ELFCLASS64 || header.e_machine != EM_X86_64 {
        return Err(Unsupported::NotX86_64);
    }
    let context = Ctx::new(Container::Big, Endian::Little);
    let (start, count) = (header.e_phoff as usize, header.e_phnum.into());
    let segments =
        ProgramHeader::parse(bytes, start, count, context).or(Err(Unsupported::UnknownFormat))?;
    let part = |start: usize, len: usize| bytes.get(start..)?.get(..len);
    let contents = |kind| {
        let segments = segments.iter().filter(move |it| it.p_type == kind);
        segments.filter_map(|it| part(it.p_offset as usize, it.p_filesz as usize))
    };
    // The Go linker's build id: a note of type 4 from "Go".
    if contents(PT_NOTE).any(|notes| memchr::memmem::find(notes, b"\x04\0\0\0Go\0\0").is_some()) {
        return Err(Unsupported::Go);
    }
    if contents(PT_LOAD).any(|segment| segment.starts_with(&MAGIC)) {
        return Err(Unsupported::Rewritten);
    }
    let dynamic = Dynamic::parse(bytes, &segments, context).ok().flatten();
    let names = (dynamic.as_ref()).and_then(|it| part(it.info.strtab, it.info.strsz));
    let names = names.unwrap_or_default();
    let mentions = |name: &&str| memchr::memmem::find(names, name.as_bytes()).is_some();
    match contents(PT_INTERP).next() {
        Some(path) if !path.ends_with(b"/ld-linux-x86-64.so.2\0") => Err(Unsupported::OtherLibc),
        Some(_) if dynamic.is_none() => Err(Unsupported::UnknownFormat),
        Some(_) if SANITIZER_NAMES.iter().any(mentions) => Err(Unsupported::Sanitizer),
        Some(_) => Ok(()),
        // A static program has no name for itself.
        None if dynamic.is_some_and(|it| it.info.soname != 0) => Err(Unsupported::Loader),
        None => Err(Unsupported::Static),
    }
}

/// A file's contents, of which only the pages that are looked at get read.
pub struct Mapped {
    address: u64,
    len: u64,
}

impl Mapped {
    pub fn open(path: &CStr) -> Option<Self> {
        Self::new(&open(path)?)
    }

    pub(crate) fn new(file: &File) -> Option<Self> {
        let len = file::status(file.0)
            .filter(|status| status.st_mode & libc::S_IFMT == libc::S_IFREG)?
            .st_size as u64;
        let (protection, flags) = (libc::PROT_READ as u64, libc::MAP_PRIVATE as u64);
        let arguments = [0, len, protection, flags, file.0];
        // SAFETY: a new mapping, wherever there is room.
        let address = unsafe { sys::attempt(libc::SYS_mmap, arguments) }.ok()?;
        Some(Self { address, len })
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: mapped until `self` is dropped.
        unsafe { std::slice::from_raw_parts(self.address as *const u8, self.len as usize) }
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        // SAFETY: nothing borrows from `self` any more.
        unsafe { sys::unmap(self.address, self.len) };
    }
}

/// Duplicates `descriptor` out of the way of those that programs pick, with this `fcntl` command.
pub fn move_high(descriptor: u64, command: libc::c_int) -> Option<u64> {
    let floor = sys::soft_limit(libc::RLIMIT_NOFILE)
        .min(1000)
        .saturating_sub(8);
    // SAFETY: at worst this makes a descriptor.
    unsafe { sys::attempt(libc::SYS_fcntl, [descriptor, command as u64, floor]) }.ok()
}
