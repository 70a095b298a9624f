//! Finds the pool addresses that a system call hands to the kernel, and pins their pools.
//!
//! The kernel would answer a hidden address with EFAULT, and trying again afterwards is too late:
//! a `recv` has lost its datagram by then.
#![allow(non_upper_case_globals, reason = "libc spells the calls so")]

use libc::c_long;

use crate::engine;
use crate::pool::{self, access::read_word};

/// How many arguments each call has, by number and 50 to a line, as strace 6.1 decodes them.
/// Registers beyond those hold leftovers, often a node's address.
const COUNTS: &[u8; 335] = b"\
    33312223363214403443321505333333120221304333663323\
    23345550031421334124533211223211221221232233312221\
    14030110020002222333311112224322231122232322311122\
    21003215212101252214221323215435553303555444333222\
    21633121533131445310443421122241443256354155234554\
    53203244345343453433651236444646321442442132144455\
    25453214236653345332535133666421564";
/// The most iovecs that the kernel takes, and the most strings that are looked at.
const MAX_VECTORS: u64 = 1024;
const MAX_STRINGS: u64 = 1 << 20;
/// How much is searched of a structure whose layout is not known here.
const UNKNOWN_BYTES: u64 = 256;
/// The kernel's ROBUST_LIST_LIMIT.
const MAX_ROBUST_MUTEXES: usize = 2048;

pub fn pin(address: u64) {
    if let Some(pool) = pool::containing(address).filter(|pool| !pool.is_pinned()) {
        engine::locked(|engine| engine.pin(pool.id));
    }
}

/// The words at `step` from `address`, for as long as they can be read.
fn words(address: u64, count: u64, step: u64) -> impl Iterator<Item = u64> {
    pin(address);
    (0..count)
        .take_while(move |_| address != 0)
        .map_while(move |position| read_word(address.wrapping_add(position * step)))
}

pub fn strings(array: u64) -> impl Iterator<Item = u64> {
    words(array, MAX_STRINGS, 8).take_while(|&string| string != 0)
}

fn pin_vectors(address: u64, count: u64) {
    words(address, count.min(MAX_VECTORS), 16).for_each(pin);
}

fn pin_message(address: u64) {
    let field = |position: u64| {
        words(address.wrapping_add(8 * position), 1, 8)
            .next()
            .unwrap_or(0)
    };
    let [name, vectors, count, control] = [0, 2, 3, 4].map(field);
    [name, control].into_iter().for_each(pin);
    pin_vectors(vectors, count);
}

/// Takes every word for a pointer, and so on for `depth` levels.
fn pin_unknown(address: u64, bytes: u64, depth: u32) {
    for word in words(address, bytes.min(4096) / 8, 8) {
        if depth > 1 && crate::sys::is_mapped(word) {
            pin_unknown(word, UNKNOWN_BYTES, depth - 1)
        } else {
            pin(word)
        }
    }
}

/// The kernel marks the robust mutexes that a thread still holds when it ends.
fn pin_robust_list() {
    let (mut head, mut len) = (0u64, 0u64);
    // SAFETY: fills two locals.
    unsafe {
        crate::sys::call(
            libc::SYS_get_robust_list,
            [
                0,
                crate::sys::address_of(&raw mut head),
                crate::sys::address_of(&raw mut len),
            ],
        )
    };
    let next = |&entry: &u64| {
        words(entry & !1, 1, 8)
            .next()
            .filter(|&next| next & !1 != head)
    };
    std::iter::successors(Some(head), next)
        .take(MAX_ROBUST_MUTEXES)
        .for_each(pin);
}

pub fn pin_all(number: c_long, arguments: [u64; 6]) {
    use libc::*;
    let [first, second, third, fourth, fifth, sixth] = arguments;
    let count = match number {
        // Only locks and owners are passed by address.
        SYS_fcntl if !matches!(second as i32, F_GETLK..=F_SETLKW | 15..=17 | F_OFD_GETLK..=F_OFD_SETLKW | 1035..) => {
            0
        }
        SYS_futex => match second as i32 & 0x7f {
            FUTEX_WAKE | FUTEX_WAKE_BITSET | FUTEX_UNLOCK_PI | FUTEX_TRYLOCK_PI => 1,
            FUTEX_WAIT | FUTEX_WAIT_BITSET | FUTEX_LOCK_PI => 4,
            _ => 5,
        },
        SYS_mremap => 1,
        SYS_clone3 | SYS_close_range | SYS_pidfd_open => 1,
        SYS_faccessat2 | SYS_openat2 => 3,
        _ => COUNTS
            .get(number as usize)
            .map_or(6, |count| usize::from(count - b'0')),
    };
    arguments[..count].iter().copied().for_each(pin);
    match number {
        SYS_readv | SYS_writev | SYS_preadv | SYS_pwritev | SYS_preadv2 | SYS_pwritev2
        | SYS_vmsplice | SYS_process_madvise => pin_vectors(second, third),
        SYS_process_vm_readv | SYS_process_vm_writev => {
            pin_vectors(second, third);
            pin_vectors(fourth, fifth);
        }
        SYS_sendmsg | SYS_recvmsg => pin_message(second),
        SYS_sendmmsg | SYS_recvmmsg => (0..u64::from(third as u32).min(MAX_VECTORS))
            .for_each(|position| pin_message(second + position * size_of::<mmsghdr>() as u64)),
        SYS_execve => strings(second).chain(strings(third)).for_each(pin),
        SYS_execveat => strings(third).chain(strings(fourth)).for_each(pin),
        // The terminal's requests, which include FIONREAD, hold no pointers.
        SYS_ioctl if second as u32 >> 8 == u32::from(b'T') => {}
        SYS_ioctl => pin_unknown(
            third,
            Some((second >> 16) & 0x3fff)
                .filter(|&size| size > 0)
                .unwrap_or(UNKNOWN_BYTES),
            2,
        ),
        SYS_setsockopt => pin_unknown(fourth, u64::from(fifth as u32), 1),
        SYS_getsockopt => pin_unknown(
            fourth,
            words(fifth, 1, 8)
                .next()
                .map_or(0, |len| u64::from(len as u32)),
            1,
        ),
        SYS_clone3 => pin_unknown(first, second, 1),
        SYS_pselect6 => pin_unknown(sixth, 8, 1),
        SYS_futex_waitv => {
            words(first.wrapping_add(8), u64::from(second as u32).min(128), 24).for_each(pin)
        }
        SYS_move_pages => words(third, second, 8).for_each(pin),
        SYS_bpf => pin_unknown(second, u64::from(third as u32), 2),
        SYS_ptrace | SYS_keyctl | SYS_mq_notify | SYS_perf_event_open => arguments[..count]
            .iter()
            .for_each(|&argument| pin_unknown(argument, UNKNOWN_BYTES, 1)),
        SYS_exit => pin_robust_list(),
        // Calls that are newer than this table.
        453.. => arguments
            .into_iter()
            .for_each(|argument| pin_unknown(argument, UNKNOWN_BYTES, 1)),
        _ => {}
    }
}
