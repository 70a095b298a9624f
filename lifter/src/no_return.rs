//! Library functions that never return. The file's own are found from these.

pub(crate) fn never_returns(name: &str) -> bool {
    matches!(
        name,
        "abort"
            | "exit"
            | "_exit"
            | "_Exit"
            | "quick_exit"
            | "err"
            | "errx"
            | "verr"
            | "verrx"
            | "longjmp"
            | "_longjmp"
            | "siglongjmp"
            | "__longjmp_chk"
            | "pthread_exit"
            | "thrd_exit"
            | "__assert_fail"
            | "__assert_perror_fail"
            | "__stack_chk_fail"
            | "__chk_fail"
            | "__fortify_fail"
            | "__libc_start_main"
            | "__cxa_throw"
            | "__cxa_rethrow"
            | "__cxa_bad_cast"
            | "__cxa_bad_typeid"
            | "__cxa_call_unexpected"
            | "__cxa_throw_bad_array_new_length"
            | "_Unwind_Resume"
            | "_ZSt9terminatev"
    ) || (name.starts_with("_ZSt") && name.contains("__throw_"))
}

/// Whether the function exits exactly when its first argument is not zero.
pub(crate) fn exits_on_status(name: &str) -> bool {
    matches!(name, "error" | "error_at_line")
}
