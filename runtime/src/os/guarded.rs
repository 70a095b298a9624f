//! Loads and stores that may fault. The fault handler makes them return a failure instead.

use std::arch::global_asm;

#[repr(C)]
pub struct Loaded {
    pub value: u64,
    pub ok: bool,
}

global_asm!(
    ".macro ptrpress_routine name; .globl \\name; .hidden \\name; \\name:; .endm",
    ".text",
    ".cfi_startproc",
    "ptrpress_routine ptrpress_load",
    "mov edx, 1; cmp esi, 4; ja 8f; je 4f; cmp esi, 2; je 2f; ja 3f",
    "movzx eax, byte ptr [rdi]; ret",
    "2: movzx eax, word ptr [rdi]; ret",
    "3: movzx eax, byte ptr [rdi + 2]; shl eax, 16; mov ax, [rdi]; ret",
    "4: mov eax, [rdi]; ret",
    "8: mov rax, [rdi]; ret",
    "ptrpress_routine ptrpress_store",
    "mov eax, 1; cmp edx, 4; ja 8f; je 4f; cmp edx, 2; jb 3f",
    "mov [rdi], si; je 2f; shr esi, 16; mov [rdi + 2], sil",
    "2: ret",
    "3: mov [rdi], sil; ret",
    "4: mov [rdi], esi; ret",
    "8: mov [rdi], rsi; ret",
    "ptrpress_routine ptrpress_zero",
    "mov eax, 1; cmp rsi, 16; jb 3f; xorps xmm0, xmm0; lea rcx, [rdi + rsi - 16]",
    "2: movups [rdi], xmm0; add rdi, 16; cmp rdi, rcx; jb 2b; movups [rcx], xmm0; ret",
    "3: cmp esi, 4; jb 5f; lea rcx, [rdi + rsi - 4]",
    "4: mov dword ptr [rdi], 0; add rdi, 4; cmp rdi, rcx; jb 4b; mov dword ptr [rcx], 0; ret",
    "5: mov byte ptr [rdi + rsi - 1], 0; dec esi; jnz 5b; ret",
    "ptrpress_routine ptrpress_copy",
    "mov eax, 1; cmp rdx, 8; jb 4f",
    "2: mov rcx, [rsi]; mov [rdi], rcx; add rsi, 8; add rdi, 8; sub rdx, 8; cmp rdx, 8; jae 2b",
    "4: test dl, 4; jz 3f; mov ecx, [rsi]; mov [rdi], ecx; add rsi, 4; add rdi, 4",
    "3: test dl, 2; jz 5f; mov cx, [rsi]; mov [rdi], cx; add rsi, 2; add rdi, 2",
    "5: test dl, 1; jz 6f; mov cl, [rsi]; mov [rdi], cl",
    "6: ret",
    "ptrpress_routine ptrpress_access_failed",
    "xor eax, eax; xor edx, edx; ret",
    ".cfi_endproc",
);

unsafe extern "C" {
    /// A `size` of 0 reads one byte.
    #[link_name = "ptrpress_load"]
    pub fn load(address: u64, size: usize) -> Loaded;
    #[link_name = "ptrpress_store"]
    pub fn store(address: u64, value: u64, size: usize) -> bool;
    /// `len` is not 0.
    #[link_name = "ptrpress_zero"]
    pub fn zero(address: u64, len: usize) -> bool;
    #[link_name = "ptrpress_copy"]
    pub fn copy(to: u64, from: u64, len: usize) -> bool;
    fn ptrpress_access_failed();
}

/// Where to go on from a fault at `instruction`, if that is in one of the routines above.
pub fn recovery_for(instruction: u64) -> Option<u64> {
    let failed = ptrpress_access_failed as *const () as u64;
    (load as *const () as u64..failed)
        .contains(&instruction)
        .then_some(failed)
}
