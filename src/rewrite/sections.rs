//! The output's section headers.
//!
//! `strip` keeps only what sections describe. So all that rewriting adds is in sections, and an
//! input that has none gets some that cover its segments.

use anyhow::Context;
use object::elf::{self, SectionFlags, SectionHeader64, SectionType};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader};
use object::{LittleEndian as LE, U32, U64};

use super::input::{Input, Segment};

#[derive(Clone, Default)]
pub struct Sections {
    pub headers: Vec<SectionHeader64<LE>>,
    /// The contents of the section of names, and its position.
    pub names: Vec<u8>,
    pub names_position: usize,
    /// Where the last thing that any of the input's headers describes ends.
    pub described_bytes: usize,
}

/// Where a section is, in memory and in the file.
#[derive(Clone, Copy, Default)]
pub struct Place {
    pub address: u64,
    pub offset: u64,
    pub len: u64,
}

impl Sections {
    pub fn of(input: &Input) -> anyhow::Result<Self> {
        if input.header.e_shoff(LE) == 0 || input.header.e_shnum(LE) == 0 {
            return Ok(Self::from_segments(input));
        }
        Self::read(input).context("it is truncated, or its section headers are damaged")
    }

    fn read(input: &Input) -> Option<Self> {
        let (header, bytes) = (input.header, input.bytes);
        let headers = header.section_headers(LE, bytes).ok()?;
        let names_position = header.shstrndx(LE, bytes).ok()? as usize;
        let table = header.sections(LE, bytes).ok()?;
        let mut sections = Self {
            headers: headers.to_vec(),
            names: headers.get(names_position)?.data(LE, bytes).ok()?.to_vec(),
            names_position,
            described_bytes: header.e_shoff(LE) as usize + size_of_val(headers),
        };
        for (position, section) in headers.iter().enumerate() {
            if let len @ 1.. = section.data(LE, bytes).ok()?.len() {
                let end = section.sh_offset(LE) as usize + len;
                sections.described_bytes = sections.described_bytes.max(end);
            }
            // The output has a section of that name of its own.
            if table.section_name(LE, section).ok()? == b".interp" {
                sections.headers[position].sh_name = sections.add_name(".ptrpress.interp");
            }
        }
        (headers.len() < usize::from(elf::SHN_LORESERVE) - 16).then_some(sections)
    }

    /// Cuts each loaded segment wherever another segment, or the dynamic strings, start or end.
    fn from_segments(input: &Input) -> Self {
        let mut sections = Self::default();
        let nowhere = Place::default();
        sections.add("", elf::SHT_NULL, SectionFlags(0), nowhere, 0);
        let span = |it: &Segment| it.p_vaddr(LE)..it.p_vaddr(LE).saturating_add(it.p_filesz(LE));
        let strings = input.tag(elf::DT_STRTAB).unwrap_or(0);
        let strings = strings..strings.saturating_add(input.tag(elf::DT_STRSZ).unwrap_or(0));
        let spans = input.segments.iter().map(span).chain([strings.clone()]);
        let mut cuts: Vec<u64> = spans.flat_map(|span| [span.start, span.end]).collect();
        cuts.sort_unstable();
        cuts.dedup();
        let header_end = u64::from(input.header.e_ehsize(LE));
        for load in input.of_type(elf::PT_LOAD) {
            let mut flags = elf::SHF_ALLOC;
            for (permission, flag) in [(elf::PF_W, elf::SHF_WRITE), (elf::PF_X, elf::SHF_EXECINSTR)]
            {
                if load.p_flags(LE).contains(permission) {
                    flags |= flag;
                }
            }
            let place = |address: u64, end: u64| Place {
                address,
                offset: load.p_offset(LE) + (address - load.p_vaddr(LE)),
                len: end - address,
            };
            for piece in cuts.windows(2).filter(|it| span(load).contains(&it[0])) {
                let within = |kind| input.of_type(kind).find(|it| span(it).contains(&piece[0]));
                let place = place(piece[0], piece[1]);
                if place.offset < header_end || within(elf::PT_PHDR).is_some() {
                    continue;
                } else if within(elf::PT_DYNAMIC).is_some() {
                    sections.add(".dynamic", elf::SHT_DYNAMIC, flags, place, 1);
                } else if strings.contains(&piece[0]) {
                    sections.add(".dynstr", elf::SHT_STRTAB, elf::SHF_ALLOC, place, 1);
                } else if let Some(align) = within(elf::PT_NOTE).map(|note| note.p_align(LE)) {
                    sections.add(".note", elf::SHT_NOTE, elf::SHF_ALLOC, place, align);
                } else {
                    sections.add(".ptrpress.program", elf::SHT_PROGBITS, flags, place, 1);
                }
            }
            let zeros = place(span(load).end, load.p_vaddr(LE) + load.p_memsz(LE));
            if zeros.len > 0 {
                sections.add(".bss", elf::SHT_NOBITS, flags, zeros, 1);
            }
            let end = (load.p_offset(LE) + load.p_filesz(LE)) as usize;
            sections.described_bytes = sections.described_bytes.max(end);
        }
        let headers = &sections.headers;
        let position = |kind| headers.iter().position(|it| it.sh_type(LE) == kind);
        if let Some((dynamic, strings)) = position(elf::SHT_DYNAMIC).zip(position(elf::SHT_STRTAB))
        {
            let dynamic = &mut sections.headers[dynamic];
            dynamic.sh_link.set(LE, strings as u32);
            (dynamic.sh_entsize).set(LE, size_of::<elf::Dyn64<LE>>() as u64);
        }
        sections.names_position = sections.headers.len();
        sections.add(".shstrtab", elf::SHT_STRTAB, SectionFlags(0), nowhere, 1);
        sections
    }

    fn add_name(&mut self, name: &str) -> U32<LE> {
        let offset = self.names.len() as u32;
        self.names.extend(name.bytes().chain([0]));
        U32::new(LE, offset)
    }

    pub fn add(
        &mut self,
        name: &str,
        kind: SectionType,
        flags: SectionFlags,
        place: Place,
        align: u64,
    ) {
        let sh_name = self.add_name(name);
        self.headers.push(SectionHeader64 {
            sh_name,
            sh_type: U32::new(LE, kind),
            sh_flags: U64::new(LE, flags),
            sh_addr: U64::new(LE, place.address),
            sh_offset: U64::new(LE, place.offset),
            sh_size: U64::new(LE, place.len),
            sh_link: U32::new(LE, 0),
            sh_info: U32::new(LE, 0),
            sh_addralign: U64::new(LE, align),
            sh_entsize: U64::new(LE, 0),
        });
    }
}
