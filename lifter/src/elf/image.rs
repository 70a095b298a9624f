//! An ELF file as the loader sees it.
//!
//! Everything needed comes from the program headers. Section headers only add to it (local symbol
//! names, the exact extent of code), so they are ignored when missing or unreadable, as the loader
//! ignores them. All addresses are link-time virtual addresses.

use std::ops::Range;

use object::LittleEndian as LE;
use object::elf::{self, FileHeader64, Rela64, Sym64};
use object::pod::{self, Pod};
use object::read::StringTable;
use object::read::elf::{
    Dyn, FileHeader, GnuHashTable, HashTable, ProgramHeader, Rela, RelrIterator, SectionHeader, Sym,
};
use rustc_hash::{FxHashMap, FxHashSet};

use super::linkage::Linkage;
use crate::error::Error;
use crate::x86::Text;

type Header = FileHeader64<LE>;

/// Linkers write a handful of segments. The limit keeps look-ups short on damaged files.
const MAX_SEGMENTS: usize = 64;
/// No file is loaded above this, even with five-level paging, so address arithmetic cannot overflow.
const ADDRESS_LIMIT: u64 = 1 << 47;

/// What a word of data holds once the file is loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pointer<'a> {
    Local(u64),
    /// A symbol of another module.
    Import(&'a str),
}

struct Segment<'a> {
    range: Range<u64>,
    /// The part that the file holds; the rest is zero.
    bytes: &'a [u8],
    writable: bool,
}

#[derive(Default)]
pub struct Image<'a> {
    segments: Vec<Segment<'a>>,
    relocations: FxHashMap<u64, Pointer<'a>>,
    /// The GOT: relocated words that the program itself never writes.
    linkage_slots: FxHashSet<u64>,
    symbols: FxHashMap<u64, &'a str>,
    aliases: Vec<(u64, &'a str)>,
    /// Where instructions can be, sorted and disjoint.
    pub(crate) code: Vec<Range<u64>>,
    /// Addresses that the loader calls.
    pub(crate) entries: Vec<u64>,
    linkage: Linkage<'a>,
    pub(crate) eh_frame: Option<(u64, &'a [u8])>,
    pub(crate) eh_frame_hdr: Option<u64>,
    position_independent: bool,
    /// What the loader makes read-only once it is relocated.
    relro: Range<u64>,
}

impl<'a> Image<'a> {
    pub fn parse(file: &'a [u8]) -> Result<Self, Error> {
        if !file.starts_with(&elf::ELFMAG) {
            return Err(Error::NotElf);
        }
        let (header, _) = pod::from_bytes::<Header>(file)
            .map_err(|()| Error::Damaged("the header is incomplete"))?;
        if !header.is_class_64()
            || !header.is_little_endian()
            || header.e_machine(LE) != elf::EM_X86_64
        {
            return Err(Error::WrongMachine);
        }
        if ![elf::ET_EXEC, elf::ET_DYN].contains(&header.e_type(LE)) {
            return Err(Error::NotLoadable);
        }
        let mut image = Image {
            position_independent: header.e_type(LE) == elf::ET_DYN,
            entries: vec![header.e_entry(LE)],
            ..Image::default()
        };
        let headers = header
            .program_headers(LE, file)
            .map_err(|_| Error::Damaged("the program headers are unreadable"))?;
        let of_type = |kind| headers.iter().filter(move |each| each.p_type(LE) == kind);
        for segment in of_type(elf::PT_LOAD) {
            image.add_segment(segment, file)?;
        }
        if image.segments.is_empty() {
            return Err(Error::Damaged("there is no segment to load"));
        }
        if let Some(relro) = of_type(elf::PT_GNU_RELRO).next() {
            image.relro = relro.p_vaddr(LE)..relro.p_vaddr(LE).saturating_add(relro.p_memsz(LE));
        }
        image.eh_frame_hdr = of_type(elf::PT_GNU_EH_FRAME)
            .next()
            .map(|table| table.p_vaddr(LE));
        if let Some(dynamic) = of_type(elf::PT_DYNAMIC).next() {
            let Ok(Some(dynamic)) = dynamic.dynamic(LE, file) else {
                return Err(Error::Damaged("the dynamic segment is unreadable"));
            };
            image.read_dynamic(dynamic)?;
        }
        image.read_sections(header, file);
        Ok(image)
    }

    fn add_segment(
        &mut self,
        header: &elf::ProgramHeader64<LE>,
        file: &'a [u8],
    ) -> Result<(), Error> {
        let bytes = header
            .data(LE, file)
            .map_err(|_| Error::Damaged("a segment ends past the end of the file"))?;
        let start = header.p_vaddr(LE);
        let end = start.saturating_add(header.p_memsz(LE).max(bytes.len() as u64));
        if end > ADDRESS_LIMIT {
            return Err(Error::Damaged("a segment lies outside the address space"));
        }
        if (self.segments.last()).is_some_and(|last| last.range.end > start) {
            return Err(Error::Damaged("segments overlap or are out of order"));
        }
        if self.segments.len() == MAX_SEGMENTS {
            return Err(Error::Damaged("there are more than 64 segments to load"));
        }
        if header.p_flags(LE).contains(elf::PF_X) {
            self.code.push(start..start + bytes.len() as u64);
        }
        self.segments.push(Segment {
            range: start..end,
            bytes,
            writable: header.p_flags(LE).contains(elf::PF_W),
        });
        Ok(())
    }

    fn read_dynamic(&mut self, dynamic: &[elf::Dyn64<LE>]) -> Result<(), Error> {
        let entries = || dynamic.iter().take_while(|it| it.d_tag(LE) != elf::DT_NULL);
        let tag = |wanted| Some(entries().find(|it| it.d_tag(LE) == wanted)?.d_val(LE));
        let bytes = |wanted| tag(wanted).map_or(&[][..], |address| self.bytes_at(address));
        let strings = bytes(elf::DT_STRTAB);
        let strings = StringTable::new(strings);
        // Nothing states the table's length, so it is taken to run to the end of its segment.
        let symbols: &[Sym64<LE>] = whole_items(bytes(elf::DT_SYMTAB));
        let defined = HashTable::<Header>::parse(LE, bytes(elf::DT_HASH))
            .map(|table| table.symbol_table_length())
            .ok()
            .or_else(|| {
                let table = GnuHashTable::<Header>::parse(LE, bytes(elf::DT_GNU_HASH)).ok()?;
                table.symbol_table_length(LE)
            });
        let table = |start, size| {
            bytes(start)
                .get(..tag(size).unwrap_or(0) as usize)
                .ok_or(Error::Damaged("a relocation table ends past its segment"))
        };
        let explicit = [
            table(elf::DT_RELA, elf::DT_RELASZ)?,
            table(elf::DT_JMPREL, elf::DT_PLTRELSZ)?,
        ];
        let packed = table(elf::DT_RELR, elf::DT_RELRSZ)?;

        let listed = symbols.iter().take(defined.unwrap_or(0) as usize);
        self.add_symbols(listed.clone(), strings);
        let is_export = |it: &&Sym64<LE>| {
            !it.is_undefined(LE) && [elf::STT_FUNC, elf::STT_OBJECT].contains(&it.st_type())
        };
        let string = |offset: u64| strings.get(offset.try_into().ok()?).ok();
        self.linkage = Linkage {
            needed: (entries().filter(|it| it.d_tag(LE) == elf::DT_NEEDED))
                .filter_map(|it| string(it.d_val(LE)))
                .collect(),
            rpath: tag(elf::DT_RPATH).and_then(string),
            runpath: tag(elf::DT_RUNPATH).and_then(string),
            exports: (listed.filter(is_export))
                .filter_map(|it| Some((name_of(it, strings)?, it.st_value(LE))))
                .collect(),
            copies: Vec::new(),
        };
        for relocation in explicit.into_iter().flat_map(whole_items::<Rela64<LE>>) {
            if relocation.r_type(LE, false) == elf::R_X86_64_COPY
                && let Some(symbol) = symbols.get(relocation.r_sym(LE, false) as usize)
                && let Some(name) = name_of(symbol, strings)
            {
                let start = relocation.r_offset(LE);
                let copy = start..start.saturating_add(symbol.st_size(LE));
                self.linkage.copies.push((name, copy));
            }
            if let Some(pointer) = relocated(relocation, symbols, strings)? {
                let slot = relocation.r_offset(LE);
                self.relocations.insert(slot, pointer);
                let kind = relocation.r_type(LE, false);
                if ![elf::R_X86_64_RELATIVE, elf::R_X86_64_64].contains(&kind) {
                    self.linkage_slots.insert(slot);
                }
            }
        }
        for slot in RelrIterator::<Header>::new(LE, whole_items(packed)) {
            if let Some(target) = self.word_at(slot) {
                self.relocations.insert(slot, Pointer::Local(target));
            }
        }
        (self.entries).extend([elf::DT_INIT, elf::DT_FINI].into_iter().filter_map(tag));
        for (start, size) in [
            (elf::DT_INIT_ARRAY, elf::DT_INIT_ARRAYSZ),
            (elf::DT_FINI_ARRAY, elf::DT_FINI_ARRAYSZ),
        ] {
            let (start, size) = (tag(start).unwrap_or(0), tag(size).unwrap_or(0));
            for offset in (0..size.min(self.bytes_at(start).len() as u64)).step_by(8) {
                if let Some(Pointer::Local(function)) = self.pointer_at(start + offset) {
                    self.entries.push(function);
                }
            }
        }
        Ok(())
    }

    fn read_sections(&mut self, header: &Header, file: &'a [u8]) {
        let Ok(sections) = header.sections(LE, file) else {
            return;
        };
        if let Ok(table) = sections.symbols(LE, file, elf::SHT_SYMTAB) {
            self.add_symbols(table.iter(), table.strings());
        }
        if let Some((_, section)) = sections.section_by_name(LE, b".eh_frame") {
            let address = section.sh_addr(LE);
            let bytes = self.bytes_at(address).get(..section.sh_size(LE) as usize);
            self.eh_frame = bytes.map(|bytes| (address, bytes));
        }
        // An executable segment may hold read-only data too.
        let mut code: Vec<Range<u64>> = (sections.iter())
            .filter(|section| section.sh_flags(LE).contains(elf::SHF_EXECINSTR))
            .map(|it| it.sh_addr(LE)..it.sh_addr(LE).saturating_add(it.sh_size(LE)))
            .filter(|range| self.is_code(range.start))
            .filter(|range| range.end - range.start <= self.bytes_at(range.start).len() as u64)
            .collect();
        code.sort_by_key(|range| range.start);
        if !code.is_empty() && code.windows(2).all(|pair| pair[0].end <= pair[1].start) {
            self.code = code;
        }
    }

    fn add_symbols(
        &mut self,
        symbols: impl Iterator<Item = &'a Sym64<LE>>,
        strings: StringTable<'a>,
    ) {
        for symbol in symbols.filter(|it| it.st_type() == elf::STT_FUNC && !it.is_undefined(LE)) {
            let Some(name) = name_of(symbol, strings).filter(|name| !name.is_empty()) else {
                continue;
            };
            self.aliases.push((symbol.st_value(LE), name));
            // Of several aliases the shortest is the public one: `malloc`, not `__libc_malloc`.
            let known = self.symbols.entry(symbol.st_value(LE)).or_insert(name);
            if name.len() < known.len() {
                *known = name;
            }
        }
    }

    fn segment(&self, address: u64) -> Option<&Segment<'a>> {
        (self.segments.iter()).find(|segment| segment.range.contains(&address))
    }

    /// The file's bytes from `address` to the end of its segment.
    pub fn bytes_at(&self, address: u64) -> &'a [u8] {
        self.segment(address)
            .and_then(|it| it.bytes.get((address - it.range.start) as usize..))
            .unwrap_or_default()
    }

    fn word_at(&self, address: u64) -> Option<u64> {
        Some(u64::from_le_bytes(*self.bytes_at(address).first_chunk()?))
    }

    /// The pointer that the word at `address` starts out as, if it is one.
    pub fn pointer_at(&self, address: u64) -> Option<Pointer<'a>> {
        self.relocations.get(&address).copied().or_else(|| {
            let word = self.word_at(address)?;
            self.is_absolute_address(word)
                .then_some(Pointer::Local(word))
        })
    }

    /// The pointer in the GOT slot at `address`, which is the same for the whole run.
    pub fn fixed_pointer_at(&self, address: u64) -> Option<Pointer<'a>> {
        (self.linkage_slots.contains(&address)).then(|| self.relocations[&address])
    }

    /// Whether a plain number can be an address in this file, which is never so in a PIE.
    pub fn is_absolute_address(&self, number: u64) -> bool {
        !self.position_independent && self.segment(number).is_some()
    }

    pub fn is_writable(&self, address: u64) -> bool {
        self.segment(address).is_some_and(|it| it.writable) && !self.relro.contains(&address)
    }

    pub fn is_code(&self, address: u64) -> bool {
        let next = self.code.partition_point(|range| range.end <= address);
        (self.code.get(next)).is_some_and(|range| range.start <= address)
    }

    /// The name of the function that starts at `address`.
    pub fn symbol(&self, address: u64) -> Option<&'a str> {
        self.symbols.get(&address).copied()
    }

    /// The functions that have this name, perhaps among others.
    pub fn symbols_named(&self, name: &str) -> impl Iterator<Item = u64> {
        (self.aliases.iter()).filter_map(move |alias| (alias.1 == name).then_some(alias.0))
    }

    /// The symbols of other modules that the file refers to, in no order and with repeats.
    pub fn imports(&self) -> impl Iterator<Item = &'a str> {
        self.relocations.values().filter_map(|it| match it {
            Pointer::Import(name) => Some(*name),
            Pointer::Local(_) => None,
        })
    }

    pub fn linkage(&self) -> &Linkage<'a> {
        &self.linkage
    }

    /// The addresses that the loader calls.
    pub fn entries(&self) -> &[u64] {
        &self.entries
    }

    pub(crate) fn named_addresses(&self) -> impl Iterator<Item = u64> {
        self.symbols.keys().copied()
    }

    /// The addresses in this file that relocations put in its data.
    pub(crate) fn relocated_addresses(&self) -> impl Iterator<Item = u64> {
        self.relocations.values().filter_map(|it| match it {
            Pointer::Local(address) => Some(*address),
            Pointer::Import(_) => None,
        })
    }
}

impl Text for Image<'_> {
    fn read(&self, address: u64, bytes: &mut [u8; 15]) -> usize {
        let code = self.bytes_at(address);
        let len = code.len().min(bytes.len());
        bytes[..len].copy_from_slice(&code[..len]);
        len
    }
}

fn whole_items<T: Pod>(bytes: &[u8]) -> &[T] {
    pod::slice_from_bytes(bytes, bytes.len() / size_of::<T>()).map_or(&[], |(items, _)| items)
}

fn name_of<'a>(symbol: &Sym64<LE>, strings: StringTable<'a>) -> Option<&'a str> {
    str::from_utf8(symbol.name(LE, strings).ok()?).ok()
}

/// The pointer that a relocation writes. A symbol that the file defines is taken not to be
/// interposed.
fn relocated<'a>(
    relocation: &Rela64<LE>,
    symbols: &[Sym64<LE>],
    strings: StringTable<'a>,
) -> Result<Option<Pointer<'a>>, Error> {
    let addend = relocation.r_addend(LE) as u64;
    Ok(match relocation.r_type(LE, false) {
        elf::R_X86_64_RELATIVE => Some(Pointer::Local(addend)),
        // A resolver chooses the function at load time, so it is as unknown as an import.
        elf::R_X86_64_IRELATIVE => Some(Pointer::Import("ifunc")),
        elf::R_X86_64_64 | elf::R_X86_64_GLOB_DAT | elf::R_X86_64_JUMP_SLOT => {
            let symbol = symbols
                .get(relocation.r_sym(LE, false) as usize)
                .ok_or(Error::Damaged("a relocation names a missing symbol"))?;
            if symbol.is_undefined(LE) || symbol.st_type() == elf::STT_GNU_IFUNC {
                name_of(symbol, strings).map(Pointer::Import)
            } else {
                Some(Pointer::Local(symbol.st_value(LE).wrapping_add(addend)))
            }
        }
        _ => None,
    })
}
