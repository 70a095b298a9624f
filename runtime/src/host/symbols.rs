//! The modules that were loaded at the start, and their symbols, as the loader sees them.

use std::ffi::{CStr, c_int, c_void};
use std::iter::successors;

use goblin::elf::dynamic::{DT_GNU_HASH, DT_HASH, DT_NULL, DT_STRSZ, DT_STRTAB, DT_SYMTAB};

use crate::os::sys;

/// The start of `struct link_map` in <link.h>.
#[repr(C)]
pub struct LinkMap {
    pub bias: u64,
    name: *const i8,
    dynamic: *const [u64; 2],
    next: Option<&'static LinkMap>,
    previous: Option<&'static LinkMap>,
}

impl LinkMap {
    pub fn path(&self) -> &[u8] {
        // SAFETY: the loader gives every module a terminated name.
        unsafe { CStr::from_ptr(self.name) }.to_bytes()
    }

    pub fn entry(&self, tag: u64) -> Option<u64> {
        // SAFETY: the dynamic section ends in DT_NULL.
        let entries = (0..).map(|position| unsafe { *self.dynamic.add(position) });
        entries
            .take_while(|entry| entry[0] != DT_NULL)
            .find_map(|entry| (entry[0] == tag).then_some(entry[1]))
    }

    /// The loader relocates an address only in a writable section, which the vDSO's is not.
    pub fn address(&self, tag: u64) -> Option<u64> {
        self.entry(tag).filter(|&address| address > self.bias)
    }

    /// Whether any of its dynamic symbols has a name that ends so. This makes all of them resident.
    pub fn has_name(&self, ending: &CStr) -> bool {
        let table = self.address(DT_STRTAB).zip(self.entry(DT_STRSZ));
        // SAFETY: the loader has used this table.
        let names = table.map_or(&[][..], |(start, len)| unsafe {
            sys::memory(start..start + len)
        });
        memchr::memmem::find(names, ending.to_bytes_with_nul()).is_some()
    }

    /// The names of a library's undefined symbols, which a GNU hash table leaves out and puts first.
    pub fn imports(&self) -> Option<impl Iterator<Item = &'static CStr>> {
        let table = self.address(DT_GNU_HASH).or(self.address(DT_HASH))?;
        let (symbols, names) = (self.address(DT_SYMTAB)?, self.address(DT_STRTAB)?);
        // SAFETY: the loader has used these tables. Either kind has the count in its second word.
        let symbols: &[libc::Elf64_Sym] = unsafe {
            std::slice::from_raw_parts(symbols as *const _, *(table as *const u32).add(1) as usize)
        };
        let undefined = symbols.iter().filter(|symbol| symbol.st_shndx == 0);
        // SAFETY: as above.
        Some(
            undefined
                .map(move |it| unsafe { CStr::from_ptr((names + u64::from(it.st_name)) as _) }),
        )
    }
}

pub fn own_link_map() -> Option<&'static LinkMap> {
    link_map_of(own_link_map as *mut c_void)
}

pub fn link_maps() -> impl Iterator<Item = &'static LinkMap> {
    let first = successors(own_link_map(), |map| map.previous).last();
    successors(first, |map| map.next)
}

/// `name` must be defined: a lookup that fails allocates, and leaves an error for `dlerror`.
pub fn first_definition(name: &CStr) -> *mut c_void {
    // SAFETY: `name` is terminated.
    unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) }
}

pub fn link_map_of(address: *mut c_void) -> Option<&'static LinkMap> {
    const RTLD_DL_LINKMAP: c_int = 2;
    let (mut info, mut map) = (std::mem::MaybeUninit::uninit(), std::ptr::null_mut());
    // SAFETY: both results are locals, and libraries that were loaded at the start stay loaded.
    unsafe {
        libc::dladdr1(address, info.as_mut_ptr(), &raw mut map, RTLD_DL_LINKMAP);
        map.cast::<LinkMap>().as_ref()
    }
}

/// The definition that follows the runtime's own.
pub fn lookup(name: &CStr) -> *mut c_void {
    // SAFETY: `name` is terminated. A lookup that succeeds does not allocate.
    unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr()) }
}
