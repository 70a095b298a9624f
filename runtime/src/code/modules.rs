//! The ELF files that are loaded, and their unwind tables.
//!
//! They come from /proc/self/maps, because asking the loader means taking its lock, which a thread
//! that waits for ours may hold.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use analysis::site::Site;
use gimli::{
    BaseAddresses, CfaRule, EhFrame, EhFrameHdr, EndianSlice, FrameDescriptionEntry, LittleEndian,
    RegisterRule, UnwindContext, UnwindSection, X86_64,
};
use goblin::elf64::header::{ELFMAG, Header};
use goblin::elf64::program_header::{PT_DYNAMIC, PT_GNU_EH_FRAME, PT_LOAD, ProgramHeader};

use crate::{standalone, sys};

type Bytes = EndianSlice<'static, LittleEndian>;

static MAY_HAVE_CHANGED: AtomicBool = AtomicBool::new(true);

pub fn suspect_change() {
    MAY_HAVE_CHANGED.store(true, Relaxed);
}

/// One executable segment, and what goes with it.
#[derive(Clone, PartialEq, Eq)]
pub struct Module {
    pub path: String,
    pub bias: u64,
    pub text: Range<u64>,
    pub is_loader: bool,
    pub is_runtime: bool,
    pub dynamic: Option<u64>,
    /// `.eh_frame_hdr`, and the segment that it shares with `.eh_frame`.
    unwind_tables: Option<(u64, Range<u64>)>,
}

/// # Safety
/// The first page of a file must be mapped at `header`.
pub unsafe fn segments_at(header: u64) -> Option<&'static [ProgramHeader]> {
    // SAFETY: the caller's.
    let elf = Header::from_bytes(unsafe { &*(header as *const _) });
    let end = elf
        .e_phoff
        .checked_add(u64::from(elf.e_phnum) * size_of::<ProgramHeader>() as u64)?;
    let valid =
        elf.e_ident.starts_with(ELFMAG) && end <= sys::PAGE && elf.e_phoff.is_multiple_of(8);
    // SAFETY: they are inside that page.
    valid.then(|| unsafe {
        ProgramHeader::from_raw_parts((header + elf.e_phoff) as *const _, elf.e_phnum.into())
    })
}

pub fn memory(range: Range<u64>) -> &'static [u8] {
    // SAFETY: callers pass parts of a module that has code on the stack or is being loaded.
    unsafe {
        std::slice::from_raw_parts(
            range.start as *const u8,
            range.end.saturating_sub(range.start) as usize,
        )
    }
}

impl Module {
    pub fn name(&self) -> &str {
        match standalone::program().filter(|program| program.bias == self.bias) {
            Some(program) => program.bundle.name,
            None => self.path.rsplit('/').next().unwrap_or_default(),
        }
    }

    pub fn site(&self, address: u64) -> Site {
        Site {
            module: self.name().to_owned(),
            address: address.wrapping_sub(self.bias),
        }
    }

    /// The read-only segment with the unwind tables, where linkers also put `.rodata`.
    pub fn constants(&self) -> Option<Range<u64>> {
        Some(self.unwind_tables.clone()?.1)
    }

    /// The entry for the last function that starts at or before `address`, or else for the first.
    pub(super) fn entry_near(
        &self,
        address: u64,
    ) -> Option<(FrameDescriptionEntry<Bytes>, EhFrame<Bytes>, BaseAddresses)> {
        let (header, segment) = self.unwind_tables.clone()?;
        let bases = BaseAddresses::default().set_eh_frame_hdr(header);
        let header = EhFrameHdr::new(memory(header..segment.end), LittleEndian)
            .parse(&bases, 8)
            .ok()?;
        let start = header
            .eh_frame_ptr()
            .direct()
            .ok()
            .filter(|start| segment.contains(start))?;
        let (frames, bases) = (
            EhFrame::new(memory(start..segment.end), LittleEndian),
            bases.set_eh_frame(start),
        );
        let offset = header
            .table()?
            .lookup(address, &bases)
            .and_then(|pointer| pointer.direct())
            .ok()?
            .checked_sub(start)?;
        let entry = frames
            .fde_from_offset(
                &bases,
                gimli::EhFrameOffset(offset as usize),
                EhFrame::cie_from_offset,
            )
            .ok()?;
        Some((entry, frames, bases))
    }

    /// The last function that starts at or before `address`, which may end before it too.
    pub fn function_at(&self, address: u64) -> Option<Range<u64>> {
        let (entry, ..) = self.entry_near(address)?;
        let function = entry.initial_address()..entry.end_address().min(self.text.end);
        (self.text.start..=address)
            .contains(&function.start)
            .then_some(function)
    }

    /// From the stack and frame pointers of a call that returns to `address`, those of its caller's call.
    pub fn unwind(&self, address: u64, stack: u64, frame: u64) -> Option<(u64, u64)> {
        let (entry, frames, bases) = self.entry_near(address - 1)?;
        let mut context = UnwindContext::new();
        let row = entry
            .unwind_info_for_address(&frames, &bases, &mut context, address - 1)
            .ok()?;
        let top = match *row.cfa() {
            CfaRule::RegisterAndOffset {
                register: X86_64::RSP,
                offset,
            } => (stack + 8).checked_add_signed(offset)?,
            CfaRule::RegisterAndOffset {
                register: X86_64::RBP,
                offset,
            } => frame.checked_add_signed(offset)?,
            _ => return None,
        };
        let saved = |offset: i64| {
            top.checked_add_signed(offset)
                .filter(|slot| (stack..stack + (1 << 20)).contains(slot))
        };
        let frame = match row.register(X86_64::RBP) {
            // SAFETY: a slot of a frame that is on this thread's stack.
            Some(RegisterRule::Offset(offset)) => unsafe {
                (saved(offset)? as *const u64).read_unaligned()
            },
            _ => frame,
        };
        let Some(RegisterRule::Offset(offset)) = row.register(X86_64::RA) else {
            return None;
        };
        Some((saved(offset)?, frame))
    }
}

/// One line of /proc/self/maps.
struct Mapping<'a> {
    range: Range<u64>,
    permissions: &'a str,
    offset: u64,
    path: &'a str,
}

impl<'a> Mapping<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let number = |text| u64::from_str_radix(text, 16).ok();
        let mut columns = line.splitn(6, ' ');
        let (start, end) = columns.next()?.split_once('-')?;
        let (permissions, offset) = (columns.next()?, number(columns.next()?)?);
        let path = columns.nth(2).unwrap_or_default().trim_start();
        Some(Self {
            range: number(start)?..number(end)?,
            permissions,
            offset,
            path: path.strip_suffix(" (deleted)").unwrap_or(path),
        })
    }
}

#[derive(Default)]
pub struct Modules {
    pub all: Vec<Module>,
    /// Executable mappings that belong to no module, or that the program can write to.
    pub other_code: Vec<Range<u64>>,
    /// The kernel shares a ring of requests with the program.
    pub has_ring: bool,
}

impl Modules {
    pub fn at(&self, address: u64) -> Option<&Module> {
        self.all
            .iter()
            .find(|module| module.text.contains(&address))
    }

    pub fn program(&self) -> Option<&Module> {
        // SAFETY: reads the loader's copy of the auxiliary vector.
        self.at(unsafe { libc::getauxval(libc::AT_ENTRY) })
    }

    pub fn is_stale_for(&self, address: u64) -> bool {
        MAY_HAVE_CHANGED.load(Relaxed) || self.at(address).is_none()
    }

    pub fn refresh(&mut self) -> Option<()> {
        MAY_HAVE_CHANGED.store(false, Relaxed);
        let text = sys::File::open(c"/proc/self/maps", libc::O_RDONLY)?.read_all();
        let text = String::from_utf8_lossy(&text);
        let mappings: Vec<Mapping> = text.lines().filter_map(Mapping::parse).collect();
        *self = Self {
            has_ring: mappings.iter().any(|mapping| {
                mapping.path.contains("[io_uring]") || mapping.path.ends_with("[aio]")
            }),
            ..Self::default()
        };
        // An executable stack has only trampolines for nested functions, and the vsyscall page is emulated.
        let code = mappings.iter().enumerate().filter(|(_, mapping)| {
            mapping.permissions.contains('x')
                && !matches!(mapping.path, "[stack]" | "[vsyscall]")
                && !standalone::holds_code(mapping.range.start)
        });
        for (position, mapping) in code {
            let is_header = |other: &&Mapping| {
                other.path == mapping.path
                    && other.offset == 0
                    && other.permissions.starts_with('r')
            };
            let header = mappings[..=position]
                .iter()
                .rev()
                .filter(is_header)
                .filter(|_| !mapping.path.is_empty());
            match header
                .take(3)
                .find_map(|header| module(header.range.start, mapping))
                .filter(|_| mapping.permissions == "r-xp")
            {
                Some(module) if self.all.last() == Some(&module) => {}
                Some(module) => self.all.push(module),
                None => self.other_code.push(mapping.range.clone()),
            }
        }
        Some(())
    }
}

/// The module whose header is at `header`, if `mapping` is its code.
fn module(header: u64, mapping: &Mapping) -> Option<Module> {
    // SAFETY: the kernel has just listed it.
    let segments = unsafe { segments_at(header) }?;
    let loads = segments.iter().filter(|segment| segment.p_type == PT_LOAD);
    let bias = header.wrapping_sub(sys::page_down(loads.clone().next()?.p_vaddr));
    let range = |segment: &ProgramHeader| {
        bias.wrapping_add(segment.p_vaddr)..bias.wrapping_add(segment.p_vaddr + segment.p_filesz)
    };
    let holds = |range: &Range<u64>| {
        (sys::page_down(range.start)..range.end).contains(&mapping.range.start)
    };
    let text = loads
        .clone()
        .filter(|segment| segment.p_flags & libc::PF_X != 0)
        .map(range)
        .find(holds)?;
    let tables = segments
        .iter()
        .find(|segment| segment.p_type == PT_GNU_EH_FRAME)
        .map(|segment| range(segment).start);
    Some(Module {
        path: mapping.path.to_owned(),
        bias,
        // SAFETY: reads the loader's copy of the auxiliary vector.
        is_loader: header == unsafe { libc::getauxval(libc::AT_BASE) },
        is_runtime: text.contains(&(suspect_change as *const () as u64)),
        text,
        dynamic: segments
            .iter()
            .find(|segment| segment.p_type == PT_DYNAMIC)
            .map(|segment| range(segment).start),
        unwind_tables: tables.and_then(|header| {
            Some((
                header,
                loads.map(range).find(|segment| segment.contains(&header))?,
            ))
        }),
    })
}
