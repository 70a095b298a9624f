//! The codec against a model of what each encoding holds, and a whole pool against plain bytes.

use std::sync::atomic::Ordering::Relaxed;

use analysis::layout::{Encoding, Field, WINDOW_BITS, low_bytes};
use emitter::descriptors::{GROUP, WINDOWS};
use fastrand::Rng;

use super::access::{self, Given, Stopped};
use super::{Change, Handle, Home, Sample, Store, Stuck, codec, fixture};
use crate::os::phase::THREADED;
use crate::os::sys;
use crate::policy::memory::COLLAPSED_FROM;

/// Values of every magnitude and sign, and addresses in and around `pool`'s objects.
fn value(random: &mut Rng, pool: Handle) -> u64 {
    let object = pool.address(random.u64(..pool.limit() + 2)).0;
    let number = random.u64(..) >> random.u32(..64);
    [
        0,
        number,
        number.wrapping_neg(),
        object,
        object,
        object + random.u64(..16),
    ][random.usize(..6)]
}

#[test]
fn an_encoding_holds_exactly_its_values_and_gives_them_back() {
    let (store, mut random) = (&mut *fixture::store(), Rng::with_seed(1));
    let pool = fixture::pool(store, 48, 20);
    let objects: Vec<u64> = (1..pool.limit())
        .map(|index| pool.address(index).0)
        .collect();
    // Other tests take windows from the same table. Only the first have room for outliers.
    let windows = fixture::WINDOWS.map(|it| it >> WINDOW_BITS);
    let taken: Vec<u64> = (super::table().window_deltas.iter().zip(0..))
        .map(|(delta, number)| (delta.load(Relaxed) >> WINDOW_BITS).wrapping_add(number))
        .map(|window| window & (!0 >> WINDOW_BITS))
        .take(WINDOWS - store.windows.remaining() as usize)
        .collect();
    for _ in 0..20_000 {
        let (size, signed, target) = (1usize << random.u32(1..4), random.bool(), pool.id);
        let bytes = match 1u8 << random.u32(..size.ilog2()) {
            2 if !signed && random.bool() => 3,
            bytes => bytes,
        };
        let field = match random.u32(..7) {
            5 => Field::new(
                0,
                8,
                Encoding::Palette {
                    palette: fixture::PALETTE,
                },
            ),
            0 => Field::new(0, size, Encoding::Raw),
            1 => Field::new(
                0,
                size,
                Encoding::Constant {
                    value: random.u64(..2),
                },
            ),
            2 => Field::new(0, size, Encoding::Narrow { bytes, signed }),
            3 => Field::new(
                0,
                8,
                Encoding::Index {
                    target,
                    bytes,
                    outliers: false,
                },
            ),
            4 => Field::new(
                0,
                8,
                Encoding::Index {
                    target,
                    bytes: 4,
                    outliers: true,
                },
            ),
            _ => Field::new(0, 8, Encoding::Window),
        };
        let near_window =
            (windows[random.usize(..2)] << WINDOW_BITS) - 1000 + random.u64(..1 << 21);
        let value = if random.u32(..4) == 0 {
            near_window
        } else {
            value(&mut random, pool)
        };
        let (size, value) = (u32::from(field.size), value & low_bytes(field.size.into()));
        let window = taken.iter().position(|&it| it == value >> WINDOW_BITS);
        let half = 1i128 << (8 * field.bytes().max(1) - 1);
        let fits = match field.encoding {
            Encoding::Raw => true,
            Encoding::Constant { value: constant } => value == constant,
            Encoding::Narrow { signed: false, .. } => i128::from(value) < 2 * half,
            Encoding::Narrow { .. } => {
                i128::from(value) < half || i128::from(value) >= (1 << (8 * size)) - half
            }
            Encoding::Index { outliers, .. } => match objects.binary_search(&value) {
                Ok(position) => (position as i128 + 1) < 2 * half,
                Err(_) => value == 0 || outliers && window.is_some_and(|it| it < WINDOWS / 2),
            },
            Encoding::Hop { .. } => unreachable!("it depends on its object"),
            Encoding::Window => window.is_some(),
            Encoding::Palette { .. } => {
                value == 0 || fixture::palette_values().any(|it| it == value)
            }
        };
        let code = codec::encode(&field, 0, value);
        assert_eq!(code.is_some(), fits, "{value:#x} in {field:?}");
        assert_eq!(
            codec::encode_column(&field, 0, &[value], store.exceptions_for(pool, 1))
                .ok()
                .map(|codes| codes[0]),
            code,
            "{value:#x} in {field:?}"
        );
        // The rest of the record lies above a code.
        let noise = random.u64(..) & !low_bytes(field.bytes());
        assert!(
            code.is_none_or(|code| codec::decode(&field, 0, code | noise) == value),
            "{value:#x} in {field:?}"
        );
    }
}

#[test]
fn a_palette_takes_half_of_its_places_at_least_and_then_refuses() {
    let (_store, mut random) = (fixture::store(), Rng::with_seed(2));
    let palette = fixture::PALETTE - 1;
    let field = Field::new(0, 8, Encoding::Palette { palette });
    let values = std::iter::repeat_with(|| random.u64(1..));
    let added: Vec<u64> = values
        .take_while(|&it| codec::add_to_palette(palette, it))
        .collect();
    assert!((128..256).contains(&added.len()), "{}", added.len());
    for value in added.into_iter().chain([0]) {
        let code = codec::encode(&field, 0, value).expect("it has been added");
        assert_eq!(
            (code == 0, codec::decode(&field, 0, code)),
            (value == 0, value)
        );
    }
}

fn compress(store: &mut Store, pool: Handle) {
    let fields = match store.lingering_layout(pool) {
        Some(layout) => layout.fields().to_vec(),
        // Of one group, so that conversions have misfits to find.
        None => store.fields_for(&Sample::of(pool, 1, |_| !0)),
    };
    let layout = store.layout(pool, &fields);
    assert!(store.pack(pool, layout, None));
}

fn change(store: &mut Store, pool: Handle, stopped: Stopped) {
    let layout = &pool.generation().expect("it is compressed").layout;
    let change = match stopped {
        Stopped::Misfit(it) => store.admit(pool, layout, it.offset, it.len, it.value),
        Stopped::Demand {
            offset,
            len,
            demand,
        } => store.meet(pool, layout, offset, len, demand),
        Stopped::Fault | Stopped::Exception => panic!("it has its chunk and the exceptions"),
    };
    if let Change::Widen(widening) = change {
        let fields = store.widened_fields(pool, layout, widening);
        let layout = store.layout(pool, &fields);
        assert!(store.pack(pool, layout, None));
    }
}

fn bring(store: &mut Store, pool: Handle, chunk: u64) {
    while !store.home(pool, chunk).is(pool.home()) {
        match store.convert(chunk..chunk + 1, pool.home(), |_| !0) {
            Ok(left) => assert!(!sys::is_mapped(left.start) && !sys::is_mapped(left.end - 1)),
            Err(Stuck::Misfit(misfit)) => change(store, pool, Stopped::Misfit(misfit)),
            Err(Stuck::NoRoom) => panic!("there is memory"),
        }
    }
}

fn bring_at(store: &mut Store, pool: Handle, address: u64) {
    let chunk = Home(pool, None).chunk_at(address);
    bring(store, pool, chunk.expect("it is in the pool"));
}

fn exceptions_at(store: &mut Store, pool: Handle, address: u64) -> Given<'_> {
    let index = pool.locate(address).expect("it is in the pool").0;
    Given::Exceptions(store.exceptions_for(pool, index))
}

/// Widens the pool until `bytes` are stored.
fn write(store: &mut Store, pool: Handle, mut address: u64, mut bytes: &[u8]) {
    while !bytes.is_empty() {
        bring_at(store, pool, address);
        let given = exceptions_at(store, pool, address);
        // SAFETY: the test owns the pool.
        match unsafe { access::write_some(address, bytes, None, given) } {
            Ok(len) => (address, bytes) = (address + len as u64, &bytes[len..]),
            Err(stopped) => change(store, pool, stopped),
        }
    }
}

/// The size of each mapping that the kernel has in any of these views of a pool.
fn mappings_in(homes: &[Home]) -> Vec<u64> {
    let views = homes
        .iter()
        .map(|it| it.start(0)..it.end(it.0.limit()) + sys::HUGE_PAGE);
    let (views, maps) = (
        Vec::from_iter(views),
        std::fs::read_to_string("/proc/self/maps").unwrap(),
    );
    let mappings = maps.lines().map(|line| {
        let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
        [start, end].map(|it| u64::from_str_radix(it, 16).unwrap())
    });
    let ours = mappings.filter(|it| views.iter().any(|view| view.contains(&it[0])));
    ours.map(|[start, end]| end - start).collect()
}

fn mapped_in(homes: &[Home]) -> u64 {
    mappings_in(homes).iter().sum()
}

/// No huge page could span two.
#[test]
fn chunks_that_are_converted_in_any_order_become_one_mapping() {
    let (store, mut random) = (&mut *fixture::store(), Rng::with_seed(3));
    for is_threaded in [false, true] {
        let was_threaded = THREADED.swap(is_threaded, Relaxed);
        let pool = fixture::pool(store, 32, COLLAPSED_FROM / 16 / GROUP);
        let fields = [0, 8, 16].map(|offset| Field::new(offset, 8, Encoding::Raw));
        let layout = store.layout(pool, &fields);
        assert!(store.pack(pool, layout, None));
        let mut chunks = Vec::from_iter(0..pool.chunks());
        random.shuffle(&mut chunks);
        chunks.into_iter().for_each(|it| bring(store, pool, it));
        THREADED.store(was_threaded, Relaxed);
        assert_eq!(mappings_in(&[pool.home()]).len(), 1, "{is_threaded}");
    }
}

#[test]
fn a_pool_keeps_its_bytes_through_stores_growth_and_half_finished_switches() {
    let (store, mut random) = (&mut *fixture::store(), Rng::with_seed(2));
    for _ in 0..12 {
        let (others, mut model) = (store.mapped_bytes(), Vec::new());
        let pool = fixture::pool(store, 16 * random.usize(1..8), random.u64(1..130));
        let (start, mut homes) = (pool.address(1).0, vec![pool.home()]);
        while pool.take_new_groups(1).is_some() {}
        compress(store, pool);
        fixture::convert_all(store, pool, !0);
        assert_eq!(
            pool.bytes_in_use(),
            pool.objects(),
            "zeros need only the byte that no record is without"
        );
        for step in 1..=400 {
            model.resize((pool.limit() as usize - 1) * pool.stride(), 0);
            let len = [8, 8, 8, 4, 2, 1, 24][random.usize(..7)];
            let alignment = if step % 50 == 0 { 1 } else { len.min(8) };
            let at = random.usize(..model.len() - len) / alignment * alignment;
            let words = [(); 3].map(|()| match step {
                ..200 => random.u64(..step),
                _ => value(&mut random, pool),
            });
            model[at..][..len].copy_from_slice(&words.map(u64::to_le_bytes).as_flattened()[..len]);
            write(store, pool, start + at as u64, &model[at..][..len]);

            let (at, mut bytes) = (random.usize(..model.len() - 64), [0; 64]);
            bring_at(store, pool, start + at as u64);
            let read = access::read_some(
                start + at as u64,
                &mut bytes,
                exceptions_at(store, pool, start + at as u64),
            );
            let len = read.ok().expect("it is in the pool");
            assert_eq!(bytes[..len], model[at..][..len]);

            let chunk = random.u64(..pool.chunks());
            match random.u8(..24) {
                0 if pool.generation().is_some() => store.unpack(pool),
                1 | 2 if pool.generation().is_none() => compress(store, pool),
                3 if store.home(pool, chunk).1.is_some() => {
                    assert!(store.convert(chunk..chunk + 1, homes[0], |_| !0).is_ok())
                }
                4 | 5 if pool.chunks() < 4 => {
                    let limit = store.next_limit(pool, 0).expect("it is small");
                    store.commit(pool, limit).expect("there is memory");
                }
                _ => {}
            }
            homes.extend((0..pool.chunks()).map(|it| store.home(pool, it)));
            homes.dedup_by(|a, b| a.is(*b));
        }
        assert_eq!(store.mapped_bytes() - others, mapped_in(&homes));
        store.unpack(pool);
        (0..pool.chunks()).for_each(|chunk| bring(store, pool, chunk));
        // SAFETY: the pool is wide.
        let wide = unsafe { sys::memory(start..start + model.len() as u64) };
        assert!(pool.is_wide() && wide == model);
        assert_eq!(mapped_in(&homes), mapped_in(&homes[..1]));
    }
}

/// A list in the order of its objects, in which one link in 200 leads anywhere. Returns its words.
fn list_with_long_links(store: &mut Store, random: &mut Rng) -> (Handle, Vec<u64>) {
    let pool = fixture::pool(store, 16, 3 * super::CHUNK_OBJECTS / GROUP);
    while pool.take_new_groups(1).is_some() {}
    let mut words = Vec::new();
    for index in 1..pool.limit() {
        let next = if index % 200 == 0 {
            random.u64(1..pool.limit())
        } else {
            index
        };
        words.extend([pool.address(next).0, index]);
    }
    // SAFETY: the pool is wide, and the test owns it.
    unsafe { (pool.address(1).0 as *mut u64).copy_from(words.as_ptr(), words.len()) };
    let fields = store.fields_for(&Sample::of(pool, u64::MAX, |_| !0));
    let layout = store.layout(pool, &fields);
    assert!(layout.fields()[0].is_hop() && store.pack(pool, layout, None));
    (pool, words)
}

fn assert_expands_to(store: &mut Store, pool: Handle, words: &[u64]) {
    store.unpack(pool);
    (0..pool.chunks()).for_each(|chunk| bring(store, pool, chunk));
    let start = pool.address(1).0 as *const u64;
    // SAFETY: the pool is wide.
    let wide = unsafe { std::slice::from_raw_parts(start, words.len()) };
    assert!(words == wide);
}

#[test]
fn exceptions_outlast_other_widenings_and_stale_ones_take_no_room() {
    let (store, mut random) = (&mut *fixture::store(), Rng::with_seed(4));
    let (pool, mut words) = list_with_long_links(store, &mut random);
    for step in 0..20_000 {
        let word = 2 * random.usize(..words.len() / 2);
        let address = pool.address(1).0 + 8 * word as u64;
        write(store, pool, address, &random.u64(..).to_le_bytes());
        write(store, pool, address, &words[word].to_le_bytes());
        words[word + 1] = 1 << (step / 400);
        write(store, pool, address + 8, &words[word + 1].to_le_bytes());
    }
    assert!(
        pool.generation()
            .is_some_and(|it| it.layout.fields()[0].is_hop())
    );
    assert_expands_to(store, pool, &words);
}

#[test]
fn hops_with_many_exceptions_are_widened() {
    let (store, mut random) = (&mut *fixture::store(), Rng::with_seed(5));
    let (pool, mut words) = list_with_long_links(store, &mut random);
    let mut moved = 0;
    while pool
        .generation()
        .is_some_and(|it| it.layout.fields()[0].is_hop())
    {
        let word = 2 * random.usize(..words.len() / 2);
        words[word] = pool.address(random.u64(1..pool.limit())).0;
        write(
            store,
            pool,
            pool.address(1).0 + 8 * word as u64,
            &words[word].to_le_bytes(),
        );
        moved += 1;
    }
    assert!(
        (pool.limit() / 100..pool.limit() / 16).contains(&moved),
        "{moved}"
    );
    assert_expands_to(store, pool, &words);
}
