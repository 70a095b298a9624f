//! What users are told of arrays and blocks.

use crate::harness::compile::Build;
use crate::harness::{repository, tests};
use crate::script::{fails, succeeds};
use anyhow::{Result, ensure};
use libtest_mimic::Trial;
use serde_json::{Value, json};
use std::fs;
use std::path::Path;

pub fn tests() -> Vec<Trial> {
    tests![
        "run::blocks",
        reports_show_the_cells,
        plans_have_the_cells,
        an_excluded_site_is_left_to_malloc
    ]
}

/// Starts a script in which `./slabs` is that sample.
fn prelude() -> Result<String> {
    let program = Build::USUAL.cached(&repository().join("samples/slabs.c"), &[], "slabs")?;
    Ok(format!("set -e; cp {} slabs;", program.display()))
}

fn read(directory: &Path, name: &str) -> Result<Value> {
    Ok(serde_json::from_slice(&fs::read(directory.join(name))?)?)
}

fn reports_show_the_cells(directory: &Path) -> Result<()> {
    // The program's output is its last act, so with a full pipe it waits there.
    let script = r#"
        "$ptrpress" run -v --threshold 64K -- ./slabs 30000 > /dev/null 2> said
        "$ptrpress" compare --runs 1 --threshold 64K --html page -- ./slabs 30000 > table
        mkfifo pipe; exec 3<> pipe; head -c 65536 /dev/zero >&3
        "$ptrpress" run --threshold 64K -- ./slabs 30000 >&3 &
        until "$ptrpress" status $! 2> /dev/null | tee status | grep -q compressed; do sleep 0.05; done
        "$ptrpress" status --json $! > status.json
        kill $!"#;
    succeeds(directory, &(prelude()? + script))?;
    for (file, words) in [
        ("said", "cells of 40 bytes in blocks"),
        ("page", "cells of 40 bytes in blocks"),
        ("table", "40 B cell"),
        ("status", "40 B cell"),
    ] {
        let text = fs::read_to_string(directory.join(file))?;
        ensure!(text.contains(words), "{file} lacks {words:?}: {text}");
    }
    let status = read(directory, "status.json")?;
    let blocks = &status["pools"][0]["blocks"];
    ensure!(
        *blocks == json!({"cell_bytes": 40, "header_bytes": 0}),
        "{status}"
    );
    Ok(())
}

fn plans_have_the_cells(directory: &Path) -> Result<()> {
    let script = r#"
        "$ptrpress" run --threshold 64K --save-plan profiled -- ./slabs 30000
        "$ptrpress" analyze --format json ./slabs > graph
        "$ptrpress" analyze --save-plan analysed ./slabs
        "$ptrpress" rewrite ./slabs -o rewritten"#;
    let output = succeeds(directory, &(prelude()? + script))?.output();
    for words in ["8000 bytes in cells of 40", "cells of 40 bytes in blocks"] {
        ensure!(output.contains(words), "{output}");
    }
    ensure!(read(directory, "graph")?["nodes"][0]["cell_bytes"] == 40);
    for name in ["profiled", "analysed"] {
        let mut plan = read(directory, name)?;
        let blocks = json!({"0": {"header_bytes": 0, "bytes": 8000}});
        ensure!(
            plan["blocks"] == blocks && plan["pools"][0]["object_bytes"] == 40,
            "{plan}"
        );
        plan["blocks"] = json!({"7": {}});
        fs::write(directory.join("edited"), plan.to_string())?;
        fails(
            directory,
            r#""$ptrpress" run --plan edited -- ./slabs"#,
            125,
            "blocks of pool 7",
        )?;
    }
    Ok(())
}

fn an_excluded_site_is_left_to_malloc(directory: &Path) -> Result<()> {
    let run = |options: &str| {
        let command =
            format!(r#""$ptrpress" run --threshold 64K --stats stats {options} -- ./slabs 30000"#);
        succeeds(directory, &(prelude()? + &command))?;
        read(directory, "stats")
    };
    let site = run("")?["pools"][0]["sites"][0].clone();
    let stats = run(&format!("--exclude {site}"))?;
    let left = &stats["unpooled_blocks"][0];
    ensure!(
        left["site"] == site && left["reason"] == "excluded" && stats["pools"] == json!([]),
        "{stats}"
    );
    Ok(())
}
