//! The reader, on the memory of a made-up process.

use std::cell::{Cell, RefCell};

use analysis::layout::{Encoding, Field};
use analysis::reason::Reason;

use super::*;
use crate::report::board::{Counts, Named, PlainField};

const SMAPS: &str = "\
0-400 rw-p 00000000 00:01 7 /memfd:ptrpress (deleted)
Rss:                   1 kB
180000000000-180000100000 rw-p 00000000 00:00 0
Rss:                  16 kB
";
const BOARD: usize = 0x40;
const TOTALS: usize = 0x100;
const POOL: usize = 0x200;
const GROUPS: usize = 0x300;
const TOTALS_SLOT: usize = BOARD + offset_of!(Board, totals);

fn put(memory: &mut [u8], at: usize, bytes: &[u8]) {
    memory[at..][..bytes.len()].copy_from_slice(bytes);
}

fn totals(faults: u64) -> Vec<u8> {
    board::note(&Totals {
        counts: Counts {
            faults,
            ..Counts::default()
        },
        runtime_image: [0, 0x400],
        ..Totals::default()
    })
}

/// One pool of 1024 objects of 24 bytes, of which 64 are free.
fn memory() -> Vec<u8> {
    let mut memory = vec![0; 0x400];
    let pool = Pool {
        id: 3,
        sites: vec!["list+0x10".into()],
        blocks: None,
        object_bytes: 24,
        stride_bytes: 32,
        record_bytes: 4,
        compressions: 1,
        expansions: 1,
        widenings: 0,
        reason: Some(Named(Reason::SystemCall)),
        fields: vec![PlainField(Field::new(0, 8, Encoding::Window))],
        groups: GROUPS as u64,
    };
    put(&mut memory, 0, &board::MAGIC);
    put(&mut memory, TOTALS, &totals(7));
    put(&mut memory, POOL, &board::note(&pool));
    let row = BOARD + offset_of!(Board, rows);
    for (at, word) in [
        (offset_of!(Sign, version), board::VERSION as usize),
        (offset_of!(Sign, board), BOARD),
        (TOTALS_SLOT, TOTALS),
        (BOARD + offset_of!(Board, rows_used), 1),
        (row + offset_of!(Row, peak_objects), 1024),
        (row + offset_of!(Row, pool), POOL),
        (GROUPS + 9 * size_of::<Group>(), !0),
    ] {
        put(&mut memory, at, &word.to_le_bytes());
    }
    memory
}

/// `meanwhile` may change the memory before a read at an address.
fn stats(memory: Vec<u8>, meanwhile: impl Fn(usize, &mut [u8])) -> Result<Stats, Unreadable> {
    let memory = RefCell::new(memory);
    let read = |address: u64, bytes: &mut [u8]| {
        let memory = &mut memory.borrow_mut()[..];
        meanwhile(address as usize, memory);
        let source = (memory.get(address as usize..)).and_then(|rest| rest.get(..bytes.len()));
        source.map(|it| bytes.copy_from_slice(it)).is_some()
    };
    let process = Process {
        id: 1,
        read: &read,
        smaps: SMAPS,
        rss_bytes: 17 << 10,
        peak_rss_bytes: 20 << 10,
        file_bytes: 0,
        cpu_seconds: 1.0,
    };
    process.stats()
}

#[test]
fn the_saving_is_net_of_free_objects_and_of_the_runtime() {
    let stats = stats(memory(), |_, _| ()).unwrap();
    assert_eq!(stats.ledger.net_saved_bytes, 960 * 32 - (17 << 10));
    assert_eq!(stats.pools[0].reason, Some(Reason::SystemCall));
    assert_eq!(stats.pools[0].fields[0].encoding, "window");
}

#[test]
fn a_note_that_is_replaced_meanwhile_is_read_again() {
    let is_replaced = Cell::new(false);
    let replace = |address, memory: &mut [u8]| {
        if address == TOTALS + 4 && !is_replaced.replace(true) {
            put(memory, TOTALS + 0x80, &totals(8));
            put(memory, TOTALS_SLOT, &(TOTALS + 0x80).to_le_bytes());
            put(memory, TOTALS_SLOT + offset_of!(Slot, changes), &[1]);
            put(memory, TOTALS, &totals(99));
        }
    };
    assert_eq!(stats(memory(), replace).unwrap().faults, 8);
}

#[test]
fn a_note_that_never_holds_still_is_given_up_on() {
    let churn = |_, memory: &mut [u8]| {
        let changes = &mut memory[TOTALS_SLOT + offset_of!(Slot, changes)];
        *changes = changes.wrapping_add(1);
    };
    assert_eq!(stats(memory(), churn).err(), Some(Unreadable::Garbled));
}

#[test]
fn the_sign_tells_why_there_is_no_board() {
    for (at, failure) in [
        (0, Unreadable::OtherVersion),
        (offset_of!(Sign, version), Unreadable::OtherVersion),
        (offset_of!(Sign, board), Unreadable::NotStarted),
    ] {
        let mut memory = memory();
        memory[at] = 0;
        assert_eq!(stats(memory, |_, _| ()).err(), Some(failure));
    }
}

#[test]
fn damaged_memory_gives_stats_or_an_error() {
    let (mut random, mut garbled) = (fastrand::Rng::with_seed(1), 0);
    for _ in 0..3000 {
        let mut memory = memory();
        for _ in 0..4 {
            let bytes = [[random.u8(..), 0xff][random.usize(..2)]; 9];
            let len = random.usize(1..=bytes.len());
            put(&mut memory, random.usize(0x18..0x240), &bytes[..len]);
        }
        garbled += u32::from(stats(memory, |_, _| ()).is_err());
    }
    assert!((300..2700).contains(&garbled), "{garbled}");
}
