//! What the functions of libc and libstdc++ do, by name: to control here, and to [`pointers`].

pub mod pointers;

/// Whether it ends the process by a signal, whose handler may look at the stack.
pub fn aborts(name: &str) -> bool {
    matches!(name, "abort" | "__assert_fail" | "__stack_chk_fail")
}

/// A file's own functions that never return are found from these.
#[rustfmt::skip]
pub(crate) fn never_returns(name: &str) -> bool {
    aborts(name) || name.starts_with("_ZSt") && name.contains("__throw_") || matches!(name,
        "exit" | "_exit" | "_Exit" | "quick_exit" | "err" | "errx" | "verr" | "verrx"
        | "longjmp" | "_longjmp" | "siglongjmp" | "__longjmp_chk" | "pthread_exit" | "thrd_exit"
        | "__assert_perror_fail" | "__chk_fail" | "__fortify_fail" | "__libc_start_main"
        | "__cxa_throw" | "__cxa_rethrow" | "__cxa_bad_cast" | "__cxa_bad_typeid"
        | "__cxa_call_unexpected" | "__cxa_throw_bad_array_new_length" | "_Unwind_Resume"
        | "_ZSt9terminatev")
}

/// Whether it exits exactly when its first argument is not zero.
pub(crate) fn exits_on_status(name: &str) -> bool {
    matches!(name, "error" | "error_at_line")
}

/// Whether it neither unwinds, nor calls back, nor looks at its caller. No function that allocates
/// is one, since a site is told by its return address.
#[rustfmt::skip]
pub fn is_leaf(name: &str) -> bool {
    matches!(name,
        "free" | "_ZdlPv" | "_ZdlPvm" | "_ZdaPv" | "_ZdaPvm"
        | "memcpy" | "memmove" | "memset" | "memcmp" | "bcmp" | "memchr"
        | "strlen" | "strnlen" | "strcmp" | "strncmp" | "strcpy" | "strchr" | "strrchr"
        | "sqrt" | "sqrtf" | "pow" | "exp" | "log" | "log2" | "sin" | "cos" | "tan" | "atan2"
        | "floor" | "ceil" | "fmod" | "hypot")
}

/// Whether a library of this name is one that the models stand in for, so that its code need not be read.
#[rustfmt::skip]
pub fn is_modelled_library(name: &[u8]) -> bool {
    let stem = name.split(|&it| it == b'.').next().unwrap_or(name);
    matches!(stem,
        b"libc" | b"libm" | b"libmvec" | b"libdl" | b"librt" | b"libpthread" | b"libutil" | b"libresolv"
        | b"ld-linux-x86-64" | b"libstdc++" | b"libgcc_s")
}

pub fn starts_threads(name: &str) -> bool {
    const PARTS: &str = "pthread_create thrd_create _M_start_thread GOMP_parallel __kmpc_fork_call";
    PARTS.split(' ').any(|part| name.contains(part))
}
