//! The generic routines: loads and stores for any pool, which read its layout from its [`routes`].
//!
//! They do what lies within one word, longer loads, and stores of whole words. Anything else goes to the [`helper`],
//! as do a misfit, a record that has gone, and the access at which the thread's meter runs out. A store
//! that is half done by then is done again, which only a wider one than the CPU's own can be.
//!
//! No signal is handled in here, so they keep what they need below the stack pointer.

use std::arch::global_asm;
use std::mem::offset_of;
use std::sync::atomic::Ordering::Release;

use analysis::layout::WINDOW_BITS;
use emitter::descriptors::{
    ARENA_START, HOP_EXCEPTION, HOP_TO_ITSELF, Local, OUTLIER_BIT, PALETTE_MIX, PALETTE_SHIFT,
    PoolDescriptor, Request, SLOT_BITS, Scratch, TABLE_ADDRESS, Table, WINDOW_ENTRIES,
    WINDOW_PROBES, WindowEntry,
};

#[cfg(not(test))]
use super::helper;
use crate::os::ranges::RECORDS;
use crate::policy::code::GENERIC_ACCESS_COST;
use crate::store;
use crate::store::exceptions::{self, Directory, Place, Shelf};
use crate::store::routes::{Entry, Header, kind};
#[cfg(test)]
use tests::helper;

const FIRST_SLOT: usize = (ARENA_START >> SLOT_BITS) as usize;
/// Where a slot's descriptor would be if slots counted from address 0.
const POOLS: usize =
    TABLE_ADDRESS + offset_of!(Table, pools) - FIRST_SLOT * size_of::<PoolDescriptor>();
const WINDOW_TABLE: usize = TABLE_ADDRESS + offset_of!(Table, window_entries);

global_asm!(
    r"
    .set .Lsize, -48; .set .Ldone, -56; .set .Lfirst, -64; .set .Llast, -72; .set .Lbytes, -80
    .set .Lvalue, -88; .set .Lkept, -96; .set .Lcode, -104; .set .Lindex, -112

    .macro generic_enter size, slow
        mov [rsp - 8], rax; mov [rsp - 16], rcx; mov [rsp - 24], rdx; mov [rsp - 32], rsi; mov [rsp - 40], rdi
        mov dword ptr [rsp + .Lsize], \size
        mov rdx, [rip + ptrpress_local@gottpoff]
        sub dword ptr fs:[rdx + {meter}], {cost} * ((\size + 7) / 8); js \slow
        mov rax, [rsp + 8]
    .endm

    .macro generic_restore
        mov rax, [rsp - 8]; mov rcx, [rsp - 16]; mov rdx, [rsp - 24]; mov rsi, [rsp - 32]; mov rdi, [rsp - 40]
    .endm

    // From an address in rax to its index, its record in rsi, its word's entry in rdi and its byte in ecx.
    .macro generic_locate slow
        mov rdi, rax; shr rdi, {slot_bits}; mov rdi, [8 * rdi + {routes}]; test rdi, rdi; jz \slow
        sub rax, [rdi + {base}]; mov rcx, rax; mul qword ptr [rdi + {reciprocal}]
        cmp rdx, [rdi + {capacity}]; jae \slow
        mov [rsp + .Lindex], rdx; mov rsi, rdx; imul rdx, [rdi + {stride}]; imul rsi, [rdi + {record_bytes}]
        sub ecx, edx; add rsi, [rdi + {pool_base}]
        mov edx, ecx; and ecx, 7; and edx, -8; lea rdi, [rdi + 4 * rdx + {header_bytes}]
    .endm

    .macro generic_code
        movzx eax, word ptr [rdi + {record_offset}]; mov rax, [rsi + rax]; and rax, [rdi + {mask}]
    .endm

    // The value of a number's field, at its place in the word.
    .macro generic_number
        generic_code; xor rax, [rdi + {operand}]; add rax, [rdi + {addend}]
        mov cl, [rdi + {above_size}]; shl rax, cl; mov cl, [rdi + {above_end}]; shr rax, cl
    .endm

    // Goes to the entry of byte ecx in a split word, and on to that of the next field.
    .macro generic_first_field
        mov rdi, [rdi + {mask}]; mov [rsp + .Lbytes], rdi; mov edx, ecx; shl edx, 5; add rdi, rdx
    .endm

    .macro generic_next_field again, done
        movzx edi, byte ptr [rdi + {end}]; cmp edi, [rsp + .Llast]; jae \done
        shl edi, 5; add rdi, [rsp + .Lbytes]; jmp \again
    .endm

    // From a hop's entry to the place of its exception, in rdx, which it may have to take. It changes rax too.
    .macro generic_exception slow, takes
        mov rdx, [rdi + {mask}]; mov rax, [rsp + .Lindex]; dec rax; shr rax, {chunk_bits}
        cmp rax, [rdx + {shelf_count}]; jae \slow
        imul rax, rax, {shelf_bytes}; add rax, [rdx + {shelves}]; cmp qword ptr [rax + {places}], 0; je \slow
        mov [rsp + .Lbytes], rax
        mov rax, [rsp + .Lindex]; shl rax, {word_bits}; or al, [rdi + {end}]; mov [rsp + .Lcode], rax
        imul eax, eax, {key_mix}; shr eax, {key_shift}
    50: mov rdx, [rsp + .Lbytes]; and rax, [rdx + {shelf_mask}]; mov [rsp + .Lkept], rax
        imul rax, rax, {place_bytes}; add rax, [rdx + {places}]; mov rdx, rax
        mov rax, [rdx + {key}]; cmp rax, [rsp + .Lcode]; je 51f; test rax, rax
        mov rax, [rsp + .Lkept]; lea rax, [rax + 1]; jnz 50b
        .if \takes
            mov rax, [rsp + .Lbytes]; cmp qword ptr [rax + {room}], 0; je \slow; dec qword ptr [rax + {room}]
            mov rax, [rsp + .Lcode]; mov [rdx + {key}], rax
        .else
            jmp \slow
        .endif
    51:
    .endm

    // From an address in rax to the index of the object that starts there.
    .macro generic_index other
        mov rdx, [rdi + {addend}]; sub rax, rdx; shr rdx, {slot_bits}; imul edx, edx, {pool_bytes}
        imul rax, [rdx + {inverses}]; mov cl, [rdi + {above_size}]; ror rax, cl
        lea rcx, [rax - 1]; cmp rcx, [rdx + {reaches}]; jae \other
    .endm

    // Leaves the value in rax, with other bytes of its word above it.
    .macro generic_load size, slow
        generic_locate \slow
        cmp byte ptr [rdi + {kind}], {window}; ja 25f
        generic_code
        cmp byte ptr [rdi + {kind}], {index}; ja 23f; je 22f
        xor rax, [rdi + {operand}]; add rax, [rdi + {addend}]; jmp 27f
    22: btr eax, {outlier_bit}; jc 23f
    21: mov rdx, [rdi + {addend}]; test eax, eax; cmovz rdx, rax; imul rax, [rdi + {operand}]; add rax, rdx; jmp 27f
    29: movzx eax, word ptr [rdi + {record_offset}]; movzx eax, byte ptr [rsi + rax]
        mov rdx, [rsp + .Lindex]; lea edx, [rdx + rax - {hop_to_itself}]; cmp eax, {mark}; cmova eax, edx; jne 21b
        generic_exception \slow, 0; mov rax, [rdx + {kept_value}]; jmp 27f
    25: cmp byte ptr [rdi + {kind}], {hop}; je 29b
        generic_first_field; test byte ptr [rdi + {sizes}], \size; jz \slow
        mov [rsp + .Lfirst], ecx; add ecx, \size; mov [rsp + .Llast], ecx; xor edx, edx
    26: generic_number; or rdx, rax; generic_next_field 26b, 24f
    24: mov rax, rdx; mov ecx, [rsp + .Lfirst]; jmp 27f
    28: mov rdx, [rdi + {operand}]; mov rax, [rdx + 8 * rax]; jmp 27f
    23: cmp byte ptr [rdi + {stored}], 1; je 28b
        mov edx, eax; shr edx, {window_bits}; add rax, [8 * rdx + {window_deltas}]
    27: cmp ecx, 8 - \size; ja \slow
        .if \size < 8
            shl ecx, 3; shr rax, cl
        .endif
    .endm

    // Stores the code in rax. A constant only touches its record, to notice a switch.
    .macro generic_put done
        movzx edx, word ptr [rdi + {record_offset}]; cmp byte ptr [rdi + {stored}], 4; jne 41f
        mov [rsi + rdx], eax; jmp \done
    41: jb 42f; mov [rsi + rdx], rax; jmp \done
    42: cmp byte ptr [rdi + {stored}], 1; jb 44f; ja 43f; mov [rsi + rdx], al; jmp \done
    43: mov [rsi + rdx], ax; cmp byte ptr [rdi + {stored}], 2; je \done
        shr eax, 16; mov [rsi + rdx + 2], al; jmp \done
    44: mov al, [rsi]; jmp \done
    .endm

    .macro generic_store size, part, slow
        generic_locate \slow
        cmp ecx, 8 - \size; ja \slow
        mov rax, [rsp + .Lvalue]
        cmp byte ptr [rdi + {kind}], {window}; ja 35f
        .if \size == 8
            je 32f
            cmp byte ptr [rdi + {kind}], {index}; je 30f
            and rax, [rdi + {mask}]; mov rcx, rax; xor rcx, [rdi + {operand}]; add rcx, [rdi + {addend}]
            cmp rcx, [rsp + .Lvalue]; je 34f; jmp \slow
        47: test rax, rax; jz 34f
            generic_index 48f; sub rax, [rsp + .Lindex]; add rax, {hop_to_itself}
            lea rcx, [rax - {mark} - 1]; cmp rcx, 255 - {mark}; jb 34f
        48: generic_exception \slow, 1; mov rax, [rsp + .Lvalue]; mov [rdx + {kept_value}], rax; mov eax, {mark}; jmp 34f
        30: test rax, rax; jz 34f
            generic_index 31f; cmp rax, [rdi + {mask}]; jbe 34f
        31: cmp byte ptr [rdi + {above_end}], 0; je \slow
        32: cmp byte ptr [rdi + {stored}], 1; jne 45f
            mov rcx, rax; mov rdx, [rdi + {operand}]; imul eax, eax, {palette_mix}; shr eax, {palette_shift}
        46: cmp rcx, [rdx + 8 * rax]; je 34f; inc al; jnz 46b; jmp \slow
        45: .irp probe, {first_probe}, {second_probe}, {third_probe}, {fourth_probe}
                mov rax, [rsp + .Lvalue]; mov rdx, rax; shr rdx, {window_bits}; add edx, \probe
                and edx, {window_entries} - 1; shl edx, 4
                sub rax, [rdx + {window_starts}]; cmp rax, 1 << {window_bits}; jb 33f
            .endr
            jmp \slow
        33: add eax, [rdx + {window_codes}]; cmp byte ptr [rdi + {kind}], {window}; je 34f
            bts eax, {outlier_bit}; jc \slow
        34: generic_put 39f
        .else
            cmp byte ptr [rdi + {kind}], {index}; jae \slow
            cmp byte ptr [rdi + {stored}], 8; jne 36f
            movzx edx, word ptr [rdi + {record_offset}]; add edx, ecx; mov [rsi + rdx], \part; jmp 39f
        .endif
    35: cmp byte ptr [rdi + {kind}], {hop}
        .if \size == 8; je 47b; .else; je \slow; .endif
        generic_first_field
    36: test byte ptr [rdi + {sizes}], \size << 4; jz \slow
        lea edx, [rcx + \size]; mov [rsp + .Llast], edx
        mov rdx, -1; shr rdx, 64 - 8 * \size; and rax, rdx
        shl ecx, 3; shl rax, cl; shl rdx, cl; not rdx; mov [rsp + .Lvalue], rax; mov [rsp + .Lkept], rdx
        // Several fields get a first pass that only checks, or another thread could see part of a misfit.
        xor eax, eax; movzx edx, byte ptr [rdi + {end}]; cmp edx, [rsp + .Llast]; cmovb rax, rdi; mov [rsp + .Lfirst], rax
    37: generic_number; and rax, [rsp + .Lkept]; or rax, [rsp + .Lvalue]
        shl rax, cl; mov cl, [rdi + {above_size}]; shr rax, cl
        mov rdx, rax; and rax, [rdi + {mask}]; mov [rsp + .Lcode], rax
        xor rax, [rdi + {operand}]; add rax, [rdi + {addend}]; xor rax, rdx; shl rax, cl; test rax, rax; jnz \slow
        cmp qword ptr [rsp + .Lfirst], 0; jne 38f
        mov rax, [rsp + .Lcode]; generic_put 38f
    38: generic_next_field 37b, 40f
    40: mov rdi, [rsp + .Lfirst]; mov qword ptr [rsp + .Lfirst], 0; test rdi, rdi; jnz 37b
    39:
    .endm

    // Has the helper do the whole access, and tells it where emitted code has called from.
    .macro generic_help request
        mov rdx, [rip + ptrpress_local@gottpoff]; mov rax, [rsp + 8]; mov fs:[rdx + {address}], rax
        mov eax, [rsp + .Lsize]; shl eax, 8; or eax, \request; mov [rsp + .Lsize], rax
        generic_restore
        push qword ptr [rsp + .Lsize]; push qword ptr [rsp + 8]; call {helper}; add rsp, 16
    .endm

    .macro generic_label name
        .globl \name; .hidden \name; \name:
    .endm

    .macro generic_short_load size, extension
        .p2align 4
        generic_label ptrpress_load_\size
        generic_enter \size, ptrpress_slow_load; generic_load \size, ptrpress_slow_load
        \extension
        mov [rsp + 8], rax; generic_restore; ret
    .endm

    .macro generic_short_store size, part
        .p2align 4
        generic_label ptrpress_store_\size
        generic_enter \size, ptrpress_slow_store
        mov rdx, [rsp + 16]; mov [rsp + .Lvalue], rdx
        generic_store \size, \part, ptrpress_slow_store
        generic_restore; ret
    .endm

    .macro generic_long direction, size
        generic_label ptrpress_\direction\()_\size
        generic_enter \size, ptrpress_slow_\direction; jmp ptrpress_\direction\()_words
    .endm

    .text
    .cfi_startproc
    .cfi_undefined rip
    generic_label ptrpress_routines
    ",
    r#"
    generic_short_load 1, "movzx eax, al"
    generic_short_load 2, "movzx eax, ax"
    generic_short_load 4, "mov eax, eax"
    generic_short_load 8, ""
    "#,
    r"
    .irp size, 16, 32, 64; generic_long load, \size; .endr
    ptrpress_load_words:
        // Text is read from any byte. The first word then gives its last bytes, and one more word follows.
    mov ecx, eax; and ecx, 7; neg rcx; mov [rsp + .Ldone], rcx; and rax, -8
2:  generic_load 8, ptrpress_slow_load
    mov rdi, [rsp + .Ldone]; mov rsi, rdi; test rdi, rdi; jns 3f
    imul ecx, edi, -8; shr rax, cl; xor esi, esi
3:  mov rdx, [rip + ptrpress_local@gottpoff]; mov fs:[rdx + rsi + {buffer}], rax
    add rdi, 8; mov [rsp + .Ldone], rdi; mov rax, [rsp + 8]; add rax, rdi
    cmp edi, [rsp + .Lsize]; jb 2b
    generic_restore; ret
    generic_label ptrpress_slow_load
        // The helper fills only the operand's bytes.
        mov rdx, [rip + ptrpress_local@gottpoff]; mov qword ptr fs:[rdx + {buffer}], 0
        generic_help {fetch}
        push rax; mov rax, [rip + ptrpress_local@gottpoff]; mov rax, fs:[rax + {buffer}]; mov [rsp + 16], rax; pop rax
        ret

    generic_short_store 1, al
    generic_short_store 2, ax
    generic_short_store 4, eax
    generic_short_store 8, rax
    .irp size, 16, 32, 64; generic_long store, \size; .endr
    ptrpress_store_words:
        xor ecx, ecx
    2:  mov rdx, [rip + ptrpress_local@gottpoff]; mov rdx, fs:[rdx + rcx + {buffer}]
        mov [rsp + .Lvalue], rdx; mov [rsp + .Ldone], rcx
        generic_store 8, rax, ptrpress_slow_store
        mov rcx, [rsp + .Ldone]; add ecx, 8; mov rax, [rsp + 8]; add rax, rcx
        cmp ecx, [rsp + .Lsize]; jb 2b
        generic_restore; ret
    generic_label ptrpress_slow_store
        cmp dword ptr [rsp + .Lsize], 8; ja 2f
        mov rdx, [rip + ptrpress_local@gottpoff]; mov rax, [rsp + 16]; mov fs:[rdx + {buffer}], rax
    2:  generic_help {commit}
        ret

    generic_label ptrpress_tick
        push {tick}; push qword ptr [rsp + 8]; call {helper}; add rsp, 16; ret
    generic_label ptrpress_routines_end
    .cfi_endproc
    ",
    helper = sym helper::entry,
    fetch = const Request::Fetch(0).bits(),
    commit = const Request::Commit(0).bits(),
    tick = const Request::Tick.bits(),
    cost = const GENERIC_ACCESS_COST,
    meter = const offset_of!(Local, meter),
    address = const offset_of!(Scratch, address),
    buffer = const offset_of!(Scratch, buffer),
    slot_bits = const SLOT_BITS,
    routes = const TABLE_ADDRESS + offset_of!(Table, routes) - 8 * FIRST_SLOT,
    pool_bytes = const size_of::<PoolDescriptor>(),
    inverses = const POOLS + offset_of!(PoolDescriptor, inverse),
    reaches = const POOLS + offset_of!(PoolDescriptor, reach),
    outlier_bit = const OUTLIER_BIT,
    palette_mix = const PALETTE_MIX as i32,
    palette_shift = const PALETTE_SHIFT,
    window_bits = const WINDOW_BITS,
    window_deltas = const TABLE_ADDRESS + offset_of!(Table, window_deltas),
    window_entries = const WINDOW_ENTRIES,
    window_starts = const WINDOW_TABLE + offset_of!(WindowEntry, start),
    window_codes = const WINDOW_TABLE + offset_of!(WindowEntry, first_code),
    first_probe = const WINDOW_PROBES[0],
    second_probe = const WINDOW_PROBES[1],
    third_probe = const WINDOW_PROBES[2],
    fourth_probe = const WINDOW_PROBES[3],
    header_bytes = const size_of::<Header>(),
    base = const offset_of!(Header, base),
    reciprocal = const offset_of!(Header, reciprocal),
    capacity = const offset_of!(Header, capacity),
    stride = const offset_of!(Header, stride),
    record_bytes = const offset_of!(Header, record_bytes),
    pool_base = const offset_of!(Header, pool_base),
    mask = const offset_of!(Entry, mask),
    operand = const offset_of!(Entry, operand),
    addend = const offset_of!(Entry, addend),
    record_offset = const offset_of!(Entry, record_offset),
    kind = const offset_of!(Entry, kind),
    stored = const offset_of!(Entry, stored),
    end = const offset_of!(Entry, end),
    above_size = const offset_of!(Entry, above_size),
    above_end = const offset_of!(Entry, above_end),
    sizes = const offset_of!(Entry, sizes),
    index = const kind::INDEX,
    window = const kind::WINDOW,
    hop = const kind::HOP,
    mark = const HOP_EXCEPTION,
    hop_to_itself = const HOP_TO_ITSELF,
    chunk_bits = const store::CHUNK_OBJECTS.ilog2(),
    shelves = const offset_of!(Directory, start),
    shelf_count = const offset_of!(Directory, len),
    shelf_bytes = const size_of::<Shelf>(),
    places = const offset_of!(Shelf, start),
    shelf_mask = const offset_of!(Shelf, mask),
    room = const offset_of!(Shelf, room),
    place_bytes = const size_of::<Place>(),
    key = const offset_of!(Place, key),
    kept_value = const offset_of!(Place, value),
    word_bits = const exceptions::WORD_BITS,
    key_mix = const exceptions::MIX as i32,
    key_shift = const exceptions::SHIFT,
);

/// The addresses of some of the labels above.
macro_rules! labels {
    ($($name:ident),*) => {{
        unsafe extern "C" { $(fn $name();)* }
        [$($name as *const () as u64),*]
    }};
}

/// Puts them where emitted code finds them.
pub fn publish() {
    let table = &store::table().routines;
    let places = table.loads.iter().chain(&table.stores).chain([&table.tick]);
    let routines = labels!(
        ptrpress_load_1,
        ptrpress_load_2,
        ptrpress_load_4,
        ptrpress_load_8,
        ptrpress_load_16,
        ptrpress_load_32,
        ptrpress_load_64,
        ptrpress_store_1,
        ptrpress_store_2,
        ptrpress_store_4,
        ptrpress_store_8,
        ptrpress_store_16,
        ptrpress_store_32,
        ptrpress_store_64,
        ptrpress_tick
    );
    (places.zip(routines)).for_each(|(place, routine)| place.store(routine, Release));
}

pub fn contain(instruction: u64) -> bool {
    let [start, end] = labels!(ptrpress_routines, ptrpress_routines_end);
    (start..end).contains(&instruction)
}

/// Where to go on from a fault at `instruction` on `touched`, if a routine has found a record gone.
pub fn recovery_for(instruction: u64, touched: u64) -> Option<u64> {
    let [load, store] = labels!(ptrpress_slow_load, ptrpress_slow_store);
    (contain(instruction) && RECORDS.contains(&touched)).then_some(if instruction < load {
        load
    } else {
        store
    })
}

#[cfg(test)]
mod tests;
