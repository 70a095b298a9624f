//! Programs that others wrote and built, on small generated inputs.

use crate::harness::check::{Fate, check_tiered, stats_of};
use crate::harness::launch::Job;
use crate::harness::stats::{State, Stats};
use crate::harness::{installed, seed, test, words};
use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;

/// A test's name, its command, and the text of the file `input`.
type Program = (&'static str, &'static str, fn() -> String);

const PROGRAMS: [Program; 7] = [
    ("tsort", "tsort input", edges),
    ("xmllint", "xmllint --format input", xml),
    (
        "xmllint_nocompact",
        "xmllint --nocompact --xpath //item[@rank>90]/name input",
        xml,
    ),
    ("lua", "lua5.4 input", lua),
    ("jq", "jq -c map(.tags|=reverse)|sort_by(.rank) input", json),
    ("cmark", "cmark input", markdown),
    ("tidy", "tidy -q -indent input", html),
];

pub fn tests() -> Vec<Trial> {
    let stress = format!("--threshold 64K --stress {}", seed());
    let variants = [
        ("compressed", "--threshold 256K"),
        ("threshold_0", "--threshold 0"),
        ("stress", &stress),
    ];
    let mut tests = Vec::new();
    for (name, command, input) in PROGRAMS {
        for (variant, options) in variants {
            let options = words(options);
            tests.push(test(
                format!("debian::{name}::{variant}"),
                move |directory| {
                    let (program, arguments) =
                        command.split_once(' ').expect("a command has arguments");
                    let mut job = Job::new(installed(program)?, arguments);
                    job.files.push(directory.join("input"));
                    std::fs::write(&job.files[0], input())?;
                    let outcome = check_tiered(directory, &job, &options, &Fate::AnyPool.into())?;
                    if variant == "compressed" {
                        heap_ends_smaller(&stats_of(&outcome)?).with_context(|| outcome.replay)?;
                    }
                    Ok(())
                },
            ));
        }
    }
    tests
}

/// The pool that holds most of the heap is the program's nodes.
fn heap_ends_smaller(stats: &Stats) -> Result<()> {
    let pools = stats.pools.iter();
    let pool = pools
        .max_by_key(|pool| pool.peak_objects * pool.object_bytes)
        .context("no pools")?;
    ensure!(
        pool.state == State::Compressed && pool.record_bytes < pool.object_bytes,
        "not compressed: {pool:?}"
    );
    Ok(())
}

/// One line for each number below `count`, from that number and a scrambled one.
fn lines(count: u64, line: impl Fn(u64, u64) -> String) -> String {
    (0..count)
        .map(|i| line(i, i.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) + "\n")
        .collect()
}

fn edges() -> String {
    lines(60_000, |i, noise| {
        format!("n{} n{}", i / 6, i / 6 + 1 + noise % 500)
    })
}

fn xml() -> String {
    let items = lines(5000, |i, noise| {
        let (rank, note) = (noise % 100, "text &amp; more ".repeat(noise as usize % 4));
        format!(
            "<item id='i{i}' rank='{rank}'><name>n{noise}</name><!-- {i} --><note>{note}</note></item>"
        )
    });
    format!("<items>{items}</items>")
}

fn lua() -> String {
    "local function build(depth)
         if depth == 0 then return {value = 1} end
         return {left = build(depth - 1), right = build(depth - 1)}
     end
     local function count(tree) return tree.value or count(tree.left) + count(tree.right) end
     local kept = build(14)
     for depth = 8, 13 do
         print(count(build(depth)), count(kept), pcall(count, {}))
         collectgarbage()
     end"
    .into()
}

fn json() -> String {
    let records = lines(5000, |i, noise| {
        format!(
            r#"{{"id":{i},"rank":{}.5,"tags":["t{noise}",null,{{"deep":true}}]}},"#,
            noise % 100
        )
    });
    format!(r#"[{records}{{"rank":0,"tags":[]}}]"#)
}

fn markdown() -> String {
    lines(3000, |i, noise| {
        format!(
            "## Part {i}\n\nSome *text* with `{noise}` and a [link](#p{i}).\n\n- one\n- **two**\n"
        )
    })
}

fn html() -> String {
    let body = lines(4000, |i, noise| {
        format!(
            "<div class='c{}'><p>Part <b>{i}</b> of {noise}</p></div>",
            noise % 9
        )
    });
    format!("<!DOCTYPE html><html><head><title>Parts</title></head><body>{body}</body></html>")
}
