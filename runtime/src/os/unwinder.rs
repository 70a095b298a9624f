//! Lets the unwinder that is linked in run on glibc 2.34.
//!
//! Where it was built against 2.35 or later it imports `_dl_find_object`, which 2.34 lacks.

use std::ffi::{c_int, c_void};

/// The start of `struct dl_find_object` in <dlfcn.h>. The unwinder reads only the last.
#[repr(C)]
pub struct Found {
    unused: [u64; 4],
    eh_frame_header: u64,
}

/// Returns 0 if a module has `address`, and -1 if none does.
pub extern "C" fn find_object(address: u64, found: &mut Found) -> c_int {
    unsafe extern "C" fn visit(
        info: *mut libc::dl_phdr_info,
        _: usize,
        word: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader's description of a module, and the word that was passed to it below.
        let (info, word) = unsafe { (&*info, &mut *word.cast::<u64>()) };
        // SAFETY: as above.
        let segments =
            unsafe { std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()) };
        let of_type = |kind| segments.iter().filter(move |it| it.p_type == kind);
        let start = |segment: &libc::Elf64_Phdr| info.dlpi_addr.wrapping_add(segment.p_vaddr);
        let holds = of_type(libc::PT_LOAD).any(|it| word.wrapping_sub(start(it)) < it.p_memsz);
        if holds {
            *word = of_type(libc::PT_GNU_EH_FRAME).next().map_or(0, start);
        }
        holds.into()
    }
    found.eh_frame_header = address;
    // SAFETY: `visit` takes the address from that word, and leaves its answer there.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut found.eh_frame_header).cast()) - 1 }
}

/// Defines `_dl_find_object` for this object alone.
#[doc(hidden)]
#[macro_export]
macro_rules! define_find_object {
    () => {
        std::arch::global_asm!(
            ".text; .globl _dl_find_object; .hidden _dl_find_object; _dl_find_object: jmp {}",
            sym $crate::export::find_object
        );
    };
}
