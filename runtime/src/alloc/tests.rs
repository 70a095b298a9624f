//! The free lists against a set of the objects that are in use.

use std::collections::BTreeSet;

use emitter::descriptors::GROUP;
use fastrand::Rng;

use super::free::FreeList;
use super::sweep;
use crate::os::sys;
use crate::store::{self, Store, fixture};

const GROUPS: u64 = 120;

fn free_list(store: &mut Store) -> FreeList {
    let list = FreeList(store::get(store.new_pool(64).expect("a number is free")));
    list.extend_to(GROUPS * GROUP)
        .and_then(|()| store.commit(list.0, GROUPS * GROUP))
        .expect("there is memory");
    list
}

/// Takes a group's objects, none of which may be in use, and writes its index into each.
fn take(list: FreeList, used: &mut BTreeSet<u64>) -> bool {
    let taken = list.take_group().inspect(|&(number, free)| {
        assert_ne!(free, 0);
        for index in (0..GROUP)
            .filter(|bit| free >> bit & 1 != 0)
            .map(|bit| number * GROUP + bit)
        {
            assert!(
                index != 0 && used.insert(index),
                "{index} is handed out twice"
            );
            // SAFETY: the object is ours.
            unsafe { *(list.0.address(index).0 as *mut u64) = index };
        }
    });
    taken.is_some()
}

/// Frees a run of neighbours, which may be long enough to empty whole pages.
fn free_some(list: FreeList, used: &mut BTreeSet<u64>, random: &mut Rng) {
    let (first, count) = (random.u64(..GROUPS * GROUP), 1 << random.u32(..11));
    for index in used.range(first..).take(count).copied().collect::<Vec<_>>() {
        let free = if random.bool() {
            FreeList::free::<true>
        } else {
            FreeList::free::<false>
        };
        assert!(used.remove(&index) && free(list, index / GROUP, 1 << (index % GROUP)));
    }
}

fn check(list: FreeList, used: &BTreeSet<u64>) {
    let usage = list.usage(0);
    assert_eq!(usage.bytes - usage.free_bytes, 64 * used.len() as u64);
    // SAFETY: the pool is wide.
    let is_intact = |&index: &u64| unsafe { list.0.address(index).word(0) } == index;
    assert!(used.iter().all(is_intact));
}

#[test]
fn every_object_is_handed_out_once_and_free_ones_first() {
    let (store, mut random) = (&mut *fixture::store(), Rng::with_seed(1));
    let (list, mut used, mut sweeps) = (free_list(store), BTreeSet::new(), 0);
    for step in 0..1500 {
        let (objects, has_free) = (list.0.objects(), (used.len() as u64 + 1) < list.0.objects());
        match random.u32(..8) {
            0 => free_some(list, &mut used, &mut random),
            1 => {
                sweeps += usize::from({
                    sweep::sort(list);
                    sweep::discard(store, list, &mut random.u64(1..1 << 20))
                })
            }
            _ => assert_eq!(take(list, &mut used), has_free || objects < GROUPS * GROUP),
        }
        assert!(
            !has_free || list.0.objects() == objects,
            "a new group was taken before a free object"
        );
        if step % 20 == 0 {
            check(list, &used);
        }
    }
    while take(list, &mut used) {}
    assert!(sweeps > 0 && used.len() as u64 == GROUPS * GROUP - 1);
    assert!(
        list.free::<false>(3, 1) && !list.free::<false>(3, 1),
        "a double free is noticed"
    );
}

#[test]
fn draining_unmaps_only_what_is_free_and_never_hands_it_out() {
    let (store, mut random) = (&mut *fixture::store(), Rng::with_seed(2));
    let (list, mut used) = (free_list(store), BTreeSet::new());
    (0..GROUPS - 10).for_each(|_| assert!(take(list, &mut used)));
    store.close(list.0);
    assert!(!take(list, &mut used), "a closed pool has no new groups");
    for _ in 0..40 {
        free_some(list, &mut used, &mut random);
        sweep::unmap(list);
        take(list, &mut used);
        check(list, &used);
    }
    while !used.is_empty() {
        free_some(list, &mut used, &mut random);
    }
    sweep::unmap(list);
    assert!(!sys::is_mapped(list.0.address(GROUPS / 2 * GROUP).0));
}
