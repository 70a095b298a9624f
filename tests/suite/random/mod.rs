//! Seeded random programs. A test is named for its seed, which fixes its source, its compiler flags
//! and its options.

mod instructions;
mod programs;
mod templates;

use crate::harness::{seed, setting, test};
use anyhow::Result;
use fastrand::Rng;
use libtest_mimic::Trial;
use std::path::Path;

pub fn tests() -> Vec<Trial> {
    type Body = fn(&Path, &mut Rng) -> Result<()>;
    let kinds: [(&str, u64, Body); 2] = [
        ("programs", setting("PTRPRESS_PROGRAMS", 100), programs::run),
        (
            "instructions",
            setting("PTRPRESS_INSTRUCTIONS", 40),
            instructions::run,
        ),
    ];
    let first = seed();
    let mut tests = Vec::new();
    for (kind, count, body) in kinds {
        for seed in first..first + count {
            let name = format!("random::{kind}::{seed}");
            tests.push(test(name, move |directory| {
                body(directory, &mut Rng::with_seed(seed))
            }));
        }
    }
    tests
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}
