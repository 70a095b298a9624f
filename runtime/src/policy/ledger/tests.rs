//! The ledger in made-up runs, whose pools each add a share to the native time while they are compressed.

use fastrand::Rng;

use super::*;

const STEP: f64 = 0.001;

#[derive(Clone, Copy)]
struct Pool {
    mebibytes: u64,
    cost: f64,
    is_compressed: bool,
    expansions: u32,
}

fn pool(mebibytes: u64, cost: f64) -> Pool {
    Pool {
        mebibytes,
        cost,
        is_compressed: false,
        expansions: 0,
    }
}

struct Run {
    ledger: Ledger,
    pools: Vec<Pool>,
    native: f64,
    code_bytes: u64,
    other_bytes: u64,
    reasons: Vec<Reason>,
}

impl Run {
    fn new(budget: MaxSlowdown, pools: &[Pool]) -> Self {
        Self {
            ledger: Ledger::new(budget, true),
            pools: pools.to_vec(),
            native: 0.0,
            code_bytes: 0,
            other_bytes: 0,
            reasons: Vec::new(),
        }
    }

    fn standing(&self) -> Standing {
        let compressed = (0..).zip(&self.pools).filter(|it| it.1.is_compressed);
        Standing {
            now: self.native + self.ledger.total(),
            pooled_bytes: self.pools.iter().map(|it| it.mebibytes << 20).sum(),
            block_bytes: 0,
            compressed: compressed
                .map(|(pool, it)| Saving {
                    pool,
                    wide_bytes: it.mebibytes << 20,
                    saved_bytes: it.mebibytes << 19,
                })
                .collect(),
            code_bytes: self.code_bytes,
            resident_bytes: self.other_bytes,
        }
    }

    fn go_on(&mut self, seconds: f64) -> &mut Self {
        for _ in 0..(seconds / STEP) as u32 {
            self.native += STEP;
            for id in 0..self.pools.len() as PoolId {
                let (pool, standing) = (self.pools[usize::from(id)], self.standing());
                if pool.is_compressed {
                    self.ledger.spend_sample(
                        Cost::GenericAccesses,
                        pool.cost * STEP * 1e9,
                        &[id],
                        || 1.0,
                    );
                } else if self.ledger.admits(id, pool.mebibytes << 20, 0, &standing) {
                    self.ledger
                        .spend(Cost::Conversion, pool.mebibytes as f64 / 1000.0, &[]);
                    self.pools[usize::from(id)].is_compressed = true;
                }
            }
            let standing = self.standing();
            if self.ledger.is_review_due()
                && let Some((id, reason)) = self.ledger.review(&standing)
            {
                let pool = &mut self.pools[usize::from(id)];
                (pool.is_compressed, pool.expansions) = (false, pool.expansions + 1);
                self.reasons.push(reason);
            }
        }
        self
    }

    fn slowdown(&self) -> f64 {
        self.ledger.total() / self.native
    }
}

#[test]
fn a_long_run_keeps_to_its_budget_and_expands_nothing_that_fits_it() {
    let (mut random, mut verdicts) = (Rng::with_seed(1), [0; 2]);
    for _ in 0..40 {
        let percent = [10.0, 25.0, 100.0][random.usize(..3)];
        let pools: Vec<Pool> = (0..random.usize(1..5))
            .map(|_| pool(4 << random.u32(..5), random.f64().powi(4) * 2.0))
            .collect();
        let mut run = Run::new(MaxSlowdown::Percent(percent), &pools);
        assert!(
            run.go_on(30.0).slowdown() <= percent / 100.0,
            "{}",
            run.slowdown()
        );
        let fits = pools.iter().map(|it| it.cost).sum::<f64>() < percent / 200.0;
        assert!(!fits || run.reasons.is_empty() && run.pools.iter().all(|it| it.is_compressed));
        verdicts[usize::from(fits)] += 1;
    }
    assert!(verdicts.iter().all(|&count| count > 5), "{verdicts:?}");
}

#[test]
fn the_pool_that_costs_most_for_its_saving_goes_and_the_other_stays() {
    let mut run = Run::new(MaxSlowdown::default(), &[pool(64, 0.12), pool(4, 0.11)]);
    run.go_on(20.0);
    assert!(run.pools[0].expansions == 0 && run.pools[1].expansions > 0);
    assert!(run.reasons.iter().all(|&it| it == Reason::SlowAccesses));
}

#[test]
fn a_pool_is_tried_again_ever_more_seldom_and_stays_once_it_is_cheap() {
    let mut run = Run::new(MaxSlowdown::default(), &[pool(32, 3.0)]);
    assert!(
        (2..=5).contains(&run.go_on(100.0).reasons.len()),
        "{:?}",
        run.reasons
    );
    run.pools[0].cost = 0.01;
    assert!(run.go_on(1000.0).pools[0].is_compressed);
}

#[test]
fn what_a_run_has_saved_up_pays_for_a_burst() {
    let mut run = Run::new(MaxSlowdown::default(), &[pool(32, 0.0)]);
    run.go_on(10.0).pools[0].cost = 3.0;
    assert!(run.go_on(0.4).reasons.is_empty());
    assert_eq!(run.go_on(1.0).reasons, [Reason::SlowAccesses]);
}

#[test]
fn a_small_budget_advances_little_for_code() {
    let spent_by_expansion = |percent| {
        let mut run = Run::new(
            MaxSlowdown::Percent(percent),
            &[pool(16, 0.0), pool(128, 0.0)],
        );
        run.pools[0].is_compressed = true;
        while run.ledger.review(&run.standing()).is_none() {
            run.ledger.spend(Cost::Emission, REVIEW_EVERY, &[0]);
        }
        run.ledger.total()
    };
    assert!(spent_by_expansion(25.0) > spent_by_expansion(1.0) + 0.4);
}

#[test]
fn without_a_budget_only_code_that_outweighs_the_saving_expands_a_pool() {
    let mut run = Run::new(MaxSlowdown::Off, &[pool(8, 10.0)]);
    run.code_bytes = 5 << 20;
    assert!(run.go_on(2.0).reasons.is_empty());
    run.code_bytes = 6 << 20;
    assert_eq!(run.go_on(1.0).reasons, [Reason::CostlyCode]);
}

#[test]
fn a_small_part_of_the_memory_gets_a_small_part_of_the_budget() {
    let slowdown = |other_bytes| {
        let mut run = Run::new(MaxSlowdown::default(), &[pool(32, 0.12)]);
        run.other_bytes = other_bytes;
        run.go_on(60.0).slowdown()
    };
    assert!(slowdown(32 << 20) > 0.11 && slowdown(500 << 20) < 0.03);
}

#[test]
fn a_small_pool_of_a_huge_module_waits_for_time() {
    let mut run = Run::new(MaxSlowdown::default(), &[]);
    run.other_bytes = 100 << 20;
    let standing = run.go_on(1.0).standing();
    assert!(!run.ledger.admits(0, 4 << 20, 50 << 20, &standing));
    assert!(run.ledger.admits(0, 4 << 20, 1 << 20, &standing));
}
