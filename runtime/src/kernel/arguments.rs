//! Finds the pool addresses that a system call hands to the kernel, and pins their pools.
//!
//! The kernel would answer a hidden address with EFAULT, and trying again afterwards is too late:
//! a `recv` has lost its datagram by then.
#![allow(non_upper_case_globals, reason = "libc spells the calls so")]

use std::cell::{Cell, OnceCell};

use analysis::reason::Reason;
use libc::c_long;

use super::calls::give_up;
use crate::pages::Pages;
use crate::pool::{self, access::read_word};
use crate::{engine, sys};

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

/// Looks for addresses in structures whose layout is not known here. The kernel may never read
/// them, so a page is read only if it is populated: no other can have had an address written to it.
#[derive(Default)]
struct Search {
    pages: OnceCell<Option<Pages>>,
    /// The last page that was found to be populated.
    populated: Cell<u64>,
}

impl Search {
    /// `None` if the kernel will not tell.
    fn is_populated(&self, address: u64) -> Option<bool> {
        let page = sys::page_down(address);
        if page == self.populated.get() || pool::containing(address).is_some() {
            return Some(page != 0);
        }
        let is_populated = self
            .pages
            .get_or_init(Pages::open)
            .as_ref()?
            .is_populated(page);
        Some(is_populated).inspect(|_| self.populated.set(if is_populated { page } else { 0 }))
    }

    /// Takes each word of the structure for a pointer, and with `deep` each word that those lead
    /// to. `size` is the structure's, if the call tells it.
    fn pin(&self, address: u64, size: Option<u64>, deep: bool) {
        let count = size.unwrap_or(UNKNOWN_BYTES).min(sys::PAGE) / 8;
        let is_readable = |place: u64| {
            let is_given = size.is_some() || sys::page_down(place) == sys::page_down(address);
            [place, place + 7]
                .iter()
                .all(|&it| self.is_populated(it).unwrap_or(is_given))
        };
        if !could_be_address(address) {
            return;
        }
        pin(address);
        let places = (address..).step_by(8).take(count as usize);
        for word in places
            .filter(|&place| is_readable(place))
            .map_while(read_word)
        {
            pin(word);
            if deep && could_be_address(word) {
                match self.is_populated(word) {
                    Some(true) => self.pin(word, None, false),
                    // What it leads to can be neither read nor trusted to hold no address.
                    None if size.is_some() && sys::is_mapped(word) => give_up(Reason::SystemCall),
                    _ => {}
                }
            }
        }
    }
}

/// The kernel maps nothing below `vm.mmap_min_addr`, nor above 47 bits unless it is asked to.
fn could_be_address(word: u64) -> bool {
    (1 << 16..1 << 47).contains(&word)
}

/// The kernel marks the robust mutexes that a thread still holds when it ends.
fn pin_robust_list() {
    let (mut head, mut len) = (0u64, 0u64);
    // SAFETY: fills two locals.
    unsafe {
        sys::call(
            libc::SYS_get_robust_list,
            [
                0,
                sys::address_of(&raw mut head),
                sys::address_of(&raw mut len),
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
    let search = Search::default();
    // Arguments are often in the caller's frame, just above this one.
    search
        .populated
        .set(sys::page_down(sys::address_of(&search)));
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
        SYS_ioctl => search.pin(
            third,
            Some((second >> 16) & 0x3fff).filter(|&size| size > 0),
            true,
        ),
        SYS_setsockopt => search.pin(fourth, Some(u64::from(fifth as u32)), false),
        SYS_getsockopt => {
            let mut len = [0; 4];
            pin(fifth);
            _ = pool::access::read(fifth, &mut len);
            search.pin(fourth, Some(u32::from_le_bytes(len).into()), false)
        }
        SYS_clone3 => words(first, second.min(sys::PAGE) / 8, 8).for_each(pin),
        SYS_pselect6 => words(sixth, 1, 8).for_each(pin),
        SYS_futex_waitv => {
            words(first.wrapping_add(8), u64::from(second as u32).min(128), 24).for_each(pin)
        }
        SYS_move_pages => words(third, second, 8).for_each(pin),
        SYS_bpf => search.pin(second, Some(u64::from(third as u32)), true),
        SYS_ptrace | SYS_keyctl | SYS_mq_notify | SYS_perf_event_open => arguments[..count]
            .iter()
            .for_each(|&argument| search.pin(argument, None, false)),
        SYS_exit => pin_robust_list(),
        // Calls that are newer than this table.
        453.. => arguments
            .into_iter()
            .for_each(|argument| search.pin(argument, None, false)),
        _ => {}
    }
}
