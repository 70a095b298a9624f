//! The routines against the codec: what each does itself, and what it leaves to the helper.

use std::arch::asm;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use analysis::layout::{Encoding, Field, Layout, Packing, WINDOW_BITS, low_bytes};
use emitter::descriptors::{ARENA_START, GROUP, MAX_POOLS, Request, SLOT_BITS, WINDOW_ENTRIES};
use fastrand::Rng;

use crate::host::{meter, thread};
use crate::os::phase::THREADED;
use crate::store::access::{self, Given};
use crate::store::{self, Handle, Store, codec, fixture};

const SIZES: [usize; 7] = [1, 2, 4, 8, 16, 32, 64];
/// Enough that some indices do not fit in a byte.
const GROUPS: u64 = 5;

/// Stands in for the real one, which needs an engine, and only notes what it is asked.
pub(super) mod helper {
    use std::mem::offset_of;
    use std::sync::atomic::AtomicU32;

    use emitter::descriptors::{Request, Scratch};

    /// The last request's bits. The tests take turns by the fixture's lock.
    pub static ASKED: AtomicU32 = AtomicU32::new(NOTHING);
    pub const NOTHING: u32 = u32::MAX;
    /// The one byte that it fetches.
    pub const FETCHED: u8 = 0x5a;

    // SAFETY: it keeps every register, and writes only to `ASKED` and this thread's scratch area.
    #[unsafe(naked)]
    pub extern "C" fn entry() {
        std::arch::naked_asm!(
            "push rax; mov eax, [rsp + 24]; mov [rip + {asked}], eax; cmp al, {fetch}; jne 2f",
            "mov rax, [rip + ptrpress_local@gottpoff]; mov byte ptr fs:[rax + {buffer}], {fetched}",
            "2: pop rax; ret",
            asked = sym ASKED,
            fetch = const Request::Fetch(0).bits(),
            buffer = const offset_of!(Scratch, buffer),
            fetched = const FETCHED,
        )
    }
}

/// Calls `routine` with two words on the stack. Returns what becomes of the top one, and the request
/// that the helper got, if any.
fn call(routine: u64, mut top: u64, value: u64) -> (u64, Option<i32>) {
    let before: [u64; 9] = std::array::from_fn(|at| 0x0123_4567_89ab_cdef << at);
    let mut after = before;
    // SAFETY: a routine touches only the stack below its words, the scratch area and the records of
    // pools that the test owns.
    unsafe {
        asm!("push {value}; push {top}; call {routine}; pop {top}; add rsp, 8",
            value = in(reg) value, top = inout(reg) top, routine = in(reg) routine,
            inout("rax") after[0], inout("rcx") after[1], inout("rdx") after[2],
            inout("rsi") after[3], inout("rdi") after[4], inout("r8") after[5],
            inout("r9") after[6], inout("r10") after[7], inout("r11") after[8]);
    }
    assert_eq!(after, before, "a register has changed");
    let asked = helper::ASKED.swap(helper::NOTHING, Relaxed);
    (top, (asked != helper::NOTHING).then_some(asked as i32))
}

/// The scratch area's address and buffer.
fn scratch() -> (u64, [u8; 64]) {
    // SAFETY: this thread's own.
    unsafe { ((*thread::scratch()).address, (*thread::scratch()).buffer) }
}

fn set_scratch(buffer: [u8; 64]) {
    // SAFETY: this thread's own.
    unsafe { ((*thread::scratch()).address, (*thread::scratch()).buffer) = (0, buffer) };
}

/// `None` if it is left to the helper, which must be asked for just this.
fn load(address: u64, size: usize) -> Option<Vec<u8>> {
    let routine = store::table().routines.loads[size.ilog2() as usize].load(Relaxed);
    set_scratch([0xff; 64]);
    let (value, asked) = call(routine, address, 0);
    if let Some(asked) = asked {
        let fetch = Request::Fetch(size as u8).bits();
        assert_eq!((asked, scratch().0), (fetch, address));
        assert!(
            size > 8 || value == u64::from(helper::FETCHED),
            "{value:#x}"
        );
        return None;
    }
    if size > 8 {
        return Some(scratch().1[..size].to_vec());
    }
    assert_eq!(value & !low_bytes(size), 0, "it is not extended with zeros");
    Some(value.to_le_bytes()[..size].to_vec())
}

/// Stores the first `size` of `bytes`, unless it leaves that to the helper, and says which.
fn store(address: u64, size: usize, bytes: [u8; 64]) -> bool {
    let routine = store::table().routines.stores[size.ilog2() as usize].load(Relaxed);
    set_scratch(if size > 8 { bytes } else { [0xff; 64] });
    let Some(asked) = call(routine, address, number(&bytes[..8])).1 else {
        return true;
    };
    let commit = Request::Commit(size as u8).bits();
    assert_eq!((asked, scratch().0), (commit, address));
    assert_eq!(scratch().1[..size], bytes[..size]);
    false
}

fn number(bytes: &[u8]) -> u64 {
    (bytes.iter().rev()).fold(0, |high, &byte| high << 8 | u64::from(byte))
}

/// Gives `pool` these fields, and leaves its objects' values to the caller.
fn pack(store: &mut Store, pool: Handle, fields: &[Field], threaded: bool) -> &'static Layout {
    let packing = if threaded {
        Packing::Aligned
    } else {
        Packing::Tight
    };
    let layout = Layout::new(pool.stride(), fields, packing).expect("the fields are valid");
    let was_threaded = THREADED.swap(threaded, Relaxed);
    let packed = store.pack(pool, layout, None);
    THREADED.store(was_threaded, Relaxed);
    assert!(packed);
    fixture::convert_all(store, pool, 0);
    &pool.generation().expect("it is compressed").layout
}

/// Addresses that want one place in the table of windows, and so are found by different probes.
fn crowded_windows(store: &mut Store) -> [u64; 4] {
    let addresses =
        [0, 1, 2, 3].map(|it| fixture::WINDOWS[0] - ((it * WINDOW_ENTRIES as u64) << WINDOW_BITS));
    let pool = fixture::pool(store, 32, 1);
    let fields = [0, 8, 16, 24].map(|offset| Field::new(offset, 8, Encoding::Window));
    let layout = pack(store, pool, &fields, false);
    for (field, address) in fields.iter().zip(addresses) {
        store.admit(pool, layout, field.start(), 8, address);
    }
    addresses
}

struct Sampler {
    random: Rng,
    /// The pools that indices lead to. Only one has a power of two for its stride.
    targets: [Handle; 2],
    windows: [u64; 4],
}

impl Sampler {
    fn pick<T: Copy, const N: usize>(&mut self, choices: [T; N]) -> T {
        choices[self.random.usize(..N)]
    }

    /// Fields that cover `size` bytes from `offset`.
    fn fields(&mut self, offset: usize, size: usize) -> Vec<Field> {
        if size > 1 && self.random.u32(..3) == 0 {
            let halves = [offset, offset + size / 2].map(|it| self.fields(it, size / 2));
            return halves.concat();
        }
        let target = self.pick(self.targets).id;
        let index = |bytes, outliers| Encoding::Index {
            target,
            bytes,
            outliers,
        };
        let encoding = match self.random.u32(..if size == 8 { 11 } else { 5 }) {
            0 => Encoding::Constant { value: 0 },
            1 => Encoding::Constant {
                value: self.random.u64(..) & low_bytes(size),
            },
            2 if size > 2 && self.random.bool() => Encoding::Narrow {
                bytes: 3,
                signed: false,
            },
            2 | 3 if size > 1 => Encoding::Narrow {
                bytes: 1 << self.random.u32(..size.ilog2()),
                signed: self.random.bool(),
            },
            5..=7 => index(self.pick([1, 2, 3, 3, 4]), false),
            8 => index(4, true),
            9 => Encoding::Window,
            10 => Encoding::Palette {
                palette: fixture::PALETTE,
            },
            _ => Encoding::Raw,
        };
        vec![Field::new(offset, size, encoding)]
    }

    /// Numbers at the edges of every size, and addresses in and around objects and windows.
    fn any_value(&mut self, field: &Field) -> u64 {
        let target = match field.encoding {
            Encoding::Index { target, .. } if self.random.u32(..8) != 0 => store::get(target),
            _ => self.pick(self.targets),
        };
        let index = self.random.u64(..target.limit());
        let index = self.pick([
            index,
            index,
            0,
            1,
            255,
            256,
            target.limit() - 1,
            target.limit(),
        ]);
        let object = target.address(index).0;
        let edge = (1u64 << self.pick([7, 8, 15, 16, 24, 31, 32, 63])) - 1 + self.random.u64(..3);
        let number = self.random.u64(..) >> self.random.u32(..64);
        let window = self.pick(self.windows) >> WINDOW_BITS << WINDOW_BITS;
        let inside = self.random.u64(..1 << WINDOW_BITS);
        let near_window = window - 1
            + self.pick([
                0,
                1,
                inside,
                inside,
                1 << WINDOW_BITS,
                (1 << WINDOW_BITS) + 1,
            ]);
        let near_object = object + self.random.u64(..16);
        let signed = self.pick([edge, edge.wrapping_neg(), number, number.wrapping_neg()]);
        let choices = [
            field.constant(),
            signed,
            signed,
            object,
            near_object,
            near_window,
        ];
        self.pick(choices) & low_bytes(field.size.into())
    }

    fn fitting_value(&mut self, field: &Field) -> u64 {
        loop {
            let value = self.any_value(field);
            if codec::encode(field, 0, value).is_some() {
                return value;
            }
        }
    }
}

/// Some consecutive objects, read and written by the codec alone.
struct Objects {
    pool: Handle,
    layout: &'static Layout,
    indices: Range<u64>,
}

impl Objects {
    /// Each field, with its bytes among the objects' and its code's address.
    fn fields(&self) -> impl Iterator<Item = (&'static Field, Range<usize>, *mut u8)> {
        let starts = (0..).step_by(self.pool.stride());
        (self.indices.clone().zip(starts)).flat_map(move |(index, start)| {
            self.layout.fields().iter().map(move |field| {
                let code = fixture::place_of(self.pool, index) + u64::from(field.record_offset);
                (
                    field,
                    start + field.start()..start + field.end(),
                    code as *mut u8,
                )
            })
        })
    }

    fn overlapping(
        &self,
        bytes: Range<usize>,
    ) -> impl Iterator<Item = (&'static Field, Range<usize>)> {
        let fields = self.fields().map(|it| (it.0, it.1));
        fields.filter(move |it| it.1.start < bytes.end && bytes.start < it.1.end)
    }

    fn fill(&self, sampler: &mut Sampler) {
        for (field, _, place) in self.fields() {
            let code = codec::encode(field, 0, sampler.fitting_value(field)).expect("it fits");
            // SAFETY: bytes of a record that has memory, in a pool that the test owns.
            unsafe { place.copy_from(code.to_le_bytes().as_ptr(), field.bytes()) };
        }
    }

    fn read(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        for (field, range, place) in self.fields() {
            // SAFETY: as above, and records have a word of slack after them.
            let code = unsafe { place.cast::<u64>().read_unaligned() };
            bytes.extend(&codec::decode(field, 0, code).to_le_bytes()[..range.len()]);
        }
        bytes
    }

    /// Whether an access to `bytes` is of a shape that the routines do themselves.
    fn serves(&self, bytes: &Range<usize>, stores: bool, threaded: bool) -> bool {
        let len = bytes.len().min(8);
        let serves_word = |start: usize| {
            let mut stored = self
                .overlapping(start..start + len)
                .filter(|it| it.0.bytes() > 0);
            // A raw word's bytes can be stored one by one. A part of anything else is merged in.
            let merges = |(field, range): (&Field, Range<usize>)| {
                let is_part = range.start < start || range.end > start + len;
                is_part && (field.is_pointer() || threaded && field.bytes() < 8)
            };
            let is_refused = stored.next().is_some_and(merges) && stores;
            !is_refused && (!threaded || stored.next().is_none())
        };
        // A long load takes every word that it touches.
        let start = if bytes.len() > 8 && !stores {
            bytes.start / 8 * 8
        } else {
            bytes.start
        };
        start % 8 + len <= 8 && (start..bytes.end).step_by(8).all(serves_word)
    }
}

/// One load and one store of `operand`, among the objects' bytes. Says whether the store was served.
fn check_access(
    objects: &Objects,
    operand: Range<usize>,
    threaded: bool,
    sampler: &mut Sampler,
) -> bool {
    let (old, size) = (objects.read(), operand.len());
    let address = objects.pool.address(objects.indices.start).0 + operand.start as u64;
    let place = || format!("{operand:?} of {:?}, threaded: {threaded}", objects.layout);
    let expected =
        (objects.serves(&operand, false, threaded)).then(|| old[operand.clone()].to_vec());
    assert_eq!(load(address, size), expected, "{}", place());

    let (mut drawn, mut new, may_misfit) = (old.clone(), old.clone(), sampler.random.bool());
    for (field, range) in objects.overlapping(operand.clone()) {
        let value = match may_misfit && sampler.random.bool() {
            true => sampler.any_value(field),
            false => sampler.fitting_value(field),
        };
        drawn[range].copy_from_slice(&value.to_le_bytes()[..field.size.into()]);
    }
    new[operand.clone()].copy_from_slice(&drawn[operand.clone()]);
    let fits = (objects.overlapping(operand.clone()))
        .all(|(field, range)| codec::encode(field, 0, number(&new[range])).is_some());
    // A register has other bytes above the operand's.
    let mut given = [0; 64];
    sampler.random.fill(&mut given);
    given[..size].copy_from_slice(&new[operand.clone()]);

    let place = || format!("{:x?} at {}", &given[..size], place());
    let is_served = store(address, size, given);
    assert_eq!(
        is_served,
        fits && objects.serves(&operand, true, threaded),
        "{}",
        place()
    );
    let mut found = objects.read();
    // The helper does it all again, and only a store of several words may be half done until then.
    if !is_served && size > 8 {
        found[operand.clone()].copy_from_slice(&old[operand.clone()]);
    }
    assert_eq!(found, if is_served { new } else { old }, "{}", place());
    is_served
}

#[test]
fn every_size_at_every_offset_agrees_with_the_codec() {
    let store = &mut *fixture::store();
    super::publish();
    meter::set(i32::MAX);
    let mut sampler = Sampler {
        random: Rng::with_seed(1),
        targets: [48, 64].map(|size| fixture::pool(store, size, GROUPS)),
        windows: crowded_windows(store),
    };
    let pools = [16, 48, 80].map(|size| fixture::pool(store, size, GROUPS));
    let mut outcomes = [[0; 2]; SIZES.len()];
    for round in 0..90 {
        let (pool, threaded) = (pools[round % 3], round % 2 == 1);
        let words = (0..pool.stride()).step_by(8);
        let fields: Vec<_> = words.flat_map(|offset| sampler.fields(offset, 8)).collect();
        // An untouched object on either side of all that the longest access can reach.
        let count = 3 + 64u64.div_ceil(pool.stride() as u64);
        let first = sampler.random.u64(1..=pool.limit() - count);
        let objects = Objects {
            pool,
            layout: pack(store, pool, &fields, threaded),
            indices: first..first + count,
        };
        objects.fill(&mut sampler);
        for start in pool.stride()..2 * pool.stride() {
            for (size, outcomes) in SIZES.into_iter().zip(&mut outcomes) {
                // Only whole words reach a pointer's or a long access's own code, so they get more tries.
                let tries = if start % 8 == 0 && size >= 8 { 6 } else { 1 };
                for _ in 0..tries {
                    let is_served =
                        check_access(&objects, start..start + size, threaded, &mut sampler);
                    outcomes[usize::from(is_served)] += 1;
                }
            }
        }
    }
    assert!(
        outcomes.as_flattened().iter().all(|&it| it > 100),
        "{outcomes:?}"
    );
}

/// The routines leave only a shelf that is missing or full to the helper.
#[test]
fn hops_and_their_exceptions_agree_with_the_slow_path() {
    let (store, mut random) = (&mut *fixture::store(), Rng::with_seed(2));
    super::publish();
    meter::set(i32::MAX);
    let pool = fixture::pool(store, 48, 2 * store::CHUNK_OBJECTS / GROUP);
    while pool.take_new_groups(1).is_some() {}
    let hops = [0, 8, 40].map(|it| {
        Field::new(
            it,
            8,
            Encoding::Hop {
                target: pool.id,
                usual: None,
            },
        )
    });
    pack(store, pool, &hops, false);
    let (last, mut model, mut asked) = (pool.limit() - 1, BTreeMap::new(), 0);
    for _ in 0..20_000 {
        let around = [1, 120, store::CHUNK_OBJECTS - 4, last - 8][random.usize(..4)];
        let index = around + random.u64(..=8);
        let address = pool.address(index).0 + hops[random.usize(..3)].start() as u64;
        let near = (pool.address(index).0).wrapping_add_signed(48 * random.i64(-130..130));
        let value = [0, near, near, near + 8, pool.base(), random.u64(..)][random.usize(..6)];
        let mut bytes = [0; 64];
        bytes[..8].copy_from_slice(&value.to_le_bytes());
        if !self::store(address, 8, bytes) {
            let given = Given::Exceptions(store.exceptions_for(pool, index));
            // SAFETY: the test owns the pool.
            assert!(unsafe { access::write_some(address, &bytes[..8], None, given) }.is_ok());
            asked += 1;
        }
        model.insert(address, (index, value));
        assert!(!self::store(address, 4, bytes), "a hop is stored whole");

        let (&address, &(index, value)) = model.iter().nth(random.usize(..model.len())).unwrap();
        assert_eq!(load(address, 8), Some(value.to_le_bytes().into()));
        assert_eq!(load(address + 2, 4), Some(value.to_le_bytes()[2..6].into()));
        let given = Given::Exceptions(store.exceptions_for(pool, index));
        assert!(access::read_some(address, &mut bytes[..8], given).is_ok());
        assert_eq!(number(&bytes[..8]), value);
    }
    assert!((2..50).contains(&asked), "{asked}");
}

fn assert_left_to_helper(address: u64) {
    for size in SIZES {
        assert_eq!(load(address, size), None, "{address:#x}");
        assert!(!store(address, size, std::array::from_fn(|at| at as u8)));
    }
}

/// A compressed pool in which every access to an object's start is served.
fn raw_pool(store: &mut Store) -> Handle {
    let pool = fixture::pool(store, 64, 1);
    let fields: Vec<_> = (0..8)
        .map(|word| Field::new(8 * word, 8, Encoding::Raw))
        .collect();
    pack(store, pool, &fields, false);
    super::publish();
    meter::set(i32::MAX);
    assert_eq!(load(pool.address(1).0, 64), Some(vec![0; 64]));
    pool
}

#[test]
fn an_address_without_a_record_is_left_to_the_helper() {
    let store = &mut *fixture::store();
    let (pool, never_compressed) = (raw_pool(store), fixture::pool(store, 64, 1));
    let capacity = pool.generation().expect("it is compressed").capacity;
    assert_left_to_helper(pool.base() - 64);
    assert_left_to_helper(pool.address(capacity).0);
    assert_left_to_helper(never_compressed.address(1).0);
    // The last slot, which no pool has.
    assert_left_to_helper(ARENA_START + ((MAX_POOLS as u64) << SLOT_BITS) - 64);
    store.unpack(pool);
    assert_left_to_helper(pool.address(1).0);
}

#[test]
fn the_helper_hears_when_the_meter_runs_out() {
    let store = &mut *fixture::store();
    let address = raw_pool(store).address(1).0;
    meter::set(2 * super::GENERIC_ACCESS_COST);
    assert!(load(address, 8).is_some() && self::store(address, 8, [1; 64]));
    assert_left_to_helper(address);
    let tick = store::table().routines.tick.load(Relaxed);
    assert_eq!(call(tick, 7, 0), (7, Some(Request::Tick.bits())));
}
