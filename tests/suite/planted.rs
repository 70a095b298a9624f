//! Tests the checker: it must find the faults that are planted in real regions.

use crate::harness::check::{Fate, check};
use crate::harness::compile::{Build, stem};
use crate::harness::launch::Job;
use crate::harness::{repository, tests, words};
use anyhow::{Result, ensure};
use libtest_mimic::Trial;
use std::collections::BTreeMap;
use std::path::Path;

/// Between them, their code has a place for every kind of fault.
const PROGRAMS: [&str; 13] = [
    "cases/access/clearing.c",
    "cases/access/field_pointers.c",
    "cases/access/live_registers.c",
    "cases/access/spanning_two_objects.c",
    "cases/access/sse_moves.c",
    "cases/allocator/in_line.c",
    "cases/control/returned_index.c",
    "cases/layout/hops.c",
    "cases/layout/outliers.c",
    "cases/layout/triples.c",
    "cases/values/few_pointers.c",
    "cases/values/growing_integers.c",
    "suite/checker/walk_and_call.c",
];

/// The same for the generic routines and the meter, which the full tier seldom has.
const GENERIC_PROGRAMS: [&str; 2] = ["suite/checker/generic.c", "cases/access/live_registers.c"];

pub fn tests() -> Vec<Trial> {
    tests!("checker", finds_planted_faults)
}

fn finds_planted_faults(directory: &Path) -> Result<()> {
    let mut totals = BTreeMap::<&str, checker::Tally>::new();
    for (tier, programs) in [
        ("full", &PROGRAMS[..]),
        ("hot", &GENERIC_PROGRAMS),
        ("warm", &GENERIC_PROGRAMS),
    ] {
        // Each tier has its own, or the first would use up every kind's quota.
        let mut tallies = BTreeMap::new();
        for program in programs {
            let source = repository().join("tests").join(program);
            let name = &stem(&source);
            let job = Job::new(Build::USUAL.cached(&source, &[], name)?, "");
            // The way to a hop's exception gives registers back and saves them again, where no fault would matter.
            let bits = if program.contains("layout/") { 24 } else { 32 };
            let options = words(&format!(
                "--threshold 64K --index-bits {bits} --tier {tier} --dump-code code"
            ));
            let directory = directory.join(format!("{name}-{tier}"));
            let outcome = check(&directory, &job, &options, &Fate::AnyPool.into())?;
            checker::plant_faults(&outcome.directory.join("code"), &mut tallies)?;
        }
        for (kind, tally) in tallies {
            let total = totals.entry(kind).or_default();
            total.planted += tally.planted;
            total.missed.extend(tally.missed);
            total.may_be_harmless = tally.may_be_harmless;
        }
    }
    for (kind, tally) in &totals {
        ensure!(tally.planted > 0, "no region had a place where {kind}");
        // A fault in something that is dead is none, and the emitter keeps a little more than is live.
        let allowed = usize::from(tally.may_be_harmless) * tally.planted / 10;
        ensure!(
            tally.missed.len() <= allowed,
            "the checker passed code in which {kind}: {tally:x?}"
        );
    }
    Ok(())
}
