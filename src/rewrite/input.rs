//! The program to rewrite, and the reasons for refusing one.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, bail, ensure};
use lifter::Image;
use object::LittleEndian as LE;
use object::elf::{self, Dyn64, FileHeader64, ProgramHeader64, ProgramType};
use object::read::elf::{Dyn, FileHeader, ProgramHeader};
use runtime::program::{self, Unsupported};

use super::sections::Sections;
use crate::binary::{self, c_string};

pub const PAGE: u64 = 4096;
const MAX_INPUT_BYTES: u64 = 2 << 30;

pub type Segment = ProgramHeader64<LE>;

pub struct Input<'a> {
    /// Its module name.
    pub name: String,
    pub bytes: &'a [u8],
    pub header: &'a FileHeader64<LE>,
    pub segments: &'a [Segment],
    pub dynamic: &'a [Dyn64<LE>],
    pub sections: Sections,
    pub image: Image<'a>,
}

/// The file's contents and its permissions.
pub fn read(path: &Path) -> anyhow::Result<(Vec<u8>, u32)> {
    // Opening a pipe would wait for a writer.
    let metadata = fs::metadata(path)?;
    ensure!(metadata.is_file(), "it is not a regular file");
    ensure!(
        metadata.len() <= MAX_INPUT_BYTES,
        "it is larger than {} GiB",
        MAX_INPUT_BYTES >> 30
    );
    let mut bytes = Vec::new();
    File::open(path)?
        .take(MAX_INPUT_BYTES)
        .read_to_end(&mut bytes)?;
    Ok((bytes, metadata.mode() & 0o7777))
}

impl<'a> Input<'a> {
    pub fn parse(path: &Path, bytes: &'a [u8]) -> anyhow::Result<Self> {
        ensure!(
            !bytes.starts_with(b"#!"),
            "it is a script, not an ELF program: rewrite its interpreter"
        );
        let image = Image::parse(bytes)?;
        let header = FileHeader64::<LE>::parse(bytes).context("its ELF header is damaged")?;
        let segments = header.program_headers(LE, bytes)?;
        let dynamic = segments.iter().find_map(|it| it.dynamic(LE, bytes).ok()?);
        let mut input = Self {
            name: binary::module_name(path)?,
            bytes,
            header,
            segments,
            dynamic: dynamic.unwrap_or_default(),
            sections: Sections::default(),
            image,
        };
        match program::check(&c_string(path)) {
            Err(cause @ Unsupported::Rewritten) => bail!("{cause}"),
            _ if input.is_library() => {
                bail!("it is a shared library: rewrite a program that uses it")
            }
            Err(cause) => bail!("{cause}"),
            Ok(_) => input.check_segments()?,
        }
        input.sections = Sections::of(&input)?;
        Ok(input)
    }

    /// Some libraries, such as libc, can be run too. Old linkers set no flag on a program.
    fn is_library(&self) -> bool {
        let is_flagged = (self.tag(elf::DT_FLAGS_1)).is_some_and(|it| it & elf::DF_1_PIE.0 != 0);
        self.is_position_independent()
            && !is_flagged
            && (self.tag(elf::DT_SONAME).is_some() || self.of_type(elf::PT_INTERP).count() == 0)
    }

    /// What the kernel and the stub rely on, beyond what [`Image`] has checked.
    fn check_segments(&self) -> anyhow::Result<()> {
        let is_loaded = |segment: &&Segment| {
            self.offset_of(segment.p_vaddr(LE)) == Some(segment.p_offset(LE))
                && segment.data(LE, self.bytes).is_ok()
        };
        let is_single =
            |kind| self.of_type(kind).count() == 1 && self.of_type(kind).all(|it| is_loaded(&it));
        let is_mappable = |segment: &Segment| {
            segment.p_vaddr(LE) % PAGE == segment.p_offset(LE) % PAGE
                && segment.p_filesz(LE) <= segment.p_memsz(LE)
        };
        let kinds = [elf::PT_PHDR, elf::PT_INTERP, elf::PT_DYNAMIC];
        ensure!(
            kinds.into_iter().all(is_single)
                && self.of_type(elf::PT_LOAD).all(is_mappable)
                && self.segments.len() <= (PAGE as usize) / size_of::<Segment>(),
            "its program headers are damaged"
        );
        let entry = self.header.e_entry(LE);
        ensure!(
            self.image.is_code(entry),
            "it is damaged: its entry point is not in its code"
        );
        Ok(())
    }

    pub fn of_type(&self, kind: ProgramType) -> impl Iterator<Item = &'a Segment> + use<'a> {
        (self.segments.iter()).filter(move |segment| segment.p_type(LE) == kind)
    }

    pub fn tag(&self, wanted: elf::DynamicTag) -> Option<u64> {
        (self.dynamic.iter())
            .take_while(|entry| entry.d_tag(LE) != elf::DT_NULL)
            .find(|entry| entry.d_tag(LE) == wanted)
            .map(|entry| entry.d_val(LE))
    }

    pub fn is_position_independent(&self) -> bool {
        self.header.e_type(LE) == elf::ET_DYN
    }

    pub fn is_executable(&self, address: u64) -> bool {
        self.of_type(elf::PT_LOAD).any(|segment| {
            segment.p_flags(LE).contains(elf::PF_X)
                && address.wrapping_sub(segment.p_vaddr(LE)) < segment.p_filesz(LE)
        })
    }

    /// Where in the file the byte at `address` is.
    pub fn offset_of(&self, address: u64) -> Option<u64> {
        self.of_type(elf::PT_LOAD).find_map(|segment| {
            let distance = address.checked_sub(segment.p_vaddr(LE))?;
            (distance < segment.p_filesz(LE)).then(|| segment.p_offset(LE) + distance)
        })
    }

    /// The first page after the program's own segments.
    pub fn end(&self) -> u64 {
        let ends = (self.of_type(elf::PT_LOAD)).map(|it| it.p_vaddr(LE) + it.p_memsz(LE));
        ends.max().unwrap_or(0).next_multiple_of(PAGE)
    }
}
