//! The policy against plain statements of its rules, with a made-up clock.

use analysis::reason::Reason;
use fastrand::Rng;

use super::Policy;
use crate::config::{Config, Mode};

fn policy(mode: Mode, threshold: u64) -> Policy {
    Policy::new(
        &Config {
            mode,
            threshold,
            planned_layouts: mode == Mode::Static,
            ..Config::default()
        },
        false,
        1,
    )
}

#[test]
fn the_pools_of_a_large_plan_wait_until_they_are_large() {
    let config = Config {
        mode: Mode::Static,
        threshold: 4 << 20,
        planned_layouts: true,
        ..Config::default()
    };
    let mut policy = Policy::new(&config, false, 100);
    policy.set_planned_layout(0);
    assert!(!policy.is_ripe(0, 64 << 10) && policy.is_ripe(0, 256 << 10));
}

#[test]
fn a_pool_is_compressed_exactly_when_nothing_stands_in_its_way() {
    const REASONS: [Reason; 4] = [
        Reason::Stress,
        Reason::BelowThreshold,
        Reason::SystemCall,
        Reason::LittleSaved,
    ];
    let mut random = Rng::with_seed(1);
    for _ in 0..300 {
        let (mode, threshold) = (
            [Mode::Dynamic, Mode::Static, Mode::Pool][random.usize(..3)],
            4096 << random.u32(..12),
        );
        let (mut policy, mut told, mut planned) = (
            policy(mode, threshold),
            [const { Vec::new() }; 4],
            [false; 4],
        );
        for _ in 0..40 {
            let (id, wide_bytes) = (random.u16(..4), 1 << random.u32(..26));
            let (told, planned) = (&mut told[usize::from(id)], &mut planned[usize::from(id)]);
            match random.u32(..40) {
                0 => policy.gave_up = Some(Reason::AsyncIo),
                1..5 => (*planned, ()) = (true, policy.set_planned_layout(id)),
                5..12 => {
                    told.push(REASONS[random.usize(..4)]);
                    policy.set_wide(id, told.last().copied());
                }
                _ => {}
            }
            let lasting = told.iter().copied().find(|it| REASONS[2..].contains(it));
            let is_allowed = mode != Mode::Pool
                && lasting.or(policy.gave_up).is_none()
                && (*planned || mode != Mode::Static);
            assert_eq!(policy.obstacle(id).is_none(), is_allowed);
            assert_eq!(
                policy.is_ripe(id, wide_bytes),
                wide_bytes >= threshold || *planned && mode == Mode::Static
            );
            assert!(mode == Mode::Pool || lasting.is_none_or(|first| policy.why_wide(id) == first));
        }
    }
}

#[test]
fn faults_that_change_nothing_always_end_in_an_expansion() {
    let (mut policy, mut random) = (policy(Mode::Dynamic, 4 << 20), Rng::with_seed(3));
    let (mut widenings, mut faults) = ([[0; 4]; 3], [const { Vec::new() }; 3]);
    for _ in 0..2000 {
        let (id, word, fault) = (
            random.u16(..3),
            random.usize(..4),
            [u64::from(random.u32(..8) == 0), 1],
        );
        let (widenings, faults) = (
            &mut widenings[usize::from(id)][word],
            &mut faults[usize::from(id)],
        );
        *widenings += 1;
        assert_eq!(
            policy.count_widening(id, 8 * word, 8 << 20).is_err(),
            *widenings > 24
        );
        faults.push(fault);
        let repeats = faults
            .iter()
            .rev()
            .take_while(|&&other| other == fault)
            .count();
        assert_eq!(policy.count_fruitless(id, fault).is_err(), repeats > 8);
    }
}

#[test]
fn small_pools_wait_to_grow_once_a_low_threshold_has_had_its_widenings() {
    let mut policy = policy(Mode::Dynamic, 0);
    let allowed = (0..)
        .take_while(|&id| policy.count_widening(id, 0, 4096).is_ok())
        .count();
    assert_eq!(allowed, 64);
    assert!(!policy.is_ripe(0, 4096) && policy.is_ripe(0, 128 << 10));
    assert_eq!(policy.count_widening(0, 0, 128 << 10), Ok(()));
}

#[test]
fn links_are_near_only_if_nearly_all_are() {
    let lengths = |far: u64| (0..100).map(move |it| if it < far { 1 << 20 } else { 64 });
    assert!(Policy::are_near(lengths(10)));
    assert!(!Policy::are_near(lengths(20)) && !Policy::are_near(std::iter::empty()));
}

#[test]
fn each_huge_page_that_the_heap_leaves_sparse_doubles_the_evidence_for_the_next() {
    let mut heap = policy(Mode::Dynamic, 0).heap;
    assert!(!heap.wants_huge_page(false));
    for needed in [1, 2, 4, 8] {
        assert_eq!((1..).find(|_| heap.wants_huge_page(true)), Some(needed));
        assert!(heap.wants_huge_page(true));
        assert!(!heap.wants_huge_page(false) && !heap.wants_huge_page(false));
    }
}

#[test]
fn exceptions_may_have_a_share_of_the_time_and_a_short_burst() {
    let lasts_for = |share: f64| {
        let mut policy = policy(Mode::Dynamic, 0);
        let mut times = (1..=10_000).map(|it| 100.0 + f64::from(it) * 1e-3);
        times.position(|now| !policy.bears_exception(0, share * 1e-3, now))
    };
    assert_eq!(lasts_for(0.04), None);
    assert!(lasts_for(0.06).is_some_and(|milliseconds| milliseconds > 400));
    assert!(lasts_for(0.5).is_some_and(|milliseconds| milliseconds < 20));
}

#[test]
fn a_distance_is_usual_only_if_nearly_all_hops_have_it() {
    let usual = |others: i8| {
        super::hops::usual_distance(
            (0..96)
                .map(|it| if it < others { it + 2 } else { -1 })
                .collect(),
        )
    };
    assert_eq!([0, 6, 7].map(usual), [Some(-1), Some(-1), None]);
    assert_eq!(super::hops::usual_distance(Vec::new()), None);
}
