//! The rewritten file's entry point, which runs before any loader.
//!
//! It does what the kernel would have done for the original: it maps the program's own interpreter
//! and describes the program in the auxiliary vector. Then it does what the launcher does: it puts
//! the runtime in a memfd and names that in an `LD_PRELOAD` at the end of the environment.
//!
//! Tools such as patchelf edit the file's program headers and its `.interp`, so the stub takes those
//! as it finds them, and relies only on the addresses of the program's code and of its own sections.
//!
//! Throughout, `rbp` is the initial stack and `r15` the program's bias.

use std::mem::offset_of;
use std::ops::Range;

use dynasmrt::x64::X64Relocation;
use dynasmrt::{DynasmApi, DynasmLabelApi, VecAssembler, dynasm};
use nix::libc::{self, Elf64_Ehdr, Elf64_Phdr, Elf64_Shdr};
use runtime::config::{PRELOAD, VARIABLE};
use runtime::standalone::RUNTIME_PATH;

use crate::run::{LEAST_LIMIT, valgrind};

/// The most that the stub may take.
pub const ROOM: usize = 3072;
const PAGE: i32 = super::input::PAGE as i32;
const DISABLE: &[u8] = b"PTRPRESS_DISABLE=";
const NO_LOADER: &[u8] = b"ptrpress: cannot load the program's interpreter, ld-linux-x86-64.so.2\n";
const NO_RUNTIME: &[u8] =
    b"ptrpress: running unchanged: the runtime needs /proc, a memfd, two free descriptors and 32 MiB\n";
const VALGRIND: &[u8] = b"ptrpress: running unchanged: it is under valgrind\n";
const HEADER: i32 = size_of::<Elf64_Phdr>() as i32;
/// A segment's `PROT_` bits, in the hexadecimal digit that its `PF_` bits select.
const PROTECTIONS: i32 = 0x7351_6240;
/// The stub's variables, below the initial stack, and the page that it reads into below them.
const LOADER_ENTRY: i32 = -8;
const NO_PRELOAD: i32 = -16;
const HEADER_COUNT: i32 = -24;
const FRAME: i32 = 32 + PAGE;

/// The headers that only the loader gets: `PT_PHDR`, `PT_INTERP` and the runtime's own.
pub const OWN_HEADERS: usize = 3;

/// Link-time addresses in the output.
pub struct Addresses {
    pub stub: u64,
    /// The program's own entry point, and the path of its own interpreter.
    pub entry: u64,
    pub interpreter: u64,
    /// The loader's table of program headers: whole pages, which start with [`OWN_HEADERS`].
    pub headers: Range<u64>,
    pub runtime: u64,
    pub runtime_bytes: usize,
}

type Assembler = VecAssembler<X64Relocation>;

macro_rules! asm {
    ($code:ident; $($lines:tt)*) => {{
        #[allow(clippy::useless_conversion)]
        { dynasm!($code; .arch x64; $($lines)*); }
    }};
}

macro_rules! at {
    ($structure:ty, $field:ident) => {
        offset_of!($structure, $field) as i32
    };
}

pub fn assemble(addresses: &Addresses) -> Vec<u8> {
    let code = &mut Assembler::new(0);
    asm!(code
        ; ->start:
        ; lea r15, [->start]
        ; mov rax, QWORD addresses.stub as i64
        ; sub r15, rax
        // The kernel clears rdx. A loader that was run as a command has done its work already.
        ; test rdx, rdx
        ; jz >from_kernel
        ;; live_address(code, addresses.entry)
        ; jmp rax
        ; from_kernel:
        ; mov rbp, rsp
        ; sub rsp, FRAME
    );
    find_interpreter(code, addresses);
    map_loader(code);
    read_environment(code);
    complete_headers(code, addresses);
    describe_program(code, addresses);
    asm!(code
        ; cmp BYTE [rbp + NO_PRELOAD], 0
        ; jne ->no_preload
        ; mov QWORD [rsp], valgrind::IS_RUNNING
        ; mov rax, rsp
        ; xor edx, edx
        ;; code.extend(valgrind::REQUEST)
        ; test edx, edx
        ; jz >real
        ; lea rsi, [->valgrind_text]
        ;; complain(code, VALGRIND)
        ; jmp ->no_preload
        ; real:
    );
    copy_runtime(code, addresses);
    add_preload(code);
    asm!(code
        ; ->no_runtime:
        ; lea rsi, [->no_runtime_text]
        ;; complain(code, NO_RUNTIME)
        ; ->no_preload:
        ; mov r15, [rbp + LOADER_ENTRY]
        ; mov rsp, rbp
        ; ->enter_loader:
        ; xor edx, edx
        ; xor ebp, ebp
        ; jmp r15
        ; ->no_loader:
        ; lea rsi, [->no_loader_text]
        ;; complain(code, NO_LOADER)
        ; mov edi, 127
        ;; system_call(code, libc::SYS_exit_group)
        ; ->no_loader_text: ;; code.extend(NO_LOADER)
        ; ->no_runtime_text: ;; code.extend(NO_RUNTIME)
        ; ->valgrind_text: ;; code.extend(VALGRIND)
        ; ->own_file: ;; code.extend(b"/proc/self/exe\0")
        ; ->disable: ;; code.extend(DISABLE)
        ; ->preload: ;; code.extend(PRELOAD)
        ; ->launched: ;; code.extend(VARIABLE)
        ; ->runtime_path: ;; code.extend(RUNTIME_PATH.bytes())
        ; ->descriptors: ;; code.extend(b"/proc/self/fd\0")
        ; ->name: ;; code.extend(b"ptrpress")
        ; ->empty: ;; code.push(0)
    );
    let bytes = code.take().expect("every label is defined");
    assert!(bytes.len() <= ROOM, "the stub has outgrown its room");
    bytes
}

/// Leaves it in `rax`.
fn live_address(code: &mut Assembler, address: u64) {
    asm!(code; mov rax, QWORD address as i64; add rax, r15);
}

/// Sets the sign flag if the call fails.
fn system_call(code: &mut Assembler, number: libc::c_long) {
    asm!(code; mov eax, number as i32; syscall; test rax, rax);
}

/// Writes `text`, which `rsi` points at, to standard error.
fn complain(code: &mut Assembler, text: &[u8]) {
    asm!(code; mov edi, 2; mov edx, text.len() as i32);
    system_call(code, libc::SYS_write);
}

/// Runs `body` with `r12` at each `PT_LOAD` of the file whose first page is at `rsp`.
fn for_each_load(code: &mut Assembler, body: impl FnOnce(&mut Assembler)) {
    let (each, next) = (code.new_dynamic_label(), code.new_dynamic_label());
    asm!(code
        ; mov r12, [rsp + at!(Elf64_Ehdr, e_phoff)]
        ; add r12, rsp
        ; movzx r13d, WORD [rsp + at!(Elf64_Ehdr, e_phnum)]
        ; =>each
        ; cmp DWORD [r12], libc::PT_LOAD as i32
        ; jne =>next
        ;; body(code)
        ; =>next
        ; add r12, size_of::<Elf64_Phdr>() as i32
        ; dec r13d
        ; jnz =>each
    );
}

/// Maps the segment at `r12`, for as many bytes as its field at `size` says, with the protection
/// in `edx` and the flags in `r10d`.
fn map_segment(code: &mut Assembler, size: i32) {
    asm!(code
        ; mov rdi, [r12 + at!(Elf64_Phdr, p_vaddr)]
        ; add rdi, r14
        ; mov rsi, [r12 + size]
        ; add rsi, rdi
        ; and rdi, -PAGE
        ; sub rsi, rdi
        ; mov r8, rbx
        ; mov r9, [r12 + at!(Elf64_Phdr, p_offset)]
        ; and r9, -PAGE
        ;; system_call(code, libc::SYS_mmap)
        ; js ->no_loader
    );
}

/// Reads `edx` bytes of the file that `rbx` has open, from the offset `r10`, to `rsi`.
fn read_at(code: &mut Assembler) {
    asm!(code; mov rdi, rbx;; system_call(code, libc::SYS_pread64); jle ->searched);
}

/// Leaves the interpreter's path at `r14`: what a tool has put in `.interp`, or else the program's own.
fn find_interpreter(code: &mut Assembler, addresses: &Addresses) {
    const SECTION: i32 = size_of::<Elf64_Shdr>() as i32;
    asm!(code
        ;; live_address(code, addresses.interpreter)
        ; mov r14, rax
        ; lea rdi, [->own_file]
        ;; open(code)
        ; js >done
        // The file's header goes to `rsp`, then the section of names, then each other section.
        ; mov rsi, rsp
        ; mov edx, SECTION
        ; xor r10d, r10d
        ;; read_at(code)
        ; movzx r10d, WORD [rsp + at!(Elf64_Ehdr, e_shstrndx)]
        ; imul r10d, r10d, SECTION
        ; add r10, [rsp + at!(Elf64_Ehdr, e_shoff)]
        ; add rsi, SECTION
        ;; read_at(code)
        ; movzx r12d, WORD [rsp + at!(Elf64_Ehdr, e_shnum)]
        // It is among the last, where rewriting has put it and where tools move it to.
        ; section:
        ; dec r12d
        ; jle ->searched
        ; imul r10d, r12d, SECTION
        ; add r10, [rsp + at!(Elf64_Ehdr, e_shoff)]
        ; lea rsi, [rsp + 2 * SECTION]
        ;; read_at(code)
        ; mov r10d, [rsi + at!(Elf64_Shdr, sh_name)]
        ; add r10, [rsp + SECTION + at!(Elf64_Shdr, sh_offset)]
        ; add rsi, SECTION
        ;; read_at(code)
        ; mov rax, QWORD i64::from_le_bytes(*b".interp\0")
        ; cmp rax, [rsi]
        ; jne <section
        ; mov rax, [rsp + 2 * SECTION + at!(Elf64_Shdr, sh_addr)]
        ; add rax, r15
        ; cmp BYTE [rax], 0
        ; cmovne r14, rax
        ; ->searched:
        ; mov rdi, rbx
        ;; system_call(code, libc::SYS_close)
        ; done:
    );
}

/// Opens the path at `rdi` for reading, as `rbx`.
fn open(code: &mut Assembler) {
    asm!(code
        ; mov rsi, rdi
        ; mov edi, libc::AT_FDCWD
        ; mov edx, libc::O_RDONLY
        ;; system_call(code, libc::SYS_openat)
        ; mov rbx, rax
    );
}

/// Replaces the loader's path in `r14` with its base.
fn map_loader(code: &mut Assembler) {
    let (file_size, memory_size) = (at!(Elf64_Phdr, p_filesz), at!(Elf64_Phdr, p_memsz));
    let (fixed, anonymous) = (libc::MAP_PRIVATE | libc::MAP_FIXED, libc::MAP_ANONYMOUS);
    asm!(code
        ; mov rdi, r14
        ;; open(code)
        ; js ->no_loader
        ; mov rdi, rax
        ; mov rsi, rsp
        ; mov edx, PAGE
        ;; system_call(code, libc::SYS_read)
        ; cmp rax, PAGE
        ; jne ->no_loader
        ; cmp DWORD [rsp], i32::from_le_bytes(object::elf::ELFMAG)
        ; jne ->no_loader
        // Its program headers must be in that page.
        ; movzx eax, WORD [rsp + at!(Elf64_Ehdr, e_phnum)]
        ; test eax, eax
        ; jz ->no_loader
        ; imul eax, eax, size_of::<Elf64_Phdr>() as i32
        ; add rax, [rsp + at!(Elf64_Ehdr, e_phoff)]
        ; jc ->no_loader
        ; cmp rax, PAGE
        ; ja ->no_loader
        ; xor esi, esi
    );
    // Segments are in order, so the last one's end is the size to reserve.
    for_each_load(code, |code| {
        asm!(code; mov rsi, [r12 + at!(Elf64_Phdr, p_vaddr)]; add rsi, [r12 + memory_size]);
    });
    asm!(code
        ; xor edi, edi
        ; mov edx, libc::PROT_NONE
        ; mov r10d, libc::MAP_PRIVATE | anonymous
        ; mov r8, -1
        ; xor r9d, r9d
        ;; system_call(code, libc::SYS_mmap)
        ; js ->no_loader
        ; mov r14, rax
    );
    for_each_load(code, |code| {
        asm!(code
            ; mov ecx, [r12 + at!(Elf64_Phdr, p_flags)]
            ; shl ecx, 2
            ; mov edx, PROTECTIONS
            ; shr edx, cl
            ; and edx, 7
            ; mov r10d, fixed | anonymous
            ;; map_segment(code, memory_size)
            ; mov r10d, fixed
            ;; map_segment(code, file_size)
            // The rest of the file's last page is the start of the zeros.
            ; mov rcx, [r12 + file_size]
            ; cmp rcx, [r12 + memory_size]
            ; jae >mapped
            ; add rdi, rsi
            ; mov ecx, edi
            ; neg ecx
            ; and ecx, PAGE - 1
            ; xor eax, eax
            ; rep stosb
            ; mapped:
        );
    });
    asm!(code
        ; mov rax, [rsp + at!(Elf64_Ehdr, e_entry)]
        ; add rax, r14
        ; mov [rbp + LOADER_ENTRY], rax
        ; mov rdi, rbx
        ;; system_call(code, libc::SYS_close)
    );
}

/// Leaves `r12` at the null that ends the environment, and `r13` at the user's list of preloads.
fn read_environment(code: &mut Assembler) {
    asm!(code
        ; mov BYTE [rbp + NO_PRELOAD], 0
        ; lea r13, [->empty]
        ; mov rax, [rbp]
        ; lea r12, [rbp + rax * 8 + 8]
        ; variable:
        ; add r12, 8
        ; mov rsi, [r12]
        ; test rsi, rsi
        ; jz >done
        ; lea rdi, [->preload]
        ; mov ecx, PRELOAD.len() as i32
        ; repe cmpsb
        ; cmove r13, rsi
        ; mov rsi, [r12]
        ; lea rdi, [->disable]
        ; mov ecx, DISABLE.len() as i32
        ; repe cmpsb
        ; jne <variable
        // Any value disables, except none and "0".
        ; cmp BYTE [rsi], 0
        ; je <variable
        ; cmp WORD [rsi], b'0' as i16
        ; setne BYTE [rbp + NO_PRELOAD]
        ; jmp <variable
        ; done:
        // A runtime that has started the program again has named itself already.
        ; mov rsi, [r12 - 8]
        ; test rsi, rsi
        ; jz >fresh
        ; lea rdi, [->launched]
        ; mov ecx, VARIABLE.len() as i32
        ; repe cmpsb
        ; sete al
        ; or [rbp + NO_PRELOAD], al
        ; fresh:
    );
}

/// Adds the file's program headers, as the kernel has found them, to the loader's table.
fn complete_headers(code: &mut Assembler, addresses: &Addresses) {
    let len = (addresses.headers.end - addresses.headers.start) as i32;
    let protect = |code: &mut Assembler, protection: i32| {
        asm!(code
            ;; live_address(code, addresses.headers.start)
            ; mov rdi, rax
            ; mov esi, len
            ; mov edx, protection
            ;; system_call(code, libc::SYS_mprotect)
            ; js ->no_loader
        );
    };
    asm!(code
        ; mov rsi, r12
        ; pair:
        ; add rsi, 16
        ; mov rax, [rsi - 8]
        ; cmp rax, libc::AT_PHDR as i32
        ; cmove r8, [rsi]
        ; cmp rax, libc::AT_PHNUM as i32
        ; cmove r9, [rsi]
        ; test rax, rax
        ; jnz <pair
        ; lea rax, [r9 + OWN_HEADERS as i32]
        ; mov [rbp + HEADER_COUNT], rax
        ; imul r10, rax, HEADER
        ; cmp r10, len
        ; ja ->no_loader
        ;; protect(code, libc::PROT_READ | libc::PROT_WRITE)
        ; mov [rdi + at!(Elf64_Phdr, p_filesz)], r10
        ; mov [rdi + at!(Elf64_Phdr, p_memsz)], r10
        ; add rdi, OWN_HEADERS as i32 * HEADER
        ; mov rsi, r8
        ; imul rcx, r9, HEADER
        ; rep movsb
        ;; protect(code, libc::PROT_READ)
    );
}

/// Corrects the auxiliary vector, and leaves `r14` at its end.
fn describe_program(code: &mut Assembler, addresses: &Addresses) {
    let set = |code: &mut Assembler, key: u64| {
        asm!(code; cmp rcx, key as i32; jne >other; mov [rdi + 8], rax; other:);
    };
    asm!(code
        ; lea rdi, [r12 + 8]
        ; pair:
        ; mov rcx, [rdi]
        ; mov rax, r14
        ;; set(code, libc::AT_BASE)
        ;; live_address(code, addresses.entry)
        ;; set(code, libc::AT_ENTRY)
        ;; live_address(code, addresses.headers.start)
        ;; set(code, libc::AT_PHDR)
        ; mov rax, [rbp + HEADER_COUNT]
        ;; set(code, libc::AT_PHNUM)
        // If the output has been made setuid, the loader will ignore the preload.
        ; cmp rcx, libc::AT_SECURE as i32
        ; jne >other
        ; mov al, [rdi + 8]
        ; or [rbp + NO_PRELOAD], al
        ; other:
        ; add rdi, 16
        ; test rcx, rcx
        ; jnz <pair
        ; mov r14, rdi
    );
}

/// Leaves it in `rax`.
fn soft_limit(code: &mut Assembler, resource: libc::__rlimit_resource_t) {
    asm!(code
        ; xor edi, edi
        ; mov esi, resource as i32
        ; xor edx, edx
        ; mov r10, rsp
        ;; system_call(code, libc::SYS_prlimit64)
        ; js ->no_runtime
        ; mov rax, [rsp]
    );
}

/// Leaves the runtime's descriptor in `rbx`.
fn copy_runtime(code: &mut Assembler, addresses: &Addresses) {
    let len = addresses.runtime_bytes as i32;
    asm!(code
        ; lea rdi, [->descriptors]
        ; mov esi, libc::F_OK
        ;; system_call(code, libc::SYS_access)
        ; js ->no_runtime
        // Passing a limit on file sizes would raise SIGXFSZ.
        ;; soft_limit(code, libc::RLIMIT_FSIZE)
        ; cmp rax, len
        ; jb ->no_runtime
        ;; soft_limit(code, libc::RLIMIT_AS)
        ; cmp rax, LEAST_LIMIT as i32
        ; jb ->no_runtime
        ;; soft_limit(code, libc::RLIMIT_DATA)
        ; cmp rax, LEAST_LIMIT as i32
        ; jb ->no_runtime
        // A debugger opens the library's name as its own descriptor, so pick one that it lacks.
        ;; soft_limit(code, libc::RLIMIT_NOFILE)
        ; mov r9d, 1000
        ; cmp rax, r9
        ; cmovb r9, rax
        ; sub r9, 8
        ; jae >floor
        ; xor r9d, r9d
        ; floor:
        ; lea rdi, [->name]
        ; xor esi, esi
        ;; system_call(code, libc::SYS_memfd_create)
        ; js ->no_runtime
        ; mov r8, rax
        ; mov rbx, -1
        ;; live_address(code, addresses.runtime)
        ; mov rsi, rax
        ; mov rdi, r8
        ; mov edx, len
        ;; system_call(code, libc::SYS_write)
        ; cmp rax, len
        ; jne >close
        // The copy is the one that gets used, so these pages need not count as resident.
        ; mov rdi, rsi
        ; mov esi, len
        ; mov edx, libc::MADV_DONTNEED
        ;; system_call(code, libc::SYS_madvise)
        ; mov rdi, r8
        ; mov esi, libc::F_DUPFD
        ; mov rdx, r9
        ;; system_call(code, libc::SYS_fcntl)
        ; mov rbx, rax
        ; close:
        ; mov rdi, r8
        ;; system_call(code, libc::SYS_close)
        ; test rbx, rbx
        ; js ->no_runtime
    );
}

/// Moves the arguments, the environment and the auxiliary vector down the stack, which makes room
/// for the variable and for two slots. The runtime turns those into an ignored auxiliary entry.
fn add_preload(code: &mut Assembler) {
    // Beside the user's list: the name, the path with its digits, and what rounding down may take.
    let fixed_bytes = (PRELOAD.len() + RUNTIME_PATH.len() + 10 + 15) as i32;
    asm!(code
        ; mov r15, [rbp + LOADER_ENTRY]
        ; mov rdi, r13
        ; xor eax, eax
        ; mov rcx, -1
        ; repne scasb
        ; sub rdi, r13
        ; mov r8, rdi
        ; lea rax, [r8 + fixed_bytes]
        ; and rax, -16
        ; lea rdi, [rbp - 16]
        ; sub rdi, rax
        ; mov rsp, rdi
        ; mov rsi, rbp
        ; mov rcx, r12
        ; sub rcx, rbp
        ; rep movsb
        ; mov r9, rdi
        ; add rdi, 16
        ; mov rcx, r14
        ; sub rcx, r12
        ; rep movsb
        ; mov [r9], rdi
        ; mov [r9 + 8], rdi
        ; lea rsi, [->preload]
        ; mov ecx, PRELOAD.len() as i32
        ; rep movsb
        ; mov rsi, r13
        ; lea rcx, [r8 - 1]
        ; rep movsb
        ; lea rsi, [->runtime_path]
        ; mov ecx, RUNTIME_PATH.len() as i32
        ; rep movsb
        // The digits come last first, so they go by way of the stack.
        ; mov r9, rsp
        ; push 0
        ; mov eax, ebx
        ; mov ecx, 10
        ; digit:
        ; xor edx, edx
        ; div ecx
        ; add edx, b'0' as i32
        ; push rdx
        ; test eax, eax
        ; jnz <digit
        ; character:
        ; pop rax
        ; stosb
        ; cmp rsp, r9
        ; jne <character
        ; jmp ->enter_loader
    );
}
