//! The symbols of the preloaded object.

pub use crate::engine::finish;
#[doc(hidden)]
pub use crate::kernel::exports::{chroot, exec, mlockall, syscall};
pub use crate::kernel::exports::{exit, prctl};
#[doc(hidden)]
pub use crate::malloc::inspection::{mallinfo, mallinfo2, malloc_trim};
pub use crate::malloc::{
    aligned_alloc, calloc, free, malloc, malloc_usable_size, memalign, posix_memalign, realloc,
    reallocarray,
};
#[doc(hidden)]
pub use crate::malloc::{free_aligned_sized, free_sized};
pub use crate::os::own_heap::OwnHeap;
#[doc(hidden)]
pub use crate::os::unwinder::find_object;
pub use crate::startup::start;

/// The whole source of the preloaded object.
#[macro_export]
macro_rules! export {
    () => {
        #[global_allocator]
        static HEAP: $crate::export::OwnHeap = $crate::export::OwnHeap::new();

        #[used]
        #[unsafe(link_section = ".init_array")]
        static START: unsafe extern "C" fn(i32, *mut *mut i8, *mut *mut i8) = $crate::export::start;

        #[used]
        #[unsafe(link_section = ".fini_array")]
        static FINISH: extern "C" fn() = $crate::export::finish;

        // Linked in, so that the program's own choice of libgcc_s is not made for it.
        #[link(name = "gcc_eh", kind = "static", modifiers = "-bundle")]
        unsafe extern "C" {}
        $crate::define_find_object!();

        // Allocators get a `Frame` after their own arguments.
        $crate::export!(malloc => malloc, "mov rsi, rsp", "mov rdx, rbp");
        $crate::export!(calloc => calloc, "mov rdx, rsp", "mov rcx, rbp");
        $crate::export!(realloc => realloc, "mov rdx, rsp", "mov rcx, rbp");
        $crate::export!(memalign => memalign, "mov rdx, rsp", "mov rcx, rbp");
        $crate::export!(aligned_alloc => aligned_alloc, "mov rdx, rsp", "mov rcx, rbp");
        $crate::export!(posix_memalign => posix_memalign, "mov rcx, rsp", "mov r8, rbp");
        $crate::export!(reallocarray => reallocarray);
        $crate::export!(free => free);
        $crate::export!(malloc_usable_size => malloc_usable_size);
        $crate::export!(free_sized => free_sized);
        $crate::export!(free_aligned_sized => free_aligned_sized);
        $crate::export!(malloc_trim => malloc_trim);
        $crate::export!(mallinfo => mallinfo);
        $crate::export!(mallinfo2 => mallinfo2);
        $crate::export!(_exit => exit);
        $crate::export!(_Exit => exit);
        $crate::export!(prctl => prctl);
        $crate::export!(syscall => syscall);
        $crate::export!(chroot => chroot);
        $crate::export!(mlockall => mlockall);
        $crate::export!(execve => exec, "mov r11d, 0");
        $crate::export!(execv => exec, "mov r11d, 1");
        $crate::export!(execvp => exec, "mov r11d, 2");
        $crate::export!(execvpe => exec, "mov r11d, 3");
        $crate::export!(execl => exec, "mov r11d, 4");
        $crate::export!(execlp => exec, "mov r11d, 5");
        $crate::export!(execle => exec, "mov r11d, 6");
        $crate::export!(fexecve => exec, "mov r11d, 7");
        $crate::export!(execveat => exec, "mov r11d, 8");

        // libc's own may be patched to run emitted code, and use vector registers that the
        // runtime does not save.
        std::arch::global_asm!(
            ".macro routine name; .globl \\name; .hidden \\name; .type \\name,@function; \\name:; .endm",
            ".text",
            ".cfi_startproc",
            "routine memmove",
            "mov rax, rdi; sub rax, rsi; cmp rax, rdx; jae 2f",
            "mov rax, rdi; jmp 9f",
            "3: sub rdx, 16; movups xmm0, [rsi + rdx]; movups [rdi + rdx], xmm0",
            "9: cmp rdx, 16; jae 3b; test edx, edx; jz 7f",
            "3: mov cl, [rsi + rdx - 1]; mov [rdi + rdx - 1], cl; dec rdx; jnz 3b; ret",
            "routine memcpy",
            "2: mov rax, rdi; cmp rdx, 8; jb 5f; cmp rdx, 512; ja 4f",
            "9: cmp rdx, 16; jb 8f; movups xmm1, [rsi + rdx - 16]; lea r9, [rdi + rdx - 16]",
            "3: movups xmm0, [rsi]; movups [rdi], xmm0; add rsi, 16; add rdi, 16; cmp rdi, r9; jb 3b",
            "movups [r9], xmm1; ret",
            "8: mov rcx, [rsi]; mov r8, [rsi + rdx - 8]; mov [rdi], rcx; mov [rdi + rdx - 8], r8; ret",
            // `rep movsb` goes a byte at a time if its source is just ahead.
            "4: mov rcx, rsi; sub rcx, rdi; cmp rcx, 64; jb 9b; mov rcx, rdx; rep movsb; ret",
            "5: test edx, edx; jz 7f",
            "6: mov cl, [rsi]; mov [rdi], cl; inc rsi; inc rdi; dec edx; jnz 6b",
            "7: ret",
            "routine memset",
            // `rep stosb` takes as long to start as these take to end.
            "lea rcx, [rdx - 16]; cmp rcx, 1024; ja 3f; test esi, esi; jnz 3f; xorps xmm0, xmm0",
            "2: movups [rdi + rcx], xmm0; sub rcx, 16; ja 2b; movups [rdi], xmm0; mov rax, rdi; ret",
            "3: mov r8, rdi; mov eax, esi; mov rcx, rdx; rep stosb; mov rax, r8; ret",
            "routine bcmp",
            "routine memcmp",
            "xor eax, eax; test rdx, rdx; jz 3f",
            "2: movzx eax, byte ptr [rdi]; movzx ecx, byte ptr [rsi]; sub eax, ecx; jnz 3f",
            "inc rdi; inc rsi; dec rdx; jnz 2b",
            "3: ret",
            "routine strlen",
            "mov rax, -1",
            "2: inc rax; cmp byte ptr [rdi + rax], 0; jne 2b; ret",
            ".cfi_endproc",
        );
    };
    ($name:ident => $target:ident $(, $setup:literal)*) => {
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        extern "C" fn $name() {
            std::arch::naked_asm!(".cfi_startproc", $($setup,)* "jmp {}", ".cfi_endproc", sym $crate::export::$target)
        }
    };
}
