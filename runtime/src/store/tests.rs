//! The codec against a model of what each encoding holds, and a whole pool against plain bytes.

use std::sync::atomic::Ordering::Relaxed;

use analysis::layout::{Encoding, Field, WINDOW_BITS, low_bytes};
use emitter::descriptors::{GROUP, WINDOWS};
use fastrand::Rng;

use super::access::{self, Stopped};
use super::{Change, Handle, Store, codec, fixture};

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
        let bytes = 1u8 << random.u32(..size.ilog2());
        let field = match random.u32(..6) {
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
            Encoding::Window => window.is_some(),
        };
        let code = codec::encode(&field, value);
        assert_eq!(code.is_some(), fits, "{value:#x} in {field:?}");
        assert_eq!(
            codec::encode_column(&field, &[value]).map(|codes| codes[0]),
            code,
            "{value:#x} in {field:?}"
        );
        // The rest of the record lies above a code.
        let noise = random.u64(..) & !low_bytes(field.bytes());
        assert!(
            code.is_none_or(|code| codec::decode(&field, code | noise) == value),
            "{value:#x} in {field:?}"
        );
    }
}

fn repack(store: &mut Store, pool: Handle, fields: Option<Vec<Field>>) {
    let frozen = store.freeze(pool, |_| !0);
    let fields = fields.unwrap_or_else(|| store.fields_for(&frozen));
    let layout = store.layout(pool, &fields);
    assert!(store.pack(frozen, layout, None).is_ok());
}

/// Widens the pool until `bytes` are stored.
fn write(store: &mut Store, pool: Handle, mut address: u64, mut bytes: &[u8]) {
    while !bytes.is_empty() {
        let layout = &pool.generation().expect("it is compressed").layout;
        // SAFETY: the test owns the pool.
        let change = match unsafe { access::write_some(address, bytes, None) } {
            Ok(len) => {
                (address, bytes) = (address + len as u64, &bytes[len..]);
                continue;
            }
            Err(Stopped::Misfit { offset, len, value }) => {
                store.admit(pool, layout, offset, len, value)
            }
            Err(Stopped::Demand {
                offset,
                len,
                demand,
            }) => store.meet(pool, layout, offset, len, demand),
            Err(Stopped::Fault) => panic!("{address:#x} is in the pool"),
        };
        if let Change::Widen(widening) = change {
            let fields = store.widened_fields(pool, layout, widening);
            repack(store, pool, Some(fields));
        }
    }
}

#[test]
fn a_pool_keeps_its_bytes_through_stores_and_switches() {
    let (store, mut random) = (&mut *fixture::store(), Rng::with_seed(2));
    for _ in 0..12 {
        let pool = fixture::pool(store, 16 * random.usize(1..8), 3);
        while pool.take_new_groups(1).is_some() {}
        let (start, mut model) = (
            pool.address(1).0,
            vec![0; (3 * GROUP as usize - 1) * pool.stride()],
        );
        repack(store, pool, None);
        assert_eq!(
            pool.bytes_in_use(),
            3 * GROUP,
            "zeros need only the byte that no record is without"
        );
        for step in 1..=300 {
            let len = [8, 8, 8, 4, 2, 1, 24][random.usize(..7)];
            let at = random.usize(..model.len() - len)
                & if step % 50 == 0 {
                    !0
                } else {
                    !(len.min(8) - 1)
                };
            let words = [(); 3].map(|()| {
                if step < 200 {
                    random.u64(..step)
                } else {
                    value(&mut random, pool)
                }
            });
            model[at..][..len].copy_from_slice(&words.map(u64::to_le_bytes).as_flattened()[..len]);
            write(store, pool, start + at as u64, &model[at..][..len]);

            let (at, mut bytes) = (random.usize(..model.len() - 64), [0; 64]);
            let len = access::read_some(start + at as u64, &mut bytes)
                .ok()
                .expect("it is in the pool");
            assert_eq!(bytes[..len], model[at..][..len]);
            if step % 100 == 0 {
                let frozen = store.freeze(pool, |_| !0);
                store.unpack(frozen);
                // SAFETY: the pool is wide.
                let wide = unsafe { crate::os::sys::memory(start..start + model.len() as u64) };
                assert_eq!(wide, model);
                repack(store, pool, None);
            }
        }
    }
}
