//! The ELF files that are loaded, and their unwind tables.
//!
//! They come from the kernel's list of mappings, because asking the loader means taking its lock, which a thread
//! that waits for ours may hold.

use std::ops::Range;
use std::rc::Rc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use analysis::reason::Reason;
use analysis::site::Site;
use gimli::{
    BaseAddresses, CfaRule, EhFrame, EhFrameHdr, EndianSlice, FrameDescriptionEntry, LittleEndian,
    RegisterRule, UnwindContext, UnwindSection, X86_64,
};
use goblin::container::{Container, Ctx, Endian};
use goblin::elf::program_header::{PT_DYNAMIC, PT_GNU_EH_FRAME, PT_GNU_RELRO, PT_LOAD};
use goblin::elf::{Elf, ProgramHeader};
use goblin::elf64::header::{ELFMAG, SIZEOF_EHDR};
use goblin::elf64::program_header::SIZEOF_PHDR;
use lifter::elf::{Bias, FileAddress, LiveAddress};

use super::maps::{self, MappedFile, Mapping};
use super::rewritten;
use crate::os::pages::Visits;
use crate::os::{ranges, sys};

type Bytes = EndianSlice<'static, LittleEndian>;

static MAY_HAVE_CHANGED: AtomicBool = AtomicBool::new(true);

pub fn suspect_change() {
    MAY_HAVE_CHANGED.store(true, Relaxed);
}

/// One executable segment, and what goes with it.
pub struct Module {
    pub path: String,
    pub inode: u64,
    pub bias: Bias,
    pub text: Range<u64>,
    pub is_loader: bool,
    pub is_runtime: bool,
    pub dynamic: Option<u64>,
    /// `.eh_frame_hdr`, and the segment that it shares with `.eh_frame`.
    unwind_tables: Option<(u64, Range<u64>)>,
    /// `PT_GNU_RELRO`, which has the tables of computed gotos in position-independent code.
    relocated: Option<Range<u64>>,
    visits: Rc<Visits>,
}

/// More than most unwind entries take.
const ENTRY_BYTES: u64 = 256;

impl Module {
    /// Its code as it is now, with patches.
    pub fn code(&self, range: Range<u64>) -> &[u8] {
        let range = range.start.max(self.text.start)..range.end.min(self.text.end);
        self.visits.announce(range.clone(), &self.text);
        // SAFETY: a module is forgotten before it is unmapped, and patched only under the lock.
        unsafe { sys::memory(range) }
    }

    /// The bytes from `start` to the end of the read-only segment with the unwind tables, where
    /// linkers also put `.rodata`, or to the end of the constants that the loader has relocated.
    pub fn constants(&self, start: u64) -> Option<&'static [u8]> {
        let unchanged =
            (self.unwind_tables.as_ref().map(|it| &it.1)).filter(|it| it.contains(&start));
        // Only pages that are as the file has them can be given back.
        unchanged.inspect(|segment| self.visits.announce(start..start + 1, segment));
        let segment = unchanged.or(self.relocated.as_ref().filter(|it| it.contains(&start)))?;
        // SAFETY: as above.
        Some(unsafe { sys::memory(start..segment.end) })
    }

    /// Where `site` is, if that is in this module's code.
    pub fn locate(&self, site: &Site) -> Option<u64> {
        let address = self.bias.live(FileAddress(site.address)).0;
        (self.name() == site.module && self.text.contains(&address)).then_some(address)
    }

    pub fn name(&self) -> &str {
        match rewritten::program().filter(|program| program.bias == self.bias) {
            Some(program) => program.bundle.name,
            None => self.path.rsplit('/').next().unwrap_or_default(),
        }
    }

    pub fn site(&self, address: u64) -> Site {
        Site {
            module: self.name().to_owned(),
            address: self.bias.file(LiveAddress(address)).0,
        }
    }

    /// The entry for the last function that starts at or before `address`, or else for the first.
    pub fn entry_near(
        &self,
        address: u64,
    ) -> Option<(FrameDescriptionEntry<Bytes>, EhFrame<Bytes>, BaseAddresses)> {
        let (header, segment) = self.unwind_tables.clone()?;
        let bases = BaseAddresses::default().set_eh_frame_hdr(header);
        let table = header;
        let header = EhFrameHdr::new(self.constants(header)?, LittleEndian)
            .parse(&bases, 8)
            .ok()?;
        // Linkers write two words of 4 bytes for each function.
        let table_bytes = 8 * header.table()?.iter(&bases).size_hint().1? as u64;
        self.visits
            .announce_search(table..table + table_bytes, &segment);
        let start = header.eh_frame_ptr().direct().ok()?;
        let (frames, bases) = (
            EhFrame::new(self.constants(start)?, LittleEndian),
            bases.set_eh_frame(start),
        );
        let offset = header
            .table()?
            .lookup(address, &bases)
            .and_then(|pointer| pointer.direct())
            .ok()?
            .checked_sub(start)?;
        self.visits
            .announce(start + offset..start + offset + ENTRY_BYTES, &segment);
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

    /// The function that has `address` in it.
    pub fn function_around(&self, address: u64) -> Option<Range<u64>> {
        self.function_at(address).filter(|it| it.contains(&address))
    }

    /// From the stack and frame pointers of a call that returns to `address`, those of its caller's call.
    ///
    /// # Safety
    /// They must be those of a call that this thread is in.
    pub unsafe fn unwind(&self, address: u64, stack: u64, frame: u64) -> Option<(u64, u64)> {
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
            // SAFETY: the caller's: a slot of a frame that is on this thread's stack.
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

#[derive(Default)]
pub struct Modules {
    pub all: Vec<Module>,
    /// Executable mappings that belong to no module, or that the program can write to.
    pub other_code: Vec<Range<u64>>,
    /// The kernel shares a ring of requests with the program.
    pub has_ring: bool,
    pub visits: Rc<Visits>,
}

impl Modules {
    pub fn at(&self, address: u64) -> Option<&Module> {
        self.all
            .iter()
            .find(|module| module.text.contains(&address))
    }

    pub fn has_code_in(&self, range: &Range<u64>) -> bool {
        self.all
            .iter()
            .any(|module| ranges::overlap(&module.text, range))
    }

    /// Like [`Self::at`], with the list brought up to date. Fails if no module is known to be there,
    /// and the list cannot be had anew.
    pub fn find(&mut self, address: u64) -> Result<Option<&Module>, Reason> {
        let is_stale = MAY_HAVE_CHANGED.load(Relaxed) || self.at(address).is_none();
        let refreshed = if is_stale { self.refresh() } else { Ok(()) };
        self.at(address)
            .map_or(refreshed.map(|()| None), |module| Ok(Some(module)))
    }

    /// Brings the list up to date for an address that may be in a new module, or well in generated code.
    pub fn notice(&mut self, address: u64) {
        if self.at(address).is_none() && MAY_HAVE_CHANGED.load(Relaxed) {
            _ = self.refresh();
        }
    }

    pub fn program(&self) -> Option<&Module> {
        // SAFETY: reads the loader's copy of the auxiliary vector.
        self.at(unsafe { libc::getauxval(libc::AT_ENTRY) })
    }

    /// Keeps the list as it is if it cannot be had anew.
    pub fn refresh(&mut self) -> Result<(), Reason> {
        MAY_HAVE_CHANGED.store(false, Relaxed);
        let text = maps::read()?;
        let mappings: Vec<Mapping> = text.lines().filter_map(Mapping::parse).collect();
        *self = Self {
            has_ring: mappings.iter().any(|mapping| {
                mapping.path.contains("[io_uring]") || mapping.path.ends_with("[aio]")
            }),
            visits: Rc::clone(&self.visits),
            ..Self::default()
        };
        // An executable stack has only trampolines for nested functions, and the vsyscall page is emulated.
        let code = mappings.iter().filter(|mapping| {
            mapping.permissions.contains('x')
                && !matches!(mapping.path, "[stack]" | "[vsyscall]")
                && !rewritten::holds_code(mapping.range.start)
        });
        for mapping in code {
            let is_plain = mapping.permissions == "r-xp" && !mapping.path.is_empty();
            // Patches cut a segment into several mappings.
            if is_plain
                && self
                    .all
                    .last()
                    .is_some_and(|it| it.text.contains(&mapping.range.start))
            {
                continue;
            }
            match is_plain.then(|| {
                module(
                    &MappedFile::around(mapping, &mappings),
                    mapping,
                    &self.visits,
                )
            }) {
                Some(Some(module)) => self.all.push(module),
                _ => self.other_code.push(mapping.range.clone()),
            }
        }
        Ok(())
    }
}

/// The module that `file` is loaded as, if `mapping` is its code.
fn module(file: &MappedFile, mapping: &Mapping, visits: &Rc<Visits>) -> Option<Module> {
    let header = file.read(0, SIZEOF_EHDR)?;
    let header = Elf::parse_header(&header)
        .ok()
        .filter(|it| it.e_ident.starts_with(ELFMAG))?;
    let count = usize::from(header.e_phnum);
    let table = file.read(header.e_phoff, count * SIZEOF_PHDR)?;
    let context = Ctx::new(Container::Big, Endian::Little);
    let segments = ProgramHeader::parse(&table, 0, count, context).ok()?;
    let of_type = |kind| {
        segments
            .iter()
            .filter(move |segment| segment.p_type == kind)
    };
    let bias_of = |segment: &ProgramHeader| {
        (mapping.range.start.wrapping_sub(mapping.offset))
            .wrapping_sub(segment.p_vaddr.wrapping_sub(segment.p_offset))
    };
    let range = |bias: u64, segment: &ProgramHeader| {
        let start = bias.wrapping_add(segment.p_vaddr);
        start..start.saturating_add(segment.p_filesz)
    };
    let is_loaded = |bias: u64, segment: &ProgramHeader| {
        file.offset_at(range(bias, segment).start) == Some(segment.p_offset)
    };
    let first = of_type(PT_LOAD).next()?;
    let code = of_type(PT_LOAD).find(|segment| {
        let text = range(bias_of(segment), segment);
        segment.is_executable()
            && (sys::page_down(text.start)..text.end).contains(&mapping.range.start)
            && is_loaded(bias_of(segment), first)
    })?;
    let (bias, text) = (bias_of(code), range(bias_of(code), code));
    let start_of = |kind| {
        let segment = of_type(kind).find(|segment| is_loaded(bias, segment));
        segment.map(|segment| range(bias, segment).start)
    };
    Some(Module {
        path: mapping.path.to_owned(),
        inode: mapping.inode,
        visits: Rc::clone(visits),
        bias: Bias(bias),
        // SAFETY: reads the loader's copy of the auxiliary vector.
        is_loader: bias != 0 && bias == unsafe { libc::getauxval(libc::AT_BASE) },
        is_runtime: text.contains(&(suspect_change as *const () as u64)),
        text,
        dynamic: start_of(PT_DYNAMIC),
        relocated: (of_type(PT_GNU_RELRO).find(|segment| is_loaded(bias, segment)))
            .map(|segment| range(bias, segment)),
        unwind_tables: start_of(PT_GNU_EH_FRAME).and_then(|header| {
            let loads = of_type(PT_LOAD).filter(|segment| !segment.is_write());
            let mut loads = loads.map(|segment| range(bias, segment));
            Some((header, loads.find(|segment| segment.contains(&header))?))
        }),
    })
}
