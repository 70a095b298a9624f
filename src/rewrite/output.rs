//! Lays out the rewritten file.
//!
//! The table of program headers keeps its place and its size, which `strip` insists on. `PT_INTERP`
//! and `PT_PHDR` leave it, so the kernel starts the stub and not the loader, and two segments take
//! their slots. The stub gives the loader a second, complete table.

use analysis::plan::Plan;
use object::elf::{self, ProgramFlags, ProgramType, SectionFlags};
use object::pod::{bytes_of, bytes_of_slice};
use object::read::elf::{FileHeader, ProgramHeader};
use object::{LittleEndian as LE, U32, U64};
use runtime::config::Config;
use runtime::standalone::{Bundle, MAGIC, SEGMENT, VERSION};

use super::input::{Input, PAGE, Segment};
use super::placing::{Code, REGION_ALIGN};
use super::sections::{Place, Sections};
use super::stub;
use crate::run::RUNTIME;

/// The loader's table has room for this many headers that tools add to the file later.
const LATER_HEADERS: usize = 32;

/// The file so far. What is added lies at one distance from its address.
struct Writer {
    bytes: Vec<u8>,
    sections: Sections,
    first: Place,
}

impl Writer {
    fn address(&self) -> u64 {
        self.first.address + (self.bytes.len() as u64 - self.first.offset)
    }

    fn align(&mut self, align: u64) {
        let len = self.bytes.len().next_multiple_of(align as usize);
        self.bytes.resize(len, 0);
    }

    fn place(&self, address: u64, end: u64) -> Place {
        Place {
            address,
            offset: self.first.offset + (address - self.first.address),
            len: end - address,
        }
    }

    fn section(&mut self, name: &str, flags: SectionFlags, align: u64, contents: &[u8]) -> Place {
        self.align(align);
        let place = self.place(self.address(), self.address() + contents.len() as u64);
        if !contents.is_empty() {
            let (kind, flags) = (elf::SHT_PROGBITS, elf::SHF_ALLOC | flags);
            self.sections.add(name, kind, flags, place, align);
        }
        self.bytes.extend(contents);
        place
    }

    fn overwrite(&mut self, offset: u64, contents: &[u8]) {
        self.bytes[offset as usize..][..contents.len()].copy_from_slice(contents);
    }
}

pub fn build(input: &Input, plan: &Plan, config: &Config, code: &Code) -> anyhow::Result<Vec<u8>> {
    let offset = (input.bytes.len() as u64).next_multiple_of(PAGE);
    let mut file = Writer {
        bytes: input.bytes.to_vec(),
        sections: input.sections.clone(),
        first: Place {
            address: input.end(),
            offset,
            len: 0,
        },
    };
    file.align(PAGE);
    let (executable, data) = (elf::SHF_EXECINSTR, SectionFlags(0));
    file.section(".ptrpress.hot", executable, REGION_ALIGN, &code.hot);
    file.section(".ptrpress.cold", executable, 1, &code.cold);
    file.section(".ptrpress.tables", data, 1, &code.tables);
    let start = file.section(".ptrpress.start", executable, 16, &[0; stub::ROOM]);
    let text = file.place(input.end(), file.address());

    file.align(PAGE);
    let mark = [MAGIC, VERSION.to_le_bytes()].concat();
    let version = file.section(".ptrpress.version", data, 8, &mark);
    // A copy, since tools overwrite what they move.
    let path = (input.of_type(elf::PT_INTERP)).find_map(|it| it.data(LE, input.bytes).ok());
    let interpreter = file.section(".ptrpress.loader", data, 1, path.unwrap_or_default());
    let headers = input.segments.len() + stub::OWN_HEADERS + LATER_HEADERS;
    let room = vec![0; (headers * size_of::<Segment>()).next_multiple_of(PAGE as usize)];
    let table = file.section(".ptrpress.headers", data, PAGE, &room);
    // The regions answer for the program's own accesses. Those of libraries lead the JIT.
    let mut plan = plan.clone();
    plan.accesses.retain(|it| it.at.module != input.name);
    let bundle = postcard::to_allocvec(&Bundle {
        name: &input.name,
        config: &serde_json::to_vec(config)?,
        plan: &serde_json::to_vec(&plan)?,
        code: text.address..text.address + text.len,
        catalogue: &code.catalogue,
    })?;
    let bundle = file.section(".ptrpress.plan", data, 1, &bundle);
    let runtime = file.section(".ptrpress.runtime", data, PAGE, RUNTIME);
    // For patchelf to fill. With a path in it, gdb would take it that the kernel loads the
    // interpreter, and fail to set its breakpoint there.
    file.section(".interp", data, 1, &[0]);
    let rodata = file.place(version.address, file.address());

    let mut segments = input.segments.to_vec();
    let is_load = |it: &Segment| it.p_type(LE) == elf::PT_LOAD;
    let after = segments.iter().rposition(is_load).map_or(0, |at| at + 1);
    let loads = [(elf::PF_R | elf::PF_X, text), (elf::PF_R, rodata)];
    let loads = loads.map(|(flags, place)| segment(elf::PT_LOAD, flags, place, PAGE));
    segments.splice(after..after, loads);
    segments.retain(|it| ![elf::PT_PHDR, elf::PT_INTERP].contains(&it.p_type(LE)));
    file.overwrite(input.header.e_phoff(LE), bytes_of_slice(&segments));
    let own_headers: [Segment; stub::OWN_HEADERS] = [
        segment(elf::PT_PHDR, elf::PF_R, table, 8),
        segment(elf::PT_INTERP, elf::PF_R, interpreter, 1),
        segment(ProgramType(SEGMENT), elf::PF_R, bundle, 1),
    ];
    file.overwrite(table.offset, bytes_of_slice(&own_headers));

    let stub = stub::assemble(&stub::Addresses {
        stub: start.address,
        entry: input.header.e_entry(LE),
        interpreter: interpreter.address,
        headers: table.address..table.address + table.len,
        runtime: runtime.address,
        runtime_bytes: RUNTIME.len(),
    });
    file.overwrite(start.offset, &stub);
    Ok(finish(file, input, start.address))
}

/// Adds the section headers, and points the file header at them and at `entry`.
fn finish(mut file: Writer, input: &Input, entry: u64) -> Vec<u8> {
    let mut sections = std::mem::take(&mut file.sections);
    let names = &mut sections.headers[sections.names_position];
    names.sh_offset.set(LE, file.bytes.len() as u64);
    names.sh_size.set(LE, sections.names.len() as u64);
    file.bytes.extend(&sections.names);
    file.align(8);

    let mut header = *input.header;
    header.e_entry.set(LE, entry);
    header.e_shoff.set(LE, file.bytes.len() as u64);
    header.e_shnum.set(LE, sections.headers.len() as u16);
    (header.e_shentsize).set(LE, size_of_val(&sections.headers[0]) as u16);
    (header.e_shstrndx).set(LE, elf::SymbolSection(sections.names_position as u16));
    file.overwrite(0, bytes_of(&header));
    file.bytes.extend(bytes_of_slice(&sections.headers));
    // A self-extracting program looks for its archive at the end of its own file.
    file.bytes.extend(&input.bytes[sections.described_bytes..]);
    file.bytes
}

fn segment(kind: ProgramType, flags: ProgramFlags, place: Place, align: u64) -> Segment {
    Segment {
        p_type: U32::new(LE, kind),
        p_flags: U32::new(LE, flags),
        p_offset: U64::new(LE, place.offset),
        p_vaddr: U64::new(LE, place.address),
        p_paddr: U64::new(LE, place.address),
        p_filesz: U64::new(LE, place.len),
        p_memsz: U64::new(LE, place.len),
        p_align: U64::new(LE, align),
    }
}
