//! Tells whether valgrind runs this process. The runtime cannot work on its simulated processor.

/// VG_USERREQ__RUNNING_ON_VALGRIND in <valgrind/valgrind.h>.
pub const IS_RUNNING: i32 = 0x1001;
/// Four rotations of `rdi` that come to nothing, and `xchg rbx, rbx`. Valgrind takes them for the
/// request that `rax` points to, and answers in `rdx`.
pub const REQUEST: [u8; 19] =
    *b"\x48\xc1\xc7\x03\x48\xc1\xc7\x0d\x48\xc1\xc7\x3d\x48\xc1\xc7\x33\x48\x87\xdb";

pub fn is_running() -> bool {
    let (request, mut answer) = ([IS_RUNNING as u64, 0, 0, 0, 0, 0], 0u64);
    // SAFETY: on a real processor these change only the flags.
    unsafe {
        std::arch::asm!("rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") &request, inout("rdx") answer, options(nostack));
    }
    answer != 0
}
