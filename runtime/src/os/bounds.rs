//! The kernel's record of where the process's environment ends, and where its break is.

use super::{file, sys};

/// How far a jump from the program's code can reach. The runtime's table is below that too.
const REACH: u64 = 2 << 30;

unsafe extern "C" {
    /// glibc's copy of the break, which is null until it has first asked the kernel.
    static __curbrk: u64;
}

pub fn program_break() -> u64 {
    // SAFETY: the kernel refuses this break, and tells the present one.
    unsafe { sys::call(libc::SYS_brk, [0]) as u64 }
}

/// Moves a break that is still unused past all that the runtime maps near the program, so that it
/// can grow as far as it could natively. With `environment_end`, also shortens /proc/self/environ.
///
/// Where the kernel lacks PR_SET_MM_MAP the break stays, and the environment ends in NULs.
pub fn adjust(environment_end: Option<u64>) {
    if let Some(map) = adjusted(environment_end) {
        let (option, operation) = (libc::PR_SET_MM as u64, libc::PR_SET_MM_MAP as u64);
        // SAFETY: nothing has seen what changes in `map`.
        unsafe {
            sys::call(
                libc::SYS_prctl,
                [
                    option,
                    operation,
                    sys::address_of(&map),
                    size_of_val(&map) as u64,
                ],
            )
        };
    }
}

/// A `struct prctl_mm_map`.
fn adjusted(environment_end: Option<u64>) -> Option<[u64; 13]> {
    let text = file::read_text(c"/proc/self/stat").ok()?;
    // The numbering is proc(5)'s, where the name in parentheses is field 2.
    let fields: Vec<&str> = text.rsplit_once(") ")?.1.split_whitespace().collect();
    let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
    let (break_start, break_end) = (field(47)?, program_break());
    // SAFETY: there is no other thread yet.
    let is_unused = break_start == break_end && unsafe { __curbrk } == 0;
    let distance = if is_unused { REACH } else { 0 };
    let (no_auxiliary_vector, same_executable) = (0, u64::from(u32::MAX) << 32);
    Some([
        field(26)?,
        field(27)?,
        field(45)?,
        field(46)?,
        break_start + distance,
        break_end + distance,
        field(28)?,
        field(48)?,
        field(49)?,
        field(50)?,
        environment_end.or(field(51))?,
        no_auxiliary_vector,
        same_executable,
    ])
}
