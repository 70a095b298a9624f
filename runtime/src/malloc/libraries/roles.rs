//! What each entry point of jemalloc 5.3, gperftools 2.10 and mimalloc 2.0 does with a block.
//!
//! A number is the position of an argument. One that is missing here makes no block that is worth
//! pooling, and takes none.

use Alignment::{Flags, Given, Usual};
use Role::*;
use Size::{Bytes, Product};

pub type Arguments = [u64; 6];

/// From jemalloc_macros.h. The bits between them choose a cache, which no block's contents depend on.
const MALLOCX_LG_ALIGN: u64 = 0x3f;
const MALLOCX_ZERO: u64 = 0x40;
const MALLOCX_ARENA: u64 = 0xfff << 20;

#[derive(Clone, Copy)]
pub enum Size {
    Bytes(usize),
    /// Of this argument and the next.
    Product(usize),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Alignment {
    Usual,
    Given(usize),
    /// jemalloc's, which also ask for zeros or an arena.
    Flags(usize),
}

/// Where a function's arguments say what block it is to give.
#[derive(Clone, Copy)]
pub struct Request {
    size: Size,
    pub alignment: Alignment,
    zeroes: bool,
}

impl Request {
    pub fn size(self, arguments: &Arguments) -> usize {
        match self.size {
            Bytes(at) => arguments[at] as usize,
            Product(at) => arguments[at].saturating_mul(arguments[at + 1]) as usize,
        }
    }

    fn flags(self, arguments: &Arguments) -> u64 {
        match self.alignment {
            Flags(at) => arguments[at],
            _ => 0,
        }
    }

    pub fn alignment(self, arguments: &Arguments) -> usize {
        match self.alignment {
            Given(at) => arguments[at] as usize,
            _ => 1 << (self.flags(arguments) & MALLOCX_LG_ALIGN),
        }
    }

    pub fn zeroes(self, arguments: &Arguments) -> bool {
        self.zeroes || self.flags(arguments) & MALLOCX_ZERO != 0
    }

    /// An arena may have memory of a special kind, and can be freed as a whole.
    pub fn names_arena(self, arguments: &Arguments) -> bool {
        self.flags(arguments) & MALLOCX_ARENA != 0
    }
}

#[derive(Clone, Copy)]
pub enum Role {
    Allocate(Request),
    /// As `posix_memalign`.
    AllocateInto(Request),
    Free,
    /// Returns the usable size of this block.
    Measure(usize),
    /// Asks something else about this block, and changes nothing.
    Ask(usize),
    Resize(usize, Request),
    /// Frees the block when it fails, as `reallocf`.
    ResizeOrFree(usize, Request),
    /// As `reallocarr`.
    ResizeInPlaceOf(Request),
    /// From then on, the library has to see every allocation.
    TakeOver,
    ControlByName,
    ControlByNumbers,
    Property,
    Mallinfo,
}

const fn plain(size: Size, alignment: Alignment) -> Request {
    Request {
        size,
        alignment,
        zeroes: false,
    }
}

const fn zeros(size: Size, alignment: Alignment) -> Request {
    Request {
        zeroes: true,
        ..plain(size, alignment)
    }
}

/// Programs reach it through the virtual table of `MallocExtension::instance()`.
pub const VIRTUAL_MEASURE: &str = "_ZN22TCMallocImplementation16GetAllocatedSizeEPKv";

#[rustfmt::skip]
static ROLES: &[(Role, &str)] = &[
    (Allocate(plain(Bytes(0), Usual)),
        "malloc __libc_malloc _Znwm _Znam _ZnwmRKSt9nothrow_t _ZnamRKSt9nothrow_t \
         tc_malloc tc_malloc_skip_new_handler tc_new tc_newarray tc_new_nothrow tc_newarray_nothrow \
         mi_malloc mi_malloc_small mi_new mi_new_nothrow"),
    (Allocate(zeros(Bytes(0), Usual)), "mi_zalloc mi_zalloc_small"),
    (Allocate(plain(Product(0), Usual)), "mi_mallocn mi_new_n"),
    (Allocate(zeros(Product(0), Usual)), "calloc __libc_calloc tc_calloc mi_calloc"),
    (Allocate(plain(Bytes(0), Flags(1))), "mallocx"),
    (Allocate(plain(Bytes(0), Given(1))),
        "_ZnwmSt11align_val_t _ZnamSt11align_val_t _ZnwmSt11align_val_tRKSt9nothrow_t \
         _ZnamSt11align_val_tRKSt9nothrow_t \
         tc_new_aligned tc_newarray_aligned tc_new_aligned_nothrow tc_newarray_aligned_nothrow \
         mi_malloc_aligned mi_new_aligned mi_new_aligned_nothrow"),
    (Allocate(zeros(Bytes(0), Given(1))), "mi_zalloc_aligned"),
    (Allocate(zeros(Product(0), Given(2))), "mi_calloc_aligned"),
    (Allocate(plain(Bytes(1), Given(0))), "__libc_memalign tc_memalign mi_memalign mi_aligned_alloc"),
    (AllocateInto(plain(Bytes(2), Given(1))), "tc_posix_memalign mi_posix_memalign"),

    (Free,
        "free cfree vfree __libc_free __libc_cfree free_sized free_aligned_sized dallocx sdallocx \
         _ZdlPv _ZdlPvm _ZdlPvRKSt9nothrow_t _ZdlPvSt11align_val_t _ZdlPvmSt11align_val_t \
         _ZdlPvSt11align_val_tRKSt9nothrow_t \
         _ZdaPv _ZdaPvm _ZdaPvRKSt9nothrow_t _ZdaPvSt11align_val_t _ZdaPvmSt11align_val_t \
         _ZdaPvSt11align_val_tRKSt9nothrow_t \
         tc_free tc_cfree tc_free_sized tc_delete tc_delete_sized tc_delete_nothrow tc_delete_aligned \
         tc_delete_sized_aligned tc_delete_aligned_nothrow tc_deletearray tc_deletearray_sized \
         tc_deletearray_nothrow tc_deletearray_aligned tc_deletearray_sized_aligned \
         tc_deletearray_aligned_nothrow \
         mi_free mi_cfree mi_free_size mi_free_aligned mi_free_size_aligned"),

    // `xallocx` cannot change a small block's class, and then returns the size that it has.
    (Measure(0),
        "malloc_usable_size malloc_size sallocx xallocx tc_malloc_size MallocExtension_GetAllocatedSize \
         mi_usable_size mi_malloc_size mi_malloc_usable_size"),
    (Measure(1), VIRTUAL_MEASURE),
    (Ask(0), "MallocExtension_GetOwnership mi_expand mi__expand mi_check_owned mi_is_in_heap_region"),
    (Ask(1), "_ZN22TCMallocImplementation12GetOwnershipEPKv mi_heap_check_owned mi_heap_contains_block"),

    (Resize(0, plain(Bytes(1), Usual)), "realloc __libc_realloc tc_realloc mi_realloc mi_new_realloc"),
    (Resize(0, plain(Product(1), Usual)), "reallocarray mi_reallocarray mi_reallocn mi_new_reallocn"),
    (Resize(0, zeros(Bytes(1), Usual)), "mi_rezalloc"),
    (Resize(0, zeros(Product(1), Usual)), "mi_recalloc"),
    (Resize(0, plain(Bytes(1), Flags(2))), "rallocx"),
    (Resize(0, plain(Bytes(1), Given(2))), "mi_realloc_aligned mi_realloc_aligned_at"),
    (Resize(0, zeros(Bytes(1), Given(2))), "mi_rezalloc_aligned mi_rezalloc_aligned_at"),
    (Resize(0, zeros(Product(1), Given(3))),
        "mi_recalloc_aligned mi_recalloc_aligned_at mi_aligned_recalloc mi_aligned_offset_recalloc"),
    (Resize(1, plain(Bytes(2), Usual)), "mi_heap_realloc"),
    (Resize(1, plain(Product(2), Usual)), "mi_heap_reallocn"),
    (Resize(1, zeros(Bytes(2), Usual)), "mi_heap_rezalloc"),
    (Resize(1, zeros(Product(2), Usual)), "mi_heap_recalloc"),
    (Resize(1, plain(Bytes(2), Given(3))), "mi_heap_realloc_aligned mi_heap_realloc_aligned_at"),
    (Resize(1, zeros(Bytes(2), Given(3))), "mi_heap_rezalloc_aligned mi_heap_rezalloc_aligned_at"),
    (Resize(1, zeros(Product(2), Given(4))), "mi_heap_recalloc_aligned mi_heap_recalloc_aligned_at"),
    (ResizeOrFree(0, plain(Bytes(1), Usual)), "reallocf mi_reallocf"),
    (ResizeOrFree(1, plain(Bytes(2), Usual)), "mi_heap_reallocf"),
    (ResizeInPlaceOf(plain(Product(1), Usual)), "reallocarr mi_reallocarr"),

    (TakeOver,
        "MallocHook_AddNewHook MallocHook_SetNewHook MallocHook_AddDeleteHook MallocHook_SetDeleteHook \
         mi_heap_set_default mi_heap_visit_blocks"),
    (ControlByName, "mallctl"),
    (ControlByNumbers, "mallctlbymib"),
    (Property, "_ZN22TCMallocImplementation18GetNumericPropertyEPKcPm"),
    (Mallinfo, "mallinfo tc_mallinfo"),
];

pub fn all() -> impl Iterator<Item = (&'static [u8], &'static Role)> {
    ROLES.iter().flat_map(|(role, names)| {
        (names.split_ascii_whitespace()).map(move |name| (name.as_bytes(), role))
    })
}

/// Whether a function that has no role sounds as if it took a block. A later version may have such.
pub fn may_take_block(name: &[u8]) -> bool {
    const PARTS: &str = "free delete realloc recalloc rezalloc allocx expand usable owned visit";
    const HARMLESS: &str = "nallocx tc_nallocx mi_heap_delete mi_register_deferred_free";
    let has = |part: &str| memchr::memmem::find(name, part.as_bytes()).is_some();
    match name.strip_prefix(b"_Z") {
        Some(mangled) => mangled.starts_with(b"d"),
        None => PARTS.split(' ').any(has) && !HARMLESS.split(' ').any(|it| it.as_bytes() == name),
    }
}

/// Whether a function's effect depends on the blocks that were made before its first call too.
pub fn needs_every_block(name: &[u8]) -> bool {
    matches!(name, b"mi_heap_set_default" | b"mi_heap_visit_blocks")
}
