//! When little is pooled, `-v`, the stats and `compare` say what would help.

use crate::harness::compile::Build;
use crate::harness::{Skip, repository, tests};
use crate::script::{quietly, succeeds};
use anyhow::{Result, ensure};
use libtest_mimic::Trial;
use serde_json::{Value, json};
use std::fs;
use std::path::{Path, PathBuf};

pub fn tests() -> Vec<Trial> {
    tests![
        "run::advice",
        says_where_the_memory_is,
        names_the_sites_that_went_back_to_malloc,
        knows_runtimes_by_their_symbols,
        compare_measures_the_switch
    ]
}

/// What `-v` says of a command, and its stats.
fn report(directory: &Path, command: &str) -> Result<(String, Value)> {
    let script = format!(r#""$ptrpress" run -v --stats stats.json -- {command}"#);
    let said = succeeds(directory, &script)?.errors();
    let stats = serde_json::from_slice(&fs::read(directory.join("stats.json"))?)?;
    Ok((said, stats))
}

fn hoards() -> Result<PathBuf> {
    let source = repository().join("tests/suite/run/hoards.c");
    Build::USUAL.cached(&source, &[], "hoards")
}

fn says_where_the_memory_is(directory: &Path) -> Result<()> {
    let program = hoards()?;
    for (argument, place, field, words) in [
        (
            "blocks",
            "large-blocks",
            "large_block_bytes",
            "in large blocks from malloc",
        ),
        ("freed", "large-blocks", "large_block_bytes", "large blocks"),
        (
            "mapping",
            "own-mappings",
            "own_mapping_bytes",
            "own mappings",
        ),
        (
            "child",
            "child",
            "child_peak_rss_bytes",
            "needs --follow-exec",
        ),
    ] {
        let (said, stats) = report(directory, &format!("{} {argument}", program.display()))?;
        let (memory, bytes) = (&stats["memory"], stats["memory"][field].as_u64());
        let is_measured = bytes.is_some_and(|bytes| (40 << 20..80 << 20).contains(&bytes));
        ensure!(
            said.contains(words) && memory["mostly_in"] == place && is_measured,
            "{argument}: {said}{memory}"
        );
    }
    for argument in ["objects", "nothing"] {
        let (said, stats) = report(directory, &format!("{} {argument}", program.display()))?;
        let is_silent = !said.contains("was pooled") && stats["memory"]["mostly_in"].is_null();
        ensure!(is_silent && stats["advice"] == json!([]), "{said}");
    }
    Ok(())
}

fn names_the_sites_that_went_back_to_malloc(directory: &Path) -> Result<()> {
    let (said, _) = report(directory, &format!("{} shrunk", hoards()?.display()))?;
    ensure!(
        said.contains("(hoards+0x") && said.contains("(shrunk)"),
        "{said}"
    );
    Ok(())
}

fn knows_runtimes_by_their_symbols(directory: &Path) -> Result<()> {
    let make = r#"library() { name=$1; shift; printf 'void %s(void) {}\n' "$@" | gcc -shared -xc - -o $name.so
            echo 'int main() {}' | gcc -xc - -xnone -Wl,--no-as-needed ./$name.so -o $name; }
        library a PyObject_SetArenaAllocator; library b zend_mm_startup; library c g_slice_alloc
        library d g_slice_alloc g_string_free_and_steal; library python3 unrelated
        echo 'void zend_mm_startup(void) {} int main() {}' | gcc -rdynamic -xc - -o e"#;
    quietly(directory, make)?;
    for (command, switch) in [
        ("./a", Some("PYTHONMALLOC=malloc")),
        ("PYTHONMALLOC=pymalloc ./a", Some("PYTHONMALLOC=malloc")),
        ("PYTHONMALLOC=malloc ./a", None),
        ("./b", Some("USE_ZEND_ALLOC=0")),
        ("USE_ZEND_ALLOC=0 ./b", None),
        ("./c", Some("G_SLICE=always-malloc")),
        ("G_SLICE=debug-blocks,always-malloc ./c", None),
        ("./d", None),
        ("./e", Some("USE_ZEND_ALLOC=0")),
        ("./python3", None),
    ] {
        let (said, stats) = report(directory, &format!("env -i {command}"))?;
        let given = &stats["advice"][0];
        let named = (given["variable"].as_str().zip(given["value"].as_str()))
            .map(|(variable, value)| format!("{variable}={value}"));
        let is_said = switch.map_or(!said.contains("on malloc"), |it| said.contains(it));
        ensure!(named.as_deref() == switch && is_said, "{command}: {said}");
    }
    Ok(())
}

fn compare_measures_the_switch(directory: &Path) -> Result<()> {
    const PYTHON: &str = "/usr/bin/python3";
    const NAME: &str = "compressed with PYTHONMALLOC=malloc";
    ensure!(
        Path::new(PYTHON).exists(),
        Skip::NotInstalled(PYTHON.into())
    );
    let compare = |options: &str, wrapper: &str, script: &str| {
        let start = r#"env -u PYTHONMALLOC "$ptrpress" compare -w 0 -r 1"#;
        quietly(
            directory,
            &format!("{start} {options} -- {wrapper} {PYTHON} -Sc '{script}'"),
        )
    };
    let json = |wrapper: &str, script: &str| {
        let text = compare(
            "--format json --html page.html --also true --ignore stdout",
            wrapper,
            script,
        )?;
        anyhow::Ok(serde_json::from_str::<Value>(&text)?)
    };
    let verdict = |report: &Value| report["verdict"].as_str().unwrap_or_default().to_owned();

    let report = json("env A=1", "kept = [(i, i) for i in range(200000)]")?;
    let (default, advised) = (&report["variants"][2], &report["variants"][3]);
    let pooled = |variant: &Value| {
        variant["stats"]["memory"]["pooled_bytes"]
            .as_u64()
            .unwrap_or(0)
    };
    ensure!(
        advised["name"] == NAME
            && advised["kind"] == "advised"
            && advised["switches"] == "PYTHONMALLOC=malloc"
            && pooled(advised) > pooled(default) + (8 << 20)
            && report["variants"][4]["kind"] == "also"
            && verdict(&report).contains("With PYTHONMALLOC=malloc as well, it needs"),
        "{report}"
    );
    ensure!(fs::read_to_string(directory.join("page.html"))?.contains(NAME));
    ensure!(compare("--format csv", "", "")?.contains(&format!("\n{NAME},")));

    let text = compare("", "", r#"import os; print(os.getenv("PYTHONMALLOC"))"#)?;
    ensure!(
        text.contains(NAME) && text.contains("its output changes"),
        "{text}"
    );
    let report = json("env -i", "")?;
    ensure!(
        verdict(&report).contains("does not pass that on"),
        "{report}"
    );
    let report = json("env PYTHONMALLOC=malloc", "")?;
    ensure!(report["variants"][3]["kind"] == "also", "{report}");
    Ok(())
}
