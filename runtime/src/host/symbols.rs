//! The modules that were loaded at the start, and their symbols, as the loader sees them.

use std::ffi::{CStr, c_int, c_void};
use std::iter::successors;
use std::ops::Range;

use goblin::elf::dynamic::{
    DT_GNU_HASH, DT_HASH, DT_JMPREL, DT_NULL, DT_PLTRELSZ, DT_RELA, DT_RELACOUNT, DT_RELASZ,
    DT_STRSZ, DT_STRTAB, DT_SYMTAB,
};
use goblin::elf64::reloc::{self, R_X86_64_64, R_X86_64_GLOB_DAT, R_X86_64_JUMP_SLOT, Rela};
use libc::{Elf64_Phdr, Elf64_Sym};

use crate::os::sys::{self, Errno};

/// The start of `struct link_map` in <link.h>.
#[repr(C)]
pub struct LinkMap {
    pub bias: u64,
    name: *const i8,
    dynamic: *const [u64; 2],
    next: Option<&'static LinkMap>,
    previous: Option<&'static LinkMap>,
}

/// A word of a module that the loader fills with a symbol's address.
pub struct Slot {
    pub address: u64,
    pub value: u64,
    pub symbol: &'static Elf64_Sym,
    /// The loader may do so only at the first call.
    pub is_lazy: bool,
}

impl LinkMap {
    pub fn path(&self) -> &[u8] {
        // SAFETY: the loader gives every module a terminated name.
        unsafe { CStr::from_ptr(self.name) }.to_bytes()
    }

    fn entry(&self, tag: u64) -> Option<u64> {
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

    /// # Safety
    /// The table at `tag` must have at least `count` entries.
    unsafe fn table<T>(&self, tag: u64, count: usize) -> &'static [T] {
        // SAFETY: the caller's, and modules that were loaded at the start stay loaded.
        (self.address(tag)).map_or(&[], |start| unsafe {
            std::slice::from_raw_parts(start as _, count)
        })
    }

    pub fn name_of(&self, symbol: &Elf64_Sym) -> &'static CStr {
        // SAFETY: the loader relies on these names too.
        (self.address(DT_STRTAB)).map_or(c"", |names| unsafe {
            CStr::from_ptr((names + u64::from(symbol.st_name)) as _)
        })
    }

    /// The names of a library's undefined symbols, which a GNU hash table leaves out and puts first.
    pub fn imports(&self) -> Option<impl Iterator<Item = &'static CStr>> {
        let table = self.address(DT_GNU_HASH).or(self.address(DT_HASH))?;
        // SAFETY: the loader has used these tables. Either kind has the count in its second word.
        let symbols: &[Elf64_Sym] =
            unsafe { self.table(DT_SYMTAB, *(table as *const u32).add(1) as usize) };
        let undefined = symbols.iter().filter(|symbol| symbol.st_shndx == 0);
        Some(undefined.map(|symbol| self.name_of(symbol)))
    }

    pub fn symbols(&self) -> &'static [Elf64_Sym] {
        // SAFETY: the loader has used these tables. A GNU one has three counts, a shift, a filter, the
        // buckets, and a word for each hashed symbol, which is odd where a chain ends.
        unsafe {
            let count = match (self.table(DT_HASH, 2), self.table::<u32>(DT_GNU_HASH, 3)) {
                (&[_, count], _) => count,
                (_, &[buckets, first, filter_words]) => {
                    let start = self.address(DT_GNU_HASH).unwrap_or(0) as *const u32;
                    let start = start.add(4 + 2 * filter_words as usize);
                    let last_chain = (0..buckets).map(|it| *start.add(it as usize)).max();
                    let ends = |&it: &u32| *start.add((buckets + it - first) as usize) & 1 != 0;
                    let last =
                        (last_chain.filter(|&it| it >= first)).and_then(|it| (it..).find(ends));
                    last.map_or(first, |last| last + 1)
                }
                _ => 0,
            };
            self.table(DT_SYMTAB, count as usize)
        }
    }

    pub fn slots(&self) -> impl Iterator<Item = Slot> {
        let relocations = |start, size| {
            let count = self.entry(size).unwrap_or(0) as usize / size_of::<Rela>();
            // SAFETY: the loader has used this table.
            unsafe { self.table::<Rela>(start, count) }
        };
        let relative = self.entry(DT_RELACOUNT).unwrap_or(0) as usize;
        let all = (relocations(DT_RELA, DT_RELASZ).iter().skip(relative))
            .chain(relocations(DT_JMPREL, DT_PLTRELSZ));
        let symbols = self.address(DT_SYMTAB);
        all.filter_map(move |relocation| {
            let (kind, address) = (
                reloc::r_type(relocation.r_info),
                self.bias.wrapping_add(relocation.r_offset),
            );
            let symbols = symbols
                .filter(|_| matches!(kind, R_X86_64_64 | R_X86_64_GLOB_DAT | R_X86_64_JUMP_SLOT))?;
            // SAFETY: the loader has written the one, and may read the other.
            unsafe {
                Some(Slot {
                    address,
                    value: (address as *const u64).read_unaligned(),
                    symbol: &*(symbols as *const Elf64_Sym)
                        .add(reloc::r_sym(relocation.r_info) as usize),
                    is_lazy: kind == R_X86_64_JUMP_SLOT,
                })
            }
        })
    }

    fn segments(&self) -> &'static [Elf64_Phdr] {
        type Search<'a> = (&'a LinkMap, &'static [Elf64_Phdr]);
        unsafe extern "C" fn visit(
            info: *mut libc::dl_phdr_info,
            _: usize,
            search: *mut c_void,
        ) -> c_int {
            // SAFETY: the loader's description of a module, and what is passed below.
            unsafe {
                let (info, (map, segments)) = (&*info, &mut *search.cast::<Search>());
                let is_found = (info.dlpi_addr, info.dlpi_name) == (map.bias, map.name);
                if is_found {
                    *segments = std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
                }
                is_found.into()
            }
        }
        let mut search: Search = (self, &[]);
        // SAFETY: `visit` takes a `Search`.
        unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
        search.1
    }

    fn contains(&self, address: u64) -> bool {
        let mut loaded = (self.segments().iter()).filter(|it| it.p_type == libc::PT_LOAD);
        loaded.any(|it| address.wrapping_sub(self.bias.wrapping_add(it.p_vaddr)) < it.p_memsz)
    }

    /// The pages that the loader has left without write access, and their protection.
    fn constant_pages(&self) -> impl Iterator<Item = (Range<u64>, c_int)> {
        self.segments().iter().filter_map(|segment| {
            let start = self.bias.wrapping_add(segment.p_vaddr);
            let (start, end) = (sys::page_down(start), start + segment.p_memsz);
            match (segment.p_type, segment.p_flags & (libc::PF_W | libc::PF_X)) {
                (libc::PT_GNU_RELRO, _) => Some((start..sys::page_down(end), libc::PROT_READ)),
                (libc::PT_LOAD, 0) => Some((start..end, libc::PROT_READ)),
                // Older linkers put the symbols in the same segment as the code.
                (libc::PT_LOAD, libc::PF_X) => Some((start..end, sys::READ_EXECUTE)),
                _ => None,
            }
        })
    }

    /// Stores each value at its address, whether the module can write there or not.
    ///
    /// # Safety
    /// They must be words of this module that may have those values, and there may be no other thread.
    pub unsafe fn write(&self, words: &[(u64, u64)]) -> Result<(), Errno> {
        if words.is_empty() {
            return Ok(());
        }
        let touched = |(pages, protection): (Range<u64>, c_int)| {
            let addresses = words
                .iter()
                .map(|word| word.0)
                .filter(|it| pages.contains(it));
            let start = sys::page_down(addresses.clone().min()?);
            Some((
                start,
                sys::page_up(addresses.max()? + 8) - start,
                protection,
            ))
        };
        let spans: Vec<_> = self.constant_pages().filter_map(touched).collect();
        // SAFETY: the caller's, and the pages end as they were.
        unsafe {
            let protect =
                |added| (spans.iter()).try_for_each(|it| sys::protect(it.0, it.1, it.2 | added));
            let opened = protect(libc::PROT_WRITE);
            for &(address, value) in words.iter().filter(|_| opened.is_ok()) {
                (address as *mut u64).write_unaligned(value);
            }
            protect(0).and(opened)
        }
    }

    /// Makes later lookups of each of these symbols of its own find that address.
    ///
    /// # Safety
    /// As for [`Self::write`].
    pub unsafe fn redefine(
        &self,
        symbols: impl Iterator<Item = (&'static Elf64_Sym, u64)>,
    ) -> Result<(), Errno> {
        let words = symbols.map(|(symbol, address)| {
            (
                sys::address_of(&symbol.st_value),
                address.wrapping_sub(self.bias),
            )
        });
        // SAFETY: the caller's.
        unsafe { self.write(&words.collect::<Vec<_>>()) }
    }
}

pub fn own_link_map() -> Option<&'static LinkMap> {
    const RTLD_DL_LINKMAP: c_int = 2;
    let (mut info, mut map) = (std::mem::MaybeUninit::uninit(), std::ptr::null_mut());
    let address = own_link_map as *const c_void;
    // SAFETY: both results are locals, and the runtime stays loaded.
    unsafe {
        libc::dladdr1(address, info.as_mut_ptr(), &raw mut map, RTLD_DL_LINKMAP);
        map.cast::<LinkMap>().as_ref()
    }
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

/// `dladdr1` would also search all of the module's symbols.
pub fn link_map_of(address: *mut c_void) -> Option<&'static LinkMap> {
    link_maps().find(|map| map.contains(address as u64))
}

/// The definition that follows the runtime's own.
pub fn lookup(name: &CStr) -> *mut c_void {
    // SAFETY: `name` is terminated. A lookup that succeeds does not allocate.
    unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr()) }
}
