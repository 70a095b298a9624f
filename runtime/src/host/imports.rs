//! What a loaded module imports.

use std::ffi::CStr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use goblin::elf64::dynamic::{
    DT_JMPREL, DT_NULL, DT_PLTRELSZ, DT_RELA, DT_RELASZ, DT_STRTAB, DT_SYMTAB, Dyn,
};
use goblin::elf64::reloc::{self, R_X86_64_GLOB_DAT, R_X86_64_JUMP_SLOT, Rela};
use goblin::elf64::sym::Sym;

use super::maps::{self, Mapping};
use super::modules::Module;
use crate::os::sys;

impl Module {
    fn dynamic_value(&self, tag: u64) -> Option<u64> {
        let dynamic = self.dynamic? as *const Dyn;
        // SAFETY: the loader has read the section to its DT_NULL.
        let entries = (0..).map(|position| unsafe { *dynamic.add(position) });
        entries
            .take_while(|entry| entry.d_tag != DT_NULL)
            .find(|entry| entry.d_tag == tag)
            .map(|entry| entry.d_val)
    }

    /// glibc relocates these in place, unless the section is read-only.
    fn dynamic_address(&self, tag: u64) -> Option<u64> {
        self.dynamic_value(tag).map(|value| {
            if value < self.bias.0 {
                value + self.bias.0
            } else {
                value
            }
        })
    }

    fn relocations(&self, (start, size): (u64, u64)) -> Option<&'static [Rela]> {
        let count = self.dynamic_value(size)? as usize / size_of::<Rela>();
        // SAFETY: here and below, tables that the loader has used itself.
        Some(unsafe {
            std::slice::from_raw_parts(self.dynamic_address(start)? as *const Rela, count)
        })
    }

    /// Has its PLT lead to `ours` for the function of this `name`, unless that is bound to another than `usual`.
    /// The function's address, as the module sees it, stays the same.
    pub fn redirect(&self, name: &CStr, usual: u64, ours: u64) {
        let relocations = self
            .relocations((DT_JMPREL, DT_PLTRELSZ))
            .unwrap_or_default();
        let is_meant = |it: &&Rela| {
            reloc::r_type(it.r_info) == R_X86_64_JUMP_SLOT
                && self.name_of(it) == Some(name.to_bytes())
        };
        for slot in
            (relocations.iter().filter(is_meant)).map(|it| it.r_offset.wrapping_add(self.bias.0))
        {
            // SAFETY: the loader's own word, which it may be writing at the same time.
            let word = unsafe { AtomicU64::from_ptr(slot as *mut u64) };
            let bound = word.load(Relaxed);
            if usual == 0 || bound != usual && !self.text.contains(&bound) {
                continue;
            }
            let text = maps::read().unwrap_or_default();
            let mapping =
                (text.lines().filter_map(Mapping::parse)).find(|it| it.range.contains(&slot));
            let protect = |protection| {
                // SAFETY: the page ends up as it was.
                unsafe { sys::protect(sys::page_down(slot), sys::PAGE, protection) }.is_ok()
            };
            match mapping.map(|it| it.permissions) {
                Some("rw-p") => word.store(ours, Relaxed),
                Some("r--p") if protect(sys::READ_WRITE) => {
                    word.store(ours, Relaxed);
                    protect(libc::PROT_READ);
                }
                _ => {}
            }
        }
    }

    /// The symbol that the GOT entry at `slot` is for.
    pub fn import(&self, slot: u64) -> Option<&'static [u8]> {
        // Linkers put the many relative relocations first.
        let tables = [(DT_JMPREL, DT_PLTRELSZ), (DT_RELA, DT_RELASZ)]
            .into_iter()
            .filter_map(|it| self.relocations(it));
        let is_import = |relocation: &&Rela| {
            matches!(
                reloc::r_type(relocation.r_info),
                R_X86_64_JUMP_SLOT | R_X86_64_GLOB_DAT
            )
        };
        let relocation = tables
            .flat_map(|table| table.iter().rev().filter(is_import))
            .find(|relocation| relocation.r_offset.wrapping_add(self.bias.0) == slot)?;
        self.name_of(relocation)
    }

    fn name_of(&self, relocation: &Rela) -> Option<&'static [u8]> {
        let (symbols, names) = (
            self.dynamic_address(DT_SYMTAB)? as *const Sym,
            self.dynamic_address(DT_STRTAB)?,
        );
        // SAFETY: see above.
        unsafe {
            let symbol = *symbols.add(reloc::r_sym(relocation.r_info) as usize);
            // A module may call its own function of a well-known name through the PLT.
            (symbol.st_shndx == 0)
                .then(|| CStr::from_ptr((names + u64::from(symbol.st_name)) as *const _).to_bytes())
        }
    }
}
